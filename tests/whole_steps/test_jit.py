"""Calling a step: state, donation, caches, and the plan's view of it."""

import contextlib
import dataclasses
import functools
import gc
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import meshpar as mp
from helpers import assert_close, bytes_on_a_device, normal, plain
from meshpar.mesh.devices import DeviceMap

MESH = mp.ProcessMesh.grid(dp=2, tp=4)
SPECS = {"params/up": [None, "tp"], "params/down": ["tp", None], "batch": ["dp", None]}
ADAM = optax.adam(1e-2, eps=1e-3)
X = normal(8, 16)

pytestmark = pytest.mark.filterwarnings("ignore:No annotation reaches")


def init(key):
    params = {
        "up": jax.random.normal(jax.random.fold_in(key, 1), (16, 32)) / 4,
        "bias": jnp.zeros(32),
        "down": jnp.full((32, 16), 0.1, np.float32),
    }
    return params, ADAM.init(params)


def train(params, opt_state, batch):
    def loss(p):
        return jnp.square(jnp.tanh(batch @ p["up"] + p["bias"]) @ p["down"] - batch).mean()

    value, grads = jax.value_and_grad(loss)(params)
    updates, opt_state = ADAM.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, value


def state():
    return jax.jit(init)(jax.random.key(0))


def trainer(mesh=MESH, **options):
    return mp.jit(train, mesh, **{"specs": SPECS, "donate_argnums": (0, 1), **options})


@contextlib.contextmanager
def nothing_compiles():
    seen = []

    def listen(event, *_, **details):
        if "/compile/" in event and "_multi_slice" not in str(details):  # JAX splits one device's array with that
            seen.append((event, details))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not seen


@pytest.mark.parametrize("start", ["one device", "numpy", "place", "create", "another mesh"])
def test_training_compiles_once(start):
    step, (params, opt_state), want = trainer(), state(), state()
    plan = step.plan(params, opt_state, X)
    params, opt_state = {
        "one device": lambda: (params, opt_state),
        "numpy": lambda: jax.device_get((params, opt_state)),
        "place": lambda: plan.place(params, opt_state),
        "create": lambda: plan.create(init, jax.random.key(0)),
        "another mesh": lambda: jax.device_put((params, opt_state), jax.NamedSharding(jax.make_mesh((4,), "x"), P())),
    }[start]()
    on_one, by_column = jax.device_put(X, jax.devices()[3]), mp.shard_tensor(X, [None, "tp"], mesh=MESH)
    batches = [X, X, X.astype(np.float64), jnp.asarray(X), on_one, X, X, by_column, X]
    params, opt_state, loss = step(params, opt_state, X)
    with nothing_compiles():
        for batch in batches:
            params, opt_state, loss = step(params, opt_state, batch)
    for _ in range(len(batches) + 1):
        *want, want_loss = plain(train, *want, X)
    assert_close((params, opt_state, loss), (*want, want_loss), 1e-4)


def test_alternating_shapes_compile_once_each():
    step, (params, opt_state) = trainer(), state()
    for batch in (X, X[:4]):
        params, opt_state, _ = step(params, opt_state, batch)
    with nothing_compiles():
        for size in (8, 8, 8, 4, 8, 4, 4, 4, 8, 8):
            params, opt_state, _ = step(params, opt_state, X[:size])
    assert opt_state[0].count == 12


def test_weak_types_are_kept():
    def fn(count, x):
        return count + 1, x * count

    step, x = mp.jit(fn, MESH, specs={"x": ["dp", "tp"]}), X.astype(jnp.bfloat16)
    count, y = step(1.0, x)
    with nothing_compiles():
        for _ in range(3):
            count, y = step(count, x)
        step(2.5, x)
    assert_close((count, y), jax.jit(fn)(4.0, x))
    assert step(np.float32(2), x)[1].dtype == np.float32


def test_a_changed_setting_traces_again():
    step = mp.jit(lambda key: jax.random.bits(key, (8,)), MESH, out_specs=["dp"])
    for partitionable in (True, True, True, False):
        with jax.threefry_partitionable(partitionable):
            assert_close(step(jax.random.key(0)), jax.random.bits(jax.random.key(0), (8,)))


def test_clearing_jaxs_caches_forgets_the_plans():
    scale = [1.0]
    step = mp.jit(lambda x: x * scale[0], MESH, specs={"x": ["dp", "tp"]})
    (placed,), plan = step.plan(X).place(X), weakref.ref(step.plan(X))
    for x in (X, placed, placed):
        step(x)
        scale[0] += 1
        jax.clear_caches()
        assert_close(step(x), X * scale[0])
    gc.collect()
    assert plan() is None


