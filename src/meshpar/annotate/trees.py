"""Specs laid over pytrees."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from meshpar.errors import ShardingError
from meshpar.layout.spec import Spec, is_spec, parse_spec
from meshpar.mesh import ProcessMesh


def path_text(keys: Any) -> str:
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def is_under(path: str, prefix: str) -> bool:
    return f"{path}/".startswith(f"{prefix}/")


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_key(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def parameter_names(fn: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(fn).parameters)
    except (TypeError, ValueError):
        return []


def children(tree: Any) -> list[tuple[str, Any]] | None:
    """One level of `tree`, by key; None for a leaf."""
    pairs = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    return None if pairs and not pairs[0][0] else [(path_text(keys), child) for keys, child in pairs]


def spec_per_leaf(specs: Any, tree: Any, subject: str, mesh: ProcessMesh | None = None) -> list[Spec | None]:
    """One spec, or None, for each leaf of `tree`. `specs` is a prefix of it, made of tuples and dicts."""
    leaves, inner = jax.tree.leaves(tree), children(tree)
    if specs is None:
        return [None] * len(leaves)
    if is_spec(specs) or inner is None or not isinstance(specs, tuple | Mapping):
        spec = parse_spec(specs, subject, mesh)
        # A subtree's scalars and keys get none.
        skipped = (inner is not None and not np.shape(leaf) for leaf in leaves)
        return [None if skip else spec.for_shape(np.shape(leaf), subject) for skip, leaf in zip(skipped, leaves)]
    keys = [key for key, _ in inner]
    if isinstance(specs, Mapping):
        given = {str(key): spec for key, spec in specs.items()}
        if unknown := [key for key in given if key not in keys]:
            raise ShardingError(f"{subject}: there is no {unknown[0]!r} here, only {keys}; use one of those keys.")
    elif len(specs) == len(keys):
        given = dict(zip(keys, specs))
    else:
        raise ShardingError(
            f"{subject}: the tuple has {len(specs)} specs for {len(keys)} values; give one each, with None for "
            "those to leave open. (A single spec is a list, never a tuple.)"
        )
    return [spec for key, child in inner for spec in spec_per_leaf(given.get(key), child, f"{subject}, {key}", mesh)]


def on_raw_keys(fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`fn(x)`, through the key's data if `x` holds random keys."""
    if is_key(x.dtype):
        return jax.random.wrap_key_data(fn(jax.random.key_data(x)), impl=jax.random.key_impl(x))
    return fn(x)
