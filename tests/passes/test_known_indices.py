"""Indices are evaluated while planning, which shows a batched gather or scatter however it is spelled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import meshpar as mp
from helpers import assert_close, normal, plain, shaped
from meshpar.analysis.bounds import Evaluator
from meshpar.graph.importer import import_function
from meshpar.graph.ir import Value

MESH, ROWS = mp.ProcessMesh.grid(x=8), ["x", ...]
CACHE, SCORES = normal(16, 4, 8), normal(16, 4, 5)
ROW_NUMBERS = {
    "divided": lambda: jnp.arange(64) // 4,
    "repeated": lambda: jnp.repeat(jnp.arange(16), 4),
    "tiled": lambda: jnp.tile(jnp.arange(16), (4, 1)).T.ravel(),
    "shifted": lambda: jnp.arange(64) >> 2,
    "floats": lambda: jnp.floor(jnp.arange(64) / 4).astype(int),
    "counted": lambda: jnp.repeat(jnp.arange(16), jnp.full(16, 4), total_repeat_length=64),
    "sorted": lambda: jnp.sort(jnp.arange(64) % 16),
    "numpy": lambda: np.arange(64) // 4,
}
CHOICES = {
    "top_k": lambda scores: lax.top_k(scores.reshape(16, -1), 4)[1] // 5,
    "argmax": lambda scores: scores[..., :4].argmax(-1),
    "argsort": lambda scores: jnp.argsort(scores.sum(-1)),
    "remainder": lambda scores: (9 * scores[..., 0]).astype(int) % 4,
    "clipped": lambda scores: jnp.clip((9 * scores[..., 0]).astype(int), 0, 3),
}


def sent(fn, *args):
    step = mp.jit(fn, MESH, specs={"*": ROWS}, out_specs=ROWS)
    assert_close(step(*args), plain(fn, *args))
    return step.plan(*args).bytes_sent


def with_gradient(reorder):
    return lambda cache, scores: jax.grad(lambda cache: jnp.sin(reorder(cache, scores)).sum())(cache)


@pytest.mark.parametrize("shape", [(16, 4), (64,)])
@pytest.mark.parametrize("name", ROW_NUMBERS)
def test_reordering_beams_sends_nothing(name, shape):
    def reorder(cache, scores):
        return cache[ROW_NUMBERS[name]().reshape(shape), CHOICES["top_k"](scores).reshape(shape)]

    assert sent(with_gradient(reorder), CACHE, SCORES) == 0


@pytest.mark.parametrize("name", CHOICES)
def test_a_flat_cache_is_reordered_in_place(name):
    def reorder(cache, scores):
        return cache[(4 * jnp.arange(16)[:, None] + CHOICES[name](scores)).ravel()]

    assert sent(with_gradient(reorder), CACHE.reshape(64, 8), SCORES) == 0


def test_a_flat_cache_is_written_in_a_loop():
    def search(cache, scores):
        rows = 4 * jnp.arange(16)[:, None] + CHOICES["argsort"](scores)
        return lax.fori_loop(0, 3, lambda _, c: c.at[rows].set(c.reshape(16, 4, 8)), cache)

    assert sent(search, CACHE.reshape(64, 8), SCORES) == 0


@pytest.mark.parametrize("chosen", [lambda s: (9 * s[..., 0]).astype(int), lambda s: s.argmax(-1)])
def test_a_choice_that_may_leave_its_group_is_fetched(chosen):
    assert sent(lambda c, s: c[4 * jnp.arange(16)[:, None] + chosen(s)], CACHE.reshape(64, 8), SCORES) > 0


def test_row_numbers_may_be_too_many_to_write_out():
    step = mp.jit(lambda logp, labels: logp[jnp.arange(len(logp)), labels], MESH, specs={"*": ROWS})
    assert step.plan(shaped(2**28, 4), shaped(2**28, dtype=np.int32)).bytes_sent == 0


def bounds_of(fn):
    return Evaluator({}).of(import_function(fn, [Value((12,), np.dtype(np.int8))]).results[0])


def test_a_quotient_that_a_device_may_round_down_is_not_known():
    assert not bounds_of(lambda _: jnp.floor(jnp.arange(12) / 3)).is_known
    assert bounds_of(lambda _: jnp.floor((jnp.arange(12) + 0.5) / 3)).is_known


STEPS = [
    *(lambda a, b, f=f: f(a, b) for f in (jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.remainder)),
    *(lambda a, b, f=f: f(a, b) for f in (jnp.floor_divide, jnp.bitwise_and, jnp.right_shift, jnp.left_shift)),
    lambda a, b: a // 3 + b % -5,
    lambda a, b: jnp.where(a < b, a[::-1], b),
    lambda a, b: jnp.where((a == b) | (a != 1), -b, abs(a)),
    lambda a, b: jnp.clip(a, -2, 5),
    lambda a, b: jnp.sort(a).reshape(3, 4).T.ravel(),
    lambda a, b: jnp.concatenate([a[5:], b[:10:2]]).astype(np.int8).astype(int),
    lambda a, b: lax.cumsum(a, reverse=True) - jnp.roll(b, 5) + a.sum(),
    lambda a, b: a.at[b].add(a).at[2].set(7)[b % 12],
    lambda a, b: jnp.round(a / 2).astype(int),
    lambda a, b: jnp.floor(a / 3 + b * 0.1).astype(int),
]


@pytest.mark.parametrize("seed", range(40))
def test_bounds_hold_what_a_device_computes(seed):
    def fn(x):
        rng = np.random.default_rng(seed)
        values = [x.astype(int), jnp.arange(12), jnp.arange(12) - 4, x.astype(int) % 4]
        for step in rng.choice(STEPS, 4):
            values.append(step(values[-1 if rng.random() < 0.5 else rng.integers(4)], values[rng.integers(4)]))
        return jnp.stack(values)

    low, high, _ = bounds_of(fn)
    got = jax.jit(jax.vmap(fn))(np.random.default_rng(0).integers(-128, 128, (500, 12), np.int8))
    assert (low <= np.asarray(got)).all() and (np.asarray(got) <= high).all()