def test_jaxs_list_of_caches_keeps_no_plan_alive():
    plan = weakref.ref(mp.jit(jnp.sin, MESH).plan(X))
    gc.collect()
    assert plan() is None


def test_an_error_in_a_running_step_is_not_retried():
    calls = []

    def check(x):
        calls.append(x)
        if x < 0:
            raise ValueError("negative")
        return x

    step = mp.jit(lambda x: jax.pure_callback(check, x, x), mp.ProcessMesh([0], ["dp"]))
    for _ in range(3):
        step(np.float32(1)).block_until_ready()
    with pytest.raises(Exception, match="negative"):
        step(np.float32(-1)).block_until_ready()
    assert len(calls) == 4


def test_state_comes_back_as_it_went_in():
    def fn(x, a, b):
        return x + b["w"].T, {"w": a["w"].T}, {"w": b["w"].T}

    specs, w = {"x": [None, "dp"], "a/w": ["dp", None], "b/w": ["tp", None]}, normal(8, 8)

    def outputs(**options):
        plan = mp.jit(fn, MESH, specs=specs, **options).plan(w, {"w": w}, {"w": w})
        return [attr.shard_spec for attr in jax.tree.leaves(plan.outputs)]

    assert outputs()[1:] == [["dp", None], ["tp", None]]
    assert outputs(donate_argnames=("x", "b")) == [[None, "dp"], ["tp", None], ["dp", None]]
    assert outputs(out_specs=(None, [None, "tp"], None))[1] == [None, "tp"]


def test_donation_frees_what_was_donated_and_nothing_else():
    step, originals = trainer(), state()
    params, opt_state, batch = step.plan(*originals, X).place(*originals, X)
    step(params, opt_state, batch)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves((params, opt_state)))
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((originals, batch)))


def test_an_array_may_be_passed_twice_when_it_has_to_move():
    step, x = mp.jit(lambda a, b: (a + 1, b + 2), MESH, donate_argnums=(0, 1)), jnp.ones(8)
    assert_close(step(x, x), (np.full(8, 2, np.float32), np.full(8, 3, np.float32)))


@pytest.mark.parametrize("batch", [X[0], jax.ShapeDtypeStruct(X.shape, X.dtype)], ids=["rank", "shape"])
def test_a_refusal_consumes_nothing(batch):
    step, (params, opt_state) = trainer(), state()
    for _ in range(3):
        params, opt_state, _ = step(params, opt_state, X)
    with pytest.raises(mp.ShardingError):
        step(params, opt_state, batch)
    assert step(params, opt_state, X)[1][0].count == 4


def test_a_donated_argument_used_again_is_named():
    step, (params, opt_state) = trainer(), state()
    params, opt_state = step.plan(params, opt_state, X).place(params, opt_state)
    _, fresh, _ = step(params, opt_state, X)
    with pytest.raises(mp.ShardingError, match=r"test_jit.py:\d+.*params/bias.*donated"):
        step(params, fresh, X)
    assert not fresh[0].count.is_deleted()


def test_a_placed_array_may_be_donated_twice():
    step = mp.jit(lambda a, b: (a + 1, b + 2), MESH, specs={"*": ["dp"]}, donate_argnums=(0, 1))
    a, b = step(*step(np.zeros(8, np.float32), np.zeros(8, np.float32)))
    assert_close(step(a, a), (np.full(8, 3, np.float32), b))


def test_a_step_keeps_no_argument_alive():
    step, x = mp.jit(lambda x: x + 1, MESH, specs={"x": ["dp", "tp"]}), jnp.asarray(X)
    step(x)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_lower_gives_an_executable_for_placed_arguments():
    step, shapes = trainer(), jax.eval_shape(lambda: (*state(), X))
    compiled = step.lower(*shapes).compile()
    assert compiled.memory_analysis().alias_size_in_bytes > 0
    assert_close(compiled(*step.plan(*shapes).place(*state(), X)), plain(train, *state(), X))


def test_compiler_options_reach_the_compiler():
    with pytest.raises(Exception, match="no_such_option"):
        trainer(compiler_options={"no_such_option": True})(*state(), X)


