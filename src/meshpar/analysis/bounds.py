"""Evaluates indices while planning: the least and the greatest value that each element can have.

Where an index depends on no input, the two are equal. Where it does, they may still tell enough:

    chosen = top_k(scores, 4)[1]       [0, 0, 0] to [3, 3, 3]
    4 * arange(3) + chosen             [0, 4, 8] to [3, 7, 11]

A float's bounds allow for any way in which a device may round it. All of this runs in NumPy, on float64.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshpar.analysis.folding import OF_INTEGERS, REARRANGING
from meshpar.graph.ir import ANNOTATION, Op, Value

_MOST_ELEMENTS, _DEEPEST = 2**22, 64
_LARGEST, _ULPS = 2.0**40, 4
"""Integers up to the first are exact in float64, with room to divide. A device's float is off by at most the second."""


class Interval(NamedTuple):
    """The arrays have the value's rank, and size 1 along dimensions that it is only repeated along."""

    low: np.ndarray
    high: np.ndarray
    """This is `low` itself if the value is known."""
    counts_along: int | None = None
    """The value is 0, 1, 2, ... along this dimension, even if that is too long to be written out."""

    @property
    def ends(self) -> list[np.ndarray]:
        return [self.low] if self.is_known else [self.low, self.high]

    @property
    def is_known(self) -> bool:
        return self.low is self.high

    def column(self, n: int) -> "Interval":
        return _hull([end[..., n : n + 1] if end.shape[-1] > 1 else end for end in (self.low, self.high)])


def _bitwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: function(a.astype(np.int64), b.astype(np.int64))


_MONOTONE: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "sign": np.sign},
    **{"max": np.maximum, "min": np.minimum, "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high)},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"floor": np.floor, "ceil": np.ceil, "convert_element_type": np.asarray},
}
"""Each is monotone in each operand, so its extremes lie at the corners. A divisor must keep its sign."""
_NOT_MONOTONE: dict[str, Callable[..., Any]] = {
    **{"and": _bitwise(np.bitwise_and), "or": _bitwise(np.bitwise_or), "xor": _bitwise(np.bitwise_xor)},
    **{"rem": np.fmod, "abs": np.abs},
}
"""These need known operands."""
_SHIFTS = {"shift_left": 1, "shift_right_logical": -1, "shift_right_arithmetic": -1}
_ELEMENTWISE = {*_MONOTONE, *_NOT_MONOTONE, *_SHIFTS, "eq", "ne", "round", "select_n"}


