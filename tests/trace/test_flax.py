"""Flax and Equinox models, passed as their users pass them."""

import dataclasses

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.experimental.layout import Format

import meshpar as mp
from helpers import assert_close, normal, plain

MESH = mp.ProcessMesh.grid(dp=2, tp=4)
X = normal(8, 16)
BATCH = {"x": ["dp", None]}
RULES = (("batch", "dp"), ("hidden", "tp"), ("embed", None))
ADAM = optax.adam(1e-2, eps=1e-2)

pytestmark = pytest.mark.filterwarnings("ignore:No annotation reaches")


class Net(nnx.Module):
    def __init__(self, rngs, **metadata):
        self.up = nnx.Linear(16, 32, rngs=rngs, kernel_metadata=metadata)
        self.norm = nnx.BatchNorm(32, rngs=rngs)
        self.drop = nnx.Dropout(0.25, rngs=rngs)
        self.down = nnx.Linear(32, 16, rngs=rngs)

    def __call__(self, x):
        return self.down(self.drop(self.norm(nnx.gelu(self.up(x)))))


def make(seed=0, **metadata):
    model = Net(nnx.Rngs(seed), **metadata)
    return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)


def train(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda model: jnp.square(model(x) - x).mean())(model)
    optimizer.update(model, grads)
    return loss


def assert_same_state(got, want):
    assert_close(jax.tree.leaves(nnx.state(got)), jax.tree.leaves(nnx.state(want)), 1e-4)


def piece(variable):
    return variable[...].addressable_shards[0].data.shape


@pytest.mark.parametrize("donate", [(), (0, 1)])
def test_nnx_objects_are_updated_in_place(donate):
    traces = []

    def counted(model, optimizer, x):
        traces.append(1)
        return train(model, optimizer, x)

    step = mp.jit(counted, MESH, specs={**BATCH, "model/up/kernel": [None, "tp"]}, donate_argnums=donate)
    ours, theirs, reference = make(), make(), nnx.jit(train)
    kernel = ours[0].up.kernel
    for _ in range(4):
        assert_close(step(*ours, X), reference(*theirs, X))
    assert_same_state(ours, theirs)
    assert len(traces) == 1 and ours[0].up.kernel is kernel
    assert piece(kernel) == piece(ours[1].opt_state[0].mu["up"]["kernel"]) == (16, 8)


def test_train_and_eval_modes_have_their_own_plans():
    step, (ours, _), (theirs, _) = mp.jit(lambda model, x: model(x), MESH, specs=BATCH), make(), make()
    for mode in ("train", "eval", "train"):
        for model in (ours, theirs):
            getattr(model, mode)()
        assert_close(step(ours, X), nnx.jit(lambda model, x: model(x))(theirs, X))
    assert_same_state(ours, theirs)


def test_static_attributes_need_no_hash():
    @dataclasses.dataclass
    class Settings:
        scales: dict

    def fn(model, x):
        return model(x) * sum(model.settings.scales["out"])

    model = nnx.Conv(16, 4, (3,), padding=[(1, 1)], rngs=nnx.Rngs(0), kernel_metadata={"tags": ["conv"]})
    model.settings, step = Settings({"out": [1]}), mp.jit(fn, MESH, specs=BATCH)
    for _ in range(2):
        assert_close(step(model, X), fn(model, X))
        assert step.plan(model, X) is step.plan(nnx.clone(model), X)
        model.settings.scales["out"].append(2)
    for change in (lambda model: model.padding.append((0, 0)), lambda model: setattr(model, "seen", True)):
        with pytest.raises(mp.ShardingError, match="changes the attributes of NNX objects"):
            mp.jit(change, MESH).plan(model)


def test_rngs_metrics_and_bare_variables():
    def fn(x, things, *, rngs):
        noisy = x + rngs.normal(x.shape)
        things["metrics"].update(values=noisy)
        things["total"][...] += noisy
        return noisy

    def things():
        return {"metrics": nnx.MultiMetric(loss=nnx.metrics.Average()), "total": nnx.Variable(jnp.zeros((8, 16)))}

    step, ours, theirs = mp.jit(fn, MESH, specs=BATCH), (things(), nnx.Rngs(1)), (things(), nnx.Rngs(1))
    for _ in range(3):
        assert_close(step(X, ours[0], rngs=ours[1]), fn(X, theirs[0], rngs=theirs[1]))
    assert_same_state(ours, theirs)


class Tied(nnx.Module):
    def __init__(self):
        self.first, self.second = (nnx.Linear(16, 16, rngs=nnx.Rngs(seed)) for seed in range(2))
        self.second.kernel = self.first.kernel
        self.table = jnp.arange(16.0)

    def __call__(self, x):
        self.table = self.table + x.mean(0)
        return self.second(jnp.tanh(self.first(x))) + self.table


