"""Plans one call of a step: trace, annotate, complete. It needs no device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from meshpar.annotate.patterns import Pattern
from meshpar.layout.grid import Grid
from meshpar.mesh import ProcessMesh
from meshpar.pipeline.config import Pipeline
from meshpar.planner.complete import Completion, complete
from meshpar.planner.network import Boundary
from meshpar.rules import Rules
from meshpar.source import Line
from meshpar.trace import said
from meshpar.trace.call import Call, Signature
from meshpar.trace.tracing import Traced, output_annotations, pair_state, trace


@dataclass(frozen=True)
class Request:
    """What was given to `jit`."""

    fn: Callable[..., Any]
    signature: Signature
    patterns: list[Pattern]
    out_specs: Any
    pipeline: Pipeline | None
    line: Line


@dataclass(frozen=True)
class Planned:
    request: Request
    call: Call
    traced: Traced
    boundary: Boundary
    completion: Completion

    @property
    def line(self) -> Line:
        """Stands in where an op has no line of the user's."""
        return self.request.line


def plan_call(request: Request, call: Call, mesh: ProcessMesh) -> Planned:
    line = request.line
    leaves = said.leaves_of(call, request.patterns, mesh)
    traced = trace(request.fn, call, mesh, line)
    said.fill_in(leaves, call, traced.block, mesh, None, line)
    outputs = output_annotations(traced, request.out_specs, mesh, line)
    state = {result: param for result, param in pair_state(traced, call).items() if outputs[result] is None}
    boundary = Boundary(leaves, outputs, state)
    return Planned(request, call, traced, boundary, complete(traced.block, boundary, Grid(mesh), Rules()))
