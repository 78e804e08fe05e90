"""The cheapest way from one layout to another. Costing and lowering both follow it.

The hops, each along any number of axes at once:

    replicated -> split     slice            free
    replicated -> partial   defer            free: one device keeps the value
    partial -> split        reduce-scatter
    partial -> replicated   all-reduce
    split -> replicated     all-gather
    split -> another split  all-to-all
    the same shards on other devices         collective-permute
"""

import functools
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from meshpar.layout.grid import Axes, Shape, Sizes
from meshpar.layout.layout import (
    Layout,
    Partial,
    Placement,
    Split,
    is_valid,
    nests,
    shard_count,
    splits,
    with_placements,
)
from meshpar.layout.traffic import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, PERMUTE, REDUCE_SCATTER, sent_per_byte

SLICE, DEFER = "slice", "defer"
_ORDER = (SLICE, REDUCE_SCATTER, ALL_REDUCE, ALL_TO_ALL, ALL_GATHER, DEFER)
_FEW_AXES = 4


class Hop(NamedTuple):
    kind: str
    axes: Axes
    layout: Layout
    sent: float
    """A device sends this share of the global tensor's bytes."""


class Route(NamedTuple):
    sent: float
    launches: int
    hops: tuple[Hop, ...]


@functools.lru_cache(maxsize=1 << 17)
def route(source: Layout, target: Layout, shape: Shape, sizes: Sizes, may_permute: bool = True) -> Route:
    direct = _in_order(source, target, sizes)
    if direct is None and len(bundles := _bundles(source, target, sizes)) < len(sizes):
        merged = (tuple(layout[axes[0]] for axes in bundles) for layout in (source, target))
        found = route(*merged, shape, tuple(math.prod(sizes[axis] for axis in axes) for axes in bundles), may_permute)
        return found._replace(hops=tuple(_unbundled(hop, bundles, sizes) for hop in found.hops))
    direct = direct or _search(source, target, sizes, None, may_permute)
    regained = [a for hop in direct.hops if hop.kind == ALL_GATHER for a in hop.axes if target[a] is not None]
    if not regained:
        return direct
    # An axis that is gathered only to be split again may instead wait on a dimension that nothing else uses.
    axis, used = max(regained, key=sizes.__getitem__), [1] * len(shape)
    for split, other in splits(source) + splits(target):
        used[split.dim] = math.lcm(used[split.dim], split.outer * sizes[other])
    free = [Split(dim, outer) for dim, outer in enumerate(used) if outer == 1 or _slides(source[axis], target[axis])]
    spare = min(
        (s for s in free if shape[s.dim] and not shape[s.dim] % (s.outer * sizes[axis])), key=_depth, default=None
    )
    return direct if spare is None else _search(source, target, sizes, (axis, spare), may_permute)


def _slides(now: Placement, goal: Placement) -> bool:
    """Whether an axis moves within a dimension, as for virtual stages. It may then wait below other axes too."""
    return isinstance(now, Split) and isinstance(goal, Split) and now.dim == goal.dim and now != goal


def _depth(split: Split) -> int:
    return split.outer


@functools.lru_cache(maxsize=1 << 17)
def renumbered(source: Layout, target: Layout, shape: Shape) -> tuple[Layout, Layout, Shape]:
    """A pair whose route costs the same. With dimensions renumbered, far more pairs share one search."""
    numbers: dict[int, int] = {}
    source, target = (
        tuple(Split(numbers.setdefault(p.dim, len(numbers)), p.outer) if isinstance(p, Split) else p for p in layout)
        for layout in (source, target)
    )
    others = sorted({size for dim, size in enumerate(shape) if dim not in numbers})
    matters = any(map(_slides, source, target))
    return source, target, (*(shape[dim] * matters for dim in numbers), *others)


def _bundles(source: Layout, target: Layout, sizes: Sizes) -> list[list[int]]:
    """On a mesh of many axes, those that lie side by side in both layouts are moved as one, major first."""

    def follows(axis: int, last: int) -> bool:
        return all(layout[axis] == _next_digit(layout[last], sizes[last]) for layout in (source, target))

    if len(sizes) <= _FEW_AXES:
        return [[axis] for axis in range(len(sizes))]
    bundles: list[list[int]] = []
    for axis in dict.fromkeys([*(axis for _, axis in splits(source) + splits(target)), *range(len(sizes))]):
        if before := next((axes for axes in bundles if follows(axis, axes[-1])), None):
            before.append(axis)
        else:
            bundles.append([axis])
    return bundles


def _next_digit(placement: Placement, size: int) -> Placement:
    return Split(placement.dim, placement.outer * size) if isinstance(placement, Split) else placement


def _unbundled(hop: Hop, bundles: list[list[int]], sizes: Sizes) -> Hop:
    layout = {}
    for placement, axes in zip(hop.layout, bundles):
        for axis in axes:
            layout[axis], placement = placement, _next_digit(placement, sizes[axis])
    axes = sorted(axis for number in hop.axes for axis in bundles[number])
    return Hop(hop.kind, tuple(axes), tuple(layout[axis] for axis in range(len(sizes))), hop.sent)


def _in_order(source: Layout, target: Layout, sizes: Sizes) -> Route | None:
    """The route on which each axis goes straight to its goal, or None if one is in another's way.

    Hops that shrink the tensor come first and gathers last, so no other route sends less.
    """
    layout, hops = source, []
    for kind in _ORDER:
        changes = [(axis, goal) for axis, goal in enumerate(target) if _direct_kind(layout[axis], goal) == kind]
        for chosen in ([change] for change in changes) if kind in (SLICE, DEFER) else [changes][: len(changes)]:
            if (hop := hop_to(kind, layout, chosen, sizes)) is None:
                return None
            hops.append(hop)
            layout = hop.layout
    sent = [hop.sent for hop in hops if hop.sent]
    return Route(sum(sent), len(sent), tuple(hops)) if layout == target else None


