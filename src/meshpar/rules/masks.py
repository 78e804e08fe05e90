"""The ops that padding brings: one adds or drops the padding of a dimension, and one fills it."""

from jax import Array

from meshpar.annotate.trees import on_raw_keys
from meshpar.graph.evaluate import apply, mask
from meshpar.graph.ir import MASK, RESIZE, Op
from meshpar.rules.registry import rule
from meshpar.rules.rule import Local, Rule, every_dim
from meshpar.rules.shapes import moving
from meshpar.spmd.halo import window


@rule(MASK)
def _mask(op: Op) -> Rule:
    dims = every_dim(op.inputs[0])
    return moving(op, [dims, []], [dims], local=_mask_locally)


def _mask_locally(local: Local, x: Array, fill: Array) -> list[Array]:
    return [mask(x, fill, local.op.params["padding"], local.positions)]


@rule(RESIZE)
def _resize(op: Op) -> Rule:
    dims = every_dim(op.inputs[0])
    return moving(
        op, [dims], [dims], exchanged=[op.params["dimension"]], local=_resize_locally, limit=op.params.get("limit")
    )


def _resize_locally(local: Local, x: Array) -> list[Array]:
    dim = local.op.params["dimension"]
    if not (axes := local.axes(dim)):
        return list(apply(local.op, [x]))
    block = local.shape()[dim]
    return [on_raw_keys(lambda x: window(local.device, x, dim, axes, 0, block, block, 0), x)]
