"""A rule is trusted for a function's kernels alone. Its other ops bear the rule out, or the function is not split."""

import functools
import re
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import mlir
from scipy import sparse

import meshpar as mp
from helpers import assert_close, normal, plain, shaped
from kernels import by_rows, fused_softmax
from poison import poisoned_padding
from random_functions import ODDITIES, in_blocks_of_four, with_gradient

X, W = normal(32, 4), normal(4, 4)
BY_ROWS = "r _, _ _ -> r _"


def trained(fn):
    return jax.value_and_grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1))


def check(fn, *args, spec=("dp", None), **options):
    """The warnings, once the values are known to be one device's."""
    step = mp.jit(fn, mp.ProcessMesh.grid(dp=4), specs={"0": list(spec)}, **options)
    with warnings.catch_warnings(record=True) as caught, poisoned_padding():
        warnings.simplefilter("always")
        got = step(*args)
    assert_close(got, plain(fn, *args), 1e-4)
    return " ".join(str(one.message) for one in caught if one.category is mp.ShardingWarning)


def on_host(fn, x):
    return jax.pure_callback(fn, shaped(*x.shape), x)


UNTRUE = {
    "a mean": (lambda x, w: x - x.mean(0), r"sub at \S+ needs the whole of a sum over the rows of 'r'"),
    "a maximum": (lambda x, w: x / x.max(), "reduce_max at .* combines"),
    "a roll": (lambda x, w: jnp.roll(x, 1, 0), "by their place"),
    "its first rows": (lambda x, w: x + x[:2].sum(0), "slice"),
    "a count": (lambda x, w: ODDITIES["by its place"](x), "iota at .* by their place"),
    "noise": (lambda x, w: x + jax.random.normal(jax.random.key(0), x.shape), "random_bits"),
    "its size": (lambda x, w: x / len(x), "div at .* takes the number 8 in place of the number 32"),
    "a sum of ones": (lambda x, w: ODDITIES["by a count of ones"](x), "whole of a sum"),
    "other ops when small": (lambda x, w: jnp.sin(x) if len(x) > 8 else jnp.cos(x), "cos at .* in place of sin"),
    "a loop as long": (lambda x, w: lax.fori_loop(0, len(x), lambda _, x: x * 1.1, x), "scan at .* other numbers"),
    "columns by its size": (lambda x, w: x * jnp.tile(x, 4)[:, : len(x)].sum(1, keepdims=True), "another dimension"),
    "a clipped gradient": (lambda x, w: x @ ODDITIES["clipped gradient"](w), "backward pass.* whole of a sum"),
    "a decayed gradient": (lambda x, w: x @ ODDITIES["shifted gradient"](w), "backward pass.* whole of a sum"),
}


@pytest.mark.parametrize("name", UNTRUE)
def test_with_no_kernel_it_is_its_own_ops(name):
    assert not check(trained(mp.shard_op(UNTRUE[name][0], rule=BY_ROWS)), X, W)


@pytest.mark.parametrize("name", UNTRUE)
def test_ops_between_kernels_that_disprove_the_rule(name):
    fn, reason = UNTRUE[name]
    ruled = mp.shard_op(lambda x, w: fused_softmax(fn(4 * fused_softmax(x @ w), w)), rule=BY_ROWS)
    assert re.search(rf"runs on replicated .* test_ruled_functions\.py:\d+ .*{reason}", check(trained(ruled), X, W))


def scaled_inside(x):
    return by_rows(lambda row: row / len(x), x)


def scaled_on_host(x):
    count = len(x)
    return on_host(lambda x: x / count, x)


def scaled_by_a_tracers_length(x):
    return on_host(lambda own: own / len(x), x)


def with_a_constant(x):
    return by_rows(jnp.add, x, x * 0 + normal(*x.shape))


