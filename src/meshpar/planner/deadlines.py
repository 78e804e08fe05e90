"""Keeps the weights' gradients from falling behind the backward pass.

Only the update needs them, so XLA's GPU scheduler leaves them all to the end, to merge their reductions,
and holds every layer's operands until then. Here they fall due in batches, each tied to a later cotangent.
"""

from meshpar.layout.layout import Sizes
from meshpar.planner.memory import most_held
from meshpar.planner.program import Copy, Move, Program, Run

BATCH_SHARE = 0.1
"""The whole size of the gradients in one batch, as a share of peak memory."""
SMALL_SHARE = 1e-3
"""Of a batch. Smaller gradients may wait, to share one reduction."""


def set_deadlines(program: Program, sizes: Sizes) -> None:
    limit, needed = BATCH_SHARE * most_held(program, sizes), _read_by_matmuls(program)
    batches: list[dict[Copy, int]] = [{}, {}]
    """The one that is due next, and the one that is filling."""
    for step in program.steps:
        reads, writes = ([step.source], [step.target]) if isinstance(step, Move) else (step.operands, step.results)
        if (step.site if isinstance(step, Move) else step.op.site).phase != "backward":
            continue
        source = next((batch for batch in batches if any(copy in batch for copy in reads)), None)
        whole = sum(batch.pop(copy, 0) for batch in batches for copy in reads)
        for copy in writes:
            if copy not in needed and copy.value.nbytes > limit * SMALL_SHARE:
                (batches[1] if source is None else source)[copy] = whole or copy.value.nbytes
        cotangent = next((copy for copy in writes if copy in needed and copy.value.shape), None)
        if isinstance(step, Run) and cotangent is not None:
            if batches[0] and _is_heavy(step):  # it has had this step's time in which to be sent
                program.deadlines[cotangent], batches[0] = list(batches[0]), {}
            if not batches[0] and sum(batches[1].values()) > limit:
                batches = [batches[1], {}]


def _is_heavy(run: Run) -> bool:
    return run.op.site.phase != "update" and (run.rule is None or bool(run.rule.flops))


def _read_by_matmuls(program: Program) -> set[Copy]:
    needed: set[Copy] = set()
    for step in reversed(program.steps):
        if isinstance(step, Move):
            needed.update([step.source] if step.target in needed else [])
        elif _is_heavy(step) or not needed.isdisjoint(step.results):
            needed.update(step.operands)
    return needed
