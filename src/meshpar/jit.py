"""`jit`: a function that plans, lowers and runs a step on a mesh."""

from __future__ import annotations

import copy
import functools
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax

from meshpar import compat
from meshpar.annotate.patterns import parse_patterns
from meshpar.errors import ShardingError, ShardingWarning
from meshpar.lower.executable import OtherArguments, argument_shardings, jitted, placed
from meshpar.mesh import ProcessMesh, as_mesh, default_mesh
from meshpar.pipeline.config import Pipeline
from meshpar.planned import Planned, Request, plan_call
from meshpar.report.plan import Plan
from meshpar.report.summary import Summary
from meshpar.source import caller, calling_line
from meshpar.trace.arrays import has_held_leaves, update_objects
from meshpar.trace.call import Call, Signature


def jit(
    fn: Callable[..., Any] | None = None,
    mesh: Any = None,
    *,
    specs: Mapping[str, Any] | None = None,
    out_specs: Any = None,
    pipeline: Pipeline | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Sequence[str] = (),
    compiler_options: Mapping[str, Any] | None = None,
) -> Any:
    """Returns a function that gives what `fn` gives on one device, computed on `mesh`. Also a decorator.

    >>> step = mp.jit(train_step, mesh, specs={"batch/*": ["dp", ...], "params/*/w_in": [None, "tp"]})

    `specs` maps patterns over the arguments' paths to specs or `Spread`s, and `out_specs` is shaped like
    the result. `pipeline` runs the step in microbatches and stages. The other options mean what they do for
    `jax.jit`. The function has `.plan(*args)` and `.lower(*args)`, which take arrays or `jax.ShapeDtypeStruct`s.
    """
    line, on = calling_line(), default_mesh() if mesh is None else as_mesh(mesh)
    patterns = parse_patterns(specs, line)
    if pipeline is not None and not isinstance(pipeline, Pipeline):
        raise ShardingError(f"mp.jit at {line}: pipeline is {pipeline!r}; give an mp.Pipeline(microbatches, ...).")

    def wrap(fn: Callable[..., Any]) -> Step:
        if not callable(fn) or isinstance(fn, ProcessMesh | jax.sharding.Mesh):
            raise ShardingError(
                f"mp.jit at {line} got a {type(fn).__name__} in place of a function; "
                "write mp.jit(fn, mesh), or decorate with @mp.jit(mesh=mesh)."
            )
        signature = Signature(fn, (static_argnums, static_argnames), (donate_argnums, donate_argnames), line)
        return Step(Request(fn, signature, patterns, out_specs, pipeline, line), on, compiler_options)

    return wrap if fn is None else wrap(fn)


class _Entry:
    """A plan, and the means to run it."""

    def __init__(self, planned: Planned, compiler_options: Mapping[str, Any] | None) -> None:
        self.planned, self.plan, self._compiler_options = planned, Plan(planned), compiler_options
        call, traced = planned.call, planned.traced
        self.is_plain = not (
            call.form.places
            or traced.form.places
            or any(slot.static or slot.by_keyword for slot in call.slots)
            or has_held_leaves(call.arrays, traced.shapes)
        )
        """Whether the jitted function takes the arguments, and gives the result, just as they are."""

    @functools.cached_property
    def jitted(self) -> Any:
        return jitted(self.planned, self._compiler_options)

    @functools.cached_property
    def shardings(self) -> list[jax.NamedSharding]:
        return argument_shardings(self.planned)

    def run(self, call: Call, leaves: list[Any]) -> Any:
        result = self.jitted(*call.structure.unflatten(leaves))
        if call.form.places:
            result, states = result
            update_objects(call.objects, states)
        return result if self.is_plain else self.planned.traced.form.build(result, call.objects)[0]


class Step:
    """What `jit` returns."""

    def __init__(self, request: Request, mesh: ProcessMesh | None, compiler_options: Mapping[str, Any] | None) -> None:
        functools.update_wrapper(self, request.fn, updated=())
        self._request, self._mesh, self._compiler_options = request, mesh, compiler_options
        self._entries: dict[Hashable, _Entry] = {}
        self._lock = threading.RLock()
        self._previous: _Entry | None = None
        self._direct: tuple[Any, Hashable] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        direct, context = self._direct, compat.trace_context()
        if direct is not None and not kwargs and direct[1] == context:
            try:  # JAX's own dispatch is far quicker than ours, and rejects what does not fit before it runs anything
                return direct[0](*args)
            except (OtherArguments, TypeError, ValueError):
                self._direct = None
        call = Call(self._request.signature, args, kwargs)
        entry = self._entry(call)
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in call.leaves):
            raise ShardingError(f"the call at {caller()} passes a ShapeDtypeStruct; those are for .plan and .lower.")
        result = entry.run(call, placed(call.leaves, entry.shardings))
        if entry is self._previous and entry.is_plain and all(map(_jax_can_take, call.leaves, entry.shardings)):
            self._direct = (entry.jitted, context)
        self._previous = entry
        return result

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """What a call with these arguments would do. It needs no devices."""
        return self._entry(Call(self._request.signature, args, kwargs)).plan

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The whole step, lowered. Its executable takes `plan.place(*args)`, less any static arguments."""
        call = Call(self._request.signature, args, kwargs)
        entry = self._entry(call)
        types = [
            jax.ShapeDtypeStruct(s, t, weak_type=w, sharding=to) for (s, t, w), to in zip(call.types, entry.shardings)
        ]
        return entry.jitted.lower(*call.structure.unflatten(types))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _entry(self, call: Call) -> _Entry:
        mesh = self._mesh or _mesh_around(call)
        key = (call.key(), mesh, compat.trace_context())
        with self._lock:
            if key not in self._entries:
                planned = plan_call(self._request, copy.copy(call), mesh)
                entry = _Entry(planned, self._compiler_options)
                planned.call.forget_values()
                for message in Summary(planned).warnings():
                    warnings.warn(message, ShardingWarning, stacklevel=3)
                self._entries[key] = entry
            return self._entries[key]


def _jax_can_take(leaf: Any, sharding: jax.NamedSharding) -> bool:
    if isinstance(leaf, jax.core.Tracer):
        return False
    if isinstance(leaf, jax.Array) and leaf.committed:
        return bool(leaf.sharding == sharding)
    return bool(sharding.is_fully_addressable)


def _mesh_around(call: Call) -> ProcessMesh:
    """For a step that was given none."""
    if (mesh := default_mesh()) is not None:
        return mesh
    shardings = (getattr(leaf, "sharding", None) for leaf in call.leaves if not isinstance(leaf, jax.core.Tracer))
    meshes = [sharding.mesh for sharding in shardings if isinstance(sharding, jax.NamedSharding)]
    for found in (*meshes[:1], jax.sharding.get_abstract_mesh()):
        if not found.empty:
            return as_mesh(found)
    raise ShardingError(
        f"the step called at {caller()} has no mesh; give one, as in mp.jit(fn, mp.ProcessMesh.grid(dp=8)), "
        "or call it inside `with mesh:`."
    )
