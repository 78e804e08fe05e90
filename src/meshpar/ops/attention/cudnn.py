"""Attention by cuDNN's flash attention, on GPUs.

JAX differentiates it only at even lengths, and the forward pass here is that of its VJP too. So an odd length gets a
row of zeros. A padded query has no cotangent, and adds nothing to the keys' gradients.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from meshpar import compat
from meshpar.ops.attention.fused import Fused
from meshpar.ops.attention.options import Options

DTYPES = (jnp.bfloat16, jnp.float16)
_MOST_FEATURES_OFF_HOPPER = 128


def _attend(real_keys: int | None, _: None, options: Options, query: Array, key: Array, value: Array) -> Array:
    left, right = options.window
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        scale=options.scale,
        is_causal=right == 0,
        local_window_size=None if left is None else (left, 0),
        key_value_seq_lengths=None if real_keys is None else jnp.full(len(key), real_keys, np.int32),
        implementation="cudnn",
    )


def _kernel(query: Array, key: Array, options: Options) -> Fused:
    """A causal mask hides a padded key that lies after every query. Any other needs cuDNN's padding mask."""
    queries, keys = query.shape[1], key.shape[1]
    is_padding_seen = keys % 2 == 1 and (options.window.right != 0 or queries > keys)
    return Fused(functools.partial(_attend, keys if is_padding_seen else None), heads_first=False)


def _even(x: Array) -> Array:
    """The positions of a log-sum-exp are its last dimension."""
    positions = 1 if x.ndim == 4 else 2
    if x.shape[positions] % 2 == 0:
        return x
    return jnp.pad(x, [(0, 1 if dim == positions else 0) for dim in range(x.ndim)])


def forward(query: Array, key: Array, value: Array, segment_ids: None, options: Options) -> tuple[Array, Array]:
    output, log_sum = _kernel(query, key, options).forward(_even(query), _even(key), _even(value), None, options)
    return output[:, : query.shape[1]], log_sum[:, :, : query.shape[1]]


def backward(*operands: Any) -> list[Array]:
    """Takes and gives what `blockwise.backward` does."""
    *arrays, _, options = operands
    padded: Any = (*map(_even, arrays), None, options)
    gradients = _kernel(arrays[0], arrays[1], options).backward(*padded)
    return [gradient[:, : x.shape[1]] for gradient, x in zip(gradients, arrays)]


def obstacle(query: Any, key: Any, has_segments: bool, options: Options) -> str | None:
    """Why cuDNN cannot take operands of these types, if it cannot."""
    if has_segments:
        return "JAX gives cuDNN segment_ids only as a mask the size of the scores"
    if options.window.right != 0 and options.window != (None, None):
        return "cuDNN's windows end at the query"
    if options.window.left is not None and query.shape[1] != key.shape[1]:
        return "cuDNN's windows need as many keys as queries"
    if query.dtype not in DTYPES:
        return f"cuDNN takes bfloat16 and float16, not {query.dtype}"
    try:
        jax.eval_shape(lambda query, key: forward(query, key, key, None, options), query, key)
    except (RuntimeError, ValueError) as error:  # JAX knows the head sizes and versions that cuDNN takes.
        return str(error).rstrip(".")
    # JAX lets later GPUs through too, and cuDNN then refuses to build the backward pass.
    if query.shape[-1] > _MOST_FEATURES_OFF_HOPPER and not compat.gpu_is_hopper():
        return f"cuDNN differentiates heads of over {_MOST_FEATURES_OFF_HOPPER} features only on Hopper GPUs"
    return None
