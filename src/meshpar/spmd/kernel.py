"""Runs the body of a user's `shard_map` inside ours, with its axes renamed to the grid's."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from meshpar.errors import ShardingError
from meshpar.graph.evaluate import apply, evaluate
from meshpar.graph.ir import Op
from meshpar.layout.grid import Axes, Grid, embed
from meshpar.spmd.device import Device

AXIS_PARAMS = ("axis_name", "axes")


def names_in(param: Any) -> tuple[Any, ...]:
    return tuple(param) if isinstance(param, tuple | list) else (param,)


def kernel_axes(op: Op, grid: Grid) -> dict[str, Axes]:
    spans = embed(op.params["mesh"], grid.mesh) or {}
    axes = {name: grid.within(span) for name, span in spans.items()}
    if not spans or any(grid.size(axes[name]) != span.size for name, span in spans.items()):
        raise ShardingError(f"{op}: its mesh {op.params['mesh']} does not fit the step's, {grid.mesh}; use that one.")
    return axes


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
        if inner.name == "psum_invariant":  # the typed forms belong to `check_vma=True`
            return lax.psum(args, names)
        if inner.name == "all_gather_invariant":
            return [
                lax.all_gather(args[0], names, axis=inner.params["all_gather_dimension"], tiled=inner.params["tiled"])
            ]
        return inner.bind(*args, **{key: names})

    return evaluate(op.params["body"], operands, apply_renamed)
