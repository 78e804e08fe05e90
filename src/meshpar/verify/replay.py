"""Finds the first op whose split form gives another value than the plain one."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from meshpar.errors import ShardingError
from meshpar.graph.evaluate import apply, evaluate
from meshpar.graph.ir import ANNOTATION, KERNEL, SCAN, Op
from meshpar.layout.dist_attr import attr_of_layout
from meshpar.layout.grid import Grid
from meshpar.layout.layout import Layout
from meshpar.layout.route import route
from meshpar.lower.emit import run_op
from meshpar.lower.sharded import on_each_device
from meshpar.planned import Planned
from meshpar.planner.program import Copy, Run
from meshpar.report.figures import line_of
from meshpar.spmd.device import Device
from meshpar.spmd.reshard import take_step
from meshpar.verify.rounding import first_difference, precision


class Replay:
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
