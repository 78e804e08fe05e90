"""What some ops compute, in NumPy, so that planning can evaluate indices with no device."""

from collections.abc import Callable
from typing import Any

import numpy as np

from meshpar.graph.ir import SHIFT, Op


def _sliced(op: Op, x: np.ndarray) -> np.ndarray:
    strides = op.params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, op.params["start_indices"], op.params["limit_indices"], strides))]


def _shifted(op: Op, *operands: np.ndarray) -> np.ndarray:
    dim, shape = op.params["dimension"], op.outputs[0].shape
    whole = [x if x.ndim else np.broadcast_to(x, shape) for x in operands]
    return np.concatenate([whole[i].take(range(start, start + n), dim) for i, start, n in op.params["pieces"]], dim)


def _running_total(op: Op, x: np.ndarray) -> np.ndarray:
    flipped = op.params["axis"] if op.params["reverse"] else ()
    return np.flip(np.flip(x, flipped).cumsum(op.params["axis"]), flipped)


def _elements(op: Op, indices: np.ndarray) -> tuple[tuple[np.ndarray, ...], np.ndarray] | None:
    """Where a gather or scatter of single elements looks, and which of its lookups are in range."""
    shape, (window_dims, _, index_map, batch, index_batch) = op.inputs[0].shape, op.params["dimension_numbers"]
    if window_dims or not shape or len(shape) != len(index_map) + len(batch):
        return None
    lookups = np.indices(indices.shape[:-1])
    given = dict(zip(index_map, np.moveaxis(indices.astype(np.int64), -1, 0)))
    given |= {dim: lookups[along] for dim, along in zip(batch, index_batch)}
    places = [given[dim] for dim in range(len(shape))]
    return tuple(places), np.all([(place >= 0) & (place < size) for place, size in zip(places, shape)], 0)


def _gathered(op: Op, x: np.ndarray, indices: np.ndarray) -> np.ndarray | None:
    found = _elements(op, indices)
    return np.asarray(x[found[0]]) if found and found[1].all() else None


def _scattered(op: Op, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray | None:
    if not (found := _elements(op, indices)):
        return None
    (places, inside), result = found, x.copy()
    is_clipped = not inside.all() and op.params["mode"].name != "FILL_OR_DROP"
    if is_clipped or (op.name == "scatter" and (updates.size > 1 or op.params["update_jaxpr"])):
        return None
    kept = tuple(np.asarray(place)[inside] for place in places)
    if op.name == "scatter":
        result[kept] = 0
    np.add.at(result, kept, updates[inside])
    return result


REARRANGING: dict[str, Any] = {
    "reshape": lambda op, x: x.transpose(op.params["dimensions"] or range(x.ndim)).reshape(op.outputs[0].shape),
    "squeeze": lambda op, x: x.reshape(op.outputs[0].shape),
    "transpose": lambda op, x: x.transpose(op.params["permutation"]),
    "rev": lambda op, x: np.flip(x, op.params["dimensions"]),
    "tile": lambda op, x: np.tile(x, op.params["reps"]),
    "concatenate": lambda op, *parts: np.concatenate(parts, op.params["dimension"]),
    "stack": lambda op, *parts: np.stack(parts, op.params["axis"]),
    "slice": _sliced,
    SHIFT: _shifted,
}
"""These only move elements, so they move bounds too."""
OF_INTEGERS: dict[str, Callable[..., Any]] = {
    "reduce_sum": lambda op, x: x.sum(tuple(op.params["axes"])),
    "sort": lambda op, x, *others: None if others else np.sort(x, op.params["dimension"]),
    "cumsum": _running_total,
    "gather": _gathered,
    "scatter": _scattered,
    "scatter-add": _scattered,
}
"""These need known integers, and may still give None."""
