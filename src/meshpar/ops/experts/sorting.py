"""Routing on one device: a sort by expert, and one call of the user's function."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def among(choices: Array, count: int) -> tuple[Array, Array]:
    """Whether each choice is one of `count` experts; and the choices as int32, with `count` for those that are not."""
    is_expert = (choices >= 0) & (choices <= min(count - 1, jnp.iinfo(choices.dtype).max))
    return is_expert, jnp.where(is_expert, choices.astype(np.int32), count)


def filled(order: Array, numbers: Array, count: int) -> tuple[Array, Array]:
    """Which row to take at each place of `order`, and how many each expert gets. A number of `count` marks a gap.

    The sizes must add up to the rows, so each gap holds the last real row again, for the same expert. Zeros or another
    expert's token could give NaN, which a zero cotangent would not keep out of the weights' gradients.
    """
    sizes = (numbers[:, None] == jnp.arange(count, dtype=np.int32)[None]).sum(0, np.int32)
    gaps, last = len(numbers) - sizes.sum(0, np.int32), jnp.where(numbers < count, numbers, 0).max()
    places = jnp.minimum(jnp.arange(len(numbers), dtype=np.int32), jnp.maximum(len(numbers) - gaps - 1, 0))
    picks = order.at[places].get(mode="clip", wrap_negative_indices=False)
    return picks, jnp.where(jnp.arange(count, dtype=np.int32) == last, sizes + gaps, sizes)


def on_one_device(fn: Callable[..., Array], tokens: Array, choices: Array, *params: Array) -> Array:
    """`fn` takes the rows, the sizes and the `params`. There must be a choice."""
    count = len(params[0])
    is_expert, numbers = among(choices.ravel(), count)
    order = jnp.argsort(numbers)
    picks, sizes = filled(order, numbers, count)
    rows = tokens.reshape(len(order) // choices.shape[-1], tokens.shape[-1])[picks // choices.shape[-1]]
    # With no real row to copy, the rows mean nothing, and neither do their gradients.
    rows, *weights = (jnp.where(is_expert.any(), x, jax.lax.stop_gradient(x)) for x in (rows, *params))
    made = fn(rows, sizes, *weights)
    kept = is_expert.reshape(-1, *[1] * (made.ndim - 1))
    return jnp.where(kept, made[jnp.argsort(order)], jnp.zeros_like(made)).reshape(*choices.shape, *made.shape[1:])
