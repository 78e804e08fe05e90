"""A step is traced once and planned many times, and the work of planning grows gently."""

import cProfile
import pstats
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import meshpar as mp
from helpers import shaped
from meshpar.annotate.patterns import parse_patterns
from meshpar.cost import model
from meshpar.layout import route
from meshpar.planned import Config, plan
from meshpar.report.plan import Plan
from meshpar.source import UNKNOWN
from meshpar.trace.arguments import leaves_of
from meshpar.trace.call import Call, Signature
from meshpar.trace.tracing import trace

pytestmark = pytest.mark.filterwarnings("ignore::meshpar.ShardingWarning")


def loss(weights, x):
    """It gives every pass that depends on the mesh something to rewrite."""
    x = mp.shard_op(jnp.matmul, strategy=((2, 1, 1), None))(x, weights[0])
    x = lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None)), x, weights)[0]
    return jnp.square(x[:, :-1]).mean()


def snapshot(block):
    def values(given):
        return [(value, value.shape, value.microbatching, value.producer) for value in given]

    ops = [(op, op.microbatching, dict(op.params), values(op.inputs + op.outputs)) for op in block.walk()]
    return ops, [values(inner.params + inner.results) for inner in block.blocks()]


def test_one_trace_serves_many_plans_and_is_left_as_it_was():
    fn, args = jax.grad(loss), (shaped(4, 16, 16), shaped(16, 8, 16))
    settings = [
        (mp.ProcessMesh.grid(dp=2, sp=4), {"1": ["dp", "sp", None]}, None),
        (mp.ProcessMesh.grid(pp=2, dp=2), {"1": ["dp", ...], "0": mp.Spread("dp")}, mp.Pipeline(2)),
        (mp.ProcessMesh.grid(tp=8), {"0": [None, None, "tp"]}, None),
    ]
    call = Call(Signature(fn, ((), ()), ((), ()), UNKNOWN), args, {})
    traced = trace(fn, call, settings[0][0], UNKNOWN)
    before = snapshot(traced.block)
    for mesh, specs, pipeline in settings:
        config = Config(mesh, leaves_of(call, parse_patterns(specs, UNKNOWN), mesh), pipeline=pipeline)
        leaves = [replace(leaf, spreads=list(leaf.spreads)) for leaf in config.leaves]
        fresh = mp.jit(fn, mesh, specs=specs, pipeline=pipeline).plan(*args)
        for again in (Plan(plan(traced, config)) for _ in range(2)):
            assert (again.collectives, again.peak_memory) == (fresh.collectives, fresh.peak_memory)
        assert config.leaves == leaves
    assert snapshot(traced.block) == before


def test_advice_plans_again_without_tracing_again():
    calls = []

    def fn(w, x):
        calls.append(x)
        return mp.shard_tensor(x @ w, [None, None]) @ w

    step = mp.jit(fn, mp.ProcessMesh.grid(dp=4), specs={"x": ["dp", None]}, pipeline=mp.Pipeline(2))
    assert "Costly annotation" in str(step.plan(shaped(64, 64), shaped(512, 64)))
    assert len(calls) == 1


def calls_to_plan(step, *args):
    """Function calls measure work without a clock."""
    for cached in vars(route).values():
        if hasattr(cached, "cache_clear"):
            cached.cache_clear()
    with cProfile.Profile() as profile:
        step.plan(*args)
    return pstats.Stats(profile).total_calls


def on_axes(count):
    def layers(params, x):
        for up, down in params:
            x = x + jax.nn.gelu(x @ up) @ down
        return jnp.square(x).mean()

    axes = ["fsdp", "sp", "tp", "dp", "ep", "cp", "host"][:count]
    rows, positions = (tuple(a for a in names if a in axes) for names in (("host", "dp", "fsdp", "ep"), ("cp", "sp")))
    specs = {"1": [rows, positions, None], "0/*/0": ["fsdp", "tp"]}
    step = mp.jit(jax.grad(layers), mp.ProcessMesh.grid(**dict.fromkeys(axes, 2)), specs=specs)
    return step, [(shaped(256, 1024), shaped(1024, 256))] * 2, shaped(64, 128, 256)


def nested(depth, pipeline=None):
    def loops(w, x, depth):
        return lax.fori_loop(0, 2, lambda _, x: loops(w, x, depth - 1), x) if depth else jnp.tanh(x @ w)

    step = mp.jit(
        lambda w, x: loops(w, x, depth), mp.ProcessMesh.grid(dp=2), specs={"x": ["dp", None]}, pipeline=pipeline
    )
    return step, shaped(8, 8), shaped(8, 8)


def with_patterns(count):
    params = {f"w{i}": shaped(8, 8) for i in range(count)}
    return mp.jit(lambda p: p, mp.ProcessMesh.grid(x=2), specs={f"p/{key}": ["x", None] for key in params}), params


@pytest.mark.parametrize(
    ("make", "small", "large", "most"),
    [
        (on_axes, 4, 7, 4),
        (nested, 4, 12, 5),
        (lambda depth: nested(depth, mp.Pipeline(2)), 4, 12, 9),
        (with_patterns, 100, 1000, 11),
    ],
    ids=["mesh axes", "nesting", "nesting in a pipeline", "patterns"],
)
def test_the_work_of_planning_grows_gently(make, small, large, most):
    assert calls_to_plan(*make(large)) <= most * calls_to_plan(*make(small))


def test_annotations_that_clash_on_six_axes_are_not_priced_pair_by_pair(monkeypatch):
    def fn(x):
        x = mp.shard_tensor(jnp.sin(x), [("c", "d"), ("e", "f"), ("a", "b")])
        return mp.shard_tensor(jnp.cos(jnp.tanh(x)), [("e", "a"), ("b", "c"), ("f", "d")])

    mesh = mp.ProcessMesh.grid(**dict.fromkeys("abcdef", 2))
    step = mp.jit(fn, mesh, specs={"x": [("a", "f"), ("d", "b"), ("c", "e")]})
    costed = mock.Mock(wraps=route.renumbered)
    monkeypatch.setattr(model, "renumbered", costed)
    with pytest.warns(mp.ShardingWarning, match="one mesh axis at a time"):
        step.plan(shaped(64, 64, 64))
    assert 0 < len({call.args for call in costed.call_args_list}) < 2000
