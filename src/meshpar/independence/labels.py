"""Follows one factor through a function: which dimension of each value it lies on, and which ops it cannot pass.

Labels spread from the arguments and results through the ops' rules, forwards and backwards. They stop at kernels.
"""

from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from meshpar.graph.ir import SCAN, WHILE, Block, Op, Value
from meshpar.graph.ports import OUTSIDE, ports
from meshpar.graph.scan import Scan
from meshpar.layout.layout import Partial, Split, SplitFactor
from meshpar.passes.sharding.maps import has_independent_iterations
from meshpar.rules import Rule, Rules, make_rule
from meshpar.rules.rule import Dims, every_dim

ALL_AT_ONCE = "needs all {} at once"
BY_PLACE = "tells {} apart by their place"
COMBINES = "combines {}"
CONSTANT = "reads a constant that has an entry for each of {}"
MISPLACED = "ties {} to another dimension"
"""What an op may do that the factor cannot pass. The gap takes words for the factor, such as "the rows"."""


class Along(NamedTuple):
    """The factor lies on `dim`, as in `Split`, and is cut into `ways` parts."""

    dim: int
    outer: int = 1
    ways: int = 1
    """It is 1 around a kernel, whose rows may be padded or in blocks. Only the dimension is then known."""
    is_padded: bool = False


class _Link(NamedTuple):
    """Tensors that a rule joins: those of an op, or of a port of control flow."""

    op: Op
    tensors: Sequence[Value]
    rule: Rule


