"""Traces a step with its shardings stripped, and pairs its results with its arguments."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType

from meshpar.annotate.primitive import Annotation, Role
from meshpar.annotate.trees import spec_per_leaf
from meshpar.errors import ShardingError
from meshpar.graph.importer import import_jaxpr
from meshpar.graph.ir import Block
from meshpar.graph.simplify import simplify
from meshpar.mesh import ProcessMesh, use_default_mesh
from meshpar.source import Line
from meshpar.trace.arrays import Form, to_arrays
from meshpar.trace.call import Call


@dataclass
class Traced:
    block: Block
    shapes: Any
    """Of (the result's arrays, the new state of each NNX argument)."""
    form: Form
    """Of the result."""


def abstract_mesh(mesh: ProcessMesh) -> AbstractMesh:
    return AbstractMesh(mesh.shape, mesh.dim_names, (AxisType.Auto,) * len(mesh.shape))


def trace(fn: Callable[..., Any], call: Call, mesh: ProcessMesh, line: Line) -> Traced:
    forms = []

    def flat(*leaves: Any) -> Any:
        args, objects = call.form.build(call.structure.unflatten(leaves))
        before = to_arrays(objects)[1] if objects else None
        result, form, _ = to_arrays(call.apply(fn, args), objects)
        states, after, _ = to_arrays(objects)
        if objects and after != before:
            raise ShardingError(
                f"the step given to mp.jit at {line} adds, removes or replaces attributes of an NNX argument; only "
                "its variables can be updated in place. Create them beforehand, or pop and return the new values."
            )
        forms.append(form)
        return result, states

    types = [jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in call.types]

    def under(context: AbstractMesh) -> Traced:
        # With no default mesh an annotation means the step's, so a cached trace holds under any.
        with jax.sharding.use_abstract_mesh(context), use_default_mesh(None):
            jaxpr, shapes = jax.make_jaxpr(flat, return_shape=True)(*types)
        block = import_jaxpr(jaxpr)
        simplify(block)
        return Traced(block, shapes, forms[-1])

    try:
        return under(abstract_mesh(mesh))  # lets `with_sharding_constraint` take a bare PartitionSpec
    except ValueError as error:
        if isinstance(error, ShardingError) or "mesh" not in str(error).lower():
            raise
        with contextlib.suppress(ValueError, RuntimeError):
            return under(AbstractMesh((), ()))  # a `shard_map` on another mesh needs no context around it
        raise ShardingError(
            f"the step given to mp.jit at {line} uses a JAX mesh that clashes with the step's, {mesh}. Give "
            f"shard_map and with_sharding_constraint `mesh.to_jax()`, whose axes are automatic. JAX said: {error}"
        ) from error


def output_annotations(traced: Traced, out_specs: Any, mesh: ProcessMesh, line: Line) -> list[Annotation | None]:
    subject = f"out_specs at {line}"
    specs = spec_per_leaf(out_specs, traced.shapes[0], subject)
    checked = [spec and spec.on_mesh(mesh, value.shape, subject) for spec, value in zip(specs, traced.block.results)]
    found = [Annotation(spec, Role.OUTPUT, line) if spec else None for spec in checked]
    return found + [None] * (len(traced.block.results) - len(found))


def pair_state(traced: Traced, call: Call) -> dict[int, int]:
    """From each result that is state to its argument, as indices of leaves."""
    block, trees = traced.block, call.structure.children()
    numbers = call.structure.unflatten(range(len(block.params)))
    result = jax.tree.structure(traced.shapes[0])
    pairs = dict(enumerate(jax.tree.leaves(call.form.states(numbers)), result.num_leaves))
    subtrees = list(_subtrees(result, 0))
    starts = itertools.accumulate((tree.num_leaves for tree in trees), initial=0)
    for slot, tree, start in sorted(zip(call.traced_slots, trees, starts), key=lambda found: not found[0].donated):
        params = range(start, start + tree.num_leaves)
        is_bare = tree.num_nodes == 1
        if (is_bare and not slot.donated) or not set(params).isdisjoint(pairs.values()):
            continue
        for first, subtree in subtrees:
            results = range(first, first + subtree.num_leaves)
            if subtree == tree and all(r not in pairs and _alike(block, r, p) for r, p in zip(results, params)):
                pairs.update(zip(results, params))
                break
    return pairs


def _alike(block: Block, result: int, param: int) -> bool:
    a, b = block.results[result], block.params[param]
    return (a.shape, a.dtype) == (b.shape, b.dtype)


def _subtrees(tree: Any, first: int) -> Iterator[tuple[int, Any]]:
    yield first, tree
    for child in tree.children():
        yield from _subtrees(child, first)
        first += child.num_leaves
