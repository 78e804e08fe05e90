"""Each op as a device will run it, once its strategy is chosen. A rule is only a claim, so each is tried here."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

from meshpar.analysis.strategy_graph import Kind, Node
from meshpar.errors import ShardingError
from meshpar.layout.grid import Grid
from meshpar.layout.layout import splits
from meshpar.planner.sharding.strategies import Strategy, local_of
from meshpar.rules import Local


def locals_of(strategies: Mapping[Node, Strategy], grid: Grid) -> dict[Node, Local]:
    """Kernels are checked at once, since writing out a program needs their bodies."""
    found = {node: local_of(node, strategy, grid) for node, strategy in strategies.items() if node.kind is Kind.OP}
    found |= _without_unreadable_residuals(found)
    check(local for local in found.values() if local.rule.body)
    return found


def check(ops: Iterable[Local]) -> None:
    # Ops that are alike share their rule.
    for local in {(local.rule, local.choices, local.implementation): local for local in ops if local.ways > 1}.values():
        _check_shapes(local)


def _without_unreadable_residuals(found: Mapping[Node, Local]) -> dict[Node, Local]:
    """The passes of each kernel that are not all split and padded alike, told to save no residuals for each other."""
    passes: dict[Hashable, dict[Node, Hashable]] = {}
    for node, local in found.items():
        if saved := getattr(local.op.params.get("kernel"), "saved", None):
            layout = (*local.operands, *local.results)[saved.position]
            shape = (*node.reads, *node.writes)[saved.position].shape
            added = len(shape) - saved.rank
            own = tuple((axis, split.dim - added, split.outer) for split, axis in splits(layout) if split.dim >= added)
            passes.setdefault(saved.forward, {})[node] = own, shape[added:]
    unlike = [node for layouts in passes.values() if len(set(layouts.values())) > 1 for node in layouts]
    return {node: replace(found[node], op=found[node].op.with_params(saving=False)) for node in unlike}


def _check_shapes(local: Local) -> None:
    op = local.op
    if any(value.dtype is None for value in (*op.inputs, *op.outputs)):
        return
    if kernel := op.params.get("kernel"):
        subject, fix = kernel.source.subject, "let it take its sizes from its arguments"
    else:
        subject, fix = str(op), "if it holds its shapes, wrap the function that calls it in mp.shard_op(fn, rule=...)"
    fix += ", or put `_` in its rule for each dimension that it needs replicated."
    start = f"{subject} ({op.site.phase} pass): its rule lets a device run it on operands {local.operand_shapes}, but"
    try:
        made = [aval.shape for aval in local.trace().out_avals]
    except ShardingError:
        raise
    except Exception as error:
        raise ShardingError(f"{start} that fails with {error!r}; {fix}") from error
    if made != local.result_shapes:
        raise ShardingError(f"{start} it then gives results {made}, not {local.result_shapes}; {fix}")
    if local.rule.check:
        local.rule.check(local)
