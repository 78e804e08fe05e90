"""`Spread`: ZeRO-1 and FSDP in one line."""

import math

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import meshpar as mp
from helpers import assert_close, bytes_on_a_device, compiled_bytes, normal, plain

MESH = mp.ProcessMesh.grid(dp=8)
BATCH = {"x": ["dp", None]}
ZERO = {**BATCH, "opt_state": mp.Spread("dp")}
FSDP = {**ZERO, "params": mp.Spread("dp")}
X = normal(512, 32)
LAYERS = [
    {"up": normal(32, 64, seed=i) / 8, "bias": normal(64, seed=i), "down": normal(64, 32, seed=i) / 8} for i in range(2)
]
WEIGHT_BYTES = sum(leaf.nbytes for leaf in jax.tree.leaves(LAYERS))
ONE_PASS = WEIGHT_BYTES * 7 / 8
"""A gather of every weight, or a reduce-scatter of every gradient."""

ADAM = optax.adam(1e-2, eps=1e-4)
OPTIMIZERS = {
    "sgd": optax.sgd(0.1),
    "momentum": optax.sgd(0.1, 0.9, nesterov=True),
    "clipped adamw": optax.chain(
        optax.clip_by_global_norm(0.1), optax.adamw(optax.linear_schedule(0.01, 0, 9), eps=1e-4)
    ),
    "lamb": optax.lamb(1e-2, eps=1e-4),
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=8),
    "sm3": optax.sm3(1e-2),
    "muon": optax.contrib.muon(1e-2, eps=1e-4),
    "schedule free": optax.contrib.schedule_free_adamw(1e-2, eps=1e-4),
    "multi steps": optax.MultiSteps(ADAM, 2),
    "if finite": optax.apply_if_finite(ADAM, 3),
    "injected": optax.inject_hyperparams(optax.adam)(1e-2, eps=1e-4),
    "masked": optax.masked(ADAM, lambda params: jax.tree.map(lambda p: p.ndim > 1, params)),
}


def layer(x, p):
    return x + jnp.tanh(x @ p["up"] + p["bias"]) @ p["down"], None


def loss(params, x):
    if isinstance(params, dict):
        return jnp.square(lax.scan(layer, x, params)[0]).mean()
    for p in params:
        x, _ = layer(x, p)
    return jnp.square(x).mean()


