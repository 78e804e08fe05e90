"""Plain `jax.jit` on a workload, given the same sparse annotations as meshpar.

A training loop needs its state to come back sharded as it went in, and jit cannot be asked
for that without naming every sharding. These are the ways a user closes the gap:

follow       Unannotated parameters are replicated and optimizer state copies its parameter.
infer        Compile once with the rest unspecified, read back what the compiler chose for the
             parameters, let optimizer state copy that, and compile again with the state pinned.
constrained  `follow`, plus sharding constraints on activations from logical axis rules.

Unannotated batch leaves stay unspecified throughout.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Compiled

from benchmarks.other_models import OTHER_MODELS
from benchmarks.workloads import WORKLOADS, Hint, Step, Tree, Workload, leaf_paths

EVERY_WORKLOAD = WORKLOADS | OTHER_MODELS
TENSOR_PARALLEL = {"heads": "tp", "hidden": "tp", "vocab": "tp"}
RULES: dict[str, dict[str, str]] = {
    "gpt_dp": {"batch": "dp"},
    "gpt_megatron": {"batch": "dp", **TENSOR_PARALLEL},
    "gpt_fsdp": {"batch": "fsdp"},
    "gpt_fsdp_tp": {"batch": "fsdp", **TENSOR_PARALLEL},
    "llama_scan": {"batch": "fsdp", **TENSOR_PARALLEL},
    "gpt_seq": {"batch": "dp", "seq": "sp"},
    "moe_ep": {"batch": "ep", "expert": "ep"},
    "encoder_decoder": {"batch": "dp", **TENSOR_PARALLEL},
    "lstm": {"batch": "dp", **TENSOR_PARALLEL},
    "recommender": {"batch": "dp"},
    "unet": {"batch": "dp", "height": "sp"},
    "accumulation": {"batch": "dp"},
    "grouped_query": {"batch": "dp", **TENSOR_PARALLEL},
}


def hint_from(rules: dict[str, str], mesh: Mesh) -> Hint:
    def hint(x: jax.Array, axes: str) -> jax.Array:
        spec = P(*map(rules.get, axes.split()[-x.ndim :]))
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    return hint


def annotated(workload: Workload, mesh: Mesh, args: Tree) -> list[NamedSharding | None]:
    """The user's shardings, one per argument leaf; None where nothing was said."""
    specs = map(workload.spec_for, leaf_paths(args))
    return [None if spec is None else NamedSharding(mesh, P(*spec)) for spec in specs]


def pin_state(shardings: list[Any], mesh: Mesh, args: Tree) -> list[Any]:
    """Replicate open parameters; give each optimizer leaf its same-shaped parameter's sharding."""
    replicated, params, pinned = NamedSharding(mesh, P()), {}, []
    for path, leaf, sharding in zip(leaf_paths(args), jax.tree.leaves(args), shardings):
        if path.startswith("0/"):
            sharding = params[path[1:], leaf.shape] = sharding or replicated
        elif path.startswith("1/"):
            owners = (s for (tail, shape), s in params.items() if path.endswith(tail) and shape == leaf.shape)
            sharding = next(owners, replicated)
        pinned.append(sharding)
    return pinned


@contextmanager
def without_remat_warnings() -> Iterator[None]:
    """Filter file descriptor 2: the partitioner's page-long warnings bypass Python."""
    saved = os.dup(2)
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            log.seek(0)
            sys.stderr.writelines(line for line in log if "involuntary full remat" not in line.lower())


def compile_step(step: Step, args: Tree, shardings: list[Any], pin: bool, compiler_options: Any = None) -> Compiled:
    ins = jax.tree.unflatten(jax.tree.structure(args), shardings)
    options = {"out_shardings": (*ins[:2], None), "donate_argnums": (0, 1)} if pin else {}
    with without_remat_warnings():
        return jax.jit(step, in_shardings=ins, keep_unused=True, **options).lower(*args).compile(compiler_options)


def variants(workload: Workload, mesh: Mesh, args: Tree, options: Any = None) -> dict[str, Compiled]:
    """The step compiled in each way that applies to it; `infer` is left out where it equals `follow`."""
    sparse = annotated(workload, mesh, args)
    followed = pin_state(sparse, mesh, args)
    found = {"follow": compile_step(workload.step, args, followed, True, options)}

    probe = compile_step(workload.step, args, sparse, False, options)
    chosen = jax.tree.leaves(probe.input_shardings[0][:2])
    inferred = pin_state(chosen + sparse[len(chosen) :], mesh, args)
    if not all(a.is_equivalent_to(b, x.ndim) for a, b, x in zip(inferred, followed, jax.tree.leaves(args[:2]))):
        found["infer"] = compile_step(workload.step, args, inferred, True, options)

    if workload.name in RULES:
        tuned = EVERY_WORKLOAD[workload.name](hint=hint_from(RULES[workload.name], mesh))
        found["constrained"] = compile_step(tuned.step, args, followed, True, options)
    return found
