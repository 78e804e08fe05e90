"""What reached each node: the choices that it has along each axis."""

import math
from collections import deque
from collections.abc import Container, Hashable
from dataclasses import replace

from meshpar.analysis.annotated import AnnotatedStep
from meshpar.analysis.classes import Classes
from meshpar.analysis.constraints import Constraint, constraint_of
from meshpar.analysis.propagate import Mark, Origin, propagate
from meshpar.analysis.strategy_graph import Kind, Node, StrategyGraph
from meshpar.annotate.primitive import Role
from meshpar.cost.network import domain_edge
from meshpar.graph.ir import ANNOTATION, SHARD_MAP, Value
from meshpar.graph.manual import Manual
from meshpar.hardware.hardware import Hardware
from meshpar.layout.grid import Axes, Grid
from meshpar.layout.layout import Choice, Partial, Split, SplitFactor, nests
from meshpar.planner.sharding.moves import find_moves
from meshpar.planner.sharding.spread import Spreading
from meshpar.planner.sharding.strategies import Enumerator, Offered, Strategy
from meshpar.spmd.manual import check_names_inside, grid_axes

Partials = frozenset[tuple[int, Partial]]

_MOST_STRATEGIES = 36
"""Past this many at one node, not counting partial results, the places that an axis reached last are given up."""


def _fewer(choices: list[list[Choice]]) -> list[list[Choice]]:
    """Each axis keeps the first place that it reached in each factor."""
    later = []
    for along in choices:
        places = [choice for choice in along if isinstance(choice, SplitFactor)]
        later += [(sum(p[0] == place[0] for p in places[:i]), place, along) for i, place in enumerate(places)]
    for earlier, place, along in sorted(later, key=lambda found: found[:2], reverse=True):
        if earlier and math.prod(map(len, choices)) > _MOST_STRATEGIES:
            along.remove(place)
    return choices


def candidates_for(step: AnnotatedStep, hardware: Hardware | None) -> "Candidates":
    """If an axis can move only in pieces, this starts again with the grid cut."""
    candidates = Candidates(step.graph, step.classes, step.grid, hardware)
    if cuts := candidates.marks.cuts:
        return Candidates(step.graph, step.classes, step.grid.cut(cuts), hardware)
    return candidates


