"""`shard_tensor` and `shard_op`: annotations inside a model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from meshpar.annotate.kernel_call import call_with_rule
from meshpar.annotate.notation import parse
from meshpar.annotate.primitive import Annotation, Role, annotate
from meshpar.annotate.scopes import OpScope, enclosing_mesh, labelled
from meshpar.annotate.split_counts import SplitCounts, checked_counts
from meshpar.annotate.trees import is_array, parameter_names, spec_per_leaf
from meshpar.errors import ShardingError
from meshpar.layout.spec import Spec, parse_spec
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
    return _annotate_tree(x, spec, _chosen(mesh), Role.TENSOR, line, subject, name)


def shard_op(
    fn: Callable[..., Any] | None = None,
    *,
    in_specs: Sequence[Any] | None = None,
    out_specs: Any = None,
    mesh: Any = None,
    strategy: Sequence[Sequence[int] | None] | None = None,
    rule: str | Callable[..., str] | None = None,
) -> Any:
    """Wraps or decorates `fn`, fixing how it sees its arguments and how its results lie.

    >>> y = mp.shard_op(jnp.matmul, in_specs=(["dp", None], [None, "tp"]))(x, w)

    `in_specs` runs over the positional parameters, however they are passed; `out_specs` is shaped like
    the result. None in place of a spec says nothing. How the arguments are stored is not affected.

    `strategy=((8, 1), (1, 1))` gives split counts in place of `in_specs`, over the ranks of the mesh or of
    a pipeline stage. Spare ranks repeat the work, and vary fastest.

    `rule="row _ -> row _"` says how `fn` may be split, over its positional arrays and in the notation of
    `register_rule`. `fn` and its gradient are then traced again at the shapes of each device and microbatch,
    which is what a Pallas or FFI kernel needs.
    """
    if fn is None:
        options = {"in_specs": in_specs, "out_specs": out_specs, "mesh": mesh, "strategy": strategy, "rule": rule}
        return functools.partial(shard_op, **options)
    line = calling_line()
    subject = f"shard_op of {getattr(fn, '__name__', type(fn).__name__)} at {line}"
    if not callable(fn):
        raise ShardingError(f"{subject}: {fn!r} is not callable; pass the function first and the specs by keyword.")
    if in_specs is not None and (not isinstance(in_specs, list | tuple) or any(isinstance(s, str) for s in in_specs)):
        raise ShardingError(
            f"{subject}: in_specs is {in_specs!r}; give a sequence with one spec an argument, such as (['dp', None],)."
        )
    if in_specs is not None and strategy is not None:
        raise ShardingError(f"{subject}: in_specs and strategy both say how it sees its arguments; keep one.")
    if rule is not None and not callable(rule):
        parse(rule, subject)
    given = None if mesh is None else as_mesh(mesh)
    counts = None if strategy is None else checked_counts(strategy, subject)

    @functools.wraps(fn, updated=())
    def annotated(*args: Any, **kwargs: Any) -> Any:
        on, positional = _chosen(given), list(args)
        split = None if counts is None else SplitCounts(counts, subject)
        for index, specs in enumerate(counts or in_specs or ()):
            if specs is None:
                continue
            holder: Any = positional if index < len(args) else kwargs
            key = index if index < len(args) else _keyword(fn, index, kwargs, subject)
            if split is None:
                entry = f"{subject}, in_specs[{index}]"
                holder[key] = _annotate_tree(holder[key], specs, on, Role.OPERAND, line, entry)
            else:
                holder[key] = _annotate_counts(holder[key], split, index, on, line)
        with labelled("shard_op", OpScope(on, split)):
            if rule is None or enclosing_mesh() is None:
                result = fn(*positional, **kwargs)
            else:
                result = call_with_rule(fn, rule, positional, kwargs, subject)
        return _annotate_tree(result, out_specs, on, Role.RESULT, line, f"{subject}, out_specs")

    return annotated


def _chosen(mesh: Any) -> ProcessMesh | None:
    return default_mesh() if mesh is None else as_mesh(mesh)


def _keyword(fn: Callable[..., Any], index: int, kwargs: dict[str, Any], subject: str) -> str:
    names = parameter_names(fn)
    if index >= len(names) or names[index] not in kwargs:
        raise ShardingError(
            f"{subject}: in_specs has a spec for argument {index}, which this call does not pass; "
            "drop that spec or make it None."
        )
    return names[index]


def _annotate_tree(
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


def _annotate_counts(x: Any, strategy: SplitCounts, index: int, mesh: ProcessMesh | None, line: Line) -> Any:
    counts, subject = strategy.counts[index] or (), f"{strategy.subject}, strategy[{index}]"
    if not is_array(x) or len(counts) != np.ndim(x):
        found = f"has shape {np.shape(x)}" if is_array(x) else f"is a {type(x).__name__}"
        raise ShardingError(f"{subject} is {counts}, but the argument {found}; give one count a dimension, or None.")
    return annotate(x, Annotation(Spec(((),) * len(counts), None, mesh), Role.OPERAND, line, None, (strategy, index)))


def _place(x: Any, spec: Any, role: Role) -> Any:
    if isinstance(x, jax.core.Tracer) or role is not Role.TENSOR or spec.mesh is None:
        return x
    # A JAX array has only even shards.
    layout = jax.P(*(spec.dividing(dim, size) or None for dim, size in enumerate(np.shape(x))))
    return jax.device_put(x, jax.NamedSharding(spec.mesh.to_jax(), layout))
