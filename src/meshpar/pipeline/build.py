"""Turns a step's graph into one with a microbatch loop: partitions it, schedules it, and assembles the loop."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from meshpar.analysis.strategy_graph import Boundary
from meshpar.annotate.patterns import Leaf
from meshpar.annotate.spread import Spread
from meshpar.annotate.trees import is_key
from meshpar.cost.work import global_flops
from meshpar.graph.dce import prune
from meshpar.graph.ir import Block, Op, Value
from meshpar.hardware.hardware import Hardware
from meshpar.layout.grid import Grid
from meshpar.mesh.process_mesh import ProcessMesh
from meshpar.pipeline.config import Pipeline
from meshpar.pipeline.loop.assemble import Assembly
from meshpar.pipeline.partition.attempts import microbatched
from meshpar.pipeline.partition.autocut import Cutting
from meshpar.pipeline.partition.cutting import Cutter
from meshpar.pipeline.partition.phases import Phases, split_phases
from meshpar.pipeline.partition.split_backward import split_backward
from meshpar.pipeline.partition.stacks import Stacks
from meshpar.pipeline.partition.stages import (
    Section,
    assign,
    check_shard_maps,
    free_ops,
    left_for_afterwards,
    remade_ops,
)
from meshpar.pipeline.schedule.schedule import ForwardSchedule, Schedule
from meshpar.rules import Rules


@dataclass(frozen=True)
class Stage:
    """One of `plan.stages`."""

    index: int
    ranks: tuple[int, ...]
    parameters: list[str]
    """The paths of the arguments that it uses, other than the batch and random keys."""
    flops: float
    """Its matmuls and convolutions do this much in a step, over all its ranks."""


@dataclass(frozen=True)
class Pipelined:
    plain: Block
    """The padded step, with no loop."""
    block: Block
    schedule: Schedule
    stages: list[Stage]
    has_smaller: bool
    """Whether another cut would hold less."""


def pipeline_grid(mesh: ProcessMesh, pipeline: Pipeline) -> Grid:
    has_stages = dict(zip(mesh.dim_names, mesh.shape)).get(pipeline.axis, 1) > 1
    return Grid(mesh, (), pipeline.microbatches * pipeline.overlap, pipeline.axis if has_stages else None)


def pipelines(
    step: Block,
    boundary: Boundary,
    batch: Sequence[bool],
    pipeline: Pipeline,
    hardware: Hardware | None,
    grid: Grid,
    rules: Rules,
) -> Iterator[Pipelined]:
    """The step under its best cut into stages, and then under ones that hold less.

    `batch` says which parameters belong to the batch. The others get a `Spread` over the stages.
    """
    plain, block, timings = microbatched(step, boundary, batch, grid, rules)
    for leaf, in_batch in zip(boundary.leaves, batch):
        leaf.spreads = [*leaf.spreads, *[Spread(pipeline.axis)] * (bool(grid.mpmd) and not in_batch)]
    for attempt in itertools.count():
        phases = split_phases(block, timings, rules)
        weights = {param: leaf for param, leaf, in_batch in zip(phases.params, boundary.leaves, batch) if not in_batch}
        virtual = pipeline.virtual_stages if grid.mpmd else 1
        cutting, *smaller = Cutter(phases, weights, grid, virtual).cuttings(block, hardware, rules)[attempt:]
        yield Pipelined(plain, *_looped(phases, weights, cutting, pipeline, timings.grid, rules), bool(smaller))
        if not smaller:
            return


def _looped(
    phases: Phases, weights: dict[Value, Leaf], cutting: Cutting, pipeline: Pipeline, grid: Grid, rules: Rules
) -> tuple[Block, Schedule, list[Stage]]:
    ranks, virtual = grid.size(grid.mpmd), pipeline.virtual_stages if grid.mpmd else 1
    stacks = Stacks(rules, grid.sizes[-1])
    phases = stacks.cut(phases, cutting.cuts)
    free = free_ops(phases)
    bound = [op for op in phases.loop if op not in free]
    sections = assign(bound, cutting.stages | stacks.stages, ranks * virtual, rules)
    late = left_for_afterwards(bound, sections)
    free |= remade_ops(phases, sections, weights)
    phases, sections = phases.postponing(late), {op: sections[op] for op in bound if op not in late and op not in free}

    name = pipeline.schedule if grid.mpmd else "1f1b"
    kind = Schedule if any(section.kind == "B" for section in sections.values()) else ForwardSchedule
    schedule = kind(name, ranks=ranks, microbatches=pipeline.microbatches, virtual_stages=virtual)
    if any(action.kind == "W" for actions in schedule.ticks[-1] for action in actions):
        sections = split_backward(sections)

    loop, after, results = Assembly(sections, free, stacks, schedule).build(phases, pipeline.overlap)
    prune(block := Block(phases.params, [*phases.before, loop, *after], results))
    check_shard_maps(loop, grid)
    cutter = Cutter(phases, weights, grid, virtual)
    return block, schedule, [_stage(i, sections, cutter, grid, rules) for i in range(ranks * virtual)]


def _stage(index: int, sections: dict[Op, Section], cutter: Cutter, grid: Grid, rules: Rules) -> Stage:
    ops, axis = [op for op, section in sections.items() if section.stage == index], grid.mpmd_axis
    ranks = tuple(group[index % len(group)] for group in grid.mesh.groups(axis)) if axis else grid.mesh.process_ids
    used = cutter.arguments_under([value for op in ops for value in op.inputs])
    flops = math.fsum(global_flops(op, rules) for op in ops)
    return Stage(index, ranks, [leaf.path for leaf in used if not is_key(leaf.dtype)], flops)
