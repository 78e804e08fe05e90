"""Finds an op's rule, among ours and the user's."""

import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from jax.extend.core import Primitive

from meshpar.errors import ShardingError
from meshpar.graph.ir import Op
from meshpar.rules.rule import Rule, make_rule, no_dim
from meshpar.source import caller

Builder = TypeVar("Builder", bound=Callable[[Op], Rule])
_BUILDERS: dict[str | Primitive, Callable[[Op], Rule]] = {}


def rule(*names: str | Primitive) -> Callable[[Builder], Builder]:
    """Registers a function from an op to its rule."""

    def register(builder: Builder) -> Builder:
        _BUILDERS.update(dict.fromkeys(names, builder))
        return builder

    return register


def has_rule(name: str, primitive: Primitive | None = None) -> bool:
    return name in _BUILDERS or primitive in _BUILDERS


def gathered(op: Op) -> Rule:
    """Right for any op: every device runs it on whole operands."""
    return make_rule(op, no_dim(op.inputs), no_dim(op.outputs))


class Rules:
    """The rules of one graph's ops. Ops that are alike share a `Rule` object, and so all that is derived from it."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Rule] = {}

    def of(self, op: Op) -> Rule:
        build = _BUILDERS.get(op.primitive) or _BUILDERS.get(op.name, gathered)
        tensors = [(value.shape, value.dtype, value.fill) for value in (*op.inputs, *op.outputs)]
        key = (op.primitive or op.name, op.partitionable, *tensors, *op.params.items())
        try:
            known = self._known.get(key)
        except TypeError:  # a parameter that cannot be hashed
            return build(op)
        return known or self._known.setdefault(key, build(op))


def register_rule(primitive: Primitive | str, rule: str | Callable[..., str]) -> None:
    """Says how a primitive that meshpar does not know may be split.

    >>> mp.register_rule(my_matmul_p, "b i, i j -> b j")

    A factor missing on the right is summed, and `_` is never split. `rule` may also be a function that
    takes the operands' shapes, and the op's parameters by keyword, and returns such a string. Each device
    binds the primitive to its own pieces with the parameters unchanged. `mp.verify` tests a rule.
    """
    subject = f"register_rule for {primitive} at {caller()}"
    if not isinstance(primitive, Primitive | str):
        raise ShardingError(f"{subject}: that is not a primitive; pass a jax.extend.core.Primitive, or its name.")
    if not callable(rule):
        _parse(rule, subject)

    def build(op: Op) -> Rule:
        text = rule(*(value.shape for value in op.inputs), **op.params) if callable(rule) else rule
        return _from_text(op, text, f"{op} ({subject})")

    _BUILDERS[primitive] = build


def _parse(text: Any, subject: str) -> list[list[list[str]]]:
    sides = text.split("->") if isinstance(text, str) else []
    parsed = [[tensor.split() for tensor in side.split(",")] for side in sides]
    if len(sides) != 2 or not all(name.isidentifier() for side in parsed for tensor in side for name in tensor):
        raise ShardingError(
            f"{subject}: {text!r} is not a rule; name each dimension of the operands, then of the results, "
            "as in 'b i, i j -> b j'."
        )
    return parsed


def _from_text(op: Op, text: str, subject: str) -> Rule:
    operands, results = _parse(text, subject)
    operands = operands if op.inputs or operands != [[]] else []
    shapes = [[value.shape for value in side] for side in (op.inputs, op.outputs)]
    if [list(map(len, side)) for side in (operands, results)] != [list(map(len, side)) for side in shapes]:
        raise ShardingError(
            f"{subject}: the rule {text!r} does not fit operands {shapes[0]} and results {shapes[1]}; "
            "give one name a dimension, with commas between tensors."
        )
    sizes: dict[str, int] = {}
    for names, shape in zip(operands + results, shapes[0] + shapes[1]):
        for name, size in zip(names, shape):
            if name != "_" and sizes.setdefault(name, size) != size:
                raise ShardingError(
                    f"{subject}: in the rule {text!r}, {name!r} has both size {sizes[name]} and size {size}; "
                    "use two names, or `_`."
                )
    read = {name for names in operands for name in names}
    labels = [[[None if name == "_" else name for name in names] for names in side] for side in (operands, results)]
    summed = [name for name in sizes if not all(name in names for names in results)]
    # No operand tells a device which piece of a new dimension to make.
    flops = 2 * math.prod(sizes.values()) if summed and len(operands) > 1 else 0  # it has the form of a matmul
    return make_rule(op, *labels, reduced=dict.fromkeys(summed, "sum"), whole=sizes.keys() - read, flops=flops)
