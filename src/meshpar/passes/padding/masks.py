"""Keeps a mask from costing a second copy of a tensor: it moves to where XLA can fuse it, or goes."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from meshpar.graph.copying import Renaming, rewrite
from meshpar.graph.effort import Effort, effort
from meshpar.graph.ir import MASK, RESIZE, Block, Op, Value
from meshpar.layout.extent import Extent
from meshpar.rules import Rules
from meshpar.spmd.device import holds

_FARTHEST = 6


class _Read(NamedTuple):
    """A dimension of an op's operand."""

    op: Op
    operand: int
    dim: int

    @property
    def value(self) -> Value:
        return self.op.inputs[self.operand]


class Masks:
    def __init__(self, rules: Rules, aliased: Container[Value]) -> None:
        """Some reader takes the padding of an `aliased` value for rows, so it must stay as it is."""
        self._rules, self._aliased = rules, aliased

    def simplify(self, block: Block) -> None:
        self._copy_above_scatters(block)
        self._share(block)
        rewrite(block, self._unless_filled)

    def _copy_above_scatters(self, block: Block) -> None:
        """Nothing fuses into a scatter's result, as in the gradient of logits. So what is added to it is masked."""
        before: dict[Op, list[Op]] = {}
        for mask in (op for op in block.ops if op.name == MASK and op.inputs[1].fill == 0):
            for dim, extent in mask.params["padding"]:
                passed: list[Op] = []
                reads = list(self._lacking_zeros(_Read(mask, 0, dim), extent, passed))
                is_small = sum(read.value.nbytes for read in reads) < 2 * mask.inputs[0].nbytes
                for read in reads if is_small and any(op.name == "scatter-add" for op in passed) else ():
                    x, masked, zero = read.value, read.value.like(), Value((), read.value.dtype, 0)
                    masked.extents = x.extents
                    params = {"padding": ((read.dim, extent),)}
                    before.setdefault(read.op, []).append(Op(MASK, [x, zero], [masked], params, read.op.site))
                    read.op.inputs[read.operand] = masked

        def preceded(op: Op) -> list[Op]:
            return [*(new for mask in before.get(op, ()) for new in preceded(mask)), op]

        block.ops = [new for op in block.ops for new in preceded(op)]

    def _share(self, block: Block) -> None:
        """A value's first mask moves up to where it is made, and all its readers read that."""
        first: dict[Value, Op] = {}
        for op in block.ops:
            if op.name == MASK and self._may_replace_operand(op):
                first.setdefault(op.inputs[0], op)
        moved = {mask: value for value, mask in first.items()}

        def hoisted(op: Op, same: Renaming) -> list[Op]:
            if op in moved:
                op.inputs[0] = moved[op]
                return []
            masks = [first[value] for value in op.outputs if value in first]
            same.update((mask.inputs[0], mask.outputs[0]) for mask in masks)
            return [op, *masks]

        rewrite(block, hoisted)

    def _may_replace_operand(self, mask: Op) -> bool:
        (x, fill), maker = mask.inputs, mask.inputs[0].producer
        if maker is None or maker.name == MASK or effort(maker) <= Effort.BROADCAST or fill.constant is None:
            return False
        places = {(op.site.phase, op.site.labels, op.site.manual) for op in (maker, mask)}
        return len(places) == 1 and x not in self._aliased and x.extents == mask.outputs[0].extents

    def _unless_filled(self, op: Op, same: Renaming) -> list[Op]:
        if op.name != MASK or op.inputs[1].fill != 0:
            return [op]
        if any(any(self._lacking_zeros(_Read(op, 0, dim), extent, [])) for dim, extent in op.params["padding"]):
            return [op]
        same[op.outputs[0]] = op.inputs[0]
        return []

    def _lacking_zeros(self, read: _Read, extent: Extent, passed: list[Op]) -> Iterator[_Read]:
        """The reads upstream that would need zeros in their padding for this one to have them."""
        x, op = read.value, read.value.producer
        if op is not None and _writes_zeros(op, read.dim, extent):
            return
        is_ours = x not in self._aliased and x.extents[read.dim : read.dim + 1] == (extent,)
        sources = self._linear_in(op, read.dim) if op and is_ours and len(passed) < _FARTHEST else None
        if op is None or sources is None:
            yield read
            return
        passed.append(op)
        for source in sources:
            yield from self._lacking_zeros(source, extent, passed)

    def _linear_in(self, op: Op, dim: int) -> list[_Read] | None:
        """The operands' dimensions whose padding alone makes that of the result's `dim`, by sums and copies."""
        if op.regions or len(op.outputs) > 1:
            return None
        rule, (result,) = self._rules.of(op), op.outputs
        is_cast = op.name == "convert_element_type" and result.dtype.itemsize > 1
        factors, sources = rule.results[0][dim], []
        is_indexed = op.name == "scatter-add" and factors[0] in rule.positional  # No update lands in its padding.
        if not (rule.linear or is_cast) or (not is_indexed and not rule.positional.isdisjoint(factors)):
            return None
        for i in [0] if is_cast or is_indexed else rule.linear:
            x = op.inputs[i]
            if not holds(x.dtype, 0):
                return None
            if factors in rule.operands[i] and x.shape[own := rule.operands[i].index(factors)] == result.shape[dim]:
                sources.append(_Read(op, i, own))
            elif x.shape or x.fill != 0:
                return None
        return sources


def _writes_zeros(op: Op, dim: int, extent: Extent) -> bool:
    if op.name == MASK:
        return op.inputs[1].fill == 0 and (dim, extent) in op.params["padding"]
    is_grown = op.name == RESIZE and op.params["dimension"] == dim
    return is_grown and extent == Extent.padded(op.inputs[0].shape[dim], op.outputs[0].shape[dim])