class FactorLabels:
    def __init__(
        self,
        block: Block,
        size: int,
        ends: Iterable[tuple[Value, Along | None]],
        kernels: Container[Op] = (),
        vouched: Mapping[Op, Rule] | None = None,
        major: Mapping[Value, Along] | None = None,
    ) -> None:
        """`ends` say where the factor, of `size`, must lie. The `vouched` ops take these rules for their own.

        If the factor is the rows of a block, `major` has the labels of the blocks. It ends where it joins them.
        """
        self.block, self.kernels, self.vouched, self.rules = block, kernels, vouched or {}, Rules()
        self.of: dict[Value, Along] = {}
        self.obstacles: dict[Op, str] = {}
        self.sums: set[Op] = set()
        """These ops add the factor's rows up."""
        self._size, self._unlabelled = size, set[Value]()
        self._links: dict[Value, list[tuple[_Link, int]]] = defaultdict(list)
        self._queue: deque[Value] = deque()
        self._major = major or {}
        self._in_blocks: dict[Value, Along] = {}
        """Where the rows of a block lie, in each tensor into which an op folds them."""
        self._by_size: dict[int, Along] = {}
        """How the factor lay on a dimension of each size when it went into a kernel or into padding."""
        self._kernels_of: dict[Value, list[Op]] = defaultdict(list)
        for op in (op for op in block.walk() if op in kernels):
            for value in (*op.inputs, *op.outputs):
                self._kernels_of[value].append(op)
        self._across_padding: deque[tuple[Op, Value, Value, int]] = deque()
        self._masked_tests = {op.regions[0].results[0] for op in block.walk() if is_masked(op)}
        for link in (link for op in block.walk() if op not in kernels for link in self._links_of(op)):
            for i, value in enumerate(link.tensors):
                self._links[value].append((link, i))
        ends = list(ends)
        self._unlabelled = {value for value, along in ends if along is None}
        self.clash = not all([self._assign(value, along) for value, along in ends if along])
        """Two of the `ends` are one value, and disagree."""
        self._spread()

    def add(self, value: Value, dim: int, at: Op) -> None:
        """Labels a tensor of the op `at`, of which only the dimension is known."""
        self._label(value, self._as_before(value, dim), at)
        self._spread()

    def _as_before(self, value: Value, dim: int) -> Along:
        """Rows come out of a kernel, or out of padding, in the order in which as many went in."""
        return self._by_size.get(value.shape[dim], Along(dim))._replace(dim=dim)

    def obstacles_in_blocks(self) -> dict[Op, str]:
        """A block of padded rows may straddle two devices, so the ops must keep its rows apart too."""
        found: dict[Op, str] = {}
        followed: set[Value] = set()
        ends = [(value, None) for value in self._unlabelled]
        for value, along in self._in_blocks.items():
            if value not in followed:
                rows = FactorLabels(
                    self.block, along.ways, [*ends, (value, along)], self.kernels, self.vouched, self.of
                )
                found |= rows.obstacles | dict.fromkeys(rows.sums - self.sums, COMBINES)
                followed.update(rows.of)
        return found

    def try_add(self, value: Value, dim: int, at: Op) -> bool:
        """As `add`, unless that brings a new obstacle."""
        before = dict(self.of), dict(self.obstacles), set(self.sums), dict(self._in_blocks)
        self.add(value, dim, at)
        is_sound = len(self.obstacles) == len(before[1])
        if not is_sound:
            self.of, self.obstacles, self.sums, self._in_blocks = before
        return is_sound

    def rule_of(self, op: Op) -> Rule:
        return self.vouched.get(op) or self.rules.of(op)

    def _links_of(self, op: Op) -> Iterator[_Link]:
        if not op.regions:
            yield _Link(op, [*op.inputs, *op.outputs], self.rule_of(op))
            return
        stacks = []
        for port in ports(op):
            tensors = [*port.sources(op), *port.targets(op)]
            is_stack = [port.stacked and end.region == OUTSIDE for end in (*port.reads, *port.writes)]
            labels = [["iteration", *every_dim(x)[:-1]] if own else every_dim(x) for x, own in zip(tensors, is_stack)]
            stacks += [x for x, own in zip(tensors, is_stack) if own]
            yield _Link(op, tensors, make_rule((tensors, []), labels, []))
        if stacks:
            yield _Link(op, stacks, _rule_of_iterations(op, stacks))

    def _assign(self, value: Value, along: Along) -> bool:
        if value in self._unlabelled:
            return False
        if value in self._major and self._major[value].dim == along.dim:
            return True
        if value not in self.of:
            self.of[value] = along
            self._queue.append(value)
        old = self.of[value]
        return old.dim == along.dim and (old.outer == along.outer or 1 in (old.ways, along.ways))

    def _label(self, value: Value, along: Along, at: Op) -> None:
        if value.constant is not None:
            self.obstacles.setdefault(at, CONSTANT)
        elif not self._assign(value, along):
            self.obstacles.setdefault(at, MISPLACED)

    def _spread(self) -> None:
        """Exact labels go as far as they can before any crosses padding."""
        while self._queue or self._across_padding:
            if self._queue:
                value = self._queue.popleft()
                for link, position in self._links[value]:
                    self._pass(link, position, self.of[value])
                for kernel in self._kernels_of.get(value, ()):
                    self._reach(kernel, value, self.of[value])
                continue
            op, short, long, dim = self._across_padding.popleft()
            if (long in self.of and self.of[long].ways > 1) or short.shape[dim] % self._size:
                self.obstacles.setdefault(op, BY_PLACE)
            else:
                if short in self.of:
                    self._by_size.setdefault(short.shape[dim], self.of[short])
                self._label(short, self._as_before(short, dim), op)
                self._label(long, Along(dim, is_padded=True), op)

    def _reach(self, kernel: Op, value: Value, along: Along) -> None:
        """The rows of a block go on in the kernel's tensors that have the same blocks."""
        if along.ways > 1 or along.is_padded:
            self._by_size.setdefault(value.shape[along.dim], along)
        for other in (*kernel.inputs, *kernel.outputs):
            if other in self._major and other.shape[: along.dim + 1] == value.shape[: along.dim + 1]:
                self._label(other, along, kernel)

    def _pass(self, link: _Link, position: int, along: Along) -> None:
        op, rule = link.op, link.rule
        if self.kernels and (sides := padded_at_end(op)) and sides[0].shape[along.dim] != sides[1].shape[along.dim]:
            self._across_padding.append((op, *sides, along.dim))
            return
        dims = (*rule.operands, *rule.results)
        choice = _factor_at(rule, dims[position], along)
        if choice is None:
            self.obstacles.setdefault(op, ALL_AT_ONCE)
            return
        if obstacle := self._obstacle(op, rule, choice.factor):
            self.obstacles.setdefault(op, obstacle)
        elif rule.reduced.get(choice.factor) is Partial.SUM:
            self.sums.add(op)
        for value, own in zip(link.tensors, dims):
            if split := rule.split_of(own, *choice):
                self._label(value, along._replace(dim=split.dim, outer=split.outer), op)
        if along.ways == 1:
            factors = dims[position][along.dim]
            self._note_blocks(link, factors[factors.index(choice.factor) + 1 :])

    def _note_blocks(self, link: _Link, minor_factors: Sequence[int]) -> None:
        rule = link.rule
        for factor in (factor for factor in minor_factors if rule.sizes[factor] > 1):
            for value, dims in zip(link.tensors, (*rule.operands, *rule.results)):
                if (split := rule.split_of(dims, factor, 1)) and value in self.of and split.dim != self.of[value].dim:
                    self._in_blocks.setdefault(value, Along(split.dim, split.outer, rule.sizes[factor]))

    def _obstacle(self, op: Op, rule: Rule, factor: int) -> str | None:
        if factor in rule.positional:
            return BY_PLACE
        how = rule.reduced.get(factor, Partial.SUM)
        if factor in rule.exchanged or (how is not Partial.SUM and self._masked_tests.isdisjoint(op.outputs)):
            return COMBINES
        is_read = any(factor in dim for dims in rule.operands for dim in dims)
        if is_read or op in self.vouched or op.name in ("broadcast_in_dim", "tile", "empty"):
            return None
        # A count or a random draw makes each row from its index.
        return None if op.name == "iota" and factor not in rule.results[0][op.params["dimension"]] else BY_PLACE


