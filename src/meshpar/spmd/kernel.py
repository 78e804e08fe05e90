"""Runs the body of a user's `shard_map` inside ours, with its axes renamed to the grid's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params

from meshpar import compat
from meshpar.errors import ShardingError
from meshpar.graph.evaluate import apply, evaluate
from meshpar.graph.ir import Op
from meshpar.layout.grid import Axes, Grid, embed
from meshpar.spmd.device import Device

AXIS_PARAMS = ("axis_name", "axes")
UNTYPED = {
    **dict.fromkeys(("psum_invariant", "unreduced_psum"), "psum"),
    **dict.fromkeys(("all_gather_invariant", "all_gather_reduced"), "all_gather"),
    "unreduced_reduce_scatter": "reduce_scatter",
    "unreduced_pmax": "pmax",
    "unreduced_pmin": "pmin",
}
"""The collectives of `check_vma=True`, and what each is in our `shard_map`, which has it off."""


def names_in(param: Any) -> tuple[Any, ...]:
    return tuple(param) if isinstance(param, tuple | list) else (param,)


def kernel_axes(op: Op, grid: Grid) -> dict[str, Axes]:
    spans = embed(op.params["mesh"], grid.mesh) or {}
    axes = {name: grid.within(span) for name, span in spans.items()}
    if not spans or any(grid.size(axes[name]) != span.size for name, span in spans.items()):
        raise ShardingError(f"{op}: its mesh {op.params['mesh']} does not fit the step's, {grid.mesh}; use that one.")
    moved = {name for name, own in axes.items() if own != grid.named(name) or len(own) > 1 or name not in grid.spans}
    for inner in op.params["body"].walk() if moved else ():
        if inner.primitive is not None and (found := moved.intersection(_names_inside(inner.params))):
            raise ShardingError(
                f"{inner} uses axis {min(found)!r} of the {op} in code that meshpar cannot read, and the step "
                f"runs on the axes {dict(zip(grid.names, grid.sizes))}; give the step and the shard_map one mesh."
            )
    return axes


def _names_inside(params: Mapping[str, Any]) -> Iterator[Any]:
    for jaxpr in jaxprs_in_params(params):
        for eqn in jaxpr.eqns:
            yield from (name for key in AXIS_PARAMS if key in eqn.params for name in names_in(eqn.params[key]))
            yield from _names_inside(eqn.params)


def run_kernel(op: Op, operands: Sequence[Any], device: Device) -> list[Any]:
    grid, axes = device.grid, kernel_axes(op, device.grid)
    single = next((name for name, span in grid.spans.items() if span.size == 1), None)

    def renamed(name: Any) -> tuple[Any, ...]:
        if name not in axes:
            return (name,)
        return tuple(grid.names[axis] for axis in axes[name]) or ((single,) if single else ())

    def apply_renamed(inner: Op, args: list[Any]) -> Sequence[Any]:
        key = next((key for key in AXIS_PARAMS if key in inner.params), None)
        given = names_in(inner.params[key]) if key else ()
        if key is None or not any(isinstance(name, str) for name in given):
            return apply(inner, args)
        names = tuple(new for name in given for new in renamed(name))
        if inner.name == "axis_index":
            return [device.index(tuple(axis for name in given for axis in axes[name])) + jnp.int32(0)]
        if inner.name in UNTYPED:
            return [_untyped(UNTYPED[inner.name], args[0], names, inner.params)]
        if "perm" in inner.params and len(given) > 1:  # JAX wants the axes in the order of the mesh, now ours
            order = compat.permute_order(given, op.params["mesh"].dim_names)
            along = tuple(axis for name in order for axis in axes[name])
            number = device.in_mesh_order(along).tolist()
            perm = tuple(tuple(number[i % len(number)] for i in pair) for pair in inner.params["perm"])
            return inner.bind(*args, axis_name=tuple(grid.names[axis] for axis in sorted(along)), perm=perm)
        return inner.bind(*args, **{key: names})

    return evaluate(op.params["body"], operands, apply_renamed)


def _untyped(name: str, x: Any, axes: tuple[Any, ...], params: Mapping[str, Any]) -> Any:
    if name == "all_gather":
        return lax.all_gather(x, axes, axis=params["all_gather_dimension"], tiled=params["tiled"])
    if name == "reduce_scatter":
        return lax.psum_scatter(x, axes, scatter_dimension=params["scatter_dimension"], tiled=params["tiled"])
    return getattr(lax, name)(x, axes)
