"""Runs any schedule as one `lax.scan` over its ticks.

In a tick each rank goes through a flat chain of `cond(is it my turn, section, nothing)`, and then all
ranks exchange their send buffers. `ppermute` waits for every device, so it is never inside a branch. (One
`lax.switch` in place of the chain would copy every buffer each tick.)
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from meshpar.annotate.trees import is_key, on_raw_keys
from meshpar.graph.ports import OUTSIDE, End, Port
from meshpar.graph.settings import needs_x64, x64_if
from meshpar.layout.layout import Partial, with_placements
from meshpar.pipeline.loop.accumulate import Total, total_of
from meshpar.pipeline.loop.crossing import is_spread
from meshpar.pipeline.loop.slots import Slot, Slots, raw_type
from meshpar.pipeline.schedule.actions import TURN
from meshpar.program import Buffer, Program, Run
from meshpar.spmd.device import Device, identity
from meshpar.spmd.reshard import put_together, take_apart

RunProgram = Callable[[Program, Sequence[Any], Device, Mapping[Buffer, Total]], list[Any]]
Carry = dict[Slot, Array]


def run_pipeline(run: Run, operands: Sequence[Any], device: Device, run_program: RunProgram) -> list[Any]:
    with x64_if(needs_x64(buffer.value for region in run.regions for buffer in region.results)):
        return _Executor(cast(Slots, run.footprint), device, run_program).run(operands)


def _raw(x: Any) -> Array:
    x = x if isinstance(x, jax.Array) else jnp.asarray(x)
    if is_key(x.dtype):
        return jax.random.key_data(x)
    dtype = raw_type(x.dtype).dtype
    return x if dtype == x.dtype else lax.bitcast_convert_type(x, dtype)


def _typed(raw: Array, dtype: Any) -> Array:
    if is_key(dtype):
        return jax.random.wrap_key_data(raw, dtype=dtype)
    return raw if raw.dtype == dtype else lax.bitcast_convert_type(raw, dtype)


def _empty(slot: Slot, *leading: int) -> Array:
    element = raw_type(slot.dtype)
    return jnp.zeros((*leading, *slot.shape, *element.shape), element.dtype)


class _Executor:
    def __init__(self, slots: Slots, device: Device, run_program: RunProgram) -> None:
        self._slots, self._device, self._run_program = slots, device, run_program
        self._loop, self._grid = slots.loop, slots.grid
        self._rank = device.index(self._grid.mpmd)
        self._into = {end: port for port in slots.ports for end in port.writes}
        self._out_of = {end: port for port in slots.ports for end in port.reads}
        self._entered: dict[Port, Any] = {}

    def run(self, operands: Sequence[Any]) -> list[Any]:
        slots = self._slots
        self._enter(operands)
        start = {slot: _empty(slot) for slot in slots.of("sends")}
        start |= {slot: _empty(slot, slot.depth) for slot in slots.of("stashes")}
        for end, slot in slots.accumulators.items():
            how: Any = slots.source(end).layout[-1]
            if slot not in start:
                is_total = isinstance(how, Partial)
                start[slot] = jnp.full(slot.shape, identity(how, slot.dtype)) if is_total else _empty(slot, slot.depth)

        def tick(buffers: list[Array], turns: Array) -> tuple[list[Array], None]:
            after = self._tick(dict(zip(start, buffers)), turns)
            return [after[slot] for slot in start], None

        buffers, _ = lax.scan(tick, list(start.values()), jnp.asarray(self._table())[self._rank])
        return self._leave(dict(zip(start, buffers)))

    def _table(self) -> np.ndarray:
        """[rank, tick, row] holds a (stage, microbatch). Three rows are actions, and two are what has just arrived."""
        schedule = self._loop.schedule
        table = np.full((schedule.ranks, len(schedule.ticks) + 1, 5, 2), -1, np.int32)
        for t, tick in enumerate(schedule.ticks):
            for rank, actions in enumerate(tick):
                for kind, stage, microbatch in actions:
                    table[rank, t, TURN[kind]] = stage, microbatch
                    if kind != "W":
                        receiver = (rank + (1 if kind == "F" else -1)) % schedule.ranks
                        table[receiver, t + 1, 3 + TURN[kind]] = stage, microbatch
        return table[:, :-1]

    def _tick(self, buffers: Carry, turns: Array) -> Carry:
        slots, sections = self._slots, self._loop.sections
        arrived = {slot: buffers[slot] for slot in slots.pairs}
        buffers = buffers | {slot: _empty(slot) for slot in slots.pairs}
        done = jnp.int32(0)

        def on_turn(row: int, stage: int, work: Callable[[Array, Carry], Carry], written: list[Slot]) -> None:
            """`done` ties each turn to the one before, so that every rank meets its collectives in one order."""
            nonlocal done

            def branch(count: Array, *state: Array) -> list[Array]:
                changed = work(turns[row, 1], buffers | dict(zip(written, state)))
                return [count + 1, *(changed[slot] for slot in written)]

            state = [done, *(buffers[slot] for slot in written)]
            is_turn = (turns[row, 0] == stage) & (done >= 0)
            state = branch(*state) if self._is_always() else lax.cond(is_turn, branch, lambda *s: list(s), *state)
            done = state.pop(0)
            buffers.update(zip(written, state))

        for region, (kind, stage) in enumerate(sections):
            early = [port for port in slots.sends if port in slots.stashes and port.reads[0].region == region]
            if early:
                receive = functools.partial(self._receive, early, arrived)
                on_turn(3 + TURN[kind], stage, receive, [slots.stashes[port] for port in early])
        for region in sorted(range(len(sections)), key=lambda r: (TURN[sections[r].kind], sections[r].stage)):
            written = [self._written(End(region, i)) for i in range(len(slots.run.regions[region].results))]
            kind, stage = sections[region]
            on_turn(TURN[kind], stage, functools.partial(self._section, region, arrived), written)
        for slot, pairs in slots.pairs.items():
            # Always true. It keeps the exchange at the end of the tick; between two sections it is a second barrier.
            held_back = jnp.where(done >= 0, buffers[slot], jnp.zeros_like(buffers[slot]))
            buffers[slot] = self._device.permute(held_back, self._grid.mpmd, list(pairs.items()))
        return buffers

    def _is_always(self) -> bool:
        """Gradient accumulation has one section, which runs in every tick."""
        schedule = self._loop.schedule
        return schedule.ranks == 1 and len(self._loop.sections) == 1 and len(schedule.ticks) == schedule.microbatches

    def _written(self, end: End) -> Slot:
        slots, port = self._slots, self._out_of[end]
        return slots.accumulators.get(end) or slots.sends.get(port) or slots.stashes[port]

    def _receive(self, ports: list[Port], arrived: Carry, microbatch: Array, buffers: Carry) -> Carry:
        stashes, sends = self._slots.stashes, self._slots.sends
        return {stashes[port]: _stored(buffers[stashes[port]], arrived[sends[port]], microbatch) for port in ports}

    def _section(self, region: int, arrived: Carry, microbatch: Array, buffers: Carry) -> Carry:
        slots, overlap = self._slots, self._loop.overlap
        program, lanes = slots.run.regions[region], []
        written = [(buffer, self._written(End(region, i))) for i, buffer in enumerate(program.results)]
        changed = {slot: buffers[slot] for buffer, slot in written if buffer in slots.added_by_row}
        for lane in range(overlap):
            args = []
            for i, param in enumerate(program.params):
                port = self._into[End(region, i)]
                if port in self._entered:
                    args.append(self._entered[port])
                    continue
                stash = slots.stashes.get(port)
                held = arrived[slots.sends[port]] if stash is None else _loaded(buffers[stash], microbatch)
                args.append(_typed(held[lane], param.value.dtype))
            device = replace(self._device, microbatch=microbatch * overlap + lane, in_branch=bool(self._grid.mpmd))
            totals = {buffer: total_of(buffer, changed[slot]) for buffer, slot in written if slot in changed}
            lanes.append(self._run_program(program, args, device, totals))
            changed = {slot: total for (_, slot), total in zip(written, lanes[-1]) if slot in changed}
        for i, ((buffer, slot), values) in enumerate(zip(written, zip(*lanes))):
            end = End(region, i)
            if buffer in slots.added_by_row:
                continue
            if end in slots.accumulators and isinstance(buffer.layout[-1], Partial):
                changed[slot] = functools.reduce(lambda a, term: total_of(buffer, a).plus(term), values, buffers[slot])
                continue
            raw = jnp.stack(list(map(_raw, values)))
            if end in slots.accumulators:
                first = (microbatch * overlap).astype(np.uint32)
                changed[slot] = lax.dynamic_update_slice_in_dim(buffers[slot], raw, first, 0)
            else:
                changed[slot] = raw if slot in slots.pairs else _stored(buffers[slot], raw, microbatch)
        return changed

    def _enter(self, operands: Sequence[Any]) -> None:
        slots, grid, delivered = self._slots, self._grid, {}
        for slot in slots.of("weights"):
            shards = {rank: _raw(operands[port.reads[0].position]) for rank, port in slot.users.items()}
            port, absent = slot.port, jnp.zeros_like(next(iter(shards.values())))
            stack = jnp.stack([shards.get(rank, absent) for rank in range(self._loop.schedule.ranks)])
            layouts = slots.target(port.writes[0]).layout, slots.source(port.reads[0]).layout
            whole = put_together(self._device.all_to_all(stack, grid.mpmd), *layouts, grid.mpmd, grid.sizes)
            delivered[slot] = _typed(whole, slot.dtype)
        for port in (port for port in slots.ports if port.enters):
            x = delivered[slots.weights[port]] if port in slots.weights else operands[port.reads[0].position]
            if port.chunks:
                rows, number = len(x) // port.chunks, self._loop.chunk_numbers[port]
                x = lax.slice_in_dim(x, number * rows, (number + 1) * rows)
            self._entered[port] = x

    def _leave(self, buffers: Carry) -> list[Any]:
        slots, grid = self._slots, self._grid

        @functools.cache
        def finished(slot: Slot) -> Array:
            inside, x = slots.source(slot.port.reads[0]), buffers[slot]
            if isinstance(inside.layout[-1], Partial):
                return x.astype(inside.value.dtype)
            if inside.layout[-1] is None:  # The loop ran once, on replicated values.
                return _typed(x[0], slot.dtype)
            time = (len(grid.devices),)
            joined = put_together(x, with_placements(inside.layout, [(time[0], None)]), inside.layout, time, grid.sizes)
            return _typed(joined, slot.dtype)

        @functools.cache
        def returned(slot: Slot) -> Array:
            """Row r is this rank's shard of what rank r holds."""
            cut = slots.target(slot.port.writes[0]).layout
            held = with_placements(cut, [(axis, None) for axis in grid.mpmd])
            return on_raw_keys(
                lambda x: self._device.all_to_all(take_apart(x, held, cut, grid.mpmd, grid.sizes), grid.mpmd),
                finished(slot),
            )

        results = []
        for i, outside in enumerate(slots.run.results):
            port = self._into[End(OUTSIDE, i)]
            slot, rank = slots.accumulators[port.reads[0]], slots.ranks[port.reads[0].region]
            if port.chunks:
                own = port.reads[:: self._loop.schedule.ranks]
                results.append(jnp.concatenate([finished(slots.accumulators[end]) for end in own]))
            elif is_spread(outside.layout, grid):
                results.append(returned(slot)[rank])
            elif grid.mpmd:
                how: Any = outside.layout[grid.mpmd[0]]
                mine = on_raw_keys(lambda x: jnp.where(self._rank == rank, x, identity(how, x.dtype)), finished(slot))
                results.append(mine)
            else:
                results.append(finished(slot))
        return results


def _position(stash: Array, microbatch: Array) -> Array:
    return microbatch.astype(np.uint32) % np.uint32(len(stash))


def _stored(stash: Array, x: Array, microbatch: Array) -> Array:
    return lax.dynamic_update_index_in_dim(stash, x, _position(stash, microbatch), 0)


def _loaded(stash: Array, microbatch: Array) -> Array:
    return lax.dynamic_index_in_dim(stash, _position(stash, microbatch), keepdims=False)
