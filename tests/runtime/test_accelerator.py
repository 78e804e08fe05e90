"""What only a GPU or a TPU can run: the fused kernels themselves, on all the devices that there are."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import meshpar as mp
from helpers import assert_close, normal, plain

pytestmark = pytest.mark.accelerator

LENGTH = 1024
OPTIONS = {
    "plain": {},
    "causal": {"is_causal": True},
    "window": {"is_causal": True, "local_window_size": (200, 0)},
    "packed": {"is_causal": True, "segment_ids": np.arange(LENGTH) // 300},
}


def with_gradients(attend, segment_ids=None, **options):
    def fn(*qkv):
        ids = None if segment_ids is None else np.broadcast_to(segment_ids, qkv[0].shape[:2])
        out, pullback = jax.vjp(partial(attend, segment_ids=ids, **options), *qkv)
        return out, pullback(jnp.cos(out))

    return fn


def exact(*qkv, segment_ids, **options):
    mask = None if segment_ids is None else segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    with jax.default_matmul_precision("highest"):
        wide = (x.astype(np.float32) for x in qkv)
        return jax.nn.dot_product_attention(*wide, mask=mask, **options).astype(qkv[0].dtype)


def checked_text(attend, **options):
    """The compiled step, once its values and gradients are known to be right."""
    rows = 2 * jax.device_count()
    args = [jnp.asarray(normal(rows, LENGTH, heads, 128, seed=i), jnp.bfloat16) for i, heads in enumerate((4, 2, 2))]
    step = mp.jit(with_gradients(attend, **options), mp.ProcessMesh.grid(dp=-1), specs={"0": ["dp", ...]})
    assert_close(step(*args), plain(with_gradients(exact, **options), *args), 3e-2)
    assert step.plan(*args).bytes_sent == 0
    return step.lower(*args).compile().as_text()


@pytest.mark.parametrize("name", OPTIONS)
def test_mp_attention_takes_the_platforms_kernel(name):
    text, on_tpu = checked_text(mp.attention, **OPTIONS[name]), jax.default_backend() == "tpu"
    assert ("tpu_custom_call" if on_tpu else "__cudnn$fmha") in text or (name == "packed" and not on_tpu)


@pytest.mark.parametrize("name", OPTIONS)
def test_the_blockwise_loop(name):
    assert "fmha" not in checked_text(partial(mp.attention, implementation="xla"), **OPTIONS[name])


def test_unedited_cudnn_attention():
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")

    def attend(*qkv, segment_ids, **options):
        return jax.nn.dot_product_attention(*qkv, implementation="cudnn", **options)

    assert "__cudnn$fmha" in checked_text(attend, is_causal=True)
