"""Whatever an expert function does, a step gives one device's values; and it is split as far as its ops allow."""

import functools
import itertools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental import pallas as pl

import meshpar as mp
from helpers import assert_close, normal, plain, shaped
from kernels import by_rows, softmax_by_rows
from random_functions import GROUPED, NUMBERS, in_blocks_of_four, on_host, with_gradient

SPECS = {"*": ["ep", ...]}
SPREAD, ALL_EXPERTS, PLAIN_SORT = None, "gives every device all the experts", "runs as a plain sort"


def arguments(experts=4, tokens=8):
    choices = np.random.default_rng(0).permutation(2 * tokens).reshape(tokens, 2).astype(np.int32) % experts
    return normal(experts, 4, 4) / 2, normal(tokens, 4), choices


def product(w, rows, sizes):
    return lax.ragged_dot(rows, w, sizes)


def mixture(expert):
    return lambda w, x, choices: mp.experts(expert, w, x, choices)


def trained(fn):
    return jax.value_and_grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1))


def step_of(fn, devices=2, **options):
    return mp.jit(fn, mp.ProcessMesh.grid(ep=devices), specs=SPECS, **options)


def warning_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    return result, " ".join(str(one.message) for one in caught if one.category is mp.ShardingWarning)


def check(fn, args=None, **options):
    """The warning about the experts, once the values are known to be one device's."""
    args = args or arguments()
    got, warning = warning_of(lambda: step_of(fn, **options)(*args))
    assert_close(got, plain(fn, *args), 1e-4)
    return warning


def grouped(name, numbers="repeat"):
    return lambda w, rows, sizes: GROUPED[name](w, rows, sizes, NUMBERS[numbers](rows, sizes))


def after(change):
    return lambda *given: change(product(*given))


def on_weights(change):
    return lambda w, rows, sizes: product(change(w), rows, sizes)


def until_small(rows):
    return jax.vmap(lambda row: lax.while_loop(lambda x: (x * x).sum() > 1, lambda x: x / 2, row))(rows)


def with_other_forward_rule(x):
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x - x.mean(0), None), lambda _, cotangent: (cotangent,))
    return fn(x)


def own(rows, sizes):
    return NUMBERS["repeat"](rows, sizes)


def kernel_given(operand):
    def expert(w, rows, sizes):
        return product(w, rows, sizes) * by_rows(jnp.multiply, lax.stop_gradient(rows), operand(rows, sizes)[:, None])

    return expert


def bias_between_kernels(w, rows, sizes):
    return in_blocks_of_four(in_blocks_of_four(product(w, rows, sizes)) + w[:, 0][own(rows, sizes)])


def attends_within_a_row(x):
    return mp.attention(*[x.reshape(-1, 2, 1, 2)] * 3).reshape(x.shape)


