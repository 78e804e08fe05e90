"""Causal attention along split positions, beside unmasked attention, on 8 simulated CPU devices.

Usage: python -m benchmarks.long_context

Time is the process's CPU time, summed over the devices. A device's work is the scores that its kernels really compute,
counted as they run.
"""

from collections import Counter
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax import Array, lax

import meshpar as mp
from benchmarks.pipeline import median_ratio
from meshpar.ops.attention import blockwise

DEVICES, LENGTH, FEATURES = 8, 16384, 32
"""With one head the positions cannot be traded for heads."""


def gradient_step(is_causal: bool) -> tuple[Any, Any]:
    def loss(arrays: list[Array]) -> Array:
        return mp.attention(*arrays, is_causal=is_causal).sum()

    step = mp.jit(jax.grad(loss), mp.ProcessMesh.grid(cp=DEVICES), specs={"0": [None, "cp", None, None]})
    arrays = list(np.random.default_rng(0).standard_normal((3, 1, LENGTH, 1, FEATURES), np.float32))
    return step, step.plan(arrays).place(arrays)


def time_ratio() -> float:
    (causal, args), (unmasked, _) = gradient_step(True), gradient_step(False)
    return median_ratio(lambda: causal(*args), lambda: unmasked(*args), 5)


def imbalance() -> float:
    scores, block = Counter[int](), blockwise._Scores.block

    def counted(self: Any, i: Array, j: Array) -> Array:
        size = self.rows * self.columns
        jax.debug.callback(lambda device: scores.update({int(device): size}), lax.axis_index("cp"))
        return block(self, i, j)

    with mock.patch.object(blockwise._Scores, "block", counted):
        step, args = gradient_step(True)
        jax.block_until_ready(step(*args))
    return max(scores.values()) * DEVICES / scores.total()


def main() -> None:
    jax.config.update("jax_num_cpu_devices", DEVICES)
    print(f"JAX {jax.__version__}, {LENGTH:,} positions on {DEVICES} devices, forward and backward")
    print(f"{time_ratio():5.3f} (at most 0.65)  CPU time of causal attention, of unmasked", flush=True)
    print(f"{imbalance():5.3f} (at most 1.1)  the busiest device's causal work, of the mean")


if __name__ == "__main__":
    main()
