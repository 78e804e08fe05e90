"""An annotation puts its axis on a class, and reshapes carry it to the classes of their factors.

An op may split only along what reached it, so completion never invents a kind of parallelism, and
every split has an origin.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshpar.analysis.classes import Classes, Compound
from meshpar.analysis.constraints import constraint_of, fitted
from meshpar.analysis.strategy_graph import StrategyGraph
from meshpar.annotate.primitive import Annotation
from meshpar.graph.ir import Value
from meshpar.layout.grid import Grid

_MOST_AXES = 6
"""Each further piece of an axis multiplies every op's strategies."""
_MOST_PLACES = 3
"""For an axis in a class, beyond what is annotated. Reshapes in a loop would carry it to every place."""


class Mark(NamedTuple):
    """`axis` may split a class's dimensions at `outer`, as in `Split`."""

    axis: int
    outer: int


class Origin(NamedTuple):
    annotation: Annotation | None
    """The microbatch axis has no annotation."""
    value: Value
    dim: int


class Marks:
    def __init__(self, classes: Classes, grid: Grid) -> None:
        self.classes, self.grid = classes, grid
        self.on: dict[int, dict[Mark, Origin]] = {}
        self.cuts: set[int] = set()
        """Where the grid should be cut, because an axis lies across two factors."""
        self._carried: Counter[tuple[int, int]] = Counter()
        self._queue: deque[tuple[int, Mark, bool]] = deque()

    def seed(self, origin: Origin, mark: Mark, may_slide: bool = True) -> None:
        self._add(self.classes.of(origin.value, origin.dim), mark, origin, may_slide)

    def seed_class(self, number: int, mark: Mark, origin: Origin) -> None:
        """Marks a class, and exactly the same places in those that reshapes join it to."""
        self._add(number, mark, origin, False)
        self.spread()

    def at(self, value: Value, dim: int) -> dict[Mark, Origin]:
        return self.on.get(self.classes.of(value, dim), {})

    def spread(self) -> None:
        while self._queue:
            number, mark, may_slide = self._queue.popleft()
            origin = self.on[number][mark]
            for compound in self.classes.below.get(number, ()):
                for part, lowered, slid in self._lowered(compound, mark, may_slide):
                    self._carry(part, lowered, origin, may_slide and not slid)
            for whole, factor in self.classes.above.get(number, ()):
                if factor.size % (mark.outer * self.grid.sizes[mark.axis]) == 0:
                    self._carry(whole, Mark(mark.axis, mark.outer * factor.before), origin, False)

    def make_way_for_microbatches(self, microbatch_axis: int) -> None:
        """Where the microbatch axis takes a dimension's major digits, the axes there move down by as many.

        If that leaves an axis across two factors, as in `per_microbatch`'s [slices, rows], it may take the minor one.
        """
        self.spread()
        self._carried.clear()
        slices = self.grid.sizes[microbatch_axis]
        for number, marks in list(self.on.items()):
            for _, outer in [mark for mark in marks if mark.axis == microbatch_axis]:
                moved = [(m, origin) for m, origin in marks.items() if m.axis != microbatch_axis and m.outer >= outer]
                if any(m.outer % (outer * slices) for m, _ in moved):
                    for mark, origin in moved:
                        lower = Mark(mark.axis, mark.outer * slices)
                        self._add(number, lower, origin, False)
                        for compound in self.classes.below.get(number, ()):
                            if not any(self._lowered(compound, lower, False)):
                                self._add(compound.parts[-1].of, mark, origin, False)
        self.spread()

    def _carry(self, number: int, mark: Mark, origin: Origin, may_slide: bool) -> None:
        if self._carried[number, mark.axis] < _MOST_PLACES and mark not in self.on.get(number, ()):
            self._carried[number, mark.axis] += 1
            self._add(number, mark, origin, may_slide)

    def _add(self, number: int, mark: Mark, origin: Origin, may_slide: bool) -> None:
        marks = self.on.setdefault(number, {})
        if mark not in marks:
            marks[mark] = origin
            self._queue.append((number, mark, may_slide))

    def _lowered(self, compound: Compound, mark: Mark, may_slide: bool) -> Iterator[tuple[int, Mark, bool]]:
        """The factor that `mark` lies on; and, if it is of no use there, the next one that it divides."""
        size = self.grid.sizes[mark.axis]
        at = max(i for i, part in enumerate(compound.parts) if part.before <= mark.outer)
        part = compound.parts[at]
        outer, misaligned = divmod(mark.outer, part.before)
        if misaligned:
            return
        usable = not part.replicated and part.of not in self.classes.stepped
        if part.size % (outer * size) == 0:
            yield part.of, Mark(mark.axis, outer), False
            if usable:
                return
        elif usable and may_slide and self.cut(mark.axis, part.size / outer):
            return
        for later in compound.parts[at + 1 :] if may_slide else ():
            if not later.replicated and later.size % (outer * size) == 0:
                yield later.of, Mark(mark.axis, outer), True
                return

    def cut(self, axis: int, major: float) -> bool:
        """Asks for `axis` in two pieces, the first of size `major`, if that can be."""
        grid = self.grid
        if axis in (*grid.mpmd, grid.microbatch_axis) or major <= 1 or major % 1 or grid.sizes[axis] % major:
            return False
        cut = grid.span(axis).end // int(major)
        if len(grid.devices) + len(self.cuts | {cut}) > _MOST_AXES or not grid.can_cut(self.cuts | {cut}):
            return False
        self.cuts.add(cut)
        return True


def propagate(graph: StrategyGraph, grid: Grid, classes: Classes | None = None) -> Marks:
    """The marks of every annotation, on `grid` cut as finely as they need."""
    classes, grid = classes or Classes(graph.nodes), fitted(grid, graph.annotated())
    while True:
        marks = Marks(classes, grid)
        for annotation, value in graph.annotated():
            for axis, split in constraint_of(annotation, value, grid).asked:
                marks.seed(Origin(annotation, value, split.dim), Mark(axis, split.outer))
        marks.spread()
        if not marks.cuts:
            return marks
        grid = grid.cut(marks.cuts)


def batch_marks(classes: Classes, batch: Sequence[Value], grid: Grid) -> Marks:
    """Where the rows of a batch lie. An axis of size 1 divides everything, so they need not be padded yet."""
    marks = Marks(classes, Grid(grid.mesh, (), 1))
    for param in batch:
        marks.seed(Origin(None, param, 0), Mark(len(marks.grid.devices), 1), may_slide=False)
    marks.spread()
    return marks
