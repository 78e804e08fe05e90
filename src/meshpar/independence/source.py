"""A user's function as it was when they called it.

It is traced then, at the global shapes, and that trace is what it means. Python runs again only for a kernel, which
must be traced at each device's shapes.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

from meshpar import compat, fingerprint
from meshpar.annotate.scopes import enclosing_mesh, tracing_step
from meshpar.errors import ShardingError
from meshpar.layout.grid import Shape
from meshpar.nnx_objects import is_changed_in_another_trace

_trace_key = jax.make_user_context(None)
"""JAX's caches of traces are keyed by this. Under a new value, Python runs even inside a `jit` or a checkpoint."""
_key_of_plan = contextvars.ContextVar[object]("key_of_plan", default=None)


@contextlib.contextmanager
def sharing_second_traces() -> Iterator[None]:
    """The user's program stands still while a plan is made, so its layers may share what JAX traces again."""
    token = _key_of_plan.set(object())
    try:
        yield
    finally:
        _key_of_plan.reset(token)


def _past_the_caches() -> contextlib.AbstractContextManager[Any]:
    return _trace_key(_key_of_plan.get() or object())


class Derivative(NamedTuple):
    moving: tuple[int, ...] = ()
    """It is in these operands. With none, it stands for the function itself."""
    reverse: bool = False


class Source:
    def __init__(self, fn: Callable[..., list[Any]], jaxpr: Any, subject: str) -> None:
        """`fn` maps arrays to a list of arrays, and has just been traced to `jaxpr`."""
        self._fn, self.jaxpr, self.subject = fn, jaxpr, subject
        self._settings, self._mesh = compat.current_settings(), enclosing_mesh()
        self._traces = {tuple(aval.shape for aval in jaxpr.in_avals): jaxpr}
        self._recorded: dict[Derivative, Any] = {}

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Puts back JAX's settings at the call. Strict promotion has had its say in the first trace."""
        with self._settings(), tracing_step(self._mesh), compat.default_promotion():
            yield

    def __call__(self, *operands: Any) -> list[Any]:
        return jaxpr_as_fun(self._trace_at(tuple(map(jnp.shape, operands))))(*operands)

    def _trace_at(self, shapes: tuple[Shape, ...]) -> Any:
        if shapes not in self._traces:
            self._traces[shapes] = self._traced_again(list(map(compat.reshaped, self.jaxpr.in_avals, shapes)))
        return self._traces[shapes]

    def _traced_again(self, types: Sequence[Any]) -> Any:
        with self.context(), _past_the_caches():
            return jax.make_jaxpr(self._fn)(*types)

    @property
    def closes_over_step(self) -> bool:
        return any(isinstance(constant, jax.core.Tracer | jax.Ref) for constant in compat.open_jaxpr(self.jaxpr)[1])

    @functools.cached_property
    def has_custom_derivative(self) -> bool:
        """Whether its derivative holds code of the user's that its own ops do not show."""
        jaxpr = compat.open_jaxpr(self.jaxpr)[0]
        return compat.any_equation(lambda eqn: eqn.primitive.name.startswith(("custom_", "shard_op", "experts")), jaxpr)

    def custom_derivatives(self) -> Iterator[Any]:
        """The jaxpr of that code, if JAX can trace it. The step may never ask for it, so no error counts."""
        moving = tuple(i for i, aval in enumerate(self.jaxpr.in_avals) if jnp.issubdtype(aval.dtype, jnp.inexact))
        for reverse in (True, False) if self.has_custom_derivative else ():
            with contextlib.suppress(Exception):
                yield self._derived(self.jaxpr, Derivative(moving, reverse))
                return

    def record(self, derivative: Derivative) -> Any:
        """Its jaxpr, as it was when this was first asked. A custom gradient runs Python too."""
        if derivative not in self._recorded:
            self._recorded[derivative] = self._derived(self.jaxpr, derivative)
        return self._recorded[derivative]

    def check_unchanged(self, derivative: Derivative, is_resized: bool) -> None:
        """Refuses the function if Python, which runs again for a gradient or for other shapes, now gives other ops."""
        if not (is_resized or derivative.reverse):
            return
        with _past_the_caches():
            now = self._derived(self._traced_again(self.jaxpr.in_avals) if is_resized else self.jaxpr, derivative)
        if not _computes_the_same(now, self.record(derivative)):
            raise ShardingError(
                f"{self.subject} holds a kernel, so it must be traced again at each device's shapes, but it now "
                "computes something else than when it was called. It reads a variable that has changed since, such as "
                "a loop's, or its callback holds an object that is new in each trace; pass that as an argument, or "
                "bind it with functools.partial."
            )

    @property
    def is_repeatable(self) -> bool:
        """Whether calling it once more gives the same ops."""
        return _computes_the_same(self._traced_again(self.jaxpr.in_avals), self.jaxpr)

    def _derived(self, jaxpr: Any, derivative: Derivative) -> Any:
        if not derivative.moving:
            return jaxpr
        with self.context():
            return jax.make_jaxpr(functools.partial(_differentiate, jaxpr, derivative))(*jaxpr.in_avals)


@contextlib.contextmanager
def refusing_nnx_changes(subject: str, fix: str) -> Iterator[None]:
    """For the first trace. NNX lets no inner trace change an object that the function closes over."""
    try:
        yield
    except Exception as error:
        if not is_changed_in_another_trace(error):
            raise
        raise ShardingError(
            f"{subject}: the function changes an NNX object that it closes over, such as a dropout's Rngs; {fix}."
        ) from error


def of_moving(fn: Callable[..., Any], operands: Sequence[Any], moving: Sequence[int]) -> tuple[Any, list[Any]]:
    """`fn` as a function of the `moving` operands alone, and those."""

    def partly(*given: Any) -> Any:
        return fn(*(dict(zip(moving, given)).get(i, x) for i, x in enumerate(operands)))

    return partly, [operands[i] for i in moving]


def _differentiate(jaxpr: Any, derivative: Derivative, *operands: Any) -> Any:
    def inexact_and_all(*given: Any) -> Any:
        results = jaxpr_as_fun(jaxpr)(*given)
        return [x for x in results if jnp.issubdtype(x.dtype, jnp.inexact)], results

    fn, primals = of_moving(inexact_and_all, operands, derivative.moving)
    if not derivative.reverse:
        return jax.jvp(fn, primals, primals, has_aux=True)
    results, pull_back, every = jax.vjp(fn, *primals, has_aux=True)
    return pull_back(results), every


def _computes_the_same(first: Any, second: Any) -> bool:
    has_same_ops = fingerprint.of_jaxpr(first) == fingerprint.of_jaxpr(second)
    return has_same_ops and fingerprint.same_callback(list(_callbacks(first)), list(_callbacks(second)))


def _callbacks(jaxpr: Any) -> Iterator[Any]:
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        if "callback" in eqn.params:
            yield eqn.params["callback"]
        for inner in jaxprs_in_params(eqn.params):
            yield from _callbacks(inner)
