"""Tells XLA how to split a kernel under plain `jax.jit` on several devices.

JAX's own rule for cuDNN raises unless the query, key and value already lie alike, with their positions whole. Under
this one they are moved there.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning

from meshpar import compat


def by_batch_and_heads(run: Callable[..., Any], is_forward: bool) -> Callable[..., Any]:
    """`run` is a pass of a kernel that takes no segments."""

    def partitioned(*operands: Any) -> Any:
        *arrays, _, options = operands

        def on_shards(*arrays: Array) -> tuple[Array, ...]:
            return tuple(run(*arrays, None, options))

        def when_compiled(*arrays: Array) -> tuple[Array, ...]:
            """XLA calls back under the user's settings, and their mesh is not a shard's."""
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), compat.default_promotion():
                return on_shards(*arrays)

        def partition(mesh: Any, given: Sequence[Any], results: Sequence[Any]) -> Any:
            return mesh, when_compiled, _shardings(mesh, given, results), _shardings(mesh, given, given)

        call: Any = custom_partitioning(on_shards)
        call.def_partition(partition, infer_sharding_from_operands=_shardings, **_rule(arrays, is_forward))
        return call(*arrays)

    return partitioned


def _rule(arrays: Sequence[Array], is_forward: bool) -> dict[str, Any]:
    """The query's heads are `(h g)`: key heads, and the queries that share each."""
    key_heads = arrays[1].shape[2]
    group = arrays[0].shape[2] // key_heads
    heads = "h" if group == 1 else "g" if key_heads == 1 else "(h g)"
    q, k, log_sum = f"b t {heads} d", "b s h d", f"b {heads} t"
    operands, results = ([q, k, k], [q, log_sum]) if is_forward else ([q, k, k, q, log_sum, q], [q, k, k])
    sizes = {"g": group} if heads == "(h g)" else {}
    return {"sharding_rule": f"{', '.join(operands)} -> {', '.join(results)}", **sizes}


def _shardings(mesh: Any, operands: Sequence[Any], arrays: Sequence[Any]) -> tuple[jax.NamedSharding, ...]:
    """Each of `arrays` is split as the query's batch and heads are, where those axes divide the key's."""
    query, key = operands[:2]
    spec = (*getattr(query.sharding, "spec", ()), None, None, None)

    def dividing(dim: int) -> Any:
        axes = (spec[dim],) if isinstance(spec[dim], str) else spec[dim] or ()
        return spec[dim] if key.shape[dim] % math.prod(mesh.shape[axis] for axis in axes) == 0 else None

    batch, heads = dividing(0), dividing(2)
    return tuple(
        jax.NamedSharding(mesh, jax.P(batch, None, heads) if x.ndim == 4 else jax.P(batch, heads)) for x in arrays
    )
