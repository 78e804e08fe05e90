"""Tries the ways to cut the batch until one lets the step's matmuls run in the loop."""

import itertools
from collections.abc import Iterator, Sequence

from meshpar.analysis.annotated import AnnotatedStep
from meshpar.analysis.strategy_graph import Boundary
from meshpar.cost.work import global_flops
from meshpar.errors import ShardingError
from meshpar.graph.copying import copy_block, rewrite
from meshpar.graph.ir import Block
from meshpar.layout.grid import Grid
from meshpar.passes.padding.pad import pad
from meshpar.pipeline.partition.batch import sort_by_timing, ways_to_cut
from meshpar.pipeline.partition.error_checks import detach_error_checks
from meshpar.pipeline.partition.rows import open_rows, uneven_groups
from meshpar.pipeline.partition.when import Timings, When
from meshpar.rules import Rules

_MOST_WORK_OUTSIDE = 0.1
"""Leaves of the batch may pass whole if the matmuls before the loop then do at most this share of the loop's work."""


def microbatched(
    step: Block, boundary: Boundary, batch: Sequence[bool], grid: Grid, rules: Rules
) -> tuple[Block, Block, Timings]:
    """The padded step, a copy of it with its error checks detached, and when each op of that runs."""
    refusals: list[ShardingError] = []
    for plain, cut in _attempts(step, boundary, batch, grid, rules):
        block = copy_block(plain)
        rewrite(block, detach_error_checks)
        try:
            timings = sort_by_timing(block, boundary, list(itertools.compress(block.params, cut)), grid, rules)
        except ShardingError as error:
            refusals.append(error)
            continue
        before, inside, _ = (sum(global_flops(op, rules) for op in block.ops if timings.ops.get(op) == w) for w in When)
        if not refusals or before <= _MOST_WORK_OUTSIDE * inside:
            return plain, block, timings
    raise refusals[0]


def _attempts(
    step: Block, boundary: Boundary, batch: Sequence[bool], grid: Grid, rules: Rules
) -> Iterator[tuple[Block, list[bool]]]:
    """A padded step, and which of its parameters to cut. Groups of rows are padded only if they must be."""
    for cut, by_groups in itertools.product(ways_to_cut(step, boundary, batch), (False, True)):
        plain = copy_block(step)
        params = list(itertools.compress(plain.params, cut))
        open_rows(plain, boundary, params, grid, rules)
        groups = uneven_groups(plain, boundary, params, grid, rules) if by_groups else []
        if groups or not by_groups:
            pad(AnnotatedStep(plain, boundary, grid, rules), groups + params)
            yield plain, cut
