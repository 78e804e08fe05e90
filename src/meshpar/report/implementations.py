"""Which implementation each op got where it has several, and what the next best would have cost."""

from collections.abc import Iterator
from typing import NamedTuple

from meshpar.graph.ir import WHILE
from meshpar.graph.ports import turns
from meshpar.ops.experts.rounds import SPARE
from meshpar.planner.strategy_graph import Node
from meshpar.report.alternatives import change, replanned, trial_count
from meshpar.report.summary import Summary


class Chosen(NamedTuple):
    text: str
    """A whole sentence."""
    nodes: list[Node]


def implementations(summary: Summary) -> Iterator[Chosen]:
    """The next best is found by planning the step again without the chosen one."""
    for i, (name, nodes) in enumerate(_by_name(summary).items()):
        ops = [node.op for node in nodes if node.op]
        passes = sorted({"backward" if op.name.endswith("backward") else "forward" for op in ops}, reverse=True)
        line, title = ops[0].site.line_or(summary.line), ops[0].title.removesuffix("_backward")
        text = f"The {title} at {line} runs by {name}, {' and '.join(passes)}."
        trial = replanned(summary, excluded=frozenset([name])) if i < trial_count(summary) else None
        if trial and name not in (others := _by_name(trial)):
            text += f" With {' and '.join(others)} in its place, {change(summary, trial)}."
        elif trial:
            text += " No other way fits its sizes."
        yield Chosen(text, nodes)
    graph = summary.planned.completion.solution.graph
    if spare := [op for op in graph.of_op if op.name == WHILE and not turns(op)]:
        text = (
            f"The experts at {spare[0].site.line_or(summary.line)} are routed in rounds. These figures are for even "
            f"routing, which takes one; a device that sends a shard over {SPARE:.1%} more than that needs more."
        )
        sites = {op.site for op in spare}
        yield Chosen(text, [node for node in graph.nodes if node.op and node.op.site in sites])


def _by_name(summary: Summary) -> dict[str, list[Node]]:
    found, completion = dict[str, list[Node]](), summary.planned.completion
    for node, strategy in completion.solution.chosen.items():
        if name := completion.candidates.implementation_of(node, strategy):
            found.setdefault(name, []).append(node)
    return found
