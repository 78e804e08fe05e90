"""A callback runs on just the values, and as often, as on one device; or the step is refused."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import compute_on

import meshpar as mp
from helpers import normal, shaped
from host import VMAP_METHODS, assert_same_calls, on_host, printed, through_buffers, through_io

W, X, ROWS = [normal(4, 4, seed=i) / 2 for i in range(2)], normal(8, 4), {"batch": ["dp", None]}


def step_of(fn, pipeline=None, **sizes):
    return mp.jit(fn, mp.ProcessMesh.grid(**sizes), specs=ROWS, pipeline=pipeline)


def total(call):
    def loss(w, batch):
        add = lambda total, row: (total + call(row @ w[1]), None)  # noqa: E731
        return jnp.square(lax.scan(add, jnp.zeros(4), jnp.tanh(batch @ w[0]))[0]).sum()

    return loss


def guarded(row):
    return lax.cond(row[0] > 0, lambda row: on_host(row, "sequential"), jnp.cos, row)


def until_positive(row):
    return lax.while_loop(lambda x: x[0] < 0, lambda x: jnp.abs(on_host(x, "broadcast_all")), row)


CALLS = {method: lambda row, method=method: on_host(row, method) for method in VMAP_METHODS}
CALLS |= {"buffer": through_buffers, "print": printed, "branch": guarded, "while": until_positive}


@pytest.mark.parametrize("name", CALLS)
def test_a_scan_over_split_rows_that_the_axis_does_not_divide(name):
    assert assert_same_calls(step_of(total(CALLS[name]), dp=4), total(CALLS[name]), W, X[:7])


def test_equal_calls_are_not_merged():
    def fn(w, batch):
        return on_host(batch) + on_host(batch)

    assert assert_same_calls(step_of(fn, dp=2), fn, W, X) == 2


@pytest.mark.filterwarnings("ignore::meshpar.ShardingWarning")
def test_a_callback_in_code_that_has_no_rule_runs_once():
    wrap = getattr(compute_on, "compute_on2", compute_on.compute_on)

    def fn(w, batch):
        return wrap(on_host, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)(batch)

    assert assert_same_calls(step_of(fn, dp=2), fn, W, X) == 1


@pytest.mark.filterwarnings("ignore::meshpar.ShardingWarning")
def test_a_foreign_call_with_a_side_effect_is_made_by_one_device():
    def fn(w, batch):
        return jax.ffi.ffi_call("log_rows", shaped(8, 4), has_side_effect=True)(batch)

    assert "stablehlo.case" in step_of(fn, dp=2).lower(W, X).as_text()


@pytest.mark.filterwarnings("ignore::meshpar.ShardingWarning")
def test_a_foreign_call_stays_in_its_branch():
    call = jax.ffi.ffi_call("log_rows", shaped(4), vmap_method="broadcast_all")

    def fn(w, batch):
        return lax.map(lambda row: lax.cond(row[0] > 0, call, jnp.cos, row), batch)

    assert "stablehlo.case" in step_of(fn, dp=2).lower(W, X).as_text()


@pytest.mark.parametrize(
    "schedule, sizes",
    [("1f1b", {"pp": 2, "dp": 1}), ("gpipe", {"dp": 2, "pp": 2}), ("zero_bubble", {"pp": 2, "dp": 2})],
)
def test_a_pipeline_calls_once_for_each_row_in_each_pass(schedule, sizes):
    """A collective along the stages' axis would wait for ranks in another branch, so that is ruled out first."""
    fn = jax.value_and_grad(lambda w, batch: jnp.sin(lax.map(lambda row: on_host(row @ w[1]), batch @ w[0])).sum())
    step = step_of(fn, mp.Pipeline(2, schedule=schedule), **sizes)
    assert not any(c.kind == "all-reduce" and "pp" in c.axes and c.count > 1 for c in step.plan(W, X).collectives)
    assert assert_same_calls(step, fn, W, X) == 2 * len(X)


