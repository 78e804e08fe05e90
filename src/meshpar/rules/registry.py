"""Finds an op's rule, among ours and the user's."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from jax.extend.core import Primitive

from meshpar.graph.callbacks import is_callback
from meshpar.graph.ir import Op
from meshpar.graph.manual import axis_names
from meshpar.rules.gathered import UNKNOWN, reason
from meshpar.rules.rule import Rule, make_rule, no_dim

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


def is_known(primitive: Primitive) -> bool:
    """Whether it has a rule, or a reason to have none."""
    return has_rule(primitive.name, primitive) or reason(primitive.name) is not None


def gathered(op: Op, **facts: Any) -> Rule:
    """Right for any op: every device runs it on replicated operands."""
    return make_rule(op, no_dim(op.inputs), no_dim(op.outputs), **facts)


def _without_rule(op: Op) -> Rule:
    communicates = bool(axis_names(op.params))
    # A token or a reference cannot be handed to the other devices.
    has_arrays = all(value.dtype is not None for value in (*op.inputs, *op.outputs))
    once = is_callback(op) and has_arrays and not (communicates or op.site.manual)
    return gathered(op, limit=reason(op.name) or UNKNOWN, communicates=communicates, once=once)


class Rules:
    """The rules of one graph's ops. Ops that are alike share a `Rule` object, and so all that is derived from it."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Rule] = {}

    def of(self, op: Op) -> Rule:
        build = _BUILDERS.get(op.primitive) or _BUILDERS.get(op.name, _without_rule)
        tensors = [(value.shape, value.dtype, value.fill) for value in (*op.inputs, *op.outputs)]
        key = (op.primitive or op.name, op.partitionable, op.site.manual, *tensors, *op.params.items())
        try:
            known = self._known.get(key)
        except TypeError:  # A parameter may not be hashable.
            return build(op)
        return known or self._known.setdefault(key, build(op))
