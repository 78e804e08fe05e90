"""States the solver's problem, at the costs of `cost/model.py`.

    minimise    sum over nodes    own[node][its strategy]
              + sum over values   reshard[the layout written][the layout read]

A value with several readers gets one more variable, its *home* layout. It moves there once, and each
reader starts from there, so that they share a reshard.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from meshpar.analysis.strategy_graph import Kind, Node, StrategyGraph
from meshpar.cost.model import CostModel
from meshpar.graph.ir import Value
from meshpar.layout.grid import Grid
from meshpar.layout.layout import Layout, is_valid, shard_count, with_placements
from meshpar.layout.route import Hop, route
from meshpar.layout.traffic import PERMUTE
from meshpar.planner.sharding.problem import Problem
from meshpar.planner.sharding.strategies import Offered, Strategies, Strategy, local_of


@dataclass(frozen=True, eq=False)
class Column:
    """A tensor's layout under each strategy of a variable."""

    distinct: tuple[Layout, ...]
    index: np.ndarray


def held_layout(node: Node, strategy: Strategy) -> Layout:
    return (strategy.writes if _holds_written(node) else strategy.reads)[0]


def held_bytes(node: Node, strategy: Strategy, grid: Grid) -> float:
    if node.rule.implementations:
        return local_of(node, strategy, grid).scratch
    value = (node.writes if _holds_written(node) else node.reads)[0]
    return value.nbytes / shard_count(held_layout(node, strategy), grid.sizes)


def _holds_written(node: Node) -> bool:
    """While its op runs, a crossing holds its value as it lies inside, and any other port as it lies outside.

    An op holds its result.
    """
    return node.kind is Kind.OP or (node.port is not None and node.port.enters == bool(node.crossing))


def _own_cost(node: Node, strategy: Strategy, may_repeat: bool, cost_model: CostModel) -> float:
    grid = cost_model.grid
    operands, results = (
        [value.nbytes / shard_count(layout, grid.sizes) for value, layout in zip(values, layouts)]
        for values, layouts in ((node.reads, strategy.reads), (node.writes, strategy.writes))
    )
    local = local_of(node, strategy, grid) if node.kind is Kind.OP else None
    cost = cost_model.of_op(local, operands, results, may_repeat)
    sends = sum(map(cost_model.of_transfer, strategy.transfers))
    cost = cost_model.of_implementation(local, cost, sends) if local and local.implementation else cost + sends
    if node.port and node.crossing:
        outside = (strategy.reads if node.port.enters else strategy.writes)[0]
        cost += cost_model.of_delivery(node.reads[0].nbytes * node.crossing.sent(outside, grid))
    return cost


