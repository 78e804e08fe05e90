"""Every public primitive is split by a rule, rewritten on import, or gathered for a stated reason."""

import jax
import jax.extend.core
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random

import meshpar as mp
from helpers import assert_close, normal, plain
from meshpar.graph import importer
from meshpar.graph.importer import import_jaxpr
from meshpar.rules.gathered import reason
from meshpar.rules.registry import has_rule

MESH = mp.ProcessMesh.grid(dp=4, tp=2)

REWRITTEN = {*importer._CALLS, *importer._IDENTITIES, *importer._Importer(bool, False).handlers}


def public_primitives():
    modules = (jax.lax, jax.lax.linalg, random, jax.extend.core.primitives, jax.extend.random)
    members = (member for module in modules for member in vars(module).values())
    return {member.name for member in members if isinstance(member, jax.extend.core.Primitive)}


def primitives_of_random_draws():
    def draws(seed):
        key = random.clone(random.fold_in(random.wrap_key_data(random.key_data(random.key(seed))), 1))
        shaped = [draw(key, 2.0, (3,)) for draw in (random.poisson, random.t, random.pareto, random.loggamma)]
        gradient = jax.grad(lambda a: random.beta(key, a, a))(2.0)
        return shaped, gradient, random.binomial(key, 5, 0.3), random.permutation(key, 5), random.orthogonal(key, 2)

    return {op.name for op in import_jaxpr(jax.make_jaxpr(draws)(0)).walk()}


def test_every_primitive_has_a_rule_or_a_reason():
    names = public_primitives() | primitives_of_random_draws()
    assert len(names) > 150
    assert [name for name in sorted(names) if not (has_rule(name) or name in REWRITTEN or reason(name))] == []
    assert [name for name in sorted(names) if has_rule(name) and reason(name)] == []


def noisy(key, x):
    first, second = random.split(key)
    return x + random.normal(first, x.shape), x * random.bernoulli(random.fold_in(second, 3), 0.5, x.shape)


@pytest.mark.parametrize("partitionable", [True, False])
@pytest.mark.parametrize("make_key", [random.key, random.PRNGKey])
def test_threefry_draws_equal_one_device(make_key, partitionable):
    with jax.threefry_partitionable(partitionable):
        args = make_key(7), normal(8, 6)
        assert_close(mp.jit(noisy, MESH, specs={"x": ["dp", "tp"]})(*args), plain(noisy, *args))


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_other_generators_equal_one_device(impl):
    def draws(key, x):
        return noisy(key, x), jax.vmap(noisy)(random.split(key, len(x)), x)

    args = random.key(7, impl=impl), normal(8, 6)
    assert_close(mp.jit(draws, MESH, specs={"x": ["dp", "tp"]})(*args), plain(draws, *args))


@pytest.mark.parametrize("draw", [random.gamma, random.poisson])
def test_draws_by_rejection_equal_one_device(draw):
    args = random.key(7), 1 + 9 * abs(normal(4, 2))
    assert_close(mp.jit(lambda key, x: draw(key, x), MESH, specs={"x": ["dp", "tp"]})(*args), plain(draw, *args))


@pytest.mark.parametrize("make_key", [random.key, random.PRNGKey])
def test_each_device_draws_only_its_shard(make_key):
    text = mp.jit(noisy, MESH, specs={"x": ["dp", "tp"]}).lower(make_key(7), normal(44, 26)).compile().as_text()
    assert "u32[11,13]" in text
    assert not any(f"u32[{shape}]" in text for shape in ("44,26", "11,26", "44,13", 44 * 26))


def test_draws_with_no_key_agree_between_devices_and_differ_between_calls():
    def twice(x):
        return [x + jax.lax.rng_uniform(0.0, 1.0, (8,)) for _ in range(2)]

    first, second = mp.jit(twice, MESH, specs={"x": [("dp", "tp"), None]})(np.zeros((8, 8), np.float32))
    assert (first == first[0]).all()
    assert (first != second).any()


def test_mutable_reference_inside_the_step():
    def through_a_reference(x):
        ref = jax.new_ref(jnp.zeros_like(x))
        ref[...] = 2 * x
        ref[1] += ref[5]
        return ref[...] + x

    x = normal(8, 6)
    assert_close(mp.jit(through_a_reference, MESH, specs={"x": ["dp", "tp"]})(x), plain(through_a_reference, x))


def test_rows_of_a_type_with_no_zero():
    def rows(scales, i):
        return [part.astype(np.float32) for part in (scales[i], scales[i[1]], scales[3], jnp.roll(scales, 1, 0))]

    args = (2 ** np.round(normal(64, 6))).astype(jnp.float8_e8m0fnu), np.array([1, 60])
    assert_close(mp.jit(rows, MESH, specs={"scales": ["dp", "tp"]})(*args), plain(rows, *args))
