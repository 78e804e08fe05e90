"""Where two annotations reach one op and only one can have its way."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from meshpar.planner.complete import Completion
from meshpar.planner.network import Node
from meshpar.planner.options import Option
from meshpar.report.origins import Chain, Origins


class Claim(NamedTuple):
    axis: int
    factor: int
    chain: Chain


class Meeting(NamedTuple):
    node: Node
    winner: Claim
    loser: Claim
    sent: float
    sent_otherwise: float
    """Had the loser had its way at this node, and nothing else changed."""


def meetings(node: Node, completion: Completion, origins: Origins) -> Iterator[Meeting]:
    """Either both want one axis, for different factors, or they want one factor, for different axes."""
    chosen, devices = completion.choices.options[node], completion.grid.devices
    taken = [(axis, choice) for axis, choice in zip(devices, chosen.choices) if isinstance(choice, tuple)]
    others: dict[tuple[int, int, int, int], list[Option]] = {}
    for option in completion.menus[node].options:
        for axis, choice in zip(devices, option.choices):
            for rival, held in taken if isinstance(choice, tuple) else ():
                if isinstance(choice, tuple) and (choice[0] != held[0] if rival == axis else choice == held):
                    others.setdefault((rival, held[0], axis, choice[0]), []).append(option)
    for (rival, held_factor, axis, factor), options in others.items():
        won, lost = origins.at_factor(node, held_factor, rival), origins.at_factor(node, factor, axis)
        if won and lost and won.annotation is not lost.annotation:
            otherwise = min(_sent(node, option, completion) for option in options)
            sent = _sent(node, chosen, completion)
            yield Meeting(node, Claim(rival, held_factor, won), Claim(axis, factor, lost), sent, otherwise)


def _sent(node: Node, option: Option, completion: Completion) -> float:
    """To bring the node its operands, and its results to their readers."""
    choices = completion.choices
    moves = [(value, choices.written(value), layout) for value, layout in zip(node.reads, option.reads)]
    for value, layout in zip(node.writes, option.writes):
        readers = choices.network.readers.get(value, ())
        moves += [(value, layout, choices.options[reader].reads[i]) for reader, i in readers]
    sent = sum(choices.costs.route(*move).sent * move[0].nbytes for move in dict.fromkeys(moves))
    return node.weight * (sent + sum(transfer.times * transfer.bytes_sent for transfer in option.transfers))
