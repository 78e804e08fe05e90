"""A view of a scan, which names its operands and results as `lax.scan` does.

final, ys = scan(body, consts, init, xs)        carry, y = body(consts, carry, x)
"""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from meshpar.graph.ir import Block, Op, Value

T = TypeVar("T")
SCAN_COUNTS = ("consts", "carry")
"""The parameters that count a scan's leading operands, in order."""


class Inputs(NamedTuple, Generic[T]):
    consts: list[T]
    carry: list[T]
    xs: list[T]


class Outputs(NamedTuple, Generic[T]):
    carry: list[T]
    ys: list[T]


class Scan:
    """It reads the op anew each time, and gives copies of its lists."""

    def __init__(self, op: Op) -> None:
        self.op = op

    def split_inputs(self, items: Sequence[T]) -> Inputs[T]:
        """`items` has an entry for each operand, such as its buffer, its array or its position."""
        consts, carry = self.op.params["consts"], self.op.params["carry"]
        return Inputs(list(items[:consts]), list(items[consts : consts + carry]), list(items[consts + carry :]))

    def split_outputs(self, items: Sequence[T]) -> Outputs[T]:
        """`items` has an entry for each result."""
        carry = self.op.params["carry"]
        return Outputs(list(items[:carry]), list(items[carry:]))

    def params_for(self, consts: Sequence[Value], carry: Sequence[Value]) -> dict[str, Any]:
        """The op's `params`, for a scan like it that has these constants and this carry."""
        return self.op.params | {"consts": len(consts), "carry": len(carry)}

    @property
    def length(self) -> int:
        return self.op.params["length"]

    @property
    def consts(self) -> list[Value]:
        return self.split_inputs(self.op.inputs).consts

    @property
    def init(self) -> list[Value]:
        return self.split_inputs(self.op.inputs).carry

    @property
    def xs(self) -> list[Value]:
        return self.split_inputs(self.op.inputs).xs

    @property
    def final(self) -> list[Value]:
        return self.split_outputs(self.op.outputs).carry

    @property
    def ys(self) -> list[Value]:
        return self.split_outputs(self.op.outputs).ys

    @property
    def body(self) -> Block:
        return self.op.regions[0]

    @property
    def body_params(self) -> Inputs[Value]:
        """Its `xs` are one row of each stack."""
        return self.split_inputs(self.body.params)

    @property
    def body_results(self) -> Outputs[Value]:
        """Its `ys` are one row of each stack."""
        return self.split_outputs(self.body.results)

    @property
    def next_carry(self) -> dict[Value, Value]:
        """For each of the body's parameters that is carried, the result that it is in the next iteration."""
        return dict(zip(self.body_params.carry, self.body_results.carry))
