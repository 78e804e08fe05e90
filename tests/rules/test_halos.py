"""Along a split dimension, windows and shifts exchange only their edges, in the backward pass too."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import meshpar as mp
from helpers import assert_close, compiled_bytes, normal, plain

X, KERNEL = normal(2, 512, 32), normal(3, 32, 32) / 8
ROW = X[:, 0].nbytes


def convolve(x, stride=1, padding="SAME", **options):
    return lax.conv_general_dilated(x, KERNEL, (stride,), padding, dimension_numbers=("NWC", "WIO", "NWC"), **options)


CASES = {
    "roll": lambda x: jnp.roll(x, 3, 1),
    "shift by padding": lambda x: jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1],
    "shift in zeros": lambda x: jnp.concatenate([jnp.zeros_like(x[:, :1]), x[:, :-1]], 1),
    "shift in computed rows": lambda x: jnp.concatenate([x[:, 3:], jnp.cos(x[:, -3:])], 1),
    "shift by update": lambda x: jnp.zeros_like(x).at[:, 1:].set(x[:, :-1]),
    "difference": lambda x: x - jnp.concatenate([x[:, :1], x[:, :-1]], 1),
    "last rows": lambda x: x[:, -3:],
    "every other row": lambda x: x[:, ::2] - x[:, 1::2],
    "running total": lambda x: x.cumsum(1) / 20,
    "convolution": convolve,
    "strided convolution": lambda x: convolve(x, 2),
    "dilated convolution": lambda x: convolve(x, rhs_dilation=(2,)),
    "transposed convolution": lambda x: lax.conv_transpose(x, KERNEL, (2,), "SAME"),
    "causal convolution": lambda x: convolve(jnp.pad(x, ((0, 0), (2, 0), (0, 0))), padding="VALID"),
    "max pool": lambda x: nn.max_pool(x, (3,), (2,), "SAME"),
    "average pool": lambda x: nn.avg_pool(x, (3,), (2,), "SAME"),
    "nearest resize": lambda x: jax.image.resize(x * x, (2, 1536, 32), "nearest"),
    "upsampling": lambda x: jnp.repeat(x, 2, 1),
}


@pytest.mark.parametrize("name", CASES)
def test_only_edges_are_sent(name):
    def gradient(x):
        return jax.grad(lambda x: jnp.sin(CASES[name](x)).sum())(x)

    step = mp.jit(gradient, mp.ProcessMesh.grid(space=4), specs={"x": [None, "space", None]})
    assert_close(step(X), plain(gradient, X), 1e-4)
    assert compiled_bytes(step, X) <= 20 * ROW
