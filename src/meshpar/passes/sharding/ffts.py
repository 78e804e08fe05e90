"""Takes an FFT over split dimensions apart, so that an axis can wait on one dimension while another is transformed.

fftn(u), split by rows    ->    fft(fft2(u), axis=0), with an all-to-all between the two
"""

import math
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from meshpar.analysis.annotated import AnnotatedStep
from meshpar.analysis.propagate import Marks
from meshpar.graph.decompose import decomposed
from meshpar.graph.ir import Op


def take_ffts_apart(step: AnnotatedStep) -> None:
    if any(map(_has_parts, step.block.walk())):
        marks = step.marks
        for inner in step.block.blocks():
            inner.ops = [new for op in inner.ops for new in (_parts(op, marks) if _has_parts(op) else [op])]
        step.changed()


def _has_parts(op: Op) -> bool:
    return op.name == "fft" and len(op.params["fft_lengths"]) > 1 and op.inputs[0].nbytes > 0 and not op.site.manual


def _parts(op: Op, marks: Marks) -> list[Op]:
    shape, grid = op.inputs[0].shape, marks.grid
    first = len(shape) - len(op.params["fft_lengths"])
    axes = [
        {mark.axis for value in (*op.inputs, *op.outputs) for mark in marks.at(value, dim)} for dim in range(len(shape))
    ]
    split, ways = [dim for dim in range(first, len(shape)) if axes[dim]], grid.size(set().union(*axes))
    if not split or any(size % ways == 0 for size in shape[:first]):  # The axes can all wait on the batch.
        return [op]
    last = min(split[-1] + 1, len(shape) - 1)
    return decomposed(partial(_in_parts, op, range(first, last), ways), op.inputs, op.outputs[0], op.site)


def _in_parts(op: Op, alone: range, ways: int, x: Array) -> Array:
    """Each dimension in `alone` is transformed by itself, and those after them together."""
    kind = op.params["fft_type"]
    rest = partial(lax.fft, fft_type=kind, fft_lengths=op.params["fft_lengths"][len(alone) :])
    if kind in (lax.FftType.FFT, lax.FftType.RFFT):
        x = rest(x)
        for dim in reversed(alone):
            x = _along(x, dim, lax.FftType.FFT, ways)
        return x
    for dim in alone:  # The transform that gives real numbers must come last.
        x = _along(x, dim, lax.FftType.IFFT, ways)
    return rest(x)


def _along(x: Array, dim: int, kind: lax.FftType, ways: int) -> Array:
    """Half a spectrum has an odd length. If the axes fit nowhere else, that dimension gets spare rows."""
    others, length = x.shape[:dim] + x.shape[dim + 1 :], x.shape[-1]
    if math.prod(others) % ways and length > ways:
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(0, -length % ways, 0)])
    x = jnp.moveaxis(lax.fft(jnp.moveaxis(x, dim, -1), kind, (x.shape[dim],)), -1, dim)
    return x if x.shape[-1] == length else lax.slice_in_dim(x, 0, length, axis=-1)
