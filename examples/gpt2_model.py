"""GPT-2 in plain JAX, on the published weights as they are stored. Nothing here knows about meshes."""

import json
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from safetensors.numpy import load_file

FILES = ["config.json", "model.safetensors"]


class Config(NamedTuple):
    n_positions: int
    n_layer: int
    n_head: int
    layer_norm_epsilon: float


def load(folder: Path) -> tuple[Config, dict]:
    """The weights as a tree of host arrays, such as `params["h"]["0"]["attn"]["c_attn"]["weight"]`."""
    settings = json.loads((folder / "config.json").read_text())
    usual = {"model_type": "gpt2", "activation_function": "gelu_new", "tie_word_embeddings": True}
    usual |= {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
    for name, value in usual.items():
        if settings.get(name, value) != value:
            raise ValueError(f"its {name} is {settings[name]!r}, and this GPT-2 has {value!r}")
    config = Config(*(settings[name] for name in Config._fields))
    unused = (".attn.bias", ".attn.masked_bias", "lm_head.weight")  # causal masks, and a copy of the tied table
    stored = load_file(folder / "model.safetensors").items()
    flat = {k.removeprefix("transformer."): np.asarray(v, np.float32) for k, v in stored if not k.endswith(unused)}
    return config, unflatten_dict(flat, sep=".")


def dense(p, x):
    return x @ p["weight"] + p["bias"]


def norm(config, p, x):
    centred = x - x.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + config.layer_norm_epsilon)
    return centred * scale * p["weight"] + p["bias"]


def attention(config, p, x):
    rows, time, width = x.shape
    fused = dense(p["c_attn"], x)  # q | k | v, side by side
    q, k, v = (part.reshape(rows, time, config.n_head, -1) for part in jnp.split(fused, 3, axis=-1))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(time, dtype=bool), scores, -1e30))
    return dense(p["c_proj"], jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(rows, time, width))


def features(config, params, tokens):
    x = params["wte"]["weight"][tokens] + params["wpe"]["weight"][: tokens.shape[1]]
    for layer in range(config.n_layer):
        p = params["h"][str(layer)]
        x = x + attention(config, p["attn"], norm(config, p["ln_1"], x))
        x = x + dense(p["mlp"]["c_proj"], jax.nn.gelu(dense(p["mlp"]["c_fc"], norm(config, p["ln_2"], x))))
    return norm(config, params["ln_f"], x)


def logits(params, x):
    """From `features`, through the table that also embeds the tokens."""
    return x @ params["wte"]["weight"].T


def generate(config, length, params, prompt, key):
    """`prompt`, continued to `length` tokens. Each is drawn from the 20 likeliest."""

    def extend(position, tokens):
        last = features(config, params, tokens[None])[0, position - 1]
        scores, words = jax.lax.top_k(logits(params, last), min(20, len(params["wte"]["weight"])))
        choice = jax.random.categorical(jax.random.fold_in(key, position), scores / 0.7)
        return tokens.at[position].set(words[choice])

    return jax.lax.fori_loop(len(prompt), length, extend, jnp.pad(prompt, (0, length - len(prompt))))
