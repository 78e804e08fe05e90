"""Reads a lookup of rows 0, 0, 1, 1, ... as a broadcast, and its scatter as a sum.

That is how `jax.image.resize` enlarges by nearest neighbours. Written so, no row leaves its device.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from meshpar.analysis.bounds import Evaluator
from meshpar.graph.decompose import decomposed
from meshpar.graph.ir import Op


def as_repeat(op: Op, evaluator: Evaluator) -> list[Op] | None:
    """Ops to replace `op`, or None."""
    if op.name not in ("gather", "scatter-add"):
        return None
    window_dims, dropped, indexed, batch, _ = op.params["dimension_numbers"]
    operand, indices, *updates = op.inputs
    if batch or len(indices.shape) != 2 or len(indexed) != 1 or tuple(dropped) != tuple(indexed) or not operand.nbytes:
        return None
    (dim,), shape = indexed, operand.shape
    times, repeated = indices.shape[0] // shape[dim], (updates or op.outputs)[0].shape
    if times < 2 or dim in window_dims or repeated != (*shape[:dim], times * shape[dim], *shape[dim + 1 :]):
        return None
    rows = evaluator.of(indices) if jnp.issubdtype(operand.dtype, jnp.floating) else None
    if rows is None or not rows.is_known or not np.array_equal(rows.low.ravel(), np.arange(shape[dim]).repeat(times)):
        return None
    apart, (result,) = (*shape[: dim + 1], times, *shape[dim + 1 :]), op.outputs
    if updates:
        return decomposed(lambda x, parts: x + parts.reshape(apart).sum(dim + 1), [operand, *updates], result, op.site)
    kept = [d for d in range(len(apart)) if d != dim + 1]
    return decomposed(lambda x: lax.broadcast_in_dim(x, apart, kept).reshape(repeated), [operand], result, op.site)