class Candidates:
    def __init__(self, graph: StrategyGraph, classes: Classes, grid: Grid, hardware: Hardware | None) -> None:
        self.graph, self.marks = graph, propagate(graph, grid, classes)
        self._twin: int | None = None
        """If an axis was cut at the edge of a domain, this is its inner piece. The outer one comes just before it."""
        if hardware and (edge := domain_edge(self.marks.grid, hardware)):
            self.marks = propagate(graph, self.marks.grid.cut([edge]), classes)
            self._twin = next(a for a in self.marks.grid.devices if self.marks.grid.span(a).end == edge)
        self.grid = grid = self.marks.grid
        if grid.microbatch_axis is not None:
            for value in graph.writer:
                if isinstance(value.microbatching, Split):
                    origin = Origin(None, value, value.microbatching.dim)
                    self.marks.seed(origin, Mark(grid.microbatch_axis, value.microbatching.outer), may_slide=False)
            self.marks.make_way_for_microbatches(grid.microbatch_axis)
        self._constraints = {
            node: constraint_of(*node.annotated, grid) for node in graph.nodes if node.annotated and not node.manual
        }
        in_shard_maps = [node for node in graph.nodes if node.manual]
        ops_first = sorted(in_shard_maps, key=lambda node: node.kind is not Kind.OP)  # A refusal needs a line.
        self._manual = {node: self._manual_choices(node, node.manual) for node in ops_first if node.manual}
        self.spreading = Spreading(graph, self.marks, self._constraints)
        self._splits = {node: self._splits_of(node) for node in graph.nodes}
        self.moved = find_moves(graph, self._splits, self.marks, self._constraints, hardware)
        self._partials = self._find_partials()
        self.excluded: frozenset[str] = frozenset()
        """The names of implementations that are not to be offered."""

    def offered(self, loose: Container[Node] = ()) -> Offered:
        """The pieces of an axis that was cut at the edge of a domain choose together, except at the `loose` nodes."""
        enumerator = Enumerator(self.grid, self._roles())
        found: Offered = {}
        for node in self.graph.nodes:
            choices = [list(along) for along in self._splits[node]]
            for axis, reduction in sorted(self._passed(node, self._partials)):
                choices[axis].append(reduction)
            pinned = tuple([(i, found[writer]) for i, writer in self._in_specs_read_by(node)])
            twin = None if node in loose else self._twin_in(choices)
            found[node] = enumerator.of(node, tuple(map(tuple, choices)), pinned, twin, self.only_moving(node))
            if self.excluded and self.has_implementations(node):
                kept = tuple(one for one in found[node].all if self.implementation_of(node, one) not in self.excluded)
                found[node] = replace(found[node], all=kept or found[node].all)
        return found

    def implementation_of(self, node: Node, strategy: Strategy) -> str | None:
        """Its name, if the node has a choice of them."""
        if strategy.implementation:
            return strategy.implementation.name
        return node.rule.moved if self.has_implementations(node) else None

    def has_implementations(self, node: Node) -> bool:
        return bool(node.rule.implementations and self.axes_with_implementations(node))

    def axes_with_implementations(self, node: Node) -> Axes:
        """These reached a factor along which the op has some."""
        return tuple(a for a, along in enumerate(self._splits[node]) if node.rule.implementations_under(along)[0])

    def only_moving(self, node: Node) -> Axes:
        """The axes that split the node only if they move."""
        if node not in self.moved:
            return ()
        return tuple([axis for axis, own in self.moved[node].items() if self._splits[node][axis] == [None, *own]])

    def _twin_in(self, choices: list[list[Choice]]) -> int | None:
        """The inner piece of the cut axis, if each of its choices continues the outer piece's."""
        if (twin := self._twin) is None:
            return None
        return twin if choices[twin] == self._continued(choices[twin - 1], twin) else None

    def _continued(self, outer: list[Choice], twin: int) -> list[Choice]:
        size = self.grid.sizes[twin - 1]
        return [SplitFactor(c.factor, c.outer * size) if isinstance(c, SplitFactor) else c for c in outer]

    def _roles(self) -> list[Hashable]:
        """An axis's role is the set of dimensions that annotations and `Spread`s put it on."""
        places: list[set[Hashable]] = [set() for _ in self.grid.sizes]
        for node, constraint in self._constraints.items():
            for axis, split in constraint.splits:
                places[axis].add((node, split.dim))
        return [frozenset(own) or axis for axis, own in enumerate(places)]

    def _in_specs_read_by(self, node: Node) -> list[tuple[int, Node]]:
        if node.kind is not Kind.OP or node.annotated or (node.op and node.op.site.is_backward):
            return []
        producers = enumerate([value.producer for value in node.reads])
        return [
            (i, self.graph.of_op[op][0])
            for i, op in producers
            if op is not None and op.name == ANNOTATION and op.params["annotation"].role is Role.OPERAND
        ]

    def _splits_of(self, node: Node) -> list[list[Choice]]:
        grid, rule, constraint = self.grid, node.rule, self._constraints.get(node)
        choices: list[list[Choice]] = [[None] for _ in grid.sizes]
        on = self.marks.on
        found = [
            (axis, factor, outer) for factor, number in enumerate(node.classes) for axis, outer in on.get(number, ())
        ]
        if node in self.spreading.on:
            found = [(axis, *choice) for axis, extra in self.spreading.on[node].items() for choice in extra] + found
        for axis, factor, outer in found:
            is_open = not constraint or factor in constraint.open_dims or (axis in grid.mpmd and node.kind is Kind.OP)
            if is_open and rule.can_split(factor, outer, grid.sizes[axis]) and (factor, outer) not in choices[axis]:
                choices[axis].append(SplitFactor(factor, outer))
        if constraint is not None:
            for axis, split in self._beside_time(node, constraint):
                choices[axis] = [SplitFactor(*split)]
        for axis, choice in self._manual.get(node, {}).items():
            choices[axis] = [choice]
        if node.in_branch and not node.crossing:
            for axis in grid.mpmd:
                choices[axis] = [None]
        if grid.microbatch_axis is not None:
            choices[grid.microbatch_axis] = [node.microbatching]
        if math.prod(map(len, choices)) <= _MOST_STRATEGIES:
            return choices
        if (twin := self._twin_in(choices)) is None:
            return _fewer(choices)
        others = _fewer(choices[:twin] + choices[twin + 1 :])
        return [*others[:twin], self._continued(others[twin - 1], twin), *others[twin:]]

    def _manual_choices(self, node: Node, manual: Manual) -> dict[int, Choice]:
        """Along the axes of a user's `shard_map`, its edges split as their specs say, and nothing else moves."""
        grid, named = self.grid, grid_axes(manual, self.grid, node.op or "a shard_map")
        if node.op is not None:
            check_names_inside(node.op, manual, grid)
        uses_mpmd = any(axis in grid.mpmd for name in manual.used for axis in named[name])
        axes = [axis for own in named.values() for axis in own if uses_mpmd or axis not in grid.mpmd]
        choices: dict[int, Choice] = dict.fromkeys(axes)
        if node.annotated and node.op and node.op.name == SHARD_MAP:
            dims = (node.rule.operands if node.op.params["enters"] else node.rule.results)[0]
            for axis, split in constraint_of(*node.annotated, grid).splits:
                choices[axis] = SplitFactor(dims[split.dim][0], split.outer)
        return choices

    def _beside_time(self, node: Node, constraint: Constraint) -> list[tuple[int, Split]]:
        """The constraint's splits, moved down in a dimension whose major digits the microbatch axis takes."""
        grid = self.grid
        if grid.microbatch_axis is None or not isinstance(node.microbatching, SplitFactor):
            return list(constraint.splits)
        cut, slices = Split(*node.microbatching), grid.sizes[grid.microbatch_axis]
        if nests([(cut, grid.microbatch_axis), *((split, axis) for axis, split in constraint.splits)], grid.sizes):
            return list(constraint.splits)
        moved = [(a, Split(s.dim, s.outer * slices) if s.dim == cut.dim else s) for a, s in constraint.splits]
        return [(a, s) for a, s in moved if node.rule.sizes[s.dim] % (s.outer * grid.sizes[a]) == 0]

    def _passed(self, node: Node, partials: dict[Value, Partials]) -> set[tuple[int, Partial]]:
        """The ways in which a node's operands may be partial, and stay so."""
        constraint, rule = self._constraints.get(node), node.rule
        if partials.keys().isdisjoint(node.reads) or (constraint is not None and not constraint.may_be_partial):
            return set()
        fixed = [axis for axis, _ in constraint.splits] if constraint else self._manual.get(node, ())
        given = (partial for i in rule.linear for partial in partials.get(node.reads[i], ()))
        return {(axis, how) for axis, how in given if how in rule.passes and axis not in fixed}

    def _find_partials(self) -> dict[Value, Partials]:
        partials: dict[Value, Partials] = {}
        queue, grid = deque(self.graph.nodes), self.grid
        while queue:
            node = queue.popleft()
            found, reduced = self._passed(node, partials), node.rule.reduced
            if reduced:
                splits = ((a, c) for a in grid.devices for c in self._splits[node][a] if isinstance(c, SplitFactor))
                found |= {(axis, reduced[factor]) for axis, (factor, _) in splits if factor in reduced}
            if node.port and node.crossing and not node.port.enters:
                found |= {(axis, Partial.SUM) for axis in grid.mpmd}
            for value in node.writes if found else ():
                if not found <= partials.get(value, frozenset()):
                    partials[value] = frozenset(found)
                    queue.extend(reader for reader, _ in self.graph.readers.get(value, ()))
        return partials
