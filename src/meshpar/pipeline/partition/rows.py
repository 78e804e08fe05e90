"""Rewrites the ops that take the batch's rows by their place, so that a microbatch can take its own share of them.

x[1::2]              ->    x.reshape(-1, 2)[:, 1]
lax.map(f, batch)    ->    a loop over each microbatch's own rows, or vmap(f)(batch)
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from meshpar.analysis.propagate import batch_marks, propagate
from meshpar.analysis.strategy_graph import Boundary, StrategyGraph
from meshpar.graph.callbacks import is_pure_callback
from meshpar.graph.copying import Renaming, rewrite
from meshpar.graph.decompose import decomposed_anew
from meshpar.graph.ir import SCAN, Block, Op, Value
from meshpar.graph.mapped import batchable
from meshpar.graph.scan import Scan
from meshpar.layout.grid import Grid
from meshpar.passes.canonical.simplify import simplify
from meshpar.passes.sharding.maps import by_device, can_be_batched, has_independent_iterations, rewritten
from meshpar.pipeline.partition.chunks import Chunks
from meshpar.rules import Rules

Rewriting = Callable[[Renaming], list[Op]]


def open_rows(block: Block, boundary: Boundary, cut: Sequence[Value], grid: Grid, rules: Rules) -> None:
    """The leading dimension of each of `cut` is the batch."""
    waiting = {op for op in block.walk() if _strides(op) or (op.name == SCAN and has_independent_iterations(op))}
    while waiting:  # The results of one map bring the rows to the next.
        rows = _Rows(block, boundary, cut, grid, rules)
        found = {op: rewriting for op in waiting if (rewriting := rows.rewriting(op))}
        if not found:
            return
        for inner in reversed(block.blocks()):
            rewrite(inner, partial(_rewrite_scan, found))
        for inner in block.blocks():
            _join_reshapes(inner)
        simplify(block)
        waiting = waiting.intersection(block.walk()).difference(found)


def uneven_groups(block: Block, boundary: Boundary, cut: Sequence[Value], grid: Grid, rules: Rules) -> list[Value]:
    """The tensors that hold the batch's rows in groups, of a number that must be padded for the microbatches."""
    rows, slices = _Rows(block, boundary, cut, grid, rules), grid.sizes[-1]
    reshapes = (op for op in block.walk() if op.name == "reshape" and rows.lead(op.inputs[0]) and op.outputs[0].shape)
    grouped = (op.outputs[0] for op in reshapes if slices / 2 <= op.outputs[0].shape[0] < op.inputs[0].shape[0])
    return [value for value in grouped if value.shape[0] % slices and value.shape[0] > 1]


def _join_reshapes(block: Block) -> None:
    """The shape between two reshapes may be one that no microbatch can cut."""
    for op in block.ops:
        first = op.inputs[0].producer if op.name == "reshape" else None
        if first and first.name == "reshape" and not (first.params["dimensions"] or op.params["dimensions"]):
            op.inputs = list(first.inputs)


def _rewrite_scan(found: dict[Op, Rewriting], op: Op, names: Renaming) -> list[Op]:
    return found[op](names) if op in found else [op]


