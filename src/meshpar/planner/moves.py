"""Lets an axis move to a dimension that no annotation reached, and leaves it to the solver whether that pays.

A move starts at a *seed*: an op that the axis cannot split, or a batched matmul that it splits along no batch dimension.
From there one dimension floods from op to op:

    q, k = x @ wq, x @ wk       `wq` has no batch, so the flood stops here
    scores = q @ k.mT           a seed, if the axis lies on positions; its operands share the batch and the heads
    softmax(scores)             the flood passes

A matmul that the axis does split takes a move only along its batch, so it keeps the kind of parallelism that was named.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from meshpar.cost.prices import rough_price
from meshpar.graph.ir import Value
from meshpar.hardware.hardware import Hardware
from meshpar.layout.layout import Choice, SplitFactor
from meshpar.planner.constraints import Constraint
from meshpar.planner.propagate import Marks
from meshpar.planner.strategy_graph import Kind, Node, StrategyGraph
from meshpar.rules import Local

Splits = dict[Node, list[list[Choice]]]
"""Each node has these choices along each axis."""
Moved = dict[Node, dict[int, list[SplitFactor]]]
"""At a node, each of these axes has more choices."""
Flood = dict[Node, SplitFactor]

_LEAST_SHARE = 0.01
"""Moves add strategies, so this share of the step's work may stay repeated."""
_MOST_PLACES = 2
"""An axis has up to this many moves at one node."""


class Stake(NamedTuple):
    """What a move could save at a seed."""

    gathered: float
    """These bytes of its operands lie split along the axis, and may have to be gathered."""
    work: float


