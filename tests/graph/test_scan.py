"""The view of a scan tells its operands and results apart."""

import jax
import jax.numpy as jnp
from jax import lax

from meshpar.graph.importer import import_jaxpr
from meshpar.graph.scan import Scan


def shapes(*groups):
    return [[value.shape for value in group] for group in groups]


def test_a_scan_has_constants_a_carry_and_stacks():
    def fn(w, h, xs):
        return lax.scan(lambda h, x: (h + w.sum() * x.sum(), jnp.outer(h, x)), h, xs)

    scan = Scan(import_jaxpr(jax.make_jaxpr(fn)(jnp.ones(2), jnp.ones(3), jnp.ones((5, 4)))).ops[-1])
    assert shapes(scan.consts, scan.init, scan.xs) == [[(2,)], [(3,)], [(5, 4)]]
    assert shapes(scan.final, scan.ys) == [[(3,)], [(5, 3, 4)]]
    assert shapes(*scan.body_params, *scan.body_results) == [[(2,)], [(3,)], [(4,)], [(3,)], [(3, 4)]]
    assert scan.split_inputs("whx") == (["w"], ["h"], ["x"])
    assert scan.next_carry == {scan.body.params[1]: scan.body.results[0]}
