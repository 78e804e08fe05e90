"""How values enter and leave the regions of control flow.

Operands and the regions' parameters are ordered as follows:

    scan        constants, carry, stacked inputs      one region, to the carry and stacked outputs
    while       test's constants, body's, carry       the test, then the body
    cond        index, operands                       a region a branch
    checkpoint  operands                              one region
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from meshpar.graph.ir import CHECKPOINT, COND, PIPELINE, SCAN, WHILE, Op, Value

OUTSIDE = -1
COUNTS = {SCAN: ("consts", "carry"), WHILE: ("test_consts", "body_consts")}
"""The parameters that count a loop's leading operands, in order."""


class End(NamedTuple):
    """A position in a region, or in the op itself."""

    region: int
    position: int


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
    """In a pipeline: the value outside is a layer stack, of which each rank's stages take this many parts."""

    def sources(self, op: Op) -> list[Value]:
        return [(op.inputs if r == OUTSIDE else op.regions[r].results)[i] for r, i in self.reads]

    def targets(self, op: Op) -> list[Value]:
        return [(op.outputs if r == OUTSIDE else op.regions[r].params)[i] for r, i in self.writes]


def turns(op: Op, of_while: int = 1) -> int:
    """How often its regions run."""
    if op.name in (SCAN, PIPELINE):
        return op.params["length" if op.name == SCAN else "slices"]
    return of_while if op.name == WHILE else 1


def _port(reads: Iterable[tuple[int, int]], writes: Iterable[tuple[int, int]], stacked: bool = False) -> Port:
    return Port(tuple(End(*end) for end in reads), tuple(End(*end) for end in writes), stacked)


def ports(op: Op) -> list[Port]:
    """A port that writes nothing decides control flow, so every device needs all of it."""
    inputs, outputs = range(len(op.inputs)), range(len(op.outputs))
    if op.name == SCAN:
        consts, carry = op.params["consts"], op.params["carry"]
        return [
            *(_port([(OUTSIDE, i)], [(0, i)]) for i in range(consts)),
            *(_port([(OUTSIDE, consts + i), (0, i)], [(0, consts + i), (OUTSIDE, i)]) for i in range(carry)),
            *(_port([(OUTSIDE, i)], [(0, i)], True) for i in inputs[consts + carry :]),
            *(_port([(0, i)], [(OUTSIDE, i)], True) for i in outputs[carry:]),
        ]
    if op.name == WHILE:
        test, body = op.params["test_consts"], op.params["body_consts"]
        return [
            *(_port([(OUTSIDE, i)], [(0, i)]) for i in range(test)),
            *(_port([(OUTSIDE, test + i)], [(1, i)]) for i in range(body)),
            *(
                _port([(OUTSIDE, test + body + i), (1, i)], [(0, test + i), (1, body + i), (OUTSIDE, i)])
                for i in outputs
            ),
            _port([(0, 0)], []),
        ]
    if op.name in (COND, CHECKPOINT):
        first, regions = int(op.name == COND), range(len(op.regions))
        return [
            *(_port([(OUTSIDE, i)], []) for i in inputs[:first]),
            *(_port([(OUTSIDE, i)], [(r, i - first) for r in regions]) for i in inputs[first:]),
            *(_port([(r, i) for r in regions], [(OUTSIDE, i)]) for i in outputs),
        ]
    return op.params["ports"]
