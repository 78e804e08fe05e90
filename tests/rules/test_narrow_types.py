"""Types with no zero, no infinity or very few bits, and keys, are split and padded like any other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import meshpar as mp
from helpers import assert_close, plain

SCALES, POWERS = jnp.float8_e8m0fnu, 2.0 ** np.random.default_rng(0).integers(-2, 1, (8, 4))


def product(x):
    return jnp.dot(x.T, x, preferred_element_type=jnp.float32)


def convolution(x):
    kernel, numbers = jnp.ones((3, 4, 2), x.dtype), ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(
        x[None], kernel, (1,), "SAME", None, None, numbers, preferred_element_type="float32"
    )


def through_the_host(x):
    y = jax.pure_callback(np.array, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
    return y, y.astype(jnp.float32)


OPS = {
    "matmul": product,
    "widened": lambda x: x.astype(jnp.float32).sum(0),
    "convolution": convolution,
    "extremes": lambda x: (x.max(0), x.min(0), x.argmax(0), lax.cummax(x, 0, reverse=True)),
    "running total": lambda x: lax.cumsum(x, 0, reverse=True),
    "scanned total": lambda x: lax.scan(lambda total, row: (total + row, None), x[0], x)[0],
    "callback": through_the_host,
}


def check(fn, x):
    step = mp.jit(lambda x: fn(x), mp.ProcessMesh.grid(dp=4), specs={"x": ["dp", None]})
    assert_close(step(x), plain(fn, x))
    return step.plan(x)


@pytest.mark.filterwarnings("ignore::meshpar.ShardingWarning")
@pytest.mark.parametrize("rows", [7, 8])
def test_a_type_with_no_zero(rows):
    check(lambda x: {name: op(x) for name, op in OPS.items()}, POWERS[:rows].astype(SCALES))


def test_sums_that_saturate_keep_their_order():
    x = np.float32([4, 4, 4, 4, -4, -4, -4, 2])[:, None].astype(jnp.float4_e2m1fn)
    check(lambda x: [OPS[name](x) for name in OPS if "total" in name], x)


def test_a_matmul_of_scales_is_still_shared_out():
    assert check(product, POWERS[:7].astype(SCALES)).repeated_flops == 0


def test_scales_leave_a_pipeline():
    def fn(w, batch):
        scales = jnp.abs(batch @ w @ w).astype(SCALES)
        return scales, scales.max(0)

    args = np.eye(4, dtype=np.float32), POWERS.astype(np.float32)
    step = mp.jit(fn, mp.ProcessMesh.grid(pp=2, dp=2), specs={"batch": ["dp", None]}, pipeline=mp.Pipeline(2))
    assert_close(step(*args), plain(fn, *args))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_keys(impl):
    def fn(keys):
        return jnp.roll(keys, 2, 0), keys[3], jax.vmap(jax.random.split)(keys[:, 0])

    check(fn, jax.random.split(jax.random.key(0, impl=impl), (7, 2)))