def test_shared_variables_stay_shared():
    def fn(model, part, optimizer, x):
        part.bias[...] += 1
        return train(model, optimizer, x)

    step, ends = mp.jit(fn, MESH, specs={**BATCH, "model/first/kernel": [None, "tp"]}), []
    for run in (step, nnx.jit(fn)):
        model = Tied()
        optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
        for _ in range(2):
            run(model, model.second, optimizer, X)
        ends.append((model, optimizer))
    assert ends[0][0].first.kernel is ends[0][0].second.kernel
    assert_same_state(*ends)


def test_tree_mode_changes_nothing():
    class Loose(Tied, pytree=False):
        pass

    ours, theirs = Loose(), Loose()
    with nnx.set_graph_mode(False):
        assert_close(mp.jit(lambda model, x: model(x), MESH, specs=BATCH)(ours, X), theirs(X))
    assert_same_state(ours, theirs)


@pytest.mark.parametrize("path", ["model/first/kernel", "model/second/kernel"])
def test_a_shared_variable_answers_to_each_of_its_paths(path):
    model = Tied()
    mp.jit(lambda model, x: model(x), MESH, specs={path: [None, "tp"]})(model, X)
    assert piece(model.first.kernel) == (16, 4)


def test_nnx_objects_may_be_returned():
    def fn(model, x):
        model(x)
        return model, Net(nnx.Rngs(3)), model.up, model.down.bias

    (model, _), (theirs, _) = make(), make()
    same, new, part, variable = mp.jit(fn, MESH, specs=BATCH)(model, X)
    assert same is model and part is model.up and variable is model.down.bias
    assert_same_state((model, new), nnx.jit(fn)(theirs, X)[:2])


def test_a_step_may_add_and_remove_attributes():
    def fn(model, x):
        model.sow(nnx.Intermediate, "hidden", model.up(x))
        model.seen = True
        if hasattr(model, "norm"):
            del model.norm

    step, (ours, _), (theirs, _) = mp.jit(fn, MESH, specs={**BATCH, "model/up/kernel": [None, "tp"]}), make(), make()
    kernel = ours.up.kernel
    for _ in range(2):
        step(ours, X)
        fn(theirs, X)
    assert ours.seen and not hasattr(ours, "norm") and len(ours.hidden.get_value()) == 2
    assert ours.up.kernel is kernel and piece(kernel) == (16, 8)
    assert_same_state(ours, theirs)


def test_arrays_in_a_tuple_are_placed_and_updated():
    class Holder(nnx.Module):
        def __init__(self):
            self.weight = nnx.Param(jnp.ones(16))
            self.moments = nnx.data(ADAM.init(jnp.ones(16)))

    def fn(model, rngs, x):
        update, model.moments = ADAM.update(x.mean(0), model.moments)
        model.weight[...] += update * rngs.uniform(())

    step = mp.jit(fn, MESH, specs={**BATCH, "model/moments/0/mu": ["tp"]}, donate_argnums=0)
    ours, theirs = (Holder(), nnx.Rngs(0)), (Holder(), nnx.Rngs(0))
    weight = ours[0].weight
    step.plan(*ours, X).place(*ours)
    assert piece(ours[0].moments[0].mu) == (4,)
    for _ in range(2):
        step(*ours, X)
        fn(*theirs, X)
    assert ours[0].weight is weight
    assert_same_state(ours, theirs)


def test_a_variable_may_hold_nothing():
    def fn(cache, empty, x):
        last = cache.get_value()
        cache.set_value(x if last is None else None)
        return x if last is None else x + last

    step, cache = mp.jit(fn, MESH, specs=BATCH), nnx.Cache(None)
    assert_close([step(cache, nnx.Module(), X) for _ in range(3)], [X, 2 * X, X])


@pytest.mark.parametrize(
    ("held", "message"),
    [
        (lambda: jax.new_ref(X), "a jax.Ref.*ref=True"),
        (lambda: nnx.Param(X, hijax=True), "a hijax variable.*hijax=False"),
        (lambda: nnx.Variable("name"), "a str among NNX state"),
    ],
)
def test_state_that_is_not_arrays_is_refused(held, message):
    with pytest.raises(mp.ShardingError, match=rf"test_flax.py:\d+ \w+ model/held\S*, {message}"):
        mp.jit(lambda model, x: x, MESH, specs=BATCH)(nnx.Dict(held=held()), X)


