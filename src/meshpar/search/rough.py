"""Time and memory from a step's totals, in microseconds of work. They only choose what is worth planning exactly."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from meshpar.cost.network import Tariff, tariff_of
from meshpar.cost.roofline import Roofline
from meshpar.hardware.hardware import Hardware, chip_of, usable_memory
from meshpar.layout.traffic import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, PERMUTE
from meshpar.search.parallelism import ON_BATCH, ON_EXAMPLES, MeshAxis, Parallelism, Use
from meshpar.search.totals import Amount, Room, Totals

_ACCUMULATOR_BYTES = 4
_BRANCHES = 5
"""A tick has about this many."""
_UNEVEN_TICKS = 1.1
"""The halves of a split backward pass fill the ticks this much less evenly."""


class Rough(NamedTuple):
    seconds: float
    memory: float
    """That of the leanest plan."""


class Storage(NamedTuple):
    """What a device's weights and state cost, in seconds and in bytes."""

    gather: float
    scatter: float
    """These two are paid in every microbatch, unless there is room to hold the weights and gradients whole."""
    once: float
    update: float
    lean: float
    weights: float
    gradients: float
    """These two are whole: the weights as they are used, and their accumulators."""
    share: float
    """A device stores this share of its weights."""


def ways(size: int, devices: int) -> float:
    """By how much `devices` shorten a dimension, given its padding."""
    return size / -(-size // devices)


class RoughModel:
    def __init__(self, totals: Totals, hardware: Hardware) -> None:
        self._totals, self._chip, self._usable = totals, chip_of(hardware), usable_memory(hardware)
        self._per_byte = Roofline(hardware).per_byte
        self._tariff, self._stages = functools.cache(self._find_tariff), functools.cache(self._find_stages)
        self._storage = functools.cache(self._find_storage)

    def of(self, one: Parallelism) -> Rough:
        totals, (microbatches, virtual, schedule, by_stack) = self._totals, one.looping
        ranks, passes = one.size(Use.PIPELINE), 1 + totals.trains
        share = -(-totals.rows // (one.size(*ON_BATCH) * microbatches)) / totals.rows
        share /= ways(totals.positions, one.size(Use.CONTEXT))
        storage = self._storage(Parallelism(one.axes, spreads_weights=one.spreads_weights, spreads_state=one.spreads_state))
        tensor, looped = one.size(Use.TENSOR), microbatches > 1 or ranks > 1
        in_flight = (ranks - 1 + ranks * virtual) / (ranks * virtual) if ranks > 1 else 1
        held = share * (min(in_flight, microbatches / ranks) * totals.saved.total() / (1 if ranks > 1 else 1))
        held = (held + share * totals.passing.total()) / tensor ** 0.8 * (2 if schedule == "zero_bubble" else 1)
        memory = storage.lean + held + self._split(totals.inputs, tensor) * share * microbatches / ranks
        memory += (ranks > 1 and (virtual > 1 or not by_stack)) * storage.weights * storage.share

        # The figures of a turn are for one microbatch on its way through all the stages.
        compute, whole = self._compute(one, share), storage.weights + storage.gradients
        has_room = looped and memory + whole * (1 - storage.share) <= self._usable
        if looped:
            compute += 2.5 * ranks * storage.gradients * (1 if has_room else storage.share) * self._per_byte
        moved = 0 if has_room else ranks * (passes * storage.gather + storage.scatter)
        once = storage.once + has_room * (storage.gather + storage.scatter)
        if not looped:
            moved, once = moved + once, 0
        turn = compute + self._activation_traffic(one, share, compute) + self._exposed(moved, compute)
        if ranks == 1:
            return Rough(microbatches * turn + once + storage.update, memory)

        typical, heaviest = self._stages(ranks * virtual, by_stack)
        waiting = (ranks - 1) / (3 if schedule == "zero_bubble" else 1)
        ticks = microbatches * virtual * max(ranks / microbatches, 1) ** (virtual > 1) + waiting
        seconds = turn * (ticks * typical + microbatches * (heaviest - typical))
        seconds *= _UNEVEN_TICKS if schedule == "zero_bubble" else 1
        stages = one.along(Use.PIPELINE)
        send = passes * self._seconds(PERMUTE, one.axes, stages, Amount(totals.width * share / tensor, 1))
        seconds += (ticks + waiting) * (send + _BRANCHES * self._chip.family.host_wait)
        if virtual > 1 or not by_stack:
            delivered = (storage.weights + storage.gradients) * storage.share
            once += self._seconds(ALL_TO_ALL, one.axes, stages, Amount(delivered, passes))
        return Rough(seconds + once + storage.update, memory)

    def _split(self, sizes: Mapping[Room, float], tensor: int) -> float:
        return sum(size / ways(room.units, tensor) for room, size in sizes.items())

    def _exposed(self, sending: float, compute: float) -> float:
        return sending - self._chip.efficiency.overlap * min(sending, compute)

    def _compute(self, one: Parallelism, share: float) -> float:
        found, tensor, expert = 0.0, one.size(Use.TENSOR), one.size(Use.EXPERT)
        for room, compute in self._totals.by_example.items():
            reading = compute.weight_bytes / ways(room.experts, expert) * self._per_byte
            found += max(compute.seconds * share, reading) / ways(room.units, tensor)
            found += compute.launches * self._chip.family.launch
        return found

    def _activation_traffic(self, one: Parallelism, share: float, compute: float) -> float:
        totals, tensor, context = self._totals, one.size(Use.TENSOR), one.size(Use.CONTEXT)

        def seconds(kind: str, use: Use, amount: Amount, scale: float = 1) -> float:
            return self._seconds(kind, one.axes, one.along(use), Amount(amount.size * share * scale, amount.count))

        found = seconds(ALL_REDUCE, Use.TENSOR, totals.reduced) + seconds(ALL_TO_ALL, Use.EXPERT, totals.routed)
        found += seconds(ALL_GATHER, Use.EXPERT, totals.looked_up, one.size(Use.EXPERT))
        for heads, mixed in totals.mixed.items() if context > 1 else ():
            keys = Amount(totals.keys[heads], mixed.count / 2)
            gathered = seconds(ALL_GATHER, Use.CONTEXT, keys, 1.5 * context / ways(heads, tensor))
            traded = seconds(ALL_TO_ALL, Use.CONTEXT, mixed, 1 / ways(heads, tensor))
            found += min(gathered + traded / 2, traded if heads % (tensor * context) == 0 else math.inf)
        return found

    def _find_storage(self, one: Parallelism) -> Storage:
        totals, (ranks, tensor, expert) = self._totals, (one.size(u) for u in (Use.PIPELINE, Use.TENSOR, Use.EXPERT))
        gather = scatter = once = lean = weights = gradients = stored = unsplit = 0.0
        for (shape, units, experts, is_stack, is_weight), holding in totals.stored.items():
            left, parts = list(shape), float(ranks)
            for dim, count in ((units, tensor), (experts, expert), (0 if is_stack else None, ranks)):
                if dim is not None and left[dim] >= count:
                    parts, left[dim] = parts * (1 if is_stack and dim == 0 else count), -(-left[dim] // count)
            in_place = one.along(Use.EXPERT) if experts is not None else ()
            spread = _dividing(left, [axis for axis in one.state_axes if axis not in in_place])
            own = tuple(axis for axis in spread if axis in one.weight_axes)
            count = math.prod(axis.size for axis in (own if is_weight else spread))
            lean, unsplit = lean + holding.nbytes / parts / count, unsplit + holding.nbytes
            if not is_weight:
                continue
            trained, uses = holding.trained / parts, holding.uses / ranks
            used, gradient = holding.as_used / parts, trained * holding.as_used / math.prod(shape) / max(len([0]), 1)
            gradient = used * min(holding.trained * holding.itemsize / holding.nbytes * 2, 1)
            rest = tuple(axis for axis in one.along(*ON_EXAMPLES) if axis not in (*own, *in_place))
            gather += self._seconds(ALL_GATHER, one.axes, own, Amount(used, uses))
            scatter += trained and self._seconds(ALL_GATHER, one.axes, own, Amount(gradient, uses))
            is_zero = len(spread) > len(own)
            summed = (gradient + (trained * holding.itemsize if is_zero else gradient)) / count
            once += trained and self._seconds(ALL_GATHER, one.axes, rest, Amount(summed, 1.5 * uses))
            weights, gradients = weights + used, gradients + trained * _ACCUMULATOR_BYTES
            stored, lean = stored + used / count, lean + 0
            lean += trained * _ACCUMULATOR_BYTES / math.prod(axis.size for axis in spread)
        update = totals.update * lean / (unsplit + sum(h.trained for h in totals.stored.values()) * 4 or 1)
        return Storage(gather, scatter, once, update, lean, weights, gradients, stored / (weights or 1))

    def _seconds(self, kind: str, axes: tuple[MeshAxis, ...], group: tuple[MeshAxis, ...], whole: Amount) -> float:
        """`whole` has the bytes of the larger side, on one device and over all the runs."""
        if not group:
            return 0.0
        size, (latency, per_byte, _) = self._tariff(kind, axes, group)
        sent = whole.size * (1 if kind == PERMUTE else (1 - 1 / size) * (2 if kind == ALL_REDUCE else 1))
        return whole.count * latency + sent * per_byte

    def _find_tariff(self, kind: str, axes: tuple[MeshAxis, ...], group: tuple[MeshAxis, ...]) -> tuple[int, Tariff]:
        size, devices = (math.prod(axis.size for axis in own) for own in (group, axes))
        inside = inside_domain(axes, self._chip.domain)
        members = math.prod(count for axis, count in zip(axes, inside) if axis in group)
        return size, tariff_of(self._chip, devices, kind, size, size // members)

    def _find_stages(self, stages: int, by_stack: bool) -> tuple[float, float]:
        """The shares of the work that a typical stage and the heaviest have."""
        layers = self._totals.layers
        if by_stack:
            layer, count = max(((w, len(list(run))) for w, run in itertools.groupby(layers[1:])), key=lambda p: p[1])
            typical = layer * -(-count // stages)
            return typical, typical + max(1 - layer * (count + 1), 0)
        low, high = max(*layers, 1 / stages), 1.0
        for _ in range(16):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if len(_packed(layers, middle)) <= stages else (middle, high)
        *_, typical, heaviest = sorted([0.0, *_packed(layers, high * 1.000001)])
        return typical, heaviest


def inside_domain(axes: Sequence[MeshAxis], domain: int) -> list[int]:
    """How many of each axis's devices share a domain, in a row-major mesh."""
    if math.prod(axis.size for axis in axes) <= domain:
        return [axis.size for axis in axes]
    found: list[int] = []
    for axis in reversed(axes):
        found.append(math.gcd(axis.size, domain))
        domain = domain // axis.size if domain % axis.size == 0 else 1
    return found[::-1]


def _dividing(shape: list[int], axes: Sequence[MeshAxis]) -> list[MeshAxis]:
    """The axes that a `Spread` finds room for."""
    found = []
    for axis in axes:
        if dims := [dim for dim, size in enumerate(shape) if size % axis.size == 0]:
            shape[dims[-1]] //= axis.size
            found.append(axis)
    return found


def _packed(layers: Sequence[float], most: float) -> list[float]:
    stages = [0.0]
    for work in layers:
        stages[-1:] = [stages[-1] + work] if stages[-1] + work <= most else [stages[-1], work]
    return stages
