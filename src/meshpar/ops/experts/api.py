"""`experts`: checks its arguments, and in a step makes them one op, which planning spreads over the devices."""

import reprlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from meshpar.annotate.scopes import is_planned
from meshpar.annotate.trees import is_array, path_text
from meshpar.errors import ShardingError
from meshpar.independence.source import Source, refusing_nnx_changes
from meshpar.nnx_objects import kept_unchanged
from meshpar.ops.experts.primitives import Experts, bind
from meshpar.ops.experts.sorting import on_one_device
from meshpar.source import caller


def experts(fn: Callable[..., Any], params: Any, tokens: Any, choices: Any) -> Array:
    """Takes each token through each expert that it chose, and drops none.

    >>> out = mp.experts(lambda w, rows, sizes: jax.lax.ragged_dot(rows, w, sizes), weights, tokens, choices)

    `tokens` is [..., d], `choices` is [..., k] of expert numbers, and the result is [..., k, out]. Each leaf of
    `params` leads with the experts. `fn` maps rows that are sorted by expert to rows. It is spread over the devices as
    far as its ops take each row, and each expert, on its own. A number that is no expert's gives zeros.
    """
    subject = f"mp.experts at {caller()}"
    if not callable(fn):
        raise ShardingError(f"{subject}: fn is {reprlib.repr(fn)}; give a function of (params, rows, sizes).")
    tokens, choices = _checked_tokens(tokens, choices, subject)
    leaves, structure = list(map(jnp.asarray, _checked_params(params, subject))), jax.tree.structure(params)

    def flat(rows: Array, sizes: Array, *weights: Array) -> list[Array]:
        own = structure.unflatten(weights)
        lost = f"{subject}: fn changes NNX state in params, and the change would be lost; do that outside mp.experts."
        with refusing_nnx_changes(subject, "do that outside mp.experts"), kept_unchanged(own, lost):
            made = fn(own, rows, sizes)
        if not is_array(made) or made.shape[:1] != rows.shape[:1]:
            raise ShardingError(
                f"{subject}: fn gives {jax.tree.map(np.shape, made)} for rows of shape {rows.shape}; return one "
                "array, with a row for each of them."
            )
        return [jnp.asarray(made)]

    rows = jax.ShapeDtypeStruct((max(choices.size, 1), tokens.shape[-1]), tokens.dtype)
    sizes = jax.ShapeDtypeStruct(leaves[0].shape[:1], np.int32)
    if not choices.size:
        (made,) = jax.eval_shape(flat, rows, sizes, *leaves)
        return jnp.zeros((*choices.shape, *made.shape[1:]), made.dtype)
    if not is_planned() or jax.sharding.get_abstract_mesh().manual_axes or choices.size == 1:
        return on_one_device(lambda *operands: flat(*operands)[0], tokens, choices, *leaves)
    call = Experts(Source(flat, jax.make_jaxpr(flat)(rows, sizes, *leaves), subject), choices.ndim)
    if call.source.closes_over_step:
        raise ShardingError(
            f"{subject}: fn closes over a value of the step, which would not reach the experts' devices; put it in "
            "params, repeated for each expert."
        )
    return bind(tokens, choices, *leaves, call=call)


def _holds_values(x: Any) -> bool:
    return is_array(x) and not isinstance(x, jax.ShapeDtypeStruct)


def _described(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if _holds_values(x) else f"a {type(x).__name__}"


def _checked_tokens(tokens: Any, choices: Any, subject: str) -> tuple[Array, Array]:
    if not _holds_values(tokens) or not tokens.shape:
        raise ShardingError(f"{subject}: tokens is {_described(tokens)}; give an array as [..., features].")
    fits = _holds_values(choices) and choices.shape and choices.shape[:-1] == tokens.shape[:-1]
    if not fits or not jnp.issubdtype(choices.dtype, jnp.integer):
        raise ShardingError(
            f"{subject}: choices is {_described(choices)}, and tokens {_described(tokens)}; give each token's experts "
            f"as integers of shape [{', '.join(map(str, (*tokens.shape[:-1], 'k')))}]."
        )
    return jnp.asarray(tokens), jnp.asarray(choices)


def _checked_params(params: Any, subject: str) -> list[Any]:
    pairs = jax.tree.leaves_with_path(params)
    if not pairs:
        raise ShardingError(f"{subject}: params holds no array; give the experts' weights, each led by the experts.")
    names = [f"{path_text(path) or 'it'} is {_described(leaf)}" for path, leaf in pairs]
    for name, (_, leaf) in zip(names, pairs):
        if not _holds_values(leaf) or not leaf.shape or not leaf.shape[0] or leaf.shape[0] != pairs[0][1].shape[0]:
            raise ShardingError(
                f"{subject}: in params, {' and '.join(dict.fromkeys([names[0], name]))}; give only arrays whose first "
                "dimension is the experts."
            )
    return [leaf for _, leaf in pairs]