class Costs:
    """Variable i of `problem` is node i; the homes follow."""

    def __init__(self, graph: StrategyGraph, offered: Offered, cost_model: CostModel) -> None:
        self.graph, self.offered, self.cost_model, self.grid = graph, offered, cost_model, cost_model.grid
        self._columns: dict[Hashable, Column] = {}
        self._arrays: dict[Hashable, np.ndarray] = {}
        self._known_costs = defaultdict[Hashable, dict[Layout, float]](dict)
        self._known_hops = defaultdict[Hashable, dict[tuple[Layout, Layout], tuple[Hop, ...]]](dict)
        self._homes: dict[Value, Column] = {}
        self._edges: list[tuple[int, int, Column, Column, Value]] = []
        number = {node: i for i, node in enumerate(graph.nodes)}
        for value, readers in graph.readers.items():
            writer, result = graph.writer[value]
            source, written = number[writer], self._column(offered[writer], True, result)
            wanted = list(dict.fromkeys((number[node], self._column(offered[node], False, i)) for node, i in readers))
            if len(wanted) > 1 and value.nbytes:
                home = self._home(written, [column for _, column in wanted], value)
                if len(home.distinct) > 1:
                    self._edges.append((source, variable := len(number) + len(self._homes), written, home, value))
                    source, written, self._homes[value] = variable, home, home
            self._edges += [(source, target, written, column, value) for target, column in wanted]
        distinct = {(a, b, value.shape) for _, _, a, b, value in self._edges}
        self.routes = sum(len(a.distinct) * len(b.distinct) for a, b, _ in distinct)
        """`problem` costs this many pairs of layouts."""

    def problem(self, held: dict[Node, float]) -> Problem:
        """`held` prices each byte that a device holds at a port."""
        problem = copy.copy(self._without_memory)
        problem.own = dict(problem.own)
        for i, node in enumerate(self.graph.nodes):
            if cost := held.get(node):
                problem.own[i] = problem.own[i] + node.weight * cost * self._held(node)
        return problem

    def _held(self, node: Node) -> np.ndarray:
        if node not in self._arrays:
            self._arrays[node] = np.array([held_bytes(node, one, self.grid) for one in self.offered[node].all])
        return self._arrays[node]

    @functools.cached_property
    def _without_memory(self) -> Problem:
        own, zeros = list(map(self._own, self.graph.nodes)), functools.cache(np.zeros)
        problem = Problem(own + [zeros(len(home.distinct)) for home in self._homes.values()])
        for source, target, written, read, value in self._edges:
            problem.add_edge(source, target, self._matrix(written, read, value))
        return problem

    def decided(self, chosen: dict[int, int]) -> tuple[dict[Node, Strategy], dict[Value, Layout]]:
        """The strategies and the homes that a solution of `problem` stands for."""
        nodes, homes = self.graph.nodes, self._homes.items()
        strategies = {node: self.offered[node].all[chosen[i]] for i, node in enumerate(nodes)}
        return strategies, {value: home.distinct[chosen[i]] for i, (value, home) in enumerate(homes, len(nodes))}

    def _may_permute(self, value: Value, source: Layout, target: Layout) -> bool:
        """Shards cannot change places with those of another microbatch, nor wait for ranks in another branch."""
        along = self.grid.microbatch_axis
        if along is not None and source[along] != target[along]:
            hops = route(source, target, value.shape, self.grid.sizes).hops
            if any(hop.kind == PERMUTE and along in hop.axes for hop in hops):
                return False
        return not (self.grid.mpmd and value in self.graph.in_branch)

    def hops(self, value: Value, source: Layout, target: Layout) -> tuple[Hop, ...]:
        known = self._known_hops[self._likeness(value)]
        if (hops := known.get((source, target))) is None:
            may_permute = self._may_permute(value, source, target)
            hops = known[source, target] = self.cost_model.hops(value, source, target, may_permute)
        return hops

    def reshard(self, value: Value, source: Layout, target: Layout) -> float:
        return self._reshards(value, source, (target,))[0]

    def _reshards(self, value: Value, source: Layout, targets: Sequence[Layout]) -> list[float]:
        known = self._known_costs[self._likeness(value), source]
        known[source], costs = 0.0, []
        for target in targets:
            if (cost := known.get(target)) is None:
                may_permute = self._may_permute(value, source, target)
                cost = known[target] = self.cost_model.of_reshard(value, source, target, may_permute)
            costs.append(cost)
        return costs

    def _likeness(self, value: Value) -> Hashable:
        """All that a value's reshards depend on."""
        return value.shape, value.nbytes, value in self.graph.in_branch

    def _own(self, node: Node) -> np.ndarray:
        offered = self.offered[node]
        key = (offered, node.op and node.op.name, node.weight, *[value.nbytes for value in node.reads + node.writes])
        if key not in self._arrays:
            own = [_own_cost(node, one, offered.may_repeat, self.cost_model) for one in offered.all]
            self._arrays[key] = node.weight * np.array(own)
        return self._arrays[key]

    def _intern(self, layouts: tuple[Layout, ...]) -> Column:
        if layouts not in self._columns:
            numbers = {layout: i for i, layout in enumerate(dict.fromkeys(layouts))}
            self._columns[layouts] = Column(tuple(numbers), np.array([numbers[layout] for layout in layouts]))
        return self._columns[layouts]

    def _column(self, offered: Strategies, written: bool, i: int) -> Column:
        column = self._columns.get((offered, written, i))
        if column is None:
            layouts = tuple((strategy.writes if written else strategy.reads)[i] for strategy in offered.all)
            column = self._columns[offered, written, i] = self._intern(layouts)
        return column

    def _home(self, written: Column, wanted: list[Column], value: Value) -> Column:
        key = (written, *dict.fromkeys(wanted))
        if key not in self._columns:
            layouts, grid = [layout for column in key for layout in column.distinct], self.grid
            if grid.microbatch_axis is not None:  # A value can be split into microbatches, but never joined again.
                layouts = [
                    with_placements(layout, [(grid.microbatch_axis, written.distinct[0][grid.microbatch_axis])])
                    for layout in layouts
                ]
                layouts = [layout for layout in layouts if is_valid(layout, grid.sizes)]
            self._columns[key] = self._intern(tuple(dict.fromkeys(layouts)))
        return self._columns[key]

    def _matrix(self, source: Column, target: Column, value: Value) -> np.ndarray:
        weight = self.graph.weight[value]
        key = (source, target, weight, self._likeness(value))
        matrix = self._arrays.get(key)
        if matrix is None:
            costs = np.array([self._reshards(value, layout, target.distinct) for layout in source.distinct])
            matrix = self._arrays[key] = weight * costs.take(source.index, 0).take(target.index, 1)
        return matrix
