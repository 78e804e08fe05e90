"""One small training run, under any mesh, for the tests of checkpoints and of several processes."""

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp

import meshpar as mp
from pipeline_models import stack_loss, stack_params, token_batch

OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.01, eps=1e-3))
BY_ROWS = {"batch/*": ["dp", ...]}


def init(key):
    params = jax.tree.map(lambda x: jnp.asarray(x) + jax.random.normal(key, x.shape) / 100, stack_params(2))
    return params, OPTIMIZER.init(params)


def train_step(params, opt_state, batch):
    loss, grads = jax.value_and_grad(stack_loss())(params, batch)
    updates, opt_state = OPTIMIZER.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss


def batch_at(number):
    batch = token_batch()
    return {**batch, "tokens": (batch["tokens"] + number) % 12, "key": jax.random.key(number)}


def pipelined(*order):
    """The step and its plan, with 2 devices along each axis. With two processes, the first axis lies between them."""
    specs = {"params/layers/up": ["pp", None, "tp"], "params/layers/*": ["pp", ...], "opt_state": mp.Spread("dp")}
    return _planned(mp.ProcessMesh.grid(**dict.fromkeys(order, 2)), specs, mp.Pipeline(2))


def fsdp():
    return _planned(mp.ProcessMesh.grid(dp=8), {"params": mp.Spread("dp"), "opt_state": mp.Spread("dp")}, None)


def _planned(mesh, specs, pipeline):
    step = mp.jit(train_step, mesh, specs=specs | BY_ROWS, pipeline=pipeline, donate_argnums=(0, 1))
    return step, step.plan(*shapes(), batch_at(0))


def shapes():
    return jax.eval_shape(init, jax.random.key(0))


def run(step, state, numbers, feed=lambda batch: batch):
    losses = []
    for number in numbers:
        *state, loss = step(*state, feed(batch_at(number)))
        losses.append(float(loss))
    return tuple(state), losses


def save(folder, state):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, state)


def restore(folder, shardings):
    like = jax.tree.map(lambda x, to: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to), shapes(), shardings)
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder, like)