def _direct_kind(now: Placement, goal: Placement) -> str | None:
    """The one hop that takes an axis from `now` to `goal`, if there is one."""
    if now == goal:
        return None
    if now is None:
        return SLICE if isinstance(goal, Split) else DEFER
    if goal is None:
        return ALL_GATHER if isinstance(now, Split) else ALL_REDUCE
    if isinstance(goal, Partial):
        return None
    return ALL_TO_ALL if isinstance(now, Split) else REDUCE_SCATTER if now == Partial.SUM else None


def hop_to(kind: str, layout: Layout, changes: Sequence[tuple[int, Placement]], sizes: Sizes) -> Hop | None:
    """Returns None if a new split would lie on digits that are still taken, or if two reductions would mix."""
    return _hop_to(kind, layout, tuple(changes), sizes)


@functools.lru_cache(maxsize=1 << 17)
def _hop_to(kind: str, layout: Layout, changes: tuple[tuple[int, Placement], ...], sizes: Sizes) -> Hop | None:
    after, axes = with_placements(layout, changes), tuple(axis for axis, _ in changes)
    if not nests([*splits(layout), *((goal, axis) for axis, goal in changes if isinstance(goal, Split))], sizes):
        return None
    if kind in (SLICE, DEFER):
        return Hop(kind, axes, after, 0.0) if is_valid(after, sizes) else None
    rate = sent_per_byte(kind, math.prod(sizes[axis] for axis in axes))
    return Hop(kind, axes, after, rate / shard_count(layout, sizes))


@functools.lru_cache(maxsize=1 << 16)
def _search(source: Layout, target: Layout, sizes: Sizes, spare: tuple[int, Split] | None, may_permute: bool) -> Route:
    """Dijkstra's algorithm on bytes, then launches."""
    order = itertools.count()
    queue: list[tuple[float, int, int, float, Layout, tuple[Hop, ...]]] = [(0.0, 0, next(order), 0.0, source, ())]
    seen = set()
    while True:
        _, launches, _, sent, layout, hops = heapq.heappop(queue)
        if layout == target:
            return Route(sent, launches, hops)
        if layout in seen:
            continue
        seen.add(layout)
        for hop in _hops(layout, target, sizes, spare):
            if hop.layout not in seen and (may_permute or hop.kind != PERMUTE):
                total = sent + hop.sent
                rank = (round(total, 12), launches + (hop.sent > 0), next(order))  # Rounding lets launches break ties.
                heapq.heappush(queue, (*rank, total, hop.layout, (*hops, hop)))


def _hops(layout: Layout, target: Layout, sizes: Sizes, spare: tuple[int, Split] | None) -> Iterator[Hop]:
    """The hops worth trying from `layout`: each kind, along each subset of the axes that can take it."""
    moved = tuple(axis for axis, (now, goal) in enumerate(zip(layout, target)) if now != goal)
    for axis in (axis for axis in moved if layout[axis] is None):
        if hop := hop_to(SLICE if isinstance(target[axis], Split) else DEFER, layout, [(axis, target[axis])], sizes):
            yield hop  # A free hop only ever makes the later ones cheaper, so nothing else is tried first.
            return
    for kind, changes in _changes(layout, target, moved, sizes):
        if hop := hop_to(kind, layout, changes, sizes):
            yield hop
    is_split = spare and spare[0] in moved and isinstance(layout[spare[0]], Split) and layout[spare[0]] != spare[1]
    if spare and is_split and (hop := hop_to(ALL_TO_ALL, layout, [spare], sizes)):
        yield hop
    is_settled = not any(isinstance(side[axis], Partial) for side in (layout, target) for axis in moved)
    if is_settled and _digits(layout, sizes) == _digits(target, sizes):
        yield Hop(PERMUTE, moved, target, 1 / shard_count(layout, sizes))


def _changes(layout: Layout, target: Layout, moved: Axes, sizes: Sizes) -> Iterator[tuple[str, list[Any]]]:
    """An axis may go straight to its goal; or it may be replicated first, to get out of another's way."""
    direct: dict[str, list[tuple[int, Placement]]] = {}
    undone: dict[str, list[tuple[int, Placement]]] = {}
    for axis in (axis for axis in moved if layout[axis] is not None):
        undone.setdefault(cast(str, _direct_kind(layout[axis], None)), []).append((axis, None))
        if (kind := _direct_kind(layout[axis], target[axis])) and hop_to(kind, layout, [(axis, target[axis])], sizes):
            direct.setdefault(kind, []).append((axis, target[axis]))
    for kind, changes in (*direct.items(), *undone.items()):
        subsets = (itertools.combinations(changes, count) for count in range(1, len(changes) + 1))
        yield from ((kind, list(chosen)) for chosen in itertools.chain.from_iterable(subsets))


def _digits(layout: Layout, sizes: Sizes) -> list[tuple[int, int, int]]:
    """The split runs of each dimension, whichever axes hold them."""
    runs: list[tuple[int, int, int]] = []
    for (dim, outer), axis in splits(layout):
        start = runs.pop()[1] if runs and (runs[-1][0], runs[-1][2]) == (dim, outer) else outer
        runs.append((dim, start, outer * sizes[axis]))
    return runs
