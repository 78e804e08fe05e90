"""What a pipeline cannot keep is refused with its cause, and `per_microbatch` is the way through."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental import sparse

import meshpar as mp
from helpers import assert_close, normal, plain

grid = mp.ProcessMesh.grid
PARAMS, BATCH = [normal(4, 4, seed=i) for i in range(4)], normal(16, 4)
HERE = r"test_pipeline_refusals\.py:\d+"


def staged(*numbers):
    def loss(params, batch):
        for number, w in zip(numbers, params):
            with mp.stage(number):
                batch = jnp.tanh(batch @ w)
        return batch.mean()

    return loss


def batch_norm(params, batch):
    x = batch @ params[0]
    return jnp.tanh((x - x.mean(0)) / x.std(0) @ params[1]).mean()


def contrastive(params, batch):
    return jax.nn.log_softmax((batch @ params[0]) @ (batch @ params[1]).T).trace()


def balance(params, batch):
    routed = jax.nn.softmax(jnp.tanh(batch @ params[0]) @ params[1])
    return jnp.square(routed.mean(0)).sum()


def root_of_the_mean(params, batch):
    return jnp.sqrt(jnp.square(jnp.tanh(batch @ params[0]) @ params[1]).mean())


def in_a_carry(params, batch):
    def layer(carry, w):
        x, centre = carry
        return (jnp.tanh((x - centre) @ w), x.mean(0)), None

    return lax.scan(layer, (batch @ params[0], jnp.zeros(4)), jnp.stack(params))[0][0].mean()


def in_a_test(params, batch):
    x = batch @ params[0]
    return lax.cond(x.sum() > 0, lambda: jnp.tanh(x @ params[1]), lambda: x).mean()


def shifted_rows(params, batch):
    return jnp.tanh(jnp.roll(batch @ params[0], 1, 0) @ params[1]).mean()


def one_more_row(params, batch):
    return jnp.tanh(jnp.concatenate([jnp.ones((1, 4)), batch]) @ params[0] @ params[1]).mean()


COUPLED = [batch_norm, contrastive, balance, root_of_the_mean, in_a_carry, in_a_test, shifted_rows, one_more_row]


@pytest.mark.parametrize("loss", COUPLED)
def test_coupled_examples_are_refused(loss):
    step = mp.jit(jax.grad(loss), grid(pp=2), pipeline=mp.Pipeline(4))
    with pytest.raises(mp.ShardingError, match=rf"(?s){HERE}.*per_microbatch\(loss_fn, 4\)"):
        step.plan(PARAMS, BATCH)


@pytest.mark.parametrize(
    ("loss", "n"), [(batch_norm, 2), (contrastive, 4), (in_a_carry, 2), (in_a_test, 2), (one_more_row, 2)]
)
def test_per_microbatch_runs_them(loss, n):
    step = mp.jit(
        jax.value_and_grad(mp.per_microbatch(loss, n)),
        grid(pp=2, dp=2),
        specs={"1": ["dp", None]},
        pipeline=mp.Pipeline(2),
    )
    by_hand = jax.value_and_grad(lambda params, batch: sum(loss(params, part) for part in jnp.split(batch, n)) / n)
    assert_close(step(PARAMS, BATCH), plain(by_hand, PARAMS, BATCH), 2e-4)


@pytest.mark.parametrize("key", [jax.random.key(0), jax.random.PRNGKey(0)], ids=["typed", "raw"])
def test_per_microbatch_stacks_aux_and_folds_keys(key):
    def loss(data, scale):
        noise = jax.random.normal(data["key"])
        return scale * data["x"].sum() * data["weight"], noise

    data = {"x": BATCH, "key": key, "weight": 3.0}
    total, noises = mp.per_microbatch(loss, 4, batch="data", reduce="sum", has_aux=True)(data, scale=2.0)
    np.testing.assert_allclose(total, 6 * BATCH.sum(), rtol=1e-5)
    np.testing.assert_allclose(noises, [jax.random.normal(jax.random.fold_in(key, i)) for i in range(4)], rtol=1e-6)


def test_per_microbatch_refuses_state_that_slices_would_garble():
    with pytest.raises(mp.ShardingError, match=r"NNX state.*nnx\.clone"):
        mp.per_microbatch(lambda model, x: model(x).sum(), 2)(nnx.BatchNorm(4, rngs=nnx.Rngs(0)), BATCH)
    layer = nn.Dense(4, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    with pytest.raises(mp.ShardingError, match="FP8 state"):
        mp.per_microbatch(lambda v, x: layer.apply(v, x).sum(), 2)(layer.init(jax.random.key(0), BATCH), BATCH)


def test_the_way_out_for_nnx_state_works():
    def loss(model, x):
        model = nnx.clone(model)
        return model(x).sum(), model.mean[...]

    _, means = mp.per_microbatch(loss, 2, has_aux=True)(nnx.BatchNorm(4, momentum=0.0, rngs=nnx.Rngs(0)), BATCH)
    np.testing.assert_allclose(means, BATCH.reshape(2, 8, 4).mean(1), atol=1e-6)


def second_sweep(params, batch):
    moved = batch + jax.grad(staged(0, 1), 1)(params, batch)
    return jax.grad(staged(0, 1))(params, moved)


def stages_in_a_scan(params, batch):
    def layer(x, _):
        return mp.stage(1)(jnp.matmul)(mp.stage(0)(jnp.matmul)(x, params[0]), params[1]), None

    return lax.scan(layer, batch, length=2)[0]


@pytest.mark.parametrize(
    ("fn", "pipeline", "message"),
    [
        (staged(0, 1, 2, 3), mp.Pipeline(2), f"4 stages.*{HERE}.*holds 2; set virtual_stages=2"),
        (staged(0, 0), mp.Pipeline(2), "1 stages.*pp=2 with virtual_stages=1 holds 2"),
        (staged(0, 1), mp.Pipeline(2, virtual_stages=2), "2 stages.*holds 4; set virtual_stages=1"),
        (staged(0, 1, 3), mp.Pipeline(2, virtual_stages=2), r"stages \[0, 1, 3\], but no stage 2"),
        (staged(1, 0), mp.Pipeline(2), f"{HERE} is in stage 0, but reads .* in stage 1"),
        (second_sweep, mp.Pipeline(2), "one forward sweep and one backward sweep"),
        (jax.grad(jax.checkpoint(staged(0, 1))), mp.Pipeline(2), "jax.checkpoint that spans stages 0 and 1"),
        (stages_in_a_scan, mp.Pipeline(2), "holds ops of stage 0 .* and of stage 1"),
        (lambda params, batch: batch @ params[0], mp.Pipeline(2), "2 stages, but .* only 1 matmuls"),
        (lambda params, batch: params[0] * 2, mp.Pipeline(2), "loop would be empty"),
        (staged(0, 1), mp.Pipeline(2, batch="data"), r"batch='data' is not among .*\['params', 'batch'\]"),
        (staged(0, 1), mp.Pipeline(2, batch=2), "no batch to cut"),
        (mp.per_microbatch(batch_norm, 2), mp.Pipeline(4), "takes 2 slices, but the pipeline runs 4"),
    ],
)
def test_a_pipeline_that_cannot_be_formed(fn, pipeline, message):
    step = mp.jit(fn, grid(pp=2, dp=2), specs={"batch": ["dp", None]}, pipeline=pipeline, donate_argnums=0)
    params = jax.tree.map(jnp.asarray, PARAMS)
    with pytest.raises(mp.ShardingError, match=f"(?s){message}"):
        step(params, BATCH)
    assert not params[0].is_deleted()


def test_a_batch_of_scalars_and_keys():
    step = mp.jit(lambda w, batch: w * batch[0], grid(pp=2), pipeline=mp.Pipeline(2))
    with pytest.raises(mp.ShardingError, match="only scalars and keys"):
        step.plan(BATCH, (1.0, jax.random.key(0)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mp.Pipeline(0), "microbatches is 0"),
        (lambda: mp.Pipeline(2, overlap=1.5), "overlap is 1.5"),
        (lambda: mp.Pipeline(2, schedule="1f1bb"), "did you mean '1f1b'"),
        (lambda: mp.Pipeline(2, batch=None), "batch is None"),
        (lambda: mp.jit(batch_norm, grid(pp=2), pipeline=4), r"give an mp\.Pipeline"),
        (lambda: mp.stage(-1).__enter__(), "numbered with integers from 0"),
        (lambda: mp.per_microbatch(batch_norm, 2, reduce="max"), "'mean' or 'sum'"),
        (lambda: mp.per_microbatch(batch_norm, 3)(PARAMS, BATCH), "16 rows, which 3 slices do not divide"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(mp.ShardingError, match=message) as refusal:
        make()
    assert refusal.match(HERE)


@pytest.mark.parametrize(("n", "dp"), [(2, 2), (2, 4), (4, 2), (4, 4), (8, 4)])
def test_per_microbatch_leaves_the_rows_of_a_slice_to_the_data_axis(n, dp):
    fn = jax.grad(mp.per_microbatch(batch_norm, n))
    step = mp.jit(fn, grid(pp=2, dp=dp), specs={"batch": ["dp", None]}, pipeline=mp.Pipeline(2))
    assert_close(step(PARAMS, normal(32, 4)), plain(fn, PARAMS, normal(32, 4)), 2e-4)
    assert step.plan(PARAMS, normal(32, 4)).repeated_flops == 0


def test_a_leaf_of_one_row_is_not_cut():
    def fn(params, batch):
        return staged(0, 1)(params, batch["x"] * batch["mask"])

    args = PARAMS, {"x": BATCH, "mask": normal(1, 4)}
    assert_close(mp.jit(fn, grid(pp=2), pipeline=mp.Pipeline(2))(*args), plain(fn, *args))


def test_per_microbatch_refuses_to_slice_the_nonzeros_of_a_sparse_batch():
    with pytest.raises(mp.ShardingError, match="holds a BCOO, whose arrays are not its rows"):
        mp.per_microbatch(lambda x: x.sum(), 2)(sparse.BCOO.fromdense(jnp.eye(4)))
