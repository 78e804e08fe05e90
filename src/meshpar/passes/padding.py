"""Pads each dimension that its axes do not divide, so that all layouts are even.

Padding may hold anything. An op that combines rows masks it first, as its rule's padded form says:

    x[:, 1:].sum(1)    ->    where(row < 7, shift(x, -1), 0).sum(1)

An op that cannot take padding reads a cropped copy. The step's arguments and results keep their shapes.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import numpy as np
from jax import lax

from meshpar.annotate.trees import is_key
from meshpar.graph.dce import prune
from meshpar.graph.ir import RESIZE, SHARD_MAP, Block, Op, Value
from meshpar.graph.ports import OUTSIDE
from meshpar.graph.site import NOWHERE, Site
from meshpar.graph.spelling import spelled_anew
from meshpar.layout.extent import Extent, Extents
from meshpar.layout.grid import Grid
from meshpar.passes.extents import Preferred, Rows
from meshpar.planner.propagate import propagate
from meshpar.planner.strategy_graph import Boundary, Node, StrategyGraph
from meshpar.rules import Rules, Unsupported
from meshpar.rules.padded import Padded


def pad(block: Block, boundary: Boundary, batch: Sequence[Value], grid: Grid, rules: Rules) -> None:
    """`batch` has the parameters that a pipeline cuts into microbatches."""
    graph = StrategyGraph(block, boundary, rules)
    if preferred := Preferred(graph, propagate(graph, grid), batch):
        step = _Step(graph, preferred, block)
        _Versions(step).rewrite(block, [_whole(x) for x in block.params], [_whole(x) for x in block.results], None)
        prune(block)


def _whole(value: Value) -> Extents:
    return tuple(map(Extent.whole, value.shape))


def _is_padded(extents: Extents) -> bool:
    return any(extent.is_padded for extent in extents)


def _holds_rows(value: Value) -> bool:
    return bool(value.nbytes) and (isinstance(value.dtype, np.dtype) or is_key(value.dtype))


class _Step:
    """Finds the extents at which each op runs."""

    def __init__(self, graph: StrategyGraph, preferred: Preferred, block: Block) -> None:
        self.graph, self._preferred = graph, preferred
        self._state = {*map(self._rows, block.params)} & {*map(self._rows, block.results)}

    def _rows(self, value: Value) -> tuple[Rows, ...]:
        return tuple(self._preferred.rows(value, dim) for dim in range(len(value.shape)))

    def wanted(self, node: Node) -> set[int]:
        """The factors that would be padded, if the op could take that."""
        rule, found = node.rule, set()
        for value, dims in node.tensors():
            for dim, factors in enumerate(dims):
                is_padded = self._preferred[self._preferred.rows(value, dim)].is_padded
                found |= {
                    f for f in factors if is_padded or self._preferred[Rows(node.classes[f], rule.sizes[f])].is_padded
                }
        return found

    def choices(self, node: Node) -> Iterator[list[Extents]]:
        """Extents for the node's tensors, with all the padding that it may take and then with less."""
        factors = set(filter(node.rule.can_pad, self.wanted(node)))
        factors -= {f for value, dims in node.tensors() if not _holds_rows(value) for dim in dims for f in dim}
        if factors and not self._updates_state(node):
            yield self._extents(node, factors)
            yield from (self._extents(node, factors - {factor}) for factor in sorted(factors))
        yield [_whole(value) for value, _ in node.tensors()]

    def _updates_state(self, node: Node) -> bool:
        """An optimizer works on state as it is stored, so that only the gradient is cropped."""
        is_light = node.op is not None and node.op.site.phase == "update" and not (node.rule.heavy or node.rule.body)
        padded = (
            rows
            for value, _ in node.tensors()
            if any(self._preferred[r].is_padded for r in (rows := self._rows(value)))
        )
        return is_light and not node.annotated and not self._state.isdisjoint(padded)

    def _extents(self, node: Node, padded: set[int]) -> list[Extents]:
        rule, preferred, positional = node.rule, self._preferred, set(node.rule.positional)

        def extent(factor: int, rows: Rows) -> Extent:
            if factor not in padded:
                return Extent.whole(rows.size)
            return Extent.padded(rows.size, preferred[rows].size) if factor in positional else preferred[rows]

        def product(factors: Sequence[int]) -> Extent:
            return Extent.product(extent(f, Rows(node.classes[f], rule.sizes[f])) for f in factors)

        tensors = [list(zip(self._rows(value), dims)) for value, dims in node.tensors()]
        if rule.by_rows:
            parted = [(rows, factors) for dims in tensors for rows, factors in dims if len(factors) > 1]
            positional |= {factors[-1] for rows, factors in parted if preferred[rows] != product(factors)}
        return [
            tuple(extent(f[-1], rows) if len(f) == 1 or f[-1] in positional else product(f) for rows, f in dims)
            for dims in tensors
        ]


