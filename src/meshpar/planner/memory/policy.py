"""What a device is to do with a weight that it has gathered, or with whatever else it holds while a loop runs."""

import enum
from collections.abc import Iterable

from meshpar.analysis.strategy_graph import StrategyGraph
from meshpar.analysis.weights import weights_of
from meshpar.annotate.spread import Spread
from meshpar.graph.ir import Value

FORBIDDEN_BYTE = 1e4
"""To hold a byte against a policy is worth sending this many."""


class MemoryPolicy(enum.Enum):
    AUTO = enum.auto()
    """The planner weighs the memory against the time."""
    KEEP = enum.auto()
    RELEASE = enum.auto()
    """It holds as little as it can, and gathers again what it needs."""

    @classmethod
    def of(cls, spreads: Iterable[Spread]) -> "MemoryPolicy":
        """The first that sets `regather` decides."""
        given = (cls.RELEASE if spread.regather else cls.KEEP for spread in spreads if spread.regather is not None)
        return next(given, cls.AUTO)

    def price(self, usual: float, forbidding: float) -> float:
        """That of a byte which is held."""
        return {MemoryPolicy.AUTO: usual, MemoryPolicy.KEEP: 0.0, MemoryPolicy.RELEASE: forbidding}[self]


Policies = dict[Value, MemoryPolicy]


def policies_of_weights(graph: StrategyGraph) -> Policies:
    own = {node: MemoryPolicy.of(node.leaf.spreads) for node in graph.arguments if node.leaf}
    return {value: own[node] for value, node in weights_of(graph, graph.arguments).items()}
