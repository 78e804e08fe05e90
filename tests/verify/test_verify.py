"""`register_rule`, and `verify`, which catches a wrong rule."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import meshpar as mp
from helpers import assert_close, compiled_bytes, normal

MESH = mp.ProcessMesh.grid(dp=2, tp=4)
X, W = normal(8, 16), normal(16, 16)
SPECS = {"x": ["dp", "tp"]}

pytestmark = pytest.mark.filterwarnings("ignore:No annotation reaches")


def primitive(fn, rule=None):
    """A new one each time, so that no test sees another's rule."""
    made = Primitive("custom")
    made.def_abstract_eval(lambda *xs, **params: jax.make_jaxpr(lambda *xs: fn(*xs, **params))(*xs).out_avals[0])
    mlir.register_lowering(made, mlir.lower_fun(fn, multiple_results=False))
    if rule:
        mp.register_rule(made, rule)
    return made


def running_sum(x, axis=1):
    return jnp.cumsum(x, axis)


def test_a_primitive_with_no_rule_runs_gathered():
    op = primitive(running_sum)
    mlir.register_lowering(op, lambda *args: mlir.lower_fun(running_sum, multiple_results=False)(*args))  # opaque
    step = mp.jit(lambda x: op.bind(x), MESH, specs=SPECS)
    with pytest.warns(mp.ShardingWarning, match=r"custom at test_verify.py:\d+ runs on replicated .*register_rule"):
        assert_close(step(X), np.cumsum(X, 1))
    assert step.plan(X).bytes_sent == X.nbytes * 7 / 8


def test_a_rule_splits_and_sums():
    matmul = primitive(jnp.matmul, "b i, i j -> b j")
    step = mp.jit(lambda x, w: matmul.bind(x, w), MESH, specs={**SPECS, "w": ["tp", None]})
    plan = step.plan(X, W)
    assert [str(op.outputs[0]) for op in plan.ops] == ["[dp, -] partial tp"]
    assert_close(step(X, W), X @ W)
    assert mp.verify(step, X, W) is None


@pytest.mark.parametrize(("axis", "spec"), [(0, [None, "tp"]), (1, ["dp", None])])
def test_a_rule_may_depend_on_shapes_and_parameters(axis, spec):
    def rule(shape, *, axis):
        names = " ".join("_" if dim == axis else f"d{dim}" for dim in range(len(shape)))
        return f"{names} -> {names}"

    op = primitive(running_sum, rule)
    step = mp.jit(lambda x: op.bind(x, axis=axis), MESH, specs={"x": spec})
    assert_close(step(X), np.cumsum(X, axis))
    assert compiled_bytes(step, X) == 0


@pytest.mark.parametrize(
    ("rule", "message"),
    [("b i", "is not a rule"), (3, "is not a rule"), ("b -> b", "does not fit"), ("b b -> b b", "both size 8")],
)
def test_a_malformed_rule_is_refused(rule, message):
    with pytest.raises(mp.ShardingError, match=rf"test_verify.py:\d+.*{message}"):
        mp.jit(lambda x: primitive(running_sum, rule).bind(x), MESH).plan(X)


def faulty_layer(op, x):
    return jnp.tanh(op.bind(jnp.sin(x)))


