"""A convolution of some rows of its input, or for some rows of its result, along one spatial dimension."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from meshpar.graph.ir import Op, Value
from meshpar.graph.spelling import spelled


def spatial_index(op: Op, value: Value, dim: int) -> int | None:
    """Which spatial dimension `dim` is, if `op` is a convolution of floats and `value` its input or result."""
    if op.name != "conv_general_dilated" or value is op.inputs[1] or not (op.inputs[0].nbytes and op.outputs[0].nbytes):
        return None
    dtype, specs = op.outputs[0].dtype, op.params["dimension_numbers"]
    spatial = (specs.lhs_spec if value is op.inputs[0] else specs.out_spec)[2:]
    return spatial.index(dim) if dim in spatial and jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 1 else None


class _Geometry:
    """Tap t of result j reads the place `j * stride + t * spacing`, and input i lies at `low + i * dilation`."""

    def __init__(self, op: Op, n: int) -> None:
        self.op, self.n, params = op, n, op.params
        self.dims = [spec[2 + n] for spec in params["dimension_numbers"]]
        self.inputs, self.taps, self.results = (range(x.shape[d]) for x, d in zip((*op.inputs, *op.outputs), self.dims))
        self.stride, self.dilation, self.spacing = (params[key][n] for key in _STEPS)
        self.low = params["padding"][n][0]

    def convolve(self, x: Any, first: int, kernel: Any, results: range, narrow: bool) -> tuple[Any, range]:
        """What `x`, the inputs from `first` on, adds to `results`. With `narrow`, only what meets is computed."""
        inputs, taps = range(first, first + x.shape[self.dims[0]]), self.taps
        if narrow:
            low, high = self.low + inputs[0] * self.dilation, self.low + inputs[-1] * self.dilation
            earliest, latest, reach = results[0] * self.stride, results[-1] * self.stride, taps[-1] * self.spacing
            inputs = _within(inputs, earliest - self.low, latest + reach - self.low, self.dilation)
            taps = _within(taps, low - latest, high - earliest, self.spacing)
            results = _within(results, low - reach, high, self.stride)
            if not (inputs and taps and results):
                return None, range(0)
            x = lax.slice_in_dim(x, inputs.start - first, inputs.stop - first, axis=self.dims[0])
            kernel = lax.slice_in_dim(kernel, taps.start, taps.stop, axis=self.dims[1])
        padding = list(self.op.params["padding"])
        padding[self.n] = (
            int(self.low + inputs[0] * self.dilation - results[0] * self.stride - taps[0] * self.spacing),
            int(results[-1] * self.stride + taps[-1] * self.spacing - self.low - inputs[-1] * self.dilation),
        )
        return self.op.bind(x, kernel, padding=tuple(padding))[0], results

    def placed(self, part: Any, rows: range, among: range) -> Any:
        edges = [
            (rows.start - among.start, among.stop - rows.stop, 0) if d == self.dims[2] else (0, 0, 0)
            for d in range(part.ndim)
        ]
        return part if rows == among else lax.pad(part, np.zeros((), part.dtype), edges)


_STEPS = ("window_strides", "lhs_dilation", "rhs_dilation")


def _within(rows: range, low: int, high: int, step: int) -> range:
    """Those of `rows` that lie from `low` to `high`, at `step` apart."""
    return range(max(rows.start, -(-low // step)), min(rows.stop, high // step + 1))


def convolve_rows(op: Op, n: int, start: int, result: Value, narrow: bool) -> list[Op]:
    """Ops that give `result` the rows of `op`'s from `start`."""
    geometry = _Geometry(op, n)
    wanted = range(start, start + result.shape[geometry.dims[2]])

    def rows(x: Any, kernel: Any) -> Any:
        part, made = geometry.convolve(x, 0, kernel, wanted, narrow)
        return geometry.placed(part, made, wanted) if made else lax.full(result.shape, 0, result.dtype)

    return spelled(rows, op.inputs, result, op.site)


def convolve_parts(op: Op, n: int, parts: Sequence[tuple[Value, int]]) -> list[Op]:
    """Ops for `op`, whose input is given as parts and their first rows. It is the sum of what each part adds."""
    geometry, largest = _Geometry(op, n), max(part.nbytes for part, _ in parts)

    def total(kernel: Any, *arrays: Any) -> Any:
        terms = []
        for x, (part, first) in zip(arrays, parts):
            term, made = geometry.convolve(x, first, kernel, geometry.results, part.nbytes < largest)
            terms += [geometry.placed(term, made, geometry.results)] if made else []
        return sum(terms[1:], terms[0])

    return spelled(total, [op.inputs[1], *(part for part, _ in parts)], op.outputs[0], op.site)
