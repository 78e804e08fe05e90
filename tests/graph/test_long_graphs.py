"""Planning follows a chain of any length, and visits a shared value once.

A walk that recurses would pass Python's limit on these chains, and one that forgets would never leave these diamonds.
"""

import jax.numpy as jnp
import pytest
from jax import lax

import meshpar as mp
from helpers import shaped

LONG = 1100


def repeated(fn, x, times):
    for _ in range(times):
        x = fn(x)
    return x


def chunked(w, batch, scale):
    chunks = (batch @ w).reshape(2, 8, 4)
    return lax.scan(lambda total, x: (total + (x @ w * scale).sum(), None), 0.0, chunks)[0]


def carried(fn):
    def step(w, batch):
        return lax.scan(lambda total, row: (repeated(fn, total, LONG), row @ w), w[0, 0], batch)

    return step


def recast(x):
    """Only whether its type is weak changes."""
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=not x.weak_type, sharding=None)


def regrouped(w, batch):
    rows = repeated(lambda x: x.reshape(8, 8).reshape(8, 2, 4), batch, LONG // 2)
    return lax.map(lambda row: row @ w, rows)


STEPS = {
    "terms of a total": carried(lambda total: total + 1),
    "casts of a carry": carried(recast),
    "reshapes of the batch": regrouped,
    "transposes of the batch": lambda w, batch: repeated(jnp.transpose, batch, LONG) @ w,
    "a long scale": lambda w, batch: chunked(w, batch, repeated(jnp.sin, jnp.full((8, 4), w[0, 0]), LONG)),
    "a shared scale": lambda w, batch: chunked(w, batch, repeated(lambda x: x * x, jnp.full((8, 4), w[0, 0]), 50)),
    "shared indices": lambda w, batch: (batch @ w)[:, :, repeated(lambda i: (i + i) % 3, jnp.arange(4), 50)],
}


@pytest.mark.parametrize("name", STEPS)
def test_it_is_planned_and_explained(name):
    step = mp.jit(STEPS[name], mp.ProcessMesh.grid(dp=2), specs={"batch": ["dp", ...]}, pipeline=mp.Pipeline(2))
    plan = step.plan(shaped(4, 4), shaped(8, 2, 4))
    assert str(plan) and plan.why("batch")
