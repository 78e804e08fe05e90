"""Keeps a mask from costing a second copy of a tensor."""

from collections.abc import Container

from meshpar.graph.copying import Renaming, rewrite
from meshpar.graph.effort import Effort, effort
from meshpar.graph.ir import ANNOTATION, MASK, RESIZE, Block, Op, Value
from meshpar.layout.extent import Extent


def share_masks(block: Block, aliased: Container[Value]) -> None:
    """A value's first mask moves up to where it is made, and all its readers read that.

    Some reader takes the padding of an `aliased` value for rows, so it must stay as it is.
    """
    first: dict[Value, Op] = {}
    for op in block.ops:
        if op.name == MASK and op.inputs[0] not in aliased and _may_replace_operand(op):
            first.setdefault(op.inputs[0], op)

    def hoisted(op: Op, same: Renaming) -> list[Op]:
        if op in moved:
            op.inputs[0] = moved[op]
            return []
        masks = [first[value] for value in op.outputs if value in first]
        same.update((mask.inputs[0], mask.outputs[0]) for mask in masks)
        return [op, *masks]

    moved = {mask: value for value, mask in first.items()}
    rewrite(block, hoisted)
    rewrite(block, _unless_filled)


def _may_replace_operand(mask: Op) -> bool:
    (x, fill), maker = mask.inputs, mask.inputs[0].producer
    if maker is None or maker.name == MASK or effort(maker) <= Effort.BROADCAST or fill.constant is None:
        return False
    places = {(op.site.phase, op.site.labels, op.site.manual) for op in (maker, mask)}
    return len(places) == 1 and x.extents == mask.outputs[0].extents


def _unless_filled(op: Op, same: Renaming) -> list[Op]:
    if op.name == MASK and all(_holds(op.inputs[0], dim, extent, op.inputs[1]) for dim, extent in op.params["padding"]):
        same[op.outputs[0]] = op.inputs[0]
        return []
    return [op]


def _holds(x: Value, dim: int, extent: Extent, fill: Value) -> bool:
    """Whether the padding of `x` along `dim` is known to hold `fill`."""
    op = x.producer
    if op is None or fill.fill is None:
        return False
    if op.name == MASK:
        return op.inputs[1].fill == fill.fill and (dim, extent) in op.params["padding"]
    if fill.fill != 0:
        return False
    if op.name == RESIZE and op.params["dimension"] == dim:
        return extent == Extent.padded(op.inputs[0].shape[dim], x.shape[dim])
    if op.name == "transpose":
        return _holds(op.inputs[0], op.params["permutation"][dim], extent, fill)
    keeps_zeros = op.name in (RESIZE, ANNOTATION) or (op.name == "convert_element_type" and x.dtype.itemsize > 1)
    return keeps_zeros and _holds(op.inputs[0], dim, extent, fill)
