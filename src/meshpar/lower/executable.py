"""A planned step under `jax.jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax

from meshpar.errors import ShardingError
from meshpar.lower.emit import run_program
from meshpar.lower.sharded import on_each_device, sharding_of
from meshpar.planned import Planned
from meshpar.source import caller
from meshpar.trace.call import abstract


class OtherArguments(Exception):
    """The jitted function was called with arguments that its plan is not for."""


def argument_shardings(planned: Planned) -> list[jax.NamedSharding]:
    return [sharding_of(copy, planned.completion.grid) for copy in planned.completion.program.params]


def placed(leaves: Sequence[Any], shardings: Sequence[jax.NamedSharding], copy: bool = False) -> list[Any]:
    """`leaves` on the mesh. With `copy`, none that moves shares memory with its original, for a donation to free."""
    found = list(leaves)
    moving = [i for i, (x, to) in enumerate(zip(leaves, shardings)) if not _is_placed(x, to)]
    moved = jax.device_put([leaves[i] for i in moving], [shardings[i] for i in moving], may_alias=not copy)
    for i, array in zip(moving, moved):
        found[i] = array
    return found


def _is_placed(x: Any, sharding: jax.NamedSharding) -> bool:
    return isinstance(x, jax.core.Tracer) or (isinstance(x, jax.Array) and x.sharding == sharding)


def jitted(planned: Planned, compiler_options: Mapping[str, Any] | None) -> Any:
    """Takes the call's arrays, and returns the result's arrays; with NNX arguments, their new states too."""
    call, program, grid = planned.call, planned.completion.program, planned.completion.grid
    shapes = planned.traced.shapes if call.form.places else planned.traced.shapes[0]
    types, structure = jax.tree.flatten(shapes)
    body = on_each_device(functools.partial(run_program, program), program.params, program.results, grid)

    def step(*arrays: Any) -> Any:
        leaves, given = jax.tree.flatten(arrays)
        if given != call.structure or tuple(map(abstract, leaves)) != call.types:
            raise OtherArguments
        return structure.unflatten(map(_typed_as, _not_differentiable(body)(*leaves), types))

    step.__name__ = getattr(planned.request.fn, "__name__", "step")
    return jax.jit(
        step,
        in_shardings=call.structure.unflatten(argument_shardings(planned)),
        out_shardings=structure.unflatten(sharding_of(copy, grid) for copy in program.results),
        donate_argnums=[i for i, slot in enumerate(call.traced_slots) if slot.donated],
        compiler_options=None if compiler_options is None else dict(compiler_options),
    )


def _typed_as(x: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Weak where the plain result is weak, so that state which is fed back finds the same plan."""
    if abstract(x)[2] == like.weak_type:
        return x
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=like.weak_type, sharding=None)


def _not_differentiable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Custom derivatives and `stop_gradient` are gone from a lowered step, so its derivative would be wrong."""
    guarded = jax.custom_jvp(fn)

    @guarded.defjvp
    def refuse(*_: Any) -> Any:
        raise ShardingError(
            f"at {caller()}, a function made by mp.jit is being differentiated; take the gradient inside it, "
            "as in mp.jit(jax.grad(loss), ...), so that the backward pass is planned too."
        )

    return guarded
