"""A `custom_partitioning` op is split by its own rule and its own partition function, which are not taken on trust."""

import jax
import jax.numpy as jnp
import pytest
from jax import NamedSharding, P, lax
from jax.experimental.custom_partitioning import custom_partitioning

import meshpar as mp
from helpers import assert_close, compiled_bytes, normal, plain
from kernels import fused_softmax

MESH = mp.ProcessMesh.grid(dp=4, tp=2)
X, W = normal(16, 8), normal(8, 8) / 3

pytestmark = pytest.mark.filterwarnings("ignore:No annotation reaches")


def partitioned(fn, partition, rule, **options):
    op = custom_partitioning(lambda *args: fn(*args))
    op.def_partition(partition, sharding_rule=rule, **options)
    return lambda *args: op(*args)


def keeping_rows(mesh, args, result):
    rows = NamedSharding(mesh, P(args[0].sharding.spec[0]))
    return mesh, fused_softmax, rows, (rows,)


def as_offered(lower_fn):
    def partition(mesh, args, result):
        shardings = jax.tree.map(lambda x: x.sharding, (result, args))
        return mesh, lambda *pieces: lower_fn(args[0].sharding.spec, *pieces), *shardings

    return partition


def softmax_across(spec, x):
    highest = lax.pmax(x.max(1, keepdims=True), spec[1] or ())
    return jnp.exp(x - highest) / lax.psum(jnp.exp(x - highest).sum(1, keepdims=True), spec[1] or ())


def rule_from_types(mesh, operands, results):
    names = " ".join(f"d{dim}" for dim in range(operands[0].rank))
    return f"{names} -> {names}", {"need_replication_factors": (f"d{len(results[0].shape) - 1}",)}


SOFTMAXES = {
    "a factor that needs replication": (keeping_rows, "i j -> i j", {"need_replication_factors": ("j",)}),
    "a partition function that wants less": (keeping_rows, "...j -> ...j", {}),
    "a rule from the types": (keeping_rows, rule_from_types, {}),
    "collectives of its own": (as_offered(softmax_across), "i j -> i j", {}),
}


@pytest.mark.filterwarnings("ignore:custom_partitioning at")
@pytest.mark.parametrize("pipeline", [None, mp.Pipeline(2)], ids=["plain", "pipelined"])
@pytest.mark.parametrize("name", SOFTMAXES)
def test_rows_stay_split_and_columns_are_right(name, pipeline):
    *given, options = SOFTMAXES[name]
    softmax = partitioned(fused_softmax, *given, **options)
    step = mp.jit(
        lambda w, x: softmax(x @ w) @ w, MESH, specs={"x": ["dp", None], "w": [None, "tp"]}, pipeline=pipeline
    )
    assert_close(step(W, X), jax.nn.softmax(X @ W) @ W)
    assert all(c.axes == ("tp",) for c in step.plan(W, X).collectives)
    assert step.plan(W, X).bytes_sent == pytest.approx(compiled_bytes(step, W, X), rel=0.02)


def test_its_collectives_are_counted():
    step = mp.jit(
        partitioned(jax.nn.softmax, as_offered(softmax_across), "i j -> i j"), MESH, specs={"0": ["dp", "tp"]}
    )
    found = step.plan(normal(16, 4096)).collectives
    assert [(c.kind, c.axes, c.shape) for c in found] == [("all-reduce", ("tp",), (4, 1))] * 2


def gram(x):
    return x.T @ x / len(X)


def test_a_last_psum_is_left_to_the_planner_and_so_waits_for_the_last_microbatch():
    op = partitioned(gram, as_offered(lambda spec, x: lax.psum(x.T @ x, spec[0] or ()) / len(X)), "i j -> k l")
    step = mp.jit(lambda w, x: op(x @ w), MESH, specs={"x": ["dp", None]}, pipeline=mp.Pipeline(2))
    with pytest.warns(mp.ShardingWarning):
        assert_close(step(W, X), gram(X @ W))
    assert [(c.kind, c.count) for c in step.plan(W, X).collectives] == [("all-reduce", 1)]
    assert step.plan(W, X).flops == 2 * (2 * 4 * 8 * 8)


def centre(x):
    return x - x.mean(0)


def test_one_that_combines_rows_is_right_and_is_refused_in_a_pipeline():
    op = partitioned(centre, as_offered(lambda spec, x: x - lax.pmean(x.mean(0), spec[0] or ())), "i j -> i j")
    options = {"fn": lambda w, x: op(x @ w) @ w, "mesh": MESH, "specs": {"x": ["dp", None]}}
    assert_close(mp.jit(**options)(W, X), centre(X @ W) @ W)
    with pytest.raises(mp.ShardingError, match=r"custom_partitioning at test_custom_part.*communicates along"):
        mp.jit(**options, pipeline=mp.Pipeline(2)).plan(W, X)


@pytest.mark.parametrize("mesh", [MESH, mp.ProcessMesh.grid(dp=1, tp=2)], ids=["dp=4", "dp=1"])
def test_a_collective_over_an_axis_written_into_it_keeps_the_microbatches_out(mesh):
    op = partitioned(centre, as_offered(lambda _, x: x - lax.pmean(x.mean(0), "dp")), "i j -> i j")
    with pytest.raises(mp.ShardingError, match="communicates along"):
        mp.jit(lambda w, x: op(x @ w) @ w, mesh, specs={"x": ["dp", None]}, pipeline=mp.Pipeline(2)).plan(W, X)


@pytest.mark.filterwarnings("ignore:custom_partitioning at")
@pytest.mark.parametrize("spec", [["dp", None], ["dp", "tp"], [None, "tp"], [("dp", "tp"), None], ["tp", None]])
def test_a_sum_over_an_axis_written_into_it_runs_only_where_that_axis_fits(spec):
    op = partitioned(lambda x: x.sum(0), as_offered(lambda _, x: lax.psum(x.sum(0), "dp")), "i j -> j")
    assert_close(mp.jit(op, MESH, specs={"0": spec})(X), X.sum(0))


def test_one_that_declines_every_split_runs_whole_with_a_warning():
    def decline(mesh, args, result):
        raise ValueError("no")

    with pytest.warns(mp.ShardingWarning, match="custom_partitioning at .* replicated operands .* along 'dp'"):
        assert_close(mp.jit(partitioned(centre, decline, "i j -> i j"), MESH, specs={"0": ["dp", None]})(X), centre(X))


def test_static_arguments_trees_and_products_of_factors():
    def halves(pair, count):
        return {"sum": (pair[0] + pair[1]).reshape(-1, count, 8).sum(1)}

    op = custom_partitioning(halves, static_argnums=(1,))

    def partition(count, mesh, args, result):
        return mesh, lambda pair: halves(pair, count), *jax.tree.map(lambda x: x.sharding, (result, args))

    op.def_partition(partition, sharding_rule="(i n) j, (i n) j -> i j", n=2, need_replication_factors=("n", "j"))
    step = mp.jit(lambda x: op((x, jnp.sin(x)), 2), MESH, specs={"x": [("dp", "tp"), None]})
    assert_close(step(X), plain(lambda x: halves((x, jnp.sin(x)), 2), X))
    assert step.plan(X).bytes_sent == 0


def test_with_no_rule_it_is_the_function_that_it_wraps():
    step = mp.jit(partitioned(jnp.sin, None, None), MESH, specs={"0": ["dp", "tp"]})
    assert_close(step(X), jnp.sin(X))
    assert step.plan(X).bytes_sent == 0
