"""A mapped op splits as the op inside it does, and along its rows."""

from dataclasses import replace

from jax import Array

from meshpar.graph.ir import MAPPED, Op
from meshpar.graph.mapped import by_row
from meshpar.layout.layout import SplitFactor
from meshpar.rules.padded import on_zeros
from meshpar.rules.registry import Rules, rule
from meshpar.rules.rule import Local, Rule


@rule(MAPPED)
def _mapped(op: Op) -> Rule:
    inner, has_rows = Rules().of(op.params["inner"].op), op.params["has_rows"]
    rows, each_row = len(inner.sizes), replace(inner, once=False)
    # Any other op that `vmap` does not take may be the user's code, which must see no padding.
    takes_padding = op.title == "ragged_dot_general"

    def of_one_row(local: Local) -> Local:
        own = (
            None if isinstance(choice, SplitFactor) and choice.factor == rows else choice for choice in local.choices
        )
        return Local(op.params["inner"].op, each_row, tuple(own), local.device)

    def run(local: Local, *operands: Array) -> list[Array]:
        return by_row(of_one_row(local).run, operands, has_rows)

    return replace(
        inner,
        operands=tuple(((rows,), *dims) if own else dims for dims, own in zip(inner.operands, has_rows)),
        results=tuple(((rows,), *dims) for dims in inner.results),
        sizes=(*inner.sizes, op.outputs[0].shape[0]),
        flops=inner.flops and (lambda local: local.shape()[0] * of_one_row(local).flops),
        local=run,
        body=None,
        padded=on_zeros,
        unpadded=frozenset(range(rows if takes_padding else rows + 1)),
    )
