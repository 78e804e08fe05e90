"""How a traced loss uses the leaves of its batch. Their types alone cannot tell a key or a table from rows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal, jaxprs_in_params

from meshpar import compat
from meshpar.graph.ir import ANNOTATION

_RESHAPES = {"broadcast_in_dim", "concatenate", "reshape", "slice", "squeeze"}
_COPIES = {ANNOTATION, "convert_element_type", "copy", "device_put", "name", "optimization_barrier", "stop_gradient"}
_COPIES |= {"reshard", "select_n", "sharding_constraint", *compat.VMA_CASTS}
_ARITHMETIC = {"add", "clamp", "div", "exp", "integer_pow", "log", "max", "min", "mul", "pow", "rsqrt", "sqrt", "sub"}
_ARITHMETIC |= {"abs", "and", "ceil", "floor", "neg", "or", "rem", "round", "shift_right_arithmetic"}
_KEEPING = _RESHAPES | _COPIES | _ARITHMETIC
"""What these ops make of a leaf still stands for it."""


class _Source(NamedTuple):
    leaf: int
    stands_for_it: bool
    """Otherwise the value only has a row for each of the leaf's."""


Sources = frozenset[_Source]


class LeafUses:
    """A leaf goes by its position among the jaxpr's parameters."""

    def __init__(self, closed: Any) -> None:
        jaxpr = compat.open_jaxpr(closed)[0]
        self._types = [var.aval for var in jaxpr.invars]
        self.read: set[int] = set()
        self.keys: set[int] = set()
        """These are taken as raw random keys."""
        self.tables: dict[int, int] = {}
        """The rows of each of these are looked up by the numbers of another leaf."""
        self._follow(jaxpr, [frozenset([_Source(i, True), _Source(i, False)]) for i in range(len(jaxpr.invars))])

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
        leaves = [{source.leaf for source in own if source.stands_for_it} for own in given]
        self.read.update(*leaves)
        if name == "random_wrap":
            self.keys |= leaves[0]
        elif _looks_rows_up(eqn):
            tables = (source.leaf for source in given[0] if self._has_its_rows(eqn.invars[0], source.leaf))
            self.tables |= {table: index for table in tables for index in leaves[1] if index != table}
        elif name in _KEEPING or self._picks_a_class(eqn, leaves[0]):
            choices = given[1:] if name == "select_n" else given
            yield given if len(eqn.outvars) > 1 else [frozenset().union(*choices)]
        by_row = {source for own in given for source in own if not source.stands_for_it}
        yield [frozenset(own for own in by_row if self._has_its_rows(var, own.leaf)) for var in eqn.outvars]

    def _has_its_rows(self, var: Any, leaf: int) -> bool:
        return getattr(var.aval, "shape", ())[:1] == self._types[leaf].shape[:1]

    def _picks_a_class(self, eqn: Any, leaves: set[int]) -> bool:
        """Along a dimension as long as the rows, an `argmax` may give the number of a row in the slice instead."""
        if eqn.primitive.name != "argmax":
            return False
        length = eqn.invars[0].aval.shape[eqn.params["axes"][0]]
        return all(self._types[leaf].shape[:1] != (length,) for leaf in leaves)


def _looks_rows_up(eqn: Any) -> bool:
    if eqn.primitive.name == "gather":
        return tuple(eqn.params["dimension_numbers"].start_index_map) == (0,)
    return eqn.primitive.name == "dynamic_slice" and eqn.params["slice_sizes"][:1] != eqn.invars[0].aval.shape[:1]
