import itertools
import pickle

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from meshpar.errors import ShardingError
from meshpar.mesh import ProcessMesh, Topology

WORLD = range(8)
both_orders = pytest.mark.parametrize("order", ["tp-cp-ep-dp-pp", "tp-cp-pp-ep-dp"])
FOLDED = Topology(16, {"tp": 2, "cp": 2, "pp": 2, "ep": 4, "etp": 1})
LINE = Topology(4, {"pp": 4}, virtual_stages=3)


# Megatron's parallel state.


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("tp", (8, 9)),
        ("cp", (9, 11)),
        ("dp", (9, 13)),
        ("pp", (1, 9)),
        ("dp_cp", (9, 11, 13, 15)),
        ("cp-dp", (9, 11, 13, 15)),
        ("model", (0, 1, 8, 9)),
        ("amax", (8, 9, 12, 13)),
        ("amax_cp", tuple(range(8, 16))),
        ("amax_tp_only", (8, 9)),
        ("amax_tp_only_cp", (8, 9, 10, 11)),
        ("embedding", (1, 9)),
        ("ep", (8, 9, 10, 11)),
        ("etp", (9,)),
        ("edp", (9, 13)),
        ("etp_ep", (8, 9, 10, 11)),
        ("etp_ep_pp", (0, 1, 2, 3, 8, 9, 10, 11)),
    ],
)
def test_named_groups(name, ranks):
    assert FOLDED.group(name, rank=9).ranks == ranks
    assert list(ranks) in FOLDED.groups(name)
    assert sorted(itertools.chain(*FOLDED.groups(name))) == list(range(16))


def test_only_the_ends_of_a_pipeline_hold_embeddings():
    assert (LINE.groups("embedding"), LINE.groups("position_embedding")) == ([[0, 3]], [[0]])
    assert LINE.group("embedding", rank=3).index == 1
    assert Topology(2, {}).groups("embedding") == [[0], [1]]


def test_two_meshes_lie_over_the_same_ranks():
    ranks = np.arange(16)
    assert FOLDED.mesh == ProcessMesh(ranks.reshape(2, 2, 2, 2), ["pp", "dp", "cp", "tp"])
    assert FOLDED.expert_mesh == ProcessMesh(ranks.reshape(2, 2, 4, 1), ["pp", "edp", "ep", "etp"])
    assert Topology(16, {"tp": 2, "ep": 4}).expert_mesh.shape == (1, 2, 4, 2)


@both_orders
def test_pipeline_neighbours_and_data_source(order):
    topology = Topology(8, {"tp": 2, "pp": 4}, order=order)
    for rank in WORLD:
        pipeline = topology.group("pp", rank=rank)
        assert (pipeline.first, pipeline.last) == (rank % 2, 6 + rank % 2)
        assert (pipeline.next, pipeline.prev) == ((rank + 2) % 8, (rank - 2) % 8)
        assert topology.group("dp", rank=rank).first == rank


@both_orders
@pytest.mark.parametrize(("axis", "data"), [("tp", "dp"), ("cp", "dp"), ("pp", "dp"), ("ep", "edp"), ("etp", "edp")])
def test_one_axis_over_the_whole_world(order, axis, data):
    topology = Topology(8, {axis: 8}, order=order)
    for rank in WORLD:
        whole, alone = topology.group(axis, rank=rank), topology.group(data, rank=rank)
        assert (whole.size, whole.index, whole.first) == (8, rank, 0)
        assert (alone.size, alone.index, alone.first) == (1, 0, rank)


@both_orders
def test_first_and_last_stage(order):
    topology = Topology(8, {"pp": 8}, order=order)
    assert [rank for rank in WORLD if topology.is_first_stage(rank=rank)] == [0]
    assert [rank for rank in WORLD if topology.is_last_stage(rank=rank, virtual_stage=0)] == [7]


def test_first_and_last_virtual_stage():
    places = list(itertools.product(range(4), range(LINE.virtual_stages)))
    assert [(r, v) for r, v in places if LINE.is_first_stage(rank=r, virtual_stage=v)] == [(0, 0)]
    assert [(r, v) for r, v in places if LINE.is_last_stage(rank=r, virtual_stage=v)] == [(3, 2)]
    assert LINE.is_last_stage(rank=3)


def test_topologies_share_no_state():
    sizes = {"tp": 8}
    wide = Topology(8, sizes)
    sizes["tp"] = 2
    narrow = Topology(8, sizes)
    wide.groups("tp").clear()
    assert [len(topology.groups("etp")) for topology in (wide, narrow)] == [1, 4]
    assert pickle.loads(pickle.dumps(wide)).groups("tp") == [list(WORLD)]
    for attribute in ("mesh", "expert_mesh", "virtual_stages"):
        with pytest.raises(AttributeError):
            setattr(wide, attribute, None)


