"""Random draws. Threefry's bits are a function of the key and the element's index, so a device makes only its own."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from meshpar.graph.ir import Op, Value
from meshpar.layout.grid import Shape
from meshpar.rules.elementwise import elementwise
from meshpar.rules.padded import Padded, on_zeros
from meshpar.rules.registry import gathered, rule
from meshpar.rules.rule import Local, Rule, every_dim, leading_dims, make_rule


def _is_threefry(op: Op) -> bool:
    """Other generators draw differently for a batch of keys than for each alone."""
    return any(str(value.dtype) == "key<fry>" for value in (*op.inputs, *op.outputs))


@rule("random_seed", "random_fold_in", "random_clone")
def _per_key(op: Op) -> Rule:
    alike = all(len(value.shape) in (0, len(op.outputs[0].shape)) for value in op.inputs)
    return elementwise(op) if _is_threefry(op) and alike else gathered(op)


@rule("random_split", "random_gamma", "random_poisson")
def _split(op: Op) -> Rule:
    """Each key makes all of its own results."""
    count = len(op.inputs[0].shape) if _is_threefry(op) else 0
    return make_rule(op, leading_dims(op.inputs, count), leading_dims(op.outputs, count), padded=on_zeros)


@rule("random_bits")
def _bits(op: Op) -> Rule:
    streams = (len(op.outputs), op.params["bit_width"])
    if not (_is_threefry(op) and op.partitionable and (len(op.outputs) == 1 or streams == (2, 32))):
        return _split(op)
    sides = [every_dim(op.inputs[0])], [every_dim(value) for value in op.outputs]
    return make_rule(op, *sides, local=_draw_locally, padded=_draw_rows)


def _draw_locally(local: Local, keys: Array) -> list[Array]:
    op, shape = local.op, local.shape()
    if shape[keys.ndim :] == tuple(op.params["shape"]):
        return op.bind(keys)
    return _draw(op, keys, shape, lambda dim: local.positions(dim, np.uint32))


def _draw_rows(padded: Padded, keys: Value) -> list[Value]:
    op, shape, extents = padded.op, padded.shape(), padded.results[0]
    drawn = extents[len(keys.shape) :]
    if not any(extent.is_padded for extent in drawn[1:]) and not any(extent.is_interleaved for extent in drawn):
        return padded.bind(keys, shape=shape[len(keys.shape) :])  # Each element keeps its index.

    def numbers(dim: int) -> Array:
        return extents[dim].read(lax.iota(np.uint32, shape[dim]))[0]

    return padded.decompose(lambda keys: _draw(op, keys, shape, numbers), keys)


def _draw(op: Op, keys: Array, shape: Shape, positions: Callable[[int], Array]) -> list[Array]:
    """The elements of `op`'s draw that lie at these positions along each dimension."""
    data = jax.random.key_data(keys)
    words = (lax.expand_dims(data[..., i], range(keys.ndim, len(shape)) if keys.ndim else ()) for i in range(2))
    high, low = threefry2x32_p.bind(*words, *_element_numbers(shape, op.outputs[0].shape, keys.ndim, positions))
    if len(op.outputs) == 2:
        return [high, low]
    if op.params["bit_width"] == 64:
        return [high.astype(np.uint64) << 32 | low.astype(np.uint64)]
    return [(high ^ low).astype(op.outputs[0].dtype)]


def _element_numbers(shape: Shape, whole: Shape, first: int, positions: Callable[[int], Array]) -> tuple[Array, Array]:
    """The high and low words of each element's row-major index in one key's whole draw."""
    high = low = jnp.zeros(shape, np.uint32)
    for dim in range(first, len(shape)):
        position, stride = positions(dim), math.prod(whole[dim + 1 :])
        term = lax.broadcast_in_dim(position * np.uint32(stride % 2**32), shape, (dim,))
        low += term
        if math.prod(whole[first:]) > 2**32:
            upper = lax.mulhi(position, jnp.full_like(position, stride % 2**32)) + position * np.uint32(stride >> 32)
            high += lax.broadcast_in_dim(upper, shape, (dim,)) + (low < term).astype(np.uint32)
    return high, low
