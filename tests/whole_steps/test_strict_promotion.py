"""What meshpar adds to a step runs where JAX is set to refuse implicit broadcasts and casts."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import meshpar as mp
from helpers import assert_close, normal, plain


@contextlib.contextmanager
def strictly():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def loss(w, batch):
    x, labels = batch
    x = jnp.tanh(jnp.cumsum(jnp.roll(x @ w[0], 1, 1), 1) @ w[1])
    return (
        jnp.take_along_axis(jax.nn.log_softmax(x), labels[:, None], 1).astype(np.float32).mean()
        + lax.top_k(x, 2)[0].astype(np.float32).mean()
    )


ARGS = (
    [normal(7, 7, seed=i).astype(jnp.bfloat16) for i in range(2)],
    (normal(6, 7).astype(jnp.bfloat16), np.int32([0, 6, 2, 3, 5, 1])),
)


@pytest.mark.parametrize("pipeline", [None, mp.Pipeline(2)])
def test_a_padded_step(pipeline):
    fn = jax.grad(mp.per_microbatch(loss, 2) if pipeline else loss)
    mesh = mp.ProcessMesh.grid(pp=2, tp=2) if pipeline else mp.ProcessMesh.grid(tp=4)
    step = mp.jit(fn, mesh, specs={"w/*": [None, "tp"]}, pipeline=pipeline, hardware=mp.Hardware("h100"))
    with strictly():
        assert_close(step(*ARGS), plain(fn, *ARGS), 5e-2)
        assert str(step.plan(*ARGS))


def test_attention_with_a_traced_scale_and_queries_that_see_no_key():
    def fn(query, key, scale):
        return mp.attention(query, key, key, scale=scale, local_window_size=(1, 0))

    args = *(normal(1, n, 2, 2).astype(jnp.bfloat16) for n in (6, 3)), np.float32(0.5)
    want = plain(fn, *args)
    with strictly():
        got = plain(fn, *args)
    assert_close(got, want)


def test_the_users_own_code_stays_strict():
    step = mp.jit(lambda x: x + x[0], mp.ProcessMesh.grid(x=2), specs={"x": ["x", None]})
    with strictly(), pytest.raises(ValueError, match="rank_promotion"):
        step(normal(2, 2))
