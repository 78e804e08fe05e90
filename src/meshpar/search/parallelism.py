"""A point of the search: what each mesh axis splits, how state is stored, and how the batch is looped over."""

import enum
import math
from typing import NamedTuple


class Use(enum.StrEnum):
    """What an axis is for. Each value is the axis's conventional name, and the order is the conventional one."""

    PIPELINE = "pp"
    DATA = "dp"
    FSDP = "fsdp"
    """It splits the batch, and the weights' storage too."""
    EXPERT = "ep"
    """It splits the batch, and the experts or the rows of tables."""
    CONTEXT = "cp"
    TENSOR = "tp"


ON_BATCH = (Use.DATA, Use.FSDP, Use.EXPERT)
ON_EXAMPLES = (*ON_BATCH, Use.CONTEXT)


class MeshAxis(NamedTuple):
    name: str
    size: int
    use: Use


MeshAxes = tuple[MeshAxis, ...]


class Looping(NamedTuple):
    microbatches: int = 1
    virtual_stages: int = 1
    schedule: str = "1f1b"
    by_stack: bool = False
    """A spec gives each stage the same number of a scan's layers, in place of the automatic cut."""


class Parallelism(NamedTuple):
    axes: MeshAxes
    """The outermost comes first."""
    looping: Looping = Looping()
    spreads_weights: bool = True
    """Weights are stored split over every axis that splits the examples, other than plain data axes."""
    spreads_state: bool = True
    """The optimizer's state is stored split over every axis that splits the examples."""
    splits_batch_further: bool = False
    """The tensor axes split the batch too, between the matmuls, because it is too large to hold on each."""

    def along(self, *uses: Use) -> MeshAxes:
        return tuple(axis for axis in self.axes if axis.use in uses and axis.size > 1)

    def size(self, *uses: Use) -> int:
        return math.prod(axis.size for axis in self.axes if axis.use in uses)

    @property
    def weight_axes(self) -> MeshAxes:
        return self.along(*ON_EXAMPLES[1:]) if self.spreads_weights else ()

    @property
    def state_axes(self) -> MeshAxes:
        """Those of the weights come first, so that a shard of the state lies within a shard of its weight."""
        return tuple(dict.fromkeys((*self.weight_axes, *(self.along(*ON_EXAMPLES) if self.spreads_state else ()))))

    @property
    def kind(self) -> tuple[str, ...]:
        """Parallelisms of one kind differ only in sizes, in order, and in details of storage and schedule."""
        found = ["data"] if self.along(*ON_BATCH) and not self.weight_axes else ["FSDP"] * bool(self.weight_axes)
        names = {Use.EXPERT: "expert", Use.CONTEXT: "context", Use.TENSOR: "tensor", Use.PIPELINE: "pipeline"}
        return (*found, *(name for use, name in names.items() if self.along(use)))
