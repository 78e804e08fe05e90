"""Cuts arrays into each device's piece and joins them again, in NumPy, so that it shares no code with the product."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from meshpar.layout.layout import Partial, Split


def is_key(x):
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def raw(x):
    return jax.random.key_data(x) if is_key(x) else x


def _places(sizes):
    return list(itertools.product(*map(range, sizes)))


def _held(shape, layout, sizes, place):
    """The index of the elements that the device at `place` holds."""
    masks = [np.ones(size, bool) for size in shape]
    for placement, size, index in zip(layout, sizes, place):
        if isinstance(placement, Split):
            length = shape[placement.dim]
            run = max(length // (placement.outer * size), 1)
            masks[placement.dim] &= np.arange(length) // run % size == index
    return np.ix_(*map(np.flatnonzero, masks))


def _parts(x, reduction, count, rng, one_holder):
    """`count` arrays that reduce to `x`, none of them trivial."""
    holder = rng.integers(count, size=x.shape)
    if reduction != "sum":
        other = rng.permutation(x.flatten()).reshape(x.shape)
        with np.errstate(invalid="ignore"):
            beaten = np.where(other < x if reduction == "max" else other > x, other, x)
        return [np.where(holder == i, x, beaten) for i in range(count)]
    if one_holder or x.dtype == bool or (x.dtype.itemsize == 1 and not jnp.issubdtype(x.dtype, jnp.integer)):
        return [np.where(holder == i, x, np.zeros_like(x)) for i in range(count)]
    noise = [rng.integers(1, 4, x.shape).astype(x.dtype) for _ in range(count - 1)]
    with np.errstate(over="ignore"):
        return [np.asarray(x - sum(noise)).astype(x.dtype), *noise]


def cut(x, layout, sizes, one_holder=False):
    """Every device's piece of `x`, stacked. A pending sum of keys needs `one_holder` of each element."""
    rng, parts = np.random.default_rng(0), {(): np.asarray(x)}
    partial = [axis for axis, placement in enumerate(layout) if isinstance(placement, Partial)]
    for axis in partial:
        parts = {
            (*place, i): part
            for place, whole in parts.items()
            for i, part in enumerate(_parts(whole, layout[axis], sizes[axis], rng, one_holder))
        }
    return np.stack([parts[tuple(p[a] for a in partial)][_held(x.shape, layout, sizes, p)] for p in _places(sizes)])


def joined(pieces, shape, layout, sizes):
    """The whole arrays that stacked `pieces` make up: one for each replica."""
    pieces = np.asarray(pieces).reshape(*sizes, *pieces.shape[1:])
    for axis, placement in enumerate(layout):
        if isinstance(placement, Partial):
            reduce = {"sum": np.add, "max": np.maximum, "min": np.minimum}[placement].reduce
            wide = np.float32 if jnp.issubdtype(pieces.dtype, jnp.floating) and pieces.itemsize < 4 else pieces.dtype
            with np.errstate(invalid="ignore"):
                total = reduce(pieces.astype(wide), axis, keepdims=True).astype(pieces.dtype)
            pieces = np.broadcast_to(total, pieces.shape)
    wholes = {}
    for place in _places(sizes):
        replica = tuple(index for index, placement in zip(place, layout) if placement is None)
        whole, held = wholes.setdefault(replica, np.zeros(shape, pieces.dtype)), _held(shape, layout, sizes, place)
        assert pieces[place].shape == whole[held].shape
        whole[held] = pieces[place]
    return list(wholes.values())


def compile_on_pieces(fn, stacked, grid):
    """`fn` from one device's list of pieces to another, for arguments and results that stack all devices' pieces."""
    every = jax.P(grid.names)
    mapped = jax.shard_map(
        lambda stacks: [raw(result)[None] for result in fn([stack[0] for stack in stacks])],
        mesh=grid.jax_mesh,
        in_specs=every,
        out_specs=every,
        check_vma=False,
    )
    return jax.jit(mapped).lower(stacked).compile({"xla_backend_optimization_level": 0})


def assert_same(got, want, message):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), message
    if not jnp.issubdtype(want.dtype, jnp.inexact):
        return np.testing.assert_array_equal(got, want, err_msg=message)
    precision = float(jnp.finfo(want.dtype).eps) * (100 if want.itemsize >= 4 else 4 if want.itemsize == 2 else 0)
    got, want = (x.astype(np.complex128 if jnp.iscomplexobj(want) else np.float64) for x in (got, want))
    largest = np.abs(want[np.isfinite(want)]).max(initial=1)
    np.testing.assert_allclose(got, want, rtol=0, atol=precision * math.ceil(largest), err_msg=message)
