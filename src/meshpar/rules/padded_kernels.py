"""The padded form of a function with a rule.

Its code cannot be masked, and its gradient sums over rows. So padding repeats a real row, which keeps every
derivative as finite as that row's, and gets a cotangent of zero.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from meshpar import compat
from meshpar.annotate.kernel_call import Types
from meshpar.annotate.kernels import Kernel
from meshpar.annotate.notation import Factor, Factors
from meshpar.annotate.trees import on_raw_keys
from meshpar.graph.ir import Value
from meshpar.layout.extent import Extent
from meshpar.layout.grid import Shape
from meshpar.rules.padded import Padded
from meshpar.rules.rule import Unsupported


class OnRows(Kernel):
    """`inner`, with one more operand for each padded factor, which says where that has rows."""

    def __init__(self, inner: Kernel, padded: Sequence[Factor]) -> None:
        super().__init__(inner.source, [*inner.operands, *(((factor,),) for factor in padded)], inner.results)
        self._inner, self._names, self.derivative = inner, [factor.name for factor in padded], inner.derivative
        if saved := inner.saved:
            is_result = saved.position >= len(inner.operands)
            self.saved = saved._replace(position=saved.position + len(padded) * is_result)

    def run(self, operands: Sequence[Any], shapes: Sequence[Shape], saving: bool) -> list[Any]:
        inner = self._inner
        given, rows = list(operands[: len(inner.operands)]), dict(zip(self._names, operands[len(inner.operands) :]))
        for name, is_row in rows.items():
            for i, factors in enumerate(inner.operands):
                if (dim := _dim_of(name, factors)) is not None and i not in inner.opaque:
                    given[i] = on_raw_keys(partial(_filled, dim=dim, is_row=is_row, repeats=i < inner.known), given[i])
        results = inner.run(given, shapes, saving)
        for name, is_row in rows.items():  # A device that has only padding must add nothing.
            for i in (i for i, factors in enumerate(inner.results) if _dim_of(name, factors) is None):
                results[i] = jnp.where(is_row.any(), results[i], jnp.zeros_like(results[i]))
        return results


def _dim_of(name: Hashable, factors: Factors) -> int | None:
    return next((dim for dim, own in enumerate(factors) if own[0].name == name), None)


def _filled(x: Array, dim: int, is_row: Array, repeats: bool) -> Array:
    fill = jnp.zeros((), x.dtype)
    if repeats:
        fill = jnp.where(
            is_row.any(), lax.dynamic_index_in_dim(x, is_row.argmax(), dim, allow_negative_indices=False), fill
        )
    return jnp.where(lax.broadcast_in_dim(is_row, x.shape, (dim,)), x, fill)


def call_on_rows(padded: Padded, *operands: Value) -> list[Value]:
    kernel, types = padded.op.params["kernel"], padded.op.params["types"]
    tensors = zip((*kernel.operands, *kernel.results), (*padded.operands, *padded.results))
    extents = {dim[0].name: extent for dims, own in tensors for dim, extent in zip(dims, own) if extent.is_padded}
    rows = [padded.spell(partial(_is_row, extent))[0] for extent in extents.values()]
    kernel = OnRows(kernel, [Factor(name, extent.size) for name, extent in extents.items()])
    shapes = list(map(padded.shape, range(len(padded.results))))
    given = [compat.reshaped(aval, x.shape) for aval, x in zip(types.operands, operands)]
    given += [jax.core.ShapedArray(x.shape, np.bool) for x in rows]
    try:
        made = [aval.shape for aval in kernel.trace(given, shapes).out_avals]
    except Exception as error:  # It holds its sizes, and so runs at those.
        raise Unsupported from error
    if made != shapes:
        raise Unsupported
    types = Types(tuple(given), tuple(map(compat.reshaped, types.results, shapes)))
    return padded.bind(*operands, *rows, kernel=kernel, types=types)


def _is_row(extent: Extent) -> Array:
    return extent.read(lax.iota(np.int32, extent.size))[1]
