"""A GPT on four stages, beside scanned GPipe under `jax.grad` and beside one device.

Usage: python -m benchmarks.pipeline

Everything runs on simulated CPU devices. Time is the process's CPU time, summed over its threads, so it
counts the work of all stages and not how well they overlap.
"""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import meshpar as mp

STAGES, VOCAB, WIDTH, HEADS, LENGTH, ROWS = 4, 2048, 256, 4, 128, 2
"""`ROWS` is of one microbatch."""

Tree = Any


def make_params(layers: int, vocab: int = VOCAB) -> Tree:
    draw = functools.partial(np.random.default_rng(0).normal, 0, WIDTH**-0.5)
    sizes = {"qkv": (1, 3), "merge": (1, 1), "up": (1, 4), "down": (4, 1)}
    blocks = [{name: draw((a * WIDTH, b * WIDTH)) for name, (a, b) in sizes.items()} for _ in range(layers)]
    return jax.tree.map(
        np.float32, {"embed": draw((vocab, WIDTH)), "position": draw((LENGTH, WIDTH)), "blocks": blocks}
    )


def make_batch(microbatches: int) -> np.ndarray:
    return np.random.default_rng(1).integers(0, VOCAB, (microbatches * ROWS, LENGTH + 1), np.int32)


def rms(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


def block(p: Tree, x: Array) -> Array:
    heads = (part.reshape(*x.shape[:2], HEADS, -1) for part in jnp.split(rms(x) @ p["qkv"], 3, -1))
    x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ p["merge"]
    return x + jax.nn.relu(rms(x) @ p["up"]) @ p["down"]


def embed(params: Tree, batch: Array) -> Array:
    return params["embed"][batch[:, :-1]] + params["position"]


def score(params: Tree, x: Array, batch: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(rms(x) @ params["embed"].T, batch[:, 1:]).mean()


def loss(params: Tree, batch: Array, bounds: tuple[int, ...] | None = None) -> Array:
    """With `bounds`, stage i runs the blocks from `bounds[i]` to `bounds[i + 1]`."""
    x = embed(params, batch)
    if bounds is None:
        return score(params, functools.reduce(lambda x, p: block(p, x), params["blocks"], x), batch)
    for i, (first, end) in enumerate(itertools.pairwise(bounds)):
        with mp.stage(i):
            for p in params["blocks"][first:end]:
                x = block(p, x)
            if i == STAGES - 1:
                x = score(params, x, batch)
    return x


def pipelined(microbatches: int, bounds: tuple[int, ...] | None = (0, 1, 2, 3, 4)) -> Any:
    fn = jax.value_and_grad(lambda params, batch: loss(params, batch, bounds))
    return mp.jit(fn, mp.ProcessMesh.grid(pp=STAGES), pipeline=mp.Pipeline(microbatches))


@jax.jit
def accumulated(params: Tree, batch: Array) -> Tree:
    parts = batch.reshape(-1, ROWS, LENGTH + 1)

    def add(total: Tree, part: Array) -> tuple[Tree, None]:
        return jax.tree.map(jnp.add, total, jax.value_and_grad(loss)(params, part)), None

    total, _ = lax.scan(add, (0.0, jax.tree.map(jnp.zeros_like, params)), parts)
    return jax.tree.map(lambda x: x / len(parts), total)


def scanned_gpipe(params: Tree, batch: Array) -> Any:
    """The usual recipe: stacked blocks in a `shard_map`, with the embedding and the head split by rows around it."""
    mesh = mp.ProcessMesh.grid(pp=STAGES).to_jax()
    by_rank, count = jax.NamedSharding(mesh, jax.P("pp")), len(batch) // ROWS

    @jax.shard_map(mesh=mesh, in_specs=(jax.P("pp"), jax.P()), out_specs=jax.P("pp"), check_vma=False)
    def through_blocks(stack: Tree, inputs: Array) -> Array:
        rank, own = lax.axis_index("pp"), jax.tree.map(lambda x: x[0], stack)

        def tick(received: Array, t: Array) -> tuple[Array, Array]:
            out = block(own, jnp.where(rank == 0, inputs[t % count], received))
            return lax.ppermute(out, "pp", list(itertools.pairwise(range(STAGES)))), out

        outputs = lax.scan(tick, jnp.zeros_like(inputs[0]), jnp.arange(count + STAGES - 1))[1][-count:]
        return lax.psum_scatter(outputs * (rank == STAGES - 1), "pp", tiled=True)

    def whole(params: Tree, batch: Array) -> Array:
        x = embed(params, batch)
        return score(
            params, through_blocks(params["blocks"], x.reshape(count, ROWS, LENGTH, WIDTH)).reshape(x.shape), batch
        )

    stack = jax.device_put(jax.tree.map(lambda *layers: np.stack(layers), *params["blocks"]), by_rank)
    return jax.jit(jax.value_and_grad(whole)).lower({**params, "blocks": stack}, jax.device_put(batch, by_rank))


def cpu_seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    jax.block_until_ready(work())
    return time.process_time() - start


def median_ratio(ours: Callable[[], Any], theirs: Callable[[], Any], rounds: int) -> float:
    """Interleaved, after a round of warming up."""
    return statistics.median([cpu_seconds(ours) / cpu_seconds(theirs) for _ in range(rounds + 1)][1:])


def memory_ratio() -> float:
    args = make_params(STAGES), make_batch(32)
    ours, theirs = (low.compile().memory_analysis() for low in (pipelined(32).lower(*args), scanned_gpipe(*args)))
    return ours.temp_size_in_bytes / theirs.temp_size_in_bytes


def time_ratio() -> float:
    args, step = (make_params(STAGES), make_batch(32)), pipelined(32)
    placed, on_one = step.plan(*args).place(*args), jax.device_put(args)
    np.testing.assert_allclose(step(*placed)[0], accumulated(*on_one)[0], rtol=1e-5)
    return median_ratio(lambda: step(*placed), lambda: accumulated(*on_one), 5)


def compile_ratio() -> float:
    def build(microbatches: int) -> None:
        jax.clear_caches()
        pipelined(microbatches).lower(make_params(STAGES), make_batch(microbatches)).compile()

    return median_ratio(lambda: build(256), lambda: build(8), 3)


def cut_ratio() -> float:
    """On ten blocks, and a head that costs as much as two and a half."""
    args, layers = (make_params(10, 4 * VOCAB), make_batch(4)), 10
    automatic = max(stage.flops for stage in pipelined(4, None).plan(*args).stages)
    first, second, _, last = (stage.flops for stage in pipelined(4, (0, 1, 2, 3, layers)).plan(*args).stages)
    costs = [first, *[second] * (layers - 1), last - (layers - 3) * second]
    cuts = itertools.combinations(range(1, len(costs)), STAGES - 1)
    return automatic / min(max(sum(costs[a:b]) for a, b in itertools.pairwise((0, *cut, len(costs)))) for cut in cuts)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", STAGES)
    print(f"JAX {jax.__version__}, {STAGES} stages, 1f1b")
    for measure, target, what in (
        (memory_ratio, 0.25, "temporary memory at 32 microbatches, of scanned GPipe's"),
        (time_ratio, 1.15, "CPU time a step, of one device accumulating the same microbatches"),
        (compile_ratio, 1.5, "time to trace, plan and compile at 256 microbatches, of that at 8"),
        (cut_ratio, 1.1, "heaviest stage of the automatic cut, of the best cut between layers"),
    ):
        print(f"{measure():5.3f} (at most {target})  {what}", flush=True)


if __name__ == "__main__":
    main()
