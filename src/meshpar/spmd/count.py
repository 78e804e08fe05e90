"""Finds the collectives in code that runs on each device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from meshpar.graph.importer import import_jaxpr
from meshpar.graph.ir import Block, Op
from meshpar.graph.ports import turns
from meshpar.graph.settings import needs_x64, x64_if
from meshpar.graph.simplify import prune
from meshpar.layout.grid import Axes, Grid
from meshpar.layout.traffic import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, PERMUTE, REDUCE_SCATTER, Transfer, sent_per_byte
from meshpar.spmd.kernel import AXIS_PARAMS, UNTYPED, kernel_axes, names_in

_KINDS = {
    **dict.fromkeys(("psum", "pmax", "pmin", "pxor"), ALL_REDUCE),
    "all_gather": ALL_GATHER,
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_start", "pmax_scatter", "pmin_scatter"), REDUCE_SCATTER),
    "all_to_all": ALL_TO_ALL,
    "ppermute": PERMUTE,
}


def transfers_in(fn: Callable[..., Any], pieces: Sequence[Any], grid: Grid) -> tuple[Transfer, ...]:
    axes = {grid.names[axis]: (axis,) for axis in grid.devices}
    with x64_if(needs_x64(pieces)):
        block = import_jaxpr(jax.make_jaxpr(fn, axis_env=list(zip(axes, grid.sizes)))(*pieces))
    prune(block)
    return tuple(_transfers(block, axes, grid, 1))


def transfers_of_kernel(op: Op, grid: Grid) -> tuple[Transfer, ...]:
    return tuple(_transfers(op.params["body"], kernel_axes(op, grid), grid, 1))


def _transfers(block: Block, named: Mapping[str, Axes], grid: Grid, count: int) -> Iterator[Transfer]:
    for op in block.ops:
        for region in op.regions:
            yield from _transfers(region, named, grid, count * turns(op))
        if kind := _KINDS.get(UNTYPED.get(op.name, op.name)):
            names = next(names_in(op.params[key]) for key in AXIS_PARAMS if key in op.params)
            axes = tuple(axis for name in names for axis in named.get(name, ()))
            for value in op.inputs if axes else ():
                yield Transfer(kind, axes, value.shape, value.nbytes * sent_per_byte(kind, grid.size(axes)), count)
