"""Turns a graph and its annotations into a program."""

from meshpar.analysis.annotated import AnnotatedStep
from meshpar.cost.liveness import liveness
from meshpar.cost.model import CostModel, TimeCostModel
from meshpar.graph.ir import Block
from meshpar.hardware.hardware import Hardware
from meshpar.planner.completion import Completion, written_out
from meshpar.planner.memory.fitting import Fitting, holding_ports
from meshpar.planner.memory.policy import FORBIDDEN_BYTE, Policies, policies_of_weights
from meshpar.planner.memory.regather import (
    gathered_weights,
    held_prices,
    is_much_gathered,
    too_large_to_keep,
    worth_gathering_again,
)
from meshpar.planner.order.control_dependencies import order_gradients, order_loss
from meshpar.planner.selections import mark_selections
from meshpar.planner.sharding.candidates import Candidates, candidates_for
from meshpar.planner.sharding.choose import choose
from meshpar.planner.sharding.costs import Costs
from meshpar.planner.sharding.locals import check
from meshpar.planner.sharding.solve import Bounds


def complete(
    step: AnnotatedStep,
    hardware: Hardware | None,
    excluded: frozenset[str] = frozenset(),
    bounds: Bounds = Bounds(),  # noqa: B008
) -> Completion:
    block, boundary, graph = step.block, step.boundary, step.graph
    candidates, weights = candidates_for(step, hardware), policies_of_weights(graph)
    candidates.excluded = excluded
    if hardware is None:
        completion = _least_sent(block, candidates, weights, bounds)
    else:
        # Inside a user's `shard_map`, devices differ along axes that no layout tells of.
        cost_model = TimeCostModel(candidates.grid, hardware, may_lend=not any(node.manual for node in graph.nodes))
        ports = holding_ports(candidates, weights)
        costs = Costs(graph, candidates.offered(ports.keys() - candidates.moved.keys()), cost_model)
        completion = Fitting(block, boundary, candidates, costs, weights, ports, hardware, bounds).fastest()
    check(local for local in completion.solution.locals.values() if not local.rule.body)
    program, sizes = completion.program, completion.grid.sizes
    timeline = liveness(program, sizes).timeline
    if completion.regathered or is_much_gathered(program, weights, max(timeline, default=0), completion.grid):
        order_gradients(program, max(timeline))
    order_loss(program, timeline, sizes)
    mark_selections(program)
    return completion


def _least_sent(block: Block, candidates: Candidates, weights: Policies, bounds: Bounds) -> Completion:
    """With no memory to plan within, rules of thumb say what stays gathered."""
    grid, held = candidates.grid, held_prices(candidates, weights)
    costs = Costs(candidates.graph, candidates.offered(), CostModel(grid))
    solution = choose(costs, held, bounds)
    if too_large := too_large_to_keep(solution):
        solution = choose(costs, dict.fromkeys(too_large, FORBIDDEN_BYTE) | held, bounds)
    completion = written_out(block, candidates, solution, {})
    if not gathered_weights(completion.program, weights, grid):
        return completion
    peak = max(liveness(completion.program, grid.sizes).timeline, default=0)
    again = worth_gathering_again(completion.program, weights, peak, grid)
    return written_out(block, candidates, solution, dict.fromkeys(again)) if again else completion
