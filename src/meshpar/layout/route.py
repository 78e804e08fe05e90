"""The cheapest way from one layout to another. Costing and lowering both follow it.

The steps, each along any number of axes at once:

    replicated -> split     slice            free
    replicated -> pending   defer            free: one device keeps the value
    pending -> split        reduce-scatter
    pending -> replicated   all-reduce
    split -> replicated     all-gather
    split -> another split  all-to-all
    the same pieces on other devices         collective-permute
"""

import functools
import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from meshpar.layout.grid import Axes
from meshpar.layout.layout import Layout, Placement, Shape, Sizes, Split, nests, piece_count, splits, with_placements
from meshpar.layout.traffic import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, PERMUTE, REDUCE_SCATTER, sent_per_byte

SLICE, DEFER = "slice", "defer"


class Step(NamedTuple):
    kind: str
    axes: Axes
    layout: Layout
    sent: float
    """As a share of the whole tensor's bytes."""


class Route(NamedTuple):
    sent: float
    launches: int
    steps: tuple[Step, ...]


@functools.lru_cache(maxsize=1 << 17)
def route(source: Layout, target: Layout, shape: Shape, sizes: Sizes, may_permute: bool = True) -> Route:
    direct = _search(source, target, sizes, None, may_permute)
    regained = [a for step in direct.steps if step.kind == ALL_GATHER for a in step.axes if target[a] is not None]
    if not regained:
        return direct
    # An axis that is gathered only to be split again may instead wait on a dimension that nothing else uses.
    used = {split.dim for layout in (source, target) for split, _ in splits(layout)}
    axis = max(regained, key=sizes.__getitem__)
    spare = next((d for d, size in enumerate(shape) if d not in used and size and size % sizes[axis] == 0), None)
    return direct if spare is None else _search(source, target, sizes, (axis, Split(spare)), may_permute)


@functools.lru_cache(maxsize=1 << 17)
def price(source: Layout, target: Layout, shape: Shape, sizes: Sizes, may_permute: bool) -> tuple[float, int]:
    """The `sent` and `launches` of the route. With dimensions renumbered, far more pairs share one search."""
    numbers: dict[int, int] = {}
    source, target = (
        tuple(Split(numbers.setdefault(p.dim, len(numbers)), p.outer) if isinstance(p, Split) else p for p in layout)
        for layout in (source, target)
    )
    others = sorted({size for dim, size in enumerate(shape) if dim not in numbers})
    return route(source, target, (0,) * len(numbers) + tuple(others), sizes, may_permute)[:2]


@functools.lru_cache(maxsize=1 << 16)
def _search(source: Layout, target: Layout, sizes: Sizes, spare: tuple[int, Split] | None, may_permute: bool) -> Route:
    """Dijkstra's algorithm on bytes, then launches."""
    order = itertools.count()
    queue: list[tuple[float, int, int, float, Layout, tuple[Step, ...]]] = [(0.0, 0, next(order), 0.0, source, ())]
    seen = set()
    while True:
        _, launches, _, sent, layout, steps = heapq.heappop(queue)
        if layout == target:
            return Route(sent, launches, steps)
        if layout in seen:
            continue
        seen.add(layout)
        for step in _steps(layout, target, sizes, spare):
            if step.layout not in seen and (may_permute or step.kind != PERMUTE):
                total = sent + step.sent
                rank = (round(total, 12), launches + (step.sent > 0), next(order))  # rounding lets launches break ties
                heapq.heappush(queue, (*rank, total, step.layout, (*steps, step)))


def _steps(layout: Layout, target: Layout, sizes: Sizes, spare: tuple[int, Split] | None) -> Iterator[Step]:
    held, share = splits(layout), 1 / piece_count(layout, sizes)
    moves: dict[tuple[str, Placement], list[tuple[int, Placement]]] = {}
    for axis, (now, goal) in enumerate(zip(layout, target)):
        if now == goal:
            continue
        if now is None:
            # What is pending under another reduction must be finished first.
            unmixed = isinstance(goal, str) and all(other == goal for other in layout if isinstance(other, str))
            if unmixed or (isinstance(goal, Split) and nests([*held, (goal, axis)], sizes)):
                # A free step only ever makes the later ones cheaper, so nothing else is tried first.
                kind = DEFER if isinstance(goal, str) else SLICE
                yield Step(kind, (axis,), with_placements(layout, [(axis, goal)]), 0.0)
                return
            continue
        pending = now if isinstance(now, str) else None
        moves.setdefault((ALL_REDUCE if pending else ALL_GATHER, pending), []).append((axis, None))
        if isinstance(goal, Split) and pending in (None, "sum"):
            moves.setdefault((REDUCE_SCATTER if pending else ALL_TO_ALL, pending), []).append((axis, goal))
        if spare and spare[0] == axis and not pending and now != spare[1]:
            moves["detour", None] = [spare]
    for (kind, _), changes in moves.items():
        for count in range(1, len(changes) + 1):
            for chosen in itertools.combinations(changes, count):
                if nests(held + [(to, axis) for axis, to in chosen if isinstance(to, Split)], sizes):
                    axes, name = tuple(axis for axis, _ in chosen), ALL_TO_ALL if kind == "detour" else kind
                    sent = share * sent_per_byte(name, math.prod(sizes[a] for a in axes))
                    yield Step(name, axes, with_placements(layout, chosen), sent)
    moved = tuple(axis for axis, (now, goal) in enumerate(zip(layout, target)) if now != goal)
    settled = not any(isinstance(side[axis], str) for side in (layout, target) for axis in moved)
    if settled and _digits(layout, sizes) == _digits(target, sizes):
        yield Step(PERMUTE, moved, target, share)


def _digits(layout: Layout, sizes: Sizes) -> list[tuple[int, int, int]]:
    """The split runs of each dimension, whichever axes hold them."""
    runs: list[tuple[int, int, int]] = []
    for (dim, outer), axis in splits(layout):
        start = runs.pop()[1] if runs and (runs[-1][0], runs[-1][2]) == (dim, outer) else outer
        runs.append((dim, start, outer * sizes[axis]))
    return runs
