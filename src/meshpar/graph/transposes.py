"""Folds a transpose into the matmul beside it, where that takes only other dimension numbers.

XLA would too, but not across a collective, nor past a dimension that a split has left at size 1. The transposes that
it then keeps are of weights' gradients and of attention scores.
"""

import math
from collections import Counter
from dataclasses import replace

from meshpar.graph.ir import Block, Op, Value


def fold_transposes(block: Block) -> None:
    uses = Counter([*block.results, *(value for op in block.ops for value in op.inputs)])
    kept: list[Op] = []
    places: dict[Value, int] = {}
    for op in block.ops:
        place = places.get(op.inputs[0]) if op.name == "transpose" and uses[op.inputs[0]] == 1 else None
        if place is not None and _only_swaps(kept[place], op):
            kept[place] = _swapped(kept[place], op.outputs)
        else:
            place = len(kept)
            kept.append(op)
        places.update(dict.fromkeys(op.outputs, place))
    block.ops = kept
    for op in kept:
        for side in range(2 * (op.name == "dot_general")):
            _read_through(op, side)


def _only_swaps(matmul: Op, transpose: Op) -> bool:
    """Whether the two are `(a @ b).T`, which is `b.T @ a.T`."""
    if matmul.name != "dot_general" or matmul.site.labels != transpose.site.labels:
        return False
    (summed, _), (batch, _) = matmul.params["dimension_numbers"]
    dims, middle = list(range(len(matmul.outputs[0].shape))), len(matmul.inputs[0].shape) - len(summed)
    is_swap = list(transpose.params["permutation"]) == dims[: len(batch)] + dims[middle:] + dims[len(batch) : middle]
    return is_swap and isinstance(matmul.params["precision"], tuple | None)  # an algorithm may treat the sides apart


def _swapped(matmul: Op, outputs: list[Value]) -> Op:
    (summed, batch), precision = matmul.params["dimension_numbers"], matmul.params["precision"]
    changes = {"dimension_numbers": (summed[::-1], batch[::-1]), "precision": precision and precision[::-1]}
    return replace(matmul, inputs=matmul.inputs[::-1], outputs=outputs, params=matmul.params | changes)


def _read_through(matmul: Op, side: int) -> None:
    """Skips the transpose of an operand that is larger than the result, if the result's order stays."""
    operand, numbers = matmul.inputs[side], [list(pair) for pair in matmul.params["dimension_numbers"]]
    transpose = operand.producer
    if transpose is None or transpose.name != "transpose" or transpose.site.labels != matmul.site.labels:
        return
    source = transpose.params["permutation"]
    free = [old for dim, old in enumerate(source) if not any(dim in pair[side] for pair in numbers)]
    if free == sorted(free) and math.prod(operand.shape) > math.prod(matmul.outputs[0].shape):
        for pair in numbers:
            pair[side] = tuple(source[dim] for dim in pair[side])
        # In the operand's own order, its summed dimensions merge with no copy.
        order = sorted(range(len(numbers[0][side])), key=numbers[0][side].__getitem__)
        numbers[0] = [tuple(dims[i] for i in order) for dims in numbers[0]]
        matmul.inputs[side] = transpose.inputs[0]
        matmul.params = matmul.params | {"dimension_numbers": tuple(map(tuple, numbers))}
