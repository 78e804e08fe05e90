"""Finds where the forward pass is cut into stages: where the user said, in one way or another, or else evenly."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp

from meshpar.annotate.patterns import Leaf
from meshpar.errors import ShardingError, refusal
from meshpar.graph.effort import is_trivial
from meshpar.graph.ir import SCAN, Block, Op, Value
from meshpar.graph.reachable import reachable
from meshpar.layout.grid import Grid
from meshpar.pipeline.partition import autocut
from meshpar.pipeline.partition.labels import Labels
from meshpar.pipeline.partition.phases import Phases
from meshpar.pipeline.partition.stacks import Cut, rows_of
from meshpar.pipeline.partition.stages import backward_sweep
from meshpar.planner.constraints import constraint_of
from meshpar.rules import Rules


class Cutter:
    def __init__(self, phases: Phases, weights: dict[Value, Leaf], grid: Grid, virtual: int) -> None:
        """`weights` has the parameters that are not the batch."""
        self._phases, self._weights, self._grid, self._early = phases, weights, grid, set(phases.before)
        self._ranks, self._virtual, self._count = grid.size(grid.mpmd), virtual, grid.size(grid.mpmd) * virtual

    def cut(self, plain: Block, rules: Rules) -> tuple[dict[Op, int], dict[Op, Cut]]:
        """The stages of some of the loop's ops, and the cuts of its layer stacks. `plain` is the step as written."""
        looped = self._phases.loop
        if not self._grid.mpmd:
            return dict.fromkeys(looped, 0), {}
        reader, backward = Labels(self._grid), backward_sweep(looped)
        forward = [op for op in looped if op not in backward]
        cuts = self._cuts_by_spec([op for op in forward if op.name == SCAN])
        given = {label: op for op in plain.ops if (label := reader.of(op)) is not None}
        if given or cuts:
            self._check_numbers(given, complete=bool(cuts))
            return {op: label for op in looped if (label := reader.of(op)) is not None}, cuts
        stacks = {op for op in forward if op.name == SCAN and self._stacked_weights(op)}
        return autocut.cut_evenly([op for op in forward if op not in self._phases.shallow], stacks, self._count, rules)

    def _cuts_by_spec(self, scans: list[Op]) -> dict[Op, Cut]:
        grid = self._grid

        def is_split(leaf: Leaf) -> bool:
            value = Value(leaf.shape, leaf.dtype)
            splits = constraint_of(leaf.annotation, value, grid).asked if leaf.annotation else ()
            return any(axis in grid.mpmd and split.dim == 0 for axis, split in splits)

        stacks = [scan for scan in scans if any(map(is_split, self._stacked_weights(scan)))]
        if stacks and self._virtual % len(stacks):
            raise ShardingError(
                f"{', '.join(map(str, stacks))} have their layers split over {grid.mpmd_axis!r}, "
                f"and each needs a stage on every rank; set virtual_stages={len(stacks)}, or use mp.stage."
            )
        cuts = {}
        for n, scan in enumerate(stacks):
            length, pieces = scan.params["length"], self._count // len(stacks)
            if length < pieces:  # Some stages must find their work outside the stack.
                return {}
            stages, reverse = tuple(range(n * pieces, (n + 1) * pieces)), scan.params["reverse"]
            # The last stage has the loss to compute and the first the embedding, so they are the last to get more.
            layers = [
                length // pieces + ((i - 1) % (pieces - 1 or 1) < length % pieces and i < pieces - 1)
                for i in range(pieces)
            ]
            order = slice(None, None, -1 if reverse else 1)
            bounds = tuple(itertools.accumulate(layers[order], initial=0))
            cuts[scan] = Cut(bounds, stages[order], not reverse and not length % pieces)
        return cuts

    def _check_numbers(self, given: dict[int, Op], complete: bool) -> None:
        """With `complete`, a layer stack already gives every stage work."""
        count, highest = self._count, max(given, default=0)
        holds = f"{self._grid.mpmd_axis}={self._ranks} with virtual_stages={self._virtual} holds {count}"
        if not complete and (missing := [number for number in range(highest) if number not in given]):
            raise refusal(
                f"the step has stages {sorted(given)}, but no stage {missing[0]}; number them from 0 with no gap."
            )
        if highest >= count or (highest + 1 < count and not complete):
            fits = (highest + 1) % self._ranks == 0
            fix = f"set virtual_stages={(highest + 1) // self._ranks}" if fits else f"make the axis {highest + 1} long"
            raise ShardingError(
                f"the step has {highest + 1} stages (the last at {given[highest].site.line}), but {holds}; "
                f"{fix}, or number the stages 0 to {count - 1}."
            )

    def _stacked_weights(self, scan: Op) -> list[Leaf]:
        return [leaf for leaf in self.arguments_under(rows_of(scan)) if jnp.issubdtype(leaf.dtype, jnp.inexact)]

    def arguments_under(self, values: Sequence[Value]) -> list[Leaf]:
        """The arguments, other than the batch, that `values` are made of before the loop."""
        seen = set(reachable(values, self._early_inputs))
        return [leaf for param, leaf in self._weights.items() if param in seen]

    def _early_inputs(self, value: Value) -> list[Value]:
        op = value.producer
        return op.inputs if op and (op in self._early or (op in self._phases.shallow and is_trivial(op))) else []
