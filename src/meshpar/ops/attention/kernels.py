"""Which kernel runs a pass of attention."""

import math
from collections.abc import Callable
from typing import Any

import jax

from meshpar import compat
from meshpar.ops.attention import blockwise, cudnn, splash
from meshpar.ops.attention.options import Options
from meshpar.ops.attention.partitioning import by_batch_and_heads


def obstacle(query: Any, key: Any, has_segments: bool, options: Options) -> str | None:
    """Why the kernel that `options` names cannot take operands of these types, if it cannot."""
    query, key = (jax.ShapeDtypeStruct((math.prod(x.shape[:-3]), *x.shape[-3:]), x.dtype) for x in (query, key))
    options = options.for_lengths(query.shape[1], key.shape[1])
    if options.implementation == "cudnn":
        return cudnn.obstacle(query, key, has_segments, options)
    return splash.obstacle(query, key) if options.implementation == "pallas" else None


def may_take_cudnn(dtype: Any, has_segments: bool, options: Options) -> bool:
    """What can be told before the platform and a device's shapes are known."""
    is_allowed = options.implementation in (None, "cudnn")
    return is_allowed and dtype in cudnn.DTYPES and not has_segments and compat.has_cudnn()


def choose(
    context: Any, platform: str | None, is_forward: bool, query: Any, key: Any, has_segments: bool, options: Options
) -> Callable[..., Any]:
    """In a lowering rule, the kernel that was asked for, or else the platform's; the loop, if that does not fit."""
    name = options.implementation or _native(context, platform)
    is_per_device = compat.is_per_device(context)

    def pass_of(kernel: Any) -> Callable[..., Any]:
        return kernel.forward if is_forward else kernel.backward

    if obstacle(query, key, has_segments, options._replace(implementation=name)):
        return pass_of(blockwise)
    # XLA cannot partition a Pallas call, but it can the interpreter's ops and the loop's.
    if name == "pallas" and (is_per_device or platform != "tpu"):
        return pass_of(splash.kernel(interpret=platform != "tpu"))
    if name == "cudnn" and compat.can_partition_by_callback(context):
        return pass_of(cudnn) if is_per_device else by_batch_and_heads(pass_of(cudnn), is_forward)
    return pass_of(blockwise)


def _native(context: Any, platform: str | None) -> str:
    if platform == "cuda" and compat.can_build_cudnn(context):
        return "cudnn"
    return "pallas" if platform == "tpu" else "xla"
