"""The figures that every rendering of a plan starts from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from meshpar.pipeline.wiring import Wiring
from meshpar.planned import Planned
from meshpar.planner.memory import local_bytes, profile
from meshpar.report import figures
from meshpar.report.units import in_flops


@dataclass(frozen=True)
class Memory:
    arguments: int
    course: list[int]
    """What is held beside the arguments, during each step of the program."""

    @property
    def peak(self) -> int:
        return self.arguments + max(self.course, default=0)


class Summary:
    def __init__(self, planned: Planned) -> None:
        self.planned, self.grid, self.program = planned, planned.completion.grid, planned.completion.program

    @cached_property
    def collectives(self) -> list[figures.Collective]:
        return figures.collectives(self.program, self.grid, self.planned.line)

    @cached_property
    def bytes_sent(self) -> float:
        return sum(collective.bytes_sent for collective in self.collectives)

    @cached_property
    def work(self) -> list[figures.Work]:
        return figures.work(self.program, self.grid)

    @property
    def flops(self) -> float:
        return sum(work.flops for work in self.work)

    @property
    def repeated_flops(self) -> float:
        return sum(work.repeated_flops for work in self.work)

    @cached_property
    def memory(self) -> Memory:
        call, program, sizes = self.planned.call, self.program, self.grid.sizes
        donated = [
            s.donated for s, tree in zip(call.traced_slots, call.structure.children()) for _ in range(tree.num_leaves)
        ]
        reused = frozenset(program.results[r] for r, p in self.planned.boundary.state.items() if donated[p])
        return Memory(
            sum(local_bytes(copy, sizes) for copy in program.params),
            profile(program, sizes, lambda run: Wiring(run, self.grid).nbytes, reused),
        )

    def warnings(self) -> list[str]:
        """What is right, but probably not what was meant."""
        grid, reach, found = self.grid, self.planned.completion.reach, []
        reached = {mark.axis for marks in reach.marks.on.values() for mark in marks}
        for name, span in grid.spans.items():
            if span.size > 1 and name != grid.stage_axis and reached.isdisjoint(grid.named(name)):
                wasted = f" ({in_flops(self.flops * (1 - 1 / span.size))} a device and step)" if self.work else ""
                found.append(
                    f"No annotation reaches mesh axis {name!r}, so its {span.size} devices all do the same: "
                    f"{1 - 1 / span.size:.0%} of the work{wasted} is repeated. Split something along it, such as "
                    f"the batch with [{name!r}, ...], or take it out of the mesh."
                )
        if not self.planned.completion.within_bounds:
            found.append(
                "The step is past the solver's bound on work, so it was planned one mesh axis at a time. The plan is "
                "valid, but may send more than the best; annotate more tensors, or scan over repeated layers."
            )
        return found