def test_a_plan_needs_no_devices():
    step = trainer(mp.ProcessMesh.grid(dp=64, tp=8))
    args = (*jax.eval_shape(state), jax.ShapeDtypeStruct((128, 16), np.float32))
    plan = step.plan(*args)
    assert plan is step.plan(*args)
    assert jax.tree.structure(plan.inputs) == jax.tree.structure(args)
    assert plan.outputs[:2] == plan.inputs[:2]
    moment = plan.tensors["opt_state/0/mu/bias"]
    assert (moment.shape, moment.dtype, moment.dist_attr.shard_spec) == ((32,), np.float32, ["tp"])
    assert not moment.dist_attr.is_annotated("dims_mapping")
    assert plan.annotated.tensors["1/0/mu/bias"].dist_attr.shard_spec == [None]
    matmuls = [op for op in plan.ops if op.name == "dot_general"]
    assert matmuls[1].outputs[0].partial == ("tp",) and "test_jit.py" in matmuls[1].source
    assert plan.bytes_sent == sum(collective.bytes_sent for collective in plan.collectives) > 0
    assert {collective.phase for collective in plan.collectives} >= {"forward", "backward"}
    assert plan.repeated_flops == 0 and plan.peak_memory > 0 and "dp=64" in str(plan)
    for needs_devices in (lambda: step.lower(*args), lambda: plan.shardings, lambda: plan.place(*state())):
        with pytest.raises(mp.ShardingError, match=r"512.*(jax_num_cpu_devices|device_count)"):
            needs_devices()


def test_create_makes_each_leaf_split_and_equal_to_the_plain_one():
    plan = trainer().plan(*jax.eval_shape(state), X)
    made = plan.create(init, jax.random.key(0))
    assert jax.tree.map(lambda x: x.sharding, made) == plan.shardings[:2]
    assert bytes_on_a_device(made[0]) == bytes_on_a_device(state()[0]) / 4
    assert_close(made, state())


def test_create_takes_static_and_placed_arguments():
    def make(width, name, like):
        return ({"w": jnp.ones((8, width)) * like.sum() * len(name)},)

    plan = mp.jit(lambda p: p, MESH, specs={"p": ["dp", "tp"]}).plan({"w": X})
    like = jax.device_put(np.ones(4, np.float32), jax.NamedSharding(jax.make_mesh((4,), "x"), P("x")))
    assert_close(plan.create(make, 16, "ab", like), ({"w": np.full((8, 16), 8, np.float32)},))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: state()[0], "returns a dict; return a tuple"),
        (lambda: state()[::-1], "for argument params, but the plan is for"),
        (lambda: (*state(), X[:4]), r"batch as float32\[4, 16\], but the plan is for float32\[8, 16\]"),
        (lambda: (*state(), X, X), "4 arguments, but the step takes 3"),
    ],
)
def test_create_refuses_what_does_not_fit(make, message):
    with pytest.raises(mp.ShardingError, match=message):
        trainer().plan(*jax.eval_shape(state), X).create(make)


def test_an_unused_axis_is_warned_about_once():
    step = trainer(specs={"batch": ["dp", None]})
    with pytest.warns(UserWarning, match="axis 'tp'.*75% of the work") as caught:
        step.plan(*state(), X)
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert step.plan(*state(), X).repeated_flops > 0
        trainer().plan(*state(), X)


@dataclasses.dataclass(frozen=True)
class Config:
    repeats: int


def test_keyword_and_static_arguments():
    @mp.jit(mesh=MESH, specs={"x": ["dp", ...], "w": [None, "tp"]}, static_argnames=("config", "mode"))
    def step(x, config, scale=1.0, *, w, mode="add", **extra):
        y = jnp.tile(x @ w, (config.repeats, 1)) * scale
        return y + extra.get("shift", 0) if mode == "add" else -y

    w = normal(16, 4)
    for args, kwargs in [
        ((X, Config(1)), {}),
        ((X, Config(2), 3.0), {"mode": "negate"}),
        ((), {"config": Config(2), "x": X, "shift": 1.0}),
    ] * 3:
        assert_close(step(*args, w=w, **kwargs), step.__wrapped__(*args, w=w, **kwargs))
    assert step.plan(X, Config(1), w=w).inputs[1] is None


def test_equal_static_values_of_different_types_are_told_apart():
    step = mp.jit(lambda x, k: x * k, MESH, static_argnums=-1)
    assert [step(np.arange(8), k).dtype for k in (1, 1, 1, 1.0)] == [np.int32] * 3 + [np.float32]