def trainer(tx):
    def train(params, opt_state, x):
        updates, opt_state = tx.update(jax.grad(loss)(params, x), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    return train


def trained(specs, tx=ADAM, params=LAYERS, mesh=MESH):
    """The plan, and the state after two steps, which is checked against one device's."""
    train, want = trainer(tx), (params, jax.jit(tx.init)(params))
    step = mp.jit(train, mesh, specs=specs, donate_argnums=(0, 1))
    plan = step.plan(*want, X)
    state = plan.place(*want)
    for _ in range(2):
        state, want = step(*state, X), plain(train, *want, X)
    assert_close(state, want, 1e-3)
    assert compiled_bytes(step, *state, X) == pytest.approx(plan.bytes_sent, rel=0.02)
    return plan, *state


def share_held(tree):
    leaves = [leaf for leaf in jax.tree.leaves(tree) if leaf.size > 3]
    return bytes_on_a_device(leaves) / sum(leaf.nbytes for leaf in leaves) if leaves else None


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_zero_stores_an_eighth_and_sends_no_more_than_data_parallelism(name):
    plan, params, opt_state = trained(ZERO, OPTIMIZERS[name])
    assert (share_held(params), share_held(opt_state)) == (1, None if name == "sgd" else 1 / 8)
    assert plan.bytes_sent <= {"muon": 3}.get(name, 2.1) * ONE_PASS


@pytest.mark.parametrize("name", ["sgd", "clipped adamw", "adafactor"])
def test_fsdp_stores_an_eighth_of_everything(name):
    plan, *state = trained(FSDP, OPTIMIZERS[name])
    assert share_held(state) == 1 / 8
    assert plan.bytes_sent <= 3 * ONE_PASS and plan.repeated_flops == 0


def test_regather_trades_traffic_for_memory():
    kept, again = (trained({**ZERO, "params": mp.Spread("dp", regather=choice)})[0] for choice in (False, True))
    assert kept.bytes_sent == 2 * ONE_PASS < again.bytes_sent <= 3 * ONE_PASS
    assert again.peak_memory < kept.peak_memory


def test_small_and_indivisible_leaves_stay_whole():
    params = {"large": normal(3, 64), "small": normal(8), "odd": normal(63, 5)}
    step = mp.jit(lambda p: jax.tree.map(jnp.sin, p), MESH, specs={"p": mp.Spread("dp", min_bytes=64)})
    stored = {name: attr.shard_spec for name, attr in step.plan(params).inputs[0].items()}
    assert stored == {"large": [None, "dp"], "small": [None], "odd": [None, None]}


def test_a_spread_adds_to_tensor_parallelism():
    mesh, tp = mp.ProcessMesh.grid(dp=4, tp=2), {"params/*/up": [None, "tp"], "params/*/down": ["tp", None]}
    plan, *state = trained({**FSDP, **tp}, mesh=mesh)
    without = mp.jit(trainer(ADAM), mesh, specs={**BATCH, **tp}).plan(*jax.device_get(state), X)
    assert share_held(state) == 1 / 8
    assert plan.bytes_sent <= without.bytes_sent and plan.repeated_flops == 0


def test_a_spread_over_two_axes():
    specs = {"x": [("a", "b"), None], "opt_state": mp.Spread("a", "b")}
    plan, _, opt_state = trained(specs, mesh=mp.ProcessMesh.grid(a=2, b=4))
    assert (share_held(opt_state), plan.bytes_sent) == (1 / 8, 2 * ONE_PASS)


def test_scanned_layers_are_gathered_one_at_a_time():
    plan, *state = trained(FSDP, params=jax.tree.map(lambda *xs: jnp.stack(xs * 4), *LAYERS))
    assert share_held(state) == 1 / 8
    assert {c.count for c in plan.collectives if c.kind == "all-gather"} == {8}
    assert plan.bytes_sent <= 3 * 4 * ONE_PASS


def test_the_gradient_of_a_bare_weight_stays_spread():
    gradient, w, x = jax.grad(lambda w, x: jnp.tanh(x @ w).sum()), normal(64, 64), normal(512, 64)
    step = mp.jit(gradient, MESH, specs={"w": mp.Spread("dp"), "x": ["dp", None]})
    assert_close(step(w, x), plain(gradient, w, x))
    assert bytes_on_a_device(step(w, x)) == w.nbytes / 8
    assert step.plan(w, x).bytes_sent == 2 * w.nbytes * 7 / 8


@pytest.mark.parametrize(
    "tx", [optax.lbfgs(0.1, 8, linesearch=None), optax.contrib.prodigy()], ids=["lbfgs", "prodigy"]
)
def test_inner_products_send_only_scalars(tx):
    def update(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = {"w": normal(64, 64), "odd": normal(3, 64), "b": normal(64)}
    step, plain_step = mp.jit(update, MESH, specs={"*": mp.Spread("dp")}), jax.jit(update)
    got = want = params, tx.init(params)
    for _ in range(3):
        got, want = step(*got, got[0]), plain_step(*want, want[0])
    assert_close(got, want, 1e-4)
    assert all(math.prod(collective.shape) <= 8 for collective in step.plan(*got, params).collectives)


def test_a_spread_alone_splits_no_matmul():
    step = mp.jit(trainer(ADAM), MESH, specs={"opt_state": mp.Spread("dp")})
    with pytest.warns(UserWarning, match="No annotation reaches mesh axis 'dp'"):
        plan = step.plan(LAYERS, ADAM.init(LAYERS), X)
    assert not any(any(a.shard_spec) for op in plan.ops if op.name == "dot_general" for a in op.inputs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mp.Spread(), "one or more distinct axis names"),
        (lambda: mp.Spread(["dp"]), "one or more distinct axis names"),
        (lambda: mp.Spread("dp", "dp"), "one or more distinct axis names"),
        (lambda: mp.Spread("dp", min_bytes=-1), "min_bytes is -1"),
        (lambda: mp.Spread("dp", regather="yes"), "regather is 'yes'"),
        (lambda: mp.Spread("fsdp"), "no axis 'fsdp'"),
    ],
)
def test_a_bad_spread_is_refused(make, message):
    with pytest.raises(mp.ShardingError, match=rf"test_spread.py:\d+.*{message}"):
        mp.jit(lambda x: x, MESH, specs={"x": make()}).plan(X)
