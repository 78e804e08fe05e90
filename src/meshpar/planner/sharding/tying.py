"""Solves repeated layers once: variables whose surroundings look alike take the same option."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from meshpar.planner.sharding.problem import Problem

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_LEAST_HOPS = 6
"""Closer up, ops of different layers of a block look alike."""


def tied(problem: Problem, most: int) -> tuple[Problem, list[int]]:
    """A problem with a variable for each kind, and each variable's kind.

    Kinds are refined one hop at a time, for as long as there are at most `most` of them.
    """
    numbers: dict[bytes, int] = {}

    def numbered(arrays: Sequence[np.ndarray], flipped: bool = False) -> list[int]:
        """Arrays with equal contents get one number. Most are the same few objects, and each of those is read once."""
        ids, by_id = list(map(id, arrays)), {}
        for key, array in dict(zip(ids, arrays)).items():
            content = bytes([flipped, len(array) % 256]) + array.tobytes()
            by_id[key] = numbers.setdefault(content, len(numbers))
        return list(map(by_id.__getitem__, ids))

    first, second, matrices = problem.edge_list
    forth, back = (np.array(numbered(matrices, flipped), np.uint64) for flipped in (False, True))
    kinds = np.unique(numbered(list(problem.own.values())), return_inverse=True)[1]
    for hops in itertools.count():
        seen = _mixed(kinds.astype(np.uint64))
        around = _mixed(seen)
        np.add.at(around, first, _mixed(seen[second] + forth))
        np.add.at(around, second, _mixed(seen[first] + back))
        finer = np.unique(np.unique(around, return_inverse=True)[1] * len(kinds) + kinds, return_inverse=True)[1]
        if finer.max() == kinds.max() or (finer.max() >= most and hops >= _LEAST_HOPS):
            break
        kinds = finer
    _, examples, counts = np.unique(kinds, return_index=True, return_counts=True)
    smaller = Problem([problem.own[example] * count for example, count in zip(examples.tolist(), counts.tolist())])
    alike = list(zip(kinds[first].tolist(), kinds[second].tolist(), forth.tolist()))
    matrix_of = dict(zip(alike, matrices))
    for key, count in Counter(alike).items():
        smaller.add_edge(key[0], key[1], matrix_of[key] * count)
    return smaller, kinds.tolist()


def _mixed(x: np.ndarray) -> np.ndarray:
    """A hash that is the same in every process."""
    x = (x + np.uint64(1)) * _MIXER
    return (x ^ (x >> np.uint64(29))) * _MIXER