class _Rows:
    def __init__(self, block: Block, boundary: Boundary, cut: Sequence[Value], grid: Grid, rules: Rules) -> None:
        self._grid, self._rules, self._examples = grid, rules, cut[0].shape[0]
        self._graph = StrategyGraph(block, boundary, rules)
        annotated = propagate(self._graph, grid)
        sizes, mpmd = annotated.grid.sizes, annotated.grid.mpmd
        splits = (mark for param in cut for mark in annotated.at(param, 0) if mark.axis not in mpmd)
        self._devices = math.lcm(*(outer * sizes[axis] for axis, outer in splits))
        self._marks = batch_marks(annotated.classes, cut, grid)
        self._reshaped: set[Value] = set()
        for op in block.walk():
            if op.name == "reshape" and not op.params["dimensions"] and self.lead(op.inputs[0]):
                self._reshaped.update(op.outputs)
        maps = [op for op in block.ops if op.name == SCAN and self._stacks(op) and has_independent_iterations(op)]
        holds_model = any(_matmuls(op.regions[0], rules) > 1 for op in maps if not op.site.is_backward)
        self._in_stages = set(maps if grid.mpmd and holds_model else ())

    def lead(self, value: Value) -> bool:
        """Whether the rows are its leading dimension. A reshape keeps their order, even where it cuts through them."""
        if value in self._reshaped:
            return bool(value.shape)
        return bool(value.shape) and value.constant is None and any(m.outer == 1 for m in self._marks.at(value, 0))

    def _stacks(self, scan: Op) -> list[Value]:
        return list(filter(self.lead, Scan(scan).xs))

    def _can_batch(self, op: Op) -> bool:
        """No rewrite here has spare rows, so a pure callback can be a mapped op, which calls once for each row."""
        return (is_pure_callback(op) and not op.site.manual) or can_be_batched(op, self._rules)

    def rewriting(self, op: Op) -> Rewriting | None:
        if op.name != SCAN:
            whole = op.inputs[0] if op.name == "slice" else op.outputs[0]
            dims = [dim for dim in _strides(op) if whole.constant is None and self._marks.at(whole, dim)]
            return partial(_in_groups, op, dims[0]) if dims else None
        if not (stacks := self._stacks(op)):
            return None
        slices, length = self._grid.sizes[-1], op.params["length"]
        ways = slices * self._devices
        can_batch = all(map(self._can_batch, op.regions[0].walk()))
        divides = ways > 1 and not (length % ways or self._examples % ways)
        if can_batch and (op in self._in_stages or (divides and length == ways)):
            return partial(rewritten, op, _all_at_once)
        if can_batch and divides:
            return partial(rewritten, op, partial(by_device, ways=ways))
        rows = math.gcd(*(value.shape[1] if len(value.shape) > 1 else 1 for value in stacks))
        groups = next(
            (n for n in (self._examples, ways, slices) if n > 1 and not (rows % n or self._examples % n)), None
        )
        if groups and (chunks := Chunks(op, rows, self._rules)).is_by_row(self._graph.readers):
            return partial(chunks.interleaved, groups)
        return partial(rewritten, op, _all_at_once) if can_batch else None


def _matmuls(block: Block, rules: Rules) -> int:
    """How many places there are for a stage to start."""
    inside = (op.params.get("length", 1) * _matmuls(region, rules) for op in block.ops for region in op.regions)
    return sum(inside) + sum(rules.of(op).heavy for op in block.ops if not op.regions)


def _all_at_once(scan: Op, *operands: Any) -> list[Any]:
    consts, totals, xs = Scan(scan).split_inputs(operands)
    zeros = [lax.full(total.shape, 0, total.dtype) for total in totals]
    results = jax.vmap(partial(batchable(scan.regions[0]), *consts, *zeros))(*xs)
    terms, ys = Scan(scan).split_outputs(results)
    return [*(total + own.sum(0, total.dtype) for total, own in zip(totals, terms)), *ys]


def _strides(op: Op) -> dict[int, tuple[int, int]]:
    """The dimensions along which a slice takes, or a pad fills, one row of each group: which, and of how many."""
    if op.name == "slice":
        (whole,), (part,), places = op.inputs, op.outputs, zip(op.params["start_indices"], op.params["strides"] or ())
    elif op.name == "pad":
        places = zip(*zip(*((low, gap + 1) for low, _, gap in op.params["padding_config"])))
        whole, part = op.outputs[0], op.inputs[0]
    else:
        return {}
    return {
        d: (at, of) for d, (at, of) in enumerate(places) if 0 <= at < of > 1 and whole.shape[d] == of * part.shape[d]
    }


def _in_groups(op: Op, dim: int, names: Renaming) -> list[Op]:
    at, of = _strides(op)[dim]

    def taken(x: Any) -> Any:
        starts, limits, strides = (list(op.params[name]) for name in ("start_indices", "limit_indices", "strides"))
        starts[dim], limits[dim], strides[dim] = 0, x.shape[dim] // of, 1
        groups = x.reshape(*x.shape[:dim], limits[dim], of, *x.shape[dim + 1 :])
        return lax.slice(lax.index_in_dim(groups, at, dim + 1, keepdims=False), starts, limits, strides)

    def filled(x: Any, fill: Any) -> Any:
        config = list(op.params["padding_config"])
        config[dim : dim + 1] = (0, 0, 0), (at, of - 1 - at, 0)
        return lax.pad(lax.expand_dims(x, [dim + 1]), fill, config).reshape(op.outputs[0].shape)

    ops, results = decomposed_anew(taken if op.name == "slice" else filled, op.inputs, op.site)
    names.update(zip(op.outputs, results))
    return ops
