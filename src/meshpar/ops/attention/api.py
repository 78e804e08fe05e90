"""`attention`: checks its arguments, and hands them to the primitives."""

import math
import numbers
import reprlib
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from meshpar import compat
from meshpar.errors import ShardingError
from meshpar.mesh.checks import is_integer
from meshpar.ops.attention import kernels
from meshpar.ops.attention.derivative import attend
from meshpar.ops.attention.options import IMPLEMENTATIONS, Options, Window
from meshpar.ops.attention.primitives import PASSES, PASSES_WITH_DEVICES
from meshpar.ops.attention.segments import as_words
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
    _refuse_mask_and_dropout(mask, dropout_rate, subject)
    query, key, value = _checked_arrays(query, key, value, subject)
    segments = () if segment_ids is None else (_checked_segments(segment_ids, query, key, subject),)
    window = _window(is_causal, local_window_size, subject)
    if not (scale is None or _is_real(scale)):
        raise ShardingError(f"{subject}: scale is {scale!r}; give a number, or None for 1 / sqrt(features).")
    if not query.size or not key.size:
        return jnp.zeros_like(query)
    if isinstance(scale, jax.core.Tracer):  # The kernels take a fixed scale.
        query, scale = _scaled(query, scale), 1.0
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else float(scale)
    options = Options(window, scale, implementation, jax.default_matmul_precision.value)
    seeing = query if window.left is None else query[..., : key.shape[-3] + window.left, :, :]
    _check_implementation(seeing, key, bool(segments), options, subject)
    passes = PASSES_WITH_DEVICES if kernels.may_take_cudnn(query.dtype, bool(segments), options) else PASSES
    output = attend(passes, options, *compat.varying_alike(seeing, key, value, *segments))
    if seeing.shape == query.shape:
        return output
    # JAX lets a query whose window lies past the last key weigh all the keys alike.
    mean = jnp.repeat(value.mean(-3, keepdims=True), query.shape[-2] // key.shape[-2], -2)
    return jnp.concatenate([output, jnp.repeat(mean, query.shape[-3] - seeing.shape[-3], -3)], -3)


def _has_values(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def _is_real(x: Any) -> bool:
    """Whether this is one real number, which may be traced."""
    if _has_values(x):
        return not x.shape and any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer))
    return abs(x) <= sys.float_info.max if isinstance(x, int) else isinstance(x, numbers.Real)


@compat.default_promotion()
def _scaled(query: Array, scale: Array) -> Array:
    return (query * scale).astype(query.dtype)


def _refuse_mask_and_dropout(mask: Any, rate: Any, subject: str) -> None:
    """Flax passes an `attention_fn` only the keywords that it names, so these two would be dropped in silence."""
    if mask is not None:
        raise ShardingError(
            f"{subject} takes no mask; say what a query sees with is_causal, segment_ids and local_window_size, or "
            "keep the attention that you had."
        )
    is_traced = isinstance(rate, jax.core.Tracer)
    if is_traced or not (rate is None or (_is_real(rate) and float(rate) == 0)):
        given = "traced, so it may not be 0" if is_traced else reprlib.repr(rate)
        raise ShardingError(
            f"{subject} takes no dropout, and dropout_rate is {given}; leave it out and drop out the result, or keep "
            "the attention that you had."
        )


def _checked_arrays(query: Any, key: Any, value: Any, subject: str) -> tuple[Array, Array, Array]:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not _has_values(x) or not jnp.issubdtype(x.dtype, jnp.floating) or x.ndim not in (3, 4):
            given = f"{x.dtype}{list(x.shape)}" if _has_values(x) else f"a {type(x).__name__}"
            raise ShardingError(f"{subject}: {name} is {given}; give floats as [batch, position, head, feature].")
        if x.dtype.itemsize < 2:
            raise ShardingError(
                f"{subject}: {name} is {x.dtype}, and the kernels take floats of 16 bits or more; cast it to bfloat16."
            )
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
    if not _has_values(segment_ids) or not _is_integral(segment_ids.dtype) or segment_ids.shape != query.shape[:-2]:
        given = f"{segment_ids.dtype}{list(segment_ids.shape)}" if _has_values(segment_ids) else repr(type(segment_ids))
        raise ShardingError(
            f"{subject}: segment_ids is {given}; give an integer for each position, as {list(query.shape[:-2])}."
        )
    return as_words(segment_ids)


def _is_integral(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.integer) or dtype == np.bool


def _window(is_causal: Any, size: Any, subject: str) -> Window:
    if not isinstance(is_causal, int | np.bool | np.integer):
        raise ShardingError(f"{subject}: is_causal is {is_causal!r}; give True or False.")
    if size is None:
        return Window(None, 0 if is_causal else None)
    sides = (size, size) if is_integer(size) else size.tolist() if isinstance(size, np.ndarray) else size
    if not isinstance(sides, tuple | list) or len(sides) != 2 or not all(is_integer(n) and n >= 0 for n in sides):
        raise ShardingError(
            f"{subject}: local_window_size is {size!r}; give how many positions a query sees on its left and on "
            "its right, such as (127, 0)."
        )
    return Window(int(sides[0]), 0 if is_causal else int(sides[1]))


def _check_implementation(query: Array, key: Array, has_segments: bool, options: Options, subject: str) -> None:
    name = options.implementation
    if name is not None and not (isinstance(name, str) and name in IMPLEMENTATIONS):
        raise ShardingError(f"{subject}: implementation is {name!r}; give None, or one of {list(IMPLEMENTATIONS)}.")
    if obstacle := kernels.obstacle(query, key, has_segments, options):
        raise ShardingError(f"{subject}: implementation={name!r} does not fit, since {obstacle}; leave it None.")
