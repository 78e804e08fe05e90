"""The experts' forward and backward pass as primitives, which mean what plain JAX does on one device.

experts           tokens, choices, *params               ->  result
experts_tangent   tokens, choices, *params, *tangents    ->  the result's tangent
experts_backward  tokens, choices, *params, cotangent    ->  the gradients of the operands in `moving`
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

experts_p, experts_backward_p, _tangent_p = map(Primitive, ("experts", "experts_backward", "experts_tangent"))
experts_backward_p.multiple_results = True


@dataclass(frozen=True, eq=False)
class Experts:
    fn: Callable[[Sequence[Array], Array, Array], Array]
    """It takes the leaves of `params` as a list."""
    count: int
    row_shape: tuple[int, ...]
    dtype: Any
    subject: str


def among(choices: Array, count: int) -> tuple[Array, Array]:
    """Whether each choice is one of `count` experts; and the choices as int32, with `count` for those that are not."""
    is_expert = (choices >= 0) & (choices <= min(count - 1, jnp.iinfo(choices.dtype).max))
    return is_expert, jnp.where(is_expert, choices.astype(np.int32), count)


def filled(order: Array, numbers: Array, count: int) -> tuple[Array, Array]:
    """Which row to take at each place of `order`, and how many each expert gets. A number of `count` marks a gap.

    The sizes must add up to the rows, so each gap holds the last real row again, for the same expert. Zeros or another
    expert's token could give NaN, which a zero cotangent would not keep out of the weights' gradients.
    """
    sizes = (numbers[:, None] == jnp.arange(count, dtype=np.int32)).sum(0, np.int32)
    gaps, last = len(numbers) - sizes.sum(0, np.int32), jnp.where(numbers < count, numbers, 0).max()
    places = jnp.minimum(jnp.arange(len(numbers), dtype=np.int32), jnp.maximum(len(numbers) - gaps - 1, 0))
    picks = order.at[places].get(mode="clip", wrap_negative_indices=False)
    return picks, sizes + gaps * (jnp.arange(count, dtype=np.int32) == last)


def on_one_device(tokens: Array, choices: Array, *params: Array, call: Experts) -> Array:
    if not choices.size:
        return jnp.zeros((*choices.shape, *call.row_shape), call.dtype)
    count = len(params[0])
    is_expert, numbers = among(choices.ravel(), count)
    order = jnp.argsort(numbers)
    picks, sizes = filled(order, numbers, count)
    rows = tokens.reshape(-1, tokens.shape[-1])[picks // choices.shape[-1]]
    # With no real row to copy, the rows mean nothing, and neither do their gradients.
    rows, *weights = (jnp.where(is_expert.any(), x, jax.lax.stop_gradient(x)) for x in (rows, *params))
    made = call.fn(weights, rows, sizes)
    kept = is_expert.reshape(-1, *[1] * len(call.row_shape))
    return jnp.where(kept, made[jnp.argsort(order)], jnp.zeros_like(made)).reshape(*choices.shape, *call.row_shape)


def of_moving(fn: Callable[..., Any], operands: Sequence[Any], moving: Sequence[int]) -> tuple[Any, list[Any]]:
    """`fn` as a function of the `moving` operands alone, and those."""

    def partly(*given: Any) -> Any:
        return fn(*(dict(zip(moving, given)).get(i, x) for i, x in enumerate(operands)))

    return partly, [operands[i] for i in moving]


def _tangent(*operands: Array, call: Experts, moving: tuple[int, ...]) -> Array:
    fn, primals = of_moving(functools.partial(on_one_device, call=call), operands[: -len(moving)], moving)
    return jax.jvp(fn, primals, list(operands[-len(moving) :]))[1]


def _backward(*operands: Array, call: Experts, moving: tuple[int, ...]) -> list[Array]:
    fn, primals = of_moving(functools.partial(on_one_device, call=call), operands[:-1], moving)
    return list(jax.vjp(fn, *primals)[1](operands[-1]))


def _result_type(tokens: Any, choices: Any, *_: Any, call: Experts, **__: Any) -> Any:
    return jax.core.ShapedArray((*choices.shape, *call.row_shape), call.dtype)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Experts) -> Any:
    result = experts_p.bind(*primals, call=call)
    moving = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    if not moving or not jnp.issubdtype(call.dtype, jnp.inexact):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, _tangent_p.bind(*primals, *(tangents[i] for i in moving), call=call, moving=moving)


def _transpose(cotangent: Any, *operands: Any, call: Experts, moving: tuple[int, ...]) -> list[Any]:
    primals, tangents = operands[: -len(moving)], operands[-len(moving) :]
    gradients = experts_backward_p.bind(*primals, ad.instantiate_zeros(cotangent), call=call, moving=moving)
    return [None] * len(primals) + [g if ad.is_undefined_primal(t) else None for g, t in zip(gradients, tangents)]


def _plain_jvp(fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    return jax.jvp(functools.partial(fn, **params), list(primals), list(map(ad.instantiate_zeros, tangents)))


def _batch(primitive: Primitive, axis: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    """Mapped tokens are just more tokens. Anything else is a loop in plain JAX, since `vmap` takes no `ragged_dot`."""
    if all(dim is None for dim in dims):
        results = primitive.bind(*operands, **params)
        return results, jax.tree.map(lambda _: None, results)
    if primitive is experts_p and all(dim is None for dim in dims[2:]):
        leading = (batching.bdim_at_front(x, dim, axis.size) for x, dim in zip(operands[:2], dims))
        return experts_p.bind(*leading, *operands[2:], **params), 0
    mapped = [i for i, dim in enumerate(dims) if dim is not None]
    fn, _ = of_moving(functools.partial(_PLAIN[primitive], **params), operands, mapped)
    results = jax.lax.map(lambda rows: fn(*rows), [jnp.moveaxis(operands[i], dims[i], 0) for i in mapped])
    return results, jax.tree.map(lambda _: 0, results)


_PLAIN: dict[Primitive, Any] = {experts_p: on_one_device, _tangent_p: _tangent, experts_backward_p: _backward}
for _primitive, _fn in _PLAIN.items():
    _primitive.def_impl(_fn)
    mlir.register_lowering(_primitive, mlir.lower_fun(_fn, _primitive.multiple_results))
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
    ad.primitive_jvps[_primitive] = _jvp if _primitive is experts_p else functools.partial(_plain_jvp, _fn)
experts_p.def_abstract_eval(_result_type)
_tangent_p.def_abstract_eval(_result_type)
experts_backward_p.def_abstract_eval(lambda *types, call, moving: [types[i].update(weak_type=False) for i in moving])
ad.primitive_transposes[_tangent_p] = _transpose
