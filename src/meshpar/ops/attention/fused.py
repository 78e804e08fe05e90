"""Runs the forward and the backward pass of a differentiable kernel as two calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from meshpar import residuals
from meshpar.ops.attention.options import Options, Segments

_KERNEL_CALLS = ("pallas_call", "dot_product_attention_fwd_wrapper")


class Fused(NamedTuple):
    """A differentiable kernel. Among its residuals are its output and the log-sum-exp, as [batch, head, position]."""

    attend: Callable[..., Array]
    heads_first: bool
    """The kernel takes [batch, head, position, feature]."""

    def _laid_out(self, *arrays: Array) -> list[Array]:
        return [x.swapaxes(1, 2) if self.heads_first else x for x in arrays]

    def _twice(self, segment_ids: Segments, options: Options) -> Callable[..., Any]:
        """The output both as what is differentiated and as what is returned."""
        return lambda *args: (self.attend(segment_ids, options, *args),) * 2

    def _saved(self, fn: Callable[..., Any], args: list[Array]) -> dict[int, int]:
        """The rank of each residual that the kernel computes, by its position."""
        jaxpr = jax.make_jaxpr(lambda *args: residuals.forward_pass(fn, args)[1])(*args)
        computed = residuals.downstream_of(lambda eqn: eqn.primitive.name in _KERNEL_CALLS, jaxpr)
        return {i: aval.ndim for i, aval in enumerate(jaxpr.out_avals) if computed[i]}

    def forward(self, query: Array, key: Array, value: Array, segment_ids: Segments, options: Options) -> Any:
        fn, args = self._twice(segment_ids, options), self._laid_out(query, key, value)
        output, kept = residuals.forward_pass(fn, args)
        (log_sum,) = (kept[i] for i, rank in self._saved(fn, args).items() if rank == 3)
        return *self._laid_out(output), log_sum

    def backward(
        self,
        query: Array,
        key: Array,
        value: Array,
        output: Array,
        log_sum: Array,
        cotangent: Array,
        segment_ids: Segments,
        options: Options,
    ) -> Any:
        fn = self._twice(segment_ids, options)
        *args, output, cotangent = self._laid_out(query, key, value, output, cotangent)
        saved = {i: log_sum if rank == 3 else output for i, rank in self._saved(fn, args).items()}
        return self._laid_out(*residuals.backward_pass(fn, args, saved, cotangent))
