"""Which gathered weights a device keeps, and which it gathers again to save memory: the rules of thumb for a plan
with no hardware."""

import numpy as np

from meshpar.analysis.strategy_graph import Kind, Node
from meshpar.cost.fusion import local_bytes
from meshpar.graph.ir import Op, Value
from meshpar.layout.grid import Grid
from meshpar.layout.layout import SplitFactor, shard_count
from meshpar.layout.traffic import ALL_GATHER
from meshpar.planner.memory.policy import FORBIDDEN_BYTE, MemoryPolicy, Policies
from meshpar.planner.sharding.candidates import Candidates
from meshpar.planner.sharding.costs import held_layout
from meshpar.planner.sharding.solution import Solution
from meshpar.program import Program, Reshard

HELD_BYTE = 4.0
"""A byte of a layer stack that a scan would hold gathered is worth more than gathering it again."""
STATE_BYTE = 0.25
"""State that a move could split, such as a cache, is worth some small collectives, but not a gather in every step."""
KEPT_SHARE = 0.25
"""Weights gathered for the forward pass are kept for the backward pass up to this share of peak memory."""
KEPT_AT_CROSSINGS = 24e9
"""An MPMD op keeps up to this many bytes a device gathered. Past it, it gathers and scatters in every iteration."""
SLIGHT_SHARE = 0.01
"""A scan's smallest weights, such as norms and biases, are not worth a launch a layer up to this share of all."""


def must_regather(crossing: Node, candidates: Candidates) -> bool:
    origins = (candidates.spreading.origin.get((crossing.writes[0], axis)) for axis in candidates.grid.devices)
    return any(spread.regather for origin in origins if origin and origin.leaf for spread in origin.leaf.spreads)


def held_prices(candidates: Candidates, weights: Policies) -> dict[Node, float]:
    """The nodes at which weights and state should lie split, with what a byte that a device holds there is worth."""
    found: dict[Node, float] = {}
    stacks: dict[Op | None, list[Node]] = {}
    for node in candidates.graph.nodes:
        if node.kind is Kind.ARGUMENT and node in candidates.moved:
            found[node] = STATE_BYTE
        elif node.crossing:
            if must_regather(node, candidates):
                found[node] = FORBIDDEN_BYTE
        elif node.port and node.port.stacked and node.port.enters and node.reads[0] in weights:
            stacks.setdefault(node.op, []).append(node)
    for nodes in stacks.values():
        room = SLIGHT_SHARE * sum(node.reads[0].nbytes for node in nodes)
        for node in sorted(nodes, key=lambda node: node.reads[0].nbytes):
            room -= node.reads[0].nbytes
            found[node] = weights[node.reads[0]].price(HELD_BYTE if room < 0 else 0.0, FORBIDDEN_BYTE)
    return found


def too_large_to_keep(solution: Solution) -> list[Node]:
    """All the crossings, if their weights gathered and their gradients unscattered take too much memory."""
    grid, gains = solution.costs.grid, {}
    for node in solution.graph.nodes:
        if node.port and node.crossing and not isinstance(node.microbatching, SplitFactor):
            strategies = (solution.chosen[node], *solution.costs.offered[node].all)
            shards = [shard_count(held_layout(node, strategy), grid.sizes) for strategy in strategies]
            inside = node.writes[:1] if node.port.enters else node.reads
            gains[node] = sum(value.nbytes for value in inside) * (1 / shards[0] - 1 / max(shards))
    return list(gains) if sum(gains.values()) > KEPT_AT_CROSSINGS * grid.size(grid.mpmd) else []


def gathered_weights(program: Program, weights: Policies, grid: Grid) -> dict[Value, int]:
    """The weights that the forward pass gathers outside any loop, in order, each with the bytes that it then takes."""
    return {
        instr.target.value: local_bytes(instr.target, grid.sizes)
        for instr in program.instructions
        if isinstance(instr, Reshard) and instr.hop.kind == ALL_GATHER and instr.site.phase == "forward"
        if instr.target.value in weights and instr.target.value.dtype != np.int32  # Token ids are not worth it.
    }


def _room(program: Program, held: int, grid: Grid) -> float:
    return KEPT_SHARE * (held + sum(local_bytes(param, grid.sizes) for param in program.params))


def is_much_gathered(program: Program, weights: Policies, held: int, grid: Grid) -> bool:
    sizes = (
        size for value, size in gathered_weights(program, weights, grid).items() if weights[value] is MemoryPolicy.AUTO
    )
    return sum(sizes) > _room(program, held, grid)


def worth_gathering_again(program: Program, weights: Policies, held: int, grid: Grid) -> set[Value]:
    gathered, room, found = gathered_weights(program, weights, grid), _room(program, held, grid), set()
    if sum(gathered.values()) > room:
        room /= 2  # This is for the last ones, which the backward pass needs first.
    for value, size in reversed(gathered.items()):
        room -= size
        if weights[value] is MemoryPolicy.RELEASE or (weights[value] is MemoryPolicy.AUTO and room < 0):
            found.add(value)
    return found
