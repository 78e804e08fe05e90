"""Turns split counts into specs.

Dimensions that the ops of a `shard_op` join share an axis. The axes are taken in order of appearance,
slowest first, and spare ranks vary fastest: on 48 ranks a matmul's ((3, 8), (8, 1)) is a mesh [3, 8, 2].
"""

import itertools
import math
from dataclasses import replace

import numpy as np

from meshpar.analysis.annotated import AnnotatedStep
from meshpar.analysis.classes import Classes
from meshpar.analysis.strategy_graph import Node
from meshpar.annotate.scopes import OpScope
from meshpar.annotate.split_counts import SplitCounts
from meshpar.errors import ShardingError
from meshpar.graph.ir import ANNOTATION, Op
from meshpar.layout.grid import Grid
from meshpar.layout.spec import ANY, Spec
from meshpar.mesh import ProcessMesh

ArgumentDim = tuple[int, int]
"""An argument and one of its dimensions."""


def resolve_split_counts(step: AnnotatedStep) -> None:
    annotations: dict[SplitCounts, list[Op]] = {}
    for op in step.block.walk():
        if op.name == ANNOTATION and op.params["annotation"].strategy:
            annotations.setdefault(op.params["annotation"].strategy[0], []).append(op)
    if not annotations:
        return
    graph, grid = step.graph, step.grid
    step.changed()
    inside: dict[SplitCounts | None, list[Node]] = {}
    for op, nodes in graph.of_op.items():
        for scope in (label for label in op.site.labels if isinstance(label, OpScope)):
            inside.setdefault(scope.strategy, []).extend(nodes)
    for strategy, ops in annotations.items():
        nodes = inside.get(strategy, []) + [graph.of_op[op][0] for op in ops]
        own = ops[0].params["annotation"].spec.mesh or grid.mesh
        mesh, names = _axes(strategy, _joined(ops, Classes(nodes)), own, grid)
        for op in ops:
            annotation = op.params["annotation"]
            own = (names[annotation.strategy[1], dim] for dim in itertools.count())
            entries = tuple(ANY if entry is ANY else next(own) for entry in annotation.spec.entries)
            op.params = {"annotation": replace(annotation, spec=Spec(entries, None, mesh), strategy=None)}


def _joined(ops: list[Op], classes: Classes) -> dict[ArgumentDim, ArgumentDim]:
    """For each place, the first that it is joined to, in the forward or the backward pass."""
    members: dict[int, set[ArgumentDim]] = {}
    for op in ops:
        annotation = op.params["annotation"]
        dims = (dim for dim, entry in enumerate(annotation.spec.entries) if entry is not ANY)  # `vmap` adds others
        for own, dim in enumerate(dims):
            members.setdefault(classes.of(op.outputs[0], dim), set()).add((annotation.strategy[1], own))
    groups: dict[ArgumentDim, set[ArgumentDim]] = {}
    for places in members.values():
        group = places.union(*(groups.get(place, ()) for place in places))
        groups.update(dict.fromkeys(group, group))
    return {place: min(groups[place]) for place in sorted(groups)}


def _axes(
    strategy: SplitCounts, firsts: dict[ArgumentDim, ArgumentDim], mesh: ProcessMesh, grid: Grid
) -> tuple[ProcessMesh, dict[ArgumentDim, tuple[str, ...]]]:
    counts = {(i, dim): n for i, entry in enumerate(strategy.counts) for dim, n in enumerate(entry or ())}
    for place, first in firsts.items():
        if counts[place] != counts[first]:
            raise ShardingError(
                f"{strategy.subject}: strategy {strategy.counts} splits dimension {first[1]} of argument {first[0]} "
                f"{counts[first]} ways and dimension {place[1]} of argument {place[0]} {counts[place]} ways, but "
                "the op joins the two; give them one count."
            )
    within = [name for name in mesh.dim_names if name != grid.mpmd_axis]
    ranks = np.array(mesh.groups(*within))
    heads, size = list(dict.fromkeys(firsts.values())), ranks.shape[1]
    used = list(itertools.accumulate((counts[head] for head in heads), lambda a, b: a * b, initial=1))
    # Cut at the mesh's own axes too, since the pipeline's may lie between them.
    own = itertools.accumulate((mesh.shape[mesh.dim_names.index(name)] for name in within), lambda a, b: a * b)
    ends = sorted({*used, *own, size})
    if size % used[-1] or any(high % low for low, high in itertools.pairwise(ends)):
        where = f"{size} ranks of " + ("a stage of " if len(ranks) > 1 else "") + str(mesh)
        raise ShardingError(
            f"{strategy.subject}: strategy {strategy.counts} splits {math.prod(counts[head] for head in heads)} ways, "
            f"which does not fit the {where}; choose counts that nest with the mesh's sizes."
        )
    pieces = {f"split{n}": span for n, span in enumerate(itertools.pairwise(ends))}
    finer = ranks.reshape(len(ranks), *(high // low for low, high in pieces.values()))
    names = {
        head: tuple(name for name, (low, _) in pieces.items() if start <= low < end)
        for head, (start, end) in zip(heads, itertools.pairwise(used))
    }
    return ProcessMesh(finer, ["stages", *pieces]), {place: names[first] for place, first in firsts.items()}
