"""A program, with the decisions that led to it."""

from dataclasses import dataclass

from meshpar.analysis.strategy_graph import Boundary, Node
from meshpar.cost.estimate import Estimate
from meshpar.graph.ir import Block
from meshpar.layout.grid import Grid
from meshpar.planner.builder import Regathered, build_program
from meshpar.planner.sharding.candidates import Candidates
from meshpar.planner.sharding.solution import Solution
from meshpar.program import Buffer, Program, Reshard


@dataclass
class Completion:
    grid: Grid
    program: Program
    candidates: Candidates
    solution: Solution
    regathered: Regathered
    needed_by: dict[Reshard, Node]
    """The first node that needs each reshard."""
    chosen_by: Estimate | None = None
    """With hardware, the estimate that the program had when it was chosen."""

    def reused(self, boundary: Boundary) -> frozenset[Buffer]:
        """The results that overwrite a donated argument."""
        return frozenset(self.program.results[i] for i in boundary.reused)


def written_out(block: Block, candidates: Candidates, solution: Solution, regathered: Regathered) -> Completion:
    program, needed_by = build_program(block, solution, regathered)
    return Completion(candidates.grid, program, candidates, solution, regathered, needed_by)
