"""Reads a gather or scatter as batched, where each group of its lookups stays within its own group of rows.

For B rows and K beams:

    logp[arange(B), labels]                  each lookup has its own row
    cache[repeat(arange(B), K), chosen]      each K lookups share a row
    cache[K * arange(B)[:, None] + chosen]   each K lookups share K rows, if `chosen` is known to be below K
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from meshpar.analysis.bounds import Evaluator, Interval
from meshpar.graph.copying import renamed
from meshpar.graph.decompose import decomposed
from meshpar.graph.ir import COND, SCAN, Op, Value
from meshpar.graph.ports import OUTSIDE, ports


def note_origins(op: Op, outer: dict[Value, Value]) -> None:
    """Adds to `outer` the value that each parameter of `op`'s regions was computed as, where that is known."""
    for port in ports(op):
        (source, *others), targets = port.sources(op), port.targets(op)
        source = outer.get(source, source)
        if others or port.reads[0].region != OUTSIDE:
            continue
        maker = source.producer if op.site.is_backward else None
        if port.stacked:  # A row of residuals is what one iteration of the forward scan made.
            made = maker.regions[0].results[maker.outputs.index(source)] if maker and maker.name == SCAN else None
            outer.update((row, outer.get(made, made)) for row in targets if made and made.shape == row.shape)
        elif maker and maker.name == op.name == COND and len(set(renamed([maker.inputs[0], op.inputs[0]], outer))) == 1:
            made_by = [region.results[maker.outputs.index(source)] for region in maker.regions]
            outer.update((param, outer.get(own, own)) for param, own in zip(targets, made_by))
        else:
            outer.update(dict.fromkeys(targets, source))


class Groups(NamedTuple):
    """The lookups along dimension `along` of the indices, and the rows of a dimension, are `number` groups each."""

    along: int
    number: int


def batch_row_indices(op: Op, outer: Mapping[Value, Value], evaluator: Evaluator) -> list[Op] | None:
    """Ops to replace `op`, if it is a gather or scatter with a column of indices that keeps to groups.

    `outer` has what the parameters of the regions around `op` stand for: JAX hoists indices out of loops, and
    hands them to the backward pass as residuals.
    """
    if op.name != "gather" and not op.name.startswith("scatter"):
        return None
    (operand, indices, *_), (_, collapsed, index_map, _, index_batch) = op.inputs, op.params["dimension_numbers"]
    given, found = index_columns(outer.get(indices, indices)), dict[int, Groups]()
    for n, dim in enumerate(index_map):
        taken = [*index_batch, *(groups.along for groups in found.values())]
        free = {d: size for d, size in enumerate(indices.shape[:-1]) if d not in taken}
        if dim in collapsed and operand.nbytes and free and (bounds := evaluator.of(given[n] if given else indices)):
            column = bounds if given else bounds.column(n)
            found |= {dim: groups} if (groups := _groups(column, operand.shape[dim], free)) else {}
    return _batched(op, found, [] if indices in outer else given) if found else None


def index_columns(indices: Value) -> list[Value]:
    """A tensor for each indexed dimension; none if they cannot be told apart."""
    joined, count = indices.producer, indices.shape[-1]
    if count == 1:
        return [indices]
    is_join = joined is not None and joined.name == "concatenate" and len(joined.inputs) == count
    return joined.inputs if joined and is_join and all(column.shape[-1] == 1 for column in joined.inputs) else []


