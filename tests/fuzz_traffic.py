"""What random programs send, beside plain `jax.jit` under the same argument layouts. `make fuzz` runs it."""

import random
import warnings
from dataclasses import replace

import jax
from random_programs import random_program

import meshpar as mp
from benchmarks.hlo_traffic import collectives

PROGRAMS, MOST_RATIO, MOST_SHARE = 500, 1.5, 0.01


def _without_annotations(layer):
    inner = layer.inner and _without_annotations(layer.inner)
    return replace(layer, inner=inner, spec=None, weight_spec=None, late_spec=None)


def traffic(program):
    """The bytes that meshpar and `jax.jit` send. Each knows how the arguments lie, and no more."""
    program = replace(program, layers=tuple(map(_without_annotations, program.layers)))
    mesh, args = mp.ProcessMesh.grid(**program.mesh), program.arguments()
    with warnings.catch_warnings(action="ignore", category=mp.ShardingWarning):
        step = mp.jit(program.function(), mesh, specs=program.specs)
        shardings, ours = step.plan(*args).shardings, step.lower(*args).compile()
    kept = (*shardings[:2], None) if program.result == "update" else None
    theirs = jax.jit(program.function(), in_shardings=shardings, out_shardings=kept).lower(*args).compile()
    return [sum(c.total_bytes for c in collectives(one.as_text(), credit_slices=True)) for one in (ours, theirs)]


def test_few_programs_send_much_more_than_under_jax_jit(capsys):
    sent = [traffic(random_program(random.Random(seed))) for seed in range(PROGRAMS)]
    more = [seed for seed, (ours, theirs) in enumerate(sent) if ours > MOST_RATIO * theirs]
    less = sum(theirs > MOST_RATIO * ours for ours, theirs in sent)
    with capsys.disabled():
        print(f"\nOf {PROGRAMS} programs, {len(more)} send over {MOST_RATIO} times jax.jit's bytes; it does in {less}.")
    assert len(more) < MOST_SHARE * PROGRAMS, f"the seeds are {more}"
