"""Specs, `shard_tensor`, `shard_op` and `specs=` patterns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import meshpar as mp
from helpers import assert_close, normal, plain

MESH = mp.ProcessMesh.grid(dp=2, tp=4)
X, W = normal(8, 16), normal(16, 16)
HERE = r"test_annotations\.py:\d+"

pytestmark = pytest.mark.filterwarnings("ignore:No annotation reaches")


def spec_of(plan, name):
    return plan.tensors[name].dist_attr.shard_spec


@pytest.mark.parametrize(
    ("spec", "names", "mapping"),
    [
        (["dp", "tp"], ["dp", "tp"], [0, 1]),
        ([None, ("tp", "dp")], [None, ("tp", "dp")], [-1, (1, 0)]),
        ([1, -1], ["tp", None], [1, -1]),
        ([(0, 1), np.int64(-1)], [("dp", "tp"), None], [(0, 1), -1]),
        (["dp", ...], ["dp", None], [0, -1]),
        ([mp.ANY, "tp"], [None, "tp"], [-1, 1]),
        (P("tp"), ["tp", None], [1, -1]),
        (P(P.UNCONSTRAINED, "dp"), [None, "dp"], [-1, 0]),
        (lambda: jax.NamedSharding(MESH.to_jax(), P(None, "tp")), [None, "tp"], [-1, 1]),
    ],
    ids=lambda case: "a sharding" if callable(case) else str(case),
)
def test_every_form_of_spec(spec, names, mapping):
    step = mp.jit(lambda x: 2 * x, MESH, specs={"x": spec() if callable(spec) else spec})
    (attr,) = step.plan(X).inputs
    assert (attr.shard_spec, attr.dims_mapping, attr.partial, attr.process_mesh) == (names, mapping, (), MESH)
    assert attr.is_annotated("dims_mapping")
    assert step(X).sharding.is_equivalent_to(jax.NamedSharding(MESH.to_jax(), P(*names)), 2)
    assert_close(step(X), 2 * X)


@pytest.mark.parametrize(
    ("spec", "completed"), [(["dp", None], None), (P("dp"), None), (["dp", mp.ANY], "tp"), (["dp", ...], "tp")]
)
def test_only_open_dimensions_are_completed(spec, completed):
    plan = mp.jit(lambda x, w: x @ w, MESH, specs={"x": spec, "w": ["tp", None]}).plan(X, W)
    assert spec_of(plan, "x") == ["dp", completed]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (["dpp", None], "no axis 'dpp'.*did you mean 'dp'"),
        ([2, -1], "no axis 2.*numbered 0 to 1"),
        (["dp", "dp"], "uses axis 'dp' twice"),
        ([("tp", "tp"), None], "uses axis 'tp' twice"),
        (["dp"], r"rank 1.*\(6, 16\) has rank 2.*end it with"),
        (["dp", None, None, ...], "rank 3"),
        (P("dp", None, None), "rank 3"),
        ("dp", "(not a spec; write a list|one spec an argument)"),
        (("dp", None), "not a spec; write a list"),
        ([..., "tp"], "may only come last"),
        ([1.5, None], "has the entry 1.5"),
    ],
    ids=str,
)
@pytest.mark.parametrize("way", ["specs", "out_specs", "shard_tensor", "shard_op", "concrete"])
def test_a_bad_spec_is_refused_with_its_line(spec, message, way):
    x = normal(6, 16)
    ways = {
        "specs": lambda: mp.jit(lambda x: x, MESH, specs={"x": spec}).plan(x),
        "out_specs": lambda: mp.jit(lambda x: x, MESH, out_specs=spec).plan(x),
        "shard_tensor": lambda: mp.jit(lambda x: mp.shard_tensor(x + 1, spec), MESH).plan(x),
        "shard_op": lambda: mp.jit(mp.shard_op(jnp.sin, in_specs=[spec]), MESH).plan(x),
        "concrete": lambda: mp.shard_tensor(x, spec, mesh=MESH),
    }
    with pytest.raises(mp.ShardingError, match=f"{HERE}.*{message}"):
        ways[way]()


def test_a_dropped_result_of_shard_tensor_is_warned_about():
    def step(x):
        y = x + 1
        mp.shard_tensor(y, ["dp", None])
        return y

    with pytest.warns(UserWarning, match=f"{HERE}.*use the result"):
        mp.jit(step, MESH).plan(X)


def layer(x, w):
    return mp.shard_tensor(jnp.tanh(x @ w), ["dp", "tp"], name="h")


def scanned(x, w):
    return lax.scan(lambda x, _: (layer(x, w), None), x, length=3)[0]


def gradient_of(fn):
    return jax.grad(lambda x, w: jnp.square(fn(x, w)).sum(), 1)


TRANSFORMED = {
    "plain": layer,
    "jit": jax.jit(layer),
    "grad": gradient_of(layer),
    "jvp": lambda x, w: jax.jvp(layer, (x, w), (x, w)),
    "second grad": gradient_of(gradient_of(layer)),
    "scan": scanned,
    "grad of scan": gradient_of(scanned),
    "grad of checkpoint": gradient_of(jax.checkpoint(layer)),
    "cond": lambda x, w: lax.cond(x[0, 0] < 100, layer, lambda x, _: x, x, w),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_shard_tensor_survives_transformations(name):
    fn = TRANSFORMED[name]
    want = plain(fn, X, W)  # first, so that JAX's caches hold a trace made outside mp.jit
    step = mp.jit(fn, MESH)
    assert spec_of(step.plan(X, W), "h") == ["dp", "tp"]
    assert step.plan(X, W).repeated_flops == 0
    assert_close(step(X, W), want)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_vmap_leaves_the_new_dimension_open(axis):
    fn = jax.vmap(lambda x: mp.shard_tensor(jnp.sin(x), ["dp", "tp"], name="h"), axis, axis)
    x, want = normal(8, 8, 8), ["dp", "tp"]
    want.insert(axis, None)
    step = mp.jit(fn, MESH)
    assert spec_of(step.plan(x), "h") == want
    assert_close(step(x), plain(fn, x))


def test_the_cotangent_gets_the_same_layout():
    step = mp.jit(jax.grad(lambda w: (X @ mp.shard_tensor(w, ["dp", "tp"])).sum()), MESH)
    plan = step.plan(W)
    assert plan.inputs[0].shard_spec == plan.outputs.shard_spec == ["dp", "tp"]


def test_outside_a_step_annotations_are_the_identity():
    bare = gradient_of(lambda x, w: jnp.tanh(x @ w))(X, W)
    assert_close(gradient_of(layer)(X, W), bare)
    with MESH:
        assert_close(jax.jit(gradient_of(layer))(X, W), bare)
        assert_close(gradient_of(layer)(X, W), bare)


def test_a_concrete_array_is_placed_if_a_mesh_is_known():
    assert len(mp.shard_tensor(jnp.asarray(X), ["dp", None]).devices()) == 1
    with MESH:
        placed = mp.shard_tensor({"x": X, "rate": 0.1}, ["dp", "tp"])
    assert (placed["x"].addressable_shards[0].data.shape, placed["rate"]) == ((4, 4), 0.1)
    assert mp.jit(lambda x: x, MESH).plan(placed["x"]).inputs[0].shard_spec == ["dp", "tp"]


def test_a_concrete_array_inside_a_step_is_annotated():
    step = mp.jit(lambda x: x @ mp.shard_tensor(W, [None, "tp"], mesh=MESH), MESH)
    assert step.plan(X).outputs.shard_spec == [None, "tp"]
    assert_close(step(X), X @ W)


def test_a_cached_trace_follows_the_mesh_of_each_step():
    inner = jax.jit(layer)
    with mp.ProcessMesh.grid(tp=2, dp=2):
        want = inner(X, W)
    for mesh in (MESH, mp.ProcessMesh.grid(tp=2, dp=4), mp.ProcessMesh.grid(dp=8, tp=1)):
        step = mp.jit(lambda x, w: inner(x, w), mesh)
        assert step.plan(X, W).tensors["h"].dist_attr.process_mesh == mesh
        assert step(X, W).addressable_shards[0].data.size == want.size // 8
        assert_close(step(X, W), want)


def test_shard_op_fixes_the_view_and_not_the_storage():
    matmul = mp.shard_op(jnp.matmul, in_specs=(["dp", None], [None, "tp"]))
    step = mp.jit(lambda x, w: matmul(x, w), MESH, specs={"w": ["tp", None]})
    plan = step.plan(X, W)
    (op,) = [op for op in plan.ops if op.name == "dot_general"]
    assert [attr.shard_spec for attr in (*op.inputs, *op.outputs)] == [["dp", None], [None, "tp"], ["dp", "tp"]]
    assert op.inputs[0].is_annotated("dims_mapping") and not op.outputs[0].is_annotated("dims_mapping")
    assert spec_of(plan, "w") == ["tp", None]
    assert_close(step(X, W), X @ W)


def test_shard_op_as_a_decorator_with_keywords_and_trees():
    @mp.shard_op(in_specs=(None, {"w": [None, "tp"]}), out_specs=({"y": ["dp", ...]}, None))
    def block(x, p, scale=1.0):
        """Its own."""
        return {"y": scale * x @ p["w"] + p["b"]}, x.sum()

    def fn(x, p):
        return block(x, scale=2.0, p=p)

    p, step = {"w": W, "b": normal(16)}, mp.jit(fn, MESH)
    assert (block.__name__, block.__doc__) == ("block", "Its own.")
    assert step.plan(X, p).outputs[0]["y"].shard_spec == ["dp", "tp"]
    assert_close(step(X, p), plain(fn, X, p))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_specs": P("dp")}, "one spec an argument"),
        ({"in_specs": ["dp", None]}, "one spec an argument"),
        ({"in_specs": (None, ["dp", None])}, "argument 1, which this call does not pass"),
        ({"out_specs": (None, None, None)}, "3 specs for 2 values"),
        ({"out_specs": ({"z": [None]}, None)}, r"no 'z' here, only \['y'\]"),
    ],
)
def test_specs_of_the_wrong_structure_are_refused(options, message):
    with pytest.raises(mp.ShardingError, match=f"{HERE}.*{message}"):
        mp.jit(mp.shard_op(lambda x: ({"y": x}, x), **options), MESH).plan(X)


def test_a_sub_mesh_is_recorded_and_runs_on_all_ranks():
    def fn(x, w):
        h = mp.shard_tensor(jnp.sin(x), [None, "tp"], mesh=MESH[1], name="h")
        return mp.shard_op(jnp.matmul, mesh=MESH[0])(h, w)

    step = mp.jit(fn, MESH)
    plan = step.plan(X, W)
    said = plan.annotated.tensors["h"].dist_attr
    assert (said.process_mesh, said.dims_mapping) == (MESH[1], [-1, 0])
    assert plan.tensors["h"].dist_attr.dims_mapping == [-1, 1]
    assert [op.process_mesh for op in plan.annotated.ops if op.name == "dot_general"] == [MESH[0]]
    assert_close(step(X, W), plain(fn, X, W))


def test_a_mesh_of_foreign_ranks_is_refused():
    other = mp.ProcessMesh([8, 9], ["x"])
    with pytest.raises(mp.ShardingError, match=HERE):
        mp.jit(lambda x: mp.shard_tensor(x + 1, ["x", None], mesh=other), MESH).plan(X)


TREE = {"blocks": [{"w": W, "b": normal(16)}, {"w": W, "b": normal(16)}], "count": np.int32(0)}


def stored(specs, params=TREE, batch=X):
    plan = mp.jit(lambda params, batch: (params, batch), MESH, specs=specs).plan(params, batch)
    return {path: str(t.dist_attr) for path, t in plan.tensors.items() if any(t.dist_attr.shard_spec)}


@pytest.mark.parametrize("pattern", ["params/*/w", "0/*/w", "*w", "params/*", "params/blocks/[01]", "0/blocks/?/w"])
def test_patterns_pass_over_leaves_of_another_rank(pattern):
    assert stored({pattern: [None, "tp"]}) == {f"params/blocks/{i}/w": "[-, tp]" for i in range(2)}


def test_the_first_pattern_wins():
    found = stored({"params/blocks/0/w": ["dp", None], "*/w": [None, "tp"], "batch/*": ["dp", ...]})
    assert found == {"params/blocks/0/w": "[dp, -]", "params/blocks/1/w": "[-, tp]", "batch": "[dp, -]"}
    with pytest.warns(UserWarning, match="has no effect"):
        stored({"*/w": [None, "tp"], "params/blocks/0/w": ["dp", None]})


def test_a_wildcard_passes_over_scalars_and_keys():
    batch = {"x": X, "rate": 0.1, "key": jax.random.key(0), "keys": jax.random.split(jax.random.key(0), 3)}
    assert stored({"batch/*": ["tp", ...]}, batch=batch) == {"batch/x": "[tp, -]"}


def test_a_wildcard_passes_over_a_raw_key():
    assert stored({"batch/*": ["tp", ...]}, batch={"x": X, "key": jax.random.PRNGKey(0)}) == {"batch/x": "[tp, -]"}


@pytest.mark.parametrize("empty", [(), None, {}, ((), ())])
def test_a_pattern_may_match_an_empty_subtree(empty):
    assert stored({"params/*": mp.Spread("dp"), "batch": ["dp", None]}, params=empty) == {"batch": "[dp, -]"}


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ({"params/blocks/*/weight": [None, "tp"]}, "matches no argument.*nearest paths are params/blocks/./w"),
        ({"2/x": ["dp"]}, "matches no argument"),
        ({"params/*": [None, None, "tp"]}, r"annotates nothing.*params/blocks/0/b \(16,\)"),
        ({"params/blocks": [None, "tp"]}, "params/blocks/0/b .*rank 2"),
        ({"params/count": ["dp"]}, "params/count .*rank 1"),
        ({("params",): ["dp"]}, "a key is a path pattern"),
        ([["dp", None]], "give a dict"),
    ],
)
def test_bad_patterns_are_refused(specs, message):
    with pytest.raises(mp.ShardingError, match=message) as refusal:
        stored(specs)
    assert refusal.match(HERE)


def test_specs_come_before_shard_tensor_which_comes_before_placement():
    def fn(a, b, c):
        return mp.shard_tensor(a, [None, "tp"]), mp.shard_tensor(b, [None, "tp"]), c

    x = mp.shard_tensor(X, ["tp", None], mesh=MESH)
    plan = mp.jit(fn, MESH, specs={"a": ["dp", None]}).plan(x, x, x)
    assert [attr.shard_spec for attr in plan.inputs] == [["dp", None], [None, "tp"], ["tp", None]]


def test_out_specs_are_shaped_like_the_result():
    def fn(x):
        return {"a": x, "b": (x + 1, x.sum())}, x.T

    step = mp.jit(fn, MESH, specs={"x": ["dp", None]}, out_specs=({"b": [None, "tp"]}, P()))
    (first, last), attrs = step(X), step.plan(X).outputs
    assert [x.sharding.shard_shape(x.shape) for x in (first["b"][0], last)] == [(8, 4), (16, 8)]
    assert attrs[1].is_annotated("dims_mapping") and not attrs[0]["a"].is_annotated("dims_mapping")
    assert_close((first, last), plain(fn, X))