def test_leaves_that_are_not_arrays_are_static():
    def fn(x, options):
        return {"y": options["activation"](x), "name": options["name"], "nothing": None}

    step = mp.jit(fn, MESH, specs={"x": ["dp", "tp"]})
    for activation in (jnp.sin, jnp.sin, jnp.sin, jnp.cos):
        found = step(X, {"activation": activation, "name": "a"})
        assert (found["name"], found["nothing"]) == ("a", None)
        assert_close(found["y"], activation(X))


def test_methods_partials_and_starred_arguments():
    class Model:
        scale = 3

        @mp.jit(mesh=MESH, specs={"x": ["dp", "tp"]})
        def apply(self, x):
            return self.scale * x

    assert_close(Model().apply(X), 3 * X)
    assert Model().apply.plan(X).outputs.shard_spec == ["dp", "tp"]
    partial = functools.partial(lambda k, *xs: k * sum(xs), 2)
    assert_close(mp.jit(partial, MESH, specs={"1": ["dp", "tp"]})(X, X), 4 * X)


def test_steps_with_no_arguments_results_or_ops():
    assert_close(mp.jit(lambda: jnp.arange(8), MESH, out_specs=["tp"])(), jnp.arange(8))
    assert mp.jit(lambda x: None, MESH)(X) is None
    same = mp.jit(lambda x, unused: (x, x, 1.5), MESH, specs={"x": ["dp", "tp"]})
    assert_close(same(X, X), (X, X, np.float32(1.5)))


def test_the_mesh_may_come_from_around_the_call():
    step = mp.jit(lambda x: x + 1, specs={"x": ["dp", None]})
    with pytest.raises(mp.ShardingError, match="has no mesh"):
        step(X)
    for ways in (2, 2, 2, 4, 4, 4, 8):
        with mp.ProcessMesh.grid(dp=ways):
            assert len(step(X).devices()) == ways
    assert len(step(mp.shard_tensor(X, [None, "tp"], mesh=MESH)).devices()) == 8


def test_a_grid_and_a_list_of_the_same_ranks_do_not_share_a_plan(monkeypatch):
    monkeypatch.setattr(DeviceMap, "lookup", lambda self, count, **_: jax.devices()[:: -1 if self.grid else 1])
    step = mp.jit(jnp.sin, specs={"0": ["dp", None]})
    for mesh, ids in [(mp.ProcessMesh.grid(dp=2), [7, 6]), (mp.ProcessMesh([0, 1], ["dp"]), [0, 1])]:
        with mesh:
            assert step.plan(X).shardings[0].mesh.device_ids.tolist() == ids


def test_ranks_choose_the_devices():
    mesh = mp.ProcessMesh([[5, 2], [7, 0]], ["dp", "tp"])
    found = mp.jit(lambda x: x @ x.T, mesh, specs={"x": ["dp", "tp"]})(X)
    assert [device.id for device in found.sharding.mesh.devices.flat] == [5, 2, 7, 0]
    assert_close(found, X @ X.T)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: mp.jit(MESH), "in place of a function"),
        (lambda: mp.jit(train, {"dp": 8}), "ProcessMesh"),
        (lambda: mp.jit(train, MESH, donate_argnums=3), "donate_argnums has 3"),
        (lambda: mp.jit(train, MESH, static_argnames="bach"), "static_argnames has 'bach'"),
        (lambda: mp.jit(train, MESH, static_argnums=0, donate_argnames="params"), "both static and donated"),
        (lambda: mp.jit(lambda x: 0, MESH, static_argnums=0)([1]), "cannot be hashed"),
        (lambda: mp.jit(lambda x: 0, MESH)({"names": np.array(["a"])}), "x/names"),
        (lambda: mp.jit(train, mp.ProcessMesh([[0, 1], [2]])), "ragged"),
        (lambda: mp.jit(train, mp.ProcessMesh([0, 0])), "rank 0"),
    ],
)
def test_bad_uses_of_jit_are_refused(attempt, message):
    with pytest.raises(mp.ShardingError, match=message):
        attempt()


def test_a_step_that_reads_only_empty_slices():
    step = mp.jit(lambda x: x[:, :0] @ x[:0], mp.ProcessMesh.grid(dp=4), specs={"x": ["dp", None]})
    np.testing.assert_array_equal(step(np.ones((8, 8), np.float32)), np.zeros((8, 8)))