def groups_that_differ(tp, pp, ep):
    a, b = (Topology(8, {"tp": tp, "pp": pp, "ep": ep}, order=order) for order in ("tp-ep-dp-pp", "tp-pp-ep-dp"))
    names = ["tp", "cp", "dp", "pp", "ep", "edp", "model", "amax", "etp_ep"]
    return {name for name in names if any(a.group(name, rank=r) != b.group(name, rank=r) for r in WORLD)}


@pytest.mark.parametrize(
    "sizes", [(1, 8, 1), (2, 4, 1), (4, 2, 1), (8, 1, 1), (4, 1, 2), (1, 1, 8), (1, 1, 2), (2, 1, 4)]
)
def test_order_is_moot_without_both_data_and_pipeline_axes(sizes):
    assert not groups_that_differ(*sizes)


@pytest.mark.parametrize("sizes", [(1, 2, 1), (1, 4, 1), (2, 2, 1), (1, 2, 2), (1, 4, 2), (2, 2, 2)])
def test_order_moves_data_and_pipeline_groups(sizes):
    assert groups_that_differ(*sizes) - {"ep", "edp", "etp_ep"} == {"dp", "pp", "amax", "model"}


def by_arithmetic(world, fastest_first, axes):
    """Ranks are numbers with a digit for each axis; a group is those that agree in all the other digits."""
    groups = {}
    for rank in range(world):
        rest, key = rank, []
        for name, size in fastest_first.items():
            rest, digit = divmod(rest, size)
            key.append(None if name in axes else digit)
        groups.setdefault(tuple(key), []).append(rank)
    return list(groups.values())


