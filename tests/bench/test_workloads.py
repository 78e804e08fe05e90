"""Whole training steps: equal to one device, as cheap as recorded, and as the plan predicts."""

import jax
import pytest

import meshpar as mp
from benchmarks.baseline import EVERY_WORKLOAD
from helpers import compiled_bytes
from meshpar.demo.train import distance

MOST_MEGABYTES = {
    "mlp_tp": 4.6,
    "gpt_dp": 3.8,
    "gpt_megatron": 11.7,
    "gpt_fsdp": 3.8,
    "gpt_fsdp_tp": 5.5,
    "llama_scan": 12.5,
    "gpt_seq": 8.5,
    "moe_ep": 5.4,
    "resnet_dp": 0.56,
    "vit_nnx": 6.9,
    "encoder_decoder": 13.7,
    "lstm": 3.1,
    "recommender": 0.9,
    "unet": 0.44,
    "accumulation": 3.8,
    "grouped_query": 12,
}
"""Sent by a device in a step. `python -m benchmarks.traffic` sets them beside plain JAX's."""
UNDERESTIMATED = dict.fromkeys(["resnet_dp", "vit_nnx", "unet", "recommender"], 0.5) | {"gpt_megatron": 0.7}
"""The estimate follows the GPU compiler. In these steps the CPU's holds up to twice as much."""


@pytest.mark.parametrize("name", EVERY_WORKLOAD)
def test_a_training_step(name):
    workload = EVERY_WORKLOAD[name]()
    step = mp.jit(workload.step, mp.ProcessMesh.grid(**workload.mesh), specs=workload.specs, donate_argnums=(0, 1))
    args = workload.make_args(0)
    plan = step.plan(*args)
    for got, want in zip(step(*plan.place(*args)), jax.jit(workload.step)(*args)):
        assert distance(got, want) < 1e-3
    assert plan.bytes_sent == pytest.approx(compiled_bytes(step, *args), rel=0.02)
    assert plan.bytes_sent <= MOST_MEGABYTES[name] * 1e6
    memory = step.lower(*args).compile().memory_analysis()
    held = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    assert UNDERESTIMATED.get(name, 0.75) < plan.peak_memory / held < 1.15
