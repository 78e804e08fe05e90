"""What the graph keeps of `jax.checkpoint`: which ops are recomputed, and the names of values."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import meshpar as mp
from meshpar.program import Run

MESH = mp.ProcessMesh.grid(dp=4)


def layer(x, w):
    return jnp.tanh(checkpoint_name(x @ w, "hidden"))


def unrolled(layer, ws, x):
    return layer(layer(x, ws[0]), ws[1])


def scanned(layer, ws, x):
    return lax.scan(lambda h, w: (layer(h, w), None), x, ws)[0]


def runs(fn, rows=16, mesh=MESH, **options):
    args = jax.ShapeDtypeStruct((2, 8, 8), "float32"), jax.ShapeDtypeStruct((rows, 8), "float32")
    plan = mp.jit(lambda ws, x: fn(ws, x), mesh, specs={"x": ["dp", None]}, **options).plan(*args)
    return [instr for instr in plan._planned.completion.program.walk() if isinstance(instr, Run)]


def gradient(stack, layer):
    return jax.grad(lambda ws, x: jnp.sin(stack(layer, ws, x)).sum())


def tagged(runs, name):
    return [run.op for run in runs if any(name in buffer.value.tags for buffer in run.results)]


@pytest.mark.parametrize(("stack", "layers"), [(unrolled, 2), (scanned, 1)])
@pytest.mark.parametrize("inner", [layer, jax.jit(layer)], ids=["plain", "in a call"])
def test_only_the_second_forward_pass_is_recomputed(stack, layers, inner):
    sites = [run.site for run in runs(gradient(stack, jax.checkpoint(inner))) if run.op.name == "dot_general"]
    assert [site.phase for site in sites if site.recomputed] == ["backward"] * layers


def test_a_scope_of_a_like_name_is_not_recomputed():
    scoped = jax.named_scope("no_rematted_computation")(layer)
    assert not any(run.site.recomputed for run in runs(gradient(unrolled, scoped)))


@pytest.mark.parametrize("rows", [16, 14], ids=["even", "padded"])
def test_a_name_stays_on_a_value_and_on_its_recomputation(rows):
    ops = tagged(runs(gradient(scanned, jax.checkpoint(layer)), rows), "hidden")
    assert [(op.name, op.site.recomputed) for op in ops] == [("dot_general", False), ("dot_general", True)]


def test_a_name_reaches_the_stages_of_a_pipeline():
    mesh, pipeline = mp.ProcessMesh.grid(pp=2, dp=2), mp.Pipeline(microbatches=2)
    ops = tagged(runs(gradient(unrolled, layer), mesh=mesh, pipeline=pipeline), "hidden")
    assert [op.name for op in ops] == ["dot_general"] * 2


def test_merged_values_have_the_names_of_both():
    found = runs(lambda ws, x: checkpoint_name(jnp.sin(x), "first") * checkpoint_name(jnp.sin(x), "second"))
    assert [run.results[0].value.tags for run in found if run.op.name == "sin"] == [{"first", "second"}]
