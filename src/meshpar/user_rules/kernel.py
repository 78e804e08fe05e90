"""A function with a rule, and the functions that JAX's transformations make of it, each with the rule that follows.

A kernel's grid and result types are fixed when it is traced. So its `Source` is traced again at the shapes that a
device sees.

Under `grad` the forward pass saves what the function's matmuls and kernel calls leave for the backward pass. Nothing
says how such a residual is laid out, so each device's is kept as an opaque block of a tensor with one dimension for
each factor. Only a backward pass that is split the same way can read it; any other makes the residuals again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshpar import compat, residuals
from meshpar.errors import ShardingError
from meshpar.independence.source import Derivative, Source, of_moving
from meshpar.layout.grid import Shape
from meshpar.user_rules.notation import Factor, Factors, independent_names, names_in


class Saved(NamedTuple):
    """Where an op writes or reads the residuals of `forward`."""

    forward: Forward
    position: int
    """The first residual has this position among the op's operands followed by its results."""
    rank: int
    """How many trailing dimensions the residuals have, apart from those that `vmap` added since."""


class Kernel:
    """The user's function itself."""

    is_plain = True
    """No derivative went into it, so its results have only their own meaning."""
    linear = 0
    """It is linear in this many trailing operands, and can be transposed."""
    saved: Saved | None = None
    derivative = Derivative()
    mapped: frozenset[Any] = frozenset()
    """The factors that `vmap` added."""

    def __init__(self, source: Source, operands: Sequence[Factors], results: Sequence[Factors]) -> None:
        self.source, self.operands, self.results = source, list(operands), list(results)
        self.independent = independent_names(operands, results)
        self.known, self.opaque = len(self.operands), range(0)
        """The operands past the first `known` are tangents or cotangents. The `opaque` ones are residuals."""

    def _derive_from(self, forward: Forward) -> None:
        self.independent, self.mapped = forward.independent, forward.mapped
        self.known = len(_known_factors(forward))
        self.opaque = range(self.known - len(forward.blocks), self.known)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.source.subject}>"

    def run(self, operands: Sequence[Any], shapes: Sequence[Shape], saving: bool) -> list[Any]:
        """`shapes` are those of the results. Without `saving`, no residual is written or read."""
        return self.source(*operands)

    def trace(self, types: Sequence[Any], shapes: Sequence[Shape], saving: bool = True) -> Any:
        with self.source.context():
            return jax.make_jaxpr(lambda *operands: self.run(operands, shapes, saving))(*types)

    def transposed(self) -> Kernel:
        """It takes the other operands and then the results' cotangents, and gives those of the linear operands."""
        raise ShardingError(
            f"{self.source.subject} is being transposed, and its rule does not say that it is linear; "
            "use jax.vjp, or leave the rule out."
        )


class Mapped(Kernel):
    """`inner` under `vmap`. The results and the mapped operands lead with one more factor."""

    def __init__(self, inner: Kernel, mapped: Sequence[bool], size: int) -> None:
        lead = (Factor(object(), size),)
        operands = [(lead, *factors) if is_mapped else factors for factors, is_mapped in zip(inner.operands, mapped)]
        super().__init__(inner.source, operands, [(lead, *factors) for factors in inner.results])
        self._inner, self._mapped, self._size = inner, list(mapped), size
        self.is_plain, self.linear, self.saved = inner.is_plain, inner.linear, inner.saved
        self.derivative, self.known, self.opaque = inner.derivative, inner.known, inner.opaque
        self.independent, self.mapped = {lead[0].name, *inner.independent}, inner.mapped | {lead[0].name}

    def run(self, operands: Sequence[Any], shapes: Sequence[Shape], saving: bool) -> list[Any]:
        axes, shapes = [0 if is_mapped else None for is_mapped in self._mapped], [shape[1:] for shape in shapes]
        return jax.vmap(lambda *operands: self._inner.run(operands, shapes, saving), axes)(*operands)

    def transposed(self) -> Kernel:
        mapped = self._mapped[: len(self._mapped) - self.linear] + [True] * len(self.results)
        return Mapped(self._inner.transposed(), mapped, self._size)


