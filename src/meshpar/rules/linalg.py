"""Decompositions, solves and Fourier transforms: split along their batch dimensions."""

from meshpar.graph.ir import Op
from meshpar.rules.padded import on_zeros
from meshpar.rules.registry import rule
from meshpar.rules.rule import Rule, every_dim, leading_dims, make_rule

_ON_MATRICES = """
    cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
    symmetric_product tridiagonal
"""
_ON_VECTORS = ("lu_pivots_to_permutation", "tridiagonal_solve")


def _batched(op: Op, core: int) -> Rule:
    count = len(op.inputs[0].shape) - core
    return make_rule(
        op,
        leading_dims(op.inputs, count),
        leading_dims(op.outputs, count),
        padded=None if op.name == "fft" else on_zeros,
    )


@rule(*_ON_MATRICES.split(), *_ON_VECTORS)
def _decomposition(op: Op) -> Rule:
    return _batched(op, 1 if op.name in _ON_VECTORS else 2)


@rule("triangular_solve")
def _triangular_solve(op: Op) -> Rule:
    matrix, sides = leading_dims(op.inputs, len(op.inputs[0].shape) - 2)
    if len(sides) == len(matrix):  # Each right-hand side is solved alone.
        sides[-1 if op.params["left_side"] else -2] = -1
    return make_rule(op, [matrix, sides], [sides])


@rule("fft")
def _fft(op: Op) -> Rule:
    """A transformed dimension keeps its class, so that an axis on it reaches the ops beyond."""
    first = len(op.inputs[0].shape) - len(op.params["fft_lengths"])
    dims, transformed = every_dim(op.inputs[0]), range(first, len(op.inputs[0].shape))
    result = [dim if size == op.inputs[0].shape[dim] else None for dim, size in enumerate(op.outputs[0].shape)]
    return make_rule(op, [dims], [result], replicated=transformed)
