"""Chooses a strategy for each node: all at once, or past the bounds on work, along one mesh axis at a time."""

import functools
import math
from operator import ne

from meshpar.analysis.strategy_graph import Node, StrategyGraph
from meshpar.graph.ir import Value
from meshpar.layout.layout import Choice, Layout
from meshpar.planner.sharding.costs import Costs
from meshpar.planner.sharding.solution import Solution
from meshpar.planner.sharding.solve import Bounds, solve
from meshpar.planner.sharding.strategies import Offered, Strategies, Strategy


def choose(costs: Costs, held: dict[Node, float], bounds: Bounds) -> Solution:
    graph, offered = costs.graph, costs.offered
    if costs.routes <= bounds.routes and (found := solve(problem := costs.problem(held), bounds)) is not None:
        return Solution(graph, costs, *costs.decided(found), problem.total(found), within_bounds=True)
    chosen, homes, along = _following(graph, offered), dict[Value, Layout](), functools.cache(_differing_along)
    cost = math.inf
    for axis in [*costs.grid.devices] * 2:
        nearby = Costs(
            graph, {node: along(axis, offered[node], chosen[node].choices) for node in chosen}, costs.cost_model
        )
        if (found := solve(problem := nearby.problem(held), bounds)) is not None:
            (chosen, homes), cost = nearby.decided(found), problem.total(found)
    return Solution(graph, costs, chosen, homes, cost, within_bounds=False)


def _following(graph: StrategyGraph, offered: Offered) -> dict[Node, Strategy]:
    """A first guess that needs no route: each node reads most nearly what those before it write."""
    chosen, written = {}, dict[Value, Layout]()

    def misfit(node: Node, strategy: Strategy) -> tuple[int, int]:
        reads = zip(node.reads, strategy.reads)
        moved = sum(value.nbytes * sum(map(ne, written.get(value, read), read)) for value, read in reads)
        return moved, strategy.choices.count(None)

    for node in graph.nodes:
        chosen[node] = min(offered[node].all, key=functools.partial(misfit, node))
        written.update(zip(node.writes, chosen[node].writes))
    return chosen


def _differing_along(axis: int, offered: Strategies, current: tuple[Choice, ...]) -> Strategies:
    rest = current[:axis] + current[axis + 1 :]
    nearby = (one for one in offered.all if one.choices[:axis] + one.choices[axis + 1 :] == rest)
    return Strategies(tuple(nearby), offered.may_repeat)
