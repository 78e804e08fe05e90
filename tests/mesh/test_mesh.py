import copy
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh

from meshpar.errors import ShardingError, ShardingWarning
from meshpar.mesh import ProcessMesh, as_mesh, default_mesh, use_default_mesh
from meshpar.mesh.devices import DeviceMap

GRID = ProcessMesh.grid(x=2, y=4)
CUBE = ProcessMesh.grid(pp=2, dp=3, tp=2)
SHUFFLED = ProcessMesh([[5, 2, 7], [0, 6, 4]], ["a", "b"])


def device_ids(mesh):
    return mesh.to_jax().device_ids.tolist()


@pytest.mark.parametrize("kind", [list, tuple, np.array, jax.numpy.array, np.asfortranarray])
def test_attributes(kind):
    mesh = ProcessMesh(kind([[2, 4, 5], [0, 1, 3]]))
    assert (mesh.shape, mesh.dim_names, mesh.process_ids, mesh.size) == ((2, 3), ("d0", "d1"), (2, 4, 5, 0, 1, 3), 6)
    assert mesh == ProcessMesh([[2, 4, 5], [0, 1, 3]], ("d0", "d1"))


def test_grid_is_row_major():
    assert ProcessMesh([[0, 1, 2, 3], [4, 5, 6, 7]], ["x", "y"]) == GRID
    assert ProcessMesh.grid(x=-1, y=4) == GRID
    assert ProcessMesh.grid(x=2, y=-1, devices=jax.devices()[:6]).shape == (2, 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ProcessMesh([]), "empty"),
        (lambda: ProcessMesh(3), "nested lists of ranks, not 3"),
        (lambda: ProcessMesh("01"), "nested lists of ranks"),
        (lambda: ProcessMesh([[0, 1], [2]]), "ragged; give every row the same length"),
        (lambda: ProcessMesh([[0, 1], [1, 2]]), "rank 1 is repeated"),
        (lambda: ProcessMesh([-1, 0]), "rank -1 is negative"),
        (lambda: ProcessMesh([0.0, 1.0]), "must be integers"),
        (lambda: ProcessMesh(jax.devices()), "pass devices as devices="),
        (lambda: ProcessMesh([0, 1], ["x", "y"]), r"does not fit a mesh of shape \(2,\)"),
        (lambda: ProcessMesh([[0, 1]], ["x", "x"]), "axis 'x' is repeated"),
        (lambda: ProcessMesh([0, 1], "x"), r"write \['x'\]"),
        (lambda: ProcessMesh([0, 1], [0]), "non-empty strings"),
        (lambda: ProcessMesh([0, 2], devices=jax.devices()[:2]), "rank 2, but devices has length 2"),
        (lambda: ProcessMesh([0, 1], devices=[0, 1]), "list of JAX devices"),
        (lambda: ProcessMesh([0, 1], devices=jax.devices()[:1] * 2), "repeated in devices"),
        (lambda: ProcessMesh.grid(), "at least one axis"),
        (lambda: ProcessMesh.grid(x=0), "axis 'x' has size 0"),
        (lambda: ProcessMesh.grid(x=2.0), "axis 'x' has size 2.0"),
        (lambda: ProcessMesh.grid(x=-1, y=-1), "only one size may be -1"),
        (lambda: ProcessMesh.grid(x=-1, y=3), "multiply to 3, which does not divide the number of devices, 8"),
        (lambda: CUBE.to_jax(), r'needs 12 devices.*JAX has 8.*jax.config.update\("jax_num_cpu_devices", 12\)'),
        (lambda: ProcessMesh([0, 8]).to_jax(), "needs 9 devices"),
        (lambda: GRID[2], "index 2 is out of range for axis 'x' of size 2"),
        (lambda: GRID[0, 0, 0], "3 indices are too many"),
        (lambda: GRID[:, 2:2], "selects nothing of axis 'y'"),
        (lambda: GRID[::0], "step other than 0"),
        (lambda: GRID["x"], "indexed by integers and slices"),
        (lambda: GRID.groups("z"), "unknown axis 'z'; the mesh has 'x', 'y'"),
        (lambda: GRID.groups("x", "x"), "axis 'x' is repeated"),
        (lambda: GRID.groups(["x", "y"]), "its own argument"),
        (lambda: SHUFFLED.group("a", rank=1), "rank 1 is not in"),
        (lambda: GRID.group("x", rank=0).rngs(shared={"a": 0}, per_rank={"a": 1}), "'a' is in both"),
        (lambda: GRID.group("x", rank=0).rngs(shared={"a": 7, "b": 7}), "'a' and 'b' both have seed 7"),
        (lambda: GRID.group("x", rank=0).rngs(shared={"a": 7}, per_rank={"b": 7}), "'a' and 'b' both have seed 7"),
        (lambda: GRID.group("x", rank=0).rngs(shared=3), "shared maps stream names to integer seeds"),
        (lambda: as_mesh({"dp": 2}), "expected a ProcessMesh or a jax.sharding.Mesh, not dict"),
        (lambda: as_mesh(AbstractMesh((), ())), "has no axes"),
        (lambda: ProcessMesh.from_jax(GRID), "not ProcessMesh"),
    ],
)
def test_refusals_give_the_line_and_the_cause(make, message):
    with pytest.raises(ShardingError, match=rf"test_mesh\.py:{make.__code__.co_firstlineno}: .*{message}"):
        make()