class Moves:
    def __init__(
        self,
        graph: StrategyGraph,
        splits: Splits,
        marks: Marks,
        constraints: dict[Node, Constraint],
        hardware: Hardware | None,
    ) -> None:
        """An axis that fits on no free dimension, though a piece of it would, asks `marks` for a cut."""
        self._graph, self._splits, self._marks, self._constraints = graph, splits, marks, constraints
        self._grid, self._price = marks.grid, rough_price(hardware)
        self.moved: Moved = {}
        self._work: dict[Node, float] = {}
        annotated = {mark.axis for own in marks.on.values() for mark in own}
        for axis in self._grid.devices:
            if axis in annotated and axis not in self._grid.mpmd:
                self._move(axis, dict(self._seeds(axis, shares_all=hardware is not None)))

    def _seeds(self, axis: int, shares_all: bool) -> Iterator[tuple[Node, Stake]]:
        """With no hardware, what every device has whole anyway is not worth sending to share its work."""
        states = {_classes(node) for node in self._graph.arguments if node.reads}
        for node, own in self._splits.items():
            if self._is_stuck(node, axis):
                is_seed = shares_all and (node.rule.heavy or not any(map(_classes(node).issubset, states)))
            elif node.rule.heavy and (shared := _shared(node)):
                is_seed = False
                if any(isinstance(choice, SplitFactor) and choice.factor in shared for choice in own[axis]):
                    continue
            else:
                continue
            if node.kind in (Kind.OP, Kind.PORT) and self._may_move(node, axis):
                gathered = node.weight * sum(value.nbytes for value in node.reads if self._may_lie_split(value, axis))
                if gathered or is_seed:
                    yield node, Stake(gathered, self._rough_work(node))

    def _move(self, axis: int, seeds: dict[Node, Stake]) -> None:
        if not seeds:
            return
        least = _LEAST_SHARE * sum(map(self._rough_work, self._splits))
        left = sum(stake.work for stake in seeds.values())
        for seed in sorted(seeds, key=seeds.__getitem__, reverse=True):
            if seed not in seeds or not (seeds[seed].gathered or left > least):
                continue
            floods = [self._flood(seed, choice, axis, seeds[seed].gathered > 0) for choice in self._places(seed, axis)]
            floods.sort(key=lambda flood: _merit(flood, seeds), reverse=True)
            if not floods and seeds[seed].work > least and self._is_stuck(seed, axis):
                self._ask_for_cut(seed, axis)
            # Which way of sharing out a matmul sends least depends on its neighbours, so the solver gets two.
            for flood in floods[: _MOST_PLACES if seed.rule.heavy and self._is_stuck(seed, axis) else 1]:
                for node, choice in flood.items():
                    places = self.moved.setdefault(node, {}).setdefault(axis, [])
                    places += [choice] * (choice not in places)
                    left -= seeds.pop(node).work if node in seeds else 0

    def _places(self, seed: Node, axis: int) -> Iterator[SplitFactor]:
        """Below every other axis on a factor; or lower still, where a reshape takes the factor apart."""
        for factor, first in self._free_factors(seed, axis):
            compounds = self._marks.classes.below.get(seed.classes[factor], ())
            for outer in sorted({first, *(math.lcm(first, part.before) for one in compounds for part in one.parts)}):
                choice = SplitFactor(factor, outer)
                if seed.rule.can_split(*choice, self._grid.sizes[axis]) and self._admits(seed, choice, axis):
                    yield choice

    def _free_factors(self, seed: Node, axis: int) -> Iterator[tuple[int, int]]:
        """Each comes with the first place that no other axis may take."""
        for factor, number in enumerate(seed.classes):
            if factor not in seed.rule.exchanged and factor not in seed.rule.replicated:
                moved = self.moved.get(seed, {}).items()
                taken = [(other, choice.outer) for other, own in moved for choice in own if choice.factor == factor]
                taken += self._marks.on.get(number, ())
                yield factor, math.lcm(*(outer * self._grid.sizes[other] for other, outer in taken if other != axis))

    def _ask_for_cut(self, seed: Node, axis: int) -> None:
        rooms = (seed.rule.sizes[factor] // first for factor, first in self._free_factors(seed, axis))
        major = max((math.gcd(room, self._grid.sizes[axis]) for room in rooms if room), default=1)
        if major < self._grid.sizes[axis] and not any(node.manual for node in self._splits):
            self._marks.cut(axis, major)

    def _flood(self, seed: Node, choice: SplitFactor, axis: int, is_split: bool) -> Flood:
        """If the seed's operands are whole anyway, the flood keeps to ports and to ops that the axis would repeat."""
        graph, size = self._graph, self._grid.sizes[axis]
        least = max(value.nbytes for value in seed.reads) / size if is_split else math.inf
        flood, worklist, seen = {seed: choice}, [seed], set[Value]()
        for node in worklist:
            for value, dims in node.tensors():
                if value in seen or value not in graph.writer or not (split := node.rule.split_of(dims, *flood[node])):
                    continue
                seen.add(value)
                writer, result = graph.writer[value]
                ends = [(reader, reader.rule.operands[i]) for reader, i in graph.readers.get(value, ())]
                for other, own_dims in (writer, writer.rule.results[result]), *ends:
                    if other in flood or not self._may_follow(other, axis, value.nbytes >= least, is_split):
                        continue
                    if (found := other.rule.factor_at(own_dims, split, size)) and self._admits(other, found, axis):
                        flood[other] = found
                        worklist.append(other)
        return flood

    def _may_follow(self, node: Node, axis: int, is_large: bool, is_split: bool) -> bool:
        """Of the arguments and results, only large ones move: state, and results that would have to be gathered."""
        if node.kind in (Kind.ARGUMENT, Kind.RESULT):
            return is_large and bool(node.reads) and (bool(node.writes) or self._is_stuck(node, axis))
        return is_split or node.kind is Kind.PORT or self._is_stuck(node, axis)

    def _admits(self, node: Node, choice: SplitFactor, axis: int) -> bool:
        rule, constraint, moved = node.rule, self._constraints.get(node), self.moved.get(node, {}).get(axis, ())
        if not self._may_move(node, axis) or choice in self._splits[node][axis] or len(moved) >= _MOST_PLACES:
            return False
        if constraint and choice.factor not in constraint.open_dims:
            return False
        if self._is_stuck(node, axis):
            return True
        if rule.heavy:
            return choice.factor in _shared(node)
        # A lookup in a split table is a matmul in this respect.
        return not rule.reduced or all(rule.split_of(dims, *choice) for dims in rule.operands if dims)

    def _may_move(self, node: Node, axis: int) -> bool:
        """A user's kernel may fail on small shards, so it gets only the splits that were asked for."""
        return None in self._splits[node][axis] and not (node.manual or node.crossing or node.rule.body)

    def _is_stuck(self, node: Node, axis: int) -> bool:
        return self._splits[node][axis] == [None]

    def _may_lie_split(self, value: Value, axis: int) -> bool:
        if value not in self._graph.writer:
            return False
        writer, result = self._graph.writer[value]
        choices = (choice for choice in self._splits[writer][axis] if isinstance(choice, SplitFactor))
        return any(writer.rule.split_of(writer.rule.results[result], *choice) for choice in choices)

    def _rough_work(self, node: Node) -> float:
        """The price of a node's work in a step, if every axis that can split it does."""
        if node.kind is not Kind.OP or node.op is None:
            return 0.0
        if node not in self._work:
            flops, written = Local.unsplit(node.op, node.rule).flops, sum(value.nbytes for value in node.writes)
            ways = self._grid.size(axis for axis in range(len(self._grid.sizes)) if not self._is_stuck(node, axis))
            self._work[node] = node.weight * self._price(node.op, flops, written) / ways
        return self._work[node]


def _merit(flood: Flood, seeds: dict[Node, Stake]) -> tuple[float, ...]:
    """The best flood reaches most of what is at stake, then leaves least to be summed, then goes furthest."""
    stakes = (seeds[node] for node in flood if node in seeds)
    unfree = (node for node, (factor, _) in flood.items() if factor in node.rule.reduced or factor in node.rule.exchanged)
    summed = sum(node.weight * value.nbytes for node in unfree for value in node.writes)
    return *map(math.fsum, zip(*stakes)), -summed, len(flood)


def _shared(node: Node) -> set[int]:
    """The factors that all of an op's arrays have, such as the batch of a batched matmul."""
    tensors = (*node.rule.operands, *node.rule.results)
    return set.intersection(*({factor for factors in dims for factor in factors} for dims in tensors if dims), set(range(len(node.classes))))


def _classes(node: Node) -> frozenset[int]:
    return frozenset(number for number, size in zip(node.classes, node.rule.sizes) if size > 1)