CLIP = with_gradient(lambda g: jnp.clip(g, -0.1, 0.1))
CASES = {
    "a bias, by repeat": (grouped("gain"), SPREAD, ""),
    "a bias, by search": (grouped("bias", "search"), SPREAD, ""),
    "a one-hot bias": (grouped("one-hot bias", "first"), SPREAD, ""),
    "its number": (grouped("by number", "count"), SPREAD, ""),
    "a constant table": (jax.checkpoint(grouped("constant table")), SPREAD, ""),
    "its sizes as numbers": (lambda w, rows, sizes: product(w, rows, sizes) * len(rows) / len(w), SPREAD, ""),
    "its sizes in a reshape": (after(lambda x: x.reshape(16, 2, 2).sum(1)), SPREAD, ""),
    "a map over experts": (on_weights(lambda w: lax.map(jnp.tanh, w)), SPREAD, ""),
    "the rows' gradient clipped": (after(CLIP), SPREAD, ""),
    "a kernel in blocks": (after(in_blocks_of_four), SPREAD, ""),
    "a kernel on the weights": (on_weights(in_blocks_of_four), PLAIN_SORT, "pallas_call .* whole of a sum"),
    "a kernel with a rule": (after(softmax_by_rows), SPREAD, ""),
    "a bias between kernels": (bias_between_kernels, SPREAD, ""),
    "a matrix for each row": (lambda w, x, sizes: jax.vmap(lambda e, x: x @ w[e])(own(x, sizes), x), SPREAD, ""),
    "attention": (after(attends_within_a_row), SPREAD, ""),
    "a kernel given its number": (kernel_given(lambda *given: 1.0 + own(*given)), ALL_EXPERTS, "beside a kernel"),
    "a kernel given a count": (kernel_given(lambda x, sizes: sizes[own(x, sizes)]), PLAIN_SORT, "depends on `sizes`"),
    "a shared expert": (grouped("shared expert"), ALL_EXPERTS, r"slice at \S+ tells the experts apart by their place"),
    "a neighbour's weights": (grouped("next expert"), ALL_EXPERTS, "gather"),
    "a mean over experts": (on_weights(lambda w: w - w.mean(0)), ALL_EXPERTS, "whole of a sum over the experts"),
    "a maximum over rows": (after(lambda x: x / jnp.abs(x).max()), PLAIN_SORT, "reduce_max at .* combines the rows"),
    "a row's place": (grouped("capacity"), PLAIN_SORT, "depends on `sizes` for more than its row's expert"),
    "a search that is one off": (grouped("bias", "left search"), PLAIN_SORT, "depends on `sizes`"),
    "dropout": (after(lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)), PLAIN_SORT, "random_bits"),
    "the weights' gradient clipped": (on_weights(CLIP), PLAIN_SORT, "whole of a sum over the rows"),
    "a gradient from nothing": (after(with_gradient(lambda g: g + 1)), PLAIN_SORT, "no cotangent"),
    "a forward rule of its own": (after(with_other_forward_rule), PLAIN_SORT, "whole of a sum over the rows"),
    "a loop for each row": (after(lambda x: x * until_small(lax.stop_gradient(x))), PLAIN_SORT, "while at .* once"),
    "a kernel, scaled by the rows": (after(lambda x: in_blocks_of_four(x) / len(x)), PLAIN_SORT, "the number 32 in"),
    "a callback": (after(on_host), PLAIN_SORT, "pure_callback at .* once"),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_right_and_split_as_far_as_its_ops_allow(name):
    expert, verdict, reason = CASES[name]
    warning = check(trained(mixture(expert)))
    assert re.search(rf"test_expert_functions\.py:\d+ {verdict}.*{reason}", warning) if verdict else not warning


@pytest.mark.parametrize("in_params", [False, True])
def test_changes_to_nnx_state_are_refused(in_params):
    def fn(w, x, choices):
        count = nnx.Variable(jnp.zeros(len(w)))

        def expert(params, rows, sizes):
            (params[1] if in_params else count)[...] += sizes
            return product(params[0], rows, sizes)

        return mp.experts(expert, (w, count), x, choices)

    with pytest.raises(mp.ShardingError, match=r"functions.py:\d+: .* NNX .* do that outside mp.experts"):
        step_of(fn).plan(*arguments())


def test_a_bias_sends_no_weights():
    def sent(expert):
        args = shaped(64, 256, 256), shaped(1024, 256), shaped(1024, 2, dtype=np.int32)
        return step_of(trained(mixture(expert)), 8, out_specs=(None, (["ep", ...],) * 2)).plan(*args).bytes_sent

    assert sent(lambda w, rows, sizes: grouped("bias")(w, product(w, rows, sizes), sizes)) == sent(product)


def test_it_is_traced_once_when_it_is_called():
    calls = []

    def layers(w, x, choices):
        counter = itertools.count(1)

        def expert(w, rows, sizes):
            calls.append(rows.shape)
            return power * product(w, rows, sizes) / next(counter)

        for power in (2.0, -3.0):  # noqa: B007
            x = mp.experts(expert, w, x, choices).sum(1)
        return x

    got = step_of(trained(layers))(*arguments())
    assert calls == [(16, 4)] * 2
    assert_close(got, plain(trained(layers), *arguments()), 1e-4)


def test_a_custom_gradient_is_traced_when_plain_jax_would():
    def fn(w, x, choices):
        found = []
        for factor in (2.0, 3.0):
            found.append(trained(mixture(after(with_gradient(lambda g: factor * g))))(w, x, choices))
        return found

    assert not check(fn)


