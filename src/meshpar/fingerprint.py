"""Text for what a traced program holds, free of addresses, paths and hash order, so that two can be compared."""

import dataclasses
import enum
import functools
import hashlib
import inspect
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from meshpar import compat


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def of_array(x: Any) -> str:
    """The text is empty for a tracer, and for an array that this process cannot read."""
    if isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True):
        return ""
    with jax.ensure_compile_time_eval():
        is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return "#" + digest(np.asarray(jax.random.key_data(x) if is_key else x).tobytes())


def of_parameter(param: Any) -> str:
    """Functions and the like would show their addresses, so they are `_`."""
    if isinstance(param, tuple | list):
        return f"({' '.join(of_parameter(part) for part in param)})"
    if isinstance(param, int | float | str | np.number | np.dtype | enum.Enum | None):
        return str(param)
    if isinstance(param, np.ndarray):
        return of_array(param)
    if hasattr(compat.open_jaxpr(param)[0], "eqns"):
        return of_jaxpr(param)
    if dataclasses.is_dataclass(param) and type(param).__module__.startswith("jax."):  # Its strings may hold paths.
        fields = (getattr(param, field.name, None) for field in dataclasses.fields(param))
        return of_parameter([value for value in fields if not isinstance(value, str)])
    return "_"


def of_jaxpr(closed: Any) -> str:
    """Callbacks are left out, since those of two processes may rightly differ."""
    jaxpr, consts = compat.open_jaxpr(closed)
    numbers = {var: i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def shown(atoms: Any) -> list[Any]:
        return [of_array(atom.val) if isinstance(atom, Literal) else numbers[atom] for atom in atoms]

    lines = list(map(of_array, consts))
    for eqn in jaxpr.eqns:
        types = [(getattr(var.aval, "shape", None), str(getattr(var.aval, "dtype", None))) for var in eqn.outvars]
        params = of_parameter(sorted(eqn.params.items()))
        lines.append(f"{eqn.primitive.name}{params}{shown(eqn.invars)}{types}")
        numbers.update({var: len(numbers) + i for i, var in enumerate(eqn.outvars)})
    return "#" + digest("\n".join([*lines, str(shown(jaxpr.outvars))]).encode())


def same_callback(first: Any, second: Any, but_shapes: bool = False) -> bool:
    """Whether two callbacks, each made in its own trace, hold the same code and values."""
    waiting, seen = [(first, second)], {}
    while waiting:
        a, b = waiting.pop()
        if a is b or (id(a), id(b)) in seen or isinstance(a, jax.core.Tracer) or (but_shapes and _is_shape(a)):
            continue
        seen[id(a), id(b)] = a, b  # Holding them keeps their ids from being used again.
        ours, theirs = _held_by(a), _held_by(b)
        if type(a) is not type(b) or len(ours or ()) != len(theirs or ()):
            return False
        if ours is None and not (of_array(a) == of_array(b) if isinstance(a, np.ndarray | jax.Array) else a == b):
            return False
        waiting += zip(ours or (), theirs or ())
    return True


def _is_shape(x: Any) -> bool:
    return isinstance(x, jax.ShapeDtypeStruct) or (isinstance(x, tuple) and all(isinstance(size, int) for size in x))


def _held_by(x: Any) -> list[Any] | None:
    """None for what is compared as a whole."""
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    if inspect.isfunction(x):
        return [x.__code__, x.__defaults__, x.__kwdefaults__, inspect.getclosurevars(x).nonlocals]
    if inspect.ismethod(x):
        return [x.__func__, x.__self__]
    if isinstance(x, tuple | list | dict):
        return list(x.items() if isinstance(x, dict) else x)
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return [getattr(x, field.name, None) for field in dataclasses.fields(x)]
    is_plain_object = type(x).__eq__ is object.__eq__ and not isinstance(x, np.ufunc) and not inspect.ismodule(x)
    return [vars(x)] if is_plain_object and getattr(x, "__dict__", None) else None
