"""Cuts a forward pass into stages, by what each cut would cost in work, sends and deliveries of weights."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from meshpar.cost.work import global_flops
from meshpar.errors import refusal
from meshpar.graph.ir import SCAN, Op, Value
from meshpar.graph.scan import Scan
from meshpar.pipeline.partition.cut_costs import CutCosts, Load
from meshpar.pipeline.partition.stacks import Cut
from meshpar.rules import Rules

_MOST_CUTTINGS = 3
_SMALLER = 0.97
"""A slower cutting is kept in reserve only if its stages hold at most this share of a faster one's weights."""


class Cutting(NamedTuple):
    stages: dict[Op, int]
    cuts: dict[Op, Cut]
    """Of the layer stacks that span several stages."""


class Share(NamedTuple):
    """What a forward op brings to its stage."""

    work: float
    """That of its backward pass is included."""
    weights: float
    """A device gets this many bytes of weights for it."""


class CutPoint(NamedTuple):
    """Just before layer `layer` of op number `position`."""

    position: int
    layer: int
    work: float
    """That of all before it."""
    weights: float
    width: int
    """The bytes that cross it."""


def cuttings(shares: Mapping[Op, Share], stacks: Container[Op], cost_model: CutCosts, rules: Rules) -> list[Cutting]:
    """The best way to cut the forward ops in `shares`, and then some that hold less."""
    ops, count = list(shares), cost_model.stages
    places = _places(shares, stacks, rules)
    if len(places) - 1 < count:  # Layers that share their weights can be cut too, though each stage then needs them.
        places = _places(shares, {op for op in ops if op.name == SCAN}, rules)
    if len(places) - 1 < count:
        raise refusal(
            f"the pipeline has {count} stages, but the forward pass has only {len(places) - 1} matmuls or layers to "
            "share out; use fewer stages, or say what each runs with mp.stage."
        )
    loads = {}
    for chosen in _candidates(ops, places, count):
        work, weights = np.diff([(place.work, place.weights) for place in (places[0], *chosen, places[-1])], axis=0).T
        if _is_in_place(ops, chosen):
            weights -= shares[ops[chosen[0].position]].weights / count
        of_ranks = weights.reshape(-1, cost_model.ranks).sum(0)
        loads[chosen] = Load(work.max(), sum({place.width for place in chosen}), of_ranks.max())
    found: list[tuple[CutPoint, ...]] = []
    for chosen in cost_model.ranked(loads):
        if not found or loads[chosen].weights < _SMALLER * loads[found[-1]].weights:
            found.append(chosen)
    return [_cutting(ops, chosen) for chosen in found[: _MOST_CUTTINGS - 1] + found[_MOST_CUTTINGS - 1 :][-1:]]


def _candidates(ops: Sequence[Op], places: list[CutPoint], count: int) -> Iterator[tuple[CutPoint, ...]]:
    """For each bound on the width, the most even work and the most even weights; and each stack in equal parts."""
    for width in sorted({place.width for place in places[1:-1]}):
        narrow = [places[0], *(place for place in places[1:-1] if place.width <= width), places[-1]]
        if len(narrow) > count:
            yield _balanced(narrow, [place.work for place in narrow], count)
            yield _balanced(narrow, [place.weights for place in narrow], count)
    for position in dict.fromkeys(place.position for place in places if place.layer):
        layers, rest = divmod(ops[position].params["length"], count)
        if not rest:
            yield tuple(
                place for place in places if place.position == position and place.layer and not place.layer % layers
            )


def _is_in_place(ops: Sequence[Op], chosen: Sequence[CutPoint]) -> bool:
    """Whether the cuts give each stage an equal part of one stack, which can then be stored where it is used."""
    op, count = ops[chosen[0].position], len(chosen) + 1
    evenly = [(chosen[0].position, n * op.params.get("length", 0) / count) for n in range(1, count)]
    return bool(chosen[0].layer) and not op.params["reverse"] and [place[:2] for place in chosen] == evenly


def _cutting(ops: Sequence[Op], chosen: Sequence[CutPoint]) -> Cutting:
    found = Cutting({}, {})
    for i, op in enumerate(ops):
        first = sum(place[:2] <= (i, 0) for place in chosen)
        inside = [place.layer for place in chosen if place.position == i and place.layer]
        if not inside:
            found.stages[op] = first
            continue
        length, numbers = op.params["length"], tuple(range(first, first + len(inside) + 1))
        if op.params["reverse"]:
            inside, numbers = [length - layer for layer in inside[::-1]], numbers[::-1]
        found.cuts[op] = Cut((0, *inside, length), numbers, _is_in_place(ops, chosen))
    return found


def _places(shares: Mapping[Op, Share], stacks: Container[Op], rules: Rules) -> list[CutPoint]:
    """The start, the narrowest place between each two matmuls or layers, and the end."""
    last_use = {value: i for i, op in enumerate(shares) for value in op.inputs}
    live: dict[Value, int] = {}
    places, gap, done = [], [CutPoint(0, 0, 0.0, 0.0, 0)], np.zeros(2)
    for i, (op, share) in enumerate(shares.items()):
        gap.append(CutPoint(i, 0, done[0], done[1], sum(live.values())))
        if global_flops(op, rules):
            places.append(min(gap, key=lambda place: place.width))
            layers = op.params["length"] if op in stacks else 1
            carry = Scan(op).final if op.name == SCAN else []
            width = max(gap[-1].width, sum(value.nbytes for value in carry))
            before = (done + np.multiply(share, layer / layers) for layer in range(1, layers))
            places += [CutPoint(i, layer, work, weights, width) for layer, (work, weights) in enumerate(before, 1)]
            gap = []
        done = done + share
        live.update((value, value.nbytes) for value in op.outputs if value in last_use)
        for value in op.inputs:
            if last_use[value] == i:
                live.pop(value, None)
    return [*places, CutPoint(len(shares), 0, done[0], done[1], 0)]


def _balanced(places: Sequence[CutPoint], totals: Sequence[float], count: int) -> tuple[CutPoint, ...]:
    """The inner cuts that make the heaviest of `count` stages lightest. `totals` has the load before each place."""
    done = np.array(totals)
    spans = np.where(np.tri(len(done), dtype=bool), np.inf, done - done[:, None])
    heaviest, previous = spans[0], []
    for _ in range(count - 1):
        options = np.maximum(heaviest[:, None], spans)
        previous.append(options.argmin(0))
        heaviest = options.min(0)
    ends = [len(done) - 1]
    for starts in reversed(previous):
        ends.append(int(starts[ends[-1]]))
    return tuple(places[i] for i in ends[:0:-1])
