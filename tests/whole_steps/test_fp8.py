"""Flax's FP8 ops in a pipeline: weights are quantised once a step, and maxima are the whole batch's."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import meshpar as mp
from helpers import assert_close, normal
from pipeline_models import in_loops

SCALES, WIDTH = "_overwrite_with_gradient", 24


def dense(width, fp8):
    return nn.Dense(width, dot_general_cls=nn.Fp8DirectDotGeneralOp if fp8 else None)


class Segmented(nn.Module):
    fp8: bool

    @nn.compact
    def __call__(self, x):
        layers = [dense(40, self.fp8), nn.tanh, dense(WIDTH, self.fp8)]
        bounds = mp.segment(layers, 2, "layer:Dense")
        for i in range(2):
            with mp.stage(i):
                for layer in layers[bounds[i] : bounds[i + 1]]:
                    x = layer(x)
        return x


class Scanned(nn.Module):
    fp8: bool

    @nn.compact
    def __call__(self, x):
        class Block(nn.Module):
            @nn.compact
            def __call__(_, x, __):
                return x + nn.tanh(dense(WIDTH, self.fp8)(x)), None

        stack = nn.scan(Block, variable_axes={"params": 0, SCALES: 0}, split_rngs={"params": True}, length=4)
        return stack(name="layers")(x, None)[0]


def batch_number(i):
    return {"x": normal(16, WIDTH, seed=i), "y": np.arange(i, i + 16, dtype=np.int32) % WIDTH}


def training(model):
    def train(variables, batch):
        def loss(variables):
            return optax.softmax_cross_entropy_with_integer_labels(
                model.apply(variables, batch["x"]), batch["y"]
            ).mean()

        value, grads = jax.value_and_grad(loss)(variables)
        return {**grads, "params": jax.tree.map(lambda p, g: p - g / 10, variables["params"], grads["params"])}, value

    return train, model.init(jax.random.key(0), normal(16, WIDTH))


def pipelined(train, kind):
    specs = {"batch/*": ["dp", ...], **({"variables/*/layers": ["pp", ...]} if kind is Scanned else {})}
    return mp.jit(train, mp.ProcessMesh.grid(pp=2, dp=2), specs=specs, pipeline=mp.Pipeline(2))


def run(step, variables, steps):
    losses = []
    for i in range(steps):
        variables, loss = step(variables, batch_number(i))
        losses.append(float(loss))
    return variables, losses


@pytest.mark.parametrize(("fp8", "tolerance"), [(False, 1e-5), (True, 5e-2)])
def test_ten_steps_follow_one_device_in_float32(fp8, tolerance):
    (train, variables), (exact, start) = training(Segmented(fp8)), training(Segmented(False))
    got, want = run(pipelined(train, Segmented), variables, 10), run(jax.jit(exact), start, 10)
    np.testing.assert_allclose(got[1], want[1], rtol=tolerance)


@pytest.mark.parametrize("kind", [Segmented, Scanned])
def test_maxima_are_the_whole_batchs_and_weights_are_quantised_once(kind):
    train, variables = training(kind(True))
    step = pipelined(train, kind)
    got, want = run(step, variables, 2)[0], run(jax.jit(train), variables, 2)[0]
    assert_close(got, want, 1e-3)
    assert all(jnp.any(leaf != 0) for leaf in jax.tree.leaves(got[SCALES]))

    def clipped(lines):
        """The sizes of the tensors that are clipped to FP8's range. (XLA's CPU back end adds casts of its own.)"""
        shapes = (re.search(r"= f32\[([\d,]+)\]\S* (?:minimum|clamp)\(", line) for line in lines)
        return {int(np.prod([int(size) for size in shape[1].split(",")])) for shape in shapes if shape}

    text = step.lower(variables, batch_number(0)).compile().as_text()
    activations = {4 * WIDTH, 4 * 40}
    assert clipped(in_loops(text)) <= activations
    assert clipped(text.splitlines()) - activations
