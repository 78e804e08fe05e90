"""Where the rows of a padded dimension lie. Padding may hold anything, NaN included.

Extent.padded(3, 4)                                   a b c .
Extent.product([Extent.whole(2), Extent.padded(3, 4)])    a b c . d e f .     a flattened [2, 3]
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Extent(NamedTuple):
    rows: int
    """How many the user's dimension has."""
    size: int
    digits: tuple[tuple[int, int], ...]
    """The rows and the size of each factor, major first. All but the first are padded."""

    @staticmethod
    @functools.lru_cache(maxsize=1 << 12)
    def whole(rows: int) -> Extent:
        return Extent.padded(rows, rows)

    @staticmethod
    def padded(rows: int, size: int) -> Extent:
        return Extent(rows, size, ((rows, size),))

    @staticmethod
    def product(factors: Iterable[Extent]) -> Extent:
        digits = [(1, 1)]
        for rows, size in (digit for factor in factors for digit in factor.digits):
            major = digits.pop() if rows == size or digits == [(1, 1)] else (1, 1)
            digits.append((major[0] * rows, major[1] * size))
        return Extent(math.prod(rows for rows, _ in digits), math.prod(size for _, size in digits), tuple(digits))

    @property
    def is_padded(self) -> bool:
        return self.size > self.rows

    @property
    def is_interleaved(self) -> bool:
        """Whether some padding lies between the rows, so that a row's position is not its number."""
        return len(self.digits) > 1

    def factored(self, counts: Sequence[int]) -> list[Extent] | None:
        """The inverse of `product`, for factors with these numbers of rows, if the padding allows it."""
        left, factors = list(self.digits), list[Extent]()
        for count in reversed(counts[1:]):
            taken: list[Extent] = []
            while count > 1:
                rows, size = left.pop()
                if count % rows == 0:
                    taken, count = [Extent.padded(rows, size), *taken], count // rows
                elif rows % count == 0 and size % count == 0:
                    left.append((rows // count, size // count))
                    taken, count = [Extent.whole(count), *taken], 1
                else:
                    return None
            factors.insert(0, Extent.product(taken))
        return [Extent.product(Extent.padded(*digit) for digit in left), *factors]

    def position(self, number: int) -> int:
        """Where the row of this number lies."""
        position, stride = 0, 1
        for rows, size in reversed(self.digits[1:]):
            position, number, stride = position + number % rows * stride, number // rows, stride * size
        return position + number * stride

    def read(self, positions: Any) -> tuple[Any, Any]:
        """The number of the row at each of `positions`, and whether a row is there."""
        number, is_row, stride = 0, True, 1
        for rows, size in reversed(self.digits[1:]):
            digit, positions = positions % size, positions // size
            number, is_row = number + digit * np.asarray(stride, digit.dtype), is_row & (digit < rows)
            stride *= rows
        if not self.is_interleaved:
            return positions, positions < self.rows
        return number + positions * np.asarray(stride, positions.dtype), is_row & (positions < self.digits[0][0])


Extents = tuple[Extent, ...]
"""A tensor has one for each dimension."""


def has_padding(extents: Extents) -> bool:
    return any(extent.is_padded for extent in extents)
