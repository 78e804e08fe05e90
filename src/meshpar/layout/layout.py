"""A layout says, for each axis of a grid, how a tensor lies along it.

An axis replicates the tensor (`None`), holds the terms of a reduction (`Partial`) or splits it (`Split`).
A split may sit anywhere in a dimension. On 8 elements and an axis of 2:

    Split(dim, outer=1)    0 0 0 0 1 1 1 1
    Split(dim, outer=2)    0 0 1 1 0 0 1 1    the sequence axis of a flattened [2, 4]
"""

import enum
import functools
import math
from collections.abc import Container, Iterable
from typing import NamedTuple

from meshpar.layout.grid import Axes, Shape, Sizes


class Split(NamedTuple):
    """The dimension is read as `[outer, size of the axis, the rest]`, and the axis indexes the middle."""

    dim: int
    outer: int = 1


class Partial(enum.StrEnum):
    """Each device holds one term, and the tensor is this reduction of them."""

    SUM = "sum"
    MAX = "max"
    MIN = "min"


class SplitFactor(NamedTuple):
    """An op splits this factor of its rule. `outer` is as in `Split`."""

    factor: int
    outer: int = 1


Placement = Split | Partial | None
Layout = tuple[Placement, ...]
Choice = SplitFactor | Partial | None
"""Along one axis, an op splits a factor, passes a partial result on, or is replicated."""


def with_placements(layout: Layout, changes: Iterable[tuple[int, Placement]]) -> Layout:
    changed = list(layout)
    for axis, placement in changes:
        changed[axis] = placement
    return tuple(changed)


@functools.lru_cache(maxsize=1 << 16)
def splits(layout: Layout) -> tuple[tuple[Split, int], ...]:
    """Each split with its axis, by dimension and major first."""
    return tuple(sorted((placement, axis) for axis, placement in enumerate(layout) if isinstance(placement, Split)))


def axes_on(layout: Layout, dim: int) -> Axes:
    return tuple(axis for split, axis in splits(layout) if split.dim == dim)


@functools.lru_cache(maxsize=1 << 16)
def partial_axes(layout: Layout) -> Axes:
    return tuple(axis for axis, placement in enumerate(layout) if isinstance(placement, Partial))


@functools.lru_cache(maxsize=1 << 16)
def shard_count(layout: Layout, sizes: Sizes) -> int:
    return math.prod(size for size, placement in zip(sizes, layout) if isinstance(placement, Split))


def local_shape(shape: Shape, layout: Layout, sizes: Sizes) -> Shape:
    local = list(shape)
    for size, placement in zip(sizes, layout):
        if isinstance(placement, Split):
            local[placement.dim] //= size
    return tuple(local)


def nests(placed: Iterable[tuple[Split, int]], sizes: Sizes) -> bool:
    """Whether these splits, each with its axis, use separate digits of their dimensions."""
    ends: dict[int, int] = {}
    for (dim, outer), axis in sorted(placed):
        if outer % ends.get(dim, 1):
            return False
        ends[dim] = outer * sizes[axis]
    return True


@functools.lru_cache(maxsize=1 << 16)
def is_valid(layout: Layout, sizes: Sizes) -> bool:
    """Whether its splits nest, and it is partial under at most one kind of reduction."""
    return nests(splits(layout), sizes) and len({layout[axis] for axis in partial_axes(layout)}) < 2


def is_contiguous(layout: Layout, sizes: Sizes, dims: Container[int] | None = None) -> bool:
    """Whether each device holds one unbroken block of `dims` (by default all), as a `PartitionSpec` would give."""
    ends: dict[int, int] = {}
    for (dim, outer), axis in splits(layout):
        if outer != ends.get(dim, 1) and (dims is None or dim in dims):
            return False
        ends[dim] = outer * sizes[axis]
    return True
