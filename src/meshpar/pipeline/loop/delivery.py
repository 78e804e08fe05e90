"""Brings each stage its weights before the loop, and takes its totals back after it, in one all-to-all a bin."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from meshpar.annotate.trees import on_raw_keys
from meshpar.graph.ports import OUTSIDE, End
from meshpar.layout.layout import Partial, local_shape, with_placements
from meshpar.pipeline.loop.bins import Bin
from meshpar.pipeline.loop.crossing import is_spread
from meshpar.pipeline.loop.footprint import LoopFootprint
from meshpar.pipeline.loop.raw import raw, typed
from meshpar.pipeline.loop.slots import Slot
from meshpar.spmd.device import Device, identity
from meshpar.spmd.reshard import put_together, take_apart


class Delivery:
    """In an all-to-all, row r is a device's shard of all that rank r has in the bin."""

    def __init__(self, footprint: LoopFootprint, device: Device) -> None:
        self._footprint, self._slots, self._device, self._grid = footprint, footprint.slots, device, device.grid
        self._ranks = footprint.slots.loop.schedule.ranks

    def weights(self, bin_: Bin, operands: Sequence[Any]) -> Array:
        slots, grid, ranks = self._slots, self._grid, self._ranks

        def shard(slot: Slot, rank: int) -> Array:
            return raw(operands[slot.users[rank].reads[0].position])

        def whole(slot: Slot, shards: Array) -> Array:
            layouts = slots.target(slot.port.writes[0]).layout, slots.source(slot.port.reads[0]).layout
            return put_together(shards, *layouts, grid.mpmd, grid.sizes)

        first = bin_.largest
        like = shard(first, next(iter(first.users)))
        rows = [
            _packed(bin_, {slot: shard(slot, rank) for slot in bin_.on(rank)}, like, ranks) for rank in range(ranks)
        ]
        arrived = self._device.all_to_all(jnp.stack(rows), grid.mpmd)
        shaped = whole(first, arrived)

        def arranged(own: Sequence[Slot]) -> Array:
            shapes = {slot: shard(slot, next(iter(slot.users))).shape for slot in own}
            return _packed(bin_, {s: whole(s, _unpacked(bin_, s, arrived, shapes[s])) for s in own}, shaped, 1)

        return typed(shaped if len(bin_.offsets) == 1 else self._by_rank(bin_, arranged), first.dtype)

    def results(self, stored: Mapping[Bin, Array]) -> list[Any]:
        slots, grid, bins, found = self._slots, self._grid, self._footprint.bins, []
        finished = functools.cache(lambda slot: self._finished(slot, bins[slot].read(slot, stored[bins[slot]])))
        returned = functools.cache(lambda bin_: self._returned(bin_, stored[bin_]))
        for i, outside in enumerate(slots.run.results):
            port = slots.into[End(OUTSIDE, i)]
            slot, rank = slots.accumulators[port.reads[0]], slots.ranks[port.reads[0].region]
            if port.chunks:
                found.append(jnp.concatenate([finished(slots.accumulators[end]) for end in port.reads[:: self._ranks]]))
            elif is_spread(outside.layout, grid):
                shape = local_shape(outside.value.shape, outside.layout, grid.sizes)
                found.append(_unpacked(bins[slot], slot, returned(bins[slot]), shape)[rank])
            elif grid.mpmd:
                how: Any = outside.layout[grid.mpmd[0]]
                is_mine = self._device.index(grid.mpmd) == rank
                found.append(on_raw_keys(lambda x: jnp.where(is_mine, x, identity(how, x.dtype)), finished(slot)))
            else:
                found.append(finished(slot))
        return found

    def _finished(self, slot: Slot, x: Array) -> Array:
        inside, grid = self._slots.source(slot.port.reads[0]), self._grid
        if isinstance(inside.layout[-1], Partial):
            return x.astype(inside.value.dtype)
        if inside.layout[-1] is None:  # The loop ran once, on replicated values.
            return typed(x[0], slot.dtype)
        time = (len(grid.devices),)
        joined = put_together(x, with_placements(inside.layout, [(time[0], None)]), inside.layout, time, grid.sizes)
        return typed(joined, slot.dtype)

    def _returned(self, bin_: Bin, stored: Array) -> Array:
        grid = self._grid

        def shards(slot: Slot) -> Array:
            cut = self._slots.target(slot.port.writes[0]).layout
            held = with_placements(cut, [(axis, None) for axis in grid.mpmd])
            x = self._finished(slot, bin_.read(slot, stored))
            return on_raw_keys(lambda x: take_apart(x, held, cut, grid.mpmd, grid.sizes), x)

        like = shards(bin_.largest)

        def arranged(own: Sequence[Slot]) -> Array:
            return jax.vmap(lambda row: _packed(bin_, dict(zip(own, row)), like[0], self._ranks), axis_size=len(like))(
                [shards(slot) for slot in own]
            )

        rows = like if len(bin_.offsets) == 1 else self._by_rank(bin_, arranged)
        return on_raw_keys(lambda x: self._device.all_to_all(x, grid.mpmd), rows)

    def _by_rank(self, bin_: Bin, fn: Callable[[Sequence[Slot]], Array]) -> Array:
        """`fn` of the slots that this device's rank has in the bin."""
        owned = [bin_.on(rank) for rank in range(self._ranks)]
        kinds = list(dict.fromkeys(owned))
        index = self._device.pick(list(map(kinds.index, owned)), self._grid.mpmd)
        return lax.switch(index, [functools.partial(fn, own) for own in kinds])


def _packed(bin_: Bin, parts: Mapping[Slot, Array], like: Array, ways: int) -> Array:
    """An array `like` the bin or like one of its `ways` shards, with each part at its place."""
    if bin_.largest in parts:
        return parts[bin_.largest]
    pieces, end = list[Array](), 0
    for slot, part in parts.items():
        start = bin_.offsets[slot] // ways
        pieces, end = [*pieces, jnp.zeros(start - end, like.dtype), part.ravel()], start + part.size
    return jnp.concatenate([*pieces, jnp.zeros(like.size - end, like.dtype)]).reshape(like.shape)


def _unpacked(bin_: Bin, slot: Slot, rows: Array, shape: Sequence[int]) -> Array:
    """The slot's part of each row, in `shape`."""
    if slot is bin_.largest:
        return rows
    start, ways = bin_.offsets[slot] // len(rows), len(rows)
    return lax.slice_in_dim(rows.reshape(ways, -1), start, start + slot.size // ways, axis=1).reshape(ways, *shape)
