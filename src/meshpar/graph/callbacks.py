"""Finds the ops whose runs can be seen from outside the step: callbacks, effects, and draws with no key.

Each must run on just the values, and as often, as on one device. So no pass may copy one, merge two, give one padding,
or run one in a branch that is not taken. JAX sees no effect in a `pure_callback`, but its code may raise or never end.
"""

from jax.extend.core import jaxprs_in_params

from meshpar import compat
from meshpar.graph.ir import MAPPED, Op

CALLBACKS = ("buffer_callback", "debug_callback", "debug_print", "io_callback", "pure_callback", "rng_uniform")


def is_callback(op: Op) -> bool:
    """Whether the op is one, or runs one where no pass can reach it. Control flow only holds one."""
    if op.name == MAPPED:
        return is_callback(op.params["inner"].op)
    if op.regions:
        return False
    jaxprs = jaxprs_in_params(op.params) if op.mesh is not None else ()
    inside = (compat.any_equation(lambda eqn: eqn.primitive.name in CALLBACKS, jaxpr) for jaxpr in jaxprs)
    return op.effectful or op.name in CALLBACKS or any(inside)


def holds_callback(op: Op) -> bool:
    return is_callback(op) or any(is_callback(inner) for region in op.regions for inner in region.walk())


def is_pure_callback(op: Op) -> bool:
    """Its calls may come in any order, and from any device."""
    return op.title in ("buffer_callback", "pure_callback") and not op.effectful
