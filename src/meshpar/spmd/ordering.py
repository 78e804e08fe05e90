"""Makes XLA wait with a value until others exist."""

from typing import Any

import jax.numpy as jnp
from jax import lax


def held_back(x: Any, *awaited: Any) -> list[Any]:
    """All of them again, with `x` not to be had before the others."""
    x, *others = lax.optimization_barrier((x, *awaited))
    # Some back ends drop the barrier before they merge equal ops or order them, but none drops a use of data.
    firsts = [y.ravel()[0] for y in others if y.size and jnp.issubdtype(y.dtype, jnp.floating)]
    if firsts and jnp.issubdtype(x.dtype, jnp.floating):
        # The test is always true.
        x = jnp.where(sum(jnp.isnan(first).astype(jnp.int32) for first in firsts) <= len(firsts), x, 0)
    return [x, *others]
