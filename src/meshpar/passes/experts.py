"""Writes `mp.experts` out as rounds of routing, for the devices that the annotations put its tokens and experts on.

The backward pass spells the first round out again. Where the forward pass is in the same block, the two are then merged
as common subexpressions, which saves the residuals; elsewhere the round is recomputed.
"""

import copy
import math
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from meshpar.errors import ShardingError
from meshpar.graph.copying import Renaming, copy_ops, renamed, rewrite
from meshpar.graph.importer import import_function
from meshpar.graph.ir import WHILE, Block, Op, Value
from meshpar.graph.mapped import batchable
from meshpar.layout.grid import Grid
from meshpar.ops.experts import rounds
from meshpar.ops.experts.primitives import Experts, experts_backward_p, experts_p, of_moving
from meshpar.passes.simplify import simplify
from meshpar.planner.propagate import Marks, batch_marks, propagate
from meshpar.planner.strategy_graph import Boundary, StrategyGraph
from meshpar.rules import Rules

GROUP, SOURCE, TOKEN = range(3)


class Digit(NamedTuple):
    """A factor of the tokens' leading dimensions, major first."""

    size: int
    role: int


def spread_experts(block: Block, boundary: Boundary, batch: Sequence[Value], grid: Grid, rules: Rules) -> None:
    """`batch` has the parameters that a pipeline cuts."""
    if not (ops := [op for op in block.walk() if op.primitive in (experts_p, experts_backward_p)]):
        return
    marks = propagate(StrategyGraph(block, boundary, rules), grid)
    rows = batch_marks(marks.classes, batch, grid)
    spellings = {op: _spelling(op, marks, rows) for op in ops}
    for inner in block.blocks():
        rewrite(inner, partial(_replaced, spellings))
    simplify(block)


def _chain(marks: Marks, value: Value, dim: int, taken: Container[int], first: Container[int] = ()) -> list[int]:
    """The axes that split the dimension into unbroken blocks, major first. Where two could, those in `first` do."""
    axes, grid = list[int](), marks.grid
    while True:
        ways, own = grid.size(axes), marks.at(value, dim) if value.constant is None else ()
        fit = (axis for axis, outer in own if outer == ways and not value.shape[dim] % (ways * grid.sizes[axis]))
        free = [axis for axis in fit if axis not in taken and axis not in (*axes, *grid.mpmd)]
        if not free:
            return axes
        axes.append(min(free, key=lambda axis: axis not in first))


