"""How values enter and leave the regions of control flow.

Operands and the regions' parameters are ordered as follows:

    scan        constants, carry, stacked inputs      one region, to the carry and stacked outputs
    while       test's constants, body's, carry       the test, then the body
    cond        index, operands                       a region a branch
    barrier     operands                              an empty region, which no value enters
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from meshpar.graph.ir import BARRIER, COND, PIPELINE, SCAN, WHILE, Op, Value
from meshpar.graph.scan import SCAN_COUNTS, Scan
from meshpar.layout.grid import Grid
from meshpar.layout.layout import Layout

OUTSIDE = -1
_COUNTS = {SCAN: SCAN_COUNTS, WHILE: ("test_consts", "body_consts")}
"""The parameters that count a loop's leading operands, in order."""


class End(NamedTuple):
    """A position in a region, or in the op itself."""

    region: int
    position: int


class Crossing(NamedTuple):
    """What a port into or out of an MPMD op brings in place of a plain hand-over: its own layouts and traffic."""

    layouts: Callable[[Port, Layout, Layout, Grid], tuple[Layout, Layout]]
    """From the layouts outside and inside that a plain port would have, to those that this one has."""
    sent: Callable[[Layout, Grid], float]
    """Given the layout outside, what a device sends for each byte of the tensor."""


@dataclass(frozen=True)
class Port:
    """Values that are one buffer, and so must share one layout."""

    reads: tuple[End, ...]
    """Operands of the op, and results of its regions."""
    writes: tuple[End, ...]
    """Results of the op, and parameters of its regions."""
    stacked: bool = False
    """The value outside has one more, leading dimension."""
    chunks: int = 0
    """The value outside is a stack that lies where it is used, in this many runs along the MPMD axes."""
    crossing: Crossing | None = None

    @property
    def enters(self) -> bool:
        return self.reads[0].region == OUTSIDE

    def sources(self, op: Op) -> list[Value]:
        return [(op.inputs if r == OUTSIDE else op.regions[r].results)[i] for r, i in self.reads]

    def targets(self, op: Op) -> list[Value]:
        return [(op.outputs if r == OUTSIDE else op.regions[r].params)[i] for r, i in self.writes]


def is_mpmd(op: Op) -> bool:
    """Whether each of its regions runs at only one coordinate of the grid's MPMD axes."""
    return op.name == PIPELINE


def iterations(op: Op) -> int:
    """How often its regions run. Nobody knows that of a `while`, so it counts once unless it says otherwise."""
    return op.params["length"] if op.name in (SCAN, PIPELINE) else op.params.get("iterations", 1)


def total_work(op: Op, of_regions: Sequence[float]) -> float:
    """The work of an op, from that of one iteration of each region. A `cond` does that of its costliest branch."""
    return max(of_regions) if op.name == COND else iterations(op) * sum(of_regions)


def recounted(op: Op, copies: Sequence[int]) -> dict[str, Any]:
    """The `params` of control flow in which each operand gives way to this many."""
    params, start = dict(op.params), 0
    for name in _COUNTS.get(op.name, ()):
        params[name] = sum(copies[start : start + op.params[name]])
        start += op.params[name]
    return params


def _port(reads: Iterable[tuple[int, int]], writes: Iterable[tuple[int, int]], stacked: bool = False) -> Port:
    return Port(tuple(End(*end) for end in reads), tuple(End(*end) for end in writes), stacked)


def ports(op: Op) -> list[Port]:
    """A port that writes nothing decides control flow, so every device needs all of it."""
    inputs, outputs = range(len(op.inputs)), range(len(op.outputs))
    if op.name == SCAN:
        (consts, init, xs), (final, ys) = Scan(op).split_inputs(inputs), Scan(op).split_outputs(outputs)
        return [
            *(_port([(OUTSIDE, i)], [(0, i)]) for i in consts),
            *(_port([(OUTSIDE, i), (0, o)], [(0, i), (OUTSIDE, o)]) for i, o in zip(init, final)),
            *(_port([(OUTSIDE, i)], [(0, i)], True) for i in xs),
            *(_port([(0, o)], [(OUTSIDE, o)], True) for o in ys),
        ]
    if op.name == WHILE:
        test, body = op.params["test_consts"], op.params["body_consts"]
        first = test + body
        return [
            *(_port([(OUTSIDE, i)], [(0, i)]) for i in range(test)),
            *(_port([(OUTSIDE, test + i)], [(1, i)]) for i in range(body)),
            *(_port([(OUTSIDE, first + i), (1, i)], [(0, test + i), (1, body + i), (OUTSIDE, i)]) for i in outputs),
            _port([(0, 0)], []),
        ]
    if op.name == COND:
        branches = range(len(op.regions))
        return [
            _port([(OUTSIDE, 0)], []),
            *(_port([(OUTSIDE, i)], [(r, i - 1) for r in branches]) for i in inputs[1:]),
            *(_port([(r, i) for r in branches], [(OUTSIDE, i)]) for i in outputs),
        ]
    if op.name == BARRIER:
        return [_port([(OUTSIDE, i)], [(OUTSIDE, i)]) for i in inputs]
    return op.params["ports"]
