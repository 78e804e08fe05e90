"""Arguments and results as pytrees of arrays alone. NNX objects become their state; other leaves are held aside."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from meshpar.annotate.trees import is_array
from meshpar.nnx_objects import Changes, is_a, is_object


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """A leaf that is part of its tree's structure. The type is compared too, since 1 == 1.0 == True."""

    value: Any
    kind: type


@jax.tree_util.register_static
@dataclass(frozen=True)
class Updated:
    """Among results: the `index`th of the NNX objects that the step updates in place."""

    index: int


@jax.tree_util.register_static
@dataclass(frozen=True)
class Passed:
    """Among results: the `jax.Ref` that is the `index`th leaf of the arguments."""

    index: int


def without_references(tree: Any, references: Mapping[int, Any]) -> Any:
    """A trace cannot return a `jax.Ref`, and the state of an NNX argument may hold one."""
    known = {id(ref): Passed(i) for i, ref in references.items()}
    return jax.tree.map(lambda leaf: known.get(id(leaf), leaf), tree) if known else tree


def with_references(tree: Any, leaves: Sequence[Any]) -> Any:
    return jax.tree.map(lambda x: leaves[x.index] if isinstance(x, Passed) else x, tree, is_leaf=_is_held)


def _stops_at(value: object) -> bool:
    return is_object(value) or is_a(value, "flax.nnx", "State") or is_a(value, "equinox", "Module")


def _held(leaf: Any, numbers: bool) -> Any:
    is_traced = is_array(leaf) or isinstance(leaf, jax.Ref) or (numbers and isinstance(leaf, int | float | complex))
    return leaf if is_traced else Static(leaf, type(leaf))


def has_held_leaves(*trees: Any) -> bool:
    return any(map(_is_held, jax.tree.leaves(trees, is_leaf=_is_held)))


def _is_held(node: object) -> bool:
    return isinstance(node, Static | Updated | Passed)


def restored(tree: Any, objects: Sequence[Any] = ()) -> Any:
    """`tree` with what was held aside put back."""

    def restore(leaf: Any) -> Any:
        return leaf.value if isinstance(leaf, Static) else objects[leaf.index] if isinstance(leaf, Updated) else leaf

    return jax.tree.map(restore, tree, is_leaf=_is_held)


@dataclass(frozen=True)
class Form:
    """What it takes to make a tree again from its arrays."""

    outline: Any
    """The tree's structure down to its NNX objects."""
    places: tuple[int, ...]
    """Those objects have these positions among the outline's leaves."""
    graph: Any

    def states(self, arrays: Any) -> list[Any]:
        """The part of `arrays` that stands for each NNX object."""
        parts = self.outline.flatten_up_to(arrays) if self.places else []
        return [parts[place] for place in self.places]

    def build(
        self, arrays: Any, arguments: Sequence[Any] = (), into: Sequence[Any] | None = None
    ) -> tuple[Any, list[Any]]:
        """The tree, and its NNX objects: new ones, or those of `into`, updated in place."""
        if not self.places:
            return restored(arrays, arguments), []
        from flax import nnx

        if into is None:
            objects = nnx.merge(self.graph, joined(self.states(arrays)), copy=True)
        else:
            objects = update_objects(into, self.states(arrays))
        return self.around(arrays, objects, arguments), objects

    def around(self, arrays: Any, objects: Sequence[Any], arguments: Sequence[Any] = ()) -> Any:
        """The tree, with `objects` as they are."""
        found, parts = dict(zip(self.places, objects)), self.outline.flatten_up_to(arrays)
        return self.outline.unflatten(found[i] if i in found else restored(p, arguments) for i, p in enumerate(parts))


def joined(states: Sequence[Any]) -> Any:
    """The state of a list of objects."""
    return sys.modules["flax.nnx"].State(dict(enumerate(states)))


def separated(state: Any, count: int) -> list[Any]:
    return [state[i] if i in state else sys.modules["flax.nnx"].State({}) for i in range(count)]


def update_objects(objects: Sequence[Any], states: Sequence[Any]) -> list[Any]:
    try:
        for target, state in zip(objects, states):
            sys.modules["flax.nnx"].update(target, state)
    except ValueError:  # It cannot replace an array in a tuple or a dataclass. Building them anew can, but is slower.
        with Changes(objects) as changes:
            graph, unchanged = changes.split(changes.copies())
            changes.apply(graph, _keeping_references(joined(states), unchanged))
    return list(objects)


def _keeping_references(state: Any, unchanged: Any) -> Any:
    """In place of a variable that holds a `jax.Ref`, NNX wants its own mark, which `unchanged` has."""
    nnx = sys.modules["flax.nnx"]
    new, old = (dict(nnx.to_flat_state(one)) for one in (state, unchanged))
    kept = {path: old[path] for path in new if any(isinstance(x, jax.Ref) for x in jax.tree.leaves(new[path]))}
    return nnx.from_flat_state(new | kept) if kept else state


def to_arrays(tree: Any, arguments: Sequence[Any] = (), numbers: bool = True) -> tuple[Any, Form, list[Any]]:
    """The arrays of `tree`, its form, and its NNX objects other than `arguments`. `numbers` count as arrays."""
    parts, outline = jax.tree.flatten(tree, is_leaf=_stops_at)
    known = {id(argument): Updated(i) for i, argument in enumerate(arguments)}
    places = []
    for i, part in enumerate(parts):
        if isinstance(part, jax.Array):
            continue
        if is_object(part):
            parts[i] = known.get(id(part), part)
            places += [] if id(part) in known else [i]
        elif is_a(part, "equinox", "Module"):  # Its numbers are settings, such as a dropout rate.
            parts[i] = jax.tree.map(lambda leaf: _held(leaf, False), part)
        elif not _stops_at(part):
            parts[i] = _held(part, numbers)
    objects, graph = [parts[i] for i in places], None
    if objects:
        # Together, and whatever `nnx.set_graph_mode` says, so that what they share stays shared.
        graph, state = sys.modules["flax.nnx"].split(objects, graph=True)
        for i, own in zip(places, separated(state, len(places))):
            parts[i] = own
    return outline.unflatten(parts), Form(outline, tuple(places), graph), objects
