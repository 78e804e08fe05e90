"""How a traced loss uses the leaves of its batch. Their types alone cannot tell a key or a table from rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from meshpar import compat
from meshpar.graph.ir import ANNOTATION

_RESHAPES = {"broadcast_in_dim", "concatenate", "reshape", "slice", "squeeze"}
_COPIES = {ANNOTATION, "convert_element_type", "copy", "device_put", "name", "optimization_barrier", "stop_gradient"}
_COPIES |= {"reshard", "select_n", "sharding_constraint", *compat.VMA_CASTS}
_ARITHMETIC = {"add", "clamp", "div", "exp", "integer_pow", "log", "max", "min", "mul", "pow", "rsqrt", "sqrt", "sub"}
_KEEPING = _RESHAPES | _COPIES | _ARITHMETIC
"""What these ops make of a leaf still stands for it."""

Sources = frozenset[int]


class LeafUses:
    """A leaf goes by its position among the jaxpr's parameters."""

    def __init__(self, closed: Any) -> None:
        jaxpr = compat.open_jaxpr(closed)[0]
        self._types = [var.aval for var in jaxpr.invars]
        self.read: set[int] = set()
        self.keys: set[int] = set()
        """These are taken as raw random keys."""
        self.tables: dict[int, int] = {}
        """The rows of each of these are looked up by the integers of another leaf."""
        self._follow(jaxpr, [frozenset([i]) for i in range(len(jaxpr.invars))])

    def _follow(self, jaxpr: Any, operands: Sequence[Sources]) -> list[Sources]:
        """A call, a loop and a branch all take their last operands as the parameters of their bodies."""
        sources = dict(zip(reversed(jaxpr.invars), reversed(operands)))

        def of(variables: Sequence[Any]) -> list[Sources]:
            return [frozenset() if isinstance(var, Literal) else sources.get(var, frozenset()) for var in variables]

        for eqn in jaxpr.eqns:
            if any(given := of(eqn.invars)):
                for made in self._results(eqn, given):
                    sources.update({var: own | before for var, own, before in zip(eqn.outvars, made, of(eqn.outvars))})
        return of(jaxpr.outvars)

    def _results(self, eqn: Any, given: list[Sources]) -> Iterator[list[Sources]]:
        name = eqn.primitive.name
        bodies = [eqn.params["body_jaxpr"]] if name == "while" else list(jaxprs_in_params(eqn.params))
        if bodies and name != "pallas_call" and not name.startswith(("scatter", "reduce")):
            yield from (self._follow(compat.open_jaxpr(body)[0], given) for body in bodies)
            return
        self.read.update(*given)
        if name == "random_wrap":
            self.keys |= given[0]
        elif _looks_rows_up(eqn):
            tables = (i for i in given[0] if self._types[i].shape == eqn.invars[0].aval.shape)
            indices = [i for i in given[1] if jnp.issubdtype(self._types[i].dtype, jnp.integer)]
            self.tables |= {table: index for table in tables for index in indices if index != table}
        elif name in _KEEPING:
            choices = given[1:] if name == "select_n" else given
            yield given if len(eqn.outvars) > 1 else [frozenset().union(*choices)]


def _looks_rows_up(eqn: Any) -> bool:
    if eqn.primitive.name == "gather":
        return tuple(eqn.params["dimension_numbers"].start_index_map) == (0,)
    return eqn.primitive.name == "dynamic_slice" and eqn.params["slice_sizes"][:1] != eqn.invars[0].aval.shape[:1]
