"""Writes a solution out as a program, with a reshard wherever a reader wants another layout."""

import functools
from collections.abc import Sequence

from meshpar.analysis.strategy_graph import Node
from meshpar.graph.ir import Block, Op, Value
from meshpar.graph.ports import OUTSIDE, End, is_mpmd
from meshpar.layout.layout import Layout, Partial, Split, partial_axes
from meshpar.layout.traffic import ALL_GATHER
from meshpar.planner.sharding.solution import Solution
from meshpar.program import Buffer, Instruction, Program, Reshard, Run
from meshpar.rules import Rules

Regathered = dict[Value, Layout | None]
"""These weights are gathered again for the backward pass. Each may keep a partly gathered copy, in this layout."""


def build_program(block: Block, solution: Solution, regathered: Regathered) -> tuple[Program, dict[Reshard, Node]]:
    """Returns the program, and the first node that needs each reshard."""
    needed_by: dict[Reshard, Node] = {}
    results = [(node, 0) for node in solution.graph.results]
    return _Builder(solution, regathered, needed_by).build(block, results), needed_by


def _unsplit(block: Block, rules: Rules) -> Program:
    """A block that one device runs as it is."""
    buffer = functools.cache(lambda value: Buffer(value, ()))

    def run(op: Op) -> Run:
        regions, rule = [_unsplit(region, rules) for region in op.regions], None if op.regions else rules.of(op)
        return Run(op, list(map(buffer, op.inputs)), list(map(buffer, op.outputs)), rule, regions=regions)

    return Program(list(map(buffer, block.params)), list(map(run, block.ops)), list(map(buffer, block.results)))


Reader = tuple[Node, int]
"""A node, and which of its operands."""


