"""A `jax.Ref` stays split, and one that is passed in is updated in place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import meshpar as mp
from helpers import assert_close, bytes_on_a_device, compiled_bytes, normal, plain

MESH, ROWS = mp.ProcessMesh.grid(x=8), ["x", ...]
U, X = normal(16, 8), normal(16, 8, seed=1)


def add(total, x):
    total[...] += x
    return total[:, 0]


def by_column(ref, x):
    def turn(i, _):
        ref[:, i] = ref[:, i - 1] + x[:, i]

    lax.fori_loop(1, 8, turn, None)


def in_a_branch(ref, x):
    lax.cond(jnp.int32(1) > 0, lambda: jax.ref.addupdate(ref, (slice(None), slice(2, 4)), x[:, :2]), lambda: None)


def at_indices(ref, x):
    ref[jnp.arange(16), x.argmax(1)] += 1


def one_row(ref, x):
    ref[3] = jnp.ones(8)


@pytest.mark.parametrize("update", [add, by_column, in_a_branch, at_indices, one_row])
def test_an_update_sends_nothing(update):
    def local(u, x):
        ref = jax.new_ref(u)
        update(ref, x)
        return ref[...]

    want, ref = plain(local, U, X), jax.new_ref(jnp.asarray(U))
    inside, passed = (mp.jit(fn, MESH, specs={"*": ROWS}) for fn in (local, update))
    assert inside.plan(U, X).bytes_sent == passed.plan(ref, X).bytes_sent == 0
    passed(ref, X)
    assert_close([inside(U, X), ref[...]], [want, want])
    assert bytes_on_a_device(ref[...]) == U.nbytes / 8


def test_every_call_updates_it_in_place():
    step, ref = mp.jit(add, MESH, specs={"total": ROWS}), jax.new_ref(jnp.asarray(U))
    for _ in range(4):
        column = step(ref, X)
    assert step.lower(ref, X).compile().memory_analysis().alias_size_in_bytes == U.nbytes / 8
    assert_close([ref[...], column], [U + 4 * X, (U + 4 * X)[:, 0]])


def test_a_reference_that_arrives_split_is_an_annotation():
    ref = jax.new_ref(jax.device_put(U, jax.NamedSharding(MESH.to_jax(), jax.P(None, "x"))))
    step = mp.jit(lambda ref: jax.ref.addupdate(ref, ..., ref[...]), MESH)
    assert step.plan(ref).inputs[0].shard_spec == [None, "x"] and compiled_bytes(step, ref) == 0


def test_planning_and_verifying_leave_it_alone():
    step, ref = mp.jit(add, MESH, specs={"total": mp.Spread("x")}), jax.new_ref(jnp.asarray(U))
    compiled, sharding = step.lower(ref, X).compile(), ref.sharding
    mp.verify(step, ref, X)
    assert ref.sharding == sharding and np.array_equal(ref[...], U)
    compiled(*step.plan(ref, X).place(ref, X))
    assert_close(ref[...], U + X)


def test_a_reference_is_created_split():
    step = mp.jit(add, MESH, specs={"total": ROWS})
    (ref,) = step.plan(jax.new_ref(jnp.asarray(U)), X).create(lambda: (jax.new_ref(jnp.ones((16, 8))),))
    assert ref.sharding.shard_shape(ref.shape) == (2, 8)
    step(ref, X)
    assert_close(ref[...], 1 + X)


def test_other_functions_see_a_reference_that_was_moved():
    step, ref = mp.jit(add, MESH, specs={"total": ROWS}), jax.new_ref(jnp.asarray(U))
    earlier = jax.jit(lambda: add(ref, X))
    calls = [
        earlier,
        lambda: jax.jit(step)(ref, X),
        jax.jit(lambda: step(ref, X)),
        lambda: lax.scan(lambda *_: (None, step(ref, X)), None, length=1),
        lambda: mp.jit(lambda ref: step(ref, X), MESH)(ref),
    ]
    earlier()
    for call in calls:
        step(ref, X), step(ref, X), call()
    assert_close(ref[...], U + 16 * X)


def test_a_reference_under_an_explicit_mesh():
    mesh = jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        ref, step = jax.new_ref(jax.device_put(U, jax.P("x"))), mp.jit(add, mesh)
        step(ref, X), step(ref, X)
        ref[...] += 1
        assert_close(ref[...], U + 2 * X + 1)


def test_a_pipelined_step_accumulates_in_a_reference():
    def accumulate(total, w, batch):
        total[...] += jax.grad(lambda w: jnp.tanh(batch @ w).sum())(w)

    ours, theirs, w = jax.new_ref(jnp.ones((8, 8))), jax.new_ref(jnp.ones((8, 8))), normal(8, 8)
    mp.jit(accumulate, MESH, specs={"batch": ROWS}, pipeline=mp.Pipeline(2))(ours, w, X)
    jax.jit(accumulate)(theirs, w, X)
    assert_close(ours[...], theirs[...])


def test_nnx_variables_may_hold_references():
    def count(model, x):
        model.total[...] += x
        model.calls[...] += 1

    model = nnx.Dict(total=nnx.Variable(jnp.asarray(U), ref=True), calls=nnx.Variable(jnp.int32(0)))
    model.table = nnx.data((jnp.ones(8),))
    step, ref = mp.jit(count, MESH, specs={"model/total": ROWS}), model.total.get_raw_value()
    step.plan(model, X).place(model)
    mp.verify(step, model, X)
    step(model, X), step(model, X)
    assert model.total.get_raw_value() is ref and model.calls[...] == 2
    assert_close(ref[...], U + 2 * X)
    assert bytes_on_a_device(ref[...]) == U.nbytes / 8
    with pytest.raises(mp.ShardingError, match=r"test_references.py:\d+ changes the attributes.*ref=False"):
        mp.jit(lambda model: setattr(model, "new", 1), MESH)(model)


def test_one_reference_passed_twice_is_refused():
    step = mp.jit(lambda a, b: add(a, b[...]), MESH, specs={"*": ROWS})
    ref, other = (jax.new_ref(jnp.asarray(U)) for _ in range(2))
    step(ref, other), step(ref, other)
    with pytest.raises(mp.ShardingError, match=r"test_references.py:\d+ passes one jax.Ref as both a and b"):
        step(ref, ref)
    assert_close(ref[...], 3 * U)