class Forward(Kernel):
    """The results of `primal`, and then the residuals for the gradients of the `moving` operands."""

    is_plain = False

    def __init__(self, primal: Kernel, operand_types: Sequence[Any], result_types: Sequence[Any], moving: list[int]):
        self.primal, self.moving = primal, moving
        self.inexact = [i for i, result in enumerate(result_types) if jnp.issubdtype(result.dtype, jnp.inexact)]
        """The results that have a derivative."""
        with primal.source.context():
            jaxpr = self.trace_pass(operand_types)
        factors, count = names_in(primal.operands), len(result_types)
        cells, firsts = math.prod(factors.values()), residuals.same_results(jaxpr)[count:]
        self.kept = [i for i in range(count) if i in firsts and names_in([primal.results[i]]).keys() == factors.keys()]
        """The results that are residuals too."""
        self.blocks: dict[int, Any] = {}
        """The type of each other residual that is saved, by its position among all."""
        for i, is_costly in enumerate(residuals.downstream_of(_is_costly, jaxpr)[count:]):
            aval = jaxpr.out_avals[count + i]
            fits = isinstance(aval.dtype, np.dtype) and aval.size and cells and aval.size % cells == 0
            if is_costly and fits and firsts[i] == count + i:
                self.blocks[i] = compat.reshaped(aval, (*factors.values(), aval.size // cells))
        named = tuple((Factor(*factor),) for factor in factors.items())
        blocks = [(*named, (Factor(None, block.shape[-1]),)) for block in self.blocks.values()]
        super().__init__(primal.source, primal.operands, primal.results + blocks)
        self.saved = Saved(self, len(self.operands) + count, len(factors) + 1) if blocks else None
        self.independent, self.mapped = primal.independent, primal.mapped
        self.derivative = Derivative(tuple(moving))

    def of_moving(self, operands: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]]:
        """A function from the moving operands to the inexact results and all the results, and those operands."""

        def fn(*every: Any) -> Any:
            results = self.primal.run(every, [()] * len(self.primal.results), False)
            return [results[i] for i in self.inexact], results

        return of_moving(fn, operands, self.moving)

    def trace_pass(self, types: Sequence[Any]) -> Any:
        """The jaxpr that gives the results and then every residual."""
        return jax.make_jaxpr(lambda *operands: residuals.forward_pass(*self.of_moving(operands)))(*types)

    def run(self, operands: Sequence[Any], shapes: Sequence[Shape], saving: bool) -> list[Any]:
        results, made = residuals.forward_pass(*self.of_moving(operands))
        for (i, block), shape in zip(self.blocks.items(), shapes[len(results) :]):
            empty = jnp.zeros_like(block, shape=shape)
            # At these shapes the function may keep other residuals. The backward pass sees that too.
            is_kept = saving and i < len(made) and residuals.fits(made[i], empty)
            results.append(made[i].reshape(shape) if is_kept else empty)
        return results


class Tangent(Kernel):
    """It maps the operands, what `forward` saved and the moving operands' tangents to the results' tangents."""

    is_plain = False

    def __init__(self, forward: Forward) -> None:
        primal, self._forward, self.linear = forward.primal, forward, len(forward.moving)
        operands = _known_factors(forward) + [primal.operands[i] for i in forward.moving]
        super().__init__(primal.source, operands, [primal.results[i] for i in forward.inexact])
        self.derivative = forward.derivative
        self._derive_from(forward)

    def run(self, operands: Sequence[Any], shapes: Sequence[Shape], saving: bool) -> list[Any]:
        fn, moving = self._forward.of_moving(operands[: len(self._forward.operands)])
        return jax.jvp(fn, moving, list(operands[-self.linear :]), has_aux=True)[1]

    def transposed(self) -> Kernel:
        return Backward(self._forward)


class Backward(Kernel):
    """It maps the operands, what `forward` saved and the results' cotangents to the moving operands' gradients."""

    is_plain = False

    def __init__(self, forward: Forward) -> None:
        primal, self._forward = forward.primal, forward
        operands = _known_factors(forward) + [primal.results[i] for i in forward.inexact]
        super().__init__(primal.source, operands, [primal.operands[i] for i in forward.moving])
        self.saved = forward.saved and forward.saved._replace(position=len(primal.operands) + len(forward.kept))
        self.derivative = forward.derivative._replace(reverse=True)
        self.source.record(self.derivative)
        self._derive_from(forward)

    def run(self, operands: Sequence[Any], shapes: Sequence[Shape], saving: bool) -> list[Any]:
        forward, rest = self._forward, iter(operands)
        primals = [next(rest) for _ in forward.operands]
        kept, blocks = dict(zip(forward.kept, rest)), dict(zip(forward.blocks, rest))
        firsts = residuals.same_results(forward.trace_pass(primals))[len(forward.primal.results) :]
        saved = (blocks if saving else {}) | {i: kept[first] for i, first in enumerate(firsts) if first in kept}
        return list(residuals.backward_pass(*forward.of_moving(primals), saved, list(rest)))


def _known_factors(forward: Forward) -> list[Factors]:
    """The derivatives read the forward pass's operands, kept results and blocks. These are their factors."""
    kept = [forward.results[i] for i in forward.kept]
    return forward.operands + kept + forward.results[len(forward.primal.results) :]


def _is_costly(eqn: Any) -> bool:
    name = eqn.primitive.name
    is_product = any(word in name for word in ("dot", "conv_general", "attention"))
    return is_product or name in ("pallas_call", "ffi_call", "pure_callback", "shard_op", "sort", "while")
