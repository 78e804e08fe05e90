"""Keeps the loss and the weights' gradients from falling behind the backward pass.

It needs neither, so XLA's schedulers leave them to the end, and hold the logits and every layer's operands until
then. Here they fall due earlier, each tied to a cotangent.
"""

from meshpar.cost.fusion import local_bytes
from meshpar.layout.grid import Sizes
from meshpar.program import Buffer, Instruction, Program, Run

BATCH_SHARE = 0.1
"""The whole size of the gradients in one batch, as a share of peak memory."""
SMALL_SHARE = 1e-3
"""A gradient under this share of a batch may wait, so that small ones share one reduction."""
LARGE_SHARE = 0.05
"""A tensor under this share of peak memory may be held for a loss or a metric."""


def order_loss(program: Program, timeline: list[int], sizes: Sizes) -> None:
    """What the forward pass boils down from a large tensor, for the results alone, is due at the first cotangent."""
    needed, peak = _read_by_matmuls(program), max(timeline, default=0)
    due: dict[Buffer, int] = {}
    allowed = (1 + LARGE_SHARE) * peak
    for i, instr in enumerate(program.instructions):
        if due and instr.site.is_backward and isinstance(instr, Run) and (tied := _cotangent(instr.results, needed)):
            # A control dependency breaks a fusion, so a large cotangent gets one only if the peak would otherwise rise.
            rises = _is_heavy(instr) and max(timeline[i + 1 :], default=0) + max(due.values()) > allowed
            if rises or local_bytes(tied, sizes) < LARGE_SHARE * max(due.values()):
                program.control_dependencies.setdefault(tied, []).extend(due)
                return
        if isinstance(instr, Run) and instr.site.phase == "forward" and needed.isdisjoint(instr.results):
            read = max((local_bytes(buffer, sizes) for buffer in instr.operands), default=0)
            small = (buffer for buffer in instr.results if 0 < local_bytes(buffer, sizes) < LARGE_SHARE * read)
            due.update(dict.fromkeys(small if read > LARGE_SHARE * peak else (), read))


def order_gradients(program: Program, held: int) -> None:
    """They fall due in batches, so that XLA can still merge their reductions."""
    limit, needed = BATCH_SHARE * held, _read_by_matmuls(program)
    batches: list[dict[Buffer, int]] = [{}, {}]
    """The one that is due next, and the one that is filling."""
    for instr in program.instructions:
        reads, writes = instr.operands, instr.results
        if not instr.site.is_backward:
            continue
        source = next((batch for batch in batches if any(buffer in batch for buffer in reads)), None)
        whole = sum(batch.pop(buffer, 0) for batch in batches for buffer in reads)
        for buffer in writes:
            if buffer not in needed and buffer.value.nbytes > limit * SMALL_SHARE:
                (batches[1] if source is None else source)[buffer] = whole or buffer.value.nbytes
        cotangent = _cotangent(writes, needed)
        if isinstance(instr, Run) and cotangent is not None:
            if batches[0] and _is_heavy(instr):  # It has had this step's time in which to be sent.
                program.control_dependencies[cotangent], batches[0] = list(batches[0]), {}
            if not batches[0] and sum(batches[1].values()) > limit:
                batches = [batches[1], {}]


def _cotangent(made: list[Buffer], needed: set[Buffer]) -> Buffer | None:
    return next((buffer for buffer in made if buffer in needed and buffer.value.shape), None)


def _is_heavy(instr: Instruction) -> bool:
    return isinstance(instr, Run) and instr.site.phase != "update" and (instr.rule is None or instr.rule.heavy)


def _read_by_matmuls(program: Program) -> set[Buffer]:
    needed: set[Buffer] = set()
    for instr in reversed(program.instructions):
        if _is_heavy(instr) or not needed.isdisjoint(instr.results):
            needed.update(instr.operands)
    return needed
