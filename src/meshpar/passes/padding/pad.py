"""Pads each dimension that its axes do not divide, so that all layouts are even.

Padding may hold anything. An op that combines rows masks it first, as its rule's padded form says:

    x[:, 1:].sum(1)    ->    where(row < 7, shift(x, -1), 0).sum(1)

An op that cannot take padding reads a cropped copy. The step's arguments and results keep their shapes.
"""

import contextlib
import math
from collections.abc import Hashable, Sequence
from functools import partial

from jax import lax

from meshpar.analysis.annotated import AnnotatedStep
from meshpar.analysis.strategy_graph import Node
from meshpar.graph.dce import prune
from meshpar.graph.decompose import decomposed_anew
from meshpar.graph.ir import RESIZE, SHARD_MAP, Block, Op, Value
from meshpar.graph.ports import OUTSIDE
from meshpar.graph.site import NOWHERE, Site
from meshpar.layout.extent import Extent, Extents, has_padding
from meshpar.passes.padding.extents import Preferred
from meshpar.passes.padding.masks import Masks
from meshpar.passes.padding.op_extents import OpExtents, unpadded
from meshpar.rules import Rules, Unsupported
from meshpar.rules.padded import Padded


def pad(step: AnnotatedStep, batch: Sequence[Value] = ()) -> None:
    """`batch` has the parameters that a pipeline cuts into microbatches."""
    block = step.block
    if preferred := Preferred(step.graph, step.marks, batch):
        _Versions(OpExtents(step.graph, preferred, block), step.rules).rewrite(
            block, [unpadded(x) for x in block.params], [unpadded(x) for x in block.results], None
        )
        prune(block)
        step.changed()


class _Versions:
    """Rewrites one block. A value may have several versions, at different extents."""

    def __init__(self, step: OpExtents, rules: Rules) -> None:
        self._step, self._rules, self._ops = step, rules, list[Op]()
        self._born: dict[Value, tuple[Value, Extents]] = {}
        self._resized: dict[Hashable, Value] = {}
        self._masks: dict[Hashable, Value] = {}
        self._aliased: set[Value] = set()
        """These stand for several values that differ in their number of rows, as `x` does for `x[:-1]`."""

    def rewrite(self, block: Block, params: Sequence[Extents], results: Sequence[Extents], site: Site | None) -> None:
        block.params = list(map(self._define, block.params, params))
        for op in block.ops:
            self._add_control(op) if op.regions else self._add(op)
        block.results = [
            self._version(x, extents, site or (x.producer.site if x.producer else NOWHERE))
            for x, extents in zip(block.results, results)
        ]
        block.ops = self._ops
        Masks(self._rules, self._aliased).simplify(block)

    def _define(self, value: Value, extents: Extents) -> Value:
        if has_padding(extents):
            self._born[value] = value.padded(extents), extents
        return self._born[value][0] if value in self._born else value

    def _add(self, op: Op) -> None:
        (node,) = self._step.graph.of_op[op]
        site, count = op.site.parent if op.name == SHARD_MAP and op.site.parent else op.site, len(op.inputs)
        for extents in self._step.choices(node):
            operands = [self._version(x, wanted, site, node) for x, wanted in zip(op.inputs, extents)]
            if not any(map(has_padding, extents)):
                op.inputs = operands
                self._ops.append(op)
                return
            with contextlib.suppress(Unsupported):
                padded = Padded(op, node.rule, extents[:count], extents[count:], self._ops, self._masks)
                results = (node.rule.padded or Padded.bind)(padded, *operands)
                for value, result, own in zip(op.outputs, results, padded.results, strict=True):
                    if not result.extents and result not in operands:
                        result.extents = own
                    elif result.extents != own:
                        self._aliased.add(result)
                    result.tag(value.tags)
                    self._born[value] = result, own
                return

    def _add_control(self, op: Op) -> None:
        reads, writes = dict[tuple[int, int], Extents](), dict[tuple[int, int], Extents]()
        readers: dict[tuple[int, int], Node] = {}
        for node in self._step.graph.of_op[op]:
            if port := node.port:
                extents = next(self._step.choices(node))
                reads.update(zip(port.reads, extents))
                writes.update(zip(port.writes, extents[len(port.reads) :]))
                readers.update(dict.fromkeys(port.reads, node))
        op.inputs = [self._version(x, reads[OUTSIDE, i], op.site, readers[OUTSIDE, i]) for i, x in enumerate(op.inputs)]
        for r, region in enumerate(op.regions):
            params, results = [writes[r, i] for i in range(len(region.params))], range(len(region.results))
            _Versions(self._step, self._rules).rewrite(region, params, [reads[r, i] for i in results], op.site)
        op.outputs = [self._define(value, writes[OUTSIDE, i]) for i, value in enumerate(op.outputs)]
        for value in op.outputs:
            value.producer = op
        self._ops.append(op)

    def _version(self, value: Value, wanted: Extents, site: Site, reader: Node | None = None) -> Value:
        x, extents = self._born.get(value) or (value, unpadded(value))
        for dim in [dim for dim, extent in enumerate(wanted) if extent != extents[dim]]:
            old, extents = extents[dim], (*extents[:dim], wanted[dim], *extents[dim + 1 :])
            key = (x, extents, site.manual)
            if key not in self._resized:
                why = self._step.why_cropped(reader, value, dim, old) if reader and old.is_padded else {}
                self._resized[key] = self._converted(x, dim, old, extents[dim], site, why)
                self._resized[key].extents = extents if has_padding(extents) else ()
            x = self._resized[key]
        return x

    def _converted(self, x: Value, dim: int, old: Extent, new: Extent, site: Site, why: dict[str, str]) -> Value:
        """Padding at the end is added or dropped in one step. Padding between rows goes factor by factor."""
        if not (old.is_interleaved or new.is_interleaved):
            return self._by_digits(x, dim, [old.size], [new.size], site, why)
        (old_rows, old_sizes), (new_rows, new_sizes) = zip(*old.digits), zip(*new.digits)
        x = self._by_digits(x, dim, old_sizes, old_rows, site, why)
        return self._by_digits(x, dim, new_rows, new_sizes, site, {})

    def _by_digits(
        self, x: Value, dim: int, old: Sequence[int], new: Sequence[int], site: Site, why: dict[str, str]
    ) -> Value:
        before, after = x.shape[:dim], x.shape[dim + 1 :]
        if old == new:
            return x
        x = self._reshaped(x, (*before, *old, *after), site)
        for at, size in enumerate(new, dim):
            if size != x.shape[at]:
                resized = x.like((*x.shape[:at], size, *x.shape[at + 1 :]))
                self._ops.append(Op(RESIZE, [x], [resized], {"dimension": at, **why}, site))
                x = resized
        return self._reshaped(x, (*before, math.prod(new), *after), site)

    def _reshaped(self, x: Value, shape: tuple[int, ...], site: Site) -> Value:
        if shape != x.shape:
            ops, (x,) = decomposed_anew(partial(lax.reshape, new_sizes=shape), [x], site)
            self._ops += ops
        return x