def test_a_kernel_that_reads_a_loops_variable_is_refused():
    def layers(w, x, choices):
        for power in (1, 2):
            x = mp.experts(after(lambda x: by_rows(lambda row: row**power, x)), w, x, choices).sum(1)
        return x

    with pytest.raises(mp.ShardingError, match=r"mp.experts at test_expert_functions.py:\d+ .* has changed since"):
        step_of(layers).plan(*arguments())


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_padded_experts_are_copies_of_a_real_one(impl):
    def expert(params, rows, sizes):
        w, keys = params
        noise = jax.vmap(lambda key: jax.random.normal(key, w.shape[1:]))(keys)
        return product(w / jnp.linalg.norm(w, axis=1, keepdims=True) + noise, rows, sizes)

    def fn(w, x, choices, keys):
        return mp.experts(expert, (w, keys), x, choices)

    warning = check(trained(fn), (*arguments(7), jax.random.split(jax.random.key(0, impl=impl), 7)), devices=4)
    assert (PLAIN_SORT in warning) == (impl == "rbg")


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_effect_happens_once_on_one_devices_rows(where):
    seen = []

    def told(x):
        jax.debug.callback(lambda x: seen.append(np.array(x)), x)
        return x

    fn = trained(mixture(after(told if where == "forward" else with_gradient(told))))
    check(fn)
    jax.effects_barrier()
    ours, theirs = seen
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_an_expert_may_hold_a_mixture():
    def expert(w, rows, sizes):
        return product(w, mp.experts(product, normal(2, 4, 4), rows, (rows[:, :1] > 0).astype(int))[:, 0], sizes)

    assert PLAIN_SORT in check(trained(mixture(expert)))


@pytest.mark.parametrize("name", ["its number", "a maximum over rows", "the weights' gradient clipped"])
def test_under_vmap_each_example_is_a_call_of_its_own(name):
    def fn(mapped, w, x, choices):
        return mapped(lambda own: mp.experts(CASES[name][0], w, *own), (x.reshape(2, 4, 4), choices.reshape(2, 4, 2)))

    def by_vmap(one, rows):
        return jax.vmap(one)(rows)

    got, _ = warning_of(lambda: step_of(trained(functools.partial(fn, by_vmap)))(*arguments()))
    assert_close(got, plain(trained(functools.partial(fn, lax.map)), *arguments()), 1e-4)


def test_all_the_experts_on_each_device_still_go_through_a_pipeline():
    assert ALL_EXPERTS in check(trained(mixture(grouped("one by one"))), pipeline=mp.Pipeline(2, batch=(1, 2)))


def test_a_pipeline_says_why_the_tokens_are_sorted():
    step = step_of(
        trained(mixture(lambda w, rows, sizes: product(w, rows - rows.max(0), sizes))),
        pipeline=mp.Pipeline(2, batch=(1, 2)),
    )
    with pytest.raises(mp.ShardingError, match=rf"Note that mp.experts at \S+ {PLAIN_SORT}.*reduce_max"):
        step.plan(*arguments())


@pytest.mark.parametrize("name", ["a bias, by repeat", "a kernel in blocks", "a maximum over rows"])
def test_nothing_is_promoted(name):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        check(trained(mixture(CASES[name][0])), arguments(3, 7))


def test_64_bits_around_the_call():
    def fn(w, x, choices):
        with jax.enable_x64():
            return mp.experts(grouped("gain"), w.astype(float), x.astype(float), choices).astype(np.float32)

    assert not check(fn)


def test_verify_compares_with_the_users_own_function():
    """The kernel's rows meet, which only a run can show."""

    def centred(x):
        return pl.pallas_call(lambda x, out: out.set(x[...] - x[...].max(0)), shaped(*x.shape), interpret=True)(x)

    assert mp.verify(step_of(trained(mixture(grouped("by number")))), *arguments()) is None
    with pytest.raises(mp.ShardingError, match=r"a kernel that does not take each row on its own \(in mp.experts at"):
        mp.verify(step_of(mixture(after(centred))), *arguments())
