"""Takes a scan apart into scans that run one after another."""

from collections.abc import Callable, Container
from dataclasses import replace

import jax
from jax.interpreters import batching

from meshpar.graph.callbacks import is_callback
from meshpar.graph.copying import copy_ops, copy_value, renamed
from meshpar.graph.importer import import_function
from meshpar.graph.ir import SHARD_MAP, Block, Op, Value
from meshpar.graph.manual import axis_names
from meshpar.graph.mapped import batchable
from meshpar.graph.scan import Scan
from meshpar.passes.sharding.maps import must_not_speculate
from meshpar.pipeline.partition.when import shifted
from meshpar.rules import Rules


def separate(
    scan: Op, part: Callable[[Value | Op], int], redone: Callable[[Value], bool], microbatched: Container[int]
) -> list[tuple[int, Op]]:
    """One scan for each part of the body, in order; they give `scan`'s results.

    A carry belongs to the part of its parameter. What a part reads of an earlier one it gets stacked over
    the iterations, unless that may be `redone`. The `microbatched` parts run in the microbatch loop.
    """
    separation = _Separation(scan, part, redone)
    # The last part comes first, since it says what the earlier ones must stack.
    pieces = [(k, separation.piece(k, k in microbatched)) for k in sorted(separation.parts, reverse=True)]
    return [(k, piece) for k, piece in reversed(pieces) if piece.outputs or piece.effectful]


class _Separation:
    def __init__(self, scan: Op, part: Callable[[Value | Op], int], redone: Callable[[Value], bool]) -> None:
        view, body = Scan(scan), scan.regions[0]
        self._scan, self._body, self._part, self._redone = scan, body, part, redone
        self._operands = dict(zip(body.params, scan.inputs))
        self._next = view.next_carry
        self._finals = dict(zip(self._next, view.final))
        self._rows = list(zip(view.body_results.ys, view.ys))
        self._stacks: dict[Value, Value] = {}
        """The values that a later part reads, each stacked over the iterations."""
        self.parts = {*map(part, body.ops), *map(part, self._next), *(part(row) for row, _ in self._rows)}

    def piece(self, k: int, microbatched: bool) -> Op:
        """The scan of part `k`."""
        body, part = self._body, self._part
        rows = [(row, stack) for row, stack in (*self._rows, *self._stacks.items()) if part(row) == k]
        effects = [op for op in body.ops if op.effectful and part(op) == k]
        own = [row for row, _ in rows] + [param for param in self._next if part(param) == k]
        made, taken = self._needed(k, own + [value for op in effects for value in op.inputs])
        params, ops = [param for param in body.params if param in made], {*effects, *(v.producer for v in made)}
        carried = [param for param in params if param in self._next]
        names = {value: copy_value(value, microbatched) for value in params + taken}
        region = Block(
            renamed(params + taken, names), copy_ops(filter(ops.__contains__, body.ops), names, microbatched), []
        )
        region.results = renamed([*map(self._next.__getitem__, carried), *(row for row, _ in rows)], names)
        finals = [self._finals[p] if part(p) == k else copy_value(self._finals[p]) for p in carried]
        consts = [param for param in Scan(self._scan).body_params.consts if param in made]
        return replace(
            self._scan,
            inputs=renamed(params, self._operands) + list(map(self._stacked, taken)),
            outputs=finals + [stack for _, stack in rows],
            params=Scan(self._scan).params_for(consts, carried),
            regions=[region],
            effectful=bool(effects),
        )

    def _needed(self, k: int, worklist: list[Value]) -> tuple[set[Value], list[Value]]:
        """What part `k` has or makes for itself to get `worklist`, and what it takes from earlier parts."""
        made: set[Value] = set()
        taken: dict[Value, None] = {}
        while worklist:
            value = worklist.pop()
            if value in made or value.constant is not None:
                continue
            is_operand = value in self._operands and value not in self._next
            if is_operand or self._part(value) == k or self._redone(value):
                made.add(value)
                worklist += value.producer.inputs if value.producer else [self._next.get(value, value)]
            else:
                taken[value] = None
        return made, list(taken)

    def _stacked(self, value: Value) -> Value:
        if value not in self._stacks:
            self._stacks[value] = value.like((self._scan.params["length"], *value.shape))
            self._stacks[value].microbatching = shifted(value.microbatching, 1)
        return self._stacks[value]


def _can_be_mapped(op: Op, rules: Rules) -> bool:
    """Under `vmap` some generators draw other numbers, and a `shard_map` is no longer there to name its axes."""
    if is_callback(op) or must_not_speculate(op, rules):
        return False
    if op.primitive is None:
        return op.name != SHARD_MAP
    return "random" not in op.name and not axis_names(op.params) and op.primitive in batching.fancy_primitive_batchers


def vectorised(scan: Op, rules: Rules) -> list[Op]:
    """A scan with no carry as ops on whole stacks, which may then be split along them. Otherwise `scan` itself."""
    view = Scan(scan)
    if view.init or not all(_can_be_mapped(op, rules) for op in view.body.walk()):
        return [scan]

    axes = [None] * len(view.consts) + [0] * len(view.xs)
    mapped = jax.vmap(batchable(view.body), axes, axis_size=view.length)
    block = import_function(mapped, scan.inputs)
    names = dict(zip(block.params, scan.inputs))
    ops = copy_ops(block.ops, names)
    for op in ops:
        op.site.phase = scan.site.phase
    for value, output in zip(renamed(block.results, names), scan.outputs):
        params = {"new_dtype": value.dtype, "weak_type": False, "sharding": None}
        ops.append(Op("convert_element_type", [value], [output], params, scan.site, jax.lax.convert_element_type_p))
    return ops
