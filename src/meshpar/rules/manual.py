"""The edges of a user's `shard_map`, and the collectives in its body.

These rules speak of the other axes: those that the `shard_map` leaves automatic, and a pipeline's microbatches.
"""

from typing import Any

from meshpar.graph.ir import SHARD_MAP, Op
from meshpar.graph.manual import axis_names
from meshpar.layout.layout import Partial
from meshpar.rules.registry import gathered, rule
from meshpar.rules.rule import Product, Rule, every_dim, make_rule
from meshpar.rules.shapes import moving
from meshpar.spmd.manual import UNTYPED


@rule(SHARD_MAP)
def _edge(op: Op) -> Rule:
    """The outside value's dimensions are `(shard inside)`. Only the `shard_map`'s own axes split the shards."""
    outside, inside = (*op.inputs, *op.outputs) if op.params["enters"] else (*op.outputs, *op.inputs)
    dims = enumerate(zip(outside.shape, inside.shape))
    labels = [d if whole == own else Product(((("shard", d), whole // own), (d, own))) for d, (whole, own) in dims]
    sides = [[labels], [every_dim(inside)]]
    shards = [("shard", dim) for dim in every_dim(inside)]
    return moving(op, *(sides if op.params["enters"] else sides[::-1]), exchanged=shards)


def _collective(op: Op, operands: list[Any], results: list[Any], passes: Any = (Partial.SUM,)) -> Rule:
    return make_rule(op, operands, results, linear=range(len(op.inputs)), passes=passes, communicates=True)


def _with_typed(*names: str) -> list[str]:
    return [*names, *(typed for typed, name in UNTYPED.items() if name in names)]


@rule(*_with_typed("psum", "pmax", "pmin", "ppermute", "pbroadcast"))
def _same_shape(op: Op) -> Rule:
    if len(axis_names(op.params)) < len(op.params.get("axes", ())):  # `vmap` has put dimensions among the axes.
        return gathered(op, communicates=True)
    labels = [[(i, dim) for dim in every_dim(value)] for i, value in enumerate(op.inputs)]
    how = {"pmax": Partial.MAX, "pmin": Partial.MIN}.get(UNTYPED.get(op.name, op.name), Partial.SUM)
    return _collective(op, labels, labels, (how,))


def _by_device(labels: list[Any], dim: int, size: int, own: int) -> list[Any]:
    """`labels`, with dimension `dim` of `size` made of a run of `own` rows for each device."""
    return [
        Product(((None, size // own), (label, own))) if d == dim and own else label for d, label in enumerate(labels)
    ]


@rule(*_with_typed("all_gather", "reduce_scatter"))
def _gather_or_scatter(op: Op) -> Rule:
    gathers = "all_gather_dimension" in op.params
    dim = op.params["all_gather_dimension" if gathers else "scatter_dimension"]
    shard, whole = (*op.inputs, *op.outputs) if gathers else (*op.outputs, *op.inputs)
    own = every_dim(shard)
    tiled = op.params["tiled"]
    joined = _by_device(own, dim, whole.shape[dim], shard.shape[dim]) if tiled else [*own[:dim], None, *own[dim:]]
    return _collective(op, [own if gathers else joined], [joined if gathers else own])


@rule("all_to_all")
def _all_to_all(op: Op) -> Rule:
    (old,), (new,), cut, joined = op.inputs, op.outputs, op.params["split_axis"], op.params["concat_axis"]
    dims = [None if dim == cut == joined else dim for dim in every_dim(old)]
    operand = _by_device(dims, cut, old.shape[cut], new.shape[cut])
    return _collective(op, [operand], [_by_device(dims, joined, new.shape[joined], old.shape[joined])])
