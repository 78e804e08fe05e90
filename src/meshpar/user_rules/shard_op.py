"""`shard_op`: the layouts in which a function sees its arguments, and its rule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from meshpar.annotate.primitive import Annotation, Role, annotate
from meshpar.annotate.scopes import OpScope, is_planned, labelled
from meshpar.annotate.shard import annotate_tree, chosen_mesh
from meshpar.annotate.split_counts import SplitCounts, checked_counts
from meshpar.annotate.trees import is_array, parameter_names
from meshpar.errors import ShardingError
from meshpar.layout.spec import Spec
from meshpar.mesh import ProcessMesh, as_mesh
from meshpar.source import Line, calling_line
from meshpar.user_rules.call import call_with_rule
from meshpar.user_rules.notation import parse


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
    `register_rule`. It is taken on trust for the Pallas, FFI or callback kernels in `fn`, which are traced again at
    the shapes of each device and microbatch. The other ops must bear it out.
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
        on, positional = chosen_mesh(given), list(args)
        split = None if counts is None else SplitCounts(counts, subject)
        for index, specs in enumerate(counts or in_specs or ()):
            if specs is None:
                continue
            holder: Any = positional if index < len(args) else kwargs
            key = index if index < len(args) else _keyword(fn, index, kwargs, subject)
            if split is None:
                entry = f"{subject}, in_specs[{index}]"
                holder[key] = annotate_tree(holder[key], specs, on, Role.OPERAND, line, entry)
            else:
                holder[key] = _annotate_counts(holder[key], split, index, on, line)
        with labelled("shard_op", OpScope(on, split)):
            if rule is None or not is_planned():
                result = fn(*positional, **kwargs)
            else:
                result = call_with_rule(fn, rule, positional, kwargs, subject)
        return annotate_tree(result, out_specs, on, Role.RESULT, line, f"{subject}, out_specs")

    return annotated


def _keyword(fn: Callable[..., Any], index: int, kwargs: dict[str, Any], subject: str) -> str:
    names = parameter_names(fn)
    if index >= len(names) or names[index] not in kwargs:
        raise ShardingError(
            f"{subject}: in_specs has a spec for argument {index}, which this call does not pass; "
            "drop that spec or make it None."
        )
    return names[index]


def _annotate_counts(x: Any, strategy: SplitCounts, index: int, mesh: ProcessMesh | None, line: Line) -> Any:
    counts, subject = strategy.counts[index] or (), f"{strategy.subject}, strategy[{index}]"
    if not is_array(x) or len(counts) != np.ndim(x):
        found = f"has shape {np.shape(x)}" if is_array(x) else f"is a {type(x).__name__}"
        raise ShardingError(f"{subject} is {counts}, but the argument {found}; give one count a dimension, or None.")
    return annotate(x, Annotation(Spec(((),) * len(counts), None, mesh), Role.OPERAND, line, None, (strategy, index)))
