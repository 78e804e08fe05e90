"""Tensors and ops with their `DistAttr`s, as annotated and as completed."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from meshpar.annotate.primitive import Annotation, Role
from meshpar.annotate.scopes import OpScope
from meshpar.errors import ShardingError
from meshpar.graph.ir import ANNOTATION, Op, Value
from meshpar.layout.dist_attr import DistAttr, attr_of_layout, attr_of_spec, picture
from meshpar.layout.grid import Grid
from meshpar.mesh import ProcessMesh
from meshpar.pictures.markup import fragment
from meshpar.planned import Planned
from meshpar.program import Buffer, Run
from meshpar.report.units import type_text
from meshpar.source import Line, caller


@dataclass(frozen=True)
class TensorView:
    shape: tuple[int, ...]
    dtype: Any
    source: str
    dist_attr: DistAttr

    def _repr_html_(self) -> str:
        return fragment(picture(self.dist_attr, f"{type_text(self)} as {self.dist_attr}", self.shape))


@dataclass(frozen=True)
class OpView:
    name: str
    source: str
    process_mesh: ProcessMesh
    inputs: list[DistAttr]
    outputs: list[DistAttr]


class UnknownTensor(ShardingError, KeyError):
    __str__ = ShardingError.__str__


class Tensors(Mapping[str, TensorView]):
    """A key is an argument's path, which may start with its name or index, or the `name` of a `shard_tensor`."""

    def __init__(self, views: dict[str, TensorView], aliases: dict[str, str]) -> None:
        self._views, self._aliases = views, aliases

    def key(self, key: str) -> str:
        for form in (key, f"{key}/value"):  # Flax keeps an array as its variable's `value`
            if isinstance(form, str) and (form in self._views or form in self._aliases):
                return form if form in self._views else self._aliases[form]
        nearest = ", ".join(difflib.get_close_matches(str(key), self._views, 5, 0))
        fix = "the nearest are" if isinstance(key, str) else "give one path or name as a string, such as"
        raise UnknownTensor(f"{caller()}: the plan has no tensor {key!r}; {fix} {nearest}.")

    def __getitem__(self, key: str) -> TensorView:
        return self._views[self.key(key)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)

    def __repr__(self) -> str:
        return repr(self._views)


@dataclass(frozen=True)
class Annotated:
    """What the user annotated, before completion."""

    tensors: Tensors
    ops: list[OpView]


def attr_of(buffer: Buffer, grid: Grid, is_annotated: bool = False) -> DistAttr:
    return attr_of_layout(buffer.layout, len(buffer.value.shape), grid, is_annotated)


def named_buffers(planned: Planned) -> dict[str, tuple[Buffer, Annotation | None]]:
    """The arguments and the named tensors. A name that is used again gets a number: `h`, `h#2`, ..."""
    program = planned.completion.program
    found = {leaf.path: (buffer, leaf.annotation) for leaf, buffer in zip(planned.boundary.leaves, program.params)}
    arguments, uses = set(found), dict.fromkeys(found, 0)
    for instr in program.walk():
        if isinstance(instr, Run) and instr.op.name == ANNOTATION and not instr.op.site.is_backward:
            annotation = instr.op.params["annotation"]
            if (name := annotation.name) and not (name in arguments and found[name][1] is annotation):
                uses[name] = uses.get(name, 0) + 1
                found[f"{name}#{max(uses[name], 2)}" if name in found else name] = (instr.results[0], annotation)
    return found


def tensors(planned: Planned, completed: bool) -> Tensors:
    grid, views = planned.completion.grid, {}
    for name, (buffer, annotation) in named_buffers(planned).items():
        value = buffer.value
        attr = attr_of(buffer, grid, bool(annotation)) if completed else _as_given(annotation, value, grid.mesh)
        line = annotation.line if annotation else planned.line
        views[name] = TensorView(value.unpadded_shape, value.dtype, line.in_full, attr)
    return Tensors(views, {path: leaf.path for leaf in planned.boundary.leaves for path in leaf.paths[1:]})


def _as_given(annotation: Annotation | None, value: Value, mesh: ProcessMesh, mesh_given: bool = False) -> DistAttr:
    spec = annotation.spec.on_mesh(mesh, value.shape, annotation.subject) if annotation else None
    return attr_of_spec(spec, len(value.shape), mesh, mesh_given)


class _OpSpecs:
    """The specs that `shard_op` puts on the values which ops read and write."""

    def __init__(self, ops: list[Op]) -> None:
        annotated = [(op, op.params["annotation"]) for op in ops if op.name == ANNOTATION]
        self.read = {op.outputs[0]: annotation for op, annotation in annotated if annotation.role is Role.OPERAND}
        self.written = {op.inputs[0]: annotation for op, annotation in annotated if annotation.role is Role.RESULT}


def _op_view(op: Op, mesh: ProcessMesh, inputs: list[DistAttr], outputs: list[DistAttr], fallback: Line) -> OpView:
    return OpView(op.name, op.site.line_or(fallback).in_full, mesh, inputs, outputs)


def completed_ops(planned: Planned) -> list[OpView]:
    grid = planned.completion.grid
    runs = [instr for instr in planned.completion.program.walk() if isinstance(instr, Run)]
    specs = _OpSpecs([run.op for run in runs])

    def attrs(buffers: list[Buffer], annotated: dict[Value, Annotation]) -> list[DistAttr]:
        return [attr_of(buffer, grid, buffer.value in annotated) for buffer in buffers]

    return [
        _op_view(run.op, grid.mesh, attrs(run.operands, specs.read), attrs(run.results, specs.written), planned.line)
        for run in runs
        if run.op.name != ANNOTATION
    ]


def annotated(planned: Planned) -> Annotated:
    ops, views = list(planned.block.walk()), []
    specs = _OpSpecs(ops)
    for op in ops:
        if op.name != ANNOTATION:
            scope = op.site.innermost(OpScope)
            mesh = (scope and scope.mesh) or planned.completion.grid.mesh
            inputs = [_as_given(specs.read.get(value), value, mesh, scope is not None) for value in op.inputs]
            outputs = [_as_given(specs.written.get(value), value, mesh, scope is not None) for value in op.outputs]
            views.append(_op_view(op, mesh, inputs, outputs, planned.line))
    return Annotated(tensors(planned, completed=False), views)
