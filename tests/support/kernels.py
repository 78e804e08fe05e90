"""Small Pallas kernels with gradients of their own. Their grids are fixed by the shapes that they are traced at."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

import meshpar as mp


def by_rows(body, *operands):
    """Applies `body` to each row, a row for each step of the grid. The results are shaped as `body` says."""

    def block(x):
        return pl.BlockSpec((1, *x.shape[1:]), lambda i: (i, *[0] * (x.ndim - 1)))

    def kernel(*refs):
        results = jax.tree.leaves(body(*(ref[...] for ref in refs[: len(operands)])))
        for ref, result in zip(refs[len(operands) :], results):
            ref[...] = result

    like = jax.eval_shape(body, *operands)
    specs = {"in_specs": list(map(block, operands)), "out_specs": jax.tree.map(block, like)}
    return pl.pallas_call(kernel, like, grid=len(operands[0]), interpret=True, **specs)(*operands)


@jax.custom_vjp
def fused_softmax(x):
    return by_rows(jax.nn.softmax, x)


def _softmax_gradient(y, dy):
    return (by_rows(lambda y, dy: y * (dy - (y * dy).sum(-1, keepdims=True)), y, dy),)


fused_softmax.defvjp(lambda x: (fused_softmax(x),) * 2, _softmax_gradient)
softmax_by_rows = mp.shard_op(fused_softmax, rule="row _ -> row _")


def norm(x, scale):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1) * scale


@jax.custom_vjp
def fused_norm(x, scale):
    """Its forward kernel leaves a statistic for the backward one, in an order of its own."""
    return _norm_forward(x, scale)[0]


def _norm_forward(x, scale):
    def normalise(x):
        inverse = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1)
        return x * inverse, inverse

    unit, inverse = by_rows(normalise, x)
    return unit * scale, (x, scale, inverse[::-1].ravel())


def _norm_backward(saved, dy):
    x, scale, inverse = saved
    inverse = inverse.reshape(*x.shape[:-1], 1)[::-1]
    dx = by_rows(lambda x, r, d: r * d - x * r**3 * (d * x).mean(-1, keepdims=True), x, inverse, dy * scale)
    return dx, (dy * x * inverse).reshape(-1, len(scale)).sum(0)


fused_norm.defvjp(_norm_forward, _norm_backward)
norm_by_rows = mp.shard_op(fused_norm, rule="row _, _ -> row _")
