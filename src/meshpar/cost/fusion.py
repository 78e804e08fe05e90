"""Which buffers XLA stores. An elementwise result that is read once is fused into its reader, and never stored."""

from weakref import WeakKeyDictionary

from meshpar.graph.effort import Effort, effort
from meshpar.graph.ir import BARRIER, SHARD_MAP, Op
from meshpar.layout.grid import Sizes
from meshpar.layout.layout import shard_count
from meshpar.program import Buffer, Instruction, Program, Reshard, Run

Stored = list[tuple[list[Buffer], list[Buffer]]]
_KNOWN = WeakKeyDictionary[Program, Stored]()
"""Time and memory are each estimated more than once for a program, and this is a third of the work."""


def local_bytes(buffer: Buffer, sizes: Sizes) -> int:
    return buffer.value.nbytes // shard_count(buffer.layout, sizes)


def needs_buffers(instr: Instruction) -> bool:
    """Whether it is a kernel of its own, which reads and writes whole arrays."""
    if isinstance(instr, Reshard):
        return instr.hop.sent > 0
    if instr.rule is None or instr.rule.heavy or instr.rule.limit or instr.rule.body or instr.rule.communicates:
        return True
    return effort(instr.op) == Effort.UNFUSED or _is_whole_draw(instr.op)


def _is_whole_draw(op: Op) -> bool:
    """XLA's own generator, behind `rbg` keys, writes all of a draw before a device can take its part."""
    return op.name == "random_bits" and str(op.inputs[0].dtype) in ("key<rbg>", "key<urbg>")


def _folded_scatters(program: Program, readers: dict[Buffer, list[Instruction]]) -> dict[Buffer, bool]:
    """XLA turns `x + scatter_add(zeros, ...)`, such as the gradient of a label's logit, into a scatter onto `x`.

    Gives whether each of the zeros, the scatter's result and the sum is stored.
    """
    found: dict[Buffer, bool] = {}
    for instr in program.instructions:
        if isinstance(instr, Run) and instr.op.name == "scatter-add" and instr.op.inputs[0].fill == 0:
            (scattered,), users = instr.results, readers.get(instr.results[0], [])
            is_added = len(users) == 1 and isinstance(users[0], Run) and users[0].op.name in ("add", "add_any")
            if is_added and scattered not in program.results and not found.keys() & users[0].operands:
                found |= {instr.operands[0]: False, scattered: False, users[0].results[0]: True}
    return found


def stored_buffers(program: Program, sizes: Sizes) -> Stored:
    """Gives, for each instruction, the stored buffers that it reads and those that it writes."""
    if program not in _KNOWN:
        _KNOWN[program] = _stored_buffers(program, sizes)
    return [(list(sources), list(made)) for sources, made in _KNOWN[program]]


def _stored_buffers(program: Program, sizes: Sizes) -> Stored:
    readers: dict[Buffer, list[Instruction]] = {}
    for instr in program.instructions:
        for buffer in dict.fromkeys(instr.operands):
            readers.setdefault(buffer, []).append(instr)
    fused: dict[Buffer, list[Buffer]] = {}
    params, results, found = set(program.params), set(program.results), []
    folded = _folded_scatters(program, readers)
    kernels = set(filter(needs_buffers, program.instructions))
    for instr in program.instructions:
        sources = list(dict.fromkeys([source for buffer in instr.operands for source in fused.get(buffer, (buffer,))]))
        # Nothing frees a parameter, so there is no gain in storing a device's part of one.
        is_part = isinstance(instr, Reshard) and instr.source in params
        held = 0 if is_part or instr in kernels else sum([local_bytes(source, sizes) for source in sources])
        if isinstance(instr, Run) and instr.op.name == BARRIER:  # Its results are its operands' own memory.
            handed = [pair for pair in zip(instr.operands, instr.results) if pair[1] not in results]
            fused |= {result: fused.get(operand, [operand]) for operand, result in handed}
            params.update(result for operand, result in handed if operand in params)
        for buffer in instr.results:
            users, size = readers.get(buffer, []), local_bytes(buffer, sizes)
            if folded.get(buffer) is False and buffer not in results:
                fused[buffer] = sources
            if buffer in folded or instr in kernels or buffer in results or 2 * size < held > 1024:
                continue
            own = effort(instr.op) if isinstance(instr, Run) else Effort.FUSIBLE
            is_view = own == Effort.VIEW or (isinstance(instr, Run) and instr.op.name == SHARD_MAP)
            is_cheap = len(users) == 1 or (held <= 1.1 * size and own < Effort.TRANSCENDENTAL)
            if is_view or (is_cheap and kernels.isdisjoint(users)):
                fused[buffer] = sources
        found.append((sources, [buffer for buffer in instr.results if buffer not in fused]))
    return found
