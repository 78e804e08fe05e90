"""Every test runs on eight simulated CPU devices."""

import os

import jax

# With few cores a simulated device can be late to a collective, and XLA's default is to abort early.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_collective_call_terminate_timeout_seconds=120")
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
