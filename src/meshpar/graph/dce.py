"""Dead code elimination."""

from collections.abc import Sequence

from meshpar.graph.ir import ANNOTATION, BARRIER, COND, SCAN, WHILE, Block, Op, Value
from meshpar.graph.ports import OUTSIDE, End, ports, recounted

_Known = dict[tuple[Op, tuple[bool, ...]], tuple[set[End], set[End]]]


def prune(block: Block, known: _Known | None = None) -> None:
    """Drops what no result, effect or name depends on, in regions too."""
    live, kept, known = set(block.results), [], {} if known is None else known
    for op in reversed(block.ops):
        if _is_needed(op, live):
            if op.regions:
                _prune_ports(op, tuple(value in live for value in op.outputs), known)
            live.update(op.inputs)
            kept.append(op)
    block.ops = kept[::-1]


def _is_needed(op: Op, live: set[Value]) -> bool:
    if op.effectful or not live.isdisjoint(op.outputs):
        return True
    return op.name == ANNOTATION and (op.params["annotation"].name is not None or op.inputs[0].producer is None)


def _used_ends(op: Op, wanted: tuple[bool, ...], known: _Known) -> tuple[set[End], set[End]]:
    """The reads and the writes of the ports that `wanted` results depend on."""
    if (op, wanted) in known:  # Each loop around this one asks again in each of its own rounds.
        return known[op, wanted]
    used, every = {End(OUTSIDE, i) for i, want in enumerate(wanted) if want}, ports(op)
    while True:
        active = [port for port in every if not port.writes or not used.isdisjoint(port.writes)]
        reads = {end for port in active for end in port.reads}
        found = set()
        for r, region in enumerate(op.regions):
            needed = _needed_params(region, [End(r, i) in reads for i in range(len(region.results))], known)
            found |= {End(r, i) for i, need in enumerate(needed) if need}
        if found <= used:
            return known.setdefault((op, wanted), (reads, {end for port in active for end in port.writes}))
        used |= found


def _needed_params(block: Block, wanted: Sequence[bool], known: _Known) -> list[bool]:
    live = {value for value, want in zip(block.results, wanted) if want}
    for op in reversed(block.ops):
        if not _is_needed(op, live):
            continue
        if op.regions:
            reads, _ = _used_ends(op, tuple(value in live for value in op.outputs), known)
            live.update(value for i, value in enumerate(op.inputs) if (OUTSIDE, i) in reads)
        else:
            live.update(op.inputs)
    return [param in live for param in block.params]


def _prune_ports(op: Op, wanted: tuple[bool, ...], known: _Known) -> None:
    if op.name not in (SCAN, WHILE, COND, BARRIER):
        return
    reads, writes = _used_ends(op, wanted, known)

    def keep(values: list[Value], region: int, ends: set[End]) -> list[Value]:
        return [value for i, value in enumerate(values) if (region, i) in ends]

    op.params = recounted(op, [1 if (OUTSIDE, i) in reads else 0 for i in range(len(op.inputs))])
    op.inputs, op.outputs = keep(op.inputs, OUTSIDE, reads), keep(op.outputs, OUTSIDE, writes)
    for r, region in enumerate(op.regions):
        region.params, region.results = keep(region.params, r, writes), keep(region.results, r, reads)
        prune(region, known)
