"""An op on padded operands, and the ops that its padded form may build."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from meshpar.annotate.trees import is_key
from meshpar.graph.decompose import decomposed_anew
from meshpar.graph.ir import MASK, SHIFT, Op, Value
from meshpar.layout.extent import Extents
from meshpar.layout.grid import Shape
from meshpar.rules.rule import Rule, Unsupported
from meshpar.spmd.device import holds


@dataclass(frozen=True)
class Padded:
    op: Op
    """It has the user's shapes."""
    rule: Rule
    operands: Sequence[Extents]
    results: Sequence[Extents]
    ops: list[Op]
    """New ops go here."""
    masks: dict[Hashable, Value]
    """The block's masked values, which its ops share."""

    def shape(self, result: int = 0) -> Shape:
        return tuple(extent.size for extent in self.results[result])

    def dims(self, operand: int = 0) -> list[int]:
        """Those that are padded."""
        return [dim for dim, extent in enumerate(self.operands[operand]) if extent.is_padded]

    def combined(self, operand: int = 0) -> list[int]:
        """The dimensions whose rows meet in the op."""
        return [dim for dim, factors in enumerate(self.rule.operands[operand]) if any(map(self.rule.combines, factors))]

    def neutral(self, operands: Sequence[Value], fill: Any) -> list[Value]:
        """The leading operands, with `fill` in the padding that would meet rows."""
        return [self.masked(x, i, fill, self.combined(i)) for i, x in enumerate(operands)]

    def bind(self, *operands: Value, **changes: Any) -> list[Value]:
        """The op itself at the padded shapes, with some parameters changed."""
        results = [value.padded(extents) for value, extents in zip(self.op.outputs, self.results)]
        self.ops.append(replace(self.op, inputs=list(operands), outputs=results, params=self.op.params | changes))
        return list(results)

    def decompose(self, fn: Callable[..., Any], *operands: Value) -> list[Value]:
        ops, results = decomposed_anew(fn, operands, self.op.site)
        self.ops.extend(ops)
        return results

    def masked(self, x: Value, operand: int, fill: Any, dims: Iterable[int]) -> Value:
        """`x`, which stands for this operand, with a number or a scalar `Value` in its padding along `dims`."""
        extents, site = self.operands[operand], self.op.site
        if not (padding := tuple((dim, extents[dim]) for dim in sorted(dims) if extents[dim].is_padded)):
            return x
        if isinstance(fill, int) and not holds(x.dtype, fill):
            raise Unsupported
        # A mask that two passes or stages shared would have to be held, or sent, between them.
        key = (x, padding, fill if isinstance(fill, Value) else repr(fill), site.phase, site.labels)
        if key not in self.masks:
            self.masks[key] = x.like()
            self.masks[key].extents = extents[: len(x.shape)]
            self.ops.append(Op(MASK, [x, _scalar(fill, x)], [self.masks[key]], {"padding": padding}, site))
        return self.masks[key]

    def joined(self, dim: int, pieces: Sequence[tuple[Value, int, int]], size: int) -> Value:
        """Runs of rows, each a (source, start, length), then padding up to `size`. A scalar fills its run."""
        if is_key(pieces[0][0].dtype):
            raise Unsupported
        first, rows = next((x for x, _, _ in pieces if x.shape), None), sum(length for *_, length in pieces)
        shape = self.shape() if first is None else first.shape
        pieces = [piece for piece in (*pieces, (_scalar(0, pieces[0][0]), 0, size - rows)) if piece[2]]
        sources, result = list(dict.fromkeys(x for x, _, _ in pieces)), pieces[0][0].like(shape)
        result.resize((*shape[:dim], size, *shape[dim + 1 :]))
        numbered = tuple((sources.index(x), int(start), int(length)) for x, start, length in pieces)
        self.ops.append(Op(SHIFT, sources, [result], {"dimension": dim, "pieces": numbered}, self.op.site))
        return result


def _scalar(fill: Any, like: Value) -> Value:
    return fill if isinstance(fill, Value) else Value((), like.dtype, np.asarray(fill).astype(like.dtype))


def on_zeros(padded: Padded, *operands: Value) -> list[Value]:
    """The form of an op that might fail, or never end, on what padding holds."""
    zeroed = (x if is_key(x.dtype) else padded.masked(x, i, 0, padded.dims(i)) for i, x in enumerate(operands))
    return padded.bind(*zeroed)
