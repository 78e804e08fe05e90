"""Transposes beside matmuls are folded into them, and the numbers stay."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import meshpar as mp
from helpers import assert_close, normal, plain

MESH = mp.ProcessMesh.grid(dp=2)


def names(fn, *args):
    step = mp.jit(fn, MESH, specs={"0": ["dp", ...]})
    assert_close(step(*args), plain(fn, *args))
    return [op.name for op in step.plan(*args).ops]


@pytest.mark.parametrize("seed", range(12))
def test_any_transposes_around_any_matmul(seed):
    """All sizes are equal, so that a dimension in the wrong place would still fit."""
    rng = np.random.default_rng(seed)
    batch, summed, *free = rng.integers([0, 1, 1, 1], 3).tolist()
    dims = [rng.permutation(batch + summed + count).tolist() for count in free]
    numbers = [d[:summed] for d in dims], [d[summed : summed + batch] for d in dims]
    orders = [rng.permutation(len(d)).tolist() for d in dims]
    result = list(range(batch + sum(free)))
    swap = result[:batch] + result[batch + free[0] :] + result[batch : batch + free[0]]
    orders.append(swap if seed % 3 else rng.permutation(result).tolist())

    def fn(a, b):
        product = lax.dot_general(a.transpose(orders[0]), b.transpose(orders[1]), numbers, ("highest", "default"))
        return product.transpose(orders[2])

    assert names(fn, *(normal(*[2] * len(d), seed=i) for i, d in enumerate(dims))).count("dot_general") == 1


def test_a_weights_gradient_is_made_the_way_the_weight_lies():
    gradient = jax.grad(lambda x, w, tied: jnp.tanh(x @ w @ tied.T).sum(), (1, 2))
    assert names(gradient, normal(8, 4), normal(4, 6), normal(10, 6)).count("transpose") == 1  # the user's own


def test_a_product_that_is_also_read_as_it_is_keeps_its_transpose():
    assert "transpose" in names(lambda a, b: ((a @ b).T, a @ b), normal(4, 4), normal(4, 4, seed=1))


def test_two_matmuls_do_not_share_a_transpose_of_the_attention_scores():
    """The TPU compiler would store it."""

    def loss(q, k):
        return jnp.sin(jnp.einsum("bqhgd,bkhd->bhgqk", q, k)).sum()

    args = normal(2, 16, 2, 3, 4), normal(2, 16, 2, 4)
    step = mp.jit(jax.grad(loss, (0, 1)), MESH, specs={"0": ["dp", ...]})
    assert_close(step(*args), plain(jax.grad(loss, (0, 1)), *args))
    matmuls = [line for line in step.lower(*args).as_text().splitlines() if "dot_general" in line]
    assert sum("(tensor<1x2x3x16x16xf32>" in line for line in matmuls) == 1
