"""Holds a second trace of a function, at other shapes, to its first: op for op, and constant for constant.

A kernel's grid is fixed when it is traced, so the function around it must be traced again for each device. Ops that
only lay values out may differ, since rows are padded to whole blocks and JAX leaves out what is idle at size 1.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from meshpar import fingerprint
from meshpar.graph.ir import ANNOTATION, SCAN, Block, Op, Value
from meshpar.graph.scan import Scan
from meshpar.independence.labels import MISPLACED, FactorLabels, padded_at_end
from meshpar.independence.reading import is_opaque

_LAYING_OUT = ("broadcast_in_dim", "reshape", "squeeze", "transpose", ANNOTATION)
_HOLDING_SHAPES = ("dimension", "dimension_numbers", "length", "limit_indices", "shape", "sizes", "slice_sizes")


class Differs(Exception):
    """Its text says how the second trace differs from the first."""

    pairs: dict[Op, Op] | None = None
    """As `paired_ops` gives them, if only numbers differ."""


def paired_ops(first: Block, second: Block) -> dict[Op, Op]:
    """The second trace's op for each of the first's. Raises `Differs` if the two compute different things."""
    places = {param: i for block in (*first.blocks(), *second.blocks()) for i, param in enumerate(block.params)}
    paired: dict[tuple[Op, Op], None] = {}
    sums: dict[Op, Op] = {}
    differences: list[Differs] = []
    waiting: list[tuple[Value, Value, Op | None]] = [(a, b, None) for a, b in zip(first.results, second.results)]
    while waiting:
        *pair, reader = waiting.pop()
        (a, our_sums), (b, their_sums) = map(_before_layout, pair)
        if len(our_sums) == len(their_sums):
            sums.update(zip(our_sums, their_sums))
        if a.fill is not None or b.fill is not None or a.producer is None or b.producer is None:
            if _leaf(a, places) != _leaf(b, places):
                differences.append(Differs(f"{reader or 'it'} takes {_described(b)} in place of {_described(a)}"))
            continue
        ours, theirs = a.producer, b.producer
        if ours.name != theirs.name or ours.outputs.index(a) != theirs.outputs.index(b):
            raise Differs(f"it has {theirs} in place of {ours}")
        if (ours, theirs) not in paired:
            paired[ours, theirs] = None
            if _settings(ours) != _settings(theirs) or not _same_callback(ours, theirs):
                differences.append(Differs(f"{ours} holds other numbers"))
            waiting += [(x, y, ours) for x, y in zip(_reads(ours), _reads(theirs))]
    if differences:
        differences[0].pairs = sums | dict(paired.keys())
        raise differences[0]
    return sums | dict(paired.keys())


def _before_layout(value: Value) -> tuple[Value, list[Op]]:
    """The value that this one is laid out from, and the sums on the way, which a trace at size 1 may lack."""
    sums = []
    while (op := value.producer) and value.fill is None:
        is_idle = op.name == "convert_element_type" and op.inputs[0].dtype == value.dtype
        is_idle |= op.name == "reduce_sum" and op.inputs[0].fill is None  # A sum of ones is a count.
        if not (op.name in _LAYING_OUT or is_idle or padded_at_end(op)):
            break
        if op.name == "reduce_sum":
            sums.append(op)
        value = op.inputs[0]
    return value, sums


def _leaf(value: Value, places: Mapping[Value, int]) -> Any:
    if value.fill is not None:
        return repr(value.fill)
    return places.get(value, value) if value.constant is None else fingerprint.of_array(value.constant)


def _described(value: Value) -> str:
    if value.fill is not None:
        return f"the number {value.fill:g}"
    if value.producer:
        return f"the result of {value.producer}"
    return f"{'an argument' if value.constant is None else 'a constant'} of type {value}"


def _reads(op: Op) -> list[Value]:
    return [*op.inputs, *(result for region in op.regions for result in region.results)]


def _settings(op: Op) -> Any:
    """Of a kernel only the floats count. Its integers are mostly sizes, which are its own business."""
    if is_opaque(op):
        return len(op.inputs), sorted(set(map(repr, _floats(op.params))))
    free = set(_HOLDING_SHAPES)
    if op.name == SCAN and not Scan(op).xs:
        free.remove("length")  # No stack gives this loop its length.
    own = sorted((name, value) for name, value in op.params.items() if name not in free)
    return len(_reads(op)), fingerprint.of_parameter(own)


def _floats(params: Mapping[str, Any]) -> Iterator[float]:
    attributes = [value for _, value in params.get("attributes", ())]
    found = [*params.values(), *attributes]
    for jaxpr in jaxprs_in_params(params):
        for eqn in jaxpr.eqns:
            found += [atom.val for atom in eqn.invars if isinstance(atom, Literal)]
            yield from _floats(eqn.params)
    yield from (float(x) for x in found if isinstance(x, float) or _is_float_scalar(x))


def _is_float_scalar(x: Any) -> bool:
    return getattr(x, "shape", None) == () and hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


def _same_callback(ours: Op, theirs: Op) -> bool:
    return fingerprint.same_callback(ours.params.get("callback"), theirs.params.get("callback"))


def label_changes(labels: FactorLabels, pairs: Mapping[Op, Op]) -> None:
    """Labels the dimensions that change size when only the factor does. That carries it through the kernels."""
    for op in filter(pairs.__contains__, labels.block.walk()):
        tensors = zip((*op.inputs, *op.outputs), (*pairs[op].inputs, *pairs[op].outputs))
        changed = [(x, y) for x, y in tensors if x.shape != y.shape and len(x.shape) == len(y.shape)]
        for x, y in changed:
            dims = [dim for dim, size in enumerate(x.shape) if size != y.shape[dim]]
            if x not in labels.of:
                labels.add(x, dims[0], op)
            if op not in labels.kernels and (along := labels.of.get(x)) and along.ways > 1 and dims != [along.dim]:
                labels.obstacles.setdefault(op, MISPLACED)
        if op in labels.kernels and not changed:
            _label_by_size(labels, op)


def _label_by_size(labels: FactorLabels, kernel: Op) -> None:
    """Both traces padded the rows to one size, so a result has them if a dimension of that size can be theirs."""
    sizes = {x.shape[labels.of[x].dim] for x in kernel.inputs if x in labels.of}
    for result in kernel.outputs:
        for dim, size in enumerate(result.shape):
            if size in sizes and result not in labels.of:
                labels.try_add(result, dim, kernel)