def _factor_at(rule: Rule, dims: Dims, along: Along) -> SplitFactor | None:
    if along.ways > 1:
        return rule.factor_at(dims, Split(along.dim, along.outer), along.ways)
    outer = along.outer
    for factor in dims[along.dim]:  # It is the first one that the major factors leave some of.
        if outer < rule.sizes[factor] or factor == dims[along.dim][-1]:
            return None if factor in rule.replicated else SplitFactor(factor, outer)
        outer //= rule.sizes[factor]
    return None


def is_masked(op: Op) -> bool:
    """Whether it is a `while` under `vmap`, each of whose rows may stop as soon as it is done."""
    return op.name == WHILE and bool(op.params.get("masked"))


def _rule_of_iterations(scan: Op, stacks: Sequence[Value]) -> Rule:
    """A scan's stacks share their first dimension. The factor may lie there if no iteration depends on another."""
    labels: list[list[Any]] = [["iteration", *((i, dim) for dim in every_dim(x)[1:])] for i, x in enumerate(stacks)]
    if not (scan.name == SCAN and Scan(scan).xs and has_independent_iterations(scan)):
        return make_rule((stacks, []), labels, [], replicated=["iteration"])
    return make_rule((stacks, []), labels, [], summed=["iteration"] if Scan(scan).init else [])


def padded_at_end(op: Op) -> tuple[Value, Value] | None:
    """If all that it does is add or drop rows at the ends of dimensions: its shorter and its longer tensor."""
    if op.name == "slice":
        is_so = not any(op.params["start_indices"]) and set(op.params["strides"] or [1]) <= {1}
    elif op.name == "pad":
        is_so = not any(low or interior for low, _, interior in op.params["padding_config"])
    else:
        is_so = op.name == "concatenate" and all(value.fill is not None for value in op.inputs[1:])
    if not is_so:
        return None
    x, result = op.inputs[0], op.outputs[0]
    return (x, result) if x.nbytes <= result.nbytes else (result, x)
