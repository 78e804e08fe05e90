"""A fused projection that is cut into unequal parts moves its weight, and not its activations."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import meshpar as mp
from helpers import assert_close, compiled_bytes, normal, plain

MESH = mp.ProcessMesh.grid(dp=2, tp=4)
PARAMS, X = {"w": normal(8, 128) / 3, "b": normal(128), "out": normal(64, 8) / 8}, normal(8, 256, 8)


def specs(*stack):
    weights = {"w": [None, "tp"], "b": ["tp"], "out": ["tp", None]}
    return {f"params/{name}": [*stack, *spec] for name, spec in weights.items()} | {"x": ["dp", ...]}


def heads(y):
    return y.reshape(*y.shape[:-1], -1, 8)


def depthwise(y, taps):
    numbers = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(y, taps[:, None], (1,), [(1, 0)], None, None, numbers, y.shape[-1])


def sliced(y):
    return y[..., :64], y[..., 64:96], y[..., 96:]


def cut_twice(x, p):
    """Mamba's projection is cut so."""
    k, rest = jnp.split(x @ p["w"], [32], -1)
    q, v = jnp.split(jax.nn.silu(rest), [64], -1)
    return map(heads, (q, k, v))


CUTS = {
    "split": lambda x, p: map(heads, jnp.split(x @ p["w"], [64, 96], -1)),
    "sliced": lambda x, p: map(heads, sliced(x @ p["w"] + p["b"])),
    "activated": lambda x, p: map(heads, jnp.split(jax.nn.silu(x @ p["w"] + p["b"]), [64, 96], -1)),
    "convolved": lambda x, p: map(heads, sliced(depthwise(x @ p["w"], jnp.stack([p["b"], -p["b"]]) / 2))),
    "twice": cut_twice,
    "by heads": lambda x, p: jnp.split(heads(x @ p["w"]).swapaxes(1, 2), [8, 12], 1),
    "with a low-rank term": lambda x, p: map(heads, sliced(x @ p["w"] + (x @ normal(8, 2)) @ normal(2, 128))),
}


def layer(name, x, p):
    q, k, v = (t.swapaxes(1, 2) if name == "by heads" else t for t in CUTS[name](x, p))
    mixed = jnp.tanh(q * jnp.repeat(k, 2, 2)) * jnp.repeat(v, 2, 2)
    return mixed.reshape(*x.shape[:-1], 64) @ p["out"]


def check(loss, params, layers=1, **options):
    gradient = jax.grad(loss, (0, 1))
    step = mp.jit(gradient, MESH, specs=specs(*[None] * (layers > 1)), **options)
    assert_close(step(params, X), plain(gradient, params, X), 1e-4)
    assert step.plan(params, X).repeated_flops < 0.02 * step.plan(params, X).flops
    # The output and the input's gradient are summed, and so is the output again if it is recomputed.
    assert compiled_bytes(step, params, X) <= layers * (3 * 1.5 * X.nbytes / 2 + 4 * PARAMS["w"].nbytes)


@pytest.mark.parametrize("name", CUTS)
def test_only_the_weight_is_rearranged(name):
    check(lambda params, x: jnp.sin(layer(name, x, params)).sum(), PARAMS)


@pytest.mark.parametrize("wrap", [jax.checkpoint, lambda f: f], ids=["recomputed", "stored"])
def test_scanned_layers(wrap):
    def loss(params, x):
        return jnp.sin(lax.scan(wrap(lambda x, p: (layer("sliced", x, p), None)), x, params)[0]).sum()

    check(loss, jax.tree.map(lambda w: jnp.stack([w, -w]), PARAMS), 2)


def test_microbatches():
    check(lambda params, x: jnp.sin(layer("split", x, params)).sum(), PARAMS, pipeline=mp.Pipeline(2))


def test_a_few_tokens_move_rather_than_the_weight():
    def decode(params, x):
        return layer("split", x, params)

    step, x = mp.jit(decode, MESH, specs=specs()), X[:2, :1]
    assert_close(step(PARAMS, x), plain(decode, PARAMS, x))
    assert step.plan(PARAMS, x).bytes_sent < PARAMS["w"].nbytes / 8
