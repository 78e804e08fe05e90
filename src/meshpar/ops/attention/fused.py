"""Attention by the kernels that JAX maintains: cuDNN's flash attention on GPUs, and splash attention on TPUs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from meshpar import residuals
from meshpar.ops.attention.options import Options, Segments

_LANES, _LARGEST_BLOCK = 128, 512
_KERNEL_CALLS = ("pallas_call", "dot_product_attention_fwd_wrapper")


class Fused(NamedTuple):
    """A differentiable kernel. Among its residuals are its output and the log-sum-exp, as [batch, head, position]."""

    attend: Callable[..., Array]
    heads_first: bool
    """The kernel takes [batch, head, position, feature]."""

    def _laid_out(self, *arrays: Array) -> list[Array]:
        return [x.swapaxes(1, 2) if self.heads_first else x for x in arrays]

    def _twice(self, segment_ids: Segments, options: Options) -> Callable[..., Any]:
        """The output both as what is differentiated and as what is returned."""
        return lambda *args: (self.attend(segment_ids, options, *args),) * 2

    def _saved(self, fn: Callable[..., Any], args: list[Array]) -> dict[int, int]:
        """The rank of each residual that the kernel computes, by its position."""
        jaxpr = jax.make_jaxpr(lambda *args: residuals.forward_pass(fn, args)[1])(*args)
        computed = residuals.downstream_of(lambda eqn: eqn.primitive.name in _KERNEL_CALLS, jaxpr)
        return {i: aval.ndim for i, aval in enumerate(jaxpr.out_avals) if computed[i]}

    def forward(self, query: Array, key: Array, value: Array, segment_ids: Segments, options: Options) -> Any:
        fn, args = self._twice(segment_ids, options), self._laid_out(query, key, value)
        output, kept = residuals.forward_pass(fn, args)
        (log_sum,) = (kept[i] for i, rank in self._saved(fn, args).items() if rank == 3)
        return *self._laid_out(output), log_sum

    def backward(
        self,
        query: Array,
        key: Array,
        value: Array,
        output: Array,
        log_sum: Array,
        cotangent: Array,
        segment_ids: Segments,
        options: Options,
    ) -> Any:
        fn = self._twice(segment_ids, options)
        *args, output, cotangent = self._laid_out(query, key, value, output, cotangent)
        saved = {i: log_sum if rank == 3 else output for i, rank in self._saved(fn, args).items()}
        return self._laid_out(*residuals.backward_pass(fn, args, saved, cotangent))


def _cudnn(segment_ids: None, options: Options, query: Array, key: Array, value: Array) -> Array:
    left, right = options.window
    window = None if left is None else (left, 0)
    return jax.nn.dot_product_attention(
        query, key, value, scale=options.scale, is_causal=right == 0, local_window_size=window, implementation="cudnn"
    )


CUDNN = Fused(_cudnn, heads_first=False)


def cudnn_obstacle(query: Any, key: Any, has_segments: bool, options: Options) -> str | None:
    """Why cuDNN cannot take operands of these types, if it cannot."""
    if has_segments:
        return "JAX gives cuDNN segment_ids only as a mask the size of the scores"
    if options.window.right != 0 and options.window != (None, None):
        return "cuDNN's windows end at the query"
    if options.window.left is not None and query.shape[1] != key.shape[1]:
        return "cuDNN's windows need as many keys as queries"
    try:
        jax.eval_shape(functools.partial(_cudnn, None, options), query, key, key)
    except (RuntimeError, ValueError) as error:  # JAX knows the dtypes, head sizes and versions that cuDNN takes.
        return str(error).rstrip(".")
    return None


def _splash(interpret: bool, segment_ids: Segments, options: Options, query: Array, key: Array, value: Array) -> Any:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Pallas is slow to import.

    shape, (left, right) = (query.shape[2], key.shape[2]), options.window
    mask = splash.FullMask(shape) if left is None and right is None else splash.LocalMask(shape, (left, right), 0)
    rows, columns = (int(np.gcd(length, _LARGEST_BLOCK)) for length in shape)
    blocks = splash.BlockSizes(
        rows, columns, block_q_dkv=rows, block_kv_dkv=columns, block_q_dq=rows, block_kv_dq=columns
    )
    heads = splash.MultiHeadMask([mask] * query.shape[1])
    kernel = splash.make_splash_mha_single_device(heads, block_sizes=blocks, interpret=interpret)
    segments = None if segment_ids is None else splash.SegmentIds(*segment_ids)
    scaled = (query.astype(np.float32) * options.scale).astype(query.dtype)
    return jax.vmap(kernel)(scaled, key, value, segments)


def splash(interpret: bool) -> Fused:
    return Fused(functools.partial(_splash, interpret), heads_first=True)


def splash_obstacle(query: Any, key: Any) -> str | None:
    """Why splash attention cannot take operands of these types, if it cannot."""
    if query.dtype not in (jnp.bfloat16, jnp.float32):
        return f"the Pallas kernel takes bfloat16 and float32, not {query.dtype}"
    if query.shape[1] % _LANES or key.shape[1] % _LANES:
        return f"the Pallas kernel takes multiples of {_LANES} positions, not {query.shape[1]} and {key.shape[1]}"
    return None


def obstacle(query: Any, key: Any, has_segments: bool, options: Options) -> str | None:
    """Why the kernel that `options` asks for cannot take operands of these types, if it cannot."""
    if options.implementation == "cudnn":
        return cudnn_obstacle(query, key, has_segments, options)
    return splash_obstacle(query, key) if options.implementation == "pallas" else None
