"""`stage`, and reading which stage the user gave an op."""

import reprlib
from contextlib import AbstractContextManager, ContextDecorator
from dataclasses import dataclass
from typing import Any

from meshpar.annotate.scopes import OpScope, labelled
from meshpar.errors import ShardingError
from meshpar.graph.ir import ANNOTATION, Op
from meshpar.layout.grid import Grid
from meshpar.mesh import ProcessMesh
from meshpar.mesh.checks import is_integer
from meshpar.pipeline.schedule.schedule import MOST_SLOTS
from meshpar.source import caller


@dataclass(frozen=True)
class StageScope:
    number: int


def stage(i: int) -> Any:
    """What is traced inside, and its backward pass, belongs to pipeline stage `i`. Also a decorator.

    >>> with mp.stage(1):
    ...     x = block(params["second"], x)

    It is ignored without a pipeline axis.
    """
    if not is_integer(i) or not 0 <= i < MOST_SLOTS:
        raise ShardingError(
            f"mp.stage at {caller()} got {i!r}; stages are numbered with integers from 0, and below {MOST_SLOTS:,}."
        )
    return _InStage(int(i))


class _InStage(ContextDecorator):
    """It may be kept and entered again."""

    def __init__(self, number: int) -> None:
        self._number, self._open = number, list[AbstractContextManager[Any]]()

    def __enter__(self) -> None:
        self._open.append(labelled(f"stage_{self._number}", StageScope(self._number)))
        self._open[-1].__enter__()

    def __exit__(self, *raised: Any) -> None:
        self._open.pop().__exit__(*raised)

    def _recreate_cm(self) -> "_InStage":
        """Each call of a decorated function gets its own, since threads may trace it at once."""
        return _InStage(self._number)

    def __call__(self, fn: Any) -> Any:
        if not callable(fn):
            raise ShardingError(
                f"mp.stage({self._number}) at {caller()} was applied to {reprlib.repr(fn)}, which is not a function; "
                f"decorate one, or compute the value under `with mp.stage({self._number}):`."
            )
        return super().__call__(fn)


class Labels:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._of_mesh: dict[ProcessMesh | None, int | None] = {None: None}

    def of(self, op: Op) -> int | None:
        """Reads `stage`, or an annotation on the sub-mesh of one stage's ranks. A loop has its body's stage."""
        own = self._own(op)
        inner = {self._own(inside): inside for region in op.regions for inside in region.walk()}
        inner.pop(None, None)
        if len(inner) > 1:
            (a, first), (b, second) = list(inner.items())[:2]
            raise ShardingError(
                f"{op} holds ops of stage {a} ({first}) and of stage {b} ({second}), but control flow runs in one "
                f"stage. Put mp.stage around it; or, for a scan over layers, split their stack with "
                f"[{self._grid.mpmd_axis!r}, ...] in specs."
            )
        return next(iter(inner), own)

    def _own(self, op: Op) -> int | None:
        if (given := op.site.innermost(StageScope)) is not None:
            return given.number
        scope = op.site.innermost(OpScope)
        mesh = op.params["annotation"].spec.mesh if op.name == ANNOTATION else scope.mesh if scope else None
        if mesh is not None and mesh not in self._of_mesh:
            span, ranks = self._grid.spans[str(self._grid.mpmd_axis)], set(mesh.process_ids)
            places = {
                i // span.stride % span.size for i, rank in enumerate(self._grid.mesh.process_ids) if rank in ranks
            }
            self._of_mesh[mesh] = places.pop() if len(places) == 1 else None
        return self._of_mesh[mesh]
