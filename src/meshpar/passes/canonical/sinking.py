"""Moves broadcasts back into the control flow that reads them, and past a checkpoint's barrier.

JAX hoists whatever a loop does not change, even the broadcast of a mask or of -inf to the size of the
attention scores. Outside the loop that is gigabytes to store; inside, it fuses into its reader.
"""

from meshpar.graph.barrier import BarrierKind
from meshpar.graph.copying import Renaming, copy_value, rewrite
from meshpar.graph.ir import BARRIER, Block, Op
from meshpar.graph.ports import OUTSIDE, End, ports


def sink_broadcasts(block: Block) -> None:
    rewrite(block, _sunk)


def _sunk(op: Op, _: Renaming) -> list[Op]:
    """The op, and the broadcasts that now follow it."""
    if op.name == BARRIER and op.params["kind"] is BarrierKind.EXPLICIT:
        return [op]
    after: list[Op] = []
    for port in ports(op) if op.name == BARRIER or any(region.ops for region in op.regions) else ():
        if port.writes and not port.stacked and [end.region for end in port.reads] == [OUTSIDE]:
            position = port.reads[0].position
            while (broadcast := op.inputs[position].producer) and _enlarges(broadcast):
                op.inputs[position] = broadcast.inputs[0]
                for end in port.writes:
                    ops = after if end.region == OUTSIDE else op.regions[end.region].ops
                    ops.insert(0, _broadcast_at(op, end, broadcast))
    for region in op.regions:
        sink_broadcasts(region)
    return [op, *after]


def _enlarges(op: Op) -> bool:
    return op.name == "broadcast_in_dim" and op.outputs[0].nbytes > op.inputs[0].nbytes


def _broadcast_at(op: Op, end: End, broadcast: Op) -> Op:
    """`op` now writes the broadcast's operand at `end`. The new op makes the value that it wrote there."""
    written = op.outputs if end.region == OUTSIDE else op.regions[end.region].params
    large, small = written[end.position], copy_value(broadcast.inputs[0])
    written[end.position], small.producer = small, large.producer
    return Op(broadcast.name, [small], [large], broadcast.params, broadcast.site, broadcast.primitive)
