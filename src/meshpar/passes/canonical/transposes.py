"""Reads `(a @ b).T` as `b.T @ a.T`.

JAX spells a weight's gradient so. As one op it is made the way the weight lies, with no transpose left to XLA.
"""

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


def _only_swaps(matmul: Op, transpose: Op) -> bool:
    if matmul.name != "dot_general" or matmul.site.labels != transpose.site.labels:
        return False
    (summed, _), (batch, _) = matmul.params["dimension_numbers"]
    dims, middle = list(range(len(matmul.outputs[0].shape))), len(matmul.inputs[0].shape) - len(summed)
    is_swap = list(transpose.params["permutation"]) == dims[: len(batch)] + dims[middle:] + dims[len(batch) : middle]
    return is_swap and isinstance(matmul.params["precision"], tuple | None)  # An algorithm may treat the sides apart.


def _swapped(matmul: Op, outputs: list[Value]) -> Op:
    (summed, batch), precision = matmul.params["dimension_numbers"], matmul.params["precision"]
    changes = {"dimension_numbers": (summed[::-1], batch[::-1]), "precision": precision and precision[::-1]}
    return replace(matmul, inputs=matmul.inputs[::-1], outputs=outputs, params=matmul.params | changes)
