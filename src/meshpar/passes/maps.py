"""Lets each device loop over its own rows, where a scan steps along a split dimension and its turns are independent.

    lax.map(f, rows)    ->    vmap(lambda own: lax.map(f, own))(rows.reshape(devices, -1, ...))

A carry that is only added to, such as a loss or a weight's gradient, gets one total a device.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from meshpar.graph.copying import copy_ops, renamed
from meshpar.graph.evaluate import at_site, evaluate
from meshpar.graph.importer import import_function
from meshpar.graph.ir import ANNOTATION, CHECKPOINT, SCAN, Block, Op, Value
from meshpar.layout.grid import Grid
from meshpar.passes.simplify import simplify
from meshpar.planner.propagate import Marks, propagate
from meshpar.planner.strategy_graph import Boundary, StrategyGraph
from meshpar.rules import Rules


def share_out_maps(block: Block, boundary: Boundary, grid: Grid, rules: Rules) -> None:
    """A pipeline partitions scans as they are written, so it keeps them."""
    maps = {op for op in block.ops if op.name == SCAN and grid.time is None and _is_map(op, rules)}
    while maps:  # The results of one map bring the axis to the next.
        marks = propagate(StrategyGraph(block, boundary, rules), grid)
        block.ops = [new for op in block.ops for new in (_shared_out(op, marks) if op in maps else [op])]
        maps = left if (left := maps.intersection(block.ops)) != maps else set()


def _is_map(scan: Op, rules: Rules) -> bool:
    (body,), consts, carry = scan.regions, scan.params["consts"], scan.params["carry"]
    uses = Counter([*body.results, *(value for op in body.ops for value in op.inputs)])

    def is_total(before: Value, after: Value) -> bool:
        """Whether `after` is `before` plus some terms, and nothing else reads the sums on the way."""
        if uses[after] != 1 or not jnp.issubdtype(after.dtype, jnp.number):
            return False
        add = after.producer
        terms = add.inputs if add and add.name in ("add", "add_any") else ()
        return after is before or any(is_total(before, term) for term in terms if term.shape == after.shape)

    totals = map(is_total, body.params[consts : consts + carry], body.results)
    return all(totals) and not scan.site.manual and all(_can_be_batched(op, rules) for op in body.walk())


def _can_be_batched(op: Op, rules: Rules) -> bool:
    """Under `vmap` both branches of a `cond` run, and some generators draw other numbers. Annotations would be lost."""
    if op.effectful or op.site.manual or op.name == ANNOTATION or op.name.startswith("rng_"):
        return False
    if op.regions:
        return op.name in (SCAN, CHECKPOINT)
    return not rules.of(op).body and op.mesh is None and not any("rbg" in str(value.dtype) for value in op.inputs)


def _shared_out(scan: Op, marks: Marks) -> list[Op]:
    (body,), consts = scan.regions, scan.params["consts"]
    stacks = scan.inputs[consts + scan.params["carry"] :]
    dims = [(value, dim) for value in stacks if value.constant is None for dim in range(len(value.shape))]
    on_rows = {mark.axis for value, dim in dims if dim for mark in marks.at(value, dim)}
    stepped = {mark for value, dim in dims if not dim for mark in marks.at(value, dim) if mark.axis not in on_rows}
    ways = math.lcm(*(outer * marks.grid.sizes[axis] for axis, outer in stepped))
    # A loop that is there to save memory is better served by sharing each turn.
    room = max((value.nbytes / (1 if i < consts else ways) for i, value in enumerate(scan.inputs)), default=0)
    largest = max((value.nbytes for op in body.walk() for value in op.outputs), default=0)
    if ways == 1 or scan.params["length"] % ways or largest > room:
        return [scan]
    try:
        with at_site(scan.site):
            block = import_function(lambda *operands: _by_device(scan, ways, *operands), scan.inputs)
    except NotImplementedError:  # A primitive has no batching rule.
        return [scan]
    simplify(block)
    names = dict(zip(block.params, scan.inputs))
    ops = copy_ops(block.ops, names)
    outputs = dict(zip(renamed(block.results, names), scan.outputs))
    return [replace(op, inputs=renamed(op.inputs, outputs), outputs=renamed(op.outputs, outputs)) for op in ops]


def _by_device(scan: Op, ways: int, *operands: Any) -> list[Any]:
    consts, carry, length = scan.params["consts"], scan.params["carry"], scan.params["length"]
    totals, stacks = operands[consts : consts + carry], operands[consts + carry :]

    def turn(own: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = evaluate(scan.regions[0], [*operands[:consts], *own, *rows])
        return results[:carry], results[carry:]

    options = {"reverse": scan.params["reverse"], "unroll": scan.params["unroll"]}
    zeros = [jnp.zeros((ways, *total.shape), total.dtype) for total in totals]
    rows = [stack.reshape(ways, length // ways, *stack.shape[1:]).swapaxes(0, 1) for stack in stacks]
    own, results = lax.scan(jax.vmap(turn), zeros, rows, **options)
    totals = tuple(total + part.sum(0, total.dtype) for total, part in zip(totals, own))
    return [*totals, *(result.swapaxes(0, 1).reshape(length, *result.shape[2:]) for result in results)]
