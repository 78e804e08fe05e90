"""Compare what meshpar and plain jax.jit compile for each workload, on eight CPU devices or H100s.

Figures are per device and step, read from the compiled programs; nothing is run. Ratios are meshpar
over plain JAX, so lower is better. "Same annotations" is the `follow` variant of benchmarks.baseline
and "best" is the variant that sends least. Memory is arguments plus temporaries. XLA's FLOP count
takes a loop's body once. Planning time includes tracing.
"""

from __future__ import annotations

import argparse
import math
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax.stages import Compiled

import meshpar as mp
from benchmarks import baseline, targets
from benchmarks.hlo_traffic import collectives
from benchmarks.workloads import WORKLOADS, Workload


class Cost(NamedTuple):
    bytes_sent: float
    flops: float
    memory: float


def cost_of(compiled: Compiled, target: str = "cpu") -> Cost:
    memory = compiled.memory_analysis()
    return Cost(
        sum(c.total_bytes for c in collectives(compiled.as_text(), credit_slices=target == "cpu")),
        compiled.cost_analysis().get("flops", 0) if target == "cpu" else math.nan,  # none is given without a device
        memory.argument_size_in_bytes + memory.temp_size_in_bytes,
    )


@dataclass(frozen=True)
class Result:
    ours: Cost
    predicted_bytes: float
    planning_seconds: float
    plain: dict[str, Cost]

    @property
    def best(self) -> str:
        return min(self.plain, key=lambda variant: self.plain[variant].bytes_sent)

    @property
    def ratios(self) -> list[float]:
        """Each of our costs over that of the same annotations, then over that of the best variant."""
        return [a / b for variant in ("follow", self.best) for a, b in zip(self.ours, self.plain[variant])]


def measure(workload: Workload, target: str = "cpu") -> Result:
    devices, options = (None, None) if target == "cpu" else (targets.devices(target, 8), targets.OPTIONS[target])
    mesh, args = mp.ProcessMesh.grid(**workload.mesh, devices=devices), jax.eval_shape(lambda: workload.make_args(0))
    step = mp.jit(workload.step, mesh, specs=workload.specs, donate_argnums=(0, 1))
    start = time.perf_counter()
    plan = step.plan(*args)
    seconds = time.perf_counter() - start
    variants = baseline.variants(workload, mesh.to_jax(), args, options)
    plain = {name: cost_of(compiled, target) for name, compiled in variants.items()}
    return Result(cost_of(step.lower(*args).compile(options), target), plan.bytes_sent, seconds, plain)


def print_row(name: str, own: Iterable[str], ratios: Iterable[str], best: str = "") -> None:
    cells = "".join(f"{cell:>11}" for cell in own) + "".join(f"{cell:>8}" for cell in ratios)
    print(f"{name:<16}{cells}  {best}".rstrip(), flush=True)


def report(names: Sequence[str], target: str = "cpu") -> None:
    print(f"JAX {jax.__version__}, compiled for 8 {target} devices; per device and step\n")
    print(f"{'':16}{'meshpar':>33}{'/ same annotations':>24}{'/ best plain variant':>24}")
    print_row("workload", ["MB sent", "predicted", "planning s"], ["bytes", "FLOPs", "memory"] * 2, "best variant")
    ratios = []
    for name in names:
        result = measure(baseline.EVERY_WORKLOAD[name](), target)
        ratios.append(result.ratios)
        own = result.ours.bytes_sent / 1e6, result.predicted_bytes / 1e6, result.planning_seconds
        print_row(name, (f"{x:.2f}" for x in own), (f"{x:.3f}" for x in result.ratios), result.best)
    print_row(
        "geometric mean",
        [""] * 3,
        (f"{math.exp(statistics.fmean(map(math.log, column))):.3f}" for column in zip(*ratios)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choices = ", ".join(baseline.EVERY_WORKLOAD)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"any of {choices} (default: the first ten)")
    parser.add_argument("--target", choices=["cpu", "h100"], default="cpu", help="h100 needs jax[cuda12]")
    options = parser.parse_args()
    names = options.names or list(WORKLOADS)
    if unknown := [name for name in names if name not in baseline.EVERY_WORKLOAD]:
        parser.error(f"unknown workload {unknown[0]!r}; choose from {choices}")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    report(names, options.target)


if __name__ == "__main__":
    main()
