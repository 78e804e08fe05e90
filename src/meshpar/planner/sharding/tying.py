"""Solves repeated layers once: variables whose surroundings look alike take the same option."""

import itertools
from collections import Counter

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
    by_id: dict[tuple[int, bool], int] = {}

    def number(array: np.ndarray, flipped: bool = False) -> int:
        key = (id(array), flipped)
        if key not in by_id:
            content = bytes([flipped, len(array) % 256]) + array.tobytes()
            by_id[key] = numbers.setdefault(content, len(numbers))
        return by_id[key]

    edges = [(a, b, costs) for a, around in problem.edges.items() for b, costs in around.items() if a < b]
    first, second = (np.array([edge[side] for edge in edges], np.intp) for side in (0, 1))
    forth, back = (np.array([number(costs, flipped) for *_, costs in edges], np.uint64) for flipped in (False, True))
    kinds = np.unique([number(own) for own in problem.own.values()], return_inverse=True)[1]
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
    matrices = {key: costs for key, (*_, costs) in zip(alike, edges)}
    for key, count in Counter(alike).items():
        smaller.add_edge(key[0], key[1], matrices[key] * count)
    return smaller, kinds.tolist()


def _mixed(x: np.ndarray) -> np.ndarray:
    """A hash that is the same in every process."""
    x = (x + np.uint64(1)) * _MIXER
    return (x ^ (x >> np.uint64(29))) * _MIXER
