"""What a device holds during a step, and what that is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import cached_property

from meshpar.graph.ir import PIPELINE
from meshpar.pipeline.wiring import Wiring
from meshpar.planned import Planned
from meshpar.planner.memory import holdings, local_bytes
from meshpar.planner.program import Run
from meshpar.report.kinds import ACTIVATIONS, COPIES, GRADIENTS, KINDS, Kinds


class Memory:
    def __init__(self, planned: Planned, kinds: Callable[[], Kinds]) -> None:
        self._program, self._grid, self._kinds = planned.completion.program, planned.completion.grid, kinds
        program, grid, donated = self._program, self._grid, planned.call.donated
        reused = frozenset(program.results[r] for r, p in planned.boundary.state.items() if donated[p])
        held = holdings(program, grid.sizes, lambda run: Wiring(run, grid).nbytes, reused)
        self.arguments = sum(local_bytes(copy, grid.sizes) for copy in program.params)
        self.course: list[int] = held.course
        """What is held beside the arguments, during each step of the program."""
        self.peak = self.arguments + max(self.course, default=0)
        self.fullest = program.steps[self.course.index(max(self.course))] if self.course else None
        self._at_peak = held.at_peak

    @cached_property
    def by_kind(self) -> dict[str, int]:
        """Adds up to `peak`. A step that trains has the four main kinds even if one of them is 0 just then."""
        kinds, made = self._kinds(), self._made_at_peak()
        # An op may write over what it reads, so the fullest step holds a little less than all that it touches.
        scale = (self.peak - self.arguments) / (made.total() or 1)
        found = {kind: int(made[kind] * scale) for kind in KINDS}
        for copy in self._program.params:
            found[kinds.of_argument(copy.value)] += local_bytes(copy, self._grid.sizes)
        found[max(made, key=made.__getitem__, default=ACTIVATIONS)] += self.peak - sum(found.values())
        return {kind: size for kind, size in found.items() if size or (kinds.trains and kind in KINDS[:4])}

    def _made_at_peak(self) -> Counter[str]:
        kinds, found, live = self._kinds(), Counter[str](), dict(self._at_peak)
        step = self.fullest
        if isinstance(step, Run) and step.op.name == PIPELINE:  # its results are made of its buffers
            wiring = Wiring(step, self._grid)
            found[COPIES] += sum(slot.nbytes for slot in wiring.slots("weights"))
            found[ACTIVATIONS] += sum(slot.nbytes for slot in wiring.slots("wires") + wiring.slots("rings"))
            totals = {slot: wiring.source(end).value for end, slot in wiring.totals.items()}
            for slot, value in totals.items():
                found[GRADIENTS if kinds.of(value) == GRADIENTS else ACTIVATIONS] += slot.nbytes
            for copy in step.results:
                live.pop(copy, None)
        for copy, size in live.items():
            found[kinds.of(copy.value)] += size
        return found
