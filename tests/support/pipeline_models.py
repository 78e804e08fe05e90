"""Small models for the pipeline tests."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax

import meshpar as mp
from helpers import normal

ROWS, LENGTH, WIDTH, WORDS = 16, 4, 8, 12


def token_batch(rows=ROWS):
    rng = np.random.default_rng(rows)
    mask = rng.random((rows, LENGTH)) < np.arange(rows)[:, None] / rows  # the first microbatch may count nothing
    return {"tokens": rng.integers(0, WORDS, (rows, LENGTH), np.int32), "mask": mask, "key": jax.random.key(3)}


def masked_loss(logits, batch):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"])
    return jnp.where(batch["mask"], losses, 0).sum() / batch["mask"].sum()


def dropout(key, x):
    return jnp.where(jax.random.bernoulli(key, 0.75, x.shape), x / 0.75, 0)


def unlike_params():
    widths = (WIDTH, 16, 4, 12, WIDTH)
    return {"table": normal(WORDS, WIDTH), "dense": [normal(a, b) / a**0.5 for a, b in itertools.pairwise(widths)]}


def unlike_loss(stages):
    """Stages of other shapes and dtypes, a tied table, an integer and a skip that cross them, and side results."""

    def loss(params, batch):
        with mp.stage(0):
            x = first = params["table"][batch["tokens"]]
        for i, w in enumerate(params["dense"]):
            with mp.stage(i * stages // 4):
                x = jnp.tanh(x @ w)
                if i == 0:
                    x, strongest = dropout(batch["key"], x), x.argmax(-1)
        with mp.stage(stages - 1):
            logits = (x + first) @ params["table"].T + jax.nn.one_hot(strongest, WORDS)
            return masked_loss(logits, batch), {"lowest": logits.min(), "guess": logits.argmax(-1)}

    return loss


def stack_params(layers=4):
    stack = {"up": normal(layers, WIDTH, 16) / 3, "down": normal(layers, 16, WIDTH) / 4, "gain": normal(layers, WIDTH)}
    return {"table": normal(WORDS, WIDTH), "layers": stack}


def stack_loss(remat=False, dtype=jnp.float32):
    def layer(x, inputs):
        p, key = inputs
        hidden = jax.nn.gelu((x * p["gain"]).astype(dtype) @ p["up"].astype(dtype))
        return x + dropout(key, hidden @ p["down"].astype(dtype)), None

    def loss(params, batch):
        keys = jax.random.split(batch["key"], len(params["layers"]["up"]))
        x = params["table"][batch["tokens"]]
        x, _ = jax.lax.scan(jax.checkpoint(layer) if remat else layer, x, (params["layers"], keys))
        return masked_loss(x @ params["table"].T, batch)

    return loss


def in_loops(compiled_text):
    """The instructions of a compiled program that run inside a `while`, its conditionals included."""
    computations = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", compiled_text, re.M | re.S))
    pending, seen = re.findall(r"body=%([\w.-]+)", compiled_text), set()
    while pending:
        name = pending.pop()
        if name in computations and name not in seen:
            seen.add(name)
            pending += re.findall(r"%([\w.-]+)", computations[name])
    return [line for name in sorted(seen) for line in computations[name].splitlines()]
