"""`verify`: runs a step sharded and on one device, and finds the op at which the two part."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax

from meshpar.annotate.primitive import Role
from meshpar.annotate.trees import path_text
from meshpar.errors import ShardingError
from meshpar.graph.evaluate import apply, evaluate
from meshpar.graph.ir import ANNOTATION, KERNEL, SCAN, Op
from meshpar.jit import Method, Step, check_runnable
from meshpar.layout.dist_attr import attr_of_layout
from meshpar.layout.grid import Grid
from meshpar.layout.layout import Layout
from meshpar.layout.route import route
from meshpar.lower.agreement import first_difference, precision
from meshpar.lower.emit import run_op
from meshpar.lower.moving import no_mesh_around, own_copy, placed
from meshpar.lower.sharded import on_each_device
from meshpar.planned import Planned, plan_call
from meshpar.planner.program import Copy, Run
from meshpar.report.figures import line_of
from meshpar.source import caller
from meshpar.spmd.device import Device
from meshpar.spmd.reshard import take_step
from meshpar.trace.call import Call
from meshpar.trace.tracing import plain_function


def verify(step: Any, /, *args: Any, **kwargs: Any) -> None:
    """Runs `step` sharded and on one device, and raises at the first op whose values part by more than rounding.

    >>> mp.verify(step, params, opt_state, batch)

    The arguments must fit on one device. None is donated or updated, though prints and callbacks do run.
    """
    if isinstance(step, Method):
        step, args = step.func, (*step.args, *args)
    if not isinstance(step, Step):
        raise ShardingError(f"verify at {caller()} got a {type(step).__name__}; give it what mp.jit returned.")
    call = Call(step.request.signature, args, kwargs)
    check_runnable(call)
    entry = step.entry(call)
    if not all(sharding.is_fully_addressable for sharding in entry.shardings):
        raise ShardingError(f"verify at {caller()} needs the whole mesh in one process; run it on simulated devices.")

    def sharded() -> list[Any]:
        leaves = placed([own_copy(x) if d else x for x, d in zip(call.leaves, call.donated)], entry.shardings)
        return jax.tree.leaves(entry.jitted(*call.structure.unflatten(leaves)))

    with no_mesh_around():
        _compare(entry.planned, call, sharded)


def _compare(planned: Planned, call: Call, sharded: Callable[[], list[Any]]) -> None:
    mesh, ops = planned.completion.grid.mesh, list(planned.traced.block.walk())

    @functools.cache
    def replay() -> _Replay:
        """A pipeline runs the same ops by the same rules, so the plan without it shows a fault in those."""
        request = replace(planned.request, pipeline=None)
        return _Replay(plan_call(request, copy.copy(call), mesh) if planned.request.pipeline else planned)

    if any(map(_needs_mesh, ops)):
        inputs, plain = replay().everywhere(call.leaves), jax.jit(replay().run_unsplit)
    else:
        inputs = jax.device_put(call.leaves, jax.sharding.SingleDeviceSharding(mesh.to_jax().devices.flat[0]))
        plain = jax.jit(plain_function(planned.request.fn, call, mesh))
    want = plain(*inputs)
    try:
        got = sharded()
    except (TypeError, ValueError):  # a wrong rule can give pieces of the wrong shape
        replay().check(inputs)
        raise
    epsilon = precision(value.dtype for op in ops for value in op.outputs)
    if difference := first_difference(got, want, plain, inputs, epsilon, planned.boundary.state):
        replay().check(inputs)
        cause = "the pipeline, or " if planned.request.pipeline else ""
        raise ShardingError(
            f"verify at {caller()}: {_result_names(planned)[difference.result]} differs from one device's "
            f"{difference}, though each op agrees when given the same operands. The cause is {cause}rounding that "
            "tips a discrete choice, such as a top-k, or a fault in meshpar; try other inputs, or float64."
        )


def _needs_mesh(op: Op) -> bool:
    """Whether JAX could not run this on one device."""
    return op.name == KERNEL or (op.name == ANNOTATION and op.params["annotation"].role is Role.CONSTRAINT)


def _result_names(planned: Planned) -> list[str]:
    found = jax.tree.leaves_with_path(planned.traced.shapes)
    return [f"{('result', 'NNX argument')[keys[0].idx]} {path_text(keys[1:])}".strip() for keys, _ in found]


class _Replay:
    """Goes through a plan's ops on whole values. Each split op gets the true operands, so that no error adds up."""

    def __init__(self, planned: Planned) -> None:
        self._planned, self._grid = planned, planned.completion.grid
        self._runs = {step.op: step for step in planned.completion.program.walk() if isinstance(step, Run)}
        self._forms: dict[Hashable, tuple[Any, Any]] = {}
        self._visits: collections.Counter[Op] = collections.Counter()

    def everywhere(self, values: Sequence[Any]) -> list[Any]:
        return jax.device_put(list(values), jax.NamedSharding(self._grid.jax_mesh, jax.P()))

    def run_unsplit(self, *inputs: Any) -> list[Any]:
        def apply_whole(op: Op, operands: list[Any]) -> Sequence[Any]:
            return _split_form(self._runs[op], self._grid)(*operands) if op.name == KERNEL else apply(op, operands)

        return evaluate(self._planned.traced.block, inputs, apply_whole)

    def check(self, inputs: Sequence[Any]) -> None:
        has_empty_scan = any(op.name == SCAN and not op.params["length"] for op in self._runs)
        with jax.disable_jit(not has_empty_scan):  # makes loops and branches Python's, but fails on an empty scan
            evaluate(self._planned.traced.block, inputs, self._apply_and_check)

    def _apply_and_check(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        run = self._runs[op]
        with jax.disable_jit(False):
            if op.name == KERNEL:
                return jax.jit(_split_form(run, self._grid))(*self.everywhere(operands))
            if op.name == ANNOTATION or op.effectful or any(isinstance(x, jax.core.Tracer) for x in operands):
                return apply(op, operands)
            layouts = tuple(copy.layout for copy in (*run.operands, *run.results))
            key = (id(run.rule), layouts)  # ops that are alike share their rule
            if key not in self._forms:
                self._forms[key] = jax.jit(lambda *xs: apply(op, list(xs))), jax.jit(_split_form(run, self._grid))
            plain, split = self._forms[key]
            want = plain(*operands)
            self._visits[op] += 1
            if any(layout != self._grid.whole for layout in layouts):
                try:
                    got = split(*self.everywhere(operands))
                except (TypeError, ValueError) as error:
                    raise self._refusal(run, f"it fails with {error!r}") from error
                epsilon = precision(value.dtype for value in (*op.inputs, *op.outputs))
                if difference := first_difference(got, want, plain, operands, epsilon):
                    raise self._refusal(run, f"its result differs {difference}")
            return want

    def _refusal(self, run: Run, symptom: str) -> ShardingError:
        def shown(copies: list[Copy]) -> str:
            return ", ".join(f"{c.value} as {attr_of_layout(c.layout, len(c.value.shape), self._grid)}" for c in copies)

        op, visits = run.op, self._visits[run.op]
        turn = f", in turn {visits} of its loop" if visits > 1 else ""
        return ShardingError(
            f"{op.name} at {line_of(op.site, self._planned.line)} ({op.site.phase} pass{turn}) is the first op to part "
            f"from one device: run on {shown(run.operands)} to give {shown(run.results)}, {symptom}. If its rule "
            "came from register_rule, correct that, with `_` for each dimension that the op needs whole."
        )


def _split_form(run: Run, grid: Grid) -> Callable[..., list[Any]]:
    """The op as it was planned, from whole operands to whole results."""

    def moved(x: Any, copy: Copy, source: Layout, target: Layout, device: Device) -> Any:
        for step in route(source, target, copy.value.shape, grid.sizes).steps:
            x, source = take_step(device, x, source, step), step.layout
        return x

    def body(operands: Sequence[Any], device: Device) -> list[Any]:
        pieces = [moved(x, copy, grid.whole, copy.layout, device) for x, copy in zip(operands, run.operands)]
        results = zip(run_op(run, pieces, device), run.results)
        return [moved(x, copy, copy.layout, grid.whole, device) for x, copy in results]

    params, results = ([Copy(copy.value, grid.whole) for copy in side] for side in (run.operands, run.results))
    return on_each_device(body, params, results, grid)
