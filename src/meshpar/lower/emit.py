"""What each device runs."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from meshpar.graph.evaluate import apply, at_site, constant, run_control
from meshpar.graph.ir import KERNEL, PIPELINE
from meshpar.layout.route import DEFER
from meshpar.pipeline.executor import run_pipeline
from meshpar.planner.program import Copy, Move, Program, Run
from meshpar.rules import Local
from meshpar.spmd.device import Device
from meshpar.spmd.kernel import run_kernel
from meshpar.spmd.reshard import take_step


def run_program(program: Program, args: Sequence[Any], device: Device) -> list[Any]:
    env: dict[Copy, Any] = dict(zip(program.params, args, strict=True))

    def read(copy: Copy) -> Any:
        return env[copy] if copy in env else constant(copy.value)

    for step in program.steps:
        if isinstance(step, Move):
            with at_site(step.site):
                x = read(step.source) if step.after is None else _held_back(read(step.source), read(step.after))[0]
                env[step.target] = _move(step, x, device)
        else:
            with at_site(step.site):
                env.update(zip(step.results, run_op(step, list(map(read, step.operands)), device), strict=True))
            for result in filter(program.deadlines.__contains__, step.results):
                tied = [result, *program.deadlines[result]]
                env.update(zip(tied, _held_back(*map(read, tied))))
    return list(map(read, program.results))


def _move(move: Move, x: Any, device: Device) -> Any:
    step = move.step
    if step.kind == DEFER and move.source.value.fill == 0 and step.layout[step.axes[0]] == "sum":
        return x
    return take_step(device, x, move.source.layout, step)


def _held_back(x: Any, *awaited: Any) -> list[Any]:
    """All of them again, with `x` not to be had before the others."""
    x, *others = lax.optimization_barrier((x, *awaited))
    # Some back ends drop the barrier before they merge equal ops or order them, but none drops a use of data.
    firsts = [y.ravel()[0] for y in others if y.size and jnp.issubdtype(y.dtype, jnp.floating)]
    if firsts and jnp.issubdtype(x.dtype, jnp.floating):
        x = jnp.where(sum(jnp.isnan(first).astype(jnp.int32) for first in firsts) <= len(firsts), x, 0)  # always true
    return [x, *others]


def run_op(run: Run, operands: list[Any], device: Device) -> Sequence[Any]:
    op, results = run.op, _results(run, operands, device)
    if op.name.startswith(("dynamic_update_slice", "scatter")) and op.inputs[0].fill is None:
        # If a collective's extra dimension is fused into an update that reads rows which it also writes, XLA's
        # CPU back end does the update in place, and reads the new rows.
        return lax.optimization_barrier(results)
    return results


def _results(run: Run, operands: list[Any], device: Device) -> Sequence[Any]:
    op = run.op
    if op.name == PIPELINE:
        return run_pipeline(run, operands, device, run_program)
    if op.name == KERNEL:
        return run_kernel(op, operands, device)
    if run.rule is None or run.option is None:
        regions = [lambda args, region=region: run_program(region, args, device) for region in run.regions]
        return run_control(op, operands, regions)
    if run.rule.local is None or not (run.rule.once or any(isinstance(c, tuple) for c in run.option.choices)):
        return apply(op, operands)
    return run.rule.local(Local(op, run.option.reads, run.option.writes, device), *operands)
