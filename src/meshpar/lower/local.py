"""Arrays on one process's devices, as arguments of a step that spans several processes."""

from typing import Any

import jax
import numpy as np

from meshpar.annotate.trees import is_key


def is_local(x: Any, to: jax.NamedSharding) -> bool:
    if to.is_fully_addressable or not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
        return False
    return x.is_fully_addressable


def made_global(x: Any, to: jax.NamedSharding) -> Any:
    """JAX moves neither keys nor committed arrays to other processes. From the host it does, and checks them equal."""
    if not is_local(x, to):
        return x
    if is_key(x.dtype):
        data = jax.device_put(np.asarray(jax.random.key_data(x)), to)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return np.asarray(x) if x.committed else x
