"""Finds what an expert function works out from `sizes`, and says it in a way that holds for any share of the rows.

A row's expert may be written in many ways:

    jnp.repeat(bias, sizes, total_repeat_length=len(rows))
    jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(rows)), side="right")
    (jnp.arange(len(rows))[:, None] >= jnp.cumsum(sizes)).sum(1)

Each does affine arithmetic on the sizes and the rows' positions, and then asks on which side of an expert's first row a
position lies. The answer depends on the row's expert alone, and so does all that follows from it. So it is a table,
which the same ops give when each expert has one row. A second run, on sizes and positions that are drawn at random,
tells which affine function a value is.
"""

import enum
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.lax import GatherScatterMode
from jax.sharding import AbstractMesh

from meshpar.graph.copying import rewrite
from meshpar.graph.dce import prune
from meshpar.graph.evaluate import constant
from meshpar.graph.ir import SCAN, Block, Op, Value
from meshpar.graph.ports import OUTSIDE, ports
from meshpar.graph.scan import Scan
from meshpar.independence.labels import Along, FactorLabels
from meshpar.independence.linearity import linear_operands
from meshpar.independence.resize import Resizing

SIZES, BY_EXPERT = "the sizes", "the expert's number"
OWN_INDEX, OWN_ONE_HOT = "the expert's index", "the expert's one-hot row"
"""Ops with no operands. The second is each row's entry of a `table`; the last two count among the experts at hand."""

_COMPARISONS = {"lt": 1, "ge": 1, "gt": -1, "le": -1}
"""Each asks whether its operands' difference, times this, is negative."""
_MOST_ITERATIONS = 64


class _Kind(enum.Enum):
    TABLE = enum.auto()
    """It depends at most on its row's expert."""
    AFFINE = enum.auto()
    """It is affine in the sizes and its row's position, with coefficients from a table."""
    STEPS = enum.auto()
    """It is zero but at the experts' first rows, so its running sum is a table."""


class _Known(NamedTuple):
    kind: _Kind
    single: np.ndarray
    """Its value when each expert has one row."""
    drawn: np.ndarray