@pytest.mark.parametrize("fn", [scaled_inside, scaled_on_host, scaled_by_a_tracers_length, with_a_constant])
def test_a_kernel_is_held_to_its_first_numbers(fn):
    assert "runs on replicated" in check(mp.shard_op(fn, rule="r _ -> r _"), X)


def test_positions_that_only_a_kernel_reads():
    ruled = mp.shard_op(lambda x: by_rows(jnp.add, x, lax.broadcasted_iota(x.dtype, x.shape, 0)), rule="r _ -> r _")
    assert "iota" in check(ruled, X)


def matmul(x, w):
    return pl.pallas_call(lambda x, w, out: out.set(x[...] @ w[...]), shaped(len(x), w.shape[1]), interpret=True)(x, w)


def padded_matmul(x, w):
    return matmul(jnp.pad(x, ((0, 0), (0, -len(w) % 4))), jnp.pad(w, ((0, -len(w) % 4), (0, 0))))


@pytest.mark.parametrize("kernel", [matmul, padded_matmul])
@pytest.mark.parametrize(
    ("then", "is_linear"),
    [
        (lambda y: y + 1, False),
        (jnp.tanh, False),
        (lambda y: lax.reduce_precision(y, 5, 1), False),
        (lambda y: jnp.take(y, np.int32([1, 9, 0, 0]), 1, fill_value=1), False),
        (lambda y: jnp.take(y, np.int32([1, 3, 0, 0]), 1), True),
        (lambda y: 3 * y, True),
    ],
)
def test_only_linear_ops_may_follow_a_split_sum(kernel, then, is_linear):
    ruled = mp.shard_op(lambda x, w: then(kernel(x, w)), rule="m k, k n -> m n")
    assert ("whole of a sum over the rows of 'k'" not in check(ruled, X, W, spec=(None, "dp"))) == is_linear


def padded(x):
    return jnp.pad(x, ((0, -len(x) % 8), (0, 0)))


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: fused_softmax(x * x.max((1, 2), keepdims=True)), "reduce_max at .* combines"),
        (lambda x: fused_softmax(fused_softmax(x).cumsum(1)), "cumsum"),
        (lambda x: fused_softmax(x) + fused_softmax(x).sum(1, keepdims=True), "reduce_sum at .* combines"),
        (lambda x: fused_softmax(x) + jnp.arange(8.0)[:, None], "iota at .* by their place"),
        (lambda x: fused_softmax(x * x.max(2, keepdims=True)), "^$"),
    ],
)
def test_the_rows_of_a_padded_block_must_stay_apart(fn, reason):
    ruled = mp.shard_op(lambda x: fn(padded(x).reshape(-1, 8, 4)).reshape(-1, 4)[: len(x)], rule="r _ -> r _")
    assert re.search(reason, check(ruled, normal(20, 4)))


@pytest.mark.parametrize("rows", [12, 16], ids=["whole", "only on a device"])
def test_padding_in_a_sum_must_be_zero(rows):
    ruled = mp.shard_op(lambda x: fused_softmax(padded(x)).sum(0), rule="r _ -> _")
    assert "together with their padding" in check(ruled, normal(rows, 4))
    assert not check(mp.shard_op(lambda x: padded(fused_softmax(x)).sum(0), rule="r _ -> _"), normal(rows, 4))


@pytest.mark.parametrize("kernel", [fused_softmax, in_blocks_of_four])
@pytest.mark.parametrize("keys", [4, 8])
def test_the_order_of_a_product_holds_between_kernels(kernel, keys):
    def ruled(copies):
        return mp.shard_op(lambda q, k: kernel(kernel(q) * copies(kernel(k))), rule="(h g) _, h _ -> (h g) _")

    check(ruled(lambda k: jnp.tile(k, (3, 1))), normal(3 * keys, 4), normal(keys, 4))
    assert not check(ruled(lambda k: jnp.repeat(k, 3, 0)), normal(3 * keys, 4), normal(keys, 4))