def test_equality():
    line = ProcessMesh([0, 1], ["x"])
    assert len({line, ProcessMesh.grid(x=2), ProcessMesh(np.arange(2, dtype=np.uint8), ["x"])}) == 1
    assert line != ProcessMesh([0, 1], ["y"])
    assert line != ProcessMesh([1, 0], ["x"])
    assert line != ProcessMesh([0, 1], ["x"], devices=jax.devices()[2:])
    assert ProcessMesh.grid(x=1, y=2) != ProcessMesh.grid(x=2, y=1)
    assert line != [0, 1]


def test_is_immutable():
    ranks = np.arange(4)
    mesh = ProcessMesh(ranks)
    ranks[0] = 9
    assert mesh.process_ids == (0, 1, 2, 3)
    with pytest.raises(AttributeError, match="immutable"):
        mesh.process_ids = (1,)


@pytest.mark.parametrize("reverse", [False, True])
def test_survives_pickling_and_copying(reverse):
    mesh = ProcessMesh.grid(x=2, y=4, devices=jax.devices()[::-1] if reverse else None)[1]
    ids = device_ids(mesh)
    for twin in (pickle.loads(pickle.dumps(mesh)), copy.copy(mesh), copy.deepcopy(mesh)):
        assert (twin, hash(twin), device_ids(twin)) == (mesh, hash(mesh), ids)


def test_repr_stays_short():
    large = ProcessMesh.grid(pp=2, dp=1344, tp=4)
    assert repr(large) == "ProcessMesh.grid(pp=2, dp=1344, tp=4)"
    assert repr(large[1]) == "ProcessMesh(dp=1344, tp=4, ranks=[5376, 5377, 5378, ..., 10751])"
    assert repr(SHUFFLED) == "ProcessMesh([[5, 2, 7], [0, 6, 4]], ['a', 'b'])"


@pytest.mark.parametrize(
    ("sub_mesh", "ranks", "names"),
    [
        (GRID[-1], [4, 5, 6, 7], ["y"]),
        (GRID[:1], [[0, 1, 2, 3]], ["x", "y"]),
        (GRID[:, 0], [0, 4], ["x"]),
        (GRID[0, ::2], [0, 2], ["y"]),
        (GRID[1, 2], [6], ["d0"]),
        (CUBE[:, 1], [[2, 3], [8, 9]], ["pp", "tp"]),
        (SHUFFLED[::-1, 1:], [[6, 4], [2, 7]], ["a", "b"]),
    ],
)
def test_indexing(sub_mesh, ranks, names):
    assert sub_mesh == ProcessMesh(ranks, names)


def test_iterates_over_its_first_axis():
    assert list(GRID) == [GRID[0], GRID[1]]


def test_sub_mesh_keeps_the_parents_devices():
    assert device_ids(GRID[1]) == [4, 5, 6, 7]
    assert device_ids(ProcessMesh.grid(x=2, y=4, devices=jax.devices()[::-1])[1]) == [3, 2, 1, 0]