class Numbering:
    """Rewrites the block, so that it reads `sizes` only through the ops above, or else for some other purpose."""

    def __init__(self, rows: FactorLabels, sizes: Value) -> None:
        self._rows, self._count = rows, sizes.shape[0]
        self._resizing = Resizing((rows, self._count))
        drawn = np.random.default_rng(0).integers(1, 2**30 // (self._count + 1), (2, self._count), sizes.dtype)
        self._sizes, self._positions = drawn
        self._starts = np.concatenate([[0], np.cumsum(self._sizes)])
        self._known = {sizes: _Known(_Kind.AFFINE, np.ones_like(self._sizes), self._sizes)}
        self._routed, self._data = {sizes}, set(rows.block.params) - {sizes}
        self.grouped: set[Op] = set()
        """These take each row to its own expert: a `ragged_dot`, a lookup, a one-hot matmul or a kernel."""
        self.strays: list[Op] = []
        """These read something else that comes from the sizes."""
        self.misled: list[Op] = []
        """These kernels are given an integer for each row that comes from the sizes, and is not its expert's index."""
        # The arrays are evaluated at once, on one device, though a step is being traced.
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.ensure_compile_time_eval():
            self._follow(rows.block)
        for block in rows.block.blocks():
            rewrite(block, lambda op, _: [*self._new_operands(op), op])
        prune(rows.block)

    def _follow(self, block: Block) -> None:
        for op in block.ops:
            if op.regions and not self._data.isdisjoint(op.inputs):
                self._enter(op)
                continue
            for marked in (self._data, self._routed):
                marked.update(() if marked.isdisjoint(op.inputs) else op.outputs)
            if self._is_routing(op.outputs[0]):
                self._evaluate_with_constants(op)

    def _enter(self, op: Op) -> None:
        """What a port hands on as it is stays what it was."""
        entering = [
            port for port in ports(op) if port.reads == ((OUTSIDE, port.reads[0].position),) and not port.stacked
        ]
        self._data.update(op.outputs, *(region.params for region in op.regions))
        for port in entering:
            self._hand_over(port.sources(op)[0], port.targets(op))
        for region in op.regions:
            self._follow(region)

    def _hand_over(self, source: Value, targets: Sequence[Value]) -> None:
        if source in self._data:
            return
        self._data.difference_update(targets)
        if source in self._routed:
            self._routed.update(targets)
        elif source.producer and np.issubdtype(_numpy_type(source), np.integer):
            self._evaluate_with_constants(source.producer)
        if known := self._read(source):
            self._known.update(dict.fromkeys(targets, known))

    def _is_routing(self, value: Value) -> bool:
        return value in self._routed and value not in self._data

    def _read(self, value: Value) -> _Known | None:
        if value.constant is not None and isinstance(value.dtype, np.dtype):
            return _table(constant(value))
        return self._known.get(value)

    def _evaluate_with_constants(self, last: Op) -> None:
        """Ops that read no argument are evaluated only if the sizes meet their results."""
        waiting, tried = [last], set[Op]()
        while waiting:
            makers = (x.producer for x in waiting[-1].inputs if x not in self._known and x not in self._routed)
            if untried := [maker for maker in makers if maker and maker not in tried]:
                waiting.append(untried[0])
                tried.add(untried[0])
            else:
                self._evaluate(waiting.pop())

    def _evaluate(self, op: Op) -> None:
        for value in op.outputs:
            self._known.pop(value, None)
        given = [known for value in op.inputs if (known := self._read(value))]
        if len(given) < len(op.inputs) or not all(map(self._is_small, op.outputs)) or op in self._rows.kernels:
            return
        if op.regions:
            self._evaluate_loop(op, given)
        elif op.name == "iota" and self._rows.of.get(op.outputs[0], Along(-1)).dim == op.params["dimension"]:
            (single,) = self._run(op, [])
            if _is_wide(op.outputs[0]):
                self._known[op.outputs[0]] = _Known(_Kind.AFFINE, single, self._positions[single])
        elif kind := self._kind(op, given):
            singles = self._run(op, [known.single for known in given])
            drawn = self._run(op, [known.drawn for known in given]) if kind is _Kind.AFFINE else singles
            self._known.update((x, _Known(kind, *pair)) for x, *pair in zip(op.outputs, singles, drawn))

    def _is_small(self, value: Value) -> bool:
        """A table may have an entry for each pair of experts, or a few. Larger values are made from it by their ops."""
        along = self._rows.of.get(value)
        is_plain = along is None or along.ways == value.shape[along.dim]
        entries = math.prod(self._resizing.shape(value))
        return isinstance(value.dtype, np.dtype) and is_plain and entries <= 4 * (self._count + 1) ** 2

    def _run(self, op: Op, operands: list[np.ndarray]) -> list[np.ndarray]:
        return list(map(np.asarray, self._resizing.apply(op, operands)))

    def _evaluate_loop(self, op: Op, given: list[_Known]) -> None:
        """A binary search is a short scan."""
        if op.name != SCAN or op in self._rows.obstacles:
            return
        scan = Scan(op)
        if scan.length > _MOST_ITERATIONS or scan.xs or scan.ys:
            return
        consts, carry = scan.split_inputs(given)[:2]
        for _ in range(scan.length):
            self._known.update(zip(scan.body.params, consts + carry))
            for inner in scan.body.ops:
                self._evaluate(inner)
            carry = [known for value in scan.body.results if (known := self._read(value))]
            if len(carry) < len(op.outputs):
                return
        self._known.update(zip(op.outputs, carry))

    def _kind(self, op: Op, given: list[_Known]) -> _Kind | None:
        kinds, along = [known.kind for known in given], self._rows.of.get(op.outputs[0])
        if along and op.name == "cumsum" and (op.params["axis"], op.params["reverse"]) == (along.dim, False):
            return _Kind.TABLE if kinds == [_Kind.STEPS] else None
        if along and op.name == "scatter-add" and kinds == [_Kind.TABLE, _Kind.AFFINE, _Kind.TABLE]:
            return _Kind.STEPS if self._marks_first_rows(op, *given[:2]) else None
        if op in self._rows.obstacles or op in self._rows.sums or _Kind.STEPS in kinds:
            return None
        if not (affine := {i for i, kind in enumerate(kinds) if kind is _Kind.AFFINE}):
            return _Kind.TABLE
        if op.name.removesuffix("_to") in _COMPARISONS:
            return _Kind.TABLE if self._compares_to_first_rows(op, *given) else None
        groups = (
            [(0,)] if op.name in ("convert_element_type", "gather") else linear_operands(op, self._rows.rule_of(op))
        )
        return _Kind.AFFINE if all(map(_is_wide, op.outputs)) and any(map(affine.issubset, groups)) else None

    def _is_start(self, single: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        """Where an affine value is the first row of some expert, or one past the last row."""
        return (single >= 0) & (single <= self._count) & (self._starts.take(single, mode="clip") == drawn)

    def _marks_first_rows(self, scatter: Op, base: _Known, indices: _Known) -> bool:
        numbers, labelled = scatter.params["dimension_numbers"], self._rows.of
        is_plain = (
            numbers.scatter_dims_to_operand_dims == numbers.inserted_window_dims == (labelled[scatter.outputs[0]].dim,)
        )
        is_plain &= scatter.params["mode"] == GatherScatterMode.FILL_OR_DROP and scatter.inputs[1] not in labelled
        return is_plain and not base.single.any() and bool(self._is_start(indices.single, indices.drawn).all())

    def _compares_to_first_rows(self, op: Op, a: _Known, b: _Known) -> bool:
        """The comparison is whether a difference is negative. That must be so on one side of a first row, or never."""
        sign = _COMPARISONS[op.name.removesuffix("_to")]
        single, drawn = (sign * (x.astype(np.int64) - y) for x, y in ((a.single, b.single), (a.drawn, b.drawn)))
        is_sound = (single == drawn) | self._is_start(single, drawn)
        if along := self._rows.of.get(op.outputs[0]):
            expert = np.expand_dims(np.arange(self._count), tuple(range(1, single.ndim - along.dim)))
            position = self._positions[expert]
            is_sound |= self._is_start(expert - single, position - drawn)
            is_sound |= self._is_start(expert + single + 1, position + drawn + 1)
        return bool(is_sound.all())

    def _new_operands(self, op: Op) -> Iterator[Op]:
        """Gives `op` other operands in place of those that come from the sizes, and yields the ops that make them."""
        if all(map(self._is_routing, op.outputs)):
            return
        for i, value in enumerate(op.inputs):
            if not self._is_routing(value):
                continue
            if op in self._rows.kernels and np.issubdtype(_numpy_type(value), np.integer):
                # The integers that tell a kernel of the groups are a part of it.
                if value in self._rows.of and not self._is_own_index(value):
                    self.misled.append(op)
                op.inputs[i] = Value((), np.dtype(bool), True)
                self.grouped.add(op)
            elif made := self._in_place_of(op, i):
                op.inputs[i] = made.outputs[0]
                yield made
            else:
                self.strays.append(op)

    def _is_own_index(self, value: Value) -> bool:
        known = self._known.get(value)
        return bool(known and known.kind is _Kind.TABLE and known.single.ravel().tolist() == [*range(self._count)])

    def _in_place_of(self, reader: Op, position: int) -> Op | None:
        value = reader.inputs[position]
        known, along = self._known.get(value), self._rows.of.get(value)
        if known and reader.name == "ragged_dot_general" and position == 2 and np.array_equal(known.drawn, self._sizes):
            self.grouped.add(reader)
            return Op(SIZES, [], [value.like()], {}, reader.site)
        if not (known and along and known.kind is _Kind.TABLE):
            return None
        if position == 1 and self._looks_up_own_expert(reader, known.single):
            self.grouped.add(reader)
            return Op(OWN_INDEX, [], [value.like()], {}, reader.site)
        if reader.name == "dot_general" and along.dim == 0 and np.array_equal(known.single, np.eye(self._count)):
            self.grouped.add(reader)
            return Op(OWN_ONE_HOT, [], [value.like()], {}, reader.site)
        return Op(BY_EXPERT, [], [value.like()], {"table": known.single, "dimension": along.dim}, reader.site)

    def _looks_up_own_expert(self, op: Op, indices: np.ndarray) -> bool:
        """Under `vmap`, `w[e]` also gives a start of zero in each further dimension."""
        if op.name not in ("gather", "scatter-add") or indices.ndim != 2 or indices[:, 1:].any():
            return False
        if indices[:, :1].tolist() != [[i] for i in range(self._count)]:
            return False
        rule, dim = self._rows.rule_of(op), op.params["dimension_numbers"][2][0]
        return op.inputs[0].shape[dim] == self._count and rule.operands[0][dim][0] in rule.positional


def _table(x: Any) -> _Known:
    return _Known(_Kind.TABLE, np.asarray(x), np.asarray(x))


def _numpy_type(value: Value) -> Any:
    return value.dtype if isinstance(value.dtype, np.dtype) else np.void


def _is_wide(value: Value) -> bool:
    """Whether it can hold the difference of any two positions."""
    return value.dtype.kind == "i" and value.dtype.itemsize >= 4
