"""NNX objects: which are shared, and how a step's changes to their structure reach the originals."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from meshpar.errors import ShardingError

_TAG = "meshpar"


def is_a(value: object, module: str, *names: str) -> bool:
    """Without importing `module`: if the user has not, nothing is of its types."""
    found = sys.modules.get(module)
    return found is not None and isinstance(value, tuple(getattr(found, name) for name in names))


def is_object(value: object) -> bool:
    return is_a(value, "flax.nnx", "Pytree", "Variable")


def is_changed_in_another_trace(error: Exception) -> bool:
    """Whether NNX refuses to change an object that was made outside. Some of its transforms raise a `ValueError`."""
    return type(error).__name__ == "TraceContextError" or "node from different trace level" in str(error)


@contextmanager
def kept_unchanged(copies: Any, message: str) -> Iterator[None]:
    """Refuses a change to the NNX objects among `copies`. Flax would let it pass, and it would be lost."""
    objects = [part for part in jax.tree.leaves(copies, is_object) if is_object(part)]
    before = jax.tree.leaves(objects)
    yield
    if list(map(id, jax.tree.leaves(objects))) != list(map(id, before)):
        raise ShardingError(message)


def parts_of(objects: Any) -> set[int]:
    """The ids of all the modules and variables in `objects`."""
    return {id(node) for _, node in sys.modules["flax.nnx"].iter_graph(objects, graph=True) if is_object(node)}


def shared_paths(objects: Sequence[Any]) -> Iterator[list[tuple[Any, ...]]]:
    """For each module or variable that is reached in several ways, its paths. They start with an object's index."""
    yield from sys.modules["flax.nnx"].find_duplicates(list(objects)) if objects else ()


def frozen(value: Any) -> Any:
    """`value` if it can be hashed, or else what it holds just now. NNX lets static attributes be lists and the like."""
    try:
        hash(value)
    except TypeError:
        if dataclasses.is_dataclass(value):
            return type(value), *(frozen(getattr(value, field.name, None)) for field in dataclasses.fields(value))
        if isinstance(value, list | tuple | set | Mapping):
            return type(value), *map(frozen, value.items() if isinstance(value, Mapping) else value)
    return value


class Changes:
    """Follows objects through a trace, as `nnx.jit` does. Use it as a context, and work on `copies`."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._nnx, self._objects = sys.modules["flax.nnx"], list(objects)
        self._context = self._nnx.update_context(_TAG)

    def __enter__(self) -> Changes:
        self._context.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._context.__exit__(*error)

    def copies(self) -> list[Any]:
        graph, state = self.split(self._objects)
        with self._nnx.merge_context(_TAG, True) as context:
            return list(context.merge(graph, state))

    def split(self, objects: Sequence[Any]) -> tuple[Any, Any]:
        """The graph of the changed copies knows which original each of its nodes was."""
        with self._nnx.split_context(_TAG) as context:
            return context.split(list(objects))

    def apply(self, graph: Any, state: Any) -> list[Any]:
        """Makes the originals like the copies that gave `graph`."""
        self.split(self._objects)
        with self._nnx.merge_context(_TAG, False) as context:
            return list(context.merge(graph, state))