def test_groups_are_in_mesh_order():
    assert CUBE.groups("dp") == [[0, 2, 4], [1, 3, 5], [6, 8, 10], [7, 9, 11]]
    assert CUBE.groups("tp", "pp") == CUBE.groups("pp", "tp") == [[0, 1, 6, 7], [2, 3, 8, 9], [4, 5, 10, 11]]
    assert SHUFFLED.groups("a") == [[5, 0], [2, 6], [7, 4]]
    assert ProcessMesh.grid(x=1, y=2).groups("x") == ProcessMesh.grid(y=2).groups() == [[0], [1]]


@pytest.mark.parametrize("axes", [(), ("pp",), ("dp",), ("tp", "pp"), ("pp", "dp", "tp")])
def test_group_agrees_with_groups(axes):
    for ranks in CUBE.groups(*axes):
        for index, rank in enumerate(ranks):
            group = CUBE.group(*axes, rank=rank)
            assert (list(group.ranks), group.index) == (ranks, index)


def test_neighbours_wrap_around():
    group = SHUFFLED.group("b", rank=7)
    assert (group.size, group.index, group.first, group.last, group.next, group.prev) == (3, 2, 5, 7, 5, 2)
    assert SHUFFLED.group("b", rank=5).prev == 7


def test_streams_are_shared_or_differ_by_member():
    a, b, other_a = (GRID.group("y", rank=r).rngs(shared={"all": 1}, per_rank={"own": 2}) for r in (0, 1, 4))
    assert a.all() == b.all()
    assert b.own() != a.own() == other_a.own()


@pytest.mark.parametrize("mesh", [GRID, GRID[1], SHUFFLED])
def test_round_trip_through_jax(mesh):
    converted = mesh.to_jax()
    assert converted is mesh.to_jax()
    assert converted.axis_names == mesh.dim_names
    assert set(converted.axis_types) == {AxisType.Auto}
    assert tuple(converted.device_ids.flat) == mesh.process_ids
    assert as_mesh(converted) == as_mesh(mesh) == mesh


def test_from_explicit_and_abstract_jax_meshes():
    assert as_mesh(jax.make_mesh((2, 4), ("x", "y"))) == GRID
    assert as_mesh(AbstractMesh((2, 3, 2), ("pp", "dp", "tp"))) == CUBE


def test_from_jax_keeps_devices_of_another_back_end(monkeypatch):
    devices = jax.devices()
    monkeypatch.setattr(jax, "devices", lambda: devices[:2])
    mesh = ProcessMesh.from_jax(Mesh(devices[4:], ("x",)))
    assert (mesh.process_ids, device_ids(mesh)) == ((0, 1, 2, 3), [4, 5, 6, 7])


def test_only_grids_of_accelerators_are_arranged(monkeypatch):
    chips = [SimpleNamespace(platform="tpu", id=i) for i in range(4)]
    monkeypatch.setattr(jax, "devices", lambda: chips)
    monkeypatch.setattr(mesh_utils, "create_device_mesh", lambda shape, devices, **_: np.reshape(devices[::-1], shape))
    assert DeviceMap(grid=(2, 2)).lookup(4) == chips[::-1]
    assert DeviceMap().lookup(4) == chips


