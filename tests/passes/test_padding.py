"""Sizes that the axes do not divide: how they are stored, pipelined and shown. test_rules.py has each op."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax import lax

import meshpar as mp
from helpers import assert_close, bytes_on_a_device, compiled_bytes, normal, plain, shaped
from kernels import fused_norm
from meshpar.layout.extent import Extent
from poison import poisoned_padding

grid = mp.ProcessMesh.grid
ADAM = optax.adam(0.01, eps=0.1)
SPECS = {"params/embed": ["tp", None], "batch": ["dp", None]}
PARAMS = {"embed": normal(101, 8), "w": normal(8, 8)}
TOKENS = np.arange(7 * 6, dtype=np.int32).reshape(7, 6) * 5 % 101


def language_model(params, batch):
    hidden = mp.shard_tensor(jnp.tanh(params["embed"][batch] @ params["w"]), ["dp", ...], name="hidden")
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ params["embed"].T, batch).mean()


def train(params, state, batch):
    loss, gradients = jax.value_and_grad(language_model)(params, batch)
    updates, state = ADAM.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


def checked(fn, mesh, specs, *args, **options):
    step = mp.jit(fn, mesh, specs=specs, **options)
    with poisoned_padding():
        assert_close(step(*args), plain(fn, *args), 1e-4)
    return step.plan(*args)


def test_extents_number_their_rows():
    flat = Extent.product([Extent.padded(2, 3), Extent.whole(2), Extent.padded(3, 4)])
    numbers, is_row = flat.read(np.arange(flat.size))
    assert (flat.rows, flat.size, list(numbers[is_row])) == (12, 24, list(range(12)))
    assert [flat.position(number) for number in range(12)] == list(np.flatnonzero(is_row))
    assert flat.factored([2, 6]) == [Extent.padded(2, 3), Extent.product([Extent.whole(2), Extent.padded(3, 4)])]
    assert Extent.padded(15, 16).factored([5, 3]) is None


def test_odd_state_stays_split_is_donated_and_goes_through_orbax(tmp_path):
    step = mp.jit(train, grid(dp=2, tp=4), specs=SPECS, donate_argnums=(0, 1))
    args = PARAMS, ADAM.init(PARAMS), TOKENS
    plan, first = step.plan(*args), plain(train, *args)
    old = plan.place(*args)
    *state, _ = step(*old)
    assert old[0]["embed"].is_deleted()
    assert bytes_on_a_device([state[0]["embed"], state[1][0].mu["embed"]]) == 2 * 101 * 8
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", jax.tree.map(ocp.utils.to_shape_dtype_struct, state))
    assert_close(step(*restored, TOKENS), plain(train, *first[:2], TOKENS), 1e-4)


def test_odd_state_costs_an_all_to_all_of_the_weight_and_of_its_gradient():
    def sent(words):
        params = {"embed": shaped(words, 64), "w": shaped(64, 64)}
        args = params, jax.eval_shape(ADAM.init, params), shaped(8, 512, dtype=np.int32)
        return compiled_bytes(mp.jit(train, grid(dp=2, tp=4), specs=SPECS), *args)

    assert sent(1001) <= sent(1004) + 2 * 1004 * 64


def test_an_odd_vocabulary_holds_no_second_copy_of_the_logits():
    def held(words):
        step = mp.jit(jax.grad(language_model), grid(dp=1, tp=8), specs=SPECS)
        lowered = step.lower({"embed": shaped(words, 16), "w": shaped(16, 16)}, shaped(8, 512, dtype=np.int32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert held(5001) <= 1.1 * held(5008)


def test_new_odd_state_is_born_split():
    state = mp.jit(ADAM.init, grid(tp=8), specs={"0/embed": ["tp", None]})(PARAMS)
    assert bytes_on_a_device(state[0].nu["embed"]) == 101 * 4


def test_the_plan_shows_true_shapes_and_the_waste():
    plan = mp.jit(language_model, grid(dp=2, tp=4), specs=SPECS).plan(PARAMS, TOKENS)
    assert plan.tensors["hidden"].shape == (7, 6, 8)
    assert re.search(r"pads 7 to 8, 101 to 104 rows, which wastes .*, 1\d\.\d% of its matmuls", str(plan))
    assert "7 to 8, 101 to 104" in plan.to_html()
    assert "Dim 0 is padded from 7 to 8" in plan.why("hidden")
    assert re.search(
        r"'tp' splits dim 1 where it is stored:\s+.*puts it on dim 0, of size 101", plan.why("params/embed")
    )
    assert "pads" not in str(mp.jit(language_model, grid(dp=1, tp=1), specs=SPECS).plan(PARAMS, TOKENS))


def test_an_odd_array_is_placed_outside_a_step():
    x = mp.shard_tensor(jnp.ones((6, 5)), [("dp", "tp"), None], mesh=grid(dp=2, tp=4))
    assert x.sharding.spec == jax.P("dp", None)


def test_odd_results_and_split_counts():
    matmul = mp.shard_op(jnp.matmul, strategy=((2, 1), (1, 4)))
    plan = checked(lambda x, w: matmul(x, w), grid(x=8), None, normal(5, 3), normal(3, 7))
    assert plan.repeated_flops == 0
    step = mp.jit(lambda w: jnp.outer(w[:5], w), grid(x=8), out_specs=["x", None])
    assert bytes_on_a_device(step(normal(16))) == 5 * 2 * 4


def test_a_sum_over_a_flattened_padded_dimension_sends_only_totals():
    def fn(x, w):
        return jax.nn.softmax(x.reshape(-1, 5) @ w, 0).max(0)

    assert 0 < checked(fn, grid(x=8), {"x": [None, "x", None]}, normal(3, 999, 5), normal(5, 4)).bytes_sent < 100


def test_a_linear_recurrence_sends_less_than_its_input():
    def scanned(a, b):
        return lax.associative_scan(lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1]), (jnp.tanh(a), b))[1]

    plan = checked(scanned, grid(x=4), {"[ab]": ["x", None]}, normal(96, 512), normal(96, 512, seed=1))
    assert plan.bytes_sent < 96 * 512 * 4 / 4


def test_top_k_never_picks_padding():
    x = np.float32([[-np.inf] * 9, [-np.nan] * 9, [-np.nan, -np.inf, 1, np.nan, -0.0, 0, -np.nan, -1, 1]])
    checked(lambda x: lax.top_k(x, 2), grid(x=4), {"x": [None, "x"]}, x)


@pytest.mark.parametrize("rows", [3, 13])
def test_the_gradient_of_a_kernel_leaves_padding_out(rows):
    def scaled(x, w):
        """Its derivative is NaN at zero."""
        return fused_norm(x / jnp.linalg.norm(x, axis=1, keepdims=True) @ w, w[0])

    def loss(w, x):
        return jnp.sin(mp.shard_op(scaled, rule="row _, _ _ -> row _")(x, w)).sum()

    assert checked(jax.grad(loss), grid(x=4), {"1": ["x", None]}, normal(8, 8), normal(rows, 8)).repeated_flops == 0


def test_a_kernel_that_holds_its_size_runs_whole_and_says_so():
    kernel = mp.shard_op(lambda x: fused_norm(x, jnp.ones(8)).reshape(13, 8), rule="row _ -> row _")
    with pytest.warns(mp.ShardingWarning, match=r"test_padding\.py:\d+ runs on replicated.*dimension of size 13"):
        checked(lambda x: kernel(x), grid(x=8), {"x": ["x", None]}, normal(13, 8))


def stacked(stack, batch):
    return jnp.square(lax.scan(lambda x, w: (jnp.tanh(x @ w), None), batch, stack)[0]).mean()


@pytest.mark.parametrize(("layers", "virtual", "split"), [(7, 1, [2, 2, 2, 1]), (9, 2, [1, 2, 1, 1, 1, 1, 1, 1])])
def test_a_stack_that_the_stages_do_not_divide(layers, virtual, split):
    args, pipeline = (normal(layers, 8, 8) / 3, normal(8, 8)), mp.Pipeline(4, virtual_stages=virtual)
    plan = checked(jax.grad(stacked), grid(pp=4), {"0": ["pp", ...]}, *args, pipeline=pipeline)
    assert [round(stage.flops / plan.stages[-1].flops) for stage in plan.stages] == split
    assert bytes_on_a_device(plan.place(*args)[0]) == layers * 8 * 8


def test_fewer_layers_than_stages():
    step = mp.jit(stacked, grid(pp=4), specs={"stack": ["pp", ...]}, pipeline=mp.Pipeline(4))
    with pytest.raises(mp.ShardingError, match="has 4 stages, but the forward pass has only 3 matmuls or layers"):
        step.plan(normal(3, 8, 8), normal(8, 8))


@pytest.mark.parametrize("rows", [1, 2, 7])
def test_a_batch_that_the_microbatches_do_not_divide(rows):
    args = PARAMS, ADAM.init(PARAMS), TOKENS[:rows]
    checked(train, grid(pp=2, dp=2, tp=2), SPECS, *args, pipeline=mp.Pipeline(3))


def test_slices_that_stand_alone_are_padded_each():
    def centred(w, batch):
        hidden = batch @ w
        return jnp.square(jnp.tanh(hidden - hidden.mean(0)) @ w).mean()

    fn, specs = jax.grad(mp.per_microbatch(centred, 2)), {"1": ["dp", None]}
    checked(fn, grid(pp=2, dp=2), specs, normal(8, 8), normal(6, 8), pipeline=mp.Pipeline(2))


def test_a_sort_along_a_padded_batch_is_named_in_the_refusal():
    step = mp.jit(lambda w, batch: (jnp.sort(batch @ w, 0) @ w).sum(), grid(pp=2), pipeline=mp.Pipeline(2))
    with pytest.raises(mp.ShardingError, match=r"sort at test_padding\.py:\d+ orders, counts or picks"):
        step.plan(normal(8, 8), normal(5, 8))


def test_padding_inside_a_shard_map():
    def body(x):
        return lax.all_gather(jax.nn.softmax(x, 1), "dp", axis=1, tiled=True).min(1)

    fn = jax.shard_map(body, in_specs=jax.P("dp"), out_specs=jax.P(), axis_names={"dp"}, check_vma=False)
    x, step = normal(10, 7), mp.jit(lambda x: fn(x), grid(dp=2, tp=4), specs={"x": ["dp", "tp"]})
    with poisoned_padding():
        assert_close(step(x), jax.nn.softmax(x, 1).reshape(2, 5, 7).min((0, 2)))
    assert "pads 7 to 8" in str(step.plan(x))


def test_a_map_over_odd_rows_is_shared_out():
    def loss(w, rows):
        return lax.map(lambda row: jnp.log(jnp.abs(row @ w)), rows).sum()

    assert checked(jax.grad(loss), grid(x=4), {"1": ["x", None]}, normal(7, 7), normal(13, 7)).repeated_flops == 0


def test_shards_are_not_traded_between_microbatches():
    """The batch may arrive split on the very digit that the microbatches take."""

    def forward(w, x):
        x = mp.shard_tensor(jnp.cumsum(x, 2), [None, None, mp.ANY]) @ w
        return mp.shard_tensor(jnp.sin(x), ["b", mp.ANY, None])

    mesh, args = mp.ProcessMesh.grid(a=2, b=2), (normal(9, 9), normal(8, 15, 9))
    step = mp.jit(forward, mesh, specs={"x": ["b", "a", mp.ANY]}, pipeline=mp.Pipeline(2), hardware=mp.Hardware("h100"))
    assert_close(step(*args), plain(forward, *args))
