"""`attention`: checks its arguments, and ties the two primitives together as a function and its gradient."""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from meshpar import compat
from meshpar.annotate.trees import is_array
from meshpar.errors import ShardingError
from meshpar.mesh.checks import is_integer
from meshpar.ops.attention import fused
from meshpar.ops.attention.options import IMPLEMENTATIONS, Options, Window
from meshpar.ops.attention.primitives import attention_backward_p, attention_p
from meshpar.source import caller


def attention(
    query: Any,
    key: Any,
    value: Any,
    *,
    is_causal: bool = False,
    segment_ids: Any = None,
    local_window_size: int | tuple[int, int] | None = None,
    scale: Any = None,
    implementation: str | None = None,
    mask: None = None,
    dropout_rate: float = 0.0,
) -> Array:
    """Returns what `jax.nn.dot_product_attention` does, without ever holding the whole scores.

    >>> out = mp.attention(q, k, v, is_causal=True, segment_ids=documents)

    `query` is [batch, position, head, feature]; `key` and `value` may have fewer heads. A position sees only those
    with its own `segment_ids[batch, position]`. `implementation` is "cudnn", "pallas", "xla" for a blockwise loop,
    or None for the fastest that fits the platform and the arguments.
    """
    subject = f"mp.attention at {caller()}"
    # Flax passes an `attention_fn` only the keywords that it names, so these two would be dropped in silence.
    if mask is not None or dropout_rate:
        raise ShardingError(
            f"{subject} takes no {'dropout' if mask is None else 'mask'}; say what a query sees with is_causal, "
            "segment_ids and local_window_size, or keep the attention that you had."
        )
    query, key, value = _checked_arrays(query, key, value, subject)
    segments = () if segment_ids is None else (_checked_segments(segment_ids, query, key, subject),)
    window = _window(is_causal, local_window_size, subject)
    if not (scale is None or isinstance(scale, numbers.Real) or (is_array(scale) and not scale.shape)):
        raise ShardingError(f"{subject}: scale is {scale!r}; give a number, or None for 1 / sqrt(features).")
    if not query.size or not key.size:
        return jnp.zeros_like(query)
    if isinstance(scale, jax.core.Tracer):  # The kernels take a fixed scale.
        query, scale = (query * scale).astype(query.dtype), 1.0
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else float(scale)
    options = Options(window, scale, implementation, jax.default_matmul_precision.value)
    seeing = query if window.left is None else query[..., : key.shape[-3] + window.left, :, :]
    _check_implementation(seeing, key, bool(segments), options, subject)
    output = _attend(options, *compat.varying_alike(seeing, key, value, *segments))
    if seeing.shape == query.shape:
        return output
    # JAX lets a query whose window lies past the last key weigh all the keys alike.
    mean = jnp.repeat(value.mean(-3, keepdims=True), query.shape[-2] // key.shape[-2], -2)
    return jnp.concatenate([output, jnp.repeat(mean, query.shape[-3] - seeing.shape[-3], -3)], -3)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: Options, *operands: Array) -> Array:
    return attention_p.bind(*operands, options=options)[0]


def _forward(options: Options, *operands: Array) -> tuple[Array, Any]:
    output, log_sum = (checkpoint_name(x, "attention") for x in attention_p.bind(*operands, options=options))
    return output, (operands, output, log_sum)


def _backward(options: Options, saved: Any, cotangent: Array) -> tuple[Any, ...]:
    (query, key, value, *segments), output, log_sum = saved
    gradients = attention_backward_p.bind(query, key, value, output, log_sum, cotangent, *segments, options=options)
    return *gradients, *[None] * len(segments)


_attend.defvjp(_forward, _backward)


def _checked_arrays(query: Any, key: Any, value: Any, subject: str) -> tuple[Array, Array, Array]:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not is_array(x) or not jnp.issubdtype(x.dtype, jnp.floating) or x.ndim not in (3, 4):
            given = f"{x.dtype}{list(x.shape)}" if is_array(x) else f"a {type(x).__name__}"
            raise ShardingError(f"{subject}: {name} is {given}; give floats as [batch, position, head, feature].")
    query, key, value = map(jnp.asarray, (query, key, value))
    shapes = f"query is {query.shape}, key {key.shape} and value {value.shape}"
    if key.shape != value.shape or (query.shape[:-3], query.shape[-1]) != (key.shape[:-3], key.shape[-1]):
        raise ShardingError(f"{subject}: {shapes}; give key and value one shape, with the query's batch and features.")
    if not key.shape[-2] or query.shape[-2] % key.shape[-2]:
        raise ShardingError(f"{subject}: {shapes}; make the query's heads a multiple of the key's.")
    if not query.dtype == key.dtype == value.dtype:
        raise ShardingError(
            f"{subject}: query is {query.dtype}, key {key.dtype} and value {value.dtype}; cast them to one dtype."
        )
    return query, key, value


def _checked_segments(segment_ids: Any, query: Array, key: Array, subject: str) -> Array:
    if query.shape[-3] != key.shape[-3]:
        raise ShardingError(
            f"{subject}: segment_ids numbers both the {query.shape[-3]} queries and the {key.shape[-3]} keys; "
            "give as many of each, or leave it out."
        )
    if not is_array(segment_ids) or segment_ids.dtype.kind not in "iub" or segment_ids.shape != query.shape[:-2]:
        given = f"{segment_ids.dtype}{list(segment_ids.shape)}" if is_array(segment_ids) else repr(type(segment_ids))
        raise ShardingError(
            f"{subject}: segment_ids is {given}; give an integer for each position, as {list(query.shape[:-2])}."
        )
    segment_ids = jnp.asarray(segment_ids)
    return segment_ids if segment_ids.dtype.itemsize > 4 else segment_ids.astype(np.int32)


def _window(is_causal: Any, size: Any, subject: str) -> Window:
    if not isinstance(is_causal, bool | np.bool | int):
        raise ShardingError(f"{subject}: is_causal is {is_causal!r}; give True or False.")
    if size is None:
        return Window(None, 0 if is_causal else None)
    sides = (size, size) if is_integer(size) else size
    if not isinstance(sides, tuple | list) or len(sides) != 2 or not all(is_integer(n) and n >= 0 for n in sides):
        raise ShardingError(
            f"{subject}: local_window_size is {size!r}; give how many positions a query sees on its left and on "
            "its right, such as (127, 0)."
        )
    return Window(int(sides[0]), 0 if is_causal else int(sides[1]))


def _check_implementation(query: Array, key: Array, has_segments: bool, options: Options, subject: str) -> None:
    name = options.implementation
    if name is not None and name not in IMPLEMENTATIONS:
        raise ShardingError(f"{subject}: implementation is {name!r}; give None, or one of {list(IMPLEMENTATIONS)}.")
    types = [jax.ShapeDtypeStruct((math.prod(x.shape[:-3]), *x.shape[-3:]), x.dtype) for x in (query, key)]
    if obstacle := fused.obstacle(types[0], types[1], has_segments, options):
        raise ShardingError(f"{subject}: implementation={name!r} does not fit, since {obstacle}; leave it None.")
