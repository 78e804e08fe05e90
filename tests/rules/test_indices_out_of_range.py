"""Indices that are clamped or dropped, next to the slice that splits a whole value.

XLA may merge two dynamic slices into one, and lose the clamp of each.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import meshpar as mp
from helpers import assert_close, normal

MESH = mp.ProcessMesh.grid(x=2, y=2)
A = normal(8, 4)
INDICES = (-20, -1, 1, 3, 6, 8, 20)
WINDOW = lax.ScatterDimensionNumbers((0, 1), (), (0,))
WINDOW_OF = lax.GatherDimensionNumbers((0, 1), (), (0,))

pytestmark = pytest.mark.filterwarnings("ignore:No annotation reaches")


def _raw(i):
    return jnp.reshape(i, 1)


USES = {
    "set": lambda a, i: a.at[i].set(9.0),
    "add": lambda a, i: a.at[i].add(9.0),
    "subtract": lambda a, i: a.at[i].subtract(9.0),
    "multiply": lambda a, i: a.at[i].multiply(9.0, unique_indices=True),
    "max": lambda a, i: a.at[i].max(0.1),
    "min": lambda a, i: a.at[i].min(0.1),
    "apply": lambda a, i: a.at[i].apply(jnp.cos),
    "set clipped": lambda a, i: a.at[i].set(9.0, mode="clip"),
    "set an element": lambda a, i: a.at[i, i - 1].set(9.0),
    "set a list of one": lambda a, i: a.at[_raw(i)].set(9.0),
    "set two": lambda a, i: a.at[jnp.stack([i, i + 3])].set(9.0),
    "set in each column": lambda a, i: jax.vmap(lambda column, j: column.at[j].set(9.0), (1, 0), 1)(
        a, i + jnp.arange(4)
    ),
    "add a window": lambda a, i: lax.scatter_add(a, _raw(i), jnp.ones((2, 4)), WINDOW, mode="drop"),
    "add everywhere": lambda a, i: lax.scatter_add(a, _raw(i - 1), jnp.ones((8, 4)), WINDOW, mode="drop"),
    "fill": lambda a, i: a.at[_raw(i)].get(mode="fill", fill_value=9.0),
    "clip": lambda a, i: a.at[_raw(i)].get(mode="clip"),
    "gather a window": lambda a, i: lax.gather(a, _raw(i), WINDOW_OF, (4, 4), mode="clip"),
    "gather everything": lambda a, i: lax.gather(a, _raw(i), WINDOW_OF, (8, 4), mode="clip"),
    "slice a row": lambda a, i: lax.dynamic_slice(a, (i, i), (1, 4)),
    "slice a window": lambda a, i: lax.dynamic_slice(a, (i, i), (4, 4)),
    "slice a column": lambda a, i: lax.dynamic_slice(a, (i, i), (8, 1)),
    "update a row": lambda a, i: lax.dynamic_update_slice(a, jnp.ones((1, 4)), (i, i)),
    "update a window": lambda a, i: lax.dynamic_update_slice(a, jnp.ones((3, 2)), (i, i)),
    "update part of a row": lambda a, i: lax.dynamic_update_slice(a, jnp.ones((1, 2)), (i, i)),
    "gradient of set": lambda a, i: jax.grad(lambda a: (a.at[i].set(9.0) * A).sum() + (a * a).sum())(a),
}


def check(use, before, after):
    """Each index is tried as a constant and as an argument. The reference runs op by op, so XLA merges nothing."""

    def fn(copies, traced):
        results = [use(mp.shard_tensor(a, before), i) for a, i in zip(copies, (*INDICES, *traced))]
        return [mp.shard_tensor(y, after) if y.shape[0] > 1 < y.shape[1] else y for y in results]

    step = mp.jit(fn, MESH, specs={"copies": [None, None]})
    got = step([A] * 2 * len(INDICES), list(np.int32(INDICES)))
    assert_close(got, [use(jnp.asarray(A), jnp.int32(i)) for i in INDICES] * 2)


@pytest.mark.parametrize("spec", [["x", None], ["x", "y"]], ids=str)
@pytest.mark.parametrize("name", USES)
def test_an_index_into_a_value_that_was_just_split(name, spec):
    check(USES[name], spec, spec)


@pytest.mark.parametrize("name", ["set", "gather a window", "slice a window", "update a window"])
def test_a_result_that_is_split_at_once(name):
    check(lambda a, i: mp.shard_tensor(USES[name](a, i), [None, None]), [None, None], ["x", "y"])
