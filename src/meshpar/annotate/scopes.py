"""Labels on a stretch of code. They ride on `jax.named_scope`, so they reach its backward pass too."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax

from meshpar.annotate.split_counts import SplitCounts
from meshpar.mesh import ProcessMesh

_enclosing = jax.make_user_context(default_value=None)  # Unlike a plain variable, it is in JAX's cache keys.
_as_written = jax.make_user_context(default_value=False)


def enclosing_mesh() -> ProcessMesh | None:
    """The mesh of the step that is being traced, if any."""
    return _enclosing.value


def tracing_step(mesh: ProcessMesh | None) -> AbstractContextManager[Any]:
    return _enclosing(mesh)


def as_written() -> AbstractContextManager[Any]:
    """Inside, `mp.experts` and a function with a rule just call the user's function, as they do outside a step."""
    return _as_written(True)


def is_planned() -> bool:
    """Whether what is being traced will be split."""
    return enclosing_mesh() is not None and not _as_written.value


@dataclass(frozen=True)
class Unsplit:
    """Around ops that stand for a call which meshpar would have split, had the user's function allowed it."""

    warning: str


@dataclass(frozen=True)
class OpScope:
    """Inside a `shard_op`. No mesh means the one given to `jit`."""

    mesh: ProcessMesh | None
    strategy: SplitCounts | None = None


class Label(str):
    """A scope's name that also holds what the scope means."""

    meaning: Any


def labelled(name: str, meaning: Any) -> AbstractContextManager[Any]:
    label = Label(name)
    label.meaning = meaning
    return jax.named_scope(label)
