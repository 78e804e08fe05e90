"""A pipelined step returns what the plain step returns on the full batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import meshpar as mp
from helpers import assert_close, bytes_on_a_device, compiled_collectives, normal, plain
from pipeline_models import stack_loss, stack_params, token_batch, unlike_loss, unlike_params

grid = mp.ProcessMesh.grid
BY_ROWS = {"batch/*": ["dp", ...]}


def gradient(loss, **options):
    return lambda params, batch: jax.value_and_grad(loss, **options)(params, batch)


def check(fn, args, mesh, pipeline, specs=None, tolerance=5e-5):
    step = mp.jit(fn, mesh, specs=specs, pipeline=pipeline)
    assert_close(step(*args), plain(fn, *args), tolerance)
    return step.plan(*args)


@pytest.mark.parametrize(
    ("schedule", "virtual", "microbatches", "overlap"),
    [
        ("gpipe", 1, 4, 1),
        ("1f1b", 1, 2, 2),
        ("interleaved", 2, 4, 1),
        ("zero_bubble", 1, 4, 1),
        ("zero_bubble", 2, 1, 2),
    ],
)
def test_every_schedule_beside_data_and_tensor_splits(schedule, virtual, microbatches, overlap):
    specs = {"params/dense/0": [None, "tp"], "params/dense/1": ["tp", None], **BY_ROWS}
    pipeline = mp.Pipeline(microbatches, schedule=schedule, virtual_stages=virtual, overlap=overlap)
    fn = gradient(unlike_loss(2 * virtual), has_aux=True)
    plan = check(fn, (unlike_params(), token_batch()), grid(pp=2, dp=2, tp=2), pipeline, specs)
    assert plan.schedule == mp.Schedule(schedule, ranks=2, microbatches=microbatches, virtual_stages=virtual)


def test_the_pipeline_axis_may_have_any_name_and_place():
    fn = gradient(unlike_loss(4), has_aux=True)
    plan = check(fn, (unlike_params(), token_batch()), grid(dp=2, depth=4), mp.Pipeline(2, axis="depth"), BY_ROWS)
    assert [stage.ranks for stage in plan.stages] == [(0, 4), (1, 5), (2, 6), (3, 7)]
    assert [stage.parameters for stage in plan.stages] == [
        ["params/dense/0", "params/table"],
        ["params/dense/1"],
        ["params/dense/2"],
        ["params/dense/3", "params/table"],
    ]


def test_prediction_has_no_backward_actions():
    plan = check(unlike_loss(4), (unlike_params(), token_batch()), grid(pp=2), mp.Pipeline(4, virtual_stages=2))
    assert {action.kind for tick in plan.schedule.ticks for actions in tick for action in actions} == {"F"}


def test_a_weight_gradient_runs_in_its_matmuls_stage():
    def loss(params, batch):
        with mp.stage(0):
            x = jnp.tanh(batch @ params[0])
        return (mp.stage(1)(jnp.matmul)(x, params[1]) ** 2).mean()

    plan = check(jax.grad(loss), ([normal(4, 8), normal(8, 2)], normal(16, 4)), grid(pp=2), mp.Pipeline(4))
    assert [stage.flops for stage in plan.stages] == [2 * (2 * 16 * 4 * 8), 3 * (2 * 16 * 8 * 2)]


def test_a_scope_inside_a_custom_vjp_still_places_its_backward_rule():
    def layer(number):
        @jax.custom_vjp
        def apply(w, x):
            with mp.stage(number):
                return x @ w

        apply.defvjp(lambda w, x: (apply(w, x), (w, x)), lambda saved, dy: (saved[1].T @ dy, 2 * dy @ saved[0].T))
        return apply

    def loss(params, batch):
        return jnp.cos(layer(1)(params[1], jnp.tanh(layer(0)(params[0], batch)))).mean()

    plan = check(jax.grad(loss), ([normal(4, 8), normal(8, 2)], normal(16, 4)), grid(pp=2), mp.Pipeline(4))
    assert [stage.parameters for stage in plan.stages] == [["params/0"], ["params/1"]]


def test_a_sub_mesh_without_the_pipeline_axis_names_a_stage():
    mesh = grid(pp=2, tp=2)

    def loss(params, batch):
        x = jnp.tanh(batch @ params[0])
        x = mp.shard_op(jnp.matmul, in_specs=(None, [None, "tp"]), mesh=mesh[0])(x, params[1])
        return jnp.sin(mp.shard_op(jnp.matmul, mesh=mesh[1])(x, params[2])).sum()

    plan = check(jax.grad(loss), ([normal(4, 4, seed=i) for i in range(3)], normal(8, 4)), mesh, mp.Pipeline(2))
    assert [stage.parameters for stage in plan.stages] == [["params/0", "params/1"], ["params/2"]]


@pytest.mark.parametrize(
    ("remat", "schedule", "virtual"),
    [(True, "1f1b", 1), (False, "interleaved", 2), (False, "zero_bubble", 1), (True, "zero_bubble", 2)],
)
def test_a_layer_stack_is_cut_by_its_spec(remat, schedule, virtual):
    specs = {"params/layers/up": ["pp", None, "tp"], "params/layers/*": ["pp", ...], **BY_ROWS}
    pipeline = mp.Pipeline(4, schedule=schedule, virtual_stages=virtual)
    plan = check(gradient(stack_loss(remat)), (stack_params(), token_batch()), grid(pp=2, dp=2, tp=2), pipeline, specs)
    moved = [c for c in plan.collectives if c.axes == ("pp",) and len(c.shape) == 3 and c.kind != "collective-permute"]
    assert virtual > 1 or not moved  # one stage a rank is already in place


def test_an_unlabelled_scan_is_cut_between_its_layers():
    plan = check(gradient(stack_loss()), (stack_params(7), token_batch()), grid(pp=4), mp.Pipeline(4))
    flops = [stage.flops for stage in plan.stages]
    assert max(flops) <= 1.1 * sum(flops) / 4


def test_a_stack_that_is_cut_evenly_is_stored_where_it_runs():
    plan = check(gradient(stack_loss()), (stack_params(8), token_batch()), grid(pp=2), mp.Pipeline(2))
    assert {attr.shard_spec[0] for attr in plan.inputs[0]["layers"].values()} == {"pp"}


def test_layers_that_share_their_weights_are_cut_too():
    def loss(w, batch):
        return jnp.square(lax.fori_loop(0, 4, lambda _, x: jnp.tanh(x @ w), batch)).mean()

    plan = check(jax.grad(loss), (normal(4, 4), normal(8, 4)), grid(pp=2), mp.Pipeline(2))
    assert plan.stages[0].flops == plan.stages[1].flops


def test_an_unlabelled_model_is_cut_evenly_where_it_is_narrow():
    def loss(params, batch):
        for up, down in params:
            batch = batch + jnp.tanh(batch @ up) @ down
        return jnp.square(batch).mean()

    params = [(normal(4, hidden) / 2, normal(hidden, 4) / hidden) for hidden in (64, 32, 16, 16, 32, 32, 64)]
    plan = check(jax.grad(loss), (params, normal(8, 4)), grid(pp=4), mp.Pipeline(4))
    layers = [sorted({int(path.split("/")[1]) for path in stage.parameters}) for stage in plan.stages]
    assert layers == [[0], [1, 2, 3], [4, 5], [6]]


def recurrent(params, batch):
    def cell(h, x):
        return jnp.tanh(h @ params[0] + x), h

    with mp.stage(0):
        _, states = lax.scan(cell, jnp.zeros_like(batch[:, 0]), batch.swapaxes(0, 1))
    with mp.stage(1):
        return jnp.square(states @ params[1]).mean()


def branching(params, batch):
    with mp.stage(0):
        x = lax.cond(params[0].sum() > 0, lambda: jnp.sin(batch @ params[0]), lambda: jnp.cos(batch @ params[0].T))
    with mp.stage(1):
        _, damping = lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] / 2), (0, lax.stop_gradient(x)))
        return jnp.tanh((x - damping) @ params[1]).mean()


def checkpointed(params, batch):
    for i, w in enumerate(params):
        with mp.stage(i):
            batch = jax.checkpoint(lambda w, x: jnp.tanh(x @ w))(w, batch)
    return jnp.square(batch).mean()


def flattened(params, batch):
    with mp.stage(0):
        x = jnp.tanh(batch.swapaxes(0, 1).reshape(-1, 4) @ params[0])
    with mp.stage(1):
        return jnp.sin(x @ params[1]).mean() + 0.1 * jnp.square(params[1]).sum()


def mixed_up(params, batch):
    """Examples meet before any matmul, which the step can do before the loop."""
    x = (batch + batch[::-1] - batch.mean(0)) / batch.std()
    with mp.stage(0):
        x = jnp.tanh(jnp.concatenate([x, jnp.roll(batch, 1, 0)]) @ params[0])
    with mp.stage(1):
        return jnp.sin(x @ params[1]).mean()


def convolved(params, batch):
    for i, w in enumerate(params):
        with mp.stage(i):
            kernel = jnp.stack([w, w.T, -w])
            batch = jnp.tanh(
                lax.conv_general_dilated(batch, kernel, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
            )
    return jnp.square(jnp.roll(batch, 1, 1) - batch).mean()


@pytest.mark.parametrize("loss", [recurrent, branching, checkpointed, flattened, mixed_up, convolved])
@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
def test_control_flow_and_reshapes_inside_stages(loss, schedule):
    args = [normal(4, 4, seed=i) / 2 for i in range(2)], normal(8, 6, 4)
    specs = {"batch": ["dp", "sp", None]}
    check(gradient(loss), args, grid(pp=2, dp=2, sp=2), mp.Pipeline(2, schedule=schedule), specs)


def test_a_stage_never_permutes_within_itself():
    step = mp.jit(gradient(convolved), grid(pp=2, sp=2), specs={"batch": [None, "sp", None]}, pipeline=mp.Pipeline(2))
    plan = step.plan([normal(4, 4)] * 2, normal(8, 6, 4))
    assert {c.axes for c in plan.collectives if c.kind == "collective-permute"} == {("pp",)}


def test_experts_inside_stages():
    def loss(params, batch):
        for i, (router, experts) in enumerate(params):
            with mp.stage(i):
                batch = jnp.einsum(
                    "be,bef->bf", jax.nn.softmax(batch @ router), jnp.tanh(jnp.einsum("bd,edf->bef", batch, experts))
                )
        return jnp.square(batch).sum()

    params = [(normal(6, 4, seed=i), normal(4, 6, 6, seed=i)) for i in range(2)]
    specs = {"params/*/1": ["ep", None, None], "batch": ["ep", None]}
    check(gradient(loss), (params, normal(16, 6)), grid(pp=2, ep=4), mp.Pipeline(2), specs)


def test_what_needs_all_examples_runs_after_the_loop():
    seen = []

    def fn(params, batch):
        with mp.stage(0):
            x = jnp.tanh(batch @ params[0])
        with mp.stage(1):
            scores = (x @ params[1]).sum(1)
        jax.debug.callback(lambda scores: seen.append(scores.shape), scores)
        return (
            jax.nn.softmax(scores),
            jnp.sort(scores),
            scores.argmax(),
            (scores > 0).all(),
            (scores > 0).any(),
            scores[5],
        )

    check(fn, ([normal(4, 4), normal(4, 3)], normal(8, 4)), grid(pp=2, dp=2), mp.Pipeline(2), BY_ROWS)
    jax.effects_barrier()
    assert seen == [(8,), (8,)]  # once pipelined, once plain


def test_a_step_with_no_matmul_still_loops():
    def loss(table, batch):
        return jnp.square(table[batch].sum(1)).mean()

    args = normal(10, 4), np.arange(24, dtype=np.int32).reshape(8, 3) % 10
    step = mp.jit(jax.grad(loss), grid(dp=2), specs=BY_ROWS, pipeline=mp.Pipeline(4))
    assert_close(step(*args), plain(jax.grad(loss), *args))
    assert "while" in step.lower(*args).as_text()


def test_small_totals_accumulate_in_float32():
    def fn(w, batch):
        return (batch @ w).sum(0, dtype=jnp.bfloat16)

    args = jnp.ones((1, 1), jnp.bfloat16), jnp.ones((512, 1), jnp.bfloat16)
    assert mp.jit(fn, grid(dp=1), pipeline=mp.Pipeline(512))(*args) == 512  # in bfloat16, 256 + 1 is 256


def test_state_is_born_split_and_trains_like_one_device():
    tx, loss = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.01, eps=1e-3)), stack_loss()

    def train(params, opt_state, batch):
        updates, opt_state = tx.update(jax.grad(loss)(params, batch), opt_state)
        return optax.apply_updates(params, updates), opt_state

    def init():
        params = jax.tree.map(jnp.asarray, stack_params())
        return params, tx.init(params)

    specs = {"params/layers/*": ["pp", ...], "opt_state": mp.Spread("dp"), **BY_ROWS}
    step = mp.jit(train, grid(pp=2, dp=2), specs=specs, pipeline=mp.Pipeline(2), donate_argnums=(0, 1))
    want, got = init(), step.plan(*jax.eval_shape(init), token_batch()).create(init)
    whole = sum(leaf.nbytes for leaf in jax.tree.leaves(want[0]))
    for _ in range(3):
        assert bytes_on_a_device(got[0]) == whole / 2
        assert bytes_on_a_device(got[1]) == 2 * whole / 4 + 4
        got, want = step(*got, token_batch()), jax.jit(train)(*want, token_batch())
    assert_close(got, want, 2e-4)


@pytest.mark.parametrize("regather", [False, True])
def test_fsdp_weights_are_gathered_once_or_each_microbatch(regather):
    specs = {"params/dense": mp.Spread("dp", regather=regather), **BY_ROWS}
    fn = gradient(unlike_loss(2), has_aux=True)
    plan = check(fn, (unlike_params(), token_batch()), grid(pp=2, dp=2), mp.Pipeline(4), specs)
    gathers = {c.count for c in plan.collectives if c.kind == "all-gather" and c.axes == ("dp",)}
    assert max(gathers) == (4 if regather else 1)


def test_an_nnx_model_trains_in_place():
    def train(model, optimizer, batch):
        loss, grads = nnx.value_and_grad(lambda model: jnp.square(model(batch)).mean())(model)
        optimizer.update(model, grads)
        return loss

    def losses(step):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs), nnx.Linear(8, 4, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        return [step(model, optimizer, normal(8, 4)) for _ in range(3)]

    assert_close(losses(mp.jit(train, grid(pp=2), pipeline=mp.Pipeline(2))), losses(nnx.jit(train)))


@pytest.mark.parametrize("microbatches", [1, 4])
def test_accumulation_sends_what_the_plain_step_does(microbatches):
    fn, args = gradient(stack_loss()), (stack_params(), token_batch())
    steps = [mp.jit(fn, grid(dp=4), specs=BY_ROWS, pipeline=p) for p in (mp.Pipeline(microbatches), None)]
    assert_close(steps[0](*args), plain(fn, *args))
    looped, whole = (sum(c.total_bytes for c in compiled_collectives(step, *args)) for step in steps)
    assert looped == pytest.approx(whole, rel=0.01) == steps[0].plan(*args).bytes_sent


def test_the_plan_counts_a_pipelines_traffic():
    step = mp.jit(gradient(unlike_loss(2), has_aux=True), grid(pp=2, dp=2), specs=BY_ROWS, pipeline=mp.Pipeline(4))
    args = unlike_params(), token_batch()
    assert step.plan(*args).bytes_sent == pytest.approx(
        sum(c.total_bytes for c in compiled_collectives(step, *args)), rel=0.02
    )


def test_memory_under_1f1b_does_not_grow_with_the_microbatch_count():
    def memory(microbatches, schedule):
        step = mp.jit(jax.grad(checkpointed), grid(pp=2), pipeline=mp.Pipeline(microbatches, schedule=schedule))
        args = [normal(64, 64)] * 2, jax.ShapeDtypeStruct((microbatches * 256, 64), np.float32)
        return step.lower(*args).compile().memory_analysis().temp_size_in_bytes

    assert memory(32, "1f1b") <= 1.05 * memory(4, "1f1b") <= 0.3 * memory(32, "gpipe")


def test_a_total_in_64_bits_in_a_step_of_32():
    def fn(w, batch):
        y = jnp.tanh(jnp.tanh(batch @ w) @ w)
        with jax.enable_x64():
            return ((y.astype(np.float64) + 1e9).sum() - 128e9).astype(np.float32)

    check(fn, (normal(8, 8), normal(16, 8)), grid(pp=2, dp=2), mp.Pipeline(2), BY_ROWS, 1e-3)


def test_the_gradient_of_a_stack_that_is_cast_before_its_scan_stays_in_its_stages():
    def loss(w, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w.astype(x.dtype))[0].astype(jnp.float32).mean()

    args, specs = (normal(4, 8, 8) / 3, normal(8, 8).astype(jnp.bfloat16)), {"w": ["pp", ...], "x": ["dp", None]}
    step = mp.jit(jax.grad(loss), mp.ProcessMesh.grid(pp=4, dp=2), specs=specs, pipeline=mp.Pipeline(4))
    assert_close(step(*args), plain(jax.grad(loss), *args), 3e-2)
    assert {c.kind for c in step.plan(*args).collectives if "pp" in c.axes} == {"collective-permute"}


@pytest.mark.parametrize("control", ["scan", "cond", "cond in a scan"])
def test_row_numbers_are_seen_through_control_flow(control):
    def loss(w, batch):
        def pick(x):
            return x.at[jnp.arange(len(x)), batch["ids"]].add(x[jnp.arange(len(x)), batch["ids"] - 1])

        def maybe(x, test):
            return jax.lax.cond(test > 0, pick, jnp.sin, x)

        x = batch["x"] @ w
        if control == "cond":
            return jnp.square(maybe(x, w[0, 0]) @ w).sum()
        body = maybe if "cond" in control else lambda x, _: pick(x)
        return jnp.square(jax.lax.scan(lambda x, test: (body(x, test), None), x, w[0, :3])[0] @ w).sum()

    args = abs(normal(4, 4)) * np.float32([1, -1, 1, 1]), {"x": normal(8, 4), "ids": np.arange(8) % 4}
    step = mp.jit(jax.grad(loss), mp.ProcessMesh.grid(pp=2), pipeline=mp.Pipeline(2))
    assert_close(step(*args), plain(jax.grad(loss), *args))


def layer_by_layer(**options):
    def loss(stack, x):
        return jnp.square(lax.scan(lambda x, w: (jnp.tanh(x @ w.astype(x.dtype)), None), x, stack, **options)[0]).mean()

    return loss


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"unroll": 3}])
@pytest.mark.parametrize(("ranks", "overlap"), [(1, 1), (1, 2), (2, 2)])
def test_a_scans_gradients_are_accumulated_row_by_row(options, ranks, overlap):
    step, args = jax.grad(layer_by_layer(**options)), (normal(8, 16, 16) / 4, normal(16, 16))
    sharded = mp.jit(step, mp.ProcessMesh.grid(pp=ranks), pipeline=mp.Pipeline(4, overlap=overlap))
    assert_close(sharded(*args), plain(step, *args), 1e-5)


def test_accumulation_holds_the_gradients_once():
    def train(stack, x):
        return stack - jax.grad(layer_by_layer())(stack, x)

    args = normal(32, 128, 128), normal(8, 128)
    step = mp.jit(train, mp.ProcessMesh.grid(dp=1), pipeline=mp.Pipeline(4), donate_argnums=0)
    temporaries = step.lower(*args).compile().memory_analysis().temp_size_in_bytes
    assert temporaries < 1.3 * args[0].nbytes
    assert step.plan(*args).peak_memory == pytest.approx(args[0].nbytes + temporaries, rel=0.1)
