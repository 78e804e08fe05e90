"""Matmuls and convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from meshpar.graph.ir import Op, Value
from meshpar.rules.elementwise import holds_partial_sums
from meshpar.rules.padded import Padded
from meshpar.rules.registry import rule
from meshpar.rules.rule import Local, Product, Rule, Unsupported, make_rule
from meshpar.rules.windows import high_padding, with_halo
from meshpar.spmd.device import holds


def _summed(op: Op, labels: list[Any]) -> dict[str, Any]:
    dtype = op.outputs[0].dtype
    # With an integer `preferred_element_type`, each part of a sum of floats would lose its fraction.
    truncates = jnp.issubdtype(dtype, jnp.integer) and any(jnp.issubdtype(v.dtype, jnp.inexact) for v in op.inputs)
    return {"replicated" if truncates or not holds_partial_sums(dtype) else "summed": labels}


def _work(flops: int) -> dict[str, Any]:
    """Splitting any factor of a contraction divides its work."""
    return {"heavy": True, "flops": lambda local: flops / local.ways} if flops else {}


def matmul_labels(op: Op, numbers: Any) -> tuple[list[list[Any]], list[Any], list[Any]]:
    """The labels of the two operands and of the result, and those that are summed."""
    contracted, batch = numbers
    operands, free = [], []
    for side, value in enumerate(op.inputs[:2]):
        labels: list[Any] = [(side, dim) for dim in range(len(value.shape))]
        for kind, dims in (("sum", contracted[side]), ("batch", batch[side])):
            for n, dim in enumerate(dims):
                labels[dim] = (kind, n)
        operands.append(labels)
        free += [label for label in labels if label[0] == side]
    result = [("batch", n) for n in range(len(batch[0]))] + free
    return operands, result, [("sum", n) for n in range(len(contracted[0]))]


def matmul_rule(op: Op, operands: list[list[Any]], result: list[Any], summed: list[Any], **facts: Any) -> Rule:
    columns = (size for size, label in zip(op.inputs[1].shape, operands[1]) if label and label[0] == 1)
    flops = 2 * math.prod(op.inputs[0].shape) * math.prod(columns)
    return make_rule(op, operands, [result], **_work(flops), **_summed(op, summed), **facts)


@rule("dot_general")
def _dot(op: Op) -> Rule:
    return matmul_rule(op, *matmul_labels(op, op.params["dimension_numbers"]), padded=_multiply_rows)


def _multiply_rows(padded: Padded, *operands: Value) -> list[Value]:
    return padded.bind(*padded.neutral([_with_zero(padded, x) for x in operands], 0))


def _with_zero(padded: Padded, x: Value) -> Value:
    """An operand in a type that can be masked. The matmul would widen it to the result's type anyway."""
    dtype = padded.op.outputs[0].dtype
    if holds(x.dtype, 0) or dtype not in (jnp.bfloat16, jnp.float32, jnp.float64):
        return x
    return padded.decompose(lambda x: x.astype(dtype), x)[0]


@rule("scaled_dot", "scaled_matmul", "scaled_matmul_wrapper")
def _scaled_dot(op: Op) -> Rule:
    """After the two operands come their scales: one for each block along the summed dimensions."""
    numbers = op.params["dimension_numbers"] if op.name == "scaled_dot" else (((2,), (2,)), ((0,), (0,)))
    operands, result, summed = matmul_labels(op, numbers)
    return matmul_rule(op, operands * 2, result, summed)


