"""Ties the two passes together as a function and its gradient.

The tangent is a linear primitive that can only be transposed, which gives the backward pass. `jax.custom_vjp` works the
same way, but in forward mode its error names neither the op nor a fix.

    attention_tangent  three tangents, query, key, value, output, log-sum-exp, [segment_ids]  ->  the output's tangent
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from meshpar.errors import ShardingError
from meshpar.ops.attention.options import Options
from meshpar.ops.attention.primitives import Passes, batch, refuse_second_derivative
from meshpar.source import caller

TANGENT = "attention_tangent"
_tangent_p = Primitive(TANGENT)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def attend(passes: Passes, options: Options, *operands: Array) -> Array:
    return passes.forward.bind(*operands, options=options)[0]


@attend.defjvp
def _with_tangent(passes: Passes, options: Options, operands: Sequence[Array], tangents: Sequence[Array]) -> Any:
    output, log_sum = (checkpoint_name(x, "attention") for x in passes.forward.bind(*operands, options=options))
    saved = *operands[:3], output, log_sum, *operands[3:]
    return output, *_tangent_p.bind(*tangents[:3], *saved, backward=passes.backward, options=options)


def _transpose(cotangents: Sequence[Any], *operands: Any, backward: Primitive, options: Options) -> list[Any]:
    tangents, saved, segments = operands[:3], operands[3:8], operands[8:]
    if isinstance(cotangents[0], ad.Zero):
        return [None] * len(operands)
    gradients = backward.bind(*saved, *cotangents, *segments, options=options)
    wanted = [gradient if ad.is_undefined_primal(tangent) else None for gradient, tangent in zip(gradients, tangents)]
    return wanted + [None] * len(operands[3:])


def no_forward_mode(line: object) -> ShardingError:
    return ShardingError(
        f"at {line}, mp.attention is differentiated in forward mode, as by jax.jvp or jax.jacfwd, and fused kernels "
        "have only a backward pass; use jax.grad, jax.vjp or jax.jacrev, or else jax.nn.dot_product_attention there."
    )


def _refuse(*_: Any, **params: Any) -> Any:
    raise no_forward_mode(caller())


_tangent_p.multiple_results = True
_tangent_p.def_abstract_eval(lambda *operands, **_: [operands[6]])
_tangent_p.def_impl(_refuse)
mlir.register_lowering(_tangent_p, _refuse)
ad.primitive_transposes[_tangent_p] = _transpose
ad.primitive_jvps[_tangent_p] = refuse_second_derivative
batching.fancy_primitive_batchers[_tangent_p] = functools.partial(batch, _tangent_p)
