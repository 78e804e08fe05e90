"""Finds the fastest plan that fits the hardware's memory.

A loop may hold its weights gathered and its gradients unscattered, which saves collectives in every iteration. The
solver weighs that against a price on each byte held. A high price gives the smallest plan, and none the fastest.
Between two plans, the price at which they tie gives a third that beats both at that price, if there is one.
Fewer bytes sent can still be slower, if nothing hides them, so the estimate picks among the plans that fit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from meshpar.analysis.strategy_graph import Boundary, Kind, Node
from meshpar.cost.estimate import Estimate
from meshpar.cost.model import costed_iterations
from meshpar.cost.network import Network
from meshpar.graph.ir import Block, Value
from meshpar.hardware.hardware import Hardware
from meshpar.layout.layout import Layout, SplitFactor, shard_count, with_placements
from meshpar.planner.builder import Regathered
from meshpar.planner.completion import Completion, written_out
from meshpar.planner.memory.policy import FORBIDDEN_BYTE, MemoryPolicy, Policies
from meshpar.planner.memory.regather import gathered_weights, must_regather
from meshpar.planner.sharding.candidates import Candidates
from meshpar.planner.sharding.choose import choose
from meshpar.planner.sharding.costs import Costs, held_bytes
from meshpar.planner.sharding.solution import Solution
from meshpar.planner.sharding.solve import Bounds

_HIGH_PRICE = 8.0
"""In the smallest plan, holding a byte is worth sending it this often in every iteration."""
_SLIGHT_GAIN = 0.005
"""More memory is not spent for less than this share of the step's time."""
_SLIGHT_TRAFFIC, _SLIGHT_MEMORY = 0.25, 0.02
_MOST_BETWEEN = 3

Ports = dict[Node, MemoryPolicy]


def holding_ports(candidates: Candidates, weights: Policies) -> Ports:
    """The ports at which a weight, a gradient or a stack of saved activations lies for as long as a loop runs.

    State that an axis could move to split, such as a cache, is held all through the step. An op with several
    implementations holds their scratch.
    """
    found: Ports = {}
    for node in candidates.graph.nodes:
        if (node.kind is Kind.ARGUMENT and node in candidates.moved) or candidates.has_implementations(node):
            found[node] = MemoryPolicy.AUTO
        if node.port is None or node.op is None:
            continue
        if node.crossing and not isinstance(node.microbatching, SplitFactor):
            found[node] = MemoryPolicy.RELEASE if must_regather(node, candidates) else MemoryPolicy.AUTO
        elif node.port.stacked and (node.reads[0] in weights if node.port.enters else node.op.site.is_backward):
            found[node] = weights.get(node.reads[0], MemoryPolicy.AUTO)
        elif node.port.stacked and node in candidates.moved:
            found[node] = MemoryPolicy.AUTO
    return found


class Point(NamedTuple):
    solution: Solution
    seconds: float
    """The solver's cost, without that of memory."""
    held: float


class Trial(NamedTuple):
    completion: Completion
    estimate: Estimate


