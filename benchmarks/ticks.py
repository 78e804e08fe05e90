"""What XLA's H100 compiler makes of a pipeline's tick, for a small Llama whose layers are a scanned stack.

Usage: benchmarks/offline python -m benchmarks.ticks

In the order of a tick, C is a branch, s the start of a send, and W the wait for one. A W between two Cs would make a
rank wait for its neighbour in the middle of its own work.
"""

import math
from collections.abc import Iterator

import jax

import meshpar as mp
from benchmarks import targets
from benchmarks.hlo_traffic import HloOp, nbytes, parse
from benchmarks.large_models import Shape, llama

MODEL = Shape(layers=32, width=1024, hidden=4096, vocab=4096, length=512)
CASES = [
    ({"pp": 4, "tp": 2}, "1f1b", 1),
    ({"pp": 16, "tp": 2}, "1f1b", 1),
    ({"pp": 8}, "1f1b", 1),
    ({"pp": 8, "tp": 2}, "interleaved", 2),
    ({"pp": 4, "tp": 2}, "zero_bubble", 2),
    ({"pp": 16, "tp": 2}, "zero_bubble", 2),
]
LETTERS = {
    "conditional": "C",
    "collective-permute-start": "s",
    "collective-permute-done": "W",
    "collective-permute": "W",
}


def computations(ops: list[HloOp]) -> Iterator[list[HloOp]]:
    yield ops
    for callee in (callee for op in ops for callee in op.callees):
        yield from computations(callee)


def measure(axes: dict[str, int], schedule: str, virtual_stages: int) -> str:
    workload, devices = llama(MODEL, axes, 32), math.prod(axes.values())
    mesh = mp.ProcessMesh.grid(**axes, devices=targets.devices("h100", devices))
    pipeline = mp.Pipeline(16, schedule=schedule, virtual_stages=virtual_stages)
    step = mp.jit(workload.step, mesh, specs=workload.specs, pipeline=pipeline, donate_argnums=(0, 1))
    args = jax.eval_shape(lambda: workload.make_args(0))
    entry = parse(step.lower(*args).compile(targets.OPTIONS["h100"]).as_text())
    bodies = (callee for ops in computations(entry) for op in ops if op.code == "while" for callee in op.callees)
    tick = max(bodies, key=lambda ops: sum(op.code == "conditional" for op in ops))
    idle = [min(op.callees, key=len) for op in tick if op.code == "conditional"]
    copied = sum(nbytes(op.shape) for ops in idle for op in ops if op.code.startswith("copy"))
    gradients = sum(4 * leaf.size for leaf in jax.tree.leaves(args[0])) / devices
    order = "".join(LETTERS.get(op.code, "") for op in tick)
    return f"{len(idle):2} branches; idle ones copy {copied / gradients:.2f} of a device's gradients; {order}"


def main() -> None:
    print(f"JAX {jax.__version__}, compiled for h100")
    for axes, schedule, virtual_stages in CASES:
        name = f"{' x '.join(f'{axis}={size}' for axis, size in axes.items())}, {schedule} x {virtual_stages}"
        print(f"{name:<32} {measure(axes, schedule, virtual_stages)}", flush=True)


if __name__ == "__main__":
    main()