class _Builder:
    """Builds the program of one block."""

    def __init__(self, solution: Solution, regathered: Regathered, needed_by: dict[Reshard, Node]) -> None:
        self._solution, self._regathered, self._needed_by = solution, regathered, needed_by
        self._buffers: dict[Value, list[Buffer]] = {}
        self._instructions: list[Instruction] = []
        self._gathered_again: set[Value] = set()
        self._cotangents: list[tuple[Buffer, Run]] = []
        """Those that the backward matmuls read, each with the first that reads it."""

    def build(self, block: Block, readers: Sequence[Reader]) -> Program:
        """`readers` take the block's results."""
        params = [self._define(value) for value in block.params]
        for op in block.ops:
            self._instructions.append(run := self._control(op) if op.regions else self._run(op))
            is_heavy = self._regathered and op.site.is_backward and (run.rule is None or run.rule.heavy)
            if (
                is_heavy
                and (read := self._cotangent(op))
                and all(read is not last for last, _ in self._cotangents[-1:])
            ):
                self._cotangents.append((read, run))
            for value in op.outputs:
                self._shrink(value)
        return Program(params, self._instructions, [self._fetch(reader) for reader in readers])

    def _define(self, value: Value) -> Buffer:
        return self._define_in(value, self._solution.written(value))

    def _define_in(self, value: Value, layout: Layout) -> Buffer:
        buffer = Buffer(value, layout)
        self._buffers[value] = [buffer]
        return buffer

    def _cotangent(self, op: Op) -> Buffer | None:
        made = (v for v in op.inputs if v not in self._regathered and v.producer and v.producer.site.is_backward)
        return next((self._buffers[value][0] for value in made), None)

    def _operands(self, op: Op, readers: Sequence[Reader]) -> list[Buffer]:
        is_any_regathered = not self._regathered.keys().isdisjoint(op.inputs)
        if is_any_regathered and op.site.is_backward and (cotangent := self._cotangent(op)):
            for value, reader in zip(op.inputs, readers):
                if value in self._regathered:
                    self._gather_again(value, reader, cotangent)
        return [self._fetch(reader) for reader in readers]

    def _gather_again(self, value: Value, reader: Reader, cotangent: Buffer) -> None:
        """The gather waits for the cotangent before its reader's, so that it runs beside the matmuls on that one."""
        if value not in self._gathered_again:
            self._gathered_again.add(value)
            first, *others = self._buffers[value]
            self._buffers[value] = [first, *(buffer for buffer in others if buffer.layout == self._regathered[value])]
        earlier = [pair for pair in self._cotangents[-2:] if pair[0] is not cotangent]
        after, beside = earlier[-1] if earlier else (cotangent, None)
        at = end = len(self._instructions)
        self._fetch(reader, after)
        gathers = self._instructions[end:]
        while beside and gathers and all(buffer.value is not value for buffer in self._instructions[at - 1].results):
            at -= 1
            if self._instructions[at] is beside:
                break
        self._instructions[at:] = gathers + self._instructions[at:end]

    def _run(self, op: Op) -> Run:
        (node,) = self._solution.graph.of_op[op]
        operands = self._operands(op, [(node, i) for i in range(len(op.inputs))])
        local, strategy = self._solution.locals[node], self._solution.chosen[node]
        results = [self._define_in(value, layout) for value, layout in zip(op.outputs, strategy.writes)]
        body = _unsplit(node.rule.body(local), Rules()) if node.rule.body else None
        sent = [(transfer, op.site) for transfer in strategy.transfers]
        run = Run(local.op, operands, results, node.rule, local.choices, sent, flops=local.flops, body=body)
        run.implementation, run.scratch = local.implementation, round(local.scratch)
        return run

    def _control(self, op: Op) -> Run:
        solution = self._solution
        nodes = {node.port: node for node in solution.graph.of_op[op] if node.port}
        readers = {end: (node, i) for port, node in nodes.items() for i, end in enumerate(port.reads)}
        operands = self._operands(op, [readers[End(OUTSIDE, i)] for i in range(len(op.inputs))])
        run = Run(op, operands, list(map(self._define, op.outputs)))
        for r, block in enumerate(op.regions):
            run.regions.append(self._region(block, [readers[End(r, i)] for i in range(len(block.results))]))
        if is_mpmd(op):
            run.footprint = footprint = op.params["footprint"](run, solution.costs.cost_model)
            run.transfers = [
                (transfer, solution.user(nodes[port]) if port.enters else solution.maker(nodes[port].reads[0]))
                for transfer, port, _ in footprint.transfers()
            ]
        return run

    def _region(self, block: Block, readers: Sequence[Reader]) -> Program:
        """Only values outside all regions are gathered again, so every program of a solution has the same regions."""
        regions = self._solution.regions
        if block not in regions:
            needed_by: dict[Reshard, Node] = {}
            regions[block] = _Builder(self._solution, {}, needed_by).build(block, readers), needed_by
        program, needed_by = regions[block]
        self._needed_by.update(needed_by)
        return program

    def _shrink(self, value: Value) -> None:
        """Finishes a reduction where it arises, if all readers want that, so that the parts are not held."""
        solution, written = self._solution, self._buffers[value][0].layout
        readers = solution.graph.readers.get(value, ())
        if len(readers) == 1 and partial_axes(written):
            wanted = solution.chosen[readers[0][0]].reads[readers[0][1]]
            gathers = (hop for hop in solution.costs.hops(value, written, wanted) if hop.kind == ALL_GATHER)
            if not any(isinstance(written[axis], Split) for hop in gathers for axis in hop.axes):
                self._fetch(readers[0])

    def _fetch(self, reader: Reader, after: Buffer | None = None) -> Buffer:
        node, i = reader
        value, layout = node.reads[i], self._solution.chosen[node].reads[i]
        buffers = self._buffers.get(value) or [self._define(value)]
        if buffers[0].layout == layout:
            return buffers[0]
        for stop in (self._regathered.get(value), self._solution.homes.get(value)):
            if stop is not None and self._cheapest(value, layout)[0] > 0:
                self._reshard(value, stop, node, after)
        return self._reshard(value, layout, node, after)

    def _cheapest(self, value: Value, layout: Layout) -> tuple[float, Buffer]:
        costs, axis = self._solution.costs, self._solution.costs.grid.microbatch_axis
        usable = [c for c in self._buffers[value] if axis is None or c.layout[axis] in (None, layout[axis])]
        costed = [(costs.reshard(value, buffer.layout, layout), buffer) for buffer in usable]
        return min(costed, key=lambda pair: (pair[0], pair[1].layout != layout))

    def _reshard(self, value: Value, layout: Layout, reader: Node, after: Buffer | None) -> Buffer:
        solution, (_, buffer) = self._solution, self._cheapest(value, layout)
        for hop in solution.costs.hops(value, buffer.layout, layout):
            reduces = isinstance(buffer.layout[hop.axes[0]], Partial)
            site = solution.maker(value, hop.axes[0]) if reduces else solution.user(reader)
            target = Buffer(value, hop.layout)
            reshard = Reshard(buffer, target, hop, site, after)
            self._needed_by[reshard] = reader
            self._instructions.append(reshard)
            self._buffers[value].append(target)
            buffer, after = target, None
        return buffer