FAULTY_LINE = inspect.getsourcelines(faulty_layer)[1] + 1
PLACES = {
    "top": faulty_layer,
    "scan": lambda op, x: lax.scan(lambda c, _: (faulty_layer(op, c) + x, None), 0 * x, length=3)[0],
    "while": lambda op, x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, faulty_layer(op, c[1])), (0, x)),
    "cond": lambda op, x: lax.cond(x.sum() < 1e3, lambda: faulty_layer(op, x), lambda: x),
    "small update": lambda op, x: x - 1e-5 * faulty_layer(op, x),
    "bfloat16": lambda op, x: faulty_layer(op, x.astype(jnp.bfloat16)),
    "constrained": lambda op, x: faulty_layer(op, lax.with_sharding_constraint(x, P("dp", "tp"))),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_wrong_rule_is_found(place):
    def step(rule):
        op = primitive(running_sum, rule)
        return mp.jit(lambda x: PLACES[place](op, x), MESH, specs=SPECS, donate_argnums=0)

    x = mp.shard_tensor(X, ["dp", "tp"], mesh=MESH)
    assert mp.verify(step("b _ -> b _"), x) is None
    with pytest.raises(mp.ShardingError, match=rf"^custom at test_verify.py:{FAULTY_LINE} .*\[dp, tp\]") as refusal:
        mp.verify(step("b i -> b i"), x)
    assert ("iteration 2" in str(refusal.value)) == (place == "scan")
    assert not x.is_deleted()


def test_a_rule_that_gives_the_wrong_shape_is_found():
    op = primitive(lambda x: jnp.broadcast_to(x.sum(1, keepdims=True), (len(x), 16)), "b i -> b i")
    with pytest.raises(mp.ShardingError, match=r"^custom at test_verify.py:\d+"):
        mp.verify(mp.jit(lambda x: op.bind(x) + x, MESH, specs=SPECS), X)


def test_a_wrong_rule_is_found_in_a_pipeline():
    op = primitive(running_sum, "b i -> b i")
    step = mp.jit(lambda w, x: faulty_layer(op, x) @ w, MESH, specs=SPECS, pipeline=mp.Pipeline(2))
    with pytest.raises(mp.ShardingError, match=rf"^custom at test_verify.py:{FAULTY_LINE}"):
        mp.verify(step, W, X)


def test_a_difference_that_no_op_explains_is_reported():
    offsets = iter(range(2))
    with pytest.raises(mp.ShardingError, match="result y differs from one device's"):
        mp.verify(mp.jit(lambda x: {"y": x + next(offsets)}, MESH, specs=SPECS), X)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_rounding_that_adam_blows_up_is_no_alarm_and_nothing_is_updated(dtype):
    def train(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: jnp.square(model(x) - x).mean())(model)
        optimizer.update(model, grads)
        return loss

    options = {"rngs": nnx.Rngs(0), "dtype": dtype}  # a bias before batch norm has a gradient of pure rounding error
    layers = nnx.Linear(16, 32, **options), nnx.BatchNorm(32, **options), nnx.Dropout(0.1, rngs=options["rngs"])
    model = nnx.Sequential(*layers, nnx.relu, nnx.Linear(32, 16, **options))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    step = mp.jit(train, MESH, specs=SPECS, donate_argnums=(0, 1))
    step.plan(model, optimizer, X).place(model, optimizer)
    before = jax.tree.leaves(model)
    assert mp.verify(step, model, optimizer, x=X) is None
    assert all(a is b and not a.is_deleted() for a, b in zip(before, jax.tree.leaves(model)))
    assert optimizer.step[...] == 0


def test_results_of_every_kind_and_a_shard_map():
    def fn(x, key, scale):
        y = jax.shard_map(lambda x: lax.psum(x, "tp"), in_specs=P("dp", "tp"), out_specs=P("dp"))(x)
        return y * scale, jnp.log(x), x.argmax(1), x > 0, x * 1j, x[:0], jax.random.split(key, 4), x.sum() / 0

    assert mp.verify(mp.jit(fn, MESH, specs=SPECS), X, jax.random.key(0), 2.0) is None


def test_arrays_with_explicit_axes():
    with jax.set_mesh(jax.make_mesh((2, 4), ("dp", "tp"))):
        assert mp.verify(mp.jit(lambda x: x @ x.T), jax.device_put(X, P("dp", "tp"))) is None


def test_only_a_step_can_be_verified():
    with pytest.raises(mp.ShardingError, match=r"give it what mp\.jit returned"):
        mp.verify(jnp.sin, X)