class _Versions:
    """Rewrites one block. A value may have several versions, at different extents."""

    def __init__(self, step: _Step) -> None:
        self._step, self._ops = step, list[Op]()
        self._born: dict[Value, tuple[Value, Extents]] = {}
        self._resized: dict[Hashable, Value] = {}
        self._masks: dict[Hashable, Value] = {}

    def rewrite(self, block: Block, params: Sequence[Extents], results: Sequence[Extents], site: Site | None) -> None:
        block.params = list(map(self._define, block.params, params))
        for op in block.ops:
            self._add_control(op) if op.regions else self._add(op)
        block.results = [
            self._version(x, extents, site or (x.producer.site if x.producer else NOWHERE))
            for x, extents in zip(block.results, results)
        ]
        block.ops = self._ops

    def _define(self, value: Value, extents: Extents) -> Value:
        if _is_padded(extents):
            self._born[value] = value.padded(extents), extents
        return self._born[value][0] if value in self._born else value

    def _add(self, op: Op) -> None:
        (node,) = self._step.graph.of_op[op]
        site, count = op.site.parent or op.site if op.name == SHARD_MAP else op.site, len(op.inputs)
        for extents in self._step.choices(node):
            operands = [self._version(x, wanted, site, node) for x, wanted in zip(op.inputs, extents)]
            if not any(map(_is_padded, extents)):
                op.inputs = operands
                self._ops.append(op)
                return
            with contextlib.suppress(Unsupported):
                padded = Padded(op, node.rule, extents[:count], extents[count:], self._ops, self._masks)
                results = (node.rule.padded or Padded.bind)(padded, *operands)
                for value, result, own in zip(op.outputs, results, padded.results, strict=True):
                    if result not in operands:
                        result.extents = own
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
            _Versions(self._step).rewrite(region, params, [reads[r, i] for i in results], op.site)
        op.outputs = [self._define(value, writes[OUTSIDE, i]) for i, value in enumerate(op.outputs)]
        for value in op.outputs:
            value.producer = op
        self._ops.append(op)

    def _version(self, value: Value, wanted: Extents, site: Site, reader: Node | None = None) -> Value:
        x, extents = self._born.get(value) or (value, _whole(value))
        for dim in [dim for dim, extent in enumerate(wanted) if extent != extents[dim]]:
            old, extents = extents[dim], (*extents[:dim], wanted[dim], *extents[dim + 1 :])
            key = (x, extents, site.manual)
            if key not in self._resized:
                limit = self._limit(reader) if old.is_padded else None
                self._resized[key] = self._converted(x, dim, old, extents[dim], site, limit)
                self._resized[key].extents = extents if _is_padded(extents) else ()
            x = self._resized[key]
        return x

    def _limit(self, reader: Node | None) -> str | None:
        if reader is None or reader.op is None or self._step._updates_state(reader):
            return None
        return f"{reader.op} cannot take its padding; give that dimension a size that its axes divide, or split another"

    def _converted(self, x: Value, dim: int, old: Extent, new: Extent, site: Site, limit: str | None) -> Value:
        """Padding at the end is added or dropped in one step. Padding between rows goes factor by factor."""
        if old.is_interleaved or new.is_interleaved:
            x = self._by_digits(x, dim, [size for _, size in old.digits], [rows for rows, _ in old.digits], site, limit)
            return self._by_digits(
                x, dim, [rows for rows, _ in new.digits], [size for _, size in new.digits], site, None
            )
        return self._by_digits(x, dim, [old.size], [new.size], site, limit)

    def _by_digits(self, x: Value, dim: int, old: list[int], new: list[int], site: Site, limit: str | None) -> Value:
        before, after = x.shape[:dim], x.shape[dim + 1 :]
        if old == new:
            return x
        x = self._reshaped(x, (*before, *old, *after), site)
        for at, size in enumerate(new, dim):
            if size != x.shape[at]:
                resized = x.like((*x.shape[:at], size, *x.shape[at + 1 :]))
                self._ops.append(Op(RESIZE, [x], [resized], {"dimension": at, "limit": limit}, site))
                x = resized
        return self._reshaped(x, (*before, int(np.prod(new)), *after), site)

    def _reshaped(self, x: Value, shape: tuple[int, ...], site: Site) -> Value:
        if shape != x.shape:
            ops, (x,) = spelled_anew(partial(lax.reshape, new_sizes=shape), [x], site)
            self._ops += ops
        return x
