"""What only moves values keeps every bit of them, and what is folded or reordered keeps its meaning."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import meshpar as mp
from helpers import assert_close, compiled_bytes, normal, plain

MESH = mp.ProcessMesh.grid(dp=4, tp=2)
STAGES = mp.ProcessMesh.grid(pp=2, dp=4)

pytestmark = pytest.mark.filterwarnings("ignore:No annotation reaches")


def delicate(dtype, rows=512):
    """Rows of a negative zero, a subnormal number, an infinity and a plain number."""
    real = jnp.finfo(dtype).dtype
    row = np.array([-0.0, jnp.finfo(dtype).smallest_subnormal, np.inf, 1.5], np.float32).astype(real)
    return np.tile(row, (rows, 2)).view(dtype)


def assert_same_bits(got, want):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


LOOKUPS = {
    "gather": lambda table, rows: table[rows],
    "one row": lambda table, rows: table[rows[0]],
    "a fixed row": lambda table, rows: table[300],
    "rearranged": lambda table, rows: jnp.concatenate([table[rows], -jnp.zeros_like(table[:2])]).T,
    "scattered": lambda table, rows: mp.shard_tensor(table[rows], ["dp", None]),
    "in a loop": lambda table, rows: lax.scan(lambda _, i: (table[i], table[i + 1]), table[0], rows),
    "in a branch": lambda table, rows: lax.cond(rows[0] > 0, lambda: table[rows], lambda: table[-rows]),
    "from the host": lambda table, rows: jax.pure_callback(np.asarray, jax.eval_shape(lambda: table), table),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_lookup_keeps_every_bit(name):
    args = delicate(np.float32), np.int32([1, 300, 7, 500])
    assert_same_bits(mp.jit(LOOKUPS[name], MESH, specs={"table": ["dp", None]})(*args), plain(LOOKUPS[name], *args))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float8_e5m2, jnp.complex64])
@pytest.mark.parametrize("name", ["gather", "scattered"])
def test_in_other_types_and_at_no_more_cost(name, dtype):
    args, step = (
        (delicate(dtype), np.int32([1, 300, 7, 500])),
        mp.jit(LOOKUPS[name], MESH, specs={"table": ["dp", None]}),
    )
    assert_same_bits(step(*args), args[0][args[1]])
    assert compiled_bytes(step, *args) == step.plan(*args).bytes_sent


def test_a_sum_of_lookups_is_still_a_sum():
    table, rows = normal(512, 8), np.int32([[1, 300], [7, 500]])
    step = mp.jit(lambda table, rows: (table[rows].sum(1), table[3] - table[400]), MESH, specs={"table": ["dp", None]})
    assert_close(step(table, rows), (table[rows].sum(1), table[3] - table[400]))


def test_a_pipelines_results_keep_every_bit():
    def fn(w, batch):
        chosen = jnp.where(jnp.tanh(batch["x"] @ w) @ w < 9, batch["values"], 1)
        return chosen, chosen[5]

    args = normal(8, 8) / 9, {"x": normal(16, 8), "values": delicate(np.float32, 16)}
    step = mp.jit(fn, STAGES, specs={"batch/*": ["dp", None]}, pipeline=mp.Pipeline(2))
    assert_same_bits(step(*args), plain(fn, *args))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x * jnp.full(x.shape, 28), x * jnp.full(x.shape, 0.29 * 100).astype(np.int32)),
        lambda x: (x + jnp.full(x.shape, 1e-60).astype(bool), x + jnp.full(x.shape, True)),
        lambda x: lax.dynamic_slice(x, [jnp.asarray(3 - 1e-9).astype(np.int32)], [4]),
    ],
)
def test_a_literal_is_folded_in_its_own_type(fn):
    x = np.arange(8, dtype=np.int32)
    assert_close(mp.jit(fn, MESH, specs={"x": ["dp"]})(x), plain(fn, x))


def through_a_reference(w, batch):
    total = jax.new_ref(jnp.zeros(8))
    total[...] += jnp.tanh(batch @ w).sum(0)
    total[0] *= 2
    return total[...], (batch @ w @ w).sum()


def gradients_into_a_reference(w, batch):
    def loss(w):
        return lax.scan(lambda x, _: (jnp.tanh(x @ w), None), batch @ w, length=2)[0].sum()

    total = jax.new_ref(jnp.ones_like(w))
    jax.vjp(loss, w)[1].with_refs(total)(jnp.float32(1))
    return jax.freeze(total)


def activations_in_a_reference(w, batch):
    x = jax.new_ref(batch @ w)
    x[:, 0] = jnp.ones(len(batch))
    return (x[...] @ w).sum()


@pytest.mark.parametrize("fn", [through_a_reference, gradients_into_a_reference, activations_in_a_reference])
def test_a_reference_in_a_pipeline(fn):
    args = normal(8, 8) / 3, normal(16, 8)
    step = mp.jit(fn, STAGES, specs={"batch": ["dp", None]}, pipeline=mp.Pipeline(2))
    assert_close(step(*args), plain(fn, *args))


def test_ordered_callbacks_keep_their_order_in_a_pipeline():
    seen = []

    def fn(w, batch):
        io_callback(seen.append, None, (batch @ w @ w).sum(), ordered=True)
        return io_callback(lambda: np.int32(len(seen)), jax.ShapeDtypeStruct((), np.int32), ordered=True)

    assert mp.jit(fn, STAGES, specs={"batch": ["dp", None]}, pipeline=mp.Pipeline(2))(normal(8, 8), normal(16, 8)) == 1


def one_row_model(weights, batch):
    x = batch[0]
    for w in weights:
        h = (x @ w).reshape(1, 6, 2, 4)
        x = x + jax.nn.dot_product_attention(h, h, h).reshape(x.shape)
    return x


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
@pytest.mark.parametrize("trains", [False, True])
def test_a_pipeline_over_one_row(trains, schedule):
    def train(weights, batch):
        value, grads = jax.value_and_grad(lambda ws: jnp.sqrt(one_row_model(ws, batch).var()))(weights)
        return value, [w - g @ g.T for w, g in zip(weights, grads)]

    fn, args = train if trains else one_row_model, ([normal(8, 8, seed=i) / 3 for i in range(2)], normal(1, 6, 8))
    mesh, pipeline = mp.ProcessMesh.grid(pp=2, tp=2), mp.Pipeline(1, schedule=schedule)
    step = mp.jit(fn, mesh, specs={"weights/*": [None, "tp"]}, pipeline=pipeline)
    assert_close(step(*args), plain(fn, *args), 1e-4)
    assert [stage.parameters for stage in step.plan(*args).stages] == [["weights/0"], ["weights/1"]]
