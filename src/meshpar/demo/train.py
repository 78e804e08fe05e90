"""The training step, its annotations, and the loop that runs it."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

import meshpar as mp
from meshpar.demo import data
from meshpar.demo.model import CONTEXT, GPT, generate

BATCH, LEARNING_RATE, SAMPLE_BYTES = 32, 1e-2, 400
TOLERANCE = 1e-3

Tree = Any
Step = Callable[[Tree, Tree, Tree], tuple[Tree, Tree, Array]]

# All that is said about sharding. Activations, gradients, biases and Adam's moments are left to meshpar.
SPECS: dict[str, dict[str, Any]] = {
    "dp": {"batch/*": ["dp", None]},
    "tp": {
        "params/*/qkv/kernel": [None, "tp", None],
        "params/*/merge/kernel": ["tp", None, None],
        "params/*/up/kernel": [None, "tp"],
        "params/*/down/kernel": ["tp", None],
        "params/head/kernel": [None, "tp"],
    },
}


class Mismatch(Exception):
    """The sharded step and the one-device step disagree."""


def loss_fn(params: Tree, batch: Tree) -> Array:
    # Accelerators round matmuls coarsely by default, which would blur the comparison with one device.
    with jax.default_matmul_precision("highest"):
        logits = GPT().apply({"params": params}, batch["tokens"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()


def make_optimizer(steps: int) -> optax.GradientTransformation:
    warmup, low = steps // 20 + 1, LEARNING_RATE / 20
    rate = optax.warmup_cosine_decay_schedule(low, LEARNING_RATE, warmup, steps + warmup, low)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95))


def train(text: bytes, mesh: mp.ProcessMesh, steps: int, console: Console) -> None:
    """Plan, check the first step, train, and print a sample."""
    optimizer = make_optimizer(steps)

    def init(key: Array) -> tuple[Tree, Tree]:
        params = GPT().init(key, jnp.zeros((1, CONTEXT), jnp.int32))["params"]
        return params, optimizer.init(params)

    def train_step(params: Tree, opt_state: Tree, batch: Tree) -> tuple[Tree, Tree, Array]:
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    specs = {pattern: spec for axis in mesh.dim_names for pattern, spec in SPECS[axis].items()}
    step = mp.jit(train_step, mesh, specs=specs, donate_argnums=(0, 1))

    replicas = dict(zip(mesh.dim_names, mesh.shape)).get("dp", 1)
    batches = data.batches(text, replicas * math.ceil(BATCH / replicas), CONTEXT)
    key, batch = jax.random.key(0), next(batches)
    plan = step.plan(*jax.eval_shape(init, key), batch)
    print(f"\n{plan}\n", flush=True)
    params, opt_state = plan.create(init, key)

    params, opt_state, loss = checked_step(step, train_step, (params, opt_state, batch), console)
    params = run_loop(step, (params, opt_state, loss), batches, steps, console)

    sample = jax.jit(generate, static_argnums=3)(jax.device_get(params), batch["tokens"][0], key, SAMPLE_BYTES)
    console.print("\nSample:")
    console.print(data.printable(bytes(sample.tolist()), console.encoding))


def checked_step(step: Step, plain: Step, args: tuple[Tree, Tree, Tree], console: Console) -> tuple[Tree, Tree, Array]:
    """Take one step, and compare all that it returns with what `plain` gives on one device."""
    want = jax.jit(plain)(*jax.tree.map(np.array, args))  # Copies, since `step` consumes its arguments.
    got = step(*args)
    worst = np.max([distance(a, b) for a, b in zip(got, want)])
    if not worst < TOLERANCE:
        raise Mismatch(f"the first step differs from one device's by {worst:.1e}; at most {TOLERANCE:.0e} is allowed")
    console.print(f"First step matches one device: loss {got[2]:.5f} against {want[2]:.5f}, state within {worst:.0e}.")
    return got


def distance(got: Tree, want: Tree) -> float:
    """The relative distance between the floating-point parts of two trees."""
    a, b = (
        np.concatenate([np.array(x).ravel() for x in jax.tree.leaves(tree) if x.dtype.kind == "f"])
        for tree in (got, want)
    )
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


def run_loop(
    step: Step, first: tuple[Tree, Tree, Array], batches: Iterator[Tree], steps: int, console: Console
) -> Tree:
    """Go on from the results of the first step, and return the trained parameters."""
    params, opt_state, loss = first
    recent = float(loss)
    losses, start = [recent], time.perf_counter()
    columns = TextColumn("loss {task.fields[loss]:.3f}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console) as progress:
        task = progress.add_task("training", total=steps, completed=1, loss=recent)
        for done in range(2, steps + 1):
            params, opt_state, loss = step(params, opt_state, next(batches))
            losses.append(float(loss))
            recent = statistics.fmean(losses[-math.ceil(steps / 50) :])
            progress.update(task, completed=done, loss=recent)
            if done % math.ceil(steps / 10) == 0:  # A log file shows no moving bar.
                console.print(f"step {done:>{len(str(steps))}}  loss {recent:.3f}")
    seconds = time.perf_counter() - start
    console.print(f"Loss went from {losses[0]:.3f} to {recent:.3f} nats a byte in {seconds:.0f} s.")
    return params
