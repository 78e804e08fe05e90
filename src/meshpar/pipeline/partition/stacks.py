"""Cuts a scan over layers, and its backward pass, into one scan a stage."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jax import lax

from meshpar.graph.copying import copy_block, copy_value
from meshpar.graph.ir import SCAN, Op, Value
from meshpar.graph.scan import Scan
from meshpar.graph.site import Site
from meshpar.pipeline.partition.phases import Phases
from meshpar.pipeline.partition.stages import accumulates
from meshpar.rules import Rules


class Cut(NamedTuple):
    bounds: tuple[int, ...]
    """The chunks start and end at these layers, from 0 to the scan's length."""
    stages: tuple[int, ...]
    """Each chunk runs in its own stage."""
    in_place: bool = False
    """The stack is stored split over the pipeline axis, each piece on its stage's ranks."""


class Chunk(NamedTuple):
    """A piece of a stack that is stored in place."""

    stack: Value
    number: int
    of: int


class Stacks:
    def __init__(self, rules: Rules, slices: int) -> None:
        self.stages: dict[Op, int] = {}
        self.chunks: dict[Value, Chunk] = {}
        self.joins: set[Op] = set()
        """Concatenations after the loop whose parts are in place."""
        self._rules, self._slices = rules, slices
        self._pieces: dict[tuple[Value, tuple[int, ...]], list[Value]] = {}
        self._cut_like: dict[Value, Cut] = {}
        self._before: list[Op] = []
        self._loop: dict[Op, None] = {}

    def cut(self, phases: Phases, cuts: dict[Op, Cut]) -> Phases:
        """`cuts` are of forward scans. A backward scan is cut like the one whose rows it reads."""
        joins: list[Op] = []
        for op in phases.loop:
            if op.name == SCAN and (cut := cuts.get(op) or self._inherited(op)):
                joins += self._cut_scan(op, cut)
            else:
                self._loop[op] = None
        phases = replace(phases, before=phases.before + self._before, loop=list(self._loop)).pruned()
        late = _only_for_afterwards(phases.loop, set(joins))
        self.joins = {op for op in joins if op in late and self._cut_like[op.outputs[0]].in_place}
        return phases.postponing(late)

    def _inherited(self, scan: Op) -> Cut | None:
        """Two scans may share a stack of weights, so what a forward scan saved says more than that."""
        stacks = Scan(scan).xs
        saved = [value for value in stacks if value.producer in self._loop]
        reads_scan = any(value.producer and value.producer.name == SCAN for value in saved)
        weights = stacks if scan.site.is_backward and not reads_scan else []
        return next(filter(None, map(self._cut_like.get, saved + weights)), None)

    def _cut_scan(self, scan: Op, cut: Cut) -> Iterator[Op]:
        """Yields the ops that join the pieces' results."""
        view = Scan(scan)
        rows = [self._sliced(value, cut, scan.site) for value in view.xs]
        spans = list(enumerate(itertools.pairwise(cut.bounds)))[:: -1 if scan.params["reverse"] else 1]
        state, made = view.init, {}
        for n, (i, (low, high)) in enumerate(spans, 1):
            finals = view.final if n == len(spans) else list(map(copy_value, view.final))
            made[i] = [_rows_like(value, high - low) for value in view.ys]
            piece = replace(
                scan,
                inputs=[*view.consts, *state, *(parts[i] for parts in rows)],
                outputs=finals + made[i],
                params={**scan.params, "length": high - low},
                regions=[copy_block(view.body)],
            )
            self._loop[piece] = None
            self.stages[piece], state = cut.stages[i], finals
        for n, stack in enumerate(view.ys):
            self._pieces[stack, cut.bounds] = parts = [made[i][n] for i in sorted(made)]
            self._cut_like[stack] = cut
            yield self._looped(Op("concatenate", list(parts), [stack], {"dimension": 0}, scan.site, lax.concatenate_p))

    def _sliced(self, stack: Value, cut: Cut, site: Site) -> Sequence[Value]:
        if (stack, cut.bounds) not in self._pieces:
            parts = []
            for i, (low, high) in enumerate(itertools.pairwise(cut.bounds)):
                parts.append(_rows_like(stack, high - low))
                starts, limits = (low, *[0] * (len(stack.shape) - 1)), (high, *stack.shape[1:])
                params = {"start_indices": starts, "limit_indices": limits, "strides": None}
                op = Op("slice", [stack], parts[-1:], params, site, lax.slice_p)
                if stack.producer in self._loop:
                    self._looped(op)
                    continue
                self._before.append(op)
                if cut.in_place:
                    self.chunks[parts[-1]] = Chunk(stack, i, len(cut.stages))
            self._pieces[stack, cut.bounds], self._cut_like[stack] = parts, cut
        return self._pieces[stack, cut.bounds]

    def _looped(self, op: Op) -> Op:
        op.microbatching, self._loop[op] = (
            self._rules.of(op).choice_for(0, op.inputs[0].microbatching, self._slices),
            None,
        )
        return op


def _only_for_afterwards(looped: list[Op], joins: set[Op]) -> set[Op]:
    """The joins that only accumulating ops read, such as the cast of a stack's gradient; and those ops."""
    needed: set[Value] = set()
    for op in reversed(looped):
        if not (op in joins or accumulates(op)) or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
    late: set[Op] = set()
    for op in looped:
        if needed.isdisjoint(op.outputs) and (op in joins or any(value.producer in late for value in op.inputs)):
            late.add(op)
    return late


def _rows_like(stack: Value, count: int) -> Value:
    part = stack.like((count, *stack.shape[1:]))
    part.microbatching = stack.microbatching
    return part
