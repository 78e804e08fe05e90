"""From a graph and its annotations to a program."""

from __future__ import annotations

from dataclasses import dataclass

from meshpar.graph.ir import Block, Value
from meshpar.graph.ports import OUTSIDE
from meshpar.layout.grid import Grid
from meshpar.layout.traffic import ALL_GATHER
from meshpar.planner.costs import Costs
from meshpar.planner.memory import local_bytes, profile
from meshpar.planner.network import Boundary, Kind, Network, Node
from meshpar.planner.options import Menu
from meshpar.planner.program import Choices, Move, Program, build_program
from meshpar.planner.reach import Reach
from meshpar.planner.solve import Bounds, solve
from meshpar.rules import Rules

KEPT_SHARE = 0.25
"""Weights gathered for the forward pass are kept for the backward pass up to this share of peak memory."""


@dataclass
class Completion:
    grid: Grid
    program: Program
    reach: Reach
    menus: dict[Node, Menu]
    choices: Choices
    within_bounds: bool


def complete(block: Block, boundary: Boundary, grid: Grid, rules: Rules, bounds: Bounds = Bounds()) -> Completion:  # noqa: B008
    network = Network(block, boundary, rules)
    reach = Reach(network, grid)
    grid, menus, weights = reach.grid, reach.menus(), _weights(network)
    costs = Costs(network, menus, grid, _looped_weights(network, weights))
    chosen, within_bounds = solve(costs.problem, costs.layouts, bounds)
    options = {node: menus[node].options[chosen[i]] for i, node in enumerate(network.nodes)}
    homes = {value: costs.layouts[i][chosen[i]] for value, i in costs.homes.items()}
    choices = Choices(network, costs, options, homes, grid.whole)  # type: ignore[arg-type]
    program = build_program(block, choices, set())
    if regathered := _worth_gathering_again(program, weights, grid):
        program = build_program(block, choices, regathered)
    return Completion(grid, program, reach, menus, choices, within_bounds)


def _weights(network: Network) -> dict[Value, bool | None]:
    """The arguments and what is made of one alone, such as its cast; each with its `Spread`'s `regather`."""
    found: dict[Value, bool | None] = {}
    for node in network.nodes:
        if node.leaf is not None:
            found[node.writes[0]] = next((s.regather for s in node.leaf.spreads if s.regather is not None), None)
        elif not node.rule.flops and node.kind is not Kind.RESULT:
            large = [value for value in node.reads if value.shape]
            if len(large) == 1 and large[0] in found:
                found.update(dict.fromkeys(node.writes, found[large[0]]))
    return found


def _looped_weights(network: Network, weights: dict[Value, bool | None]) -> set[Node]:
    """The ports through which weights must pass still split, so that a loop gathers them a layer at a time."""
    found = set()
    for node in network.nodes:
        if node.port is not None and node.port.reads[0].region == OUTSIDE and node.reads[0] in weights:
            regather = weights[node.reads[0]]
            if regather if node.crosses_loop else node.port.stacked and regather is not False:
                found.add(node)
    return found


def _worth_gathering_again(program: Program, weights: dict[Value, bool | None], grid: Grid) -> set[Value]:
    gathered = {
        step.target.value: local_bytes(step.target, grid.sizes)
        for step in program.steps
        if isinstance(step, Move) and step.step.kind == ALL_GATHER and step.site.phase == "forward"
        if step.target.value in weights
    }
    if not gathered:
        return set()
    peak = max(profile(program, grid.sizes, lambda _: 0)) + sum(local_bytes(p, grid.sizes) for p in program.params)
    too_large = sum(gathered.values()) > KEPT_SHARE * peak
    return {value for value in gathered if (too_large if weights[value] is None else weights[value])}