@dataclass
class Fitting:
    block: Block
    boundary: Boundary
    candidates: Candidates
    costs: Costs
    weights: Policies
    ports: Ports
    hardware: Hardware
    bounds: Bounds

    def fastest(self) -> Completion:
        """If nothing fits, this is the smallest plan.

        Saved activations are many, so they are priced and gathered again only if no plan fits without that. Each op
        then takes its smallest implementation too, however slow.
        """
        best = self._fastest()
        if best.estimate.fits:
            return best.completion
        saved = self._saved_activations()
        smallest = {node: MemoryPolicy.RELEASE for node in self.ports if node.rule.implementations}
        if not saved and not smallest:
            return best.completion
        writers = (self.costs.graph.writer[value][0] for value in saved)
        ports = {node: MemoryPolicy.AUTO for node in writers if node.kind is Kind.OP} | self.ports | smallest
        smaller = replace(self, weights=dict.fromkeys(saved, MemoryPolicy.AUTO) | self.weights, ports=ports)._fastest()
        is_smaller = smaller.estimate.peak_memory < (1 - _SLIGHT_MEMORY) * best.estimate.peak_memory
        return (smaller if smaller.estimate.fits or is_smaller else best).completion

    def _saved_activations(self) -> list[Value]:
        """Those outside any loop that may lie split along an axis that moved."""
        graph, moved = self.costs.graph, self.candidates.moved
        made = (value for op in self.block.ops if not op.site.is_backward for value in op.outputs)
        split = (value for value in made if value not in self.weights and graph.writer[value][0] in moved)
        return list(filter(self._is_reread, split))

    def _fastest(self) -> Trial:
        iterations = (
            node.weight * (costed_iterations(node.op) if node.op and node.crossing else 1) for node in self.ports
        )
        small = self._solved(_HIGH_PRICE * max(iterations, default=1) * self.costs.cost_model.dearest_byte)
        trials = [self._trial(small.solution)]
        if any(len(self.costs.offered[node].all) > 1 for node in self.ports):
            trials += self._with_more_memory(small, trials[0].estimate)
        fitting = [trial for trial in trials if trial.estimate.fits]
        fitting = fitting or _near_least(trials, lambda estimate: estimate.peak_memory, _SLIGHT_MEMORY)
        if len(fitting) == 1:
            return fitting[0]
        fast = _near_least(fitting, lambda estimate: estimate.timeline.seconds, _SLIGHT_GAIN)
        # How much XLA hides is the least certain part of an estimate, so much more traffic is a risk.
        fast = _near_least(fast, lambda estimate: estimate.bytes_sent, _SLIGHT_TRAFFIC)
        return min(fast, key=lambda trial: trial.estimate.peak_memory)

    def _with_more_memory(self, small: Point, small_estimate: Estimate) -> list[Trial]:
        low, high = small, self._solved(0.0)
        if not _gains(low, high):
            return []
        trials = [self._trial(high.solution)]
        # A port's price does not see the copies that its neighbours need, so the fast plan may even hold less.
        if not small_estimate.fits or _is_plainly_better(trials[0].estimate, small_estimate):
            return trials
        for _ in range(1 if trials[0].estimate.fits else _MOST_BETWEEN):
            middle = self._solved((low.seconds - high.seconds) / (high.held - low.held))
            if not (_gains(low, middle) and middle.held < high.held):
                break
            trials.append(self._trial(middle.solution))
            low, high = (middle, high) if trials[-1].estimate.fits else (low, middle)
            if not _gains(low, high):
                break
        return trials

    def _solved(self, price: float) -> Point:
        """A node's price is paid each time that it runs, but its bytes are held only once."""
        grid, forbidden = self.costs.grid, FORBIDDEN_BYTE * self.costs.cost_model.dearest_byte
        held = {node: policy.price(price / node.weight, forbidden) for node, policy in self.ports.items()}
        solution = choose(self.costs, held, self.bounds)
        priced = (node for node, policy in self.ports.items() if policy is MemoryPolicy.AUTO)
        size = sum(held_bytes(node, solution.chosen[node], grid) for node in priced)
        return Point(solution, solution.cost - price * size, size)

    def _trial(self, solution: Solution) -> Trial:
        """Weights that are gathered outside any loop are kept for the backward pass, as far as there is room."""
        kept = self._written(solution, {})
        gathered = gathered_weights(kept.completion.program, self.weights, self.costs.grid)
        forced: Regathered = {value: None for value in gathered if self.weights[value] is MemoryPolicy.RELEASE}
        trial = self._written(solution, forced) if forced else kept
        free = {
            value: size
            for value, size in gathered.items()
            if self.weights[value] is MemoryPolicy.AUTO and self._is_reread(value)
        }
        shortfall = trial.estimate.shortfall
        if shortfall <= 0 or not free:
            return trial
        network = Network(self.hardware, self.costs.grid)
        in_domain = {value: self._in_domain(solution.written(value), network) for value in free}
        layouts = [in_domain, dict.fromkeys(free)] if any(in_domain.values()) else [dict.fromkeys(free)]
        ladder = (self._freeing(shortfall, free, kept) for kept in layouts)
        for regathered in filter(None, ladder):
            if (trial := self._written(solution, forced | regathered)).estimate.fits:
                return trial
        return self._written(solution, forced | dict.fromkeys(free))

    def _is_reread(self, value: Value) -> bool:
        return any(node.op and node.op.site.is_backward for node, _ in self.costs.graph.readers.get(value, ()))

    def _in_domain(self, layout: Layout, network: Network) -> Layout | None:
        """A weight that is kept like this crosses the network once, and is gathered again only inside each domain."""
        outer = [(axis, None) for axis in self.costs.grid.devices if axis not in network.inner]
        return None if (kept := with_placements(layout, outer)) == layout else kept

    def _freeing(self, shortfall: float, sizes: dict[Value, int], kept: Regathered) -> Regathered:
        """The first weights, which wait longest, until enough is saved; or nothing, if all would not be enough."""
        found: Regathered = {}
        for value, size in sizes.items():
            layout = kept[value]
            saved = size - (value.nbytes / shard_count(layout, self.costs.grid.sizes) if layout else 0)
            if saved > 0:
                found[value], shortfall = layout, shortfall - saved
            if shortfall + size <= 0:  # One more than the shortfall asks, since a gather is prefetched.
                return found
        return {}

    def _written(self, solution: Solution, regathered: Regathered) -> Trial:
        completion = written_out(self.block, self.candidates, solution, regathered)
        completion.chosen_by = estimate = Estimate(
            completion.program, completion.grid, completion.reused(self.boundary), self.hardware
        )
        return Trial(completion, estimate)


def _near_least(trials: list[Trial], figure: Callable[[Estimate], float], slack: float) -> list[Trial]:
    least = min(figure(trial.estimate) for trial in trials)
    return [trial for trial in trials if (1 - slack) * figure(trial.estimate) <= least]


def _is_plainly_better(fast: Estimate, small: Estimate) -> bool:
    """Then no plan between the two is worth the time that it takes to find."""
    is_faster = fast.timeline.seconds < (1 - _SLIGHT_GAIN) * small.timeline.seconds
    return fast.fits and is_faster and fast.peak_memory <= 2 * small.peak_memory


def _gains(small: Point, fast: Point) -> bool:
    return fast.held > small.held and fast.seconds < (1 - _SLIGHT_GAIN) * small.seconds