TRUE = {
    "padded to blocks": lambda x, w: in_blocks_of_four(x @ w),
    "in pairs": lambda x, w: fused_softmax((x @ w).reshape(-1, 2, 4)).reshape(x.shape),
    "weights made over": lambda x, w: fused_softmax(x @ (w / jnp.linalg.norm(w)).astype(jnp.float32).T),
    "a lookup in each row": lambda x, w: fused_softmax(x @ w) * x[jnp.arange(len(x)), w[0].argmax()][:, None],
    "a map over rows": lambda x, w: fused_softmax(lax.map(lambda row: jnp.tanh(row @ w), x)),
    "a uniform constant": lambda x, w: fused_softmax(x @ w * np.full(x.shape, 2, np.float32)),
    "a kernel in the gradient alone": lambda x, w: with_gradient(lambda g: by_rows(jnp.tanh, g))(x @ w),
}


@pytest.mark.parametrize("name", TRUE)
def test_ops_that_bear_the_rule_out(name):
    assert not check(trained(mp.shard_op(TRUE[name], rule=BY_ROWS)), X, W)


def test_a_gradient_that_a_vmap_sums_is_clipped_once():
    ruled = mp.shard_op(lambda x, w: fused_softmax(x @ ODDITIES["clipped gradient"](w)), rule="_ _, _ _ -> _ _")
    fn = trained(jax.vmap(ruled, (0, None)))
    assert "the rows of a vmap around it" in check(fn, X.reshape(4, 8, 4), W, spec=("dp", None, None))


def test_padding_adds_nothing_to_a_gradient_that_needs_no_cotangent():
    ruled = mp.shard_op(lambda x, w: fused_softmax(ODDITIES["shifted gradient"](x @ w)), rule=BY_ROWS)
    check(trained(ruled), normal(31, 4), W)


def test_a_pipeline_says_what_disproved_the_rule():
    ruled = mp.shard_op(lambda x: fused_softmax(x - x.mean(0)), rule="r _ -> r _")
    step = mp.jit(lambda w, x: ruled(x @ w) @ w, mp.ProcessMesh.grid(dp=2), pipeline=mp.Pipeline(2))
    with pytest.raises(mp.ShardingError, match=r"sub at test_ruled_functions.py:\d+ needs the whole of a sum"):
        step.plan(W, X)


def test_with_no_kernel_it_is_traced_once_and_may_close_over_anything():
    calls = []

    def fn(x, w):
        for power in (1, 2):
            x = mp.shard_op(lambda x: calls.append(x.shape) or (x @ w) ** power, rule="r _ -> r _")(x)
        return x

    assert not check(trained(fn), X, W)
    assert calls == [X.shape] * 4  # Twice in the step, and twice on one device.


class Host:
    def __init__(self, term):
        self.term = term

    def __call__(self, x):
        return x + self.term


@pytest.mark.parametrize("hosts", [(np.sin, np.cos), (Host(1), Host(2)), (Host(1).__call__, Host(2).__call__)])
def test_a_callback_that_has_changed_since_the_call(hosts):
    def fn(x):
        for host in hosts:
            x = mp.shard_op(lambda x: on_host(host, x), rule="r _ -> r _")(x)
        return x

    with pytest.raises(mp.ShardingError, match="reads a variable that has changed since"):
        check(fn, X)
    assert not check(fn, X, spec=(None, None)).count("shard_op")  # Whole, it needs no second trace.


@pytest.mark.parametrize("cached", [jax.jit, jax.checkpoint])
def test_a_loops_variable_is_seen_through_jaxs_own_caches(cached):
    def fn(x):
        for activation in (jnp.tanh, jnp.sin):
            x = mp.shard_op(cached(lambda x: by_rows(activation, x)), rule="r _ -> r _")(x)
        return x

    with pytest.raises(mp.ShardingError, match="reads a variable that has changed since"):
        check(fn, X)


