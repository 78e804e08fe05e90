"""Ops that cut, pad, join and shift dimensions at fixed places.

Equal parts of a dimension are a factor of their own, so fused q|k|v passes with no traffic. Any other
cut along a split dimension moves just the rows that change device.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from meshpar.annotate.trees import is_key
from meshpar.graph.evaluate import shift
from meshpar.graph.ir import SHIFT, Op
from meshpar.rules.padded_slicing import join_rows, pad_rows, slice_rows, split_rows
from meshpar.rules.registry import rule
from meshpar.rules.rule import Local, Product, Rule, every_dim
from meshpar.rules.shapes import moving
from meshpar.rules.windows import with_halo
from meshpar.spmd.halo import Rows, fetch_rows, window

_MOST_PARTS = 16
_WIDEST_EDGE = 8
_FEW_ROWS = 4
"""Rows that are fewer than their dimension's by this factor are replicated, so that no axis need divide them."""


def _in_parts(dim: int, size: int, part: int) -> Product:
    return Product(((None, size // part), (dim, part)))


def _is_one_part(start: int, length: int, size: int) -> bool:
    return 1 < length < size <= _MOST_PARTS * length and 0 <= start < size and not (start % length or size % length)


def _case(start: int, length: int, size: int, spaced: bool) -> str:
    """How `length` rows lie among `size`: as an *edge*, which is replicated; as one equal *part*; or as any *rows*."""
    if length == 1 < size:
        return "edge"
    if not spaced and _is_one_part(start, length, size):
        return "part"
    return "edge" if not spaced and 0 < length <= min(_WIDEST_EDGE, size // _FEW_ROWS) else "rows"


def _cutting(op: Op, operands: list[Any], results: list[Any], moved: Sequence[int], **facts: Any) -> Rule:
    facts["replicated" if is_key(op.outputs[0].dtype) else "exchanged"] = moved
    facts.setdefault("positional", moved)
    return moving(op, operands, results, by_rows=True, **facts)


def _slice_cases(op: Op) -> list[str]:
    strides = op.params["strides"] or [1] * len(op.inputs[0].shape)
    dims = zip(op.params["start_indices"], op.outputs[0].shape, op.inputs[0].shape, strides)
    return ["all" if length == size else _case(start, length, size, step > 1) for start, length, size, step in dims]


@rule("slice")
def _slice(op: Op) -> Rule:
    cases, old, new = _slice_cases(op), op.inputs[0].shape, op.outputs[0].shape
    operand = [_in_parts(dim, old[dim], new[dim]) if case == "part" else dim for dim, case in enumerate(cases)]
    result = [None if case == "edge" else dim for dim, case in enumerate(cases)]
    edges, moved = ([dim for dim, case in enumerate(cases) if case == kind] for kind in ("edge", "rows"))
    stepped = [dim for dim in edges if new[dim] == 1]
    facts = {"summed": edges, "stepped": stepped, "local": _slice_locally, "padded": slice_rows}
    return _cutting(op, [operand], [result], moved, positional=[*edges, *moved], **facts)


def _slice_locally(local: Local, x: Array) -> list[Array]:
    op, shape = local.op, local.shape()
    starts, strides = list(op.params["start_indices"]), op.params["strides"] or [1] * x.ndim
    for dim, case in enumerate(_slice_cases(op)):
        if case == "part":
            starts[dim] = starts[dim] // op.outputs[0].shape[dim] * shape[dim]
        elif case == "edge" and local.axes(dim):
            x, starts[dim] = rows_if_held(local, x, dim, jnp.int32(starts[dim]), shape[dim]), 0
        elif case == "rows" and local.axes(dim):
            step, length = shape[dim] * strides[dim], (shape[dim] - 1) * strides[dim] + 1
            x, starts[dim] = window(local.device, x, dim, local.axes(dim), starts[dim], step, length, 0), 0
    limits = [start + max((size - 1) * stride + 1, 0) for start, size, stride in zip(starts, shape, strides)]
    return [lax.slice(x, starts, limits, op.params["strides"])]


def rows_if_held(local: Local, x: Array, dim: int, start: Array, length: int) -> Array:
    """Global rows of the first operand, as a partial sum."""
    index, held = local.locate(start + lax.iota(start.dtype, length), dim)
    rows = lax.dynamic_index_in_dim(x, index[0], dim) if length == 1 else jnp.take(x, index, dim, mode="clip")
    return keep_if(lax.broadcast_in_dim(held, rows.shape, (dim,)), rows)


def _placed(local: Local, x: Array, dim: int, start: int, length: int, at: int, elsewhere: Array) -> Array:
    """The local rows of a result that has at row `at` `length` rows from `start` of a replicated or scalar `x`."""
    row = local.positions(dim) - np.int32(at)
    if x.ndim and x.shape[dim] > 1:
        x = jnp.take(x, row + start, dim, mode="clip")
    inside = lax.expand_dims((row >= 0) & (row < length), [d for d in range(len(local.shape())) if d != dim])
    return jnp.where(inside, x, elsewhere)


def keep_if(held: Array, x: Array) -> Array:
    """This device's share of a partial sum to which one device gives everything."""
    return jnp.where(held, x, lax.full_like(x, 0))


def _pad_cases(op: Op) -> list[str]:
    dims = zip(op.params["padding_config"], op.inputs[0].shape, op.outputs[0].shape)
    return [_case(edges[0], length, size, edges[2] > 0) if any(edges) else "all" for edges, length, size in dims]


@rule("pad")
def _pad(op: Op) -> Rule:
    cases, old, new = _pad_cases(op), op.inputs[0].shape, op.outputs[0].shape
    operand = [None if case == "edge" else dim for dim, case in enumerate(cases)]
    result = [_in_parts(dim, new[dim], old[dim]) if case == "part" else dim for dim, case in enumerate(cases)]
    moved = [dim for dim, case in enumerate(cases) if case == "rows"]
    positional = [dim for dim, case in enumerate(cases) if case in ("edge", "rows")]
    return _cutting(op, [operand, []], [result], moved, positional=positional, local=_pad_locally, padded=pad_rows)


def _pad_locally(local: Local, x: Array, fill: Array) -> list[Array]:
    op, shape, config = local.op, local.shape(), list(local.op.params["padding_config"])
    for dim, case in enumerate(_pad_cases(op)):
        low, high, interior = config[dim]
        if case == "part":
            config[dim] = (*(edge // op.inputs[0].shape[dim] * x.shape[dim] for edge in (low, high)), 0)
        elif case == "edge" and local.result_axes(dim):
            x, config[dim] = _placed(local, x, dim, 0, x.shape[dim], low, fill), (0, 0, 0)
        elif case == "rows" and local.axes(dim):
            x, edges = with_halo(local, x, dim, -low, shape[dim], shape[dim], interior + 1, fill)
            config[dim] = (*edges, interior)
    return [lax.pad(x, fill, config)]


def _parts_and_whole(op: Op, dim: int, parts: Sequence[Any], whole: Any) -> tuple[list[Any], list[Any], list[int]]:
    """Labels for the parts and for what they make up, and the dimensions along which rows change device."""
    dims, sizes = every_dim(whole), {part.shape[dim] for part in parts}
    if len(parts) == 1:
        return [dims], [dims], []
    if len(sizes) == 1 and min(sizes) > 1:
        return [dims] * len(parts), [[_in_parts(d, whole.shape[d], *sizes) if d == dim else d for d in dims]], []
    return [dims] * len(parts), [dims], [dim]


@rule("split")
def _split(op: Op) -> Rule:
    parts, whole, moved = _parts_and_whole(op, op.params["axis"], op.outputs, op.inputs[0])
    local = _split_exchanging if moved else _split_locally
    return _cutting(op, whole, parts, moved, local=local, padded=split_rows)


def _split_locally(local: Local, x: Array) -> list[Array]:
    dim = local.op.params["axis"]
    return local.op.bind(x, sizes=tuple(local.shape(i)[dim] for i in range(len(local.op.outputs))))


def _split_exchanging(local: Local, x: Array) -> list[Array]:
    dim, sizes = local.op.params["axis"], local.op.params["sizes"]
    if not local.axes(dim):
        return _split_locally(local, x)
    parts = [(int(sum(sizes[:i])), local.shape(i)[dim]) for i in range(len(sizes))]
    return [window(local.device, x, dim, local.axes(dim), start, length, length, 0) for start, length in parts]


@rule("concatenate")
def _concatenate(op: Op) -> Rule:
    parts, whole, moved = _parts_and_whole(op, op.params["dimension"], op.inputs, op.outputs[0])
    return _cutting(op, parts, whole, moved, local=_join_exchanging if moved else None, padded=join_rows)


@rule(SHIFT)
def _shift(op: Op) -> Rule:
    dim, operands = op.params["dimension"], [every_dim(value) for value in op.inputs]
    for labels, value in zip(operands, op.inputs):
        if labels and _FEW_ROWS * value.shape[dim] <= op.outputs[0].shape[dim]:
            labels[dim] = None
    return _cutting(op, operands, [every_dim(op.outputs[0])], [dim], local=_join_exchanging, padded=join_rows)


def _join_exchanging(local: Local, *operands: Array) -> list[Array]:
    op, dim, shape = local.op, local.op.params["dimension"], local.shape()
    pieces = op.params.get("pieces") or [(i, 0, value.shape[dim]) for i, value in enumerate(op.inputs)]
    axes, block = local.result_axes(dim), shape[dim]
    if not axes:
        return [shift(operands, dim, pieces, shape)]
    result, offset = jnp.zeros(shape, operands[0].dtype), 0
    wanted: dict[int, list[Rows]] = {}
    for index, start, length in pieces:
        if operands[index].ndim and local.axes(dim, index):
            for device in range(offset // block, -(-(offset + length) // block)):
                low, high = max(offset, device * block), min(offset + length, (device + 1) * block)
                wanted.setdefault(index, []).append(
                    Rows(device, start + low - offset, high - low, low - device * block)
                )
        else:
            result = _placed(local, operands[index], dim, start, length, offset, result)
        offset += length
    for index, rows in wanted.items():
        result = fetch_rows(local.device, operands[index], dim, axes, rows, result)
    return [result]
