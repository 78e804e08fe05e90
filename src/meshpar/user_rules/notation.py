"""Rules as text, as `register_rule` and `shard_op` take them.

b i, i j -> b j                                  a factor that a result lacks is summed
b _ (h g) _, b _ h _, b _ h _ -> b _ (h g) _     `_` is never split, and (h g) is a product, major factor first
"""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from meshpar.errors import ShardingError
from meshpar.layout.grid import Shape

_DIMENSION = re.compile(r"\(([^()]*)\)|(\S+)")
Names = list[list[str]]
"""For each dimension of a tensor, the names of its factors."""


class Factor(NamedTuple):
    name: Any
    """A factor that is never split has no name."""
    size: int


Factors = tuple[tuple[Factor, ...], ...]
"""For each dimension of a tensor, its factors, major first."""


def parse(text: Any, subject: str) -> tuple[list[Names], list[Names]]:
    """The names on the operands, and those on the results."""

    def names(tensor: str) -> Names:
        return [(product or single).split() for product, single in _DIMENSION.findall(tensor.replace("(", " ("))]

    sides = [list(map(names, side.split(","))) for side in (text.split("->") if isinstance(text, str) else ())]
    dims = [dim for side in sides for tensor in side for dim in tensor]
    if len(sides) != 2 or not all(dim and all(map(str.isidentifier, dim)) for dim in dims):
        raise ShardingError(
            f"{subject}: {text!r} is not a rule; name each dimension of the operands, then of the results, "
            "as in 'b i, i j -> b j'."
        )
    return sides[0], sides[1]


def factors_of(
    text: Any, operands: Sequence[Shape], results: Sequence[Shape], subject: str
) -> tuple[list[Factors], list[Factors]]:
    """The factors that the rule `text` gives tensors of these shapes."""
    left, right = parse(text, subject)
    left = left if operands or left != [[]] else []
    if [list(map(len, side)) for side in (left, right)] != [list(map(len, side)) for side in (operands, results)]:
        raise ShardingError(
            f"{subject}: the rule {text!r} does not fit operands {list(operands)} and results {list(results)}; "
            "give one name a dimension, with commas between tensors. Python numbers are not operands."
        )
    tensors = list(zip([*left, *right], [*operands, *results]))
    sizes = _sizes([dim for names, shape in tensors for dim in zip(names, shape)], f"{subject}: in the rule {text!r}")
    # No operand tells a device which shard of a new dimension to make, and a diagonal is not a block.
    splittable = {name for names in left for dim in names for name in dim} - {"_"}
    for names, _ in tensors:
        flat = [name for dim in names for name in dim]
        splittable -= {name for name in flat if flat.count(name) > 1}

    def factors(dim: list[str], size: int) -> tuple[Factor, ...]:
        rest = size // (math.prod(sizes[name] for name in dim if name != "_") or 1)
        return tuple(Factor(name if name in splittable else None, sizes.get(name, rest)) for name in dim)

    found = [tuple(map(factors, names, shape)) for names, shape in tensors]
    return found[: len(left)], found[len(left) :]


def _sizes(dims: list[tuple[list[str], int]], subject: str) -> dict[str, int]:
    """The size of each named factor. A product settles its last unknown factor."""
    sizes: dict[str, int] = {}

    def unknown(dim: tuple[list[str], int]) -> list[str]:
        return [name for name in dim[0] if name not in sizes]

    while dims:
        dim = names, size = min(dims, key=lambda dim: (len(unknown(dim)), len(dim[0])))
        dims.remove(dim)
        missing, known = unknown(dim), math.prod(sizes.get(name, 1) for name in names)
        shown = repr(names[0]) if len(names) == 1 else f"({' '.join(names)})"
        if len(missing) > 1:
            raise ShardingError(
                f"{subject}, nothing tells the sizes of {' and '.join(map(repr, missing))} in {shown}; let all but "
                "one of them stand alone on some dimension, or give that dimension one name."
            )
        if size % (known or 1) if missing else size != known:
            clash = (
                f"has size {size}, which {known} does not divide"
                if missing
                else f"has both size {known} and size {size}"
            )
            raise ShardingError(f"{subject}, {shown} {clash}; use two names, or `_`.")
        sizes.update((name, size // (known or 1)) for name in missing if name != "_")
    return sizes


def names_in(tensors: Sequence[Factors]) -> dict[Any, int]:
    """The size of each factor that may be split, in order of appearance."""
    return {name: size for tensor in tensors for dim in tensor for name, size in dim if name is not None}


def independent_names(operands: Sequence[Factors], results: Sequence[Factors]) -> set[Any]:
    """The factors whose rows the rule takes each alone, and that are whole dimensions."""
    compound = {factor.name for tensor in (*operands, *results) for dim in tensor if dim[1:] for factor in dim}
    return {name for name in names_in(results) if all(name in names_in([one]) for one in results)} - compound
