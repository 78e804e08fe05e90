"""A pending sum is scaled only where its parts stay in range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import meshpar as mp
from helpers import assert_close, normal, plain

MESH = mp.ProcessMesh.grid(x=2)


def parts(first, second, dtype):
    """Operands whose product is `first + second`, with one term on each device."""
    return np.ones((4, 2), dtype), np.array([[first] * 4, [second] * 4], dtype)


@pytest.mark.parametrize(
    ("scale", "args"),
    [
        (lambda y: y * 1024, parts(101, -100, np.float16)),
        (lambda y: -1024 * y, parts(101, -100, np.float16)),
        (lambda y: y / 2**-10, parts(101, -100, np.float16)),
        (lambda y: y * 2, parts(40032, -40000, np.float16)),
        (lambda y: (y * 1024).astype(np.float32) / 1024, parts(101, -100, np.float16)),
        (lambda y: y / 4096, parts(2**-13, 2**-13, np.float16)),
        (lambda y: y * 2.0**120, parts(1001, -1000, np.float32)),
        (lambda y: y / 2.0**-122, parts(101, -100, jnp.bfloat16)),
        (lambda y: y * 2.0**-120, parts(2**-7, 2**-7, np.float32)),
        (lambda y: y * 2.0**120, parts(1001, -1000, np.complex64)),
    ],
)
def test_a_total_in_range_is_not_lost_to_its_parts(scale, args):
    def fn(a, w):
        return scale(a @ w)[:1]  # a smaller result makes it cheaper to add up last

    want = fn(*map(jnp.asarray, args))
    assert np.isfinite(want).all() and np.all(want != 0)
    assert_close(mp.jit(fn, MESH, specs={"a": [None, "x"]})(*args), want, 0)


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [(np.float32, 65536), (jnp.bfloat16, 1e-6), (np.float16, -1), (np.float16, 1 / 8), (np.int32, 2**30)],
)
def test_an_ordinary_factor_leaves_the_sum_pending(dtype, factor):
    step = mp.jit(lambda a, w: ((a @ w) * factor)[:1], MESH, specs={"a": [None, "x"]})
    assert step.plan(*parts(3, 4, dtype)).bytes_sent == 4 * np.dtype(dtype).itemsize


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("form", ["plain", "scan", "cond"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_pipeline_takes_a_scaled_loss(dtype, form, stages):
    def layer(x, w):
        return jnp.tanh(x @ (w * 0.5)), None

    def loss(weights, x):
        if form == "scan":
            x, _ = lax.scan(layer, x, weights)
        else:
            x, _ = layer(x, weights[0])
            last = lambda: layer(x, weights[1])[0]  # noqa: E731
            x = lax.cond(weights[0, 0, 0] < 9, last, lambda: x) if form == "cond" else last()
        return jnp.square(x).mean() * 1024

    def fn(weights, x):
        value, gradients = jax.value_and_grad(loss)(weights, x)
        return value / 1024, gradients / 1024

    args = normal(2, 8, 8).astype(dtype), normal(16, 8).astype(dtype)
    step = mp.jit(fn, mp.ProcessMesh.grid(pp=stages, x=2), specs={"x": ["x", None]}, pipeline=mp.Pipeline(4))
    assert_close(step(*args), plain(fn, *args), 5e-3)
