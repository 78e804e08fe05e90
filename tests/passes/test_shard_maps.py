"""A user's `shard_map` is counted, and runs in a pipeline wherever its body keeps examples apart."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax

import meshpar as mp
from helpers import assert_close, compiled_bytes, normal, shaped
from kernels import fused_softmax, softmax_by_rows

MESH = mp.ProcessMesh.grid(pp=2, dp=2, tp=2)
WEIGHTS, BATCH = [normal(8, 8, seed=i) / 3 for i in range(4)], normal(16, 8)


def mapped(body, in_specs=P("dp"), out_specs=P("dp"), **options):  # noqa: B008
    return jax.shard_map(body, mesh=MESH.to_jax(), in_specs=in_specs, out_specs=out_specs, **options)


def pipelined(fn, microbatches=2, **options):
    return mp.jit(fn, MESH, specs={"1": ["dp", None]}, pipeline=mp.Pipeline(microbatches, **options))


def training(layer):
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(layer(x @ w, w))
        return jnp.square(x).mean()

    return jax.value_and_grad(loss)


BY_COLUMN, RING = P("dp", "tp"), [(0, 1)]
LAYERS = {
    "plain ops": (lambda x, w: jax.nn.softmax(x), (P("dp"), P()), P("dp")),
    "psum": (lambda x, w: lax.psum(jnp.sin(x) @ w, "tp"), (BY_COLUMN, P("tp")), P("dp")),
    "psum_scatter": (
        lambda x, w: lax.psum_scatter(x @ w, "tp", scatter_dimension=1, tiled=True),
        (BY_COLUMN, P("tp")),
        BY_COLUMN,
    ),
    "gathered weight": (lambda x, w: x @ lax.all_gather(w, "dp", tiled=True), (P("dp"), BY_COLUMN), BY_COLUMN),
    "ppermute": (lambda x, w: x + lax.ppermute(jnp.sin(x), "tp", RING), (BY_COLUMN, P()), BY_COLUMN),
    "axis_index": (lambda x, w: jnp.sin(x * lax.axis_index("dp")), (BY_COLUMN, P()), BY_COLUMN),
    "all_to_all": (
        lambda x, w: lax.all_to_all(x.reshape(-1, 2, 2), "tp", 1, 2, tiled=True).reshape(x.shape),
        (BY_COLUMN, P()),
        BY_COLUMN,
    ),
    "kernel with a rule": (lambda x, w: softmax_by_rows(x), (BY_COLUMN, P()), BY_COLUMN),
}


@pytest.mark.filterwarnings("ignore:No annotation reaches")
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_a_body_that_keeps_examples_apart_is_pipelined(name, check_vma):
    fn = training(mapped(*LAYERS[name], check_vma=check_vma and name != "kernel with a rule"))
    assert_close(pipelined(fn)(WEIGHTS, BATCH), jax.jit(fn)(WEIGHTS, BATCH), 1e-4)


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
@pytest.mark.parametrize("around", [jax.checkpoint, lambda layer: layer], ids=["checkpoint", "residuals"])
def test_in_a_scan_over_layers(around, schedule):
    layer = around(mapped(*LAYERS["psum"], check_vma=False))
    fn = jax.grad(lambda ws, x: jnp.square(lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0]).mean())
    args = jnp.stack(WEIGHTS), BATCH
    assert_close(pipelined(fn, schedule=schedule)(*args), jax.jit(fn)(*args), 1e-4)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_whole_step_in_one_shard_map_is_cut_into_stages(check_vma):
    def step(weights, x):
        def loss(weights):
            y = x
            for w in weights:
                y = jnp.tanh(y @ lax.all_gather(w, "tp", tiled=True))
            return lax.psum(jnp.where(x > 0, y, 0).sum(), "dp") / lax.psum((x > 0).sum(), "dp")

        value, grads = jax.value_and_grad(lambda weights: lax.pmean(loss(weights), "tp"))(weights)
        return value, [w - jnp.tanh(lax.pmean(g, "dp")) for w, g in zip(weights, grads)]

    fn = mapped(step, (P("tp"), P("dp")), (P(), P("tp")), check_vma=check_vma)
    step = pipelined(fn)
    assert_close(step(WEIGHTS, BATCH), jax.jit(fn)(WEIGHTS, BATCH), 1e-4)
    assert [stage.parameters for stage in step.plan(WEIGHTS, BATCH).stages] == [
        ["weights/0", "weights/1"],
        ["weights/2", "weights/3"],
    ]
    assert {c.count for c in step.plan(WEIGHTS, BATCH).collectives if "pp" not in c.axes} == {1}


@pytest.mark.filterwarnings("ignore:No annotation reaches")
@pytest.mark.parametrize(
    ("layer", "microbatches", "message"),
    [
        (mapped(lambda x: x - x.mean(0)), 2, r"reduce_sum at test_shard_maps.py:\d+ combines the examples"),
        (mapped(fused_softmax, check_vma=False), 2, r"pallas_call at kernels.py:\d+ cannot run a micro.*rule="),
        (mapped(jnp.sin, P("dp", "pp"), P("dp", "pp")), 2, r"test_shard_maps.py:\d+ runs in one stage.*'pp'"),
        (mapped(jnp.sin, P(("dp", "tp")), P(("dp", "tp"))), 8, "padding along a dimension of size 16.* 32"),
    ],
)
def test_what_cannot_be_pipelined_is_refused_with_its_reason(layer, microbatches, message):
    with pytest.raises(mp.ShardingError, match=message):
        pipelined(training(lambda x, w: layer(x)), microbatches).plan(WEIGHTS, BATCH)


def test_work_and_memory_are_those_of_the_bare_ops():
    def attend(q):
        return jax.nn.dot_product_attention(q, q, q)

    rows = P(("pp", "dp", "tp"))
    bare, inside = (
        mp.jit(fn, MESH, specs={"0": rows}).plan(shaped(8, 2048, 4, 64)) for fn in (attend, mapped(attend, rows, rows))
    )
    assert inside.flops == bare.flops == 4 * 2048**2 * 4 * 64
    assert inside.repeated_flops == 0
    assert inside.peak_memory == pytest.approx(bare.peak_memory, rel=0.05)


@pytest.mark.filterwarnings("ignore:No annotation reaches")
def test_an_axis_that_no_spec_names_repeats_the_work():
    plan = mp.jit(mapped(jnp.matmul, (P("dp"), P())), MESH).plan(BATCH, WEIGHTS[0])
    assert (plan.flops, plan.repeated_flops) == (2 * 8 * 8 * 8, 2 * 8 * 8 * 8 * 3 / 4)


def test_axes_that_it_leaves_automatic_are_planned_inside():
    fn = jax.grad(
        lambda w, x: mapped(*LAYERS["psum"][:1], (P(None, "tp"), P("tp")), P(), axis_names={"tp"})(x, w).var()
    )
    step = mp.jit(fn, MESH, specs={"x": [("pp", "dp"), ...]})
    assert_close(step(WEIGHTS[0], BATCH), jax.jit(fn)(WEIGHTS[0], BATCH))
    assert step.plan(WEIGHTS[0], BATCH).repeated_flops == 0
    assert step.plan(WEIGHTS[0], BATCH).bytes_sent == pytest.approx(compiled_bytes(step, WEIGHTS[0], BATCH), rel=0.02)


@pytest.mark.filterwarnings("ignore:No annotation reaches")
def test_verify_steps_through_it():
    assert mp.verify(pipelined(training(mapped(*LAYERS["ppermute"]))), WEIGHTS, BATCH) is None


class Mine(Exception):
    pass


def refuse(x):
    raise Mine(f"my shard_map does not like the mesh {MESH.to_jax()}")


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda x: mapped(jnp.sin)(x) @ x, TypeError, "contracting dimensions"),
        (lambda x: mapped(jnp.sin)(x[:3]), ValueError, "not evenly divisible"),
        (lambda x: lax.with_sharding_constraint(mapped(jnp.sin)(x), P("dp"))[0, 0, 0], IndexError, "Too many"),
        (mapped(refuse), Mine, "my shard_map"),
    ],
)
def test_the_users_own_error_comes_through(fn, error, message):
    with pytest.raises(error, match=message) as raised:
        mp.jit(fn, MESH).plan(BATCH)
    assert not isinstance(raised.value, mp.ShardingError)