def on_inputs(w, batch):
    x = lax.map(on_host, batch)
    return jnp.tanh(x @ w[0]) @ w[1], jnp.sort(x, 0)


def on_layers(w, batch):
    layer = lambda x, w: (jnp.tanh(x @ w) + on_host(jnp.outer(w.ravel(), w[0])).sum(), None)  # noqa: E731
    return lax.scan(layer, batch, jnp.stack(w))[0]


def in_a_branch_of_layers(w, batch):
    return lax.scan(lambda x, w: (x @ w + guarded(jnp.abs(w[0])), None), batch, jnp.stack(w))[0]


def in_order(w, batch):
    def layer(x, w):
        through_io(w, ordered=True)
        through_io(x @ w, ordered=True)
        return x, None

    return lax.scan(layer, batch, jnp.stack(w))[0] @ w[0] @ w[1]


def after_a_branch_in_order(w, batch):
    y = batch @ w[0] @ w[1]
    lax.cond(w[0][0, 0] > -9, lambda: (through_io(w[1], ordered=True), 2 * y), lambda: (w[1], y))
    return y, through_io(w[0], ordered=True)


PIPELINED = {
    "a sum over rows": total(on_host),
    "on the inputs": on_inputs,
    "on the layers' weights": on_layers,
    "in a branch of the layers": in_a_branch_of_layers,
    "the same for each row": lambda w, batch: lax.map(lambda row: row @ w[0] @ w[1] + on_host(w[0][0]), batch),
    "for each microbatch": mp.per_microbatch(lambda w, batch: on_host(batch @ w[0], "sequential").mean(0) @ w[1], 2),
    "in order": in_order,
    "after a branch, in order": after_a_branch_in_order,
    "behind a test, after the loop": lambda w, batch: lax.map(guarded, batch @ w[0] @ w[1]),
}


@pytest.mark.parametrize("name", PIPELINED)
def test_a_pipeline_makes_no_call_twice(name):
    assert assert_same_calls(step_of(PIPELINED[name], mp.Pipeline(2), pp=2, dp=2), PIPELINED[name], W, X)


@pytest.mark.parametrize(
    "layer, message",
    [
        (lambda x, w: on_host(x) @ w, "pure_callback at .*all the examples in one call; call it for each with lax.map"),
        (lambda x, w: through_io(x @ w), "io_callback at .*must run just once, on all the examples"),
        (
            lambda x, w: lax.map(lambda row: guarded(row @ w), x),
            "scan at .*holds cond at .*whose callback only some rows may reach",
        ),
        (
            lambda x, w: lax.map(lambda row: through_io(row @ w), x),
            "scan at .*holds io_callback at .*as often as on one device",
        ),
        (lambda x, w: lax.cond(w[0, 0] > 0, lambda: x @ on_host(w), lambda: x), "cond at .*holds pure_callback at"),
    ],
)
def test_what_a_pipeline_cannot_call_rightly_is_refused(layer, message):
    with pytest.raises(mp.ShardingError, match=message):
        step_of(lambda w, batch: layer(batch, w[0]) @ w[1], mp.Pipeline(2), pp=2, dp=1).plan(W, X)


def test_a_pipeline_says_that_padding_is_what_a_map_with_a_callback_cannot_take():
    def fn(w, x):
        def one(row):
            jax.debug.callback(lambda _: None, row @ w)
            return row @ w

        return lax.map(one, jnp.tanh(x @ w) @ w).sum()

    step = mp.jit(fn, mp.ProcessMesh.grid(pp=2, dp=2), specs={"x": ["dp", None]}, pipeline=mp.Pipeline(2))
    assert step.plan(shaped(8, 8), shaped(16, 8)).stages
    with pytest.raises(mp.ShardingError, match=r"scan at \S+ cannot go through the rows that pad the batch"):
        step.plan(shaped(8, 8), shaped(14, 8))
