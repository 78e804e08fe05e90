"""`shard_tensor`: an annotation inside a model."""

from typing import Any

import jax
import numpy as np

from meshpar.annotate.primitive import Annotation, Role, annotate
from meshpar.annotate.trees import is_array, spec_per_leaf
from meshpar.errors import ShardingError
from meshpar.layout.spec import parse_spec
from meshpar.mesh import ProcessMesh, as_mesh, default_mesh
from meshpar.source import Line, calling_line


def shard_tensor(x: Any, spec: Any, *, mesh: Any = None, name: str | None = None) -> Any:
    """Returns `x` annotated with `spec`; use the result. Its cotangent gets the same layout.

    >>> h = mp.shard_tensor(h, ["dp", None, "tp"], name="hidden")

    On an argument of the step it fixes how that argument is stored. Outside `mp.jit` a tracer passes
    unchanged, and a concrete array is placed if a mesh is known. `name` is its key in `plan.tensors`.
    """
    line = calling_line()
    if name is not None and not isinstance(name, str):
        raise ShardingError(f"shard_tensor at {line}: name is {name!r}; give a string, its key in plan.tensors.")
    subject = f"{name} (shard_tensor at {line})" if name else f"shard_tensor at {line}"
    if spec is None:
        parse_spec(spec, subject)
    return annotate_tree(x, spec, chosen_mesh(mesh), Role.TENSOR, line, subject, name)


def chosen_mesh(mesh: Any) -> ProcessMesh | None:
    return default_mesh() if mesh is None else as_mesh(mesh)


def annotate_tree(
    tree: Any, specs: Any, mesh: ProcessMesh | None, role: Role, line: Line, subject: str, name: str | None = None
) -> Any:
    if specs is None:
        return tree
    pairs, structure = jax.tree.flatten_with_path(tree)
    leaves = []
    for (keys, leaf), spec in zip(pairs, spec_per_leaf(specs, tree, subject, mesh)):
        if spec is not None and is_array(leaf):
            if spec.mesh is not None:
                spec = spec.on_mesh(spec.mesh, np.shape(leaf), subject)
            path = name and name + "".join(f"/{jax.tree_util.keystr((key,), simple=True)}" for key in keys)
            leaf = _place(annotate(leaf, Annotation(spec, role, line, path)), spec, role)
        leaves.append(leaf)
    return structure.unflatten(leaves)


def _place(x: Any, spec: Any, role: Role) -> Any:
    if isinstance(x, jax.core.Tracer) or role is not Role.TENSOR or spec.mesh is None:
        return x
    # A JAX array has only even shards.
    layout = jax.P(*(spec.dividing(dim, size) or None for dim, size in enumerate(np.shape(x))))
    return jax.device_put(x, jax.NamedSharding(spec.mesh.to_jax(), layout))
