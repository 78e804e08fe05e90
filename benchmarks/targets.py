"""Devices that can be compiled for but not run on: XLA's real GPU and TPU back ends, with no hardware.

They need `jax[cuda12]` or `jax[tpu]`. Start Python through `benchmarks/offline`.
"""

from pathlib import Path
from typing import Any

from jax.experimental import topologies

# Tuning a kernel means running it.
OPTIONS: dict[str, dict[str, Any]] = {"h100": {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}}
_TPU_SLICES = {8: "v5e:2x4", 16: "v5e:4x4", 64: "v5p:4x4x4"}


def devices(target: str, count: int) -> list[Any]:
    """H100s come eight to a host. 64 TPUs are v5p, with 95 GB each; fewer are v5e."""
    if target == "tpu":
        return topologies.get_topology_desc(_TPU_SLICES[count], "tpu").devices
    description = (Path(__file__).parent / "h100.txtpb").read_text()
    hosts = f"{-(-count // 8)}x1x{min(count, 8)}"
    return topologies.get_topology_desc("h100", "cuda", target_config=description, topology=hosts).devices
