"""Split counts in place of axis names, on meshes and on pipeline stages."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import meshpar as mp
from helpers import assert_close, compiled_collectives, normal, plain
from pipeline_models import in_loops

grid = mp.ProcessMesh.grid
X, W = normal(8, 12), normal(12, 4)


@pytest.mark.parametrize(
    ("mesh", "strategy", "seen"),
    [
        (grid(dp=8), ((2, 1), (1, 2)), [["dp.0", None], [None, "dp.1"]]),
        (grid(a=2, b=4), ((4, 1), (1, 1)), [[("a", "b.0"), None], [None, None]]),
    ],
)
def test_counts_take_ranks_slowest_first_and_spare_ranks_repeat(mesh, strategy, seen):
    step = mp.jit(lambda x, w: mp.shard_op(jnp.matmul, strategy=strategy)(x, w), mesh)
    assert_close(step(X, W), plain(jnp.matmul, X, W))
    plan = step.plan(X, W)
    assert [attr.shard_spec for attr in plan.ops[0].inputs] == seen
    assert plan.repeated_flops == 2 * 8 * 12 * 4 / 8


def test_joined_dimensions_share_their_ranks():
    step = mp.jit(lambda x, w: mp.shard_op(jnp.matmul, strategy=((2, 3), (3, 1)))(x, w), grid(dp=6))
    assert_close(step(X, W), plain(jnp.matmul, X, W))
    (matmul,) = step.plan(X, W).ops
    assert [attr.shard_spec for attr in matmul.inputs] == [["dp.0", "dp.1"], ["dp.1", None]]
    assert matmul.outputs[0].partial == ("dp.1",)


def test_counts_survive_grad_and_vmap():
    def fn(x, w):
        matmul = mp.shard_op(jnp.matmul, strategy=((2, 2), (2, 2)))
        return jax.grad(lambda w: jnp.sin(jax.vmap(matmul, (0, None))(x, w)).sum())(w)

    step = mp.jit(fn, grid(dp=8))
    assert_close(step(normal(3, 8, 12), W), plain(fn, normal(3, 8, 12), W))
    assert step.plan(normal(3, 8, 12), W).repeated_flops == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": ((2, 2), (4, 1))}, "dimension 1 of argument 0 2 ways and dimension 0 of argument 1 4 ways"),
        ({"strategy": ((8, 1), (1, 2))}, "splits 16 ways, which does not fit the 8 ranks"),
        ({"strategy": ((1, 3), (3, 1))}, "splits 3 ways, which does not fit the 8 ranks"),
        ({"strategy": ((2,), (1, 1))}, r"has shape \(8, 12\); give one count a dimension"),
        ({"strategy": (2, 1)}, "a positive count for each dimension"),
        ({"strategy": ((2, 1), (1, 1)), "in_specs": (None, None)}, "keep one"),
    ],
)
def test_bad_counts(options, message):
    with pytest.raises(mp.ShardingError, match=rf"test_strategies\.py:\d+.*{message}"):
        mp.jit(lambda x, w: mp.shard_op(jnp.matmul, **options)(x, w), grid(dp=8)).plan(X, W)


def two_stages(first, second, dtype=jnp.float32):
    """With no "first1" among the parameters, the stages share "first0"."""

    def predict(params, batch):
        x = batch.astype(dtype)
        for i in range(2):
            with mp.stage(i):
                x = mp.shard_op(jnp.matmul, strategy=first)(x, params.get(f"first{i}", params["first0"]).astype(dtype))
                x = mp.shard_op(jnp.matmul, strategy=second)(x, params[f"second{i}"].astype(dtype))
        return x

    return predict


def weights(shared):
    names = ["first0", "second0", "second1", *["first1"] * (not shared)]
    return {name: normal(16, 16, seed=i) / 4 for i, name in enumerate(names)}


def check_training(mesh, first, second, rows, shared=False, overlap=1):
    predict, lamb = two_stages(first, second), optax.lamb(0.01, eps=1e-3)

    def train(params, opt_state, batch):
        loss, grads = jax.value_and_grad(lambda params: jnp.square(predict(params, batch)).sum())(params)
        updates, opt_state = lamb.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    params, batch, pipeline = weights(shared), normal(rows, 16), mp.Pipeline(4, overlap=overlap)
    args = params, lamb.init(params), batch
    step = mp.jit(train, mesh, specs={"opt_state": mp.Spread("dp")}, pipeline=pipeline)
    assert_close(step(*args), plain(train, *args), 1e-4)
    assert_close(mp.jit(predict, mesh, pipeline=pipeline)(params, batch), plain(predict, params, batch))
    assert [stage.parameters for stage in step.plan(*args).stages] == [
        ["params/first0", "params/second0"],
        ["params/first0" if shared else "params/first1", "params/second1"],
    ]


@pytest.mark.parametrize(
    ("mesh", "shared", "overlap"), [(grid(pp=2, dp=4), False, 1), (grid(dp=2, pp=2, x=2), True, 2)]
)
def test_counts_are_over_a_stages_ranks(mesh, shared, overlap):
    check_training(mesh, ((4, 1), (1, 1)), ((2, 1), (1, 1)), 32, shared, overlap)


def test_on_32_and_48_devices():
    script = """if True:
        import jax
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 48)
        from test_strategies import check_training, grid
        check_training(grid(pp=2, dp=16), ((16, 1), (1, 1)), ((8, 1), (1, 1)), 128, shared=True, overlap=2)
        check_training(grid(pp=2, dp=24), ((3, 8), (8, 1)), ((24, 1), (1, 1)), 96)
    """
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    finished = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-2000:]


@pytest.mark.parametrize(("microbatches", "overlap"), [(2, 1), (4, 2)])
def test_each_weight_is_cast_once_and_each_gradient_reduced_once(microbatches, overlap):
    predict = two_stages(((4, 1), (1, 1)), ((4, 1), (1, 1)), jnp.float16)
    fn = jax.grad(lambda params, batch: jnp.square(predict(params, batch).astype(np.float32)).mean())
    step = mp.jit(fn, grid(pp=2, dp=4), pipeline=mp.Pipeline(microbatches, overlap=overlap))
    args = weights(False), normal(96, 16)
    assert_close(step(*args), plain(fn, *args), 1e-2)
    reductions = [c for c in compiled_collectives(step, *args) if c.kind == "all-reduce"]
    assert [c.count for c in reductions] == [1] * 4
    # On a CPU, XLA adds casts of its own to float32, so these are counted in the program that it is given.
    text = step.lower(*args).as_text("hlo")
    casts = re.findall(r"= f16\[(?:8,16|16,16)\]\S* convert\(", text)
    accumulated = 2  # a slot for each of a stage's two gradients
    assert len(casts) == 4 + accumulated
    assert not [line for line in in_loops(step.lower(*args).compile().as_text()) if re.search(r"f32\[8,16\]", line)]
