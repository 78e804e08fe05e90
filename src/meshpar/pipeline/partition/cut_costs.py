"""What the automatic cut minimises: a step's time on the hardware; or with none, bytes among cuts of even work."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from meshpar.cost.network import Network
from meshpar.hardware.hardware import Hardware
from meshpar.layout.grid import Grid
from meshpar.layout.traffic import ALL_TO_ALL, PERMUTE

T = TypeVar("T")
TOLERANCE = 1.05
"""With no hardware, the heaviest stage may be this much heavier than it need be, for the sake of fewer bytes."""


class Load(NamedTuple):
    work: float
    """That of the heaviest stage in a step, if one device did it all."""
    width: int
    """The whole batch sends this many bytes through the send buffers of the forward pass."""
    weights: float
    """A device of the fullest rank gets this many bytes of weights before the loop."""


@dataclass
class CutCosts:
    grid: Grid
    virtual: int
    passes: int
    """With a backward pass this is 2, since gradients go back the way that activations and weights came."""
    hardware: Hardware | None

    @cached_property
    def ranks(self) -> int:
        return self.grid.size(self.grid.mpmd)

    @property
    def stages(self) -> int:
        return self.ranks * self.virtual

    def ranked(self, loads: Mapping[T, Load]) -> list[T]:
        """The best comes first."""
        grid, microbatches = self.grid, self.grid.sizes[-1]
        # Each tick takes a device's share of a microbatch through a stage, and the pipeline has to fill and drain.
        ticks = (microbatches * self.virtual + self.ranks - 1) / microbatches / (grid.mesh.size / self.ranks)
        if not self.hardware:
            most = TOLERANCE * min(load.work for load in loads.values())
            even = {key: load for key, load in loads.items() if load.work <= most}
            return [min(even, key=lambda key: (ticks * even[key].width + even[key].weights, even[key].work))]
        network = Network(self.hardware, grid)
        send, deliver = (
            self.passes * network.latency_bandwidth(kind, grid.mpmd).per_byte for kind in (PERMUTE, ALL_TO_ALL)
        )
        seconds = {
            key: ticks * (work + send * width) + deliver * weights for key, (work, width, weights) in loads.items()
        }
        return sorted(loads, key=seconds.__getitem__)
