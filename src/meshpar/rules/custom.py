"""Rules that users write: for a primitive with `register_rule`, and for a function with `shard_op`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from meshpar import compat
from meshpar.annotate.kernel_call import kernel_p
from meshpar.annotate.notation import Factors, factors_of, names_in, parse
from meshpar.errors import ShardingError
from meshpar.graph.dce import prune
from meshpar.graph.importer import import_jaxpr
from meshpar.graph.ir import Block, Op, Value
from meshpar.graph.manual import axis_names
from meshpar.layout.grid import Shape
from meshpar.rules.elementwise import holds_partial_sums
from meshpar.rules.gathered import UNREADABLE, reason
from meshpar.rules.padded import Padded, on_zeros
from meshpar.rules.padded_kernels import call_on_rows
from meshpar.rules.registry import Rules, gathered, is_known, rule
from meshpar.rules.rule import Flops, Local, Product, Rule, Unsupported, make_rule
from meshpar.rules.work import block_flops, pallas_flops
from meshpar.source import caller


def register_rule(primitive: Primitive | str, rule: str | Callable[..., str]) -> None:
    """Says how a primitive that meshpar does not know may be split.

    >>> mp.register_rule(my_matmul_p, "b i, i j -> b j")

    A factor missing on the right is summed, `_` is never split, and `(h g)` is a product of factors. `rule` may also
    be a function that takes the operands' shapes, and the op's parameters by keyword, and returns such a string. Each
    device binds the primitive to its own shards with the parameters unchanged; if those hold shapes, use
    `shard_op(fn, rule=...)`. `mp.verify` tests a rule.
    """
    subject = f"register_rule for {primitive} at {caller()}"
    if not isinstance(primitive, Primitive | str):
        raise ShardingError(f"{subject}: that is not a primitive; pass a jax.extend.core.Primitive, or its name.")
    if not callable(rule):
        parse(rule, subject)
    _register(primitive, rule, subject)


def _register(primitive: Primitive | str, text: str | Callable[..., str], subject: str) -> None:
    @rule(primitive)
    def build(op: Op) -> Rule:
        operands, results = ([value.shape for value in side] for side in (op.inputs, op.outputs))
        own = text(*operands, **op.params) if callable(text) else text
        left, right = factors_of(own, operands, results, f"{op} ({subject})")
        flops = _matmul_flops(left, right)
        facts = {"local": _bind_unchanged, "padded": _bind_to_zeros, "unpadded": _summed(left, right)}
        return _from_factors(op, left, right, flops=flops, heavy=flops is not None, **facts)


def _bind_to_zeros(padded: Padded, *operands: Value) -> list[Value]:
    results = on_zeros(padded, *operands)
    local = Local.unsplit(op := padded.ops.pop(), padded.rule)  # An op with an effect must not stay if it fails.
    try:
        made = jax.eval_shape(
            functools.partial(_bind_unchanged, local), *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
        )
    except Exception as error:  # It holds its sizes, and so runs at those.
        raise Unsupported from error
    if [x.shape for x in made] != local.result_shapes:
        raise Unsupported
    padded.ops.append(op)
    return results


def _bind_unchanged(local: Local, *operands: Any) -> Sequence[Any]:
    op = local.op
    if op.name == "pallas_call" or (reason(op.name) == UNREADABLE and op.name != "ffi_call"):
        raise ValueError("it holds a program that was traced for the global operands")
    if lowering := compat.lowering_function(op.primitive):  # Its abstract evaluation may hide a shape that it holds.
        made = [x.shape for x in jax.eval_shape(functools.partial(lowering, **op.params), *operands)]
        if made != local.result_shapes:
            raise ValueError(f"it is lowered to results {made}, not {local.result_shapes}")
    return op.bind(*operands)


def _summed(operands: Sequence[Factors], results: Sequence[Factors]) -> list[Any]:
    return [name for name in names_in(operands) if not all(name in names_in([result]) for result in results)]


def _matmul_flops(operands: Sequence[Factors], results: Sequence[Factors]) -> Flops | None:
    """An op whose rule has the form of a matmul does two FLOPs for each point of the space of its factors."""
    if len(operands) < 2 or not _summed(operands, results):
        return None
    points = math.prod(names_in(operands).values())
    return lambda local: 2 * points / local.ways


def _from_factors(op: Op, operands: Sequence[Factors], results: Sequence[Factors], **facts: Any) -> Rule:
    def labels(tensors: Sequence[Factors]) -> list[list[Any]]:
        return [[Product(dim) if len(dim) > 1 else dim[0].name for dim in tensor] for tensor in tensors]

    inexact = [result for result, value in zip(results, op.outputs) if not holds_partial_sums(value.dtype)]
    summed, replicated = _summed(operands, results), _summed(operands, inexact)
    return make_rule(op, labels(operands), labels(results), summed=summed, replicated=replicated, **facts)


@rule(kernel_p)
def _kernel(op: Op) -> Rule:
    kernel, types, rules = op.params["kernel"], op.params["types"], Rules()
    kernel.source.check_unchanged(*kernel.derivative)

    @functools.cache
    def traced(operands: tuple[Shape, ...], results: tuple[Shape, ...], saving: bool) -> Block:
        jaxpr = kernel.trace(list(map(compat.reshaped, types.operands, operands)), results, saving)
        block = import_jaxpr(jaxpr, is_known, inside=op.site)
        prune(block)
        return block

    def body(local: Local) -> Block:
        return traced(tuple(local.operand_shapes), tuple(local.result_shapes), local.op.params["saving"])

    unsplit = traced(tuple(value.shape for value in op.inputs), tuple(value.shape for value in op.outputs), True)
    flops: Flops | None = None
    if block_flops(unsplit, rules):
        flops = lambda local: block_flops(body(local), rules)  # noqa: E731
    elif any(inner.name == "ffi_call" for inner in unsplit.walk()):
        flops = _matmul_flops(kernel.operands, kernel.results)
    communicates = any(axis_names(inner.params) for inner in unsplit.walk())
    facts: dict[str, Any] = {"body": body, "flops": flops, "heavy": flops is not None, "communicates": communicates}
    names = names_in([*kernel.operands, *kernel.results]).keys()
    facts |= {"padded": call_on_rows, "unpadded": names - kernel.independent}
    return _from_factors(op, kernel.operands, kernel.results, **facts)


@rule("pallas_call")
def _pallas(op: Op) -> Rule:
    """Its grid is fixed, so it cannot be split; but its work can be counted."""
    count = pallas_flops(op.params)
    return gathered(op, flops=(lambda _: count) if count else None, limit=UNREADABLE)
