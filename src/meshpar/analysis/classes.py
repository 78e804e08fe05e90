"""Dimensions that the rules join form classes: batch, heads, vocabulary, ..."""

from collections.abc import Iterable
from typing import NamedTuple

from meshpar.analysis.strategy_graph import Node
from meshpar.graph.ir import Value


class Part(NamedTuple):
    """One factor of a dimension that has several."""

    of: int
    """Its class."""
    size: int
    before: int
    """The product of the sizes of the factors major to it."""
    replicated: bool


class Compound(NamedTuple):
    """A class whose dimensions are the product of others', as a reshape says."""

    of: int
    parts: tuple[Part, ...]


class Classes:
    """Finding the classes also fills in each node's `classes`."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._parents: list[int] = []
        self._first: dict[Value, int] = {}
        nodes, products = list(nodes), []
        for node in nodes:
            found = [-1] * len(node.rule.sizes)
            for value, dims in node.tensors():
                first = self._first.get(value)
                if first is None:
                    first = self._first[value] = self._fresh(len(dims))
                for dim, factors in enumerate(dims):
                    if len(factors) > 1:
                        products.append((first + dim, node, factors))
                    elif value.shape[dim] > 1 and found[factors[0]] >= 0:
                        self._join(found[factors[0]], first + dim)
                    elif value.shape[dim] > 1:
                        found[factors[0]] = first + dim
            node.classes = [self._fresh(1) if number < 0 else number for number in found]
            for a, b in node.rule.kin:
                self._join(node.classes[a], node.classes[b])
        for node in nodes:
            node.classes = list(map(self._root, node.classes))
        self.stepped = {node.classes[factor] for node in nodes for factor in node.rule.stepped}
        self.below: dict[int, list[Compound]] = {}
        self.above: dict[int, list[tuple[int, Part]]] = {}
        found_compounds = (Compound(self._root(dim), _parts(node, factors)) for dim, node, factors in products)
        for compound in dict.fromkeys(found_compounds):
            self.below.setdefault(compound.of, []).append(compound)
            for part in compound.parts:
                self.above.setdefault(part.of, []).append((compound.of, part))

    def of(self, value: Value, dim: int) -> int:
        return self._root(self._first[value] + dim)

    def _fresh(self, count: int) -> int:
        first = len(self._parents)
        self._parents += range(first, first + count)
        return first

    def _root(self, number: int) -> int:
        parents = self._parents
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    def _join(self, a: int, b: int) -> None:
        low, high = sorted((self._root(a), self._root(b)))
        self._parents[high] = low


def _parts(node: Node, factors: tuple[int, ...]) -> tuple[Part, ...]:
    parts, before = [], 1
    for factor in factors:
        parts.append(Part(node.classes[factor], node.rule.sizes[factor], before, factor in node.rule.replicated))
        before *= node.rule.sizes[factor]
    return tuple(parts)
