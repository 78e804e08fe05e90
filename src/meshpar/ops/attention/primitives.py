"""The forward and the backward pass of attention as primitives, which choose their kernel when they are lowered.

    attention           query, key, value, [segment_ids]                                ->  output, log-sum-exp
    attention_backward  query, key, value, output, log-sum-exp, cotangent, [segment_ids]  ->  three gradients

The keys may have `segment_ids` of their own, after the queries'. All have any number of leading batch dimensions.
By the time of lowering the platform is known, and so are the shapes on one device.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from meshpar import compat
from meshpar.errors import ShardingError
from meshpar.ops.attention import blockwise, fused
from meshpar.ops.attention.options import Options
from meshpar.source import caller

attention_p, attention_backward_p = Primitive("attention"), Primitive("attention_backward")
_ARRAY_COUNTS = {attention_p: 3, attention_backward_p: 6}
"""How many operands come before the optional `segment_ids`."""


@attention_p.def_abstract_eval
def _output_types(query: Any, *_: Any, options: Options) -> list[Any]:
    order = [*range(query.ndim - 3), -2, -3]
    sharding = query.sharding.update(spec=jax.P(*(query.sharding.spec[dim] for dim in order)))
    dtype = jnp.promote_types(query.dtype, np.float32)
    log_sum = query.update(shape=tuple(query.shape[dim] for dim in order), dtype=dtype, sharding=sharding)
    return [query.update(weak_type=False), log_sum.update(weak_type=False)]


@attention_backward_p.def_abstract_eval
def _gradient_types(*operands: Any, options: Options) -> list[Any]:
    return [operand.update(weak_type=False) for operand in operands[:3]]


def _kernel(context: Any, platform: str | None, query: Any, key: Any, has_segments: bool, options: Options) -> Any:
    """The one that was asked for, or else the fastest that fits."""
    if options.implementation == "pallas":
        return fused.splash(interpret=platform != "tpu")
    if options.implementation == "cudnn":
        return fused.CUDNN
    if options.implementation == "xla":
        return blockwise
    # XLA cannot partition a Pallas call, but it can the blockwise ops.
    if platform == "tpu" and compat.is_per_device(context) and not fused.splash_obstacle(query, key):
        return fused.splash(interpret=False)
    if platform == "cuda" and compat.can_build_cudnn(context):
        return blockwise if fused.cudnn_obstacle(query, key, has_segments, options) else fused.CUDNN
    return blockwise


def _lower(primitive: Primitive, platform: str | None, context: Any, *operands: Any, options: Options) -> Any:
    count, leading = _ARRAY_COUNTS[primitive], context.avals_in[0].shape[:-3]

    def compute(*arrays: Any) -> list[Any]:
        flat = [x.reshape(math.prod(leading), *x.shape[len(leading) :]) for x in arrays]
        segment_ids = (flat[count], flat[-1]) if len(flat) > count else None
        kernel = _kernel(context, platform, flat[0], flat[1], segment_ids is not None, options)
        run = kernel.forward if primitive is attention_p else kernel.backward
        with jax.default_matmul_precision(options.precision):
            return [x.reshape(*leading, *x.shape[1:]) for x in run(*flat[:count], segment_ids, options)]

    return compat.lower_untyped(compute, context, operands)


@functools.partial(jax.jit, static_argnums=0, static_argnames="options")
def _jitted(primitive: Primitive, *operands: Any, options: Options) -> Any:
    return primitive.bind(*operands, options=options)


def _run(primitive: Primitive, *operands: Any, options: Options) -> Any:
    with jax.disable_jit(False):
        return _jitted(primitive, *operands, options=options)


def _batch(primitive: Primitive, axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, options: Options) -> Any:
    if all(dim is None for dim in dims):
        results = primitive.bind(*operands, options=options)
        return results, [None] * len(results)
    stacked = [batching.bdim_at_front(x, dim, axis.size) for x, dim in zip(operands, dims)]
    results = primitive.bind(*stacked, options=options)
    return results, [0] * len(results)


def _refuse_second_derivative(*_: Any, options: Options) -> Any:
    raise ShardingError(
        f"at {caller()}, the gradient of mp.attention is being differentiated, and fused kernels have no second "
        "derivative; use jax.nn.dot_product_attention there."
    )


for _primitive in _ARRAY_COUNTS:
    _primitive.multiple_results = True
    _primitive.def_impl(functools.partial(_run, _primitive))
    ad.primitive_jvps[_primitive] = _refuse_second_derivative
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
    for _platform in (None, "cuda", "tpu"):
        mlir.register_lowering(_primitive, functools.partial(_lower, _primitive, _platform), _platform)
