"""`Pipeline`: what a user asks of the microbatch loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from meshpar.errors import ShardingError
from meshpar.mesh.checks import is_integer, is_list
from meshpar.pipeline.schedule.schedule import MOST_SLOTS, checked_name
from meshpar.source import caller

Batch = int | str | Sequence[int | str]
_MOST_OVERLAP = 64


@dataclass(frozen=True, init=False)
class Pipeline:
    """Runs a step as a loop over `microbatches`, in stages along the mesh axis `axis`.

    >>> step = mp.jit(train_step, mesh, pipeline=mp.Pipeline(8, batch="batch", schedule="1f1b"))

    The step still returns what it returns on the full batch. `batch` has the names, indices or paths of the
    arguments whose leading dimension is cut; what is not by example passes whole. With no `axis` in the mesh this is
    gradient accumulation. Each rank runs `virtual_stages` stages. `overlap=k` runs each microbatch as k
    independent slices, so that one's collectives can hide behind another's work.
    """

    microbatches: int
    batch: tuple[int | str, ...]
    schedule: str
    axis: str
    virtual_stages: int
    overlap: int

    def __init__(
        self,
        microbatches: int,
        *,
        batch: Batch = -1,
        schedule: str = "1f1b",
        axis: str = "pp",
        virtual_stages: int = 1,
        overlap: int = 1,
    ) -> None:
        subject = f"Pipeline at {caller()}"
        counts = {"microbatches": microbatches, "virtual_stages": virtual_stages, "overlap": overlap}
        for name, count in counts.items():
            if not is_integer(count) or count < 1:
                raise ShardingError(f"{subject}: {name} is {count!r}; give an integer of at least 1.")
        if int(microbatches) * int(virtual_stages) > MOST_SLOTS or overlap > _MOST_OVERLAP:
            raise ShardingError(
                f"{subject}: {counts} is too large; microbatches x virtual_stages may be at most {MOST_SLOTS:,}, and "
                f"overlap, which copies the loop's code, at most {_MOST_OVERLAP}."
            )
        if not isinstance(axis, str):
            raise ShardingError(f"{subject}: axis is {axis!r}; give the name of one mesh axis, such as 'pp'.")
        vars(self).update({name: int(count) for name, count in counts.items()})
        vars(self).update(batch=checked_batch(batch, subject), schedule=checked_name(schedule), axis=axis)


def checked_batch(batch: Any, subject: str) -> tuple[int | str, ...]:
    chosen: tuple[Any, ...] = tuple(batch) if is_list(batch) and not isinstance(batch, str) else (batch,)
    if not chosen or not all(isinstance(one, str) or is_integer(one) for one in chosen):
        raise ShardingError(
            f"{subject}: batch is {batch!r}; give an argument's name, index or path, or a tuple of them."
        )
    return tuple(one if isinstance(one, str) else int(one) for one in chosen)
