"""Stencils as people write them. Each maps a grid to a grid of the same size, or of half of it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from helpers import normal

INNER = np.s_[1:-1, 1:-1]


def laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[INNER]


def fluxes(u):
    padded = jnp.pad(u, ((1, 1), (0, 0)), "edge")
    flux = jnp.tanh(padded[1:] * padded[:-1])
    return u - (flux[1:] - flux[:-1])


def ghost_cells(u):
    cells = jnp.zeros((len(u) + 2, u.shape[1])).at[1:-1].set(u)
    cells = cells.at[0].set(-cells[1]).at[-1].set(cells[-2])
    return cells[2:] * cells[:-2]


def red_and_black(u):
    u = u.at[1:-1:2].set(u[:-2:2] * u[2::2])
    return u.at[2:-1:2].add(u[1:-2:2] + u[3::2])


def convolve(u, mode, stride=1):
    padded = jnp.pad(u, ((2, 2), (1, 1)), mode)[None, None]
    return lax.conv(padded, normal(1, 1, 5, 3) * u.mean(), (stride, stride), "VALID")[0, 0]


def time_steps(u):
    """The loop reads coefficients of the interior's size, and its gradient keeps fluxes of each step."""
    speed = jnp.cos(u[1:-1])
    return lax.scan(lambda u, _: (fluxes(u).at[1:-1].add(speed * u[2:] / 8), None), u, length=2)[0]


def wide(u, mode):
    padded = jnp.sin(jnp.pad(u, 2, mode))
    return padded[4:, 2:-2] - padded[:-4, 1:-3] * padded[3:-1, 4:]


MODES = ("constant", "reflect", "symmetric", "edge", "wrap")
STENCILS = {
    "set": lambda u: u.at[1:-1].set(u[2:] * u[:-2]),
    "add": lambda u: u.at[1:-1].add(u[2:] * u[:-2]),
    "set in two dimensions": lambda u: u.at[INNER].set(jnp.sin(laplacian(u))),
    "add in two dimensions": lambda u: u.at[INNER].add(laplacian(u) * u[INNER]),
    "subtract": lambda u: u.at[1:].subtract(jnp.diff(u, axis=0)),
    "multiply": lambda u: u.at[:-1, 1:].multiply(u[1:, :-1], unique_indices=True),
    "update slice": lambda u: lax.dynamic_update_slice(u, laplacian(u), (1, 1)),
    "index array": lambda u: u.at[jnp.arange(1, len(u) - 1)].add(u[np.arange(2, len(u))]),
    "boundaries": lambda u: u.at[0].set(u[1]).at[-1, 1:-1].set(1).at[1:-1, 0].set(u[2:, 1]).at[:2].add(u[2:4]),
    "a box": lambda u: u.at[13:101, 5:40].add(2.0).at[9:70].set(3),
    "every other row": lambda u: u.at[::2].set(jnp.sin(u[1::2])),
    "chessboard": lambda u: u.at[::2, 1::2].add(u[1::2, ::2]),
    "red and black": red_and_black,
    "gradient": lambda u: jnp.hypot(*jnp.gradient(u)),
    "padded result": lambda u: u + jnp.pad(laplacian(u), 1),
    "coefficients": lambda u: u.at[1:-1].add(u[2:] * normal(len(u) - 2, 1) * jnp.linspace(0, 1, len(u) - 2)[:, None]),
    "fluxes": fluxes,
    "ghost cells": ghost_cells,
    "time steps": time_steps,
    "recomputed": lambda u: u.at[1:].set(jax.checkpoint(jnp.sin)(lax.cond(u[0, 0] > 0, jnp.cos, jnp.tanh, u[:-1]))),
    "in a loop": lambda u: lax.fori_loop(0, 1, lambda _, u: u.at[INNER].add(0.1 * laplacian(u)), u),
    **{mode: lambda u, mode=mode: laplacian(jnp.pad(u, 1, mode)) for mode in MODES},
    **{f"wide {mode}": lambda u, mode=mode: wide(u, mode) for mode in ("reflect", "edge", "wrap")},
    "odd reflection": lambda u: laplacian(jnp.pad(u, 1, "reflect", reflect_type="odd")),
    "box filter": lambda u: lax.reduce_window(jnp.pad(u, 1, "edge"), 0.0, lax.add, (3, 3), (1, 1), "VALID"),
    "mirrored convolution": lambda u: convolve(u, "reflect"),
    "strided circular convolution": lambda u: convolve(u, "wrap", 2),
}


def random_stencil(seed):
    """Cuts, pads, updates and combinations of a grid, drawn at random, that end at the grid's size."""

    def stencil(u):
        rng, values = np.random.default_rng(seed), [u]

        def pick(options):
            return options[rng.integers(len(options))]

        def fitted(x, shape):
            lows = [int(rng.integers(min(0, new - old), max(0, new - old) + 1)) for old, new in zip(x.shape, shape)]
            if all(old >= new for old, new in zip(x.shape, shape)):
                return x[tuple(slice(-low, new - low) for low, new in zip(lows, shape))]
            return lax.pad(x, 0.5, [(low, new - old - low, 0) for low, old, new in zip(lows, x.shape, shape)])

        def places():
            trimmed = [slice(pick([0, 1, 2]), pick([None, -1, -2]), step) for step in (1, 1, 2)]
            return pick([slice(None), *trimmed, pick([0, 1, -1, slice(2), slice(-3, None)])])

        def updated(x, y):
            index = places(), places()
            shape = x[index].shape
            new = fitted(y, (1, 1, *shape)[-2:]).reshape(shape) if rng.random() < 0.8 else y[0, 0]
            return getattr(x.at[index], pick(["set", "add", "subtract", "max"]))(new)

        def convolved(x, y):
            kernel, edges = y[: pick([1, 2, 3]), :3], rng.integers(3, size=(2, 2)).tolist()
            stride, spacing = (pick([1, 1, 2]), 1), (pick([1, 2]), 1)
            if rng.random() < 0.4:
                return lax.reduce_window(x, 0.0, lax.add, kernel.shape, stride, edges, window_dilation=spacing)
            return lax.conv_general_dilated(x[None, None], kernel[None, None], stride, edges, None, spacing)[0, 0]

        steps = [
            updated,
            updated,
            convolved,
            lambda x, y: lax.scan(lambda c, s: (jnp.sin(c * s + x), fitted(y, x.shape) * c), x, normal(2))[1].sum(0),
            lambda x, y: lax.cond(y[0, 0] > 0, jax.checkpoint(jnp.sin), lambda x: x * fitted(y, x.shape), x),
            lambda x, y: x[pick([0, 1, 2]) : pick([None, -1]), pick([0, 1]) : pick([None, -2])],
            lambda x, y: jnp.pad(x, rng.integers(3, size=(2, 2)), pick(MODES)),
            lambda x, y: jnp.sin(x) * fitted(y, x.shape),
            lambda x, y: x + fitted(y, x.shape).mean(pick([0, 1]), keepdims=True),
            lambda x, y: jnp.concatenate([fitted(y, (pick([1, 2]), x.shape[1])), x]),
            lambda x, y: pick([x.T, x[::-1], jnp.roll(x, 1, 0), x * jnp.arange(len(x))[:, None] / 32]),
        ]
        for _ in range(rng.integers(2, 6)):
            values.append(pick(steps)(values[-1], pick(values)))
        return fitted(values[-1], u.shape)

    return stencil
