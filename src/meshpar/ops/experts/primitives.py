"""The experts' forward and backward pass as primitives, which mean what plain JAX does on one device.

experts           tokens, choices, *params               ->  result
experts_tangent   tokens, choices, *params, *tangents    ->  the result's tangent
experts_backward  tokens, choices, *params, cotangent    ->  the gradients of the operands in `moving`

A pass is one of these only if its ops take each row on its own. Any other is the plain ops that it stands for.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from meshpar import compat
from meshpar.annotate.scopes import Unsplit, labelled
from meshpar.independence.source import Derivative, Source, of_moving
from meshpar.ops.experts.body import ExpertBody
from meshpar.ops.experts.sorting import on_one_device

experts_p, experts_backward_p, _tangent_p = map(Primitive, ("experts", "experts_backward", "experts_tangent"))
experts_backward_p.multiple_results = True


@dataclass(frozen=True, eq=False)
class Experts:
    """One call of `mp.experts`."""

    source: Source
    """It takes the rows, the sizes and the leaves of `params`."""
    rank: int
    """Of the choices. Any further dimensions that lead them come from `vmap`."""
    differentiated: tuple[int, ...] = ()
    """Under `grad` in these operands, a `custom_vjp` gives the result by its forward rule."""
    _bodies: dict[Derivative, ExpertBody] = field(default_factory=dict, repr=False)

    def run(self, *operands: Array) -> list[Array]:
        if not self.differentiated:
            return self.source(*operands)
        fn, primals = of_moving(self.source, operands, self.differentiated)
        return compat.without_dead_code(lambda: jax.vjp(fn, *primals)[0])

    def _pull_back(self, moving: Sequence[int], *operands: Array) -> list[Array]:
        fn, primals = of_moving(self.run, operands[:-1], moving)
        return list(jax.vjp(fn, *primals)[1]([operands[-1]]))

    def body(self, moving: tuple[int, ...] | None = None) -> ExpertBody:
        """Of the forward pass, or of the backward pass for the `moving` operands."""
        derivative = Derivative(self.differentiated) if moving is None else Derivative(moving, True)
        if derivative not in self._bodies:
            types, fn = list(self.source.jaxpr.in_avals), self.run
            if moving is not None:
                types, fn = types + list(self.source.jaxpr.out_avals), functools.partial(self._pull_back, moving)
            with compat.default_promotion():
                self._bodies[derivative] = ExpertBody(self.source, derivative, fn, types)
        return self._bodies[derivative]

    def unsplit(self, reason: str) -> AbstractContextManager[Any]:
        warning = (
            f"{self.source.subject} runs as a plain sort of all the tokens, since in fn {reason}; do that outside "
            "mp.experts, so that fn takes each row on its own."
        )
        return labelled("experts", Unsplit(warning))


def bind(tokens: Array, choices: Array, *params: Array, call: Experts) -> Array:
    if reason := call.body().keeps_rows_together:
        with call.unsplit(reason):
            return _forward(tokens, choices, *params, call=call)
    return experts_p.bind(tokens, choices, *params, call=call)


def _forward(tokens: Array, choices: Array, *params: Array, call: Experts) -> Array:
    if choices.ndim == call.rank:
        return on_one_device(lambda *operands: call.run(*operands)[0], tokens, choices, *params)

    def one(own: tuple[Array, Array]) -> Array:
        return _forward(*own, *params, call=call)

    try:
        return jax.vmap(one)((tokens, choices))
    except NotImplementedError:  # `vmap` takes no `ragged_dot`.
        return jax.lax.map(one, (tokens, choices))


def _tangent(*operands: Array, call: Experts, moving: tuple[int, ...]) -> Array:
    fn, primals = of_moving(functools.partial(_forward, call=call), operands[: -len(moving)], moving)
    return jax.jvp(fn, primals, list(operands[-len(moving) :]))[1]


def _backward(*operands: Array, call: Experts, moving: tuple[int, ...]) -> list[Array]:
    fn, primals = of_moving(functools.partial(_forward, call=call), operands[:-1], moving)
    return list(jax.vjp(fn, *primals)[1](operands[-1]))


def _result_type(tokens: Any, choices: Any, *_: Any, call: Experts, **__: Any) -> Any:
    (rows,) = call.source.jaxpr.out_avals
    return jax.core.ShapedArray((*choices.shape, *rows.shape[1:]), rows.dtype)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Experts) -> Any:
    moving = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    if not moving or not jnp.issubdtype(call.source.jaxpr.out_avals[0].dtype, jnp.inexact):
        result = experts_p.bind(*primals, call=call)
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    forward = call
    if call.source.has_custom_derivative and not call.differentiated:
        forward = Experts(call.source, call.rank, moving)
    if reason := forward.body().keeps_rows_together:
        fn, own = of_moving(functools.partial(_forward, call=call), primals, moving)
        with call.unsplit(reason):
            return jax.jvp(fn, own, [tangents[i] for i in moving])
    result = experts_p.bind(*primals, call=forward)
    return result, _tangent_p.bind(*primals, *(tangents[i] for i in moving), call=call, moving=moving)


def _transpose(cotangent: Any, *operands: Any, call: Experts, moving: tuple[int, ...]) -> list[Any]:
    primals, tangents = operands[: -len(moving)], operands[-len(moving) :]
    given = *primals, ad.instantiate_zeros(cotangent)
    if reason := call.body(moving).keeps_rows_together:
        with call.unsplit(reason):
            gradients = _backward(*given, call=call, moving=moving)
    else:
        gradients = experts_backward_p.bind(*given, call=call, moving=moving)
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


_PLAIN: dict[Primitive, Any] = {experts_p: _forward, _tangent_p: _tangent, experts_backward_p: _backward}
for _primitive, _fn in _PLAIN.items():
    _primitive.def_impl(_fn)
    mlir.register_lowering(_primitive, mlir.lower_fun(_fn, _primitive.multiple_results))
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
    ad.primitive_jvps[_primitive] = _jvp if _primitive is experts_p else functools.partial(_plain_jvp, _fn)
experts_p.def_abstract_eval(_result_type)
_tangent_p.def_abstract_eval(_result_type)
experts_backward_p.def_abstract_eval(lambda *types, call, moving: [types[i].update(weak_type=False) for i in moving])
ad.primitive_transposes[_tangent_p] = _transpose
