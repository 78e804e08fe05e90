"""Finds ops that need a split dimension whole, and so make every device gather a large tensor."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from meshpar.cost.traffic import Collective
from meshpar.graph.ir import RESIZE, Op, Value
from meshpar.layout.layout import Split
from meshpar.layout.traffic import ALL_GATHER
from meshpar.planner.strategy_graph import Node
from meshpar.program import Reshard
from meshpar.report.blame import nearby
from meshpar.report.summary import Summary

_SHARE_OF_TRAFFIC, _SHARE_OF_MEMORY = 0.2, 0.05


class Gather(NamedTuple):
    op: Op
    value: Value
    dim: int
    free: tuple[int, ...]
    """The op could split these dimensions of `value`."""


def forced_gathers(summary: Summary) -> list[tuple[Gather, list[Collective]]]:
    """The costliest come first. An op with a `limit` has its own advice."""
    found: dict[object, tuple[Gather, list[Collective]]] = {}
    for collective in summary.collectives:
        reshard = collective._instr
        if collective.kind == ALL_GATHER and isinstance(reshard, Reshard):
            for gather in _causes(summary, reshard):
                found.setdefault((gather.op.name, gather.op.site.line), (gather, []))[1].append(collective)
                break
    sent = {key: sum(collective.bytes_sent for collective in own) for key, (_, own) in found.items()}
    large = (key for key in sent if sent[key] >= _SHARE_OF_TRAFFIC * summary.bytes_sent)
    return [found[key] for key in sorted(large, key=sent.__getitem__, reverse=True)]


def _causes(summary: Summary, reshard: Reshard) -> Iterator[Gather]:
    source, split = reshard.source.value, reshard.source.layout[reshard.hop.axes[0]]
    if source.nbytes < _SHARE_OF_MEMORY * summary.peak_memory or not isinstance(split, Split):
        return
    completion = summary.planned.completion
    classes, axis = completion.candidates.marks.classes, reshard.hop.axes[0]
    for node in nearby(summary, completion.needed_by[reshard], onwards=True):
        if (
            node.op is None
            or node.rule.limit
            or node.op.name == RESIZE
            or completion.solution.chosen[node].choices[axis]
        ):
            continue
        for value, dims in zip(node.reads, node.rule.operands):
            if 2 * math.prod(value.shape) >= math.prod(source.shape):
                for dim, factors in enumerate(dims):
                    is_same = classes.of(value, dim) == classes.of(source, split.dim)
                    if is_same and node.rule.replicated.issuperset(factors):
                        yield Gather(node.op, value, dim, _free_dims(node, value, dims))


def _free_dims(node: Node, value: Value, dims: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
    return tuple(dim for dim, own in enumerate(dims) if value.shape[dim] > 1 and all(map(node.rule.can_pad, own)))
