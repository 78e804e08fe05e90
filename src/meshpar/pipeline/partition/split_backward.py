"""Cuts each stage's backward pass in two: what the stage before waits for (I), and the weights' gradients (W)."""

from collections.abc import Sequence

from meshpar.graph.ir import SCAN, Op, Value
from meshpar.graph.reachable import reachable
from meshpar.graph.scan import Scan
from meshpar.pipeline.partition.scans import separate
from meshpar.pipeline.partition.stages import Section

_URGENT, _LATE = range(2)
_KINDS = {_URGENT: "I", _LATE: "W"}


def split_backward(sections: dict[Op, Section]) -> dict[Op, Section]:
    """The ops in order with their new sections. A scan that has work of both kinds is cut in two."""
    awaited: set[Value] = set()
    found = {}
    for op, (kind, stage) in reversed(sections.items()):
        is_urgent = not awaited.isdisjoint(op.outputs)
        is_cut = kind == "B" and is_urgent and op.name == SCAN
        for half, piece in reversed(_split_scan(op, awaited) if is_cut else [(_URGENT if is_urgent else _LATE, op)]):
            found[piece] = Section(_KINDS[half] if kind == "B" else kind, stage)
            for value in piece.inputs:
                source = sections.get(value.producer) if value.producer else None
                if source is not None and (half == _URGENT or source.stage != stage):
                    awaited.add(value)
    return dict(reversed(found.items()))


def _split_scan(scan: Op, awaited: set[Value]) -> list[tuple[int, Op]]:
    view = Scan(scan)
    lanes = view.next_carry
    ends: list[tuple[Value | Op, Value]] = [*zip(view.body_results.ys, view.ys), *zip(lanes, view.final)]

    def needs(thing: Value | Op) -> Sequence[Value | Op]:
        return [*thing.inputs, *thing.outputs] if isinstance(thing, Op) else [thing.producer or lanes.get(thing, thing)]

    urgent = set(reachable([inner for inner, outer in ends if outer in awaited], needs))

    def half(thing: Value | Op) -> int:
        return _URGENT if thing in urgent else _LATE

    # What the second half cannot do without is stored; what is the same for every microbatch is done again.
    return separate(scan, half, lambda value: value.microbatching is None, microbatched=(_URGENT, _LATE))