def _spelling(op: Op, marks: Marks, rows: Marks) -> "_Spelling":
    tokens, grid, digits, taken = op.inputs[0], marks.grid, list[Digit](), list[int]()
    sharding = _chain(marks, op.inputs[2], 0, ())
    slices = 1 if grid.time is None else grid.sizes[grid.time]
    for dim, size in enumerate(tokens.shape[:-1]):
        axes = _chain(marks, tokens, dim, taken, sharding)
        own = [Digit(grid.sizes[axis], SOURCE if axis in sharding else GROUP) for axis in axes]
        if tokens.constant is None and rows.at(tokens, dim):  # A microbatch is one more group.
            is_even = not size % (grid.size(axes) * slices)
            own = [*own, Digit(slices, GROUP)] if is_even else [Digit(size, GROUP)]
        digits += [*own, Digit(size // math.prod(digit.size for digit in own), TOKEN)]
        taken += axes
    return _Spelling(op.params["call"], op.params.get("moving"), digits, grid.size(sharding))


class _Spelling(NamedTuple):
    call: Experts
    moving: tuple[int, ...] | None
    """The backward pass gives the gradients of these operands."""
    digits: list[Digit]
    shards: int

    @property
    def _order(self) -> list[int]:
        return sorted(range(len(self.digits)), key=lambda i: self.digits[i].role)

    def _grouped(self, x: Array, leading: int) -> Array:
        rest, sizes = x.shape[leading:], [math.prod(d.size for d in self.digits if d.role == role) for role in range(3)]
        exposed = x.reshape(*(digit.size for digit in self.digits), *rest)
        return exposed.transpose(*self._order, *range(len(self.digits), exposed.ndim)).reshape(*sizes, *rest)

    def _ungrouped(self, x: Array, shape: Sequence[int], leading: int) -> Array:
        exposed = x.reshape(*(self.digits[i].size for i in self._order), *shape[leading:])
        return exposed.transpose(*np.argsort(self._order).tolist(), *range(len(self.digits), exposed.ndim)).reshape(
            shape
        )

    def run(self, tokens: Array, choices: Array, *others: Array) -> list[Array]:
        leading, params = choices.ndim - 1, others if self.moving is None else others[:-1]
        weights = [x.reshape(self.shards, -1, *x.shape[1:]) for x in params]
        routing = rounds.Routing(self._grouped(choices, leading), self.shards, weights[0].shape[1])
        grouped = self._grouped(tokens, leading)
        if self.moving is None:
            made = rounds.forward(routing, grouped, lambda *rest: _on_each_shard(self._forward, weights, rest)[0])
            return [self._ungrouped(made, (*choices.shape, *self.call.row_shape), leading)]
        of_tokens, cotangent = int(self.moving[0] == 0), self._grouped(others[-1], leading)

        def pull_back(*rest: Array) -> list[Array]:
            gradients = _on_each_shard(self._backward, weights, rest)
            return [*gradients[:of_tokens], *(x.sum(0, x.dtype) for x in gradients[of_tokens:])]

        gradients = rounds.backward(routing, grouped, jax.lax.collapse(cotangent, 2, 4), pull_back, bool(of_tokens))
        shapes = [(tokens, choices, *params)[i].shape for i in self.moving]
        return [
            self._ungrouped(x, s, leading) if i == 0 else x.reshape(s)
            for i, x, s in zip(self.moving, gradients, shapes)
        ]

    def _forward(self, rows: Array, sizes: Array, *weights: Array) -> list[Array]:
        start = f"{self.call.subject}: a device gives fn {len(rows)} rows and {len(sizes)} of the experts, but"
        fix = "let it take its sizes from its arguments."
        try:
            made = self.call.fn(list(weights), rows, sizes)
        except (TypeError, ValueError) as error:
            raise ShardingError(f"{start} that fails with {error!r}; {fix}") from error
        if made.shape != (len(rows), *self.call.row_shape):
            raise ShardingError(f"{start} it then gives {made.shape}; {fix}")
        return [made]

    def _backward(self, rows: Array, sizes: Array, cotangent: Array, *weights: Array) -> list[Array]:
        fn, primals = of_moving(self._forward, (rows, sizes, *weights), self.moving or ())
        return list(jax.vjp(fn, *primals)[1]([cotangent]))


def _on_each_shard(fn: Callable[..., list[Array]], weights: Sequence[Array], rest: Sequence[Array]) -> list[Any]:
    """`fn(*rest, *weights)` for each group and shard. The groups share the weights."""

    def types(of_rest: int, of_weights: int) -> list[Value]:
        return [Value(x.shape[of_rest:], x.dtype) for x in rest] + [
            Value(x.shape[of_weights:], x.dtype) for x in weights
        ]

    by_shard = import_function(jax.vmap(batchable(import_function(fn, types(2, 1)))), types(1, 0))
    return jax.vmap(batchable(by_shard), [0] * len(rest) + [None] * len(weights))(*rest, *weights)


def _replaced(spellings: dict[Op, _Spelling], op: Op, names: Renaming) -> list[Op]:
    if op not in spellings:
        return [op]
    block, spelling = import_function(spellings[op].run, op.inputs), spellings[op]
    pairs = math.prod(digit.size for digit in spelling.digits if digit.role == TOKEN) * op.inputs[1].shape[-1]
    if rounds.capacities(pairs, spelling.shards)[1:]:
        # Under even routing it does not run, and a microbatch need not wait for another's queues.
        next(loop for loop in reversed(block.ops) if loop.name == WHILE).params |= {"turns": 0, "masked": True}
    wide = copy.copy(op.site)
    wide.x64 = True
    for inner in block.walk():
        inner.site = wide if inner.site.x64 else op.site
    inside = dict(zip(block.params, op.inputs))
    ops = copy_ops(block.ops, inside)
    names.update(zip(op.outputs, renamed(block.results, inside)))
    return ops