class Evaluator:
    def __init__(self, outer: Mapping[Value, Value]) -> None:
        """`outer` has what the parameters of regions stand for."""
        self._outer = outer
        self._found: dict[Value, Interval | None] = {}

    def of(self, value: Value, depth: int = _DEEPEST) -> Interval | None:
        """None says that nothing is known. An integer is at least within its type."""
        value = self._outer.get(value, value)
        if value not in self._found:
            is_number = isinstance(value.dtype, np.dtype) and value.dtype.kind in "biuf" and value.nbytes
            with np.errstate(all="ignore"):
                found = self._evaluated(value, depth - 1) if is_number and depth else None
            self._found[value] = found or (_whole_type(value) if is_number else None)
        return self._found[value]

    def _evaluated(self, value: Value, depth: int) -> Interval | None:
        op = value.producer
        if value.fill is not None:
            return _typed(_between(value, value.fill, value.fill), value)
        if op is None:
            if value.constant is None or math.prod(value.shape) > _MOST_ELEMENTS:
                return None
            return _typed(_hull([np.asarray(value.constant, value.dtype)]), value)
        if op.name == "iota":
            return _count(value, op.params["dimension"])
        if op.name in ("argmax", "argmin") or (op.name == "top_k" and value is op.outputs[1]):
            (dim,) = op.params.get("axes") or [op.params.get("axis", -1)]
            return _typed(_between(value, 0, op.inputs[0].shape[dim] - 1), value)
        if op.name in OF_INTEGERS and (folded := self._folded(op, depth)):
            return folded
        if op.name == "sort":
            given, dim = self.of(op.inputs[op.outputs.index(value)], depth), op.params["dimension"]
            return given and Interval(given.low.min(dim, keepdims=True), given.high.max(dim, keepdims=True))
        if op.name == "select_n":
            return self._selected(op, depth)
        if op.name not in _ELEMENTWISE and op.name not in (*REARRANGING, ANNOTATION, "broadcast_in_dim"):
            return None
        operands = list(itertools.takewhile(bool, (self.of(operand, depth) for operand in op.inputs)))
        apply: Any = _elementwise if op.name in _ELEMENTWISE else _rearranged
        return apply(op, operands) if len(operands) == len(op.inputs) else None

    def _folded(self, op: Op, depth: int) -> Interval | None:
        arrays = []
        for x in op.inputs:
            is_small = isinstance(x.dtype, np.dtype) and x.dtype.kind in "iu" and math.prod(x.shape) <= _MOST_ELEMENTS
            if is_small and not x.nbytes and op.name == "gather":  # A gather that is all batch has no indices.
                arrays.append(np.zeros(x.shape))
            elif is_small and (bounds := self.of(x, depth)) and bounds.is_known:
                arrays.append(np.broadcast_to(bounds.low, x.shape))
            else:
                return None
        is_exact = all(np.abs(x).sum() <= _LARGEST for x in arrays)
        result = OF_INTEGERS[op.name](op, *arrays) if is_exact else None
        return None if result is None else _typed(_hull([result]), op.outputs[0])

    def _selected(self, op: Op, depth: int) -> Interval | None:
        (result,), (which, *cases) = op.outputs, op.inputs
        test = self.of(which, depth)
        if test is None or test.low.min() < 0 or test.high.max() >= len(cases):
            return None
        if (first := int(test.low.min())) == test.high.max():
            return self.of(cases[first], depth)
        if not test.is_known and (found := self._by_sign(op, depth)):
            return found
        given = [bounds for case in cases if (bounds := self.of(case, depth))]
        if len(given) < len(cases) or not _is_small([test, *given]):
            return None
        possible = [(test.low <= i) & (i <= test.high) for i in range(len(cases))]
        low = functools.reduce(np.minimum, (np.where(may, case.low, np.inf) for may, case in zip(possible, given)))
        high = functools.reduce(np.maximum, (np.where(may, case.high, -np.inf) for may, case in zip(possible, given)))
        return _typed(_hull([low, high]), result)

    def _by_sign(self, op: Op, depth: int) -> Interval | None:
        """`//`, `%` and the wrap of a negative index correct a value by its sign, so each sign is taken in turn."""
        (result,), maker = op.outputs, op.inputs[1].producer
        root = maker.inputs[0] if maker and maker.name == "div" else op.inputs[1]
        given = self.of(root, depth) if root.dtype.kind == "i" and root.shape == result.shape else None
        if given is None or given.is_known:
            return None
        ends: list[np.ndarray] = []
        for least, most in ((-np.inf, -1), (0, 0), (1, np.inf)):
            if given.low.min() <= most and given.high.max() >= least:
                part = _hull([np.clip(end, least, most) for end in given.ends])
                if (found := _Assuming(self, root, part).of(result, depth)) is None:
                    return None
                ends += found.ends
        return _hull(ends)


class _Assuming(Evaluator):
    """Evaluates with other bounds on one value. They hold element by element, so only through elementwise ops."""

    def __init__(self, plain: Evaluator, value: Value, bounds: Interval) -> None:
        super().__init__({})
        self._plain, self._found[value] = plain, bounds

    def _evaluated(self, value: Value, depth: int) -> Interval | None:
        op = value.producer
        is_near = op and op.name in _ELEMENTWISE and (op.name != "select_n" or len(self._found) == 1)
        return super()._evaluated(value, depth) if is_near else self._plain.of(value, depth)

    def _by_sign(self, op: Op, depth: int) -> None:
        return None


def _hull(arrays: Sequence[Any]) -> Interval:
    low, high = (np.asarray(functools.reduce(extreme, arrays), np.float64) for extreme in (np.minimum, np.maximum))
    return Interval(low, low if len(arrays) == 1 or np.array_equal(low, high) else high)


def _between(value: Value, low: float, high: float) -> Interval:
    return _hull([np.full([1] * len(value.shape), float(end)) for end in (low, high)])


def _whole_type(value: Value) -> Interval | None:
    return None if value.dtype.kind == "f" else _between(value, *_limits(value.dtype))


def _limits(dtype: np.dtype) -> tuple[float, float]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _typed(bounds: Interval, value: Value) -> Interval | None:
    """None if an element might overflow, be NaN, or be flushed to zero."""
    if value.dtype.kind == "f":
        info, sizes = np.finfo(value.dtype), [np.abs(end) for end in bounds.ends]
        most = min(float(info.max), _LARGEST)
        return bounds if all(((size == 0) | ((info.tiny <= size) & (size <= most))).all() for size in sizes) else None
    least, most = _limits(value.dtype)
    return bounds if max(least, -_LARGEST) <= bounds.low.min() and bounds.high.max() <= min(most, _LARGEST) else None


def _is_small(operands: Sequence[Interval]) -> bool:
    return math.prod(np.broadcast_shapes(*(end.shape for bounds in operands for end in bounds.ends))) <= _MOST_ELEMENTS


