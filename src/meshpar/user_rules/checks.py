"""Holds a function's ordinary ops to its rule, along each factor that is split or padded. Its kernels are trusted."""

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from meshpar import compat
from meshpar.errors import ShardingError
from meshpar.graph.ir import Block
from meshpar.graph.site import Site
from meshpar.independence.labels import Along, FactorLabels
from meshpar.independence.proof import Obstacle, obstacle_to_padded_sums, obstacle_to_padding, obstacle_to_parts
from meshpar.independence.reading import kernels_in, read
from meshpar.independence.second_trace import Differs, label_changes, paired_ops
from meshpar.layout.grid import Shape
from meshpar.user_rules.kernel import Kernel
from meshpar.user_rules.notation import Factors, names_in


class Portion(NamedTuple):
    """What a device has of a factor."""

    size: int
    parts: int
    """The function must take the factor's rows in this many runs, each on its own."""


class Disproved(Exception):
    """A function's own ops do not let a factor of its rule be split, so the step is to be planned with it whole."""

    def __init__(self, kernel: Kernel, name: Any, reason: str) -> None:
        super().__init__(reason)
        self.key, self.reason = key_of(kernel, name), reason


def key_of(kernel: Kernel, name: Any) -> Hashable:
    """It is the same in all calls and passes of the function."""
    return kernel.source.subject, None if name in kernel.mapped else name


class Checks:
    def __init__(self, kernel: Kernel, types: Sequence[Any], site: Site) -> None:
        """`types` are those of the kernel's operands."""
        self._kernel, self._types, self._site = kernel, types, site
        self._traced = functools.cache(self._trace)

    def _trace(self, *sizes: tuple[Any, int]) -> Block:
        kernel = self._kernel
        operands, results = (_shapes(side, dict(sizes)) for side in (kernel.operands, kernel.results))
        return read(kernel.trace(list(map(compat.reshaped, self._types, operands)), results, False), self._site)

    def check(self, portions: Mapping[Any, Portion]) -> None:
        kernel = self._kernel
        kernel.source.check_unchanged(kernel.derivative, not kernel.mapped.issuperset(portions))
        # `vmap` keeps its rows apart, unless a gradient sums over them.
        mapped = {name for name in kernel.mapped if all(name in names_in([result]) for result in kernel.results)}
        portions = {name: portion for name, portion in portions.items() if name not in mapped}
        for name, portion in portions.items():
            if obstacle := self._obstacle(name, portion):
                raise self._disproved(name, obstacle)
        if len(portions) > 1:
            self._paired(*((name, portion.size) for name, portion in portions.items()))

    def takes_padding(self) -> bool:
        """Whether rows with a cotangent of zero add nothing to a gradient that sums over them."""
        kernel, first = self._kernel, self._traced()
        sums = [i for i, own in enumerate(kernel.results) if kernel.independent - names_in([own]).keys()]
        if not (kernel.derivative.reverse and sums):
            return True
        summing = Block(first.params, first.ops, [first.results[i] for i in sums])
        return not obstacle_to_padding(summing, first.params[kernel.known :], kernels_in(first))

    def _paired(self, *sizes: tuple[Any, int]) -> Any:
        shapes = _shapes(self._kernel.operands, dict(sizes))[: len(self._kernel.source.jaxpr.in_avals)]
        subject = f"{self._kernel.source.subject} ({self._site.phase} pass)"
        try:
            second = self._traced(*sizes)
        except ShardingError:
            raise
        except Exception as error:
            raise ShardingError(
                f"{subject}: its rule lets a device run it on operands {shapes}, but that fails with {error!r}; let it "
                "take its sizes from its arguments, or put `_` in its rule for each dimension that it needs replicated."
            ) from error
        try:
            return paired_ops(self._traced(), second)
        except Differs as difference:
            reason = (
                f"{subject} computes something else on operands {shapes}: {difference}; work out what depends on the "
                "sizes before the call, and pass it in"
            )
            raise Disproved(self._kernel, sizes[0][0], reason) from difference

    def _obstacle(self, name: Any, portion: Portion) -> Obstacle | None:
        kernel, first = self._kernel, self._traced()
        labels = self._labels(first, name, Portion(names_in(kernel.operands)[name], portion.parts))
        summed = [value for value, own in zip(first.results, kernel.results) if name not in names_in([own])]
        try:
            pairs = self._paired((name, portion.size))
        except Disproved as disproved:
            # A mean over the rows divides by their number too, but the mean is the fault to name.
            if pairs := getattr(disproved.__cause__, "pairs", None):
                label_changes(labels, pairs)
                if obstacle := obstacle_to_parts(labels, summed):
                    return obstacle
            raise
        label_changes(labels, pairs)
        if (obstacle := obstacle_to_parts(labels, summed)) or not summed:
            return obstacle
        on_device = self._labels(self._traced((name, portion.size)), name, portion._replace(parts=1))
        label_changes(on_device, {second: op for op, second in pairs.items()})
        is_backward = kernel.derivative.reverse
        return obstacle_to_padded_sums(labels, is_backward) or obstacle_to_padded_sums(on_device, is_backward)

    def _labels(self, block: Block, name: Any, portion: Portion) -> FactorLabels:
        tensors = zip((*block.params, *block.results), (*self._kernel.operands, *self._kernel.results))
        ends = [(value, _along(factors, name, portion.parts)) for value, factors in tensors]
        return FactorLabels(block, portion.size, ends, kernels_in(block))

    def _disproved(self, name: Any, obstacle: Obstacle) -> Disproved:
        rows = "the rows of a vmap around it" if name in self._kernel.mapped else f"the rows of {name!r}"
        reason = (
            f"{self._kernel.source.subject} does not keep to its rule in the {self._site.phase} pass, where "
            f"{obstacle.text(rows)}; do that outside the function"
        )
        return Disproved(self._kernel, name, reason)


def _shapes(tensors: Sequence[Factors], sizes: Mapping[Any, int]) -> list[Shape]:
    return [tuple(math.prod(sizes.get(name, size) for name, size in dim) for dim in tensor) for tensor in tensors]


def _along(tensor: Factors, name: Any, parts: int) -> Along | None:
    return next((Along(dim, outer, parts) for dim, outer in _places(tensor, name)), None)


def _places(tensor: Factors, name: Any) -> Iterator[tuple[int, int]]:
    for dim, factors in enumerate(tensor):
        for i, factor in enumerate(factors):
            if factor.name == name:
                yield dim, math.prod(major.size for major in factors[:i])
