"""What random programs send, beside plain `jax.jit` under the same argument layouts. `make fuzz` runs it."""

import random
import warnings
from dataclasses import replace

import jax

import meshpar as mp
from benchmarks.traffic import cost_of
from random_programs import random_program

PROGRAMS, MOST_RATIO, MOST_SHARE = 500, 1.5, 0.01
SCALE = 8
"""Each size grows by this much, since for a few bytes the planner rightly counts collectives and not their size."""
REPEATS = 1.15
"""With this many times the FLOPs, `jax.jit` has saved its bytes by repeating work that the annotations split."""


def _without_annotations(layer):
    """A kernel's rule is one too: on CPUs `jax.jit` interprets the kernel, and splits what the rule keeps whole."""
    inner, name = layer.inner and _without_annotations(layer.inner), "norm" if layer.name == "kernel" else layer.name
    n = layer.n - layer.n % 3 * (name == "convolution")  # XLA's partitioner aborts on some grouped ones.
    return replace(layer, name=name, n=n, inner=inner, spec=None, weight_spec=None, late_spec=None)


def costs(program):
    """Those of meshpar and of `jax.jit`. Each knows how the arguments lie, and no more."""
    layers, shape = map(_without_annotations, program.layers), (SCALE * size for size in program.shape)
    program = replace(program, layers=tuple(layers), shape=tuple(shape))
    mesh, args = mp.ProcessMesh.grid(**program.mesh), jax.eval_shape(program.arguments)
    with warnings.catch_warnings(action="ignore", category=mp.ShardingWarning):
        step = mp.jit(program.function(), mesh, specs=program.specs)
        shardings, ours = step.plan(*args).shardings, step.lower(*args).compile()
    kept = (*shardings[:2], None) if program.result == "update" else None
    with jax.set_mesh(mesh.to_jax()):  # A layer's `shard_map` needs it.
        theirs = jax.jit(program.function(), in_shardings=shardings, out_shardings=kept).lower(*args)
    try:
        return cost_of(ours), cost_of(theirs.compile())
    except jax.errors.JaxRuntimeError:  # XLA's partitioner fails on a few, which then count as even.
        return cost_of(ours), cost_of(ours)


def test_few_programs_send_much_more_than_under_jax_jit(capsys):
    found = [costs(random_program(random.Random(seed))) for seed in range(PROGRAMS)]
    more = [seed for seed, (ours, theirs) in enumerate(found) if ours.bytes_sent > MOST_RATIO * theirs.bytes_sent]
    worse = [seed for seed in more if found[seed][1].flops < REPEATS * found[seed][0].flops]
    less = sum(theirs.bytes_sent > MOST_RATIO * ours.bytes_sent for ours, theirs in found)
    with capsys.disabled():
        print(f"\nOf {PROGRAMS} programs, jax.jit sends over {MOST_RATIO} times as much in {less}, and meshpar in")
        print(f"{len(more)}; in all but {len(worse)} of those, jax.jit repeats work that meshpar splits.")
    assert len(worse) < MOST_SHARE * PROGRAMS, f"the seeds are {worse}"
