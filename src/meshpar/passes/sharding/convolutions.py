"""A convolution or a sum over windows, of some rows of its input or for some rows of its result."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from meshpar.graph.decompose import decomposed
from meshpar.graph.ir import Op, Value

_STEPS = {
    "conv_general_dilated": ("window_strides", "lhs_dilation", "rhs_dilation"),
    "reduce_window_sum": ("window_strides", "base_dilation", "window_dilation"),
}


def _spatial_dims(op: Op) -> list[Sequence[int]]:
    """Those of each operand and of the result."""
    if op.name == "reduce_window_sum":
        return [range(len(op.inputs[0].shape))] * 2
    return [spec[2:] for spec in op.params["dimension_numbers"]]


def spatial_index(op: Op, value: Value, dim: int) -> int | None:
    """Which spatial dimension `dim` is, if `op` is of these kinds, on floats, and `value` is its input or result."""
    if op.name not in _STEPS or value in op.inputs[1:] or not (op.inputs[0].nbytes and op.outputs[0].nbytes):
        return None
    dtype, spatial = op.outputs[0].dtype, _spatial_dims(op)[0 if value is op.inputs[0] else -1]
    return spatial.index(dim) if dim in spatial and jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 1 else None


class _Geometry:
    """Tap t of result j reads the place `j * stride + t * spacing`, and input i lies at `low + i * dilation`."""

    def __init__(self, op: Op, n: int) -> None:
        self._op, self._n, self.dims = op, n, [spatial[n] for spatial in _spatial_dims(op)]
        self.results = range(op.outputs[0].shape[self.dims[-1]])
        self._taps = range(op.inputs[1].shape[self.dims[1]] if op.inputs[1:] else op.params["window_dimensions"][n])

    def convolve(self, x: Any, first: int, kernel: Sequence[Any], results: range, narrow: bool) -> Any:
        """What `x`, the inputs from `first` on, adds to `results`, if any. `narrow` leaves out what does not meet."""
        params, n, wanted = self._op.params, self._n, results
        (stride, dilation, spacing), padding = (
            (params[key][n] for key in _STEPS[self._op.name]),
            list(params["padding"]),
        )
        inputs, taps, low = range(first, first + x.shape[self.dims[0]]), self._taps, padding[n][0]
        if narrow:
            lowest, highest = low + inputs[0] * dilation, low + inputs[-1] * dilation
            earliest, latest, reach = results[0] * stride, results[-1] * stride, taps[-1] * spacing
            inputs = _within(inputs, earliest - low, latest + reach - low, dilation)
            taps = _within(taps, lowest - latest, highest - earliest, spacing) if kernel else taps
            results = _within(results, lowest - reach, highest, stride)
            if not (inputs and taps and results):
                return None
            x = lax.slice_in_dim(x, inputs.start - first, inputs.stop - first, axis=self.dims[0])
            kernel = [lax.slice_in_dim(k, taps.start, taps.stop, axis=self.dims[1]) for k in kernel]
        padding[n] = (
            int(low + inputs[0] * dilation - results[0] * stride - taps[0] * spacing),
            int(results[-1] * stride + taps[-1] * spacing - low - inputs[-1] * dilation),
        )
        (part,), edges = self._op.bind(x, *kernel, padding=tuple(padding)), [(0, 0, 0)] * x.ndim
        edges[self.dims[-1]] = (results.start - wanted.start, wanted.stop - results.stop, 0)
        return part if results == wanted else lax.pad(part, np.zeros((), part.dtype), edges)


def _within(rows: range, low: int, high: int, step: int) -> range:
    """Those of `rows` that lie from `low` to `high`, at `step` apart."""
    return range(max(rows.start, -(-low // step)), min(rows.stop, high // step + 1))


def convolve_rows(op: Op, n: int, start: int, result: Value, narrow: bool) -> list[Op]:
    """Ops that give `result` the rows of `op`'s from `start`."""
    geometry = _Geometry(op, n)

    def rows(x: Any, *kernel: Any) -> Any:
        part = geometry.convolve(x, 0, kernel, range(start, start + result.shape[geometry.dims[-1]]), narrow)
        return lax.full(result.shape, 0, result.dtype) if part is None else part

    return decomposed(rows, op.inputs, result, op.site)


def convolve_parts(op: Op, n: int, parts: Sequence[Value], starts: Sequence[int]) -> list[Op]:
    """Ops for `op`, whose input is given as parts that begin at `starts`. It is the sum of what each part adds."""
    geometry, largest = _Geometry(op, n), max(part.shape for part in parts)

    def total(*arrays: Any) -> Any:
        kernel, results = arrays[len(parts) :], geometry.results
        added = (geometry.convolve(x, first, kernel, results, x.shape < largest) for x, first in zip(arrays, starts))
        first, *others = (term for term in added if term is not None)
        return sum(others, first)

    return decomposed(total, [*parts, *op.inputs[1:]], op.outputs[0], op.site)
