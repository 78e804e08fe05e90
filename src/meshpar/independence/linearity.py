"""Follows values through the ops that are linear in them.

A sum over split rows may be finished after such ops. And where a cotangent is zero, they make zero of it.
"""

import cmath
import enum
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax.lax import GatherScatterMode

from meshpar.graph.ir import Block, Op, Value
from meshpar.graph.ports import OUTSIDE, Port, ports
from meshpar.layout.layout import Partial
from meshpar.rules import Rule
from meshpar.rules.elementwise import holds_partial_sums

_BILINEAR = ("mul", "dot_general", "conv_general_dilated", "ragged_dot_general")
_LINEAR_IN = dict.fromkeys(("cumsum", "fft", "reduce_window_sum", "select_and_scatter_add"), (0,))
_LINEAR_IN |= {"triangular_solve": (1,), "attention_backward": (5,)}
"""A rule's `linear` leaves these out, since the planner gains nothing by putting a sum off past them."""


class Dependence(enum.Enum):
    """How a value depends on those that are followed."""

    ZERO = enum.auto()
    """It is zero throughout, so it counts as linear in anything."""
    NONE = enum.auto()
    LINEAR = enum.auto()
    OTHER = enum.auto()


ZERO, NONE, LINEAR, OTHER = Dependence
Transition = Callable[[Op, Sequence[Dependence]], Sequence[Dependence] | None]
"""Gives the dependence of an op's results from that of its operands, or None to leave that to linearity."""


def linear_operands(op: Op, rule: Rule) -> list[Sequence[int]]:
    """The op is linear in each of these groups of operands, while the others stay as they are."""
    dtypes = [value.dtype for value in (*op.inputs[:1], *op.outputs[:1])]
    is_exact = all(jnp.issubdtype(dtype, jnp.inexact) and holds_partial_sums(dtype) for dtype in dtypes)
    if op.name in _BILINEAR:
        return [(0,), (1,)]
    if op.name in ("scatter", "scatter-add", "scatter-sub"):
        return [(0, 2)]
    if op.name in ("convert_element_type", "div") and is_exact:
        return [(0,)]
    if op.name == "reduce_precision":
        own = jnp.finfo(dtypes[0])
        return [(0,)] if op.params["mantissa_bits"] >= own.nmant and op.params["exponent_bits"] >= own.nexp else []
    if op.name == "gather":
        fill = op.params["fill_value"]  # None stands for NaN among floats, which any sum keeps.
        is_filled = fill != 0 and not (is_exact and (fill is None or not cmath.isfinite(fill)))
        return [] if op.params["mode"] == GatherScatterMode.FILL_OR_DROP and is_filled else [(0,)]
    if op.name in _LINEAR_IN:
        return [_LINEAR_IN[op.name]]
    return [rule.linear] if rule.linear and Partial.SUM in rule.passes else []


class Flow:
    def __init__(self, block: Block, sources: Sequence[Value], rule_of: Callable[[Op], Rule], step: Transition) -> None:
        self._found, self._rule_of, self._step = dict.fromkeys(sources, LINEAR), rule_of, step
        self.causes: dict[Value, Op] = {}
        """For each value that is `OTHER`, the op where it stopped being linear."""
        self._run(block)

    def __getitem__(self, value: Value) -> Dependence:
        return ZERO if value.fill == 0 else self._found.get(value, NONE)

    def _run(self, block: Block) -> None:
        for op in block.ops:
            if op.regions:
                self._run_regions(op)
            given = [self[value] for value in op.inputs]
            made = self._step(op, given)
            if made is None and not op.regions:
                made = [self._through(op, given)] * len(op.outputs)
            for value, dependence in zip(op.outputs, made or ()):
                self._set(value, dependence, op, op.inputs)

    def _through(self, op: Op, given: Sequence[Dependence]) -> Dependence:
        following = {i for i, dependence in enumerate(given) if dependence in (LINEAR, OTHER)}
        for group in linear_operands(op, self._rule_of(op)):
            if following.issubset(group) and all(given[i] in (LINEAR, ZERO) for i in group):
                return LINEAR if following else ZERO
        return OTHER if following else NONE

    def _run_regions(self, op: Op) -> None:
        """A carry starts as its first value, and takes in what the body makes of it until nothing changes."""
        every = ports(op)
        for port in every:
            self._cross(op, port, [x for x, end in zip(port.sources(op), port.reads) if end.region == OUTSIDE])
        params, seen = [param for region in op.regions for param in region.params], None
        while seen != (seen := [self[param] for param in params]):
            for region in op.regions:
                self._run(region)
            for port in every:
                self._cross(op, port, port.sources(op))

    def _cross(self, op: Op, port: Port, sources: Sequence[Value]) -> None:
        given = {self[value] for value in sources} - {ZERO}
        joined = OTHER if len(given) > 1 else next(iter(given), ZERO)
        for target in port.targets(op):
            self._set(target, joined, op, sources)

    def _set(self, value: Value, dependence: Dependence, op: Op, sources: Sequence[Value]) -> None:
        self._found[value] = dependence
        if dependence is OTHER:
            self.causes.setdefault(value, next((self.causes[x] for x in sources if x in self.causes), op))
