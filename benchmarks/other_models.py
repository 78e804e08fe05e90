"""Six more training steps, of kinds that the planner was not developed on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from benchmarks.workloads import (
    ADAMW,
    HEAD_DIM,
    HEADS,
    LOGITS,
    PER_HEAD,
    RESIDUAL,
    VOCAB,
    WIDTH,
    Draw,
    Hint,
    Spec,
    Tree,
    Workload,
    build,
    cross_entropy,
    gpt_init,
    gpt_loss,
    mlp,
    mlp_params,
    no_hint,
    rms_norm,
    rope,
    token_batch,
)


def attention_params(draw: Draw, key_heads: int = HEADS) -> Tree:
    widths = {"wq": WIDTH, "wk": key_heads * HEAD_DIM, "wv": key_heads * HEAD_DIM, "wo": WIDTH}
    return {"norm": jnp.ones(WIDTH), **{name: draw.normal(WIDTH, width) for name, width in widths.items()}}


def feed_forward(p: Tree, x: Array, hint: Hint) -> Array:
    return hint(x + mlp(p["mlp"], hint(rms_norm(p["norm"], x), RESIDUAL), hint), RESIDUAL)


MEGATRON: dict[str, Spec] = {
    "0/embed": ["tp", None],
    "0/*/w[qkv]": [None, "tp"],
    "0/*/wo": ["tp", None],
    "0/*/w_in": [None, "tp"],
    "0/*/w_out": ["tp", None],
}


def encoder_decoder(hint: Hint = no_hint) -> Workload:
    """Like T5: a shared table, relative position biases, cross-attention, and padding masks."""
    source, target, buckets = 64, 32, 16

    def init(draw: Draw) -> tuple[Tree, Tree]:
        def block(*attentions: str) -> Tree:
            found = {name: attention_params(draw) for name in attentions}
            return {**found, "norm": jnp.ones(WIDTH), "mlp": mlp_params(draw, WIDTH, 4 * WIDTH)}

        params = {
            "embed": draw.normal(VOCAB, WIDTH),
            "relative": draw.normal(buckets, HEADS),
            "encoder": [block("own") for _ in range(2)],
            "decoder": [block("own", "cross") for _ in range(2)],
        }
        return params, {"source": draw.ints(VOCAB, 32, source), "target": draw.ints(VOCAB, 32, target)}

    def attend(p: Tree, x: Array, memory: Array | None, bias: Array) -> Array:
        h = hint(rms_norm(p["norm"], x), RESIDUAL)
        sides = {"wq": h, "wk": h if memory is None else memory, "wv": h if memory is None else memory}
        q, k, v = (hint((t @ p[w]).reshape(*t.shape[:2], HEADS, -1), PER_HEAD) for w, t in sides.items())
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / HEAD_DIM**0.5 + bias)
        mixed = hint(jnp.einsum("bhqk,bkhd->bqhd", weights, v), PER_HEAD)
        return hint(x + mixed.reshape(x.shape) @ p["wo"], RESIDUAL)

    def loss(params: Tree, batch: Tree) -> Array:
        def relative(n: int) -> Array:
            distance = jnp.clip(jnp.arange(n)[:, None] - jnp.arange(n) + buckets // 2, 0, buckets - 1)
            return params["relative"][distance].transpose(2, 0, 1)

        padding = jnp.where(batch["source"] >= 64, 0.0, -1e9)[:, None, None]
        causal = jnp.where(jnp.tri(target, dtype=bool), relative(target), -1e9)
        memory = hint(params["embed"][batch["source"]], RESIDUAL)
        for p in params["encoder"]:
            memory = feed_forward(p, attend(p["own"], memory, None, relative(source) + padding), hint)
        x = hint(params["embed"][jnp.pad(batch["target"], ((0, 0), (1, 0)))[:, :-1]], RESIDUAL)
        for p in params["decoder"]:
            x = feed_forward(p, attend(p["cross"], attend(p["own"], x, None, causal), memory, padding), hint)
        losses = optax.softmax_cross_entropy_with_integer_labels(hint(x @ params["embed"].T, LOGITS), batch["target"])
        return losses.mean(where=batch["target"] >= 64)

    return build("encoder_decoder", {"dp": 2, "tp": 4}, {**MEGATRON, "2/source": ["dp", None]}, loss, init)


def lstm(hint: Hint = no_hint) -> Workload:
    """Two layers, each a scan over time, with the four gates' columns split."""
    hidden, size, length = 128, 64, 24

    def init(draw: Draw) -> tuple[Tree, Tree]:
        def layer() -> Tree:
            weights = {name: draw.normal(hidden, 4 * hidden) for name in ("wx", "wh")}
            return {**weights, "bias": jnp.zeros(4 * hidden)}

        ends = {"embed": draw.normal(VOCAB, hidden, std=1), "head": draw.normal(hidden, VOCAB)}
        return {"layers": [layer(), layer()], **ends}, {"tokens": draw.ints(VOCAB, size, length + 1)}

    def cell(p: Tree, state: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
        h, c = state
        i, f, g, o = jnp.split(hint(x @ p["wx"] + h @ p["wh"] + p["bias"], "batch hidden"), 4, axis=-1)
        c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = hint(jax.nn.sigmoid(o) * jnp.tanh(c), "batch embed")
        return (h, c), h

    def loss(params: Tree, batch: Tree) -> Array:
        x = hint(params["embed"][batch["tokens"][:, :-1]], RESIDUAL).swapaxes(0, 1)
        for p in params["layers"]:
            _, x = lax.scan(partial(cell, p), (jnp.zeros((size, hidden)),) * 2, x)
        return cross_entropy(hint(x.swapaxes(0, 1) @ params["head"], LOGITS), batch["tokens"][:, 1:])

    specs: dict[str, Spec] = {"0/layers/*/w[xh]": [None, "tp"], "0/head": [None, "tp"], "2/tokens": ["dp", None]}
    return build("lstm", {"dp": 4, "tp": 2}, specs, loss, init)


def recommender(hint: Hint = no_hint) -> Workload:
    """Like DLRM: tables split by row or by column over the axis that splits the batch, and dense layers on top."""
    size, width, rows, bag = 1024, 32, 8192, 4
    names = ("rows0", "rows1", "rows2", "columns0")
    pairs = jnp.triu_indices(len(names) + 1, 1)

    def init(draw: Draw) -> tuple[Tree, Tree]:
        params = {
            "tables": {name: draw.normal(rows, width) for name in names},
            "bottom": [draw.normal(13, 64), draw.normal(64, width)],
            "top": [draw.normal(width + len(pairs[0]), 128), draw.normal(128, 64), draw.normal(64, 1)],
        }
        ids = {name: draw.ints(rows, size, bag) for name in names}
        return params, {"dense": draw.normal(size, 13, std=1), "ids": ids, "clicked": draw.ints(2, size)}

    def tower(weights: list[Array], x: Array) -> Array:
        for w in weights[:-1]:
            x = jax.nn.relu(x @ w)
        return x @ weights[-1]

    def loss(params: Tree, batch: Tree) -> Array:
        dense = tower(params["bottom"], batch["dense"])
        bags = [hint(params["tables"][name][batch["ids"][name]].sum(1), "batch embed") for name in names]
        features = hint(jnp.stack([dense, *bags], 1), RESIDUAL)
        products = jnp.einsum("bid,bjd->bij", features, features)[:, pairs[0], pairs[1]]
        logits = tower(params["top"], jnp.concatenate([dense, products], 1))[:, 0]
        return optax.sigmoid_binary_cross_entropy(logits, batch["clicked"]).mean()

    specs: dict[str, Spec] = {
        "0/tables/rows*": ["dp", None],
        "0/tables/columns*": [None, "dp"],
        "2/dense": ["dp", None],
        "2/ids/*": ["dp", None],
    }
    return build("recommender", {"dp": 8}, specs, loss, init, optax.adagrad(0.01))


def unet(hint: Hint = no_hint) -> Workload:
    """Images split by height: pooling and a strided convolution down, a transposed one and a resize up."""
    size, side, classes = 4, 64, 4
    layout = ("NHWC", "HWIO", "NHWC")
    channels = {"in": (3, 8), "mid": (8, 16), "down": (16, 32), "low": (32, 32), "up": (32, 16)}
    channels |= {"join_mid": (32, 8), "join_top": (16, 8), "out": (8, classes)}

    def init(draw: Draw) -> tuple[Tree, Tree]:
        params = {name: draw.normal(3, 3, *sizes, std=0.1) for name, sizes in channels.items()}
        return params, {
            "images": draw.normal(size, side, side, 3, std=1),
            "masks": draw.ints(classes, size, side, side),
        }

    def activated(x: Array) -> Array:
        groups = jax.nn.standardize(x.reshape(*x.shape[:3], 4, -1), axis=(1, 2, 4))
        return hint(jax.nn.silu(groups.reshape(x.shape)), "batch height width channel")

    def loss(params: Tree, batch: Tree) -> Array:
        def conv(name: str, x: Array, stride: int = 1) -> Array:
            return lax.conv_general_dilated(x, params[name], (stride, stride), "SAME", dimension_numbers=layout)

        top = activated(conv("in", batch["images"]))
        mid = activated(conv("mid", lax.reduce_window(top, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")))
        x = activated(conv("low", activated(conv("down", mid, 2))))
        x = lax.conv_transpose(x, params["up"], (2, 2), "SAME", dimension_numbers=layout)
        x = activated(conv("join_mid", jnp.concatenate([x, mid], -1)))
        x = jax.image.resize(x, top.shape, "nearest")
        return cross_entropy(conv("out", activated(conv("join_top", jnp.concatenate([x, top], -1)))), batch["masks"])

    return build("unet", {"dp": 2, "sp": 4}, {"2/images": ["dp", "sp", None, None]}, loss, init)


def accumulation(hint: Hint = no_hint) -> Workload:
    """The GPT, with a hand-written loop that adds up the gradients of four contiguous microbatches."""
    loss, count = partial(gpt_loss, hint=hint), 4

    def step(params: Tree, opt_state: Tree, batch: Tree) -> tuple[Tree, Tree, Array]:
        def add(total: Tree, microbatch: Tree) -> tuple[Tree, None]:
            found = jax.value_and_grad(loss)(params, jax.tree.map(lambda x: hint(x, "batch seq"), microbatch))
            return jax.tree.map(lambda a, b: a + b / count, total, found), None

        microbatches = jax.tree.map(lambda x: x.reshape(count, -1, x.shape[1]), batch)
        (mean, grads), _ = lax.scan(add, (0.0, jax.tree.map(jnp.zeros_like, params)), microbatches)
        updates, opt_state = ADAMW.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, mean

    return replace(build("accumulation", {"dp": 8}, {"2/*": ["dp", None]}, loss, gpt_init), step=step)


def grouped_query(hint: Hint = no_hint) -> Workload:
    """Two key heads on four tensor-parallel devices, repeated to match the query heads."""
    key_heads = 2

    def init(draw: Draw) -> tuple[Tree, Tree]:
        def block() -> Tree:
            attention = attention_params(draw, key_heads)
            return {"attention": attention, "norm": jnp.ones(WIDTH), "mlp": mlp_params(draw, WIDTH, 4 * WIDTH)}

        return {"embed": draw.normal(VOCAB, WIDTH), "blocks": [block(), block()]}, token_batch(draw)

    def attend(p: Tree, x: Array) -> Array:
        h = hint(rms_norm(p["norm"], x), RESIDUAL)
        q, k, v = ((h @ p[w]).reshape(*x.shape[:2], -1, HEAD_DIM) for w in ("wq", "wk", "wv"))
        k, v = (hint(jnp.repeat(t, HEADS // key_heads, axis=2), PER_HEAD) for t in (rope(k), v))
        mixed = jax.nn.dot_product_attention(hint(rope(q), PER_HEAD), k, v, is_causal=True)
        return hint(x + hint(mixed, PER_HEAD).reshape(x.shape) @ p["wo"], RESIDUAL)

    def loss(params: Tree, batch: Tree) -> Array:
        x = hint(params["embed"][batch["tokens"]], RESIDUAL)
        for p in params["blocks"]:
            x = feed_forward(p, attend(p["attention"], x), hint)
        return cross_entropy(hint(x @ params["embed"].T, LOGITS), batch["targets"])

    return build("grouped_query", {"dp": 2, "tp": 4}, {**MEGATRON, "2/tokens": ["dp", None]}, loss, init)


OTHER_MODELS: dict[str, Callable[..., Workload]] = {
    make.__name__: make for make in (encoder_decoder, lstm, recommender, unet, accumulation, grouped_query)
}
