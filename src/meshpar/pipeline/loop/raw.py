"""How values lie in the loop's buffers. XLA's CPU back end is slow to update narrow floats in place."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from meshpar.annotate.trees import is_key


def raw_type(dtype: Any) -> jax.ShapeDtypeStruct:
    """That of one element."""
    if is_key(dtype):
        return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), dtype))
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits in (8, 16)
    return jax.ShapeDtypeStruct((), np.dtype(f"uint{jnp.finfo(dtype).bits}") if is_narrow else dtype)


def raw(x: Any) -> Array:
    x = x if isinstance(x, jax.Array) else jnp.asarray(x)
    if is_key(x.dtype):
        return jax.random.key_data(x)
    dtype = raw_type(x.dtype).dtype
    return x if dtype == x.dtype else lax.bitcast_convert_type(x, dtype)


def typed(stored: Array, dtype: Any) -> Array:
    if is_key(dtype):
        return jax.random.wrap_key_data(stored, dtype=dtype)
    return stored if stored.dtype == dtype else lax.bitcast_convert_type(stored, dtype)
