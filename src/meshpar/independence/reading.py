"""Reads a user's function into a graph, and finds the kernels in it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from meshpar import compat
from meshpar.graph.copying import Renaming, rewrite
from meshpar.graph.dce import prune
from meshpar.graph.decompose import decomposed
from meshpar.graph.importer import import_jaxpr
from meshpar.graph.ir import Block, Op, Value
from meshpar.graph.manual import axis_names
from meshpar.graph.site import Site
from meshpar.passes.canonical.simplify import simplify
from meshpar.rules.gathered import UNREADABLE, reason
from meshpar.rules.registry import is_known

_WRAPPERS = ("shard_op", "experts", "experts_backward")
"""Each stands for a function of the user's, which is read with the one around it."""


def is_kept_whole(primitive: Any) -> bool:
    """For `import_jaxpr`, on a user's function."""
    return primitive.name not in _WRAPPERS and is_known(primitive)


@compat.default_promotion()
def read(jaxpr: Any, inside: Site | None = None) -> Block:
    """`inside` is as for `import_jaxpr`."""
    block = import_jaxpr(jaxpr, is_kept_whole, inside)
    simplify(block)
    for inner in block.blocks():
        rewrite(inner, _with_broadcast_constants)
        rewrite(inner, _unless_it_undoes)
    prune(block)
    return block


def _unless_it_undoes(op: Op, same: Renaming) -> list[Op]:
    """A forward rule may save a residual in an order of its own, which the backward rule undoes."""
    maker = op.inputs[0].producer if op.name in ("reshape", "rev") else None
    if maker is None or maker.name != op.name or maker.params["dimensions"] != op.params["dimensions"]:
        return [op]
    if maker.inputs[0].shape != op.outputs[0].shape or (op.name == "reshape" and op.params["dimensions"]):
        return [op]
    same[op.outputs[0]] = maker.inputs[0]
    return []


def _with_broadcast_constants(op: Op, _: Renaming) -> list[Op]:
    """An array that holds one number throughout, such as `np.ones(x.shape)`, then fits any number of rows."""
    ops = []
    for i, value in enumerate(op.inputs):
        if value.shape and value.constant is not None and isinstance(value.dtype, np.dtype):
            numbers = np.asarray(value.constant, value.dtype)
            first = numbers.flat[0] if numbers.size else np.zeros((), value.dtype)
            if (numbers == first).all():
                op.inputs[i] = value.like()
                op.inputs[i].fill = first.item()
                ops += decomposed(_filling(first, value), [], op.inputs[i], op.site)
    return [*ops, op]


def _filling(number: Any, like: Value) -> Callable[[], Any]:
    return lambda: lax.broadcast_in_dim_p.bind(number, shape=like.shape, broadcast_dimensions=(), sharding=None)


def is_opaque(op: Op) -> bool:
    """Whether it is a kernel: code that no rule describes, so that only the user can say how it splits."""
    if op.primitive is None or axis_names(op.params):
        return False
    return calls_out(op.name) or not is_known(op.primitive)


def calls_out(name: str) -> bool:
    """Whether JAX's primitive of this name runs code from outside."""
    return name in ("pallas_call", "pure_callback", "buffer_callback") or reason(name) == UNREADABLE


def kernels_in(block: Block) -> set[Op]:
    return set(filter(is_opaque, block.walk()))