@pytest.mark.parametrize(
    ("world", "tp", "pp", "cp", "ep"),
    [
        (1, 1, 1, 1, 1),
        (8, 2, 2, 1, 1),
        (24, 8, 3, 1, 1),
        (64, 2, 1, 4, 8),
        (64, 2, 2, 2, 4),
        (128, 4, 8, 1, 4),
        (256, 8, 8, 4, 1),
        (1024, 4, 2, 8, 8),
        (2528, 4, 8, 1, 1),
        (10752, 4, 8, 1, 1),
    ],
)
def test_groups_at_cluster_sizes(world, tp, pp, cp, ep):
    topology = Topology(world, {"tp": tp, "pp": pp, "cp": cp, "ep": ep})
    dense = {"tp": tp, "cp": cp, "dp": world // (tp * cp * pp), "pp": pp}
    expert = {"etp": tp, "ep": ep, "edp": world // (tp * ep * pp), "pp": pp}
    for name in ("dp", "dp-cp", "cp", "tp-pp", "tp", "pp", "tp-dp", "tp-dp-cp"):
        assert topology.groups(name) == by_arithmetic(world, dense, name.split("-"))
    for name in ("etp-ep", "edp"):
        assert topology.groups(name) == by_arithmetic(world, expert, name.split("-"))


def test_a_model_without_experts_may_use_an_order_that_would_part_their_pipelines():
    topology = Topology(8, {"cp": 2, "pp": 2}, order="tp-cp-pp-ep-dp")
    assert topology.group("pp", rank=0).ranks == (0, 2)
    with pytest.raises(ShardingError, match="put 'pp' last"):
        topology.groups("edp")


# Paddle's orthogonal strategy.


def orthogonal(dp, mp, ranks=None):
    sizes = {"dp": dp, "mp": mp, "sharding": 1, "pp": 1}
    return Topology(2, sizes, order="pp-sharding-mp-dp", ranks=ranks, fused={"check": ["mp", "sharding", "pp"]})


def test_any_axis_names_and_fused_groups():
    topology = orthogonal(dp=2, mp=1)
    assert topology.mesh.dim_names == ("dp", "mp", "sharding", "pp")
    assert [topology.group("dp", rank=rank).index for rank in (0, 1)] == [0, 1]
    assert (topology.groups("dp"), topology.groups("check")) == ([[0, 1]], [[0], [1]])


def test_index_follows_a_custom_rank_order():
    topology = orthogonal(dp=1, mp=2, ranks=[1, 0])
    assert topology.groups("mp") == topology.groups("check") == [[1, 0]]
    assert [topology.group("mp", rank=rank).index for rank in (0, 1)] == [1, 0]


def test_a_custom_rank_order_decides_which_device_holds_which_shard():
    mesh = orthogonal(dp=1, mp=2, ranks=[1, 0]).mesh.to_jax()
    array = jax.device_put(np.array([10, 20]), NamedSharding(mesh, PartitionSpec("mp")))
    assert {shard.device.id: shard.data.item() for shard in array.addressable_shards} == {1: 10, 0: 20}


def test_named_random_streams():
    topology = orthogonal(dp=1, mp=2, ranks=[1, 0])
    a, b = (topology.group("mp", rank=r).rngs(shared={"everyone": 321}, per_rank={"own": 123}) for r in (0, 1))
    assert a.own() != b.own()
    assert a.own() != a.own()
    assert a.everyone() == b.everyone()


def test_part_of_the_world():
    topology = Topology(8, {"tp": 2}, order="tp-dp", ranks=range(4, 8))
    assert topology.groups("dp") == topology.groups("edp") == [[4, 6], [5, 7]]
    assert repr(topology) == "Topology(8, {'tp': 2}, order='tp-dp', ranks=[4, 5, 6, 7])"


def test_the_users_names_come_before_megatrons():
    assert Topology(4, {"model": 2}, order="dp-model").groups("model") == [[0, 2], [1, 3]]
    assert Topology(4, {"tp": 2}, fused={"embedding": ["tp", "dp"]}).groups("embedding") == [[0, 1, 2, 3]]


def test_other_axes_are_in_both_meshes():
    topology = Topology(8, {"mp": 2, "ep": 2}, order="mp-ep-dp")
    assert topology.expert_mesh.dim_names == ("edp", "ep", "mp")
    assert topology.groups("mp-ep") == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Topology(8, {"tp": 16}), "tp=16 is 16, which does not divide the 8 ranks"),
        (lambda: Topology(8, {"pp": 16}), "pp=16 is 16"),
        (lambda: Topology(8, {"tp": 8, "pp": 8}), "tp=8 x pp=8 is 64"),
        (lambda: Topology(8, {"tp": 4, "ep": 4}), "etp=4 x ep=4 is 16"),
        (lambda: Topology(8, {"tp": 2, "dp": 2}), "is 4, but there are 8 ranks. Leave 'dp' out"),
        (lambda: Topology(8, {"ep": 2, "edp": 2}), "Leave 'edp' out"),
        (lambda: Topology(8, {"tp": 2}, order="tp-pp"), "Add 'dp' to order"),
        (lambda: Topology(8, {}, virtual_stages=2), "virtual_stages=2 needs a pipeline"),
        (lambda: Topology(8, {"pp": 2}, virtual_stages=0), "virtual_stages is 0"),
        (lambda: Topology(8, {"cp": 2, "pp": 2, "ep": 2}, order="cp-pp-ep-dp"), r"\[0, 2\] in the dense.*\[0, 1\]"),
        (lambda: Topology(0, {}), "world_size is 0"),
        (lambda: Topology(10**12, {}), "from 1 to 16,777,216"),
        (lambda: Topology(8, [("tp", 2)]), "sizes maps axis names"),
        (lambda: Topology(8, {"tp": -1}), "'tp' has size -1"),
        (lambda: Topology(8, {"a-b": 2}), "'a-b' cannot name an axis"),
        (lambda: Topology(8, {"mp": 2}), "'mp' has size 2, but order .* lacks 'mp'"),
        (lambda: Topology(8, {"etp": 2}, order="ep-dp"), "lacks 'tp'"),
        (lambda: Topology(8, {}, order="etp-dp"), "takes the place of 'tp'"),
        (lambda: Topology(8, {}, order="dp-xx"), "has 'xx'"),
        (lambda: Topology(8, {}, order="tp-tp-dp"), "'tp' is repeated"),
        (lambda: Topology(8, {}, order=["dp"]), "order is one string"),
        (lambda: Topology(4, {"dp": 2}, ranks=[0, 1, 2]), "does not divide the 3 ranks"),
        (lambda: Topology(4, {}, ranks=[0, 0]), "rank 0 is repeated"),
        (lambda: Topology(4, {}, ranks=[0, 4]), "rank 4 is outside a world of 4"),
        (lambda: Topology(4, {}, ranks=[[0, 1], [2, 3]]), "flat list"),
        (lambda: Topology(4, {}, ranks=4), "flat list"),
        (lambda: Topology(4, {}, fused={"f": ["mp"]}), "group 'f': there is no axis 'mp'"),
        (lambda: Topology(4, {}, fused={"f": "tp"}), "give a list of axes"),
        (lambda: Topology(4, {}, fused={"dp": ["tp"]}), "'dp' cannot name a fused group"),
        (lambda: Topology(4, {}, fused=["tp"]), "fused maps names"),
        (lambda: orthogonal(2, 1).groups("tp"), "there is no axis 'tp'"),
        (lambda: FOLDED.groups("embeding"), "no axis 'embeding'.*'embedding'"),
        (lambda: FOLDED.groups(["tp"]), "one string"),
        (lambda: FOLDED.groups("tp-tp"), "'tp' is repeated"),
        (lambda: FOLDED.groups("tp-ep"), "write 'etp' for 'tp'"),
        (lambda: FOLDED.group("tp", rank=16), "rank 16 is not in"),
        (lambda: LINE.group("embedding", rank=1), r"only \[0, 3\] hold"),
        (lambda: LINE.is_first_stage(rank=0, virtual_stage=3), "use 0 to 2"),
    ],
)
def test_refusals_give_the_line_and_the_cause(make, message):
    with pytest.raises(ShardingError, match=rf"test_topology\.py:{make.__code__.co_firstlineno}: .*{message}"):
        make()
