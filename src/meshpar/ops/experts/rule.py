"""`mp.experts` before it is spread over devices. The rule only carries the axes through it."""

from meshpar.graph.ir import Op
from meshpar.rules.registry import rule
from meshpar.rules.rule import Rule, every_dim, make_rule


@rule("experts", "experts_backward")
def _experts(op: Op) -> Rule:
    is_forward, by_token = op.name == "experts", every_dim(op.inputs[1])[:-1]
    made, params = (op.outputs[0], op.inputs[2:]) if is_forward else (op.inputs[-1], op.inputs[2:-1])
    operands: list[list[object]] = [[*by_token, "features"], [*by_token, "choices"]]
    operands += [["experts", *((i, dim) for dim in every_dim(value)[1:])] for i, value in enumerate(params)]
    result = [*by_token, "choices", *(("row", dim) for dim in every_dim(made)[len(by_token) + 1 :])]
    if is_forward:
        return make_rule(op, operands, [result])
    return make_rule(op, [*operands, result], [operands[i] for i in op.params["moving"]])
