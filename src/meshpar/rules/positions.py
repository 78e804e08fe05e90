"""The implementations of `mp.attention` along split positions, with what each holds and computes."""

import math
from collections.abc import Callable
from functools import partial

from jax import Array

from meshpar.layout.grid import Axes
from meshpar.ops.attention import halo, ring
from meshpar.ops.attention.options import Window
from meshpar.ops.attention.parts import Contribution, Pass, Unfit
from meshpar.rules.rule import Implementation, Local, Unsupported
from meshpar.spmd.device import Device

MOVED = "an all-to-all to heads"


def along_positions(window: Window, length: int, matmuls: int) -> tuple[Implementation, ...]:
    window = Window(*(None if side is None or side >= length - 1 else side for side in window))
    if window.left is None and not window.right:
        gathered = Implementation("gathered keys", partial(_run, ring.on_gathered_keys, window), partial(_held, None))
        return gathered, Implementation("a ring", partial(_run, ring.round_a_ring, window), partial(_held, 3), True)
    flops = partial(_halo_flops, window, matmuls)
    return (Implementation("a halo", partial(_run, halo.with_halo, window), partial(_held, 1), flops=flops),)


def _axes(local: Local) -> Axes:
    return local.axes(len(local.op.inputs[0].shape) - 3)


def _run(
    spread: Callable[[Pass, Device, Axes], Contribution], window: Window, local: Local, *operands: Array
) -> list[Array]:
    device, axes = local.device, _axes(local)
    if spread is ring.round_a_ring and device.in_branch:
        raise Unsupported
    own = Pass(operands, local.op.name == "attention", local.op.params["options"]._replace(window=window))
    run = partial(spread, own, device, axes)
    try:
        return own.results(own.on_even_length(run) if window == (None, 0) else run())
    except Unfit:
        raise Unsupported from None


def _held(key_blocks: int | None, local: Local) -> float:
    """So many blocks of keys and values, or all; their gradients; and a part and the running total of the queries."""
    query, key = (math.prod(shape) for shape in local.operand_shapes[:2])
    size, is_backward = local.op.inputs[0].dtype.itemsize, local.op.name != "attention"
    wide, blocks = max(size, 4), key_blocks or local.device.grid.size(_axes(local))
    of_keys = 2 * key * blocks * (size + is_backward * (wide if key_blocks else size))
    return of_keys + query * (2 * wide + (3 if is_backward else 1) * size)


def _halo_flops(window: Window, matmuls: int, local: Local) -> float:
    """The devices at the ends compute their missing neighbours' parts too, and drop them."""
    shape = local.operand_shapes[0]
    reaches = halo.reaches(window, shape[-3], local.device.grid.size(_axes(local)))
    pairs = window.visible_pairs(shape[-3], shape[-3]) + sum(own.visible_pairs(n, n) for _, n, own in reaches)
    return 2 * matmuls * math.prod(shape) // shape[-3] * pairs