def test_nnx_objects_are_created_and_placed_split():
    step = mp.jit(train, MESH, specs={**BATCH, "model/up/kernel": [None, "tp"]}, donate_argnums=(0, 1))
    plan = step.plan(*nnx.eval_shape(make), X)
    created, placed, theirs = plan.create(make, 0), make(), make()
    assert plan.place(*placed) == placed
    want = nnx.jit(train)(*theirs, X)
    for ours in (created, placed):
        assert piece(ours[0].down.kernel) == (8, 16)
        assert step.plan(*ours, X) is plan
        assert_close(step(*ours, X), want)
        assert_same_state(ours, theirs)


def test_a_split_model_and_its_graph_are_ordinary_arguments():
    def fn(graph, state, x):
        model, optimizer = nnx.merge(graph, state)
        loss = train(model, optimizer, x)
        return nnx.state((model, optimizer)), loss

    graph, state = nnx.split(make())
    step = mp.jit(fn, MESH, specs={**BATCH, "state/0/up/kernel": [None, "tp"]})
    assert_close(step(graph, state, X), jax.jit(fn)(graph, state, X), 1e-4)


@pytest.mark.parametrize(
    "metadata",
    [
        {"out_sharding": (None, "tp")},
        {"out_sharding": ("embed", "hidden")},
        {"out_sharding": ("a", "b"), "sharding_rules": (("a", None), ("b", "tp"))},
    ],
    ids=["mesh axes", "rules around", "own rules"],
)
@pytest.mark.parametrize("way", ["create", "set_mesh"])
def test_nnx_metadata_is_an_annotation(metadata, way):
    step = mp.jit(train, MESH, specs=BATCH)
    with nnx.logical_axis_rules(RULES), jax.set_mesh(MESH.to_jax()):
        ours = make(**metadata) if way == "set_mesh" else nnx.eval_shape(lambda: make(**metadata))
    with nnx.logical_axis_rules(RULES):
        plan = step.plan(*ours, X)
        ours = ours if way == "set_mesh" else plan.create(lambda: make(**metadata))
        loss = step(*ours, X)
    assert plan.tensors["model/down/kernel"].dist_attr.shard_spec == ["tp", None]
    assert_close(loss, nnx.jit(train)(*make(), X))


def test_nnx_layers_stacked_and_scanned():
    def build():
        return nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))

    def fn(layers, x):
        run = nnx.scan(nnx.remat(lambda x, layer: jnp.tanh(layer(x))), out_axes=nnx.Carry)
        return nnx.grad(lambda layers: run(x, layers).sum())(layers)

    step = mp.jit(fn, MESH, specs={**BATCH, "layers/kernel": [None, None, "tp"]})
    assert_close(step(build(), X), nnx.jit(fn)(build(), X))


def test_per_microbatch_asks_for_a_clone_to_scan():
    layers = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))

    def loss(layers, x):
        return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, layers).mean()

    with pytest.raises(mp.ShardingError, match=r"nnx\.scan.*nnx\.clone"):
        mp.per_microbatch(loss, 2)(layers, X)
    assert_close(mp.per_microbatch(lambda layers, x: loss(nnx.clone(layers), x), 2)(layers, X), loss(layers, X))


def test_per_microbatch_refuses_to_lose_an_rngs_count():
    with pytest.raises(mp.ShardingError, match="NNX state in the batch"):
        mp.per_microbatch(lambda batch: batch[0].sum() * batch[1].normal(()), 2)((X, nnx.Rngs(0)))


class Linen(nn.Module):
    box: object = nn.with_logical_partitioning
    names: tuple = ("embed", "hidden")

    @nn.compact
    def __call__(self, x):
        x = nn.with_logical_constraint(x, ("batch", "embed"))
        h = nn.Dense(32, kernel_init=self.box(nn.initializers.lecun_normal(), self.names), name="up")(x)
        return nn.Dense(16, name="down")(nn.gelu(h))


def train_state(model):
    return TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), X)["params"], tx=ADAM)


def linen_train(state, x):
    loss, grads = jax.value_and_grad(lambda p: jnp.square(state.apply_fn({"params": p}, x) - x).mean())(state.params)
    return state.apply_gradients(grads=grads), loss


@pytest.mark.parametrize("model", [Linen(), Linen(nn.with_partitioning, (None, "tp"))], ids=["logical", "mesh axes"])
def test_linen_metadata_in_a_train_state(model):
    step = mp.jit(linen_train, MESH, donate_argnums=0)
    want = train_state(model)
    with nn.logical_axis_rules(RULES):
        plan = step.plan(jax.eval_shape(lambda: train_state(model)), X)
        (state,) = plan.create(lambda: (train_state(model),))
        for _ in range(3):
            state, loss = step(state, X)
        assert step.plan(state, X) is plan
    for _ in range(3):
        want, want_loss = jax.jit(linen_train)(want, X)
    assert plan.inputs[1].shard_spec == ["dp", None]
    assert plan.inputs[0].params["down"]["kernel"].shard_spec == ["tp", None]
    assert_close((state, loss), (want, want_loss), 1e-4)


