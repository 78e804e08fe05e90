"""The barrier: an op that gives its operands back once all of them exist.

A checkpoint's backward pass is a barrier on all that it reads, and then plain ops. Those read other values than the
forward pass does, so neither the ops nor the gathers of their weights are merged with the forward pass's.

A barrier has ports and no rule, so that each operand is pruned, padded and laid out on its own. Only an op with
regions has ports, so it has one, which is empty.
"""

import enum

from meshpar.graph.ir import BARRIER, Block, Op, Value
from meshpar.graph.site import Site


class BarrierKind(enum.Enum):
    EXPLICIT = enum.auto()
    """It is a `lax.optimization_barrier`, which no op may cross."""
    CHECKPOINT = enum.auto()
    """It stands before a checkpoint's backward pass."""
    PLANNER_ONLY = enum.auto()
    """It is that of a checkpoint with `prevent_cse=False`, and XLA does not see it."""


def barrier(kind: BarrierKind, inputs: list[Value], outputs: list[Value], site: Site) -> Op:
    return Op(BARRIER, inputs, outputs, {"kind": kind}, site, regions=[Block([], [], [])])
