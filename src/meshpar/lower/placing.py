"""Puts a step's arguments on the mesh, or makes them there."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from meshpar.errors import ShardingError
from meshpar.lower.executable import argument_shardings, placed
from meshpar.planned import Planned
from meshpar.source import caller
from meshpar.trace.arrays import Form, to_arrays
from meshpar.trace.call import Call, abstract
from meshpar.trace.tracing import abstract_mesh


def _check(planned: Planned, arrays: Sequence[Any], subject: str) -> None:
    """That `arrays` are like the plan's leading arguments."""
    expected = planned.call.structure.children()
    if len(arrays) > len(expected):
        raise ShardingError(f"{subject} {len(arrays)} arguments, but the step takes {len(expected)}; drop the others.")
    for slot, tree, structure in zip(planned.call.traced_slots, arrays, expected):
        if jax.tree.structure(tree) != structure:
            raise ShardingError(
                f"{subject} {jax.tree.structure(tree)} for argument {slot.labels[0]}, but the plan is for {structure}; "
                "give the step's arguments in order, or plan for these."
            )
    for leaf, array in zip(planned.boundary.leaves, jax.tree.leaves(arrays)):
        shape, dtype, _ = abstract(array)
        if (shape, dtype) != (leaf.shape, leaf.dtype):
            raise ShardingError(
                f"{subject} {leaf.path} as {dtype}{list(shape)}, but the plan is for {leaf.dtype}{list(leaf.shape)}; "
                "call step.plan with these shapes."
            )


def place(planned: Planned, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    call = Call(planned.request.signature, args, kwargs)
    _check(planned, call.arrays, f"plan.place at {caller()} got")
    arrays = call.structure.unflatten(placed(call.leaves, argument_shardings(planned), copy=True))
    return call.with_statics(call.form.build(arrays, into=call.objects)[0])


def create(planned: Planned, init_fn: Callable[..., Any], init_args: Sequence[Any]) -> tuple[Any, ...]:
    subject, mesh = f"the function given to plan.create at {caller()} returns", planned.completion.grid.mesh
    arrays, form, _ = to_arrays(tuple(init_args), numbers=False)
    made: list[tuple[Any, Form]] = []

    def initialise(arrays: Any) -> list[Any]:
        with jax.sharding.use_abstract_mesh(abstract_mesh(mesh)):
            result = init_fn(*form.build(arrays)[0])
        if not isinstance(result, tuple | list):
            raise ShardingError(
                f"{subject} a {type(result).__name__}; return a tuple of the step's leading arguments, as in (params,)."
            )
        result, result_form, _ = to_arrays(tuple(result))
        _check(planned, result, subject)
        leaves, structure = jax.tree.flatten(result)
        made.append((structure, result_form))
        return leaves

    everywhere = jax.NamedSharding(mesh.to_jax(), jax.P())
    arrays = jax.tree.map(
        lambda x: x if len(getattr(x, "devices", set)()) > 1 else jax.device_put(x, everywhere), arrays
    )
    traced = jax.jit(initialise)
    shardings = argument_shardings(planned)[: len(traced.eval_shape(arrays))]
    leaves = jax.jit(traced, out_shardings=shardings)(arrays)
    structure, result_form = made[-1]
    return result_form.build(structure.unflatten(leaves))[0]
