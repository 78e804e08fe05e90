"""Rules that users write: for a primitive with `register_rule`, and for a function with `shard_op`."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from meshpar import compat
from meshpar.errors import ShardingError
from meshpar.graph.dce import prune
from meshpar.graph.importer import import_jaxpr
from meshpar.graph.ir import Block, Op, Value
from meshpar.graph.manual import axis_names
from meshpar.graph.settings import x64_if
from meshpar.independence.reading import is_kept_whole
from meshpar.independence.source import Source
from meshpar.layout.grid import Shape
from meshpar.layout.layout import SplitFactor
from meshpar.rules.elementwise import holds_partial_sums
from meshpar.rules.gathered import UNREADABLE, reason
from meshpar.rules.padded import Padded
from meshpar.rules.registry import Rules, gathered, rule
from meshpar.rules.rule import Flops, Local, Product, Rule, make_rule
from meshpar.rules.work import block_flops, pallas_flops
from meshpar.source import caller
from meshpar.user_rules.call import Types, kernel_p
from meshpar.user_rules.checks import Checks, Portion, key_of
from meshpar.user_rules.kernel import Kernel
from meshpar.user_rules.notation import Factors, factors_of, independent_names, names_in, parse
from meshpar.user_rules.padding import OnRows, call_on_rows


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
        unpadded = names_in(left).keys() - (set() if op.effectful else independent_names(left, right))
        facts: dict[str, Any] = {
            "local": _bind_unchanged,
            "padded": functools.partial(_bind_on_rows, left, right),
            "unpadded": unpadded,
        }
        facts |= {"foreign": True, "once": op.effectful and not op.site.manual}
        return _from_factors(op, left, right, flops=flops, heavy=flops is not None, **facts)


def _bind_on_rows(left: Sequence[Factors], right: Sequence[Factors], padded: Padded, *operands: Value) -> list[Value]:
    """A primitive is padded as a function that calls it is."""
    op = padded.op

    def bind(*given: Any) -> list[Any]:
        _check_rebinding(op, given, [result.shape for result in jax.eval_shape(op.bind, *given)])
        return op.bind(*given)

    with x64_if(op.site.x64):
        jaxpr = jax.make_jaxpr(op.bind)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in op.inputs))
        kernel = Kernel(Source(bind, jaxpr, str(op)), left, right)
    call = copy.copy(op)  # The op stays the producer of its results.
    call.name, call.primitive, call.mesh = kernel_p.name, kernel_p, None
    call.params = {"kernel": kernel, "types": Types(tuple(jaxpr.in_avals), tuple(jaxpr.out_avals)), "saving": True}
    return call_on_rows(dataclasses.replace(padded, op=call), *operands)


def _bind_unchanged(local: Local, *operands: Any) -> Sequence[Any]:
    _check_rebinding(local.op, operands, local.result_shapes)
    return local.op.bind(*operands)


def _check_rebinding(op: Op, operands: Sequence[Any], shapes: list[Shape]) -> None:
    if op.name == "pallas_call" or (reason(op.name) == UNREADABLE and op.name != "ffi_call"):
        raise ValueError("it holds a program that was traced for the global operands")
    if lowering := compat.lowering_function(op.primitive):  # Its abstract evaluation may hide a shape that it holds.
        made = [x.shape for x in jax.eval_shape(functools.partial(lowering, **op.params), *operands)]
        if made != shapes:
            raise ValueError(f"it is lowered to results {made}, not {shapes}")


def _summed(operands: Sequence[Factors], results: Sequence[Factors]) -> list[Any]:
    return [name for name in names_in(operands) if not all(name in names_in([result]) for result in results)]


def _matmul_flops(operands: Sequence[Factors], results: Sequence[Factors]) -> Flops | None:
    """An op whose rule has the form of a matmul does two FLOPs for each point of the space of its factors."""
    if len(operands) < 2 or not _summed(operands, results):
        return None
    points = math.prod(names_in(operands).values())
    return lambda local: 2 * points / local.ways


def _from_factors(
    op: Op, operands: Sequence[Factors], results: Sequence[Factors], whole: Sequence[Any] = (), **facts: Any
) -> Rule:
    def labels(tensors: Sequence[Factors]) -> list[list[Any]]:
        return [[Product(dim) if len(dim) > 1 else dim[0].name for dim in tensor] for tensor in tensors]

    inexact = [result for result, value in zip(results, op.outputs) if not holds_partial_sums(value.dtype)]
    summed, replicated = _summed(operands, results), _summed(operands, inexact)
    return make_rule(op, labels(operands), labels(results), summed=summed, replicated=[*replicated, *whole], **facts)


@rule(kernel_p)
def _kernel(op: Op) -> Rule:
    kernel, types, rules = op.params["kernel"], op.params["types"], Rules()
    inner = kernel.inner if isinstance(kernel, OnRows) else kernel
    checks = Checks(inner, types.operands[: len(inner.operands)], op.site)
    checks.check({})

    @functools.cache
    def traced(operands: tuple[Shape, ...], results: tuple[Shape, ...], saving: bool) -> Block:
        jaxpr = kernel.trace(list(map(compat.reshaped, types.operands, operands)), results, saving)
        block = import_jaxpr(jaxpr, is_kept_whole, inside=op.site)
        prune(block)
        return block

    def body(local: Local) -> Block:
        return traced(tuple(local.operand_shapes), tuple(local.result_shapes), local.op.params["saving"])

    check_portions = functools.cache(lambda *portions: checks.check(dict(portions)))

    def check(local: Local) -> None:
        if _empty_grids(body(local)) > _empty_grids(unsplit):
            raise ShardingError(
                f"{kernel.source.subject} ({op.site.phase} pass): its rule lets a device run it on operands "
                f"{local.operand_shapes}, but a Pallas call in it then has an empty grid; make its blocks smaller, or "
                "put `_` in its rule for each dimension that it needs replicated."
            )
        check_portions(*_portions(local, kernel).items())

    unsplit = traced(tuple(value.shape for value in op.inputs), tuple(value.shape for value in op.outputs), True)
    flops: Flops | None = None
    if block_flops(unsplit, rules):
        flops = lambda local: block_flops(body(local), rules)  # noqa: E731
    elif any(own.name == "ffi_call" for own in unsplit.walk()):
        flops = _matmul_flops(kernel.operands, kernel.results)
    communicates = any(axis_names(own.params) for own in unsplit.walk())
    facts: dict[str, Any] = {"body": body, "flops": flops, "heavy": flops is not None, "communicates": communicates}
    names = names_in([*kernel.operands, *kernel.results]).keys()
    # A device that has only padding skips the call, and its collectives would wait for it.
    facts |= {
        "foreign": True,
        "check": check,
        "padded": call_on_rows,
        "unpadded": names if communicates else names - kernel.independent,
    }
    whole = dict(op.params.get("whole", ()))
    return _from_factors(
        op, kernel.operands, kernel.results, list(whole), limit=next(iter(whole.values()), None), **facts
    )


def keep_whole(block: Block, disproved: Mapping[Hashable, str]) -> None:
    """Takes the factors that were `Disproved` out of the rules."""
    for op in block.walk() if disproved else ():
        if op.primitive is kernel_p:
            keys = {name: key_of(op.params["kernel"], name) for name in names_in(op.params["kernel"].operands)}
            op.params = op.params | {
                "whole": tuple((name, disproved[key]) for name, key in keys.items() if key in disproved)
            }


def _portions(local: Local, kernel: Kernel) -> dict[Any, Portion]:
    """By the name of each factor that is split or padded."""
    rule, portions = local.rule, {}
    extents = kernel.extents if isinstance(kernel, OnRows) else {}
    dims = (pair for own, numbers in zip(kernel.operands, rule.operands) for pair in zip(own, numbers))
    axes = list(zip(local.choices, local.device.grid.sizes))
    for name, factor in {own.name: number for dim in dims for own, number in zip(*dim)}.items():
        splits = [
            (choice.outer, size) for choice, size in axes if isinstance(choice, SplitFactor) and choice.factor == factor
        ]
        ways, parts = math.prod(size for _, size in splits), math.lcm(*(outer * size for outer, size in splits))
        if name in extents or ways > 1:
            portions[name] = Portion(rule.sizes[factor] // ways, extents[name].rows if name in extents else parts)
    return portions


def _empty_grids(block: Block) -> int:
    return sum(op.name == "pallas_call" and 0 in op.params["grid_mapping"].grid for op in block.walk())


@rule("pallas_call")
def _pallas(op: Op) -> Rule:
    """Its grid is fixed, so it cannot be split; but its work can be counted."""
    count = pallas_flops(op.params)
    return gathered(op, flops=(lambda _: count) if count else None, limit=UNREADABLE)
