"""Runs a fused projection as one matmul for each of its unequal parts.

    q, k, v = split(x @ w + b, [64, 96])    ->    q, k, v = (x @ w + b for w, b in zip(split(w), split(b)))

Each part is spread over all devices, so cutting moves rows between them, and the weight has fewer to move. The backward
pass likewise joins the weight's gradients and not the activations'. Equal parts need none of this: a layout says them.
"""

import itertools
import math
from collections.abc import Callable

from meshpar.graph.ir import Op, Value
from meshpar.passes.families import Family, Relatives
from meshpar.passes.parts import InParts, Run


def find_projection(op: Op, dim: int, relatives: Relatives, seen: set[tuple[Value, int]]) -> InParts | None:
    """The fused activations that `op` cuts or joins, if they come from a matmul or go to one."""
    whole = _whole(op)
    if (whole, dim) in seen or not _runs_of(op, dim):
        return None

    def belongs(op: Op, value: Value, dim: int) -> bool:
        if op.name in _CUTS and _runs_of(op, dim) and len({x.shape[dim] for x in _tensors(op)}) > 1:
            return value is _whole(op)
        return op.name != "dot_general" and 2 * _elements(value) > _elements(whole)

    family = relatives.family(whole, dim, belongs)
    seen.update(family.members.items())
    bounds = _bounds(family, whole.shape[dim])
    if not bounds or not any(op.name == "dot_general" for op in family.carrying):
        return None

    def runs(size: int) -> list[Run]:
        return [(a * size // bounds[-1], (b - a) * size // bounds[-1]) for a, b in itertools.pairwise(bounds)]

    return InParts(family, runs)


def moves_less(family: Family, local_bytes: Callable[[Value, int], float]) -> bool:
    """Whether the values that would have to be cut or joined are smaller than those that are now."""
    borders = {(value, family.members[value]) for _, value in family.ends}
    for op, dims in family.carrying.items():
        sides = zip((*op.inputs, *op.outputs), dims)
        borders |= {(x, dim) for x, dim in sides if dim is not None and x not in family.members and x.constant is None}
    wholes = {(_whole(op), dim) for op, dim in family.cutting.items()}
    return sum(itertools.starmap(local_bytes, borders)) < sum(itertools.starmap(local_bytes, wholes))


_CUTS = ("slice", "split", "pad", "concatenate")


def _tensors(op: Op) -> list[Value]:
    return [value for value in (*op.inputs, *op.outputs) if value.shape]


def _elements(value: Value) -> int:
    return value.nbytes // value.dtype.itemsize


def _whole(op: Op) -> Value:
    return op.inputs[0] if op.name in ("slice", "split") else op.outputs[0]


def _runs_of(op: Op, dim: int) -> list[Run]:
    """Where the parts that `op` takes or places lie in its whole."""
    if op.name == "slice":
        return [(op.params["start_indices"][dim], op.outputs[0].shape[dim])]
    if op.name == "pad":
        low, high, _ = op.params["padding_config"][dim]
        return [(low, op.inputs[0].shape[dim])] if min(low, high) >= 0 else []
    sizes = [part.shape[dim] for part in {"split": op.outputs, "concatenate": op.inputs}.get(op.name, ())]
    return list(zip(itertools.accumulate(sizes, initial=0), sizes))


def _bounds(family: Family, size: int) -> list[int]:
    """Where the parts begin and end, out of `size`; or nothing, unless all ops agree on parts that are unequal."""
    parts: set[Run] = set()
    for op, dim in family.cutting.items():
        whole, runs = _whole(op), _runs_of(op, dim)
        if not runs or [x for x in _tensors(op) if x in family.members] != [whole]:
            return []
        if any(row * size % whole.shape[dim] for run in runs for row in run):
            return []
        parts.update((int(start * size // whole.shape[dim]), rows * size // whole.shape[dim]) for start, rows in runs)
    bounds = sorted({0, size, *(end for start, rows in parts for end in (start, start + rows))})
    between = {(a, b - a) for a, b in itertools.pairwise(bounds)}
    if family.is_tangled or len(parts) < 2 or not parts <= between or len({rows for _, rows in between}) == 1:
        return []
    for op, dims in family.carrying.items():
        sizes = [x.shape[dim] for x, dim in zip((*op.inputs, *op.outputs), dims) if dim is not None]
        if any(bound * math.gcd(*sizes) % size for bound in bounds):
            return []
    return bounds
