"""Tests run on eight simulated CPU devices. `pytest -m accelerator` runs those that need real ones."""

import os

import jax
import pytest

FLAGS = [
    # With few cores a simulated device can be late to a collective, and XLA's default is to abort early.
    "--xla_cpu_collective_call_terminate_timeout_seconds=120",
    # The tests' time goes into making machine code for tiny arrays. These leave XLA's own passes as they are.
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    *["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11)),
]


def pytest_configure(config):
    if config.option.markexpr != "accelerator":
        os.environ.setdefault("XLA_FLAGS", " ".join(FLAGS))
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 8)


def pytest_runtest_setup(item):
    if item.get_closest_marker("accelerator") and jax.default_backend() == "cpu":
        pytest.skip("needs a GPU or a TPU, and `pytest -m accelerator`")


@pytest.fixture
def cudnn(monkeypatch):
    """JAX traces and lowers cuDNN's attention anywhere, once its probe for the library has an answer."""
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91500)


@pytest.fixture
def h100(cudnn, monkeypatch):
    """JAX's other question to the GPU is answered too."""
    question = "jax._src.cudnn.fused_attention_stablehlo.check_compute_capability"
    monkeypatch.setattr(question, lambda needed: float(needed) <= 9)
