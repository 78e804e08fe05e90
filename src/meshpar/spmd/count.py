"""Traces code that runs on each device, and finds the collectives in it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from meshpar import compat
from meshpar.graph.dce import prune
from meshpar.graph.importer import import_jaxpr
from meshpar.graph.ir import Block
from meshpar.graph.manual import axis_names
from meshpar.graph.ports import iterations
from meshpar.graph.settings import needs_x64, x64_if
from meshpar.layout.grid import Axes, Grid
from meshpar.layout.traffic import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, PERMUTE, REDUCE_SCATTER, Transfer, sent_per_byte

_KINDS = {
    **dict.fromkeys(("psum", "pmax", "pmin", "pxor"), ALL_REDUCE),
    "all_gather": ALL_GATHER,
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_start", "pmax_scatter", "pmin_scatter"), REDUCE_SCATTER),
    "all_to_all": ALL_TO_ALL,
    "ppermute": PERMUTE,
}


def trace_on_device(fn: Callable[..., Any], shards: Sequence[Any], grid: Grid, x64: bool = False) -> Any:
    """The jaxpr of `fn`, which may use the grid's axes."""
    axes = [(name, 1) for name, span in grid.spans.items() if span.size == 1]
    axes += [(grid.names[axis], grid.sizes[axis]) for axis in grid.devices]
    with x64_if(x64 or needs_x64(shards)), compat.default_promotion():
        return jax.make_jaxpr(fn, axis_env=axes)(*shards)


def transfers_in(jaxpr: Any, grid: Grid) -> tuple[Transfer, ...]:
    block = import_jaxpr(jaxpr)
    prune(block)
    return tuple(_transfers(block, {grid.names[axis]: (axis,) for axis in grid.devices}, grid, 1))


def _transfers(block: Block, named: Mapping[str, Axes], grid: Grid, count: int) -> Iterator[Transfer]:
    for op in block.ops:
        for region in op.regions:
            yield from _transfers(region, named, grid, count * iterations(op))
        if kind := _KINDS.get(op.name):
            axes = tuple(axis for name in axis_names(op.params) for axis in named.get(name, ()))
            groups = op.params.get("axis_index_groups")
            rate = sent_per_byte(kind, len(groups[0]) if groups else grid.size(axes))
            for value in op.inputs if axes else ():
                yield Transfer(kind, axes, value.shape, value.nbytes * rate, count)
