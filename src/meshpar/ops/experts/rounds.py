"""Dropless routing in rounds of a fixed size, as ordinary ops on whole arrays, which the planner then splits.

Tokens are [group, source, token, ...] and weights [shard, expert, ...]. The sources of a group are the devices that
trade tokens with each other. In a round each source fills `capacity` seats for each shard of the experts:

    [group, source, shard, seat]    ->    [group, shard, source, seat]

Split by source before and by shard after, that is an all-to-all. The first round has a little more than even routing
needs. A loop runs smaller ones until every row is served, so neither traffic nor memory grows with the devices.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from meshpar.ops.experts.primitives import among

SPARE = 1 / 8
"""The first round has this share more seats than even routing fills."""


def capacities(pairs: int, shards: int) -> list[int]:
    """Of the first round; and of the later ones, if any routing could need them. A source has `pairs` choices."""
    first = min(int(np.ceil(pairs / shards * (1 + SPARE))), pairs)
    return [first] if first == pairs else [first, -(-first // 2)]


def _taken(x: Array, index: Array) -> Array:
    """Rows of dimension 2."""
    return jax.vmap(jax.vmap(lambda rows, at: rows.at[at].get(mode="clip", wrap_negative_indices=False)))(x, index)


def _counted(numbers: Array, count: int) -> Array:
    return (numbers[..., None] == lax.broadcasted_iota(np.int32, (1, 1, 1, count), 3)).sum(2, np.int32)


def _traded(x: Array, others: int) -> Array:
    """Turns [group, a, others x seats, ...] into [group, others, a x seats, ...]."""
    seats = x.reshape(*x.shape[:2], others, -1, *x.shape[3:]).swapaxes(1, 2)
    return seats.reshape(len(x), others, -1, *x.shape[3:])


class Routing:
    """Each source's queue for each shard."""

    def __init__(self, choices: Array, shards: int, experts: int) -> None:
        """Each shard has `experts`."""
        self.shards, self.experts, self.choices_each = shards, experts, choices.shape[3]
        self.is_expert, self.numbers = among(choices.reshape(*choices.shape[:2], -1), shards * experts)
        self.order, self.shard = jnp.argsort(self.numbers).astype(np.int32), self.numbers // experts
        self.lengths = _counted(self.shard, shards)
        self.starts = jnp.cumsum(self.lengths, 2, np.int32) - self.lengths
        self.places = jnp.argsort(self.order).astype(np.int32) - _taken(self.starts, self.shard)

    def over_rounds(self, serve: Callable[["Round"], Any]) -> Any:
        """The sum of what `serve` gives for each round. A round past the end of all queues gives zeros."""
        first, *later = capacities(self.numbers.shape[2], self.shards)
        longest = self.lengths.max(2, keepdims=True)
        total = serve(Round(self, jnp.zeros_like(longest), first))
        if not later:
            return total

        def turn(state: tuple[Array, Any]) -> tuple[Array, Any]:
            left, so_far = state
            return left - later[0], jax.tree.map(jnp.add, so_far, serve(Round(self, longest - left, later[0])))

        return lax.while_loop(lambda state: (state[0] > 0).any(), turn, (longest - first, total))[1]


class Round:
    """The seats from place `served` in each queue. An empty seat takes a copy of some token to the shard's last expert.

    Zeros would not do: an expert that normalises its rows would put NaN into its weights' gradients.
    """

    def __init__(self, routing: Routing, served: Array, capacity: int) -> None:
        self._routing, self._sources, experts = routing, served.shape[1], routing.experts
        place = served[..., None] + lax.broadcasted_iota(np.int32, (1, 1, 1, capacity), 3)
        flat = (*served.shape[:2], -1)
        self._pairs = _taken(routing.order, (routing.starts[..., None] + place).reshape(flat))
        own = routing.places - served
        self._is_here, self._seats = routing.is_expert & (own >= 0) & (own < capacity), routing.shard * capacity + own
        self._order = self._inverse = None
        if experts == 1:
            self.sizes = jnp.full((len(served), routing.shards, 1), self._sources * capacity, np.int32)
            return
        is_taken = (place < routing.lengths[..., None]).reshape(flat)
        numbers = jnp.where(is_taken, _taken(routing.numbers, self._pairs) % experts, experts - 1)
        numbers = _traded(numbers, routing.shards)
        self.sizes, self._order = _counted(numbers, experts), jnp.argsort(numbers)
        self._inverse = jnp.argsort(self._order)

    def dispatch(self, tokens: Array) -> Array:
        """Each shard's rows, sorted by expert."""
        rows = _traded(_taken(tokens, self._pairs // self._routing.choices_each), self._routing.shards)
        return rows if self._order is None else _taken(rows, self._order)

    def collect(self, rows: Array) -> Array:
        """Each choice's row, or zeros if it is not in this round."""
        seated = _traded(rows if self._inverse is None else _taken(rows, self._inverse), self._sources)
        found = _taken(seated, self._seats)
        return lax.select(lax.broadcast_in_dim(self._is_here, found.shape, (0, 1, 2)), found, jnp.zeros_like(found))


def forward(routing: Routing, tokens: Array, fn: Callable[[Array, Array], Array]) -> Array:
    """`fn` takes every shard's rows and sizes."""
    return routing.over_rounds(lambda one: one.collect(fn(one.dispatch(tokens), one.sizes)))


def backward(
    routing: Routing, tokens: Array, cotangent: Array, pull_back: Callable[..., Sequence[Array]], of_tokens: bool
) -> list[Array]:
    """`pull_back` maps rows, sizes and a cotangent to the rows' gradient, if `of_tokens`, and the weights'."""

    def serve(one: Round) -> list[Array]:
        rows = one.dispatch(tokens)
        made = jax.ShapeDtypeStruct((*rows.shape[:3], *cotangent.shape[3:]), cotangent.dtype)
        gradients = list(pull_back(rows, one.sizes, *jax.linear_transpose(one.collect, made)(cotangent)))
        if of_tokens:
            gradients[:1] = jax.linear_transpose(one.dispatch, tokens)(gradients[0])
        return gradients

    return routing.over_rounds(serve)
