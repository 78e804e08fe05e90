"""Whether a function may run on parts of a factor, and what stands in the way if not."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from meshpar.graph.ir import SCAN, Block, Op, Value
from meshpar.graph.scan import Scan
from meshpar.independence.labels import MISPLACED, FactorLabels, padded_at_end
from meshpar.independence.linearity import LINEAR, NONE, OTHER, ZERO, Dependence, Flow
from meshpar.rules import Rules

_WHOLE_SUM = "needs the whole of a sum over {}"
_NOT_SUMMED = "gives something that is no sum over {}"
_KEEPING_ZERO = (
    "abs asinh atan convert_element_type erf expm1 log1p reduce_max reduce_min reduce_precision round sign sin sqrt "
    "square tanh"
)


class Obstacle(NamedTuple):
    op: Op | None
    """None if the function only hands a value on."""
    does: str
    """It has a gap for the words for the factor."""

    def text(self, words: str) -> str:
        return f"{self.op or 'it'} {self.does.format(words)}"


def obstacle_to_parts(labels: FactorLabels, summed: Sequence[Value] = ()) -> Obstacle | None:
    """The first op that would give other values on parts of the factor. The `summed` results are added up after."""
    flow = Flow(labels.block, [], labels.rule_of, lambda op, given: _partial_sums(labels, op, given))
    obstacles = dict.fromkeys(flow.causes.values(), _WHOLE_SUM) | labels.obstacles_in_blocks() | labels.obstacles
    for op in labels.block.walk():
        if op in obstacles:
            return Obstacle(op, obstacles[op])
        if op in labels.kernels and op not in labels.vouched and _makes_rows_from_nothing(labels, op):
            return Obstacle(op, "makes {} from operands that lack them")
    for result in labels.block.results:
        if result in summed and flow[result] is NONE:
            return Obstacle(result.producer, _NOT_SUMMED)
        if result not in summed and flow[result] is LINEAR:
            return Obstacle(result.producer, _WHOLE_SUM)
    return Obstacle(None, MISPLACED) if labels.clash else None


def _makes_rows_from_nothing(labels: FactorLabels, kernel: Op) -> bool:
    return any(x in labels.of for x in kernel.outputs) and not any(x in labels.of for x in kernel.inputs)


def _partial_sums(labels: FactorLabels, op: Op, given: Sequence[Dependence]) -> Sequence[Dependence] | None:
    """A partial sum starts at an op that adds the rows up. It may not meet the rows again."""
    is_kernel, tensors = op in labels.kernels, (*op.inputs, *op.outputs)
    if not any(x in labels.of for x in tensors) or (op.regions and not _maps_rows(labels, op)):
        return [OTHER if {LINEAR, OTHER} & {*given} else NONE] * len(op.outputs) if is_kernel else None
    addends: Sequence[int] = ()
    if op in labels.sums:
        addends = Scan(op).split_inputs(range(len(op.inputs))).carry if op.regions else labels.rule_of(op).addends
    if any(own not in ((LINEAR, ZERO) if i in addends else (NONE, ZERO)) for i, own in enumerate(given)):
        return [OTHER] * len(op.outputs)
    adds_up = op in labels.sums or (is_kernel and op not in labels.vouched)
    return [LINEAR if adds_up and x not in labels.of else NONE for x in op.outputs]


def _maps_rows(labels: FactorLabels, op: Op) -> bool:
    """Whether it is a scan that takes the factor's rows in turn."""
    stacks = Scan(op).xs if op.name == SCAN else []
    return any(x in labels.of and labels.of[x].dim == 0 for x in stacks)


def obstacle_to_padding(block: Block, cotangents: Sequence[Value], kernels: Container[Op]) -> Obstacle | None:
    """Rows that are padding get a cotangent of zero, so a backward pass must make zero of that."""

    def step(op: Op, given: Sequence[Dependence]) -> Sequence[Dependence] | None:
        is_zero = LINEAR in given and (op in kernels or (not op.regions and _keeps_zero(op, given)))
        return [LINEAR] * len(op.outputs) if is_zero else None

    flow = Flow(block, cotangents, Rules().of, step)
    for result in block.results:
        if flow[result] in (NONE, OTHER):
            return Obstacle(
                flow.causes.get(result, result.producer), "may give {} a gradient where they have no cotangent"
            )
    return None


def obstacle_to_padded_sums(labels: FactorLabels, is_backward: bool) -> Obstacle | None:
    """Each device pads its own rows, so padding in a sum must be zero. Only a backward kernel keeps it so."""

    def is_padded(value: Value) -> bool:
        return value in labels.of and labels.of[value].is_padded

    def step(op: Op, given: Sequence[Dependence]) -> Sequence[Dependence] | None:
        if padded_at_end(op) and is_padded(op.outputs[0]) and not is_padded(op.inputs[0]):
            return [LINEAR if all(value.fill == 0 for value in op.inputs[1:]) else OTHER]
        if not any(map(is_padded, op.inputs)) and not op.regions:
            return [NONE] * len(op.outputs)
        if LINEAR not in given or op.regions:
            return None
        keeps_zero = is_backward if op in labels.kernels else op.name == "mul" or _keeps_zero(op, given)
        return [LINEAR] * len(op.outputs) if keeps_zero else None

    sums = [op for op in labels.block.walk() if op in labels.sums and any(map(is_padded, op.inputs))]
    if not sums:
        return None
    flow = Flow(labels.block, [], labels.rule_of, step)
    for op in sums:
        if op.regions or not any(flow[x] in (LINEAR, ZERO) for x in op.inputs if is_padded(x)):
            return Obstacle(op, "adds up {} together with their padding")
    return None


def _keeps_zero(op: Op, given: Sequence[Dependence]) -> bool:
    """Whether an op that is not linear gives zero where its `LINEAR` operands are zero, as a clip does."""
    numbers = [0 if own in (LINEAR, ZERO) else value.fill for value, own in zip(op.inputs, given)]
    if op.name == "select_n":
        return all(number == 0 for number in numbers[1:])
    if any(number is None or isinstance(number, complex) for number in numbers):
        return False
    if op.name == "clamp":
        return min(max(numbers[:2]), numbers[2]) == 0
    if op.name in ("max", "min"):
        return (max if op.name == "max" else min)(numbers) == 0
    return op.name in _KEEPING_ZERO.split() or (op.name == "mul" and 0 in numbers)
