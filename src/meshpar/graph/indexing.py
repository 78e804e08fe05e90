"""Reads `logp[arange(B), labels]`, and its scatter, as batched: each row looks only at itself."""

import numpy as np
from jax import lax

from meshpar.graph.ir import Op, Value

_NAMES = {
    lax.GatherDimensionNumbers: ("collapsed_slice_dims", "start_index_map", "start_indices_batching_dims"),
    lax.ScatterDimensionNumbers: (
        "inserted_window_dims",
        "scatter_dims_to_operand_dims",
        "scatter_indices_batching_dims",
    ),
}


def batch_row_indices(op: Op) -> list[Op] | None:
    """Ops to replace `op`, if it is a gather or scatter with a column of row numbers among its indices."""
    if op.name != "gather" and not op.name.startswith("scatter"):
        return None
    numbers, (operand, indices, *updates) = op.params["dimension_numbers"], op.inputs
    joined = indices.producer
    given = _columns(indices)
    fields = _NAMES[type(numbers)]
    collapsed, index_map, index_batch = (list(getattr(numbers, name)) for name in fields)
    batch, columns = list(zip(numbers.operand_batching_dims, index_batch)), []
    for dim, column in zip(index_map, given):
        along = _counts_along(column)
        fresh = along is not None and dim in collapsed and all(along != other for _, other in batch)
        if fresh and along is not None and column.shape[along] == operand.shape[dim] > 1:
            batch.append((dim, along))
        else:
            columns.append((dim, column))
    if joined is None or len(columns) == len(given):
        return None
    batch.sort()
    batched = tuple(dim for dim, _ in batch)
    changed = (
        tuple(d for d in collapsed if d not in batched),
        tuple(d for d, _ in columns),
        tuple(i for _, i in batch),
    )
    numbers = numbers._replace(operand_batching_dims=batched, **dict(zip(fields, changed)))
    fewer = indices.like((*indices.shape[:-1], len(columns)))
    params = {**op.params, "dimension_numbers": numbers, "indices_are_sorted": False}
    indexing = Op(op.name, [operand, fewer, *updates], op.outputs, params, op.site, op.primitive)
    if not columns:
        fewer.constant = np.zeros(fewer.shape, fewer.dtype)
        return [indexing]
    kept = [column for _, column in columns]
    return [Op(joined.name, kept, [fewer], joined.params, joined.site, joined.primitive), indexing]


def _columns(indices: Value) -> list[Value]:
    """A tensor for each indexed dimension; none if they cannot be told apart."""
    joined, count = indices.producer, indices.shape[-1]
    if count == 1:
        return [indices]
    is_join = joined is not None and joined.name == "concatenate" and len(joined.inputs) == count
    return joined.inputs if joined and is_join and all(column.shape[-1] == 1 for column in joined.inputs) else []


def _counts_along(value: Value) -> int | None:
    """The dimension along which `value` is 0, 1, 2, ..., if it is that and nothing else."""
    op = value.producer
    if op is None:
        long = [dim for dim, size in enumerate(value.shape) if size > 1]
        counts = value.constant is not None and len(long) == 1
        return long[0] if counts and np.array_equal(np.ravel(value.constant), np.arange(max(value.shape))) else None
    if op.name == "iota":
        return op.params["dimension"] if value.dtype.itemsize >= 4 else None
    if op.name == "select_n":  # the wrap of negative indices, which a count never takes
        test = op.inputs[0].producer
        wraps = test is not None and test.name == "lt" and test.inputs[0] is op.inputs[1] and test.inputs[1].fill == 0
        return _counts_along(op.inputs[1]) if wraps else None
    if op.name not in ("broadcast_in_dim", "convert_element_type") or value.dtype.itemsize < 4:
        return None
    dim = _counts_along(op.inputs[0])
    if dim is None or op.name == "convert_element_type":
        return dim
    out = op.params["broadcast_dimensions"][dim]
    return out if value.shape[out] == op.inputs[0].shape[dim] else None
