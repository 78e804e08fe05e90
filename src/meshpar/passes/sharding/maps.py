"""Lets each device loop over its own rows, where a scan's independent iterations step along a split dimension.

    lax.map(f, rows)    ->    vmap(lambda own: lax.map(f, own))(rows.reshape(devices, -1, ...))

A carry that is only added to, such as a loss or a weight's gradient, gets one total a device.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from meshpar.analysis.annotated import AnnotatedStep
from meshpar.analysis.classes import Classes
from meshpar.analysis.propagate import Marks
from meshpar.graph.callbacks import is_callback
from meshpar.graph.copying import Renaming, copy_ops, renamed, rewrite
from meshpar.graph.evaluate import at_site
from meshpar.graph.importer import import_function
from meshpar.graph.ir import ANNOTATION, BARRIER, COND, SCAN, WHILE, Op, Value
from meshpar.graph.mapped import batchable
from meshpar.graph.reachable import reachable
from meshpar.graph.scan import Scan
from meshpar.passes.canonical.simplify import simplify
from meshpar.rules import Rules
from meshpar.rules.elementwise import holds_partial_sums
from meshpar.rules.gathered import UNKNOWN, UNREADABLE

_ADDED_TO = {"add": 2, "add_any": 2, "sub": 1, "convert_element_type": 1}
"""The total so far may be one of this many leading operands."""


def share_out_maps(step: AnnotatedStep) -> None:
    if step.grid.microbatch_axis is not None:  # A pipeline shares them out among its microbatches.
        return
    block, rules = step.block, step.rules
    maps = {op for op in block.walk() if op.name == SCAN and has_independent_iterations(op) and _is_plain(op, rules)}
    while maps:  # The results of one map bring the axis to the next.
        marks = step.marks
        ways = {op: _ways(op, marks) for op in maps if _is_worth_sharing_out(op, marks, rules)}
        for inner in reversed(block.blocks()):  # A map is copied with the maps inside it, so those go first.
            rewrite(inner, partial(_shared_out, ways))
        if ways:
            step.changed()
        maps = maps.intersection(block.walk()).difference(ways) if ways else set()


def _is_plain(scan: Op, rules: Rules) -> bool:
    """An annotation inside says how the user wants each iteration split."""
    return all(can_be_batched(op, rules) and op.name != ANNOTATION for op in scan.regions[0].walk())


def has_independent_iterations(scan: Op) -> bool:
    body = Scan(scan).body
    uses = Counter([*body.results, *(value for op in body.ops for value in op.inputs)])

    def added_to(total: Value) -> list[Value]:
        add = total.producer
        terms = add.inputs[: _ADDED_TO.get(add.name, 0)] if add else ()
        return [term for term in terms if uses[term] == 1 and (term.shape, term.dtype) == (total.shape, total.dtype)]

    def is_total(before: Value, after: Value) -> bool:
        """Whether `after` is `before` plus some terms, and nothing else reads the sums on the way."""
        return uses[after] == 1 and holds_partial_sums(after.dtype) and before in reachable([after], added_to)

    return all(is_total(*pair) for pair in Scan(scan).next_carry.items()) and not scan.site.manual


def can_be_batched(op: Op, rules: Rules) -> bool:
    """Under `vmap` some generators draw other numbers, and a callback would see spare rows."""
    if op.effectful or is_callback(op) or op.site.manual or op.name.startswith("rng_"):
        return False
    if op.regions:
        return op.name in (SCAN, WHILE, COND, BARRIER) and not must_not_speculate(op, rules)
    return not rules.of(op).body and op.mesh is None and not any("rbg" in str(value.dtype) for value in op.inputs)


def must_not_speculate(op: Op, rules: Rules) -> bool:
    """Under `vmap`, a branch or an iteration that is not taken runs too.

    A `while` in it might never end, and code from outside JAX might fail on what the test keeps from it.
    """

    def is_unsafe(inner: Op) -> bool:
        if inner.regions:
            return inner.name == WHILE
        rule = rules.of(inner)
        return is_callback(inner) or inner.title == "ffi_call" or rule.foreign or rule.limit in (UNKNOWN, UNREADABLE)

    return op.name in (WHILE, COND) and any(is_unsafe(inner) for region in op.regions for inner in region.walk())


def _stacks(scan: Op) -> list[Value]:
    return [value for value in Scan(scan).xs if value.constant is None]


def _ways(scan: Op, marks: Marks) -> int:
    """Into how many parts the axes cut its iterations, leaving out those that slid on to split each iteration."""
    dims = [(dim, marks.at(value, dim).items()) for value in _stacks(scan) for dim in range(len(value.shape))]
    on_rows = [(mark.axis, origin) for dim, own in dims if dim for mark, origin in own]
    stepped = {mark for dim, own in dims if not dim for mark, origin in own if (mark.axis, origin) not in on_rows}
    return math.lcm(*(outer * marks.grid.sizes[axis] for axis, outer in stepped))


def _is_worth_sharing_out(scan: Op, marks: Marks, rules: Rules) -> bool:
    """A loop that is there to save memory is better served by an axis that moves and shares each iteration."""
    ways, view = _ways(scan, marks), Scan(scan)
    if ways == 1 or 2 * view.length <= ways:
        return False
    shared = view.init + view.xs + scan.outputs
    held = [value.nbytes for value in view.consts] + [value.nbytes / ways for value in shared]
    largest = max((value.nbytes for op in scan.regions[0].walk() for value in op.outputs), default=0)
    return largest <= max(held) or not _iterations_can_be_shared(scan, ways, marks.classes, rules)


def _iterations_can_be_shared(scan: Op, ways: int, classes: Classes, rules: Rules) -> bool:
    """Each iteration has rows enough, and a matmul sums over them only to add to a total."""
    rows = {classes.of(value, 1) for value in _stacks(scan) if len(value.shape) > 2 and value.shape[1] % ways == 0}
    totals = {math.prod(value.shape) for value in Scan(scan).final}

    def has_rows(values: list[Value]) -> bool:
        dims = ((value, dim) for value in values for dim in range(len(value.shape)))
        return any(classes.of(value, dim) in rows for value, dim in dims)

    matmuls = (op for op in scan.regions[0].walk() if not op.regions and rules.of(op).heavy)
    sums = (op.outputs[0] for op in matmuls if has_rows(op.inputs) and not has_rows(op.outputs))
    return bool(rows) and all(math.prod(value.shape) in totals for value in sums)


def _shared_out(ways: dict[Op, int], scan: Op, names: Renaming) -> list[Op]:
    return rewritten(scan, partial(by_device, ways=ways[scan]), names) if scan in ways else [scan]


def rewritten(scan: Op, decomposition: Callable[..., list[Any]], names: Renaming) -> list[Op]:
    """The ops of `decomposition(scan, *operands)`, which take the scan's place."""
    try:
        with at_site(scan.site):
            block = import_function(partial(decomposition, scan), scan.inputs)
    except NotImplementedError:  # An op inside control flow takes `vmap` on some operands only.
        return [scan]
    simplify(block)
    inner = dict(zip(block.params, scan.inputs))
    ops = copy_ops(block.ops, inner)
    names.update(zip(scan.outputs, renamed(block.results, inner)))
    return ops


