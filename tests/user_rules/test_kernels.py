"""`shard_op(rule=...)`, and the checks on rules that users write."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Primitive
from jax.interpreters import mlir

import meshpar as mp
from helpers import assert_close, normal, plain, shaped, text_for
from kernels import by_rows, fused_softmax, norm, norm_by_rows, softmax_by_rows
from meshpar.rules import registry
from random_functions import on_host

MESH = mp.ProcessMesh.grid(dp=4, tp=2)
ROWS = {"x": [("dp", "tp"), None]}
X, W = normal(32, 8), normal(8, 8) / 3

pytestmark = pytest.mark.filterwarnings("ignore:No annotation reaches")


def stack_of(kernel, around=lambda layer: layer):
    def loss(weights, x):
        layer = around(lambda x, w: (kernel(x @ w, w[0]), None))
        return jnp.square(lax.scan(layer, x, weights)[0]).mean()

    return loss


KERNELS = {
    "its result is its residual": (lambda x, _: softmax_by_rows(x), lambda x, _: jax.nn.softmax(x)),
    "a residual in its own order": (norm_by_rows, norm),
}
SETTINGS = {
    "data": ({"dp": 4, "tp": 2}, None),
    "microbatches": ({"dp": 4, "tp": 2}, mp.Pipeline(2)),
    "stages": ({"pp": 2, "dp": 2, "tp": 2}, mp.Pipeline(4)),
    "zero bubble": ({"pp": 2, "dp": 2, "tp": 2}, mp.Pipeline(2, schedule="zero_bubble")),
}


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_trains_with_no_gather(name, setting, checkpointed):
    (kernel, reference), (mesh, pipeline) = KERNELS[name], SETTINGS[setting]
    fn = jax.value_and_grad(stack_of(kernel, jax.checkpoint) if checkpointed else stack_of(kernel))
    step, weights = mp.jit(fn, mp.ProcessMesh.grid(**mesh), specs=ROWS, pipeline=pipeline), jnp.stack([W, W.T])
    assert_close(step(weights, X), plain(jax.value_and_grad(stack_of(reference)), weights, X), 1e-4)
    assert {c.kind for c in step.plan(weights, X).collectives if "dp" in c.axes} == {"all-reduce"}


def test_under_per_microbatch():
    fn = jax.grad(mp.per_microbatch(stack_of(norm_by_rows), 2))
    step = mp.jit(fn, mp.ProcessMesh.grid(pp=2, dp=4), specs={"x": ["dp", None]}, pipeline=mp.Pipeline(2))
    weights = jnp.stack([W, W.T])
    assert_close(step(weights, X), plain(jax.grad(stack_of(norm)), weights, X), 1e-4)


def kernel_calls(step, *args):
    return len(re.findall(r"\bpallas_call\[", str(jax.make_jaxpr(step)(*args))))


@pytest.mark.parametrize(("forward", "calls"), [(["dp", None], 2), ([None, None], 3)], ids=["alike", "unlike"])
def test_the_backward_pass_reads_saved_residuals_only_if_it_is_split_alike(forward, calls):
    def fn(kernel, x, scale, cotangent):
        y, pullback = jax.vjp(lambda x: kernel(x, scale), x)
        return y, *pullback(cotangent)

    args, rows = (X, W[0], np.sin(X)), ["dp", None]
    step = mp.jit(functools.partial(fn, norm_by_rows), MESH, specs={"0": forward, "2": rows}, out_specs=(forward, rows))
    assert_close(step(*args), plain(functools.partial(fn, norm), *args))
    assert kernel_calls(step, *args) == calls


DERIVATIVES = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w)),
    "jacobian": lambda f: lambda x, w: jax.jacrev(lambda x: f(x, w).sum(0))(x),
    "vmap of grad": lambda f: (
        lambda x, w: jax.vmap(jax.grad(lambda w, x: f(x, w).var()), (None, 0))(w, jnp.stack([x, -x]))
    ),
    "grad of vmap": lambda f: jax.grad(lambda x, w: jax.vmap(f, (None, 1))(x, jnp.stack([w, -w], 1)).var(), (0, 1)),
    "second": lambda f: jax.grad(lambda x, w: jnp.square(jax.grad(lambda w: f(x, w).var())(w)).sum(), (0, 1)),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_other_derivatives(name):
    def layer(x, w):
        return on_host(x @ w)

    fn = DERIVATIVES[name](mp.shard_op(layer, rule="m _, _ n -> m n"))
    step = mp.jit(fn, MESH, specs={"0": ["dp", None], "1": [None, "tp"]})
    assert_close(step(X, W), plain(DERIVATIVES[name](layer), X, W), 1e-4)


def test_a_factor_that_is_summed():
    matmul = mp.shard_op(jnp.matmul, rule="m k, k n -> m n")
    step = mp.jit(jax.grad(lambda x, w: matmul(x, w).var(), (0, 1)), MESH, specs={"x": ["dp", "tp"]})
    assert_close(step(X, W), plain(jax.grad(lambda x, w: (x @ w).var(), (0, 1)), X, W))
    assert (step.plan(X, W).flops, step.plan(X, W).repeated_flops) == (3 * 2 * 32 * 8 * 8 / 8, 0)


@pytest.mark.parametrize("tp", [2, 4])
def test_products_of_factors_split_grouped_heads(tp):
    attend = mp.shard_op(jax.nn.dot_product_attention, rule="b _ (h g) _, b _ h _, b _ h _ -> b _ (h g) _")
    args = normal(2, 5, 8, 4), normal(2, 5, 2, 4), normal(2, 5, 2, 4, seed=1)
    ours, theirs = (
        jax.grad(lambda *qkv: f(*qkv, is_causal=True).var(), (0, 1, 2)) for f in (attend, attend.__wrapped__)
    )
    step = mp.jit(ours, mp.ProcessMesh.grid(dp=2, tp=tp), specs={"0": ["dp", None, "tp", None]})
    assert step.plan(*args).repeated_flops == 0
    assert_close(step(*args), plain(theirs, *args))


def test_trees_keywords_numbers_integers_and_a_rule_from_shapes():
    def fn(pair, power, *, bias):
        return {"best": pair[0].argmax(-1), "y": pair[0] ** power * pair[1][:, None] + bias}

    op = mp.shard_op(fn, rule=lambda first, second: "r _, r -> r, r _" if len(first) == 2 else None)

    def step(op, x, bias):
        found, pullback = jax.vjp(lambda x, bias: op((x, x[:, 0]), 2, bias=bias)["y"], x, bias)
        return op((x, x[:, 0]), 3, bias=bias), pullback(found)

    assert_close(
        mp.jit(functools.partial(step, op), MESH, specs=ROWS)(X, W[0]), plain(functools.partial(step, fn), X, W[0])
    )


def test_outside_a_step_it_is_the_function():
    assert str(jax.make_jaxpr(softmax_by_rows)(X)).count("shard_op") == 0


def test_settings_around_the_call_hold_when_it_is_traced_again():
    def fn(x, w):
        with jax.default_matmul_precision("highest"):
            return mp.shard_op(lambda x, w: fused_softmax(x @ w), rule="m _, _ _ -> m _")(x, w)

    assert "HIGHEST" in mp.jit(fn, MESH, specs=ROWS).lower(X, W).as_text()


def test_a_foreign_function_is_called_at_local_shapes():
    def product(x, w):
        return jax.ffi.ffi_call("my_matmul", shaped(len(x), w.shape[1]))(x, w)

    step = mp.jit(mp.shard_op(product, rule="m k, k n -> m n"), MESH, specs={"x": ["dp", "tp"]})
    assert re.search(r"my_matmul.*\(tensor<8x4xf32>, tensor<4x8xf32>\) -> tensor<8x8xf32>", text_for("cpu", step, X, W))
    assert step.plan(X, W).flops == 2 * 8 * 4 * 8


def test_work_and_memory_inside_are_counted():
    def scores(x):
        return jnp.exp(x @ x.mT) @ x

    args, specs = [shaped(16, 1024, 16)], {"x": [("dp", "tp"), ...]}
    bare, inside = (
        mp.jit(f, MESH, specs=specs).plan(*args) for f in (scores, mp.shard_op(scores, rule="b _ _ -> b _ _"))
    )
    assert (inside.flops, inside.peak_memory) == (bare.flops, pytest.approx(bare.peak_memory, rel=0.02))
    in_pallas = mp.shard_op(lambda x: by_rows(scores, x), rule="b _ _ -> b _ _")
    assert mp.jit(in_pallas, MESH, specs=specs).plan(*args).flops == bare.flops


def test_a_kernels_own_estimate_of_its_work_is_taken():
    def copy(x):
        cost = pl.CostEstimate(flops=100 * x.size, transcendentals=0, bytes_accessed=0)
        return pl.pallas_call(lambda x, out: out.set(x[...]), shaped(*x.shape), cost_estimate=cost)(x)

    assert mp.jit(mp.shard_op(copy, rule="r _ -> r _"), MESH, specs=ROWS).plan(X).flops == 100 * X.size / 8


def test_a_kernel_with_no_rule_is_right_and_names_the_fix():
    step = mp.jit(lambda x: fused_softmax(2 * x), MESH, specs={"x": ["dp", None]})
    with pytest.warns(mp.ShardingWarning, match=r"pallas_call at kernels.py:\d+ runs on replicated .*'dp'.*rule="):
        assert_close(step(X), jax.nn.softmax(2 * X))


@pytest.mark.parametrize("first", [lambda x, w: x, jnp.matmul], ids=["on the batch", "after a matmul"])
def test_a_kernel_with_no_rule_in_a_pipeline_is_refused_truly(first):
    step = mp.jit(lambda w, x: fused_softmax(first(x, w)) @ w, MESH, specs=ROWS, pipeline=mp.Pipeline(2))
    with pytest.raises(mp.ShardingError, match=r"pallas_call at kernels.py:\d+ cannot run a microbatch.*rule="):
        step.plan(W, X)


def late_binding(x):
    for power in (1, 2):
        x = mp.shard_op(lambda x: by_rows(lambda row: row**power, x), rule="r _ -> r _")(x)
    return x


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def scale_gradient(x, factor):
    return x


scale_gradient.defvjp(lambda x, factor: (x, None), lambda factor, _, cotangent: (factor * cotangent,))


def late_binding_in_the_gradient(x):
    def loss(x):
        for factor in (2.0, 3.0):
            x = mp.shard_op(lambda x: scale_gradient(fused_softmax(x), factor), rule="r _ -> r _")(x)
        return x.sum()

    return jax.grad(loss)(x)


def late_binding_in_a_callback(x):
    for term in (1, 2):
        x = mp.shard_op(lambda x: jax.pure_callback(functools.partial(np.add, term), x, x), rule="r _ -> r _")(x)
    return x


def in_blocks_of_eight(x):
    block = pl.BlockSpec((8, 8), lambda i: (i, 0))

    def copy(rows, out):
        out[...] = rows[...]

    return pl.pallas_call(copy, shaped(*x.shape), grid=len(x) // 8, in_specs=[block], out_specs=block, interpret=True)(
        x
    )


def with_rule(fn, rule="r _ -> r _"):
    return lambda x: mp.shard_op(fn, rule=rule)(x)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (with_rule(jnp.sin, "r _"), "is not a rule"),
        (with_rule(jnp.sin, "(r _ -> r _"), "is not a rule"),
        (with_rule(jnp.sin, "r -> r"), r"does not fit operands \[\(32, 8\)\]"),
        (with_rule(jnp.sin, "(a b) _ -> (a b) _"), r"nothing tells the sizes of 'a' and 'b'"),
        (with_rule(lambda x: x[:, :3], "(r c) _ -> _ c"), r"\(r c\) has size 32, which 3 does not divide"),
        (with_rule(lambda x: fused_softmax(x).reshape(32, 8)), r"operands \[\(4, 8\)\], but that fails with TypeError"),
        (with_rule(lambda x: jnp.resize(fused_softmax(x), (32, 8))), r"gives results \[\(32, 8\)\], not \[\(4, 8\)\]"),
        (lambda x: with_rule(lambda y: fused_softmax(y) * x.sum())(x), "closes over a value of the step"),
        (late_binding, "reads a variable that has changed since"),
        (late_binding_in_the_gradient, "reads a variable that has changed since"),
        (late_binding_in_a_callback, "reads a variable that has changed since"),
        (with_rule(in_blocks_of_eight), "an empty grid"),
        (lambda x: mp.shard_op(jnp.multiply, rule="r _, -> r _")(x, 2.0), "Python numbers are not operands"),
    ],
)
def test_a_wrong_rule_or_function_is_refused_when_planning(fn, message):
    with pytest.raises(mp.ShardingError, match=rf"shard_op of .* at test_kernels.py:\d+.*{message}"):
        mp.jit(fn, MESH, specs=ROWS).plan(X)


def centred(x):
    return jax.pure_callback(lambda x: x - np.mean(x, 0), shaped(*x.shape), x)


def test_verify_finds_a_rule_that_is_not_true():
    assert mp.verify(mp.jit(jax.grad(stack_of(norm_by_rows)), MESH, specs=ROWS), jnp.stack([W, W]), X) is None
    with pytest.raises(mp.ShardingError, match=r"^shard_op at test_kernels.py:\d+ .* is the first op to part"):
        mp.verify(mp.jit(with_rule(centred), MESH, specs=ROWS), X)


def test_verify_names_a_rule_that_only_microbatches_try():
    step = mp.jit(lambda w, x: with_rule(centred)(x @ w) @ w, MESH, pipeline=mp.Pipeline(2))
    with pytest.raises(mp.ShardingError, match=r"fails on microbatches \(shard_op at test_kernels.py:\d+"):
        mp.verify(step, W, X)


@pytest.mark.parametrize("fn", [lambda x: x - lax.pmean(x, "b"), lambda x: x * lax.axis_index("b")])
def test_a_function_may_name_the_axis_of_a_vmap_around_it(fn):
    step = mp.jit(jax.vmap(with_rule(fn, "r -> r"), axis_name="b"), MESH, specs=ROWS)
    assert_close(step(X), jax.vmap(fn, axis_name="b")(X))


def test_the_tpu_interpreter_is_still_forced_when_it_is_traced_again():
    def kernel(rows, out):
        out[...] = 2 * rows[...]

    def fn(x):
        with pltpu.force_tpu_interpret_mode(True):
            return with_rule(lambda x: pl.pallas_call(kernel, shaped(*x.shape))(x))(x)

    assert_close(mp.jit(fn, MESH, specs=ROWS)(X), 2 * X)


def test_a_rule_for_pallas_call_is_refused_even_where_the_shapes_agree(monkeypatch):
    def total(x):
        def add(row, out):
            out[...] = jnp.where(pl.program_id(0) == 0, 0, out[...]) + row[0]

        rows = pl.BlockSpec((1, 8), lambda i: (i, 0))
        return pl.pallas_call(add, shaped(8), grid=len(x), in_specs=[rows], interpret=True)(x)

    monkeypatch.setattr(registry, "_BUILDERS", dict(registry._BUILDERS))
    mp.register_rule("pallas_call", "row c -> c")
    with pytest.raises(mp.ShardingError, match=r"pallas_call at test_kernels.py:\d+.*global operands.*rule="):
        mp.jit(total, MESH, specs=ROWS).plan(X)


@pytest.mark.parametrize("abstract", [lambda x, rows: x.update(shape=(rows, 8)), lambda x, rows: x])
def test_a_rule_for_a_primitive_that_holds_its_shape_is_refused(abstract):
    resize_p = Primitive("resize")
    resize_p.def_abstract_eval(abstract)
    mlir.register_lowering(resize_p, mlir.lower_fun(lambda x, rows: jnp.resize(x, (rows, 8)), multiple_results=False))
    mp.register_rule(resize_p, "row _ -> row _")
    with pytest.raises(mp.ShardingError, match=r"resize at test_kernels.py:\d+.*\[\(32, 8\)\], not \[\(4, 8\)\]"):
        mp.jit(lambda x: resize_p.bind(x, rows=len(x)), MESH, specs=ROWS).plan(np.array(X))