def test_a_plan_made_under_rules_serves_calls_outside_them():
    step, state = mp.jit(linen_train, MESH), train_state(Linen())
    with nn.logical_axis_rules(RULES):
        plan = step.plan(state, X)
    assert step.plan(state, X) is plan


@pytest.mark.parametrize(
    "box",
    [
        lambda: nnx.Param(X, out_sharding=(None, "b"), eager_sharding=False),
        lambda: nnx.Param(
            X, out_sharding=Format(None, jax.NamedSharding(MESH.to_jax(), jax.P(None, "tp"))), eager_sharding=False
        ),
        lambda: nn.LogicallyPartitioned(X, ("a", "b"), rules=(("b", "tp"),)),
    ],
    ids=["the last rule in NNX", "a format", "own rules alone in Linen"],
)
def test_metadata_means_what_it_does_in_flax(box):
    with nn.logical_axis_rules((("a", "dp"), ("b", "dp"), ("b", "tp"))):
        plan = mp.jit(lambda box: jax.tree.leaves(box), MESH).plan(box())
    assert plan.outputs[0].shard_spec == [None, "tp"]


def test_adafactor_on_weights_with_metadata():
    params, optimizer = {"bias": nn.Partitioned(X[0], ("tp",))}, optax.adafactor(0.1)
    args = (params, optimizer.init(params), params)
    assert_close(mp.jit(optimizer.update, MESH)(*args), optimizer.update(*args))


def test_metadata_with_an_unknown_axis_is_refused():
    state = train_state(Linen(nn.with_partitioning, (None, "model")))
    with pytest.raises(mp.ShardingError, match=r"params/up/kernel.*Flax metadata.*no axis 'model'"):
        mp.jit(linen_train, MESH).plan(state, X)


def test_an_equinox_model_with_dropout_and_state():
    class Model(eqx.Module):
        mlp: eqx.nn.MLP
        norm: eqx.nn.BatchNorm
        drop: eqx.nn.Dropout

        def __init__(self):
            self.mlp = eqx.nn.MLP(16, 16, 32, 1, jax.nn.gelu, key=jax.random.key(0))
            self.norm, self.drop = eqx.nn.BatchNorm(16, "rows", mode="batch"), eqx.nn.Dropout(0.25)

        def __call__(self, x, state, key):
            x, state = self.norm(x, state)
            return self.drop(self.mlp(x), key=key), state

    def fn(model, state, opt_state, x, key):
        def loss(model):
            run = jax.vmap(model, (0, None, 0), (0, None), axis_name="rows")
            y, new = run(x, state, jax.random.split(key, len(x)))
            return jnp.square(y - x).mean(), new

        (value, new), grads = eqx.filter_value_and_grad(loss, has_aux=True)(model)
        updates, opt_state = ADAM.update(grads, opt_state)
        return eqx.apply_updates(model, updates), new, opt_state, value

    model, state = eqx.nn.make_with_state(Model)()
    ours = theirs = (model, state, ADAM.init(eqx.filter(model, eqx.is_inexact_array)))
    step = mp.jit(fn, MESH, specs={**BATCH, "model/mlp/layers/0/weight": ["tp", None]})
    for seed in range(3):
        *ours, _ = step(*ours, X, jax.random.key(seed))
        *theirs, _ = eqx.filter_jit(fn)(*theirs, X, jax.random.key(seed))
    assert ours[0].mlp.activation is jax.nn.gelu and ours[0].drop.p == 0.25
    assert ours[0].mlp.layers[1].weight.sharding.spec == jax.P(None, "tp")
    assert_close(eqx.filter(ours, eqx.is_array), eqx.filter(theirs, eqx.is_array), 1e-4)


def test_a_model_may_be_the_step_itself():
    linear = nnx.Linear(16, 4, rngs=nnx.Rngs(0))
    step = mp.jit(linear, MESH, specs={"0": ["dp", None]})
    assert_close(step(X), plain(lambda x: linear(x), X))
    mlp = eqx.nn.MLP(16, 4, 32, 1, key=jax.random.key(0))
    assert_close(mp.jit(jax.vmap(mlp), MESH, specs={"0": ["dp", None]})(X), np.asarray(jax.vmap(mlp)(X)))
