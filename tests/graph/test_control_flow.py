"""Loops, branches, checkpoints and custom derivatives equal one device, and reduce each gradient once."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import meshpar as mp
from helpers import assert_close, compiled_bytes, normal, plain

MESH = mp.ProcessMesh.grid(dp=4, tp=2)
SPECS = {"w": [None, "tp"], "x": ["dp", None]}
W, X = normal(8, 8) / 3, normal(16, 8)


def layer(x, w):
    return jnp.tanh(x @ w)


def with_gradients(fn):
    return lambda w, x: jax.value_and_grad(lambda w, x: jnp.sin(fn(w, x)).sum(), (0, 1))(w, x)


def until_small(w, x):
    return lax.while_loop(lambda c: jnp.abs(c[1]).max() > 0.1, lambda c: (c[0] + 1, layer(c[1], w) / 2), (0, x))


def scanned(**options):
    def run(w, x):
        last, rows = lax.scan(lambda h, w: (layer(h, w), h.sum(0)), x, jnp.stack([w, w.T, -w]), **options)
        return last + jnp.arange(3.0) @ rows

    return run


def nested(w, x):
    def outer(h, scale):
        return lax.scan(lambda h, _: (layer(h, w) * scale, None), h, length=2)[0], None

    return lax.scan(outer, x, jnp.arange(1.0, 3.0))[0]


def swapping(w, x):
    """The carries change places, and so each has two layouts to choose from."""
    a, b = lax.scan(lambda c, _: ((c[1], c[0] @ w), None), (x, jnp.ones_like(x)), length=3)[0]
    return a - 2 * b


def running_total_is_read(w, x):
    return lax.scan(lambda total, s: (total + (s * x).sum(0), total**2), w[0], jnp.arange(3.0))[1]


@jax.custom_vjp
def clipped(x, w):
    return x @ w


clipped.defvjp(lambda x, w: (x @ w, (x, w)), lambda kept, g: (g @ kept[1].T, jnp.clip(kept[0].T @ g, -1, 1)))


@jax.custom_jvp
def straight_through(x):
    return jnp.sign(x)


straight_through.defjvps(lambda tangent, _, x: tangent)
BRANCHES = [layer, lambda x, w: x * w.sum(), lambda x, w: jnp.zeros_like(x)]
SAVE_MATMULS = jax.checkpoint_policies.dots_saveable

CASES = {
    "while": until_small,
    "while under vmap": jax.vmap(until_small, (None, 0)),
    "while that never runs": lambda w, x: lax.while_loop(lambda h: h.sum() > 1e9, lambda h: h @ w, x),
    "fori with a computed bound": lambda w, x: lax.fori_loop(0, (x > 1).sum() % 5, lambda i, h: layer(h, w) + i, x),
    "fori": with_gradients(lambda w, x: lax.fori_loop(0, 3, lambda i, h: h.at[5 * i].set(layer(h[i], w)), x)),
    "cond": with_gradients(lambda w, x: sum(lax.cond(sign * x.sum() > 0, *BRANCHES[:2], x, w) for sign in (1, -1))),
    "cond under vmap": with_gradients(jax.vmap(lambda w, x: lax.cond(x[0] > 0, *BRANCHES[:2], x, w), (None, 0))),
    "switch": with_gradients(lambda w, x: lax.map(lambda i: lax.switch(i, BRANCHES, x, w), jnp.arange(-1, 4))),
    "by platform": lambda w, x: lax.platform_dependent(x, w, cpu=layer, default=BRANCHES[1]),
    "scan": with_gradients(scanned()),
    "reversed scan": with_gradients(scanned(reverse=True)),
    "unrolled scan": with_gradients(scanned(unroll=2)),
    "nested scans": with_gradients(nested),
    "scan of no steps": lambda w, x: lax.scan(lambda h, _: (h @ w, h), x, length=0),
    "scan along the split dimension": with_gradients(lambda w, x: lax.scan(lambda h, r: (h @ w + r, h), w[0], x)[1]),
    "carries that swap": with_gradients(swapping),
    "running total that is read": with_gradients(running_total_is_read),
    "map in batches": with_gradients(lambda w, x: lax.map(lambda row: layer(row, w), x, batch_size=6)),
    "checkpoint": with_gradients(
        lambda w, x: jax.checkpoint(nested)(w, jax.checkpoint(layer, policy=SAVE_MATMULS)(x, w))
    ),
    "custom_vjp": with_gradients(lambda w, x: clipped(x, w)),
    "custom_jvp": with_gradients(lambda w, x: straight_through(x) @ w),
    "conjugate gradients": with_gradients(lambda w, x: jax.scipy.sparse.linalg.cg(lambda h: 4 * h + h @ w @ w.T, x)[0]),
}


@pytest.mark.parametrize("name", CASES)
def test_control_flow_equals_one_device(name):
    step = mp.jit(lambda w, x: CASES[name](w, x), MESH, specs=SPECS)
    assert_close(step(W, X), plain(CASES[name], W, X), 1e-4)


def loss(w, x):
    return (layer(x, w) ** 2).sum()


def recurrent(w, x):
    def unrolled(w):
        cell = lambda h, row: (layer(h + row, w),) * 2  # noqa: E731
        return lax.scan(cell, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].sum()

    return jax.grad(unrolled)(w)


def accumulated_by_scan(w, x):
    return lax.scan(lambda total, part: (total + jax.grad(loss)(w, part) / 4, None), 0 * w, x.reshape(4, 8, 4, 64))[0]


def accumulated_by_fori(w, x):
    def add(i, total):
        return total + jax.grad(loss)(w, lax.dynamic_slice_in_dim(x, 8 * i, 8))

    return lax.fori_loop(0, 4, add, jnp.zeros_like(w))


def accumulated_by_while(w, x):
    def add(carry):
        return carry[0] + 1, carry[1] + jax.grad(loss)(w, x[:, carry[0]])

    return lax.while_loop(lambda carry: carry[0] < 4, add, (0, jnp.zeros_like(w)))[1]


def accumulated_in_a_branch(w, x):
    def add(total, i):
        return lax.cond(i != 1, lambda: total + jax.grad(loss)(w, x[:, i]), lambda: total), None

    return lax.scan(add, jnp.zeros_like(w), jnp.arange(4))[0]


def differentiated_through_the_loop(w, x):
    return jax.grad(lambda w: lax.map(jax.checkpoint(lambda part: loss(w, part)), x.reshape(4, 8, 4, 64)).sum())(w)


ACCUMULATING = [
    recurrent,
    accumulated_by_scan,
    accumulated_by_fori,
    accumulated_by_while,
    accumulated_in_a_branch,
    differentiated_through_the_loop,
]


@pytest.mark.parametrize("fn", ACCUMULATING)
def test_loop_reduces_the_weight_gradient_once(fn):
    w, x = normal(64, 64) / 8, normal(32, 4, 64)
    step = mp.jit(fn, mp.ProcessMesh.grid(dp=4), specs={"w": [None, None], "x": ["dp", None, None]})
    assert_close(step(w, x), plain(fn, w, x))
    plan, all_reduce = step.plan(w, x), 1.5 * w.nbytes
    # A slice at a computed index may lie on any device, so every device takes part in dealing it out.
    assert compiled_bytes(step, w, x) <= all_reduce + x.nbytes * (3 / 4 if fn is accumulated_by_fori else 3 / 16)
    assert sum(c.count for c in plan.collectives if c.shape == w.shape) == 1
    assert plan.repeated_flops == 0


def test_checkpoint_still_saves_its_memory():
    def block(x, w):
        for _ in range(4):
            x = jnp.sin(x @ w)
        return x

    def temporary_bytes(wrap):
        def gradient(w, x):
            return jax.grad(lambda w: lax.scan(lambda h, _: (wrap(block)(h, w), None), x, length=8)[0].sum())(w)

        step = mp.jit(gradient, mp.ProcessMesh.grid(dp=8), specs={"x": ["dp", None]})
        return step.lower(W, normal(4096, 8)).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(jax.checkpoint) < temporary_bytes(lambda fn: fn) / 2


def test_checkpoint_outside_a_loop_keeps_the_barrier_that_stops_its_recomputation_being_merged():
    step = mp.jit(with_gradients(lambda w, x: jax.checkpoint(layer)(x, w)), MESH, specs=SPECS)
    assert "optimization_barrier" in step.lower(W, X).as_text()


@pytest.mark.parametrize("prevent_cse", [True, (True, False)])
def test_a_checkpoints_barrier_holds_the_arguments_that_it_was_asked_to(prevent_cse):
    fn = with_gradients(lambda w, x: jax.checkpoint(layer, prevent_cse=prevent_cse)(x, w))
    step = mp.jit(fn, MESH, specs=SPECS)
    assert_close(step(W, X), plain(fn, W, X))
    barriers = [line for line in step.lower(W, X).as_text().splitlines() if "optimization_barrier" in line]
    assert ("tensor<8x4xf32>" in barriers[0]) == (prevent_cse is True)
