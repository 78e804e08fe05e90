"""The notebooks' model: a GPT in the style of Llama, with its training step. Nothing here knows about meshes."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

optimizer = optax.adamw(1e-3)


class Size(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    words: int


def norm(x, gain):
    scale = jax.lax.rsqrt(jnp.square(x.astype(gain.dtype)).mean(-1, keepdims=True) + 1e-6)
    return (x * scale * gain).astype(x.dtype)


def attention(p, x):
    q = jnp.einsum("bsd,dhgk->bshgk", x, p["query"])
    k = jnp.einsum("btd,dhk->bthk", x, p["key"])
    v = jnp.einsum("btd,dhk->bthk", x, p["value"])
    scores = jnp.einsum("bshgk,bthk->bhgst", q, k) * k.shape[-1] ** -0.5
    weights = jax.nn.softmax(scores, where=jnp.tri(x.shape[1], dtype=bool))
    mixed = jnp.einsum("bhgst,bthk->bshgk", weights, v)
    return jnp.einsum("bshgk,hgkd->bsd", mixed, p["merge"])


def mlp(p, x):
    gate = jax.nn.silu(x @ p["gate"])
    hidden = gate * (x @ p["up"])
    return hidden @ p["down"]


def layer(attention, mlp, x, p):
    weights = jax.tree.map(lambda w: w.astype(x.dtype), p)
    x = x + attention(weights, norm(x, p["attention_gain"]))
    return x + mlp(weights, norm(x, p["mlp_gain"])), None


def loss_fn(params, tokens, attention, mlp):
    block = jax.checkpoint(partial(layer, attention, mlp))
    x = params["embed"].astype(jnp.bfloat16)[tokens[:, :-1]]
    if isinstance(params["layers"], list):
        for p in params["layers"]:
            x, _ = block(x, p)
    else:
        x, _ = jax.lax.scan(block, x, params["layers"])
    logits = norm(x, params["gain"]) @ params["head"].astype(x.dtype)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), tokens[:, 1:])
    return losses.mean()


def train_step(params, opt_state, tokens, attention=attention, mlp=mlp):
    loss, grads = jax.value_and_grad(loss_fn)(params, tokens, attention, mlp)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


def shapes(size, batch, length, stacked=False):
    """The arguments of `train_step`, with no numbers in them. `stacked` layers are run by a scan."""

    def weight(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    d, h, g, k = size.width, size.key_heads, size.heads // size.key_heads, size.width // size.heads
    one = {"query": (d, h, g, k), "key": (d, h, k), "value": (d, h, k), "merge": (h, g, k, d)}
    one |= {"gate": (d, size.hidden), "up": (d, size.hidden), "down": (size.hidden, d)}
    one |= {"attention_gain": (d,), "mlp_gain": (d,)}
    layers = {name: weight(*[size.layers] * stacked, *shape) for name, shape in one.items()}
    params = {"embed": weight(size.words, d), "head": weight(d, size.words), "gain": weight(d)}
    params["layers"] = layers if stacked else [layers] * size.layers
    return params, jax.eval_shape(optimizer.init, params), jax.ShapeDtypeStruct((batch, length + 1), jnp.int32)
