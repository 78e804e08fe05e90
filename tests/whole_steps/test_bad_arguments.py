"""An argument of the wrong kind is refused with the user's line, the value and a fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import meshpar as mp
from helpers import assert_close, normal

MESH = mp.ProcessMesh.grid(dp=2)
X, PAIR, SCALAR = normal(4, 2), np.arange(2), np.array(1)
SHAPE = jax.ShapeDtypeStruct(X.shape, X.dtype)


def update(w, batch):
    return w + batch


def step(**options):
    return mp.jit(update, MESH, specs={"batch": ["dp", None]}, **options)


def plan():
    return step().plan(X, X)


def deleted():
    x = jnp.array(X)
    x.delete()
    return x


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: mp.jit(update, donate_argnames=1), "donate_argnames has 1, .* index in donate_argnums"),
        (lambda: mp.jit(update, static_argnames=0), "static_argnames has 0, .* index in static_argnums"),
        (lambda: mp.jit(update, static_argnames=[["w"]]), r"has \['w'\], which is not a name"),
        (lambda: mp.jit(update, donate_argnums=SCALAR), r"donate_argnums has array\(1\)"),
        (lambda: mp.jit(update, compiler_options="fast"), "compiler_options is 'fast'; give a dict"),
        (lambda: mp.jit(update, compiler_options={1: 2}), "compiler_options is {1: 2}"),
        (lambda: mp.jit(update, compiler_options={"a": []}), r"compiler_options is {'a': \[\]}"),
        (lambda: mp.Hardware("h100", domain=10**20), "domain=100,000,000,000,000,000,000, .* give their number"),
        (lambda: mp.DistAttr(MESH, ["dp"]), "read from a plan"),
        (lambda: mp.ProcessMesh(jax.random.key(0)), "give its ranks as lists"),
        (lambda: mp.Spread("dp", regather=jax.random.key(0)), "give True, False or None"),
        (lambda: mp.Pipeline(np.int32(2**16), virtual_stages=np.int32(2**16)), "is too large"),
        (lambda: step()(2**40, X), "passes w as 1099511627776, which does not fit int32"),
        (lambda: mp.Spread("dp", min_bytes=np.nan), "min_bytes is nan; give a number"),
        (lambda: mp.Spread("dp", regather=PAIR), "regather is array.*; give True"),
        (lambda: mp.per_microbatch(None, 2), "loss_fn is None; give a function"),
        (lambda: mp.per_microbatch(update, 2, reduce=PAIR), "reduce is array.*; give 'mean'"),
        (lambda: mp.per_microbatch(update, 2, has_aux=PAIR), "has_aux is array.*; give True"),
        (lambda: mp.stage(update), "got <function update.*; stages are numbered"),
        (lambda: mp.stage(0)(3), "applied to 3, which is not a function; decorate one"),
        (lambda: mp.stage(10**20), "got 100000000000000000000; stages are numbered"),
        (lambda: mp.segment(SCALAR, 1), "must be a list of layers, not array"),
        (lambda: plan().create({"w": X}), "got a dict in place of a function; .* plan.place"),
        (lambda: plan().create(lambda w: (w,), deleted()), "init_args/0 was donated"),
        (lambda: plan().create(lambda w: (w,), SHAPE), "init_args/0 is a ShapeDtypeStruct"),
        (lambda: plan().create(lambda _: (X,), np.array(["a"])), "init_args/0 has dtype <U1"),
        (lambda: plan().place(deleted()), "passes w, which was donated"),
        (lambda: plan().place(SHAPE), "a ShapeDtypeStruct for w"),
        (lambda: plan().why(["w"]), r"no tensor \['w'\]; give one path or name as a string, such as w"),
        (lambda: plan().tensors["v"], "no tensor 'v'; the nearest are"),
        (lambda: plan().inputs[0].is_annotated(PAIR), "no such field; ask for one of"),
        (lambda: mp.ProcessMesh([0], SCALAR), "dim_names must be a list"),
        (lambda: mp.ProcessMesh([0], devices=jnp.array(1)), "devices must be a list"),
        (lambda: MESH[::PAIR], "use integer bounds"),
        (lambda: MESH.group("dp", rank=0).rngs(shared={"a": 2**64}), "'a' of shared has seed .* 64 signed bits"),
        (lambda: mp.Group(2, 0), "ranks 2 and index 0; give a tuple"),
        (lambda: mp.Group((0, 1), None), "index None"),
        (lambda: mp.Topology(2, {}, fused={"a": [PAIR]}), "give a list of axes"),
    ],
)
def test_the_refusal_gives_the_line_and_the_value(attempt, message):
    with pytest.raises(mp.ShardingError, match=message) as caught:
        attempt()
    assert f"test_bad_arguments.py:{attempt.__code__.co_firstlineno}" in str(caught.value)


@pytest.mark.parametrize("is_placed", [False, True])
def test_a_deleted_argument_of_a_repeated_call_is_named_and_nothing_is_consumed(is_placed):
    donating = step(donate_argnames="w")
    w, batch = donating.plan(X, X).place(X, X)
    batch = batch if is_placed else jnp.array(X)
    w = donating(w, batch)
    batch.delete()
    with pytest.raises(mp.ShardingError, match="passes batch, which was donated to an earlier call, or deleted"):
        donating(w, batch)
    assert_close(w, X + X)


@pytest.mark.parametrize(
    "options",
    [
        {"donate_argnames": None, "static_argnums": None},
        {"donate_argnames": {"w"}, "static_argnames": False},
        {"compiler_options": [("xla_embed_ir_in_executable", True)]},
    ],
)
def test_other_spellings_of_the_options_are_taken(options):
    assert_close(step(**options)(X, X), X + X)


def test_a_plan_has_no_tensor_by_a_list():
    assert ["w"] not in plan().tensors


@pytest.mark.parametrize("options", [{"xla_fast": True}, {"xla_embed_ir_in_executable": "very"}])
def test_an_option_that_the_compiler_does_not_take_consumes_nothing(options):
    donating = step(donate_argnames="w", compiler_options=options)
    w, batch = donating.plan(X, X).place(X, X)
    for attempt in (donating, donating, donating.lower):
        with pytest.raises(mp.ShardingError, match=rf"arguments.py:\d+: .* not take '{min(options)}'.* or remove it"):
            attempt(w, batch)
    assert_close(w, X)


def test_a_step_with_options_cannot_be_nested():
    with pytest.raises(mp.ShardingError, match=r"test_bad_arguments.py:\d+ .* give them to the outermost jax.jit"):
        jax.jit(step(compiler_options={"xla_embed_ir_in_executable": True}))(X, X)


@pytest.mark.parametrize("number", [np.int64, np.uint8])
def test_numpy_integers_are_integers(number):
    def fn(w, power, batch):
        return w + mp.per_microbatch(lambda w, x: (x @ w.T).mean() ** power, number(2), batch=number(1))(w, batch)

    options = {
        "specs": {number(0): mp.Spread("dp", min_bytes=number(8)), "batch": [number(0), None]},
        "pipeline": mp.Pipeline(number(2), batch=np.array([2], number)),
        "hardware": mp.Hardware("h100", domain=number(2)),
        "static_argnums": number(1),
        "donate_argnums": np.array([0], number),
        "compiler_options": {"xla_backend_optimization_level": number(0)},
    }
    assert_close(mp.jit(fn, mp.ProcessMesh.grid(dp=number(2)), **options)(X, 1, X), fn(X, 1, X))
