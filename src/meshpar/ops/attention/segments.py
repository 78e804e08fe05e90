"""Segment ids as the primitives take them: int32 words, [batch, position, word].

A query sees a key if all their words agree. So a 64-bit id takes two words, and padding is told from the user's rows by
one more. No id is reserved for it:

    ids        7 7 9 .
    words      7 7 9 0
               0 0 0 1
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def as_words(ids: Any) -> Array:
    """Ids of any integer type. Those that differ still do."""
    if isinstance(ids, np.ndarray):  # JAX would drop the upper half of NumPy's 64-bit integers.
        ids = np.unique(ids, return_inverse=True)[1].reshape(ids.shape).astype(np.int32)
    halves = (ids, ids >> 32) if ids.dtype.itemsize > 4 else (ids,)
    return jnp.stack([half.astype(np.int32) for half in halves], -1)


def with_padding_apart(is_padding: Array, words: Array | None = None) -> Array:
    """`is_padding` is [batch, position], and holds int32 zeros and ones."""
    return is_padding[..., None] if words is None else jnp.concatenate([words, is_padding[..., None]], -1)


def in_one_word(of_queries: Array, of_keys: Array) -> tuple[Array, Array]:
    """For a kernel that compares one number, [batch, position]. Ids of several words are numbered in sorted order."""
    if of_queries.shape[-1] == 1:
        return of_queries[..., 0], of_keys[..., 0]

    def numbered(words: Array) -> Array:
        return jnp.unique(words, axis=0, size=len(words), return_inverse=True)[1].ravel().astype(np.int32)

    numbers = jax.vmap(numbered)(jnp.concatenate([of_queries, of_keys], 1))
    return numbers[:, : of_queries.shape[1]], numbers[:, of_queries.shape[1] :]
