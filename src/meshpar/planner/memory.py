"""The memory that a program holds on one device, step by step.

It follows XLA in outline: a copy lives from where it is made to its last use, but an elementwise result
that is read once is fused into its reader and never stored.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from meshpar.graph.ir import CHECKPOINT, PIPELINE
from meshpar.layout.layout import Sizes, piece_count
from meshpar.planner.program import Copy, Move, Program, Run

_STORED_AND_WHOLE = {"sort", "top_k", "fft", "cumsum"}


def local_bytes(copy: Copy, sizes: Sizes) -> int:
    return copy.value.nbytes // piece_count(copy.layout, sizes)


def _reads(step: Move | Run) -> list[Copy]:
    return step.operands if isinstance(step, Run) else [step.source]


def _writes(step: Move | Run) -> list[Copy]:
    return step.results if isinstance(step, Run) else [step.target]


def _needs_buffers(step: Move | Run) -> bool:
    """Whether it is a kernel of its own, which reads and writes whole arrays."""
    if isinstance(step, Move):
        return step.step.sent > 0
    return step.rule is None or bool(step.rule.flops) or step.op.name in _STORED_AND_WHOLE or "scatter" in step.op.name


def _stored(program: Program, sizes: Sizes) -> list[tuple[list[Copy], list[Copy]]]:
    """For each step, the stored copies that it reads and those that it writes."""
    readers: dict[Copy, list[Move | Run]] = {}
    for step in program.steps:
        for copy in dict.fromkeys(_reads(step)):
            readers.setdefault(copy, []).append(step)
    fused: dict[Copy, list[Copy]] = {}
    results, found = set(program.results), []
    for step in program.steps:
        sources = list(dict.fromkeys(source for copy in _reads(step) for source in fused.get(copy, [copy])))
        held = sum(local_bytes(source, sizes) for source in sources)
        for copy in _writes(step):
            users, size = readers.get(copy, []), local_bytes(copy, sizes)
            if _needs_buffers(step) or copy in results or 2 * size < held > 1024:
                continue
            is_view = isinstance(step, Run) and step.op.name in ("reshape", "transpose", "squeeze", "shard_tensor")
            is_cheap = len(users) == 1 or held <= 1.1 * size  # doing it again holds no more than storing it
            if is_view or (is_cheap and not any(map(_needs_buffers, users))):
                fused[copy] = sources
        found.append((sources, [copy for copy in _writes(step) if copy not in fused]))
    return found


def profile(
    program: Program, sizes: Sizes, loop_buffers: Callable[[Run], int], reused: frozenset[Copy] = frozenset()
) -> list[int]:
    """The bytes held during each step, beside the parameters. Results in `reused` overwrite a parameter."""
    stored = _stored(program, sizes)
    uses = Counter(copy for sources, _ in stored for copy in sources)
    uses.update(program.results)
    live: dict[Copy, int] = {}
    total, found = 0, []
    for step, (sources, made) in zip(program.steps, stored):
        fresh = {copy: local_bytes(copy, sizes) for copy in made if copy not in reused}
        uses.subtract(sources)
        freed = sum(live.pop(copy, 0) for copy in sources if not uses[copy])
        inner = 0
        if isinstance(step, Run) and step.regions:
            outputs = [frozenset(region.results if step.op.name == CHECKPOINT else ()) for region in step.regions]
            peaks = (max(profile(r, sizes, loop_buffers, out), default=0) for r, out in zip(step.regions, outputs))
            inner = max(peaks) + (loop_buffers(step) if step.op.name == PIPELINE else 0)
        written = sum(fresh.values())
        found.append(total + inner + (written if _needs_buffers(step) else max(written - freed, 0)))
        live.update((copy, size) for copy, size in fresh.items() if uses[copy])
        total += sum(size for copy, size in fresh.items() if uses[copy]) - freed
    return found
