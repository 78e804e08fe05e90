"""A scan over chunks of the batch's tokens, as in a chunked loss.

If its body treats each row alone, it does not matter which rows share a chunk. So the rows are dealt out again, and
each chunk gets some from every microbatch. The loop then runs the scan as it is, on smaller chunks.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from meshpar.analysis.strategy_graph import Node
from meshpar.graph.copying import Renaming, copy_op
from meshpar.graph.decompose import decomposed_anew
from meshpar.graph.ir import BARRIER, Block, Op, Value
from meshpar.graph.reachable import reachable
from meshpar.graph.scan import Scan
from meshpar.layout.layout import Partial, Placement, Split, SplitFactor
from meshpar.rules import Rule, Rules

_ROWS = Split(0, 1)


class Chunks:
    def __init__(self, scan: Op, rows: int, rules: Rules) -> None:
        """Each chunk has `rows` rows."""
        self._scan, self._rows, self._rules = scan, rows, rules
        self._outer: dict[Value, Value] = {}
        self._placed: dict[Value, Placement] = {}
        """As if each row were on a device of its own."""
        self._uniform: set[tuple[Value, int]] = set()

    def is_by_row(self, readers: Mapping[Value, Sequence[tuple[Node, int]]]) -> bool:
        scan = Scan(self._scan)
        self._outer.update(zip(scan.body_params.consts, scan.consts))
        self._placed.update(dict.fromkeys(scan.body_params.carry, Partial.SUM))
        for row, stack in zip(scan.body_params.xs, scan.xs):
            if row.shape[:1] == (self._rows,):
                self._placed[row] = _ROWS
            elif not self._is_uniform(stack, 0):
                return False

        def is_summed(stack: Value) -> bool:
            return all(n.op and n.op.name == "reduce_sum" and 0 in n.op.params["axes"] for n, _ in readers[stack])

        def is_kept(row: Value, stack: Value) -> bool:
            at = self._placed.get(row)
            return is_summed(stack) if at == Partial.SUM else at is None or (at, row.shape[0]) == (_ROWS, self._rows)

        return (
            self._follow(scan.body)
            and all(self._placed.get(total) == Partial.SUM for total in scan.body_results.carry)
            and all(map(is_kept, scan.body_results.ys, scan.ys))
        )

    def _follow(self, block: Block) -> bool:
        for op in block.ops:
            given = [self._placed.get(value) for value in op.inputs]
            if op.name == BARRIER:
                self._outer.update(zip(op.outputs, op.inputs))
                self._placed.update(zip(op.outputs, given))
            elif op.effectful or (any(given) and (op.regions or not self._passes(op, given))):
                return False
        return True

    def _passes(self, op: Op, given: list[Placement]) -> bool:
        rule, first = self._rules.of(op), min(range(len(given)), key=lambda i: (not given[i], given[i] == Partial.SUM))
        choice = rule.choice_for(first, given[first], self._rows)
        if not (_is_alone(rule, choice.factor) if isinstance(choice, SplitFactor) else choice in rule.passes):
            return False
        reads, writes = rule.layouts([choice])
        self._placed.update((value, at) for value, (at,) in zip(op.outputs, writes))
        return all(at == Partial.SUM or isinstance(at, Split) for (at,) in writes) and all(
            has == wanted or (not has and (not isinstance(wanted, Split) or self._is_uniform(value, wanted.dim)))
            for value, has, (wanted,) in zip(op.inputs, given, reads)
        )

    def _is_uniform(self, value: Value, dim: int) -> bool:
        """Whether it is known to be the same all along `dim`."""

        def unknown(place: tuple[Value, int]) -> list[tuple[Value, int]]:
            return [source for source in self._made_of(*place) or () if source not in self._uniform]

        places = list(reachable([(value, dim)], unknown))
        is_uniform = all(self._made_of(*place) is not None for place in places)
        self._uniform.update(places if is_uniform else ())
        return is_uniform

    def _made_of(self, value: Value, dim: int) -> list[tuple[Value, int]] | None:
        """The dimensions that must be uniform for this one to be; or None if that would not be enough."""
        if value in self._outer:
            return [(self._outer[value], dim)]
        if value.fill is not None:
            return []
        if (op := value.producer) is None or op.regions:
            return None
        rule = self._rules.of(op)
        factor, *others = rule.results[op.outputs.index(value)][dim] or (-1, -1)
        sources = [
            (x, split.dim) for x, dims in zip(op.inputs, rule.operands) if (split := rule.split_of(dims, factor, 1))
        ]
        if not sources:
            is_repeated = op.name == "broadcast_in_dim" or (op.name == "iota" and op.params["dimension"] != dim)
            return [] if is_repeated else None
        return sources if not others and _is_alone(rule, factor) else None

    def interleaved(self, groups: int, names: Renaming) -> list[Op]:
        """Each chunk takes as many rows from each of `groups` equal parts of the batch."""
        scan, (body,), ops = self._scan, self._scan.regions, list[Op]()
        length = scan.params["length"]

        def dealt(stack: Value, row: Value, major: tuple[int, int]) -> Value:
            if self._placed.get(row) != _ROWS:
                return stack
            new, (result,) = decomposed_anew(partial(_swapped, major), [stack], scan.site)
            ops.extend(new)
            return result

        ops.append(copy := copy_op(scan, [dealt(*pair, (groups, length)) for pair in zip(scan.inputs, body.params)]))
        names.update(zip(scan.outputs, [dealt(*pair, (length, groups)) for pair in zip(copy.outputs, body.results)]))
        return ops


def _is_alone(rule: Rule, factor: int) -> bool:
    """Whether the op does the same to each row of this factor, wherever the row lies."""
    is_picked = rule.selects and factor in rule.reduced
    return not (is_picked or rule.communicates or factor in rule.exchanged | rule.positional | rule.replicated)


def _swapped(major: tuple[int, int], stack: Any) -> Any:
    return stack.reshape(*major, -1, *stack.shape[2:]).swapaxes(0, 1).reshape(stack.shape)