def _count(value: Value, dim: int) -> Interval | None:
    size = value.shape[dim]
    if size > (2 ** np.finfo(value.dtype).nmant if value.dtype.kind == "f" else _limits(value.dtype)[1]):
        return None
    if size > _MOST_ELEMENTS:
        return _between(value, 0, size - 1)._replace(counts_along=dim)
    rows = np.arange(size, dtype=np.float64).reshape([size if d == dim else 1 for d in range(len(value.shape))])
    return Interval(rows, rows, dim)


def _rearranged(op: Op, operands: Sequence[Interval]) -> Interval | None:
    (result,), (first, *others) = op.outputs, operands
    if op.name == ANNOTATION:
        return first
    if op.name == "broadcast_in_dim":
        dims = list(op.params["broadcast_dimensions"])
        new = [dim for dim in range(len(result.shape)) if dim not in dims]
        low, high = (np.expand_dims(end.transpose(np.argsort(dims)), new) for end in first[:2])
        old = first.counts_along
        along = dims[old] if old is not None and op.inputs[0].shape[old] == result.shape[dims[old]] else None
        return Interval(low, low if first.is_known else high, along)
    if not others and first.low.size == first.high.size == 1:
        return _between(result, first.low.item(), first.high.item())
    if math.prod(result.shape) > _MOST_ELEMENTS:
        return None
    sides = (0,) if all(bounds.is_known for bounds in operands) else (0, -1)
    whole = ([np.broadcast_to(b.ends[side], x.shape) for b, x in zip(operands, op.inputs)] for side in sides)
    return _hull([REARRANGING[op.name](op, *arrays) for arrays in whole])


def _elementwise(op: Op, operands: Sequence[Interval]) -> Interval | None:
    (result,), name, kind, last = op.outputs, op.name, op.inputs[-1].dtype.kind, operands[-1]
    if not _is_small(operands) or (name in ("div", "rem") and not (last.low * last.high > 0).all()):
        return None
    if name == "convert_element_type" and kind != "f" and result.dtype.kind in "iu":
        return _typed(last, result)
    if name in ("eq", "ne"):
        a, b = operands
        surely, maybe = (a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (b.low <= a.high)
        is_exact = max(np.abs(end).max() for end in (*a.ends, *b.ends)) <= _LARGEST
        return _hull([surely, maybe] if name == "eq" else [~maybe, ~surely]) if is_exact else None
    corners = list(itertools.product(*(bounds.ends for bounds in operands)))
    if name in _SHIFTS:
        is_plain = operands[0].low.min() >= 0 and last.low.min() >= 0 and last.high.max() < 8 * result.dtype.itemsize
        ends = [np.floor(x * 2.0 ** (_SHIFTS[name] * places)) for x, places in corners] if is_plain else []
    elif name == "round":  # A tie may go either way.
        ends = [np.ceil(last.low - 0.5), np.floor(last.high + 0.5)]
    elif name == "rem" and kind != "f" and len(corners) > 1:
        most = np.maximum(-last.low, last.high) - 1
        ends = [np.clip(operands[0].low, -most, 0), np.clip(operands[0].high, 0, most)]
    elif name in _NOT_MONOTONE:  # On booleans, `and` and `or` are monotone.
        is_exact = (len(corners) == 1 and kind != "f") or (kind == "b" and name != "xor")
        ends = [_NOT_MONOTONE[name](*corner) for corner in corners] if is_exact else []
    elif name == "convert_element_type" and result.dtype.kind == "b":
        ends = [last.low != 0] if last.is_known else []
    else:
        ends = [np.asarray(_MONOTONE[name](*corner), np.float64) for corner in corners]
    if not ends:
        return None
    if result.dtype.kind == "f":
        return _typed(_rounded(op, operands, _hull(ends)), result)
    return _typed(_hull([np.trunc(end) for end in ends] if name in ("div", "convert_element_type") else ends), result)


def _rounded(op: Op, operands: Sequence[Interval], exact: Interval) -> Interval:
    """A result that needs no rounding is the same everywhere, unless XLA divides by multiplying with a reciprocal."""
    dtype = op.outputs[0].dtype
    narrow = dtype if dtype.itemsize < 8 else np.float32  # With these, float64's own arithmetic loses nothing.
    fits = all(np.array_equal(end.astype(narrow), end) for bounds in (exact, *operands) for end in bounds.ends)
    is_plain = op.name != "div" or (np.abs(np.frexp(operands[1].low)[0]) == 0.5).all()
    if op.name in ("floor", "ceil", "round", "sign") or (
        fits and is_plain and all(bounds.is_known for bounds in operands)
    ):
        return exact
    # XLA may regroup a sum, so its error goes by the size of the terms.
    terms = operands if op.name in ("add", "sub") else [exact]
    error = _ULPS * float(np.finfo(dtype).eps) * sum(np.maximum(-bounds.low, bounds.high) for bounds in terms)
    return _hull([exact.low - error, exact.high + error])
