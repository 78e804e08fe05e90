"""Pooling and its gradients. Along a split dimension they exchange only their edges."""

from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from meshpar.graph.ir import Op, Value
from meshpar.layout.layout import Partial
from meshpar.rules.padded import Padded
from meshpar.rules.registry import rule
from meshpar.rules.rule import Local, Rule, Unsupported, every_dim, make_rule
from meshpar.spmd.device import identity
from meshpar.spmd.halo import window

_POOLS = {f"reduce_window_{how}": how for how in Partial}
_SIZES = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")


def with_halo(
    local: Local, x: Array, dim: int, start: int, step: int, length: int, dilation: int, fill: Any
) -> tuple[Array, tuple[int, int]]:
    """Rows, and padding for them, that once dilated are the `length` from `start + device * step` of dilated `x`."""
    first, last = -(-start // dilation), (start + length - 1) // dilation
    if step % dilation or last < first:
        raise Unsupported
    rows = window(local.device, x, dim, local.axes(dim), first, step // dilation, last - first + 1, fill)
    return rows, (first * dilation - start, start + length - 1 - last * dilation)


def high_padding(
    rows: int, outputs: int, edges: tuple[int, int], taps: int, stride: int = 1, dilation: int = 1, spacing: int = 1
) -> int:
    """The padding after `rows` that gives `outputs` windows, as near to that in `edges` as can be."""
    if not (rows and outputs and taps):
        return edges[1]
    least = (outputs - 1) * stride + (taps - 1) * spacing - (rows - 1) * dilation - edges[0]
    return min(max(edges[1], least), least + stride - 1)


def _edges(op: Op, operand: Value, windows: Sequence[int]) -> tuple[tuple[int, int], ...]:
    sizes = zip(
        operand.shape, windows, op.params["padding"], *(op.params[name] for name in _SIZES if name in op.params)
    )
    return tuple((edges[0], high_padding(rows, outputs, edges, *window)) for rows, outputs, edges, *window in sizes)


def _moving_dims(op: Op) -> list[int]:
    sizes = [op.params[name] for name in _SIZES if name in op.params]
    return [d for d, edges in enumerate(op.params["padding"]) if any(edges) or any(size[d] != 1 for size in sizes)]


def _selected(op: Op) -> Partial:
    return Partial.MAX if op.params["select_prim"] is lax.ge_p else Partial.MIN


def _reductions(op: Op) -> list[Partial]:
    """For each operand, the reduction whose identity stands for rows that are not there."""
    return [_POOLS[op.name]] if op.name in _POOLS else [Partial.SUM, _selected(op)]


def _on_identities(padded: Padded, operands: Sequence[Value]) -> list[Value]:
    fills = (identity(how, x.dtype) for how, x in zip(_reductions(padded.op), operands))
    return [padded.masked(x, i, fill, padded.combined(i)) for i, (x, fill) in enumerate(zip(operands, fills))]


def _windowed(op: Op, **forms: Any) -> Rule:
    dims, moved = every_dim(op.outputs[0]), _moving_dims(op)
    return make_rule(op, [dims] * len(op.inputs), [dims], exchanged=moved, positional=moved, **forms)


@rule(*_POOLS, "select_and_gather_add")
def _pool(op: Op) -> Rule:
    return _windowed(op, local=_pool_locally, padded=_pool_rows)


def _pool_rows(padded: Padded, *operands: Value) -> list[Value]:
    return padded.bind(*_on_identities(padded, operands), padding=_edges(padded.op, operands[0], padded.shape()))


def _pool_locally(local: Local, *operands: Array) -> list[Array]:
    op, padding, reductions = local.op, list(local.op.params["padding"]), _reductions(local.op)
    for dim in filter(local.axes, _moving_dims(op)):
        taps, stride, dilation, spacing = (op.params[name][dim] for name in _SIZES)
        outputs = local.shape()[dim]
        reach = (-padding[dim][0], outputs * stride, (outputs - 1) * stride + (taps - 1) * spacing + 1, dilation)
        widened = [with_halo(local, x, dim, *reach, identity(how, x.dtype)) for x, how in zip(operands, reductions)]
        operands, padding[dim] = tuple(x for x, _ in widened), widened[0][1]
    return op.bind(*operands, padding=tuple(padding))


@rule("select_and_scatter_add")
def _unpool(op: Op) -> Rule:
    return _windowed(op, local=_unpool_locally, padded=_unpool_rows)


def _unpool_rows(padded: Padded, source: Value, operand: Value) -> list[Value]:
    edges = _edges(padded.op, operand, source.shape)
    if any(high < 0 for _, high in edges):
        raise Unsupported
    return padded.bind(*_on_identities(padded, [source, operand]), padding=edges)


def _unpool_locally(local: Local, source: Array, operand: Array) -> list[Array]:
    """Redoes every window that overlaps this device's block, then crops to the block."""
    op, padding, starts = local.op, list(local.op.params["padding"]), [0] * operand.ndim
    for dim in filter(local.axes, _moving_dims(op)):
        taps, stride, low = op.params["window_dimensions"][dim], op.params["window_strides"][dim], padding[dim][0]
        block, axes = operand.shape[dim], local.axes(dim)
        if block != source.shape[dim] * stride:
            raise Unsupported
        first = min(-(-(low - taps + 1) // stride), low // stride)
        count = max((block - 1 + low) // stride, -(-(block + low - taps) // stride)) - first + 1
        source = window(local.device, source, dim, axes, first, source.shape[dim], count, 0)
        start, fill = first * stride - low, identity(_selected(op), operand.dtype)
        operand = window(local.device, operand, dim, axes, start, block, (count - 1) * stride + taps, fill)
        padding[dim], starts[dim] = (0, 0), -start
    (result,) = op.bind(source, operand, padding=tuple(padding))
    return [lax.slice(result, starts, [start + size for start, size in zip(starts, local.shape())])]


@rule("reduce_window", "select_and_scatter")
def _general_window(op: Op) -> Rule:
    """The identity of the user's function is not known, so only dimensions that no window crosses are split."""
    return make_rule(op, [*map(every_dim, op.inputs)], [*map(every_dim, op.outputs)], replicated=_moving_dims(op))