@pytest.mark.parametrize(
    "make", [lambda: np.float32(2), lambda: float("nan"), lambda: sparse.eye(4), lambda: SimpleNamespace(w=np.ones(4))]
)
def test_a_callback_that_is_made_anew_in_each_trace(make):
    def fn(x):
        host = Host(1)
        host.held = make()
        return on_host(host, x)

    assert not check(mp.shard_op(fn, rule="r _ -> r _"), X)


@pytest.mark.parametrize(("then", "warning"), [(jnp.tanh, "^$"), (fused_softmax, "changes its arguments")])
def test_changes_to_arguments_are_kept(then, warning):
    def layer(x, dropout, seen):
        seen["sum"] = seen["sum"] + x.sum(0)
        return then(dropout(x))

    def fn(x):
        ruled, given = mp.shard_op(layer, rule="r _ -> r _"), {"seen": {"sum": x[0]}}
        given["dropout"] = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        return ruled(x, **given), ruled(x, **given), given["seen"]

    assert re.search(warning, check(fn, X))


def test_changes_to_an_object_that_it_closes_over_are_refused():
    def fn(x):
        dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        return mp.shard_op(lambda x: dropout(x), rule="r _ -> r _")(x)

    with pytest.raises(mp.ShardingError, match=r"functions.py:\d+: .* changes an NNX object .* pass it as an argument"):
        check(fn, X)


def test_a_numpy_scalar_may_be_a_size():
    ruled = mp.shard_op(lambda x, width: fused_softmax(x)[:, :width], rule="r _ -> r _")
    assert not check(lambda x: ruled(x, width=np.int64(2)), X)


def recorded(seen, x):
    seen.append(np.array(x))
    return 2 * np.asarray(x)


@pytest.mark.parametrize("pipeline", [None, mp.Pipeline(2, batch=0)], ids=["plain", "microbatches"])
@pytest.mark.parametrize("registered", [False, True], ids=["function", "primitive"])
def test_a_kernel_sees_only_real_rows(registered, pipeline):
    seen, x = [], normal(5, 4)
    call = functools.partial(on_host, lambda x: recorded(seen, x))
    kernel = mp.shard_op(call, rule="r _ -> r _")
    if registered:
        kernel_p = Primitive("recorded")
        kernel_p.def_abstract_eval(lambda x: x)
        mlir.register_lowering(kernel_p, lambda context, x: mlir.lower_fun(call, False)(context, x))
        mp.register_rule(kernel_p, "r _ -> r _")
        kernel = kernel_p.bind
    assert not check(lambda x: kernel(x) @ W, x, pipeline=pipeline)
    assert min(map(len, seen)) < len(x) and {*map(tuple, np.concatenate(seen))} == {*map(tuple, x)}


@pytest.mark.parametrize("kernel", [jnp.sin, fused_softmax])
def test_an_effect_happens_once_on_whole_values(kernel):
    seen = []

    def fn(x):
        jax.debug.callback(lambda x: seen.append(x.shape), x)
        return kernel(x)

    warning = check(mp.shard_op(fn, rule="r _ -> r _"), X)
    jax.effects_barrier()
    assert seen == [X.shape] * 2 and ("must happen once" in warning) == (kernel is fused_softmax)


def test_nothing_is_promoted():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert not check(trained(mp.shard_op(lambda x, w: fused_softmax(x @ w), rule=BY_ROWS)), normal(5, 4), W)


def test_a_primitive_in_a_branch_gets_only_the_rows_that_take_it():
    seen, kernel_p = [], Primitive("recorded")
    kernel_p.def_abstract_eval(lambda x: x)
    call = mlir.lower_fun(functools.partial(on_host, lambda x: recorded(seen, x)), False)
    mlir.register_lowering(kernel_p, lambda context, x: call(context, x))
    mp.register_rule(kernel_p, "_ -> _")
    check(lambda x: lax.map(lambda row: lax.cond(row[0] > 0, kernel_p.bind, lambda row: row, row), x), X)
    assert seen and all(row[0] > 0 for row in seen)