def test_meshes_whose_devices_are_in_another_order_differ(monkeypatch):
    jax.devices()
    chips = [
        SimpleNamespace(platform="tpu", device_kind="TPU v3", id=i, coords=(i // 2 % 2, i // 4, 0), core_on_chip=i % 2)
        for i in range(8)
    ]
    monkeypatch.setattr(jax, "devices", lambda: chips)
    assert [chip.id for chip in DeviceMap(grid=(2, 4)).lookup(8)] == [0, 1, 2, 3, 6, 7, 4, 5]
    listed = ProcessMesh(np.arange(8).reshape(2, 4), ["x", "y"])
    assert len({GRID, listed, ProcessMesh.grid(x=2, y=4)}) == 2
    assert (GRID[0] == listed[0], GRID[1] == listed[1]) == (True, False)
    assert ProcessMesh(np.arange(12).reshape(2, 3, 2), CUBE.dim_names) == CUBE


def tpus(monkeypatch, shape, slices=1, kind="TPU v5 lite"):
    """Makes these JAX's devices. The slices are interleaved, which is the worst order."""
    chips = [
        SimpleNamespace(platform="tpu", device_kind=kind, id=i, slice_index=part, coords=(x, y, z), core_on_chip=0)
        for i, (z, y, x, part) in enumerate(np.ndindex(*shape[::-1], slices))
    ]
    monkeypatch.setattr(jax, "devices", lambda: chips)
    return chips


def extents(chips):
    return sorted(np.ptp([chip.coords for chip in chips], axis=0) + 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("shape", "slices", "grid", "block"),
    [
        ((4, 4, 4), 1, (8, 8), [1, 2, 4]),
        ((4, 4, 8), 1, (64, 2), [1, 1, 2]),
        ((4, 4, 8), 2, (2, 16, 8), [1, 1, 8]),
        ((4, 4, 8), 2, (32, 8), [1, 1, 8]),
        ((4, 4, 4), 3, (24, 8), [1, 2, 4]),
        ((4, 4, 8), 4, (2, 1, 16, 16), [1, 4, 4]),
    ],
)
def test_the_last_axis_is_a_block_of_one_tpu_slice(shape, slices, grid, block, monkeypatch):
    chips = tpus(monkeypatch, shape, slices, "TPU v4")
    ordered = DeviceMap(grid=grid).lookup(len(chips))
    assert sorted(chip.id for chip in ordered) == list(range(len(chips)))
    assert [chip.slice_index for chip in ordered] == sorted(chip.slice_index for chip in chips)
    assert all(extents(row) == block for row in np.reshape(ordered, (-1, grid[-1])))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("grid", [(2, 8), (16,), (4, 3, 2), (3, 8), (8, 3), (12,)])
def test_each_small_tpu_slice_is_a_ring(grid, monkeypatch):
    tpus(monkeypatch, (2, 4, 1), slices=3)
    ordered = DeviceMap(grid=grid).lookup(np.prod(grid))
    assert [chip.slice_index for chip in ordered] == [rank // 8 for rank in range(np.prod(grid))]
    assert [chip.id // 3 for chip in ordered[:8]] == [0, 1, 2, 3, 7, 6, 5, 4]


def test_a_grid_that_is_no_block_of_tpus_warns_when_it_is_used(monkeypatch):
    jax.devices()
    chips = tpus(monkeypatch, (4, 4, 1))
    with warnings.catch_warnings(action="error"):
        assert ProcessMesh.grid(x=2, y=3) == ProcessMesh(np.arange(6).reshape(2, 3), ["x", "y"])
    with pytest.warns(ShardingWarning, match=r"test_mesh.py:\d+: a grid of shape \(2, 3\) takes 6 .* use whole slices"):
        assert DeviceMap(grid=(2, 3)).lookup(6) == chips[:6]


def test_needs_no_back_end():
    program = """
import pickle, jax
from meshpar.mesh import ProcessMesh
with ProcessMesh.grid(dp=2688, tp=4) as mesh:
    hash(mesh), repr(mesh[1]), mesh.groups("dp"), pickle.loads(pickle.dumps(mesh))
    assert mesh[0] == ProcessMesh([0, 1, 2, 3], ["tp"])
jax.config.update("jax_num_cpu_devices", 3)  # raises once a back end has started
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_default_mesh_nests_and_restores():
    with GRID as entered:
        assert default_mesh() is entered is GRID
        with CUBE, GRID, use_default_mesh(None):
            assert default_mesh() is None
        with pytest.raises(KeyError), CUBE:
            raise KeyError
        assert default_mesh() is GRID
    assert default_mesh() is None


def test_default_mesh_is_per_thread():
    with ThreadPoolExecutor(1) as other:
        with GRID:
            assert other.submit(default_mesh).result() is None
            other.submit(CUBE.__enter__).result()
            assert default_mesh() is GRID
        assert default_mesh() is None
        assert other.submit(default_mesh).result() is CUBE


def test_default_mesh_is_part_of_the_trace_cache_key():
    seen = []
    traced = jax.jit(lambda: seen.append(default_mesh()))
    for mesh in (GRID, CUBE, ProcessMesh.grid(x=2, y=4), None):
        with use_default_mesh(mesh):
            traced()
    assert seen == [GRID, CUBE, None]