@rule("conv_general_dilated")
def _convolution(op: Op) -> Rule:
    (lhs, rhs), (out,), specs = op.inputs, op.outputs, op.params["dimension_numbers"]
    by_feature, by_batch = op.params["feature_group_count"], op.params["batch_group_count"]
    groups = by_feature * by_batch

    def grouped(label: str, size: int, count: int) -> Any:
        if count == 1:
            return label
        return Product((("group", count), (label, size // count))) if size > count else "group"

    features = grouped("out", out.shape[specs.out_spec[1]], groups)
    lhs_labels = [grouped("batch", lhs.shape[specs.lhs_spec[0]], by_batch)]
    lhs_labels.append(grouped("in", lhs.shape[specs.lhs_spec[1]], by_feature))
    rhs_labels, out_labels, summed = [features, "in"], ["batch", features], ["in"]
    spatial = range(len(lhs.shape) - 2)
    for n in spatial:
        # In a kernel's gradient the image-sized cotangent is the window, and the result is small.
        in_window = rhs.shape[specs.rhs_spec[2 + n]] > out.shape[specs.out_spec[2 + n]]
        lhs_labels.append(n)
        rhs_labels.append(n if in_window else None)
        out_labels.append(None if in_window else n)
        summed += [n] * in_window  # type: ignore[list-item]

    def ordered(labels: list[Any], spec: tuple[int, ...]) -> list[Any]:
        return [labels[spec.index(dim)] for dim in range(len(spec))]

    flops = 2 * math.prod(out.shape) * math.prod(rhs.shape[dim] for dim in specs.rhs_spec[1:])
    operands = [ordered(lhs_labels, specs.lhs_spec), ordered(rhs_labels, specs.rhs_spec)]
    results = [ordered(out_labels, specs.out_spec)]
    facts = {"local": _convolve, "padded": _convolve_rows, **_work(flops), **_summed(op, summed)}
    return make_rule(op, operands, results, exchanged=spatial, positional=spatial, **facts)


def _convolve(local: Local, lhs: Array, rhs: Array) -> list[Array]:
    params, specs = local.op.params, local.op.params["dimension_numbers"]
    padding = list(params["padding"])
    for n, dim in enumerate(specs.lhs_spec[2:]):
        if local.axes(dim):
            if not holds(lhs.dtype, 0):  # The rows beyond the edges are zeros.
                raise Unsupported
            outputs, taps = local.shape()[specs.out_spec[2 + n]], rhs.shape[specs.rhs_spec[2 + n]]
            stride, spacing = params["window_strides"][n], params["rhs_dilation"][n]
            step = taps * spacing if local.axes(specs.rhs_spec[2 + n], 1) else outputs * stride
            length = (outputs - 1) * stride + (taps - 1) * spacing + 1
            lhs, padding[n] = with_halo(local, lhs, dim, -padding[n][0], step, length, params["lhs_dilation"][n], 0)
    return local.op.bind(
        lhs, rhs, padding=tuple(padding), **group_counts(local.op, lhs.shape, rhs.shape, local.shape())
    )


def _convolve_rows(padded: Padded, lhs: Value, rhs: Value) -> list[Value]:
    params, specs, shape = padded.op.params, padded.op.params["dimension_numbers"], padded.shape()
    padding = list(params["padding"])
    for n, (low, _) in enumerate(padding):
        rows, taps, outputs = (sizes[spec[2 + n]] for sizes, spec in zip((lhs.shape, rhs.shape, shape), specs))
        window = (params[name][n] for name in ("window_strides", "lhs_dilation", "rhs_dilation"))
        padding[n] = (low, high_padding(rows, outputs, padding[n], taps, *window))
    counts = group_counts(padded.op, lhs.shape, rhs.shape, shape)
    # XLA may run groups as one convolution with zeros between them, and zero times NaN would cross to another group.
    zeroed = [
        padded.masked(x, i, 0, padded.dims(i) if counts else padded.combined(i)) for i, x in enumerate((lhs, rhs))
    ]
    return padded.bind(*zeroed, padding=tuple(padding), **counts)


def group_counts(op: Op, lhs: Sequence[int], rhs: Sequence[int], result: Sequence[int]) -> dict[str, int]:
    """The parameters of a convolution that change with these shapes."""
    specs = op.params["dimension_numbers"]
    counts = {
        "feature_group_count": lhs[specs.lhs_spec[1]] // rhs[specs.rhs_spec[1]],
        "batch_group_count": lhs[specs.lhs_spec[0]] // result[specs.out_spec[0]],
    }
    return {name: count for name, count in counts.items() if op.params[name] > 1}
