"""`verify` on a mesh that does not start at JAX's first device."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import meshpar as mp
from helpers import normal

W = normal(8, 4, seed=1)


@pytest.mark.parametrize("ranks", [[1, 0], [2, 3]])
@pytest.mark.parametrize("constrained", [False, True])
@pytest.mark.parametrize("other", [lambda: jnp.ones((8, 4)), lambda: W, lambda: jnp.asarray(W)])
def test_a_mismatch_is_explained_when_an_operand_is_made_in_the_step(ranks, constrained, other):
    running = Primitive("running_dot")
    running.def_abstract_eval(lambda x, y: x)
    mlir.register_lowering(running, mlir.lower_fun(lambda x, y: jnp.cumsum(x * y, 0), multiple_results=False))
    mp.register_rule(running, "a b, a b -> a b")  # wrong, since the rows depend on each other

    def fn(x):
        return running.bind(lax.with_sharding_constraint(x, jax.P("dp")) if constrained else x, other())

    step = mp.jit(fn, mp.ProcessMesh(ranks, ["dp"]), specs={"x": ["dp", None]})
    with pytest.raises(mp.ShardingError, match="is the first op to part"):
        mp.verify(step, normal(8, 4))