def _groups(column: Interval, rows: int, lookups: Mapping[int, int]) -> Groups | None:
    """The most groups that `column` keeps to, along one of the dimensions of `lookups`."""
    for along, size in lookups.items():
        if column.counts_along == along and size == rows > 1:
            return Groups(along, rows)
        if column.low.shape[along] < size or (most := math.gcd(rows, size)) == 1:
            continue
        others = tuple(dim for dim in range(column.low.ndim) if dim != along)
        low, high = column.low.min(others), column.high.max(others)
        divisors = {d for i in range(1, math.isqrt(most) + 1) if most % i == 0 for d in (i, most // i)}
        for count in sorted(divisors - {1}, reverse=True):
            width, firsts = rows // count, np.arange(count) * (rows // count)
            if width > 1 and column.is_known:  # A few fixed rows, such as the two ends, fall into groups by chance.
                break
            lows, highs = low.reshape(count, -1), high.reshape(count, -1)
            if highs[0].max() < width and (lows.min(1) >= firsts).all() and (highs.max(1) < firsts + width).all():
                return Groups(along, count)
    return None


def _grouped(shape: Sequence[int], counts: Mapping[int, int]) -> tuple[tuple[int, ...], list[int]]:
    """`shape` with some dimensions as [groups, the rest], and where each old dimension now starts."""
    parts = [(size,) if counts.get(d, size) == size else (counts[d], size // counts[d]) for d, size in enumerate(shape)]
    return sum(parts, ()), list(itertools.accumulate(map(len, parts), initial=0))


def _batched(op: Op, found: Mapping[int, Groups], given: Sequence[Value]) -> list[Op]:
    """`found` has the operand's dimensions that become batch dimensions. `given` are the columns, if at hand."""
    (operand, indices, *updates), (result,), numbers = op.inputs, op.outputs, op.params["dimension_numbers"]
    window_dims, collapsed, index_map, batch, index_batch = numbers
    windows, counts = (updates or op.outputs)[0], dict(found.values())
    lookups = [dim for dim in range(len(windows.shape)) if dim not in window_dims]
    shape, at = _grouped(operand.shape, {dim: groups.number for dim, groups in found.items()})
    index_shape, index_at = _grouped(indices.shape[:-1], counts)
    window_shape, window_at = _grouped(windows.shape, {lookups[along]: count for along, count in counts.items()})
    widths = {dim: operand.shape[dim] // groups.number for dim, groups in found.items()}
    indexed = {dim: at[dim + 1] - 1 for dim in range(len(operand.shape)) if widths.get(dim) != 1}
    columns = [(n, dim) for n, dim in enumerate(index_map) if dim in indexed]
    pairs = sorted([*zip(batch, index_batch), *((dim, groups.along) for dim, groups in found.items())])
    fields = (
        [window_at[dim] for dim in window_dims],
        [indexed[dim] for dim in collapsed if dim in indexed],
        [indexed[dim] for _, dim in columns],
        [at[dim] for dim, _ in pairs],
        [index_at[along] for _, along in pairs],
    )
    params = {**op.params, "dimension_numbers": numbers._make(map(tuple, fields)), "indices_are_sorted": False}
    if op.name == "gather":
        sizes = enumerate(op.params["slice_sizes"])
        params["slice_sizes"] = tuple(size for dim, size in sizes for _ in range(at[dim], at[dim + 1]))
    ops: list[Op] = []

    def reshaped(value: Value, new: Value) -> Value:
        ops.extend(
            decomposed(lambda x: x.reshape(new.shape), [value], new, op.site) if value.shape != new.shape else ()
        )
        return new if value.shape != new.shape else value

    def within_groups(*arrays: Any) -> Any:
        parts = arrays if given else [arrays[0][..., n : n + 1] for n, _ in columns]
        parts = [lax.rem(x, np.asarray(widths[d], x.dtype)) if d in widths else x for x, (_, d) in zip(parts, columns)]
        return lax.concatenate_p.bind(*parts, dimension=len(indices.shape) - 1).reshape(fewer.shape)

    fewer = indices.like((*index_shape, len(columns)))
    if columns:
        ops += decomposed(within_groups, [given[n] for n, _ in columns] if given else [indices], fewer, op.site)
    else:
        fewer.constant = np.zeros(fewer.shape, fewer.dtype)
    inputs = [reshaped(operand, operand.like(shape)), fewer, *(reshaped(x, x.like(window_shape)) for x in updates)]
    made_shape = shape if updates else window_shape
    made = result if made_shape == result.shape else result.like(made_shape)
    ops.append(Op(op.name, inputs, [made], params, op.site, op.primitive))
    reshaped(made, result)
    return ops