def by_device(scan: Op, *operands: Any, ways: int) -> list[Any]:
    view, length = Scan(scan), Scan(scan).length
    consts, totals, stacks = view.split_inputs(operands)
    iterations, body = -(-length // ways), batchable(scan.regions[0])

    def iteration(own: list[Any], given: tuple[Any, list[Any]]) -> tuple[list[Any], list[Any]]:
        is_row, rows = given
        sums, ys = view.split_outputs(body(*consts, *own, *rows))
        if length % ways:
            sums = [jnp.where(is_row, new, old) for new, old in zip(sums, own)]
        return sums, ys

    def dealt(stack: Any) -> Any:
        """Spare iterations repeat the last row, since a loop inside might never end on another."""
        spare = jnp.broadcast_to(stack[-1:], (iterations * ways - length, *stack.shape[1:]))
        stack = jnp.concatenate([stack, spare]) if len(spare) else stack
        return stack.reshape(ways, iterations, *stack.shape[1:]).swapaxes(0, 1)

    options = {"reverse": scan.params["reverse"], "unroll": scan.params["unroll"]}
    zeros = [jnp.zeros((ways, *total.shape), total.dtype) for total in totals]
    is_row = (lax.iota("int32", iterations * ways) < length).reshape(ways, iterations).T
    own, results = lax.scan(jax.vmap(iteration), zeros, (is_row, list(map(dealt, stacks))), **options)
    totals = [total + part.sum(0, total.dtype) for total, part in zip(totals, own)]
    return [
        *totals,
        *(result.swapaxes(0, 1).reshape(iterations * ways, *result.shape[2:])[:length] for result in results),
    ]
