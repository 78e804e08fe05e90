"""The padded form of a kernel.

Its code cannot be masked, and its gradient sums over rows. So padding repeats a real row, which keeps every derivative
as finite as that row's, and gets a cotangent of zero. A device or microbatch that has no real row skips the call.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad

from meshpar import compat
from meshpar.annotate.trees import on_raw_keys
from meshpar.errors import ShardingError
from meshpar.graph.ir import Value
from meshpar.layout.extent import Extent
from meshpar.layout.grid import Shape
from meshpar.rules.padded import Padded
from meshpar.rules.rule import Unsupported
from meshpar.user_rules.call import Types
from meshpar.user_rules.checks import Checks, Portion
from meshpar.user_rules.kernel import Kernel
from meshpar.user_rules.notation import Factor, Factors


class OnRows(Kernel):
    """`inner`, with one more operand for each padded factor, which says where that has rows."""

    def __init__(self, inner: Kernel, extents: Mapping[Any, Extent]) -> None:
        rows = [((Factor(name, extent.size),),) for name, extent in extents.items()]
        super().__init__(inner.source, [*inner.operands, *rows], inner.results)
        self.inner, self.extents, self.derivative = inner, extents, inner.derivative
        if saved := inner.saved:
            is_result = saved.position >= len(inner.operands)
            self.saved = saved._replace(position=saved.position + (len(rows) if is_result else 0))

    def run(self, operands: Sequence[Any], shapes: Sequence[Shape], saving: bool) -> list[Any]:
        inner = self.inner
        given, rows = list(operands[: len(inner.operands)]), dict(zip(self.extents, operands[len(inner.operands) :]))
        for name, is_row in rows.items():
            for i, factors in enumerate(inner.operands):
                if (dim := _dim_of(name, factors)) is not None and i not in inner.opaque:
                    given[i] = on_raw_keys(partial(_filled, dim=dim, is_row=is_row, repeats=i < inner.known), given[i])
        spare = {name: extent.size - extent.rows for name, extent in self.extents.items()}
        has_rows = [is_row.any() for name, is_row in rows.items() if spare[name] >= len(is_row)]
        if not has_rows:
            return inner.run(given, shapes, saving)
        call = jax.make_jaxpr(lambda *given: inner.run(given, shapes, saving))(*given)
        return lax.cond(
            jnp.stack(has_rows).all(),
            jaxpr_as_fun(call),
            lambda *_: list(map(ad.zeros_like_aval, call.out_avals)),
            *given,
        )


def _dim_of(name: Hashable, factors: Factors) -> int | None:
    return next((dim for dim, own in enumerate(factors) if own[0].name == name), None)


def _filled(x: Array, dim: int, is_row: Array, repeats: bool) -> Array:
    fill = jnp.zeros((), x.dtype)
    if repeats:
        fill = lax.dynamic_index_in_dim(x, is_row.argmax(), dim, allow_negative_indices=False)
    return jnp.where(lax.broadcast_in_dim(is_row, x.shape, (dim,)), x, fill)


def call_on_rows(padded: Padded, *operands: Value) -> list[Value]:
    inner, types = padded.op.params["kernel"], padded.op.params["types"]
    tensors = zip((*inner.operands, *inner.results), (*padded.operands, *padded.results))
    extents = {dim[0].name: extent for dims, own in tensors for dim, extent in zip(dims, own) if extent.is_padded}
    kernel, shapes = OnRows(inner, extents), list(map(padded.shape, range(len(padded.results))))
    given = [compat.reshaped(aval, x.shape) for aval, x in zip(types.operands, operands)]
    given += [jax.core.ShapedArray((extent.size,), np.bool) for extent in extents.values()]
    checks = Checks(inner, types.operands, padded.op.site)
    try:
        checks.check({name: Portion(extent.size, extent.rows) for name, extent in extents.items()})
    except ShardingError as error:  # It holds its sizes, and so runs at those.
        raise Unsupported from error
    if not checks.takes_padding() or [aval.shape for aval in kernel.trace(given, shapes).out_avals] != shapes:
        raise Unsupported
    rows = [padded.decompose(partial(_is_row, extent))[0] for extent in extents.values()]
    types = Types(tuple(given), tuple(map(compat.reshaped, types.results, shapes)))
    return padded.bind(*operands, *rows, kernel=kernel, types=types)


def _is_row(extent: Extent) -> Array:
    return extent.read(lax.iota(np.int32, extent.size))[1]
