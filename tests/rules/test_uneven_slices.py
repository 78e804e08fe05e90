"""What follows a slice stays split, though the axis does not divide the rows that are left."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import meshpar as mp
from helpers import assert_close, compiled_bytes, normal, plain

MESH = mp.ProcessMesh.grid(dp=2, sp=4)
IDS = np.resize([-199, -1, 0, 126, 127, 128, 199, 3, 3, 5], (2, 127))

# Each takes [2, 127, 64].
STAYS_SPLIT = {
    "extremes": lambda y: y.max(1) + (y * y).min(1) + (-y * y).max(1),
    "truths": lambda y: y.sum(1) + (y > 2).any(1) + (y * y > 1e-4).all(1) + jnp.isnan(y).sum(1),
    "arg extremes": lambda y: y.mean(1) * ((-y * y).argmax(1) + (y * y).argmin(1)) / 99,
    "softmax": lambda y: (jax.nn.log_softmax(y, 1) * jnp.arange(127)[:, None] / (y * y + 1)).mean(1) / 99,
    "matmuls": lambda y: jnp.einsum("brf,br->bf", y, jnp.tanh(y @ normal(64))),
    "other dimension": lambda y: jnp.dstack([y[..., 1:], jnp.pad(y[..., :1], ((0, 0), (0, 0), (1, 2)))]).sum(1),
    "row by row": lambda y: jnp.take_along_axis(y, IDS[..., None], 2, mode="clip").sum(1),
    "table": lambda y: jnp.zeros((9, 64)).at[IDS].add(y * jnp.asarray(normal(9, 64))[IDS]),
    "clipped lookup": lambda y: y.at[:, IDS[0, :7]].get(mode="clip").sum(1) * y.mean(1),
    "filled lookup": lambda y: y.at[:, IDS[0, :7]].get(mode="fill", fill_value=3).sum(1) * y.mean(1),
    "plain lookup": lambda y: y[:, jnp.array([126, 127, 199])].sum(1) * y.mean(1),
    "one edge": lambda y: (y * jnp.pad(jnp.ones(1), (2, 124))[:, None]).sum(1),
}
ONLY_RIGHT = {
    "returned": jnp.exp,
    "ordered": lambda y: jnp.sort(y * 2, 1) + lax.cumsum(y, 1) + y[:, ::-1],
    "flattened": lambda y: jnp.sin(y).reshape(-1, 64)[3:9],
    "on both sides": lambda y: jax.nn.softmax(y @ y.mT / 64) @ y,
    "looped": lambda y: lax.scan(lambda y, s: (jnp.sin(y * s), None), y + 1, jnp.arange(2.0))[0].sum(1),
    "noise": lambda y: (y * jax.random.uniform(jax.random.key(0), y.shape)).sum(1),
    "cut both ways": lambda y: jax.nn.softmax(y[:, 1:, 3:], 1).max(1) + jnp.sin(y[..., 3:]).sum(1),
    "sliced again": lambda y: (y[:, 1:] * y[:, :-1]).sum(1) + y[:, -1],
}


@pytest.mark.parametrize(("number", "name"), list(enumerate(STAYS_SPLIT | ONLY_RIGHT)))
def test_values_and_gradients_with_a_nan_in_the_row_that_is_cut_off(number, name):
    first, x = number % 2, normal(2, 128, 64)
    x[:, first - 1] = np.nan

    def fn(x):
        result, backward = jax.vjp(lambda x: (STAYS_SPLIT | ONLY_RIGHT)[name](x[:, first : first + 127]), x)
        return result, backward(jnp.cos(result))

    step = mp.jit(fn, MESH, specs={"x": ["dp", "sp", None]})
    assert_close(step(x), plain(fn, x), 1e-4)
    gathered = [c.shape for c in step.plan(x).collectives if c.kind == "all-gather"]
    assert name in ONLY_RIGHT or (1, 32, 64) not in gathered


def next_token(w, hidden, tokens):
    return optax.softmax_cross_entropy_with_integer_labels((hidden @ w)[:, :-1], tokens[:, 1:]).mean()


def before_the_head(w, hidden, tokens):
    return optax.softmax_cross_entropy(hidden[:, :-1] @ w, jax.nn.one_hot(tokens[:, 1:], 512)).mean()


def padded_vocabulary(w, hidden, tokens):
    return optax.softmax_cross_entropy_with_integer_labels((hidden @ w)[..., :501], tokens).mean()


def cut_twice(cut):
    return lambda w, h, tokens: optax.softmax_cross_entropy_with_integer_labels(cut(h @ w), tokens[:, 1:]).mean()


BOTH = {"1": [None, "dp", None], "w": [None, "sp"]}


@pytest.mark.parametrize(
    ("loss", "specs", "pipeline"),
    [
        (next_token, {"hidden": ["dp", "sp", None]}, None),
        (next_token, {"hidden": ["dp", "sp", None]}, mp.Pipeline(2, batch=(1, 2))),
        (before_the_head, {"hidden": ["dp", "sp", None]}, None),
        (padded_vocabulary, {"hidden": ["dp", None, None], "w": [None, "sp"]}, None),
        (cut_twice(lambda y: y[:, :-1, :501]), BOTH, None),
        (cut_twice(lambda y: y[:, 1:][..., 2:503]), BOTH, None),
        (cut_twice(lambda y: y[..., :501][:, :-1]), BOTH, None),
    ],
)
def test_the_logits_are_never_gathered(loss, specs, pipeline):
    args = normal(2, 512), normal(4, 32, 2), np.random.default_rng(0).integers(501, size=(4, 32))
    step = mp.jit(jax.value_and_grad(loss), MESH, specs=specs, pipeline=pipeline)
    assert_close(step(*args), plain(jax.value_and_grad(loss), *args))
    assert step.plan(*args).repeated_flops == 0
    assert compiled_bytes(step, *args) < 4 * 4 * 32 * 512 / 20
