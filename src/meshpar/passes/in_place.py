"""Rewrites what cuts or joins a split dimension, so that its rows stay on their devices."""

import functools
import itertools
from collections.abc import Callable, Iterator

from meshpar.graph.copying import Renaming, rewrite
from meshpar.graph.dce import prune
from meshpar.graph.ir import Block, Op, Value
from meshpar.layout.grid import Grid
from meshpar.passes.bounds import Evaluator
from meshpar.passes.families import Relatives, cut_dims, holds_numbers
from meshpar.passes.indexing import note_origins
from meshpar.passes.lattices import as_slices_and_joins, awkward_dims, lattice_of, spaced_apart, spaced_dims
from meshpar.passes.parts import InParts
from meshpar.passes.projections import find_projections
from meshpar.passes.stencils import find_stencils
from meshpar.planner.propagate import Marks, propagate
from meshpar.planner.strategy_graph import Boundary, StrategyGraph
from meshpar.rules import Rules

_MOST_ROUNDS = 12
"""A round rewrites an op along one dimension."""


class _Reached:
    """Says how annotations split a graph. Finding that out takes time, so it waits until something asks."""

    def __init__(self, block: Block, boundary: Boundary, grid: Grid, rules: Rules) -> None:
        self._marks: Callable[[], Marks] = functools.cache(
            lambda: propagate(StrategyGraph(block, boundary, rules), grid)
        )

    def ways(self, value: Value, dim: int) -> int:
        marks = self._marks()
        return marks.grid.size({axis for axis, _ in marks.at(value, dim)}.difference(marks.grid.mpmd))

    def local_bytes(self, value: Value, dim: int) -> float:
        """What a device would hold of `value` if all its dimensions but `dim` were split."""
        marks = self._marks()
        axes = [{axis for axis, _ in marks.at(value, d)} for d in range(len(value.shape))]
        return value.nbytes / marks.grid.size(set().union(*axes) - axes[dim])


def keep_rows_in_place(block: Block, boundary: Boundary, grid: Grid, rules: Rules) -> None:
    if respelled := dict(_lattices(block, _Reached(block, boundary, grid, rules))):
        for inner in block.blocks():
            inner.ops = [new for op in inner.ops for new in (respelled[op]() if op in respelled else [op])]
        prune(block)
    for _ in range(_MOST_ROUNDS):
        if not (found := _in_parts(block, _Reached(block, boundary, grid, rules), grid, rules)):
            return
        by_op = {op: parts for parts in found for op in parts.replaced}
        for parts in found:
            parts.open_ports()
        for inner in block.blocks():
            rewrite(inner, functools.partial(_replacement, by_op))
        for parts in found:
            parts.close_ports()
        prune(block)


def _lattices(block: Block, reached: _Reached) -> Iterator[tuple[Op, Callable[[], list[Op]]]]:
    outer: dict[Value, Value] = {}
    evaluator = Evaluator(outer)
    for op in block.walk():
        if op.regions:
            note_origins(op, outer)
        elif lattice := lattice_of(op, evaluator):
            if dims := awkward_dims(op, lattice, reached.ways):
                yield op, functools.partial(as_slices_and_joins, op, lattice, dims)
        elif dims := [dim for dim in spaced_dims(op) if reached.ways(op.inputs[0], dim) > 1]:
            yield op, functools.partial(spaced_apart, op, dims)


def _in_parts(block: Block, reached: _Reached, grid: Grid, rules: Rules) -> list[InParts]:
    """Of two families that share an op or a value, one waits for the next round."""
    cuts = [(op, dim) for op in block.walk() for dim in cut_dims(op) if holds_numbers(op)]
    if not cuts:
        return []
    found, taken, relatives = [], set[object](), Relatives(block, rules)
    stencils = find_stencils(cuts, relatives, grid.mesh.size)
    for parts in itertools.chain(find_projections(cuts, relatives, reached.local_bytes), stencils):
        members = parts.family.members
        if taken.isdisjoint(own := [*parts.replaced, *members]) and reached.ways(*next(iter(members.items()))) > 1:
            found.append(parts)
            taken.update(own)
    return found


def _replacement(by_op: dict[Op, InParts], op: Op, same: Renaming) -> list[Op]:
    return by_op[op].replacement(op, same) if op in by_op else [op]
