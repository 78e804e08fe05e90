"""Whatever a library does to each example, a split batch sends nothing."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
import optax
import pytest
from jax import lax, random

import meshpar as mp
from helpers import assert_close, normal, plain

MESH = mp.ProcessMesh.grid(dp=4)
BATCH = normal(8, 6, 6)
KEY = np.array([1, 2], np.uint32)


def ints(x):
    return (3 * abs(x)).astype(np.int32) % 6


def positive(x):
    return x @ x.mT + 6 * jnp.eye(6)


def layer(module, prepare=lambda x: (x,), **options):
    def run(x):
        variables = module.init(KEY, *prepare(jnp.ones((1, 6, 6))), **options)
        return module.apply(variables, *prepare(x), rngs={"dropout": KEY}, **options)

    return run


def each_key(draw):
    return lambda x: jax.vmap(draw)(random.split(KEY, len(x)), x)


def input_gradient(fn):
    return jax.grad(lambda x: jnp.sin(fn(x)).sum())


vmap = jax.vmap
CASES = {
    "order": lambda x: (jnp.sort(x, 1), jnp.argsort(x), jnp.median(x, 1), jnp.quantile(x, 0.3, 2), jnp.partition(x, 2)),
    "searchsorted": lambda x: jnp.searchsorted(jnp.linspace(-1, 1, 9), x),
    "searchsorted in each row": vmap(
        lambda x: [jnp.searchsorted(jnp.sort(x[0]), x, method=m) for m in ("scan", "sort")]
    ),
    "interp and digitize": lambda x: (
        jnp.interp(x, jnp.arange(4.0), jnp.arange(4.0) ** 2),
        jnp.digitize(x, jnp.arange(3.0)),
    ),
    "counting": vmap(
        lambda x: (jnp.bincount(ints(x[0]), length=6), jnp.histogram(x, 4)[0], jnp.unique(ints(x), size=4))
    ),
    "nonzero": vmap(lambda x: (jnp.nonzero(x > 0, size=5), jnp.repeat(x[0], ints(x[1]), total_repeat_length=7))),
    "rearranging": lambda x: (
        jnp.rot90(x, 1, (1, 2)),
        jnp.repeat(x, 2, 1),
        jnp.tril(x),
        jnp.diff(x),
        jnp.roll(x, 2, 1),
    ),
    "repeat along the batch": lambda x: jnp.repeat(x, 3, 0),
    "diagonals": lambda x: (
        jnp.diagonal(x, 1, 1, 2),
        jnp.trace(x, 0, 1, 2),
        vmap(jnp.diag)(x[:, 0]),
        vmap(jnp.kron)(x, x),
    ),
    "padding": lambda x: [jnp.pad(x, ((0, 0), (1, 2), (2, 0)), mode) for mode in ("reflect", "edge", "wrap", "mean")],
    "indexing": lambda x: (
        x[:, ::2, ::-1],
        x[:, jnp.array([1, 4])],
        x.at[:, 1].set(0),
        x.at[:, ::2].add(1),
        x[..., -1],
    ),
    "along an axis": lambda x: (
        jnp.take_along_axis(x, ints(x), 1),
        jnp.put_along_axis(x, ints(x[:, :1]), 1, 1, inplace=False),
    ),
    "by row": input_gradient(lambda x: x[jnp.arange(8), ints(x[:, 0, 0])]),
    "by row and position": input_gradient(lambda x: x[jnp.arange(8)[:, None], jnp.arange(6), ints(x[:, 0])]),
    "by row alone": input_gradient(lambda x: x[jnp.arange(8), :, 2] + x[jnp.arange(8)][:, 0]),
    "set by row": lambda x: x.at[jnp.arange(8), ints(x[:, 0, 0])].set(x[:, 1]),
    "mapped slices": input_gradient(vmap(lambda x: lax.dynamic_slice(x, ints(x[0, :2]), (2, 3)))),
    "bits": lambda x: (jnp.packbits(x > 0, -1), x.view(np.uint8), jnp.frexp(x), jnp.spacing(x)),
    "statistics": lambda x: (
        jnp.nanstd(x, 1),
        jnp.ptp(x, 2),
        jnp.nanargmax(x, 1),
        vmap(jnp.cov)(x),
        jnp.gradient(x, axis=1),
    ),
    "scans": input_gradient(lambda x: jnp.cumprod(x, 1) + lax.associative_scan(jnp.add, x, axis=2) + lax.cummax(x, 1)),
    "signals": vmap(
        lambda x: (jnp.convolve(x[0], x[1]), jsp.signal.convolve2d(x, x[:2, :2]), jsp.signal.fftconvolve(x, x))
    ),
    "transforms": input_gradient(lambda x: jsp.fft.dct(x) + jnp.fft.irfft2(jnp.fft.rfft2(x)) + jnp.fft.fftshift(x, 1)),
    "solve": input_gradient(lambda x: jnp.linalg.solve(positive(x), x) + jnp.linalg.inv(positive(x))),
    "determinant": input_gradient(lambda x: jnp.linalg.slogdet(positive(x))[1]),
    "decompositions": lambda x: (jnp.linalg.pinv(positive(x)), jnp.linalg.eigvalsh(positive(x)), jnp.linalg.qr(x)),
    "cholesky": input_gradient(lambda x: jsp.linalg.cho_solve((jnp.linalg.cholesky(positive(x)), True), x)),
    "special": input_gradient(
        lambda x: jsp.special.logsumexp(jsp.special.gammaln(abs(x) + 1) + jsp.special.log_ndtr(x), 1)
    ),
    "densities": lambda x: (jsp.stats.t.logpdf(x, 3), jsp.stats.gamma.cdf(abs(x), 2), jsp.stats.rankdata(x, axis=1)),
    "coordinates": vmap(lambda x: jsp.ndimage.map_coordinates(x, [x[0], x[1]], 1)),
    "activations": input_gradient(lambda x: jax.nn.glu(jax.nn.standardize(jax.nn.mish(jax.nn.softmax(x))))),
    "attention": input_gradient(lambda x: jax.nn.dot_product_attention(*[x.reshape(8, 6, 2, 3)] * 3, is_causal=True)),
    "resize": input_gradient(lambda x: sum(jax.image.resize(x, (8, 9, 4), m) for m in ("nearest", "linear", "cubic"))),
    "patches": lambda x: lax.conv_general_dilated_patches(x, (3,), (1,), "SAME"),
    "ragged dot": input_gradient(lambda x: lax.ragged_dot(x.reshape(48, 6), BATCH[:3], jnp.array([5, 30, 10]))),
    "scaled dot": lambda x: lax.scaled_dot(jnp.tile(x[:, 0, :4], 8), normal(32, 3)),
    "composite": lax.composite(jnp.sin, "my.sine"),
    "draws": lambda x: [
        x + draw(KEY, shape=x.shape) for draw in (random.normal, random.gumbel, random.bernoulli, random.laplace)
    ],
    "bounded draws": lambda x: (
        x + random.randint(KEY, x.shape, 0, 9),
        x + random.truncated_normal(KEY, -1, 1, x.shape),
    ),
    "categorical": lambda x: (random.categorical(KEY, x), random.permutation(KEY, x, 1, independent=True)),
    "gamma": each_key(lambda key, x: random.dirichlet(key, abs(x) + 1)),
    "a key each": each_key(lambda key, x: (random.permutation(key, x), random.choice(key, x[0], (2,), p=abs(x[1])))),
    "losses": input_gradient(lambda x: optax.softmax_cross_entropy_with_integer_labels(x, ints(x[..., 0]))),
    "ctc": input_gradient(lambda x: optax.ctc_loss(x, 0 * x[..., 0], ints(x[:, 0, :2]) % 5 + 1, 0 * x[:, 0, :2])),
    "dense layers": input_gradient(
        layer(nn.Sequential([nn.Dense(4), nn.GroupNorm(2), nn.Dropout(0.5, deterministic=False)]))
    ),
    "convolutions": input_gradient(
        layer(nn.Sequential([nn.Conv(4, (3,), padding="CIRCULAR"), nn.ConvTranspose(2, (3,), (2,))]))
    ),
    "local convolution": input_gradient(layer(nn.ConvLocal(2, (3,)))),
    "pools": input_gradient(lambda x: nn.max_pool(x, (2,), (2,)) + nn.avg_pool(x, (2,), (2,))),
    "embedding": layer(nn.Embed(6, 4), lambda x: (ints(x),)),
    "self attention": input_gradient(layer(nn.MultiHeadAttention(2, dropout_rate=0.1, deterministic=False))),
    "recurrence": lambda x: layer(nn.RNN(nn.GRUCell(4), reverse=True))(x),
    "ragged recurrence": lambda x: nn.RNN(nn.LSTMCell(3), return_carry=True).init_with_output(
        KEY, x, seq_lengths=ints(x[:, 0, 0])
    )[0],
}


@pytest.mark.parametrize("name", CASES)
def test_split_batch_sends_nothing(name):
    plan = mp.jit(lambda x: CASES[name](x), MESH, specs={"x": ["dp", None, None]}).plan(BATCH)
    assert not plan.collectives


@pytest.mark.parametrize(
    "name", ["searchsorted", "by row alone", "by row and position", "solve", "ragged dot", "composite"]
)
def test_ops_that_are_rewritten_keep_their_values(name):
    step = mp.jit(lambda x: CASES[name](x), MESH, specs={"x": ["dp", None, None]})
    assert_close(step(BATCH), plain(CASES[name], BATCH))


@pytest.mark.parametrize("name", ["adamw", "adafactor", "lamb", "lion", "sm3", "novograd", "rmsprop"])
def test_optimizer_sends_less_than_a_row_and_a_column(name):
    optimizer, weights = getattr(optax, name)(0.1), normal(256, 128)

    def update(weights, gradient, state):
        return optimizer.update(gradient, state, weights)

    step = mp.jit(update, MESH, specs={"weights": ["dp", None], "gradient": ["dp", None]})
    assert step.plan(weights, weights, optimizer.init(weights)).bytes_sent < 4 * (256 + 128)
