"""Moves broadcasts back into the control flow that reads them.

JAX hoists whatever a loop does not change, even the broadcast of a mask or of -inf to the size of the
attention scores. Outside the loop that is gigabytes to store; inside, it fuses into its reader.
"""

from meshpar.graph.copying import copy_value
from meshpar.graph.ir import Block, Op
from meshpar.graph.ports import OUTSIDE, ports


def sink_broadcasts(block: Block) -> None:
    for op in block.ops:
        for port in ports(op) if any(region.ops for region in op.regions) else ():  # A bare barrier is left alone.
            if port.writes and not port.stacked and [end.region for end in port.reads] == [OUTSIDE]:
                position = port.reads[0].position
                while (broadcast := op.inputs[position].producer) and _enlarges(broadcast):
                    op.inputs[position] = broadcast.inputs[0]
                    for end in port.writes:
                        _broadcast_inside(op.regions[end.region], end.position, broadcast)
        for region in op.regions:
            sink_broadcasts(region)


def _enlarges(op: Op) -> bool:
    return op.name == "broadcast_in_dim" and op.outputs[0].nbytes > op.inputs[0].nbytes


def _broadcast_inside(region: Block, position: int, broadcast: Op) -> None:
    large, small = region.params[position], copy_value(broadcast.inputs[0])
    region.params[position] = small
    region.ops.insert(0, Op(broadcast.name, [small], [large], broadcast.params, broadcast.site, broadcast.primitive))
