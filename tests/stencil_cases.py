"""Stencils as people write them. Each maps a grid to a grid of the same size, or of half of it."""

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
    "a box": lambda u: u.at[13:101, 5:40].add(2.0).at[9:70].set(u.mean()),
    "every other row": lambda u: u.at[::2].set(jnp.sin(u[1::2])),
    "chessboard": lambda u: u.at[::2, 1::2].add(u[1::2, ::2]),
    "red and black": red_and_black,
    "gradient": lambda u: jnp.hypot(*jnp.gradient(u)),
    "padded result": lambda u: u + jnp.pad(laplacian(u), 1),
    "coefficients": lambda u: u.at[1:-1].add(u[2:] * normal(len(u) - 2, 1) * jnp.linspace(0, 1, len(u) - 2)[:, None]),
    "fluxes": fluxes,
    "ghost cells": ghost_cells,
    "in a loop": lambda u: lax.fori_loop(0, 1, lambda _, u: u.at[INNER].add(0.1 * laplacian(u)), u),
    **{mode: lambda u, mode=mode: laplacian(jnp.pad(u, 1, mode)) for mode in MODES},
    **{f"wide {mode}": lambda u, mode=mode: wide(u, mode) for mode in ("reflect", "edge", "wrap")},
    "odd reflection": lambda u: laplacian(jnp.pad(u, 1, "reflect", reflect_type="odd")),
    "mirrored convolution": lambda u: convolve(u, "reflect"),
    "strided circular convolution": lambda u: convolve(u, "wrap", 2),
}
