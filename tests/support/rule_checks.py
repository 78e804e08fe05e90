"""Runs each op of a function under the strategies that the planner finds for it, and compares with the unsharded op."""

import random
import warnings
from dataclasses import replace

import jax
import numpy as np

import meshpar as mp
from meshpar.analysis.strategy_graph import Kind, Node
from meshpar.graph.evaluate import apply, evaluate
from meshpar.graph.importer import import_jaxpr
from meshpar.layout.grid import Grid
from meshpar.layout.layout import SplitFactor
from meshpar.lower.emit import run_op
from meshpar.passes.canonical.simplify import simplify
from meshpar.planner.sharding.strategies import Enumerator
from meshpar.program import Run
from meshpar.rules import Rules
from meshpar.spmd.device import Device
from pieces import assert_same, compile_on_pieces, cut, is_key, joined, raw
from poison import poisoned_padding

GRID = Grid(mp.ProcessMesh.grid(a=2, b=3))


def _choices(rule, size):
    splits = [
        SplitFactor(factor, outer)
        for factor, length in enumerate(rule.sizes)
        for outer in range(1, length + 1)
        if rule.can_split(factor, outer, size)
    ]
    return [None, *splits, *(rule.passes if rule.linear else ())]


def strategies_of(op, rule):
    """The planner's own enumeration, offered every place in every factor. Repeated work is tried too."""
    node = Node(Kind.OP, replace(rule, heavy=False), op.inputs, op.outputs, op=op)
    choices = tuple(tuple(_choices(rule, size)) for size in GRID.sizes)
    offered = Enumerator(GRID, GRID.devices).of(node, choices, ())
    return [strategy.choices for strategy in offered.all if any(strategy.choices)]


def _covering(strategies):
    """Few strategies, among which each factor is split major and minor, by both axes in both orders, and each
    reduction is passed."""

    def traits(chosen):
        found = {(c[0], c[1] > 1) if isinstance(c, tuple) else c for c in chosen if c}
        if all(isinstance(c, tuple) for c in chosen) and chosen[0][0] == chosen[1][0]:
            found.add((chosen[0][0], "both", chosen[0] < chosen[1]))
        return found

    shuffled, seen = random.Random(0).sample(strategies, len(strategies)), set()
    while shuffled and traits(best := max(shuffled, key=lambda o: len(traits(o) - seen))) - seen:
        seen |= traits(best)
        yield best


def _ops_with_values(fn, args):
    block = import_jaxpr(jax.make_jaxpr(fn)(*args))
    simplify(block)
    ops = []

    def run(*args):
        values = []

        def record(op, operands):
            ops.append(op)
            values.append((operands, apply(op, operands)))
            return values[-1][1]

        return values, evaluate(block, args, record), fn(*args)

    values, simplified, plain = jax.jit(run)(*args)
    for got, want in zip(simplified, jax.tree.leaves(plain), strict=True):
        assert_same(np.asarray(raw(got)), np.asarray(raw(want)), "simplification changed the result")
    return zip(ops, values)


def _typed_as(piece, x):
    return jax.random.wrap_key_data(piece, impl=jax.random.key_impl(x)) if is_key(x) else piece


def check_rules(names, fn, *args, every_strategy=False, in_branch=False):
    """Checks the ops of `fn` that have one of the space-separated `names`. Each name must have some option."""
    runs, stacked, rules, sizes = [], [], Rules(), GRID.sizes
    for op, (operands, results) in _ops_with_values(fn, args):
        if op.name not in names.split():
            continue
        rule = rules.of(op)
        strategies = strategies_of(op, rule)
        for chosen in strategies if every_strategy else _covering(strategies):
            reads = rule.layouts(chosen)[0]
            runs.append((op, rule, chosen, operands, results))
            stacked += [cut(np.asarray(raw(x)), layout, sizes, is_key(x)) for x, layout in zip(operands, reads)]
    assert {op.name for op, *_ in runs} == set(names.split())

    def run_all(pieces):
        pieces, found = iter(pieces), []
        for op, rule, chosen, operands, _ in runs:
            own = [_typed_as(next(pieces), x) for x in operands]
            found += run_op(Run(op, [], [], rule, chosen), own, Device(GRID, in_branch=in_branch))
        return found

    compiled = compile_on_pieces(run_all, stacked, GRID)
    assert not (in_branch and "collective-permute" in compiled.as_text())
    found = iter(compiled(stacked))
    for op, rule, chosen, _, results in runs:
        for result, layout in zip(results, rule.layouts(chosen)[1]):
            want = np.asarray(raw(result))
            for got in joined(next(found), want.shape, layout, sizes):
                assert_same(got, want, f"{op.name} {op.inputs} {op.params} under {chosen}")


def check_padding(names, fn, *args, dim):
    """Runs `fn` with this dimension of each argument split five ways, and NaN in the padding."""
    mesh = mp.ProcessMesh.grid(a=5)

    def split(x):
        spec = ["a" if d == min(dim, x.ndim - 1) else mp.ANY for d in range(x.ndim)]
        return mp.shard_tensor(x, spec) if x.dtype != jax.dtypes.float0 else x

    def annotated(*args):
        return jax.tree.map(split, fn(*map(split, args)))

    with poisoned_padding(), warnings.catch_warnings(action="ignore", category=mp.ShardingWarning):
        found = mp.jit(annotated, mesh)(*args)
    for got, want in zip(jax.tree.leaves(found), jax.tree.leaves(jax.jit(fn)(*args)), strict=True):
        assert_same(np.asarray(raw(got)), np.asarray(raw(want)), f"{names} with dimension {dim} padded")
