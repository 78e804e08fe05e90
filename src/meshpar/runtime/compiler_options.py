"""Refuses compiler options that XLA or JAX would, with the user's line."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
from jax.errors import JaxRuntimeError

from meshpar.errors import ShardingError
from meshpar.planned import Planned
from meshpar.source import Line


def check_options(options: Mapping[str, Any] | None, planned: Planned) -> None:
    """Only the compiler knows its options, so it tries each on an empty program, before any argument is touched."""
    devices = planned.completion.grid.jax_mesh.local_devices if options else []
    for name, value in (options or {}).items() if devices else ():
        sharding = jax.sharding.SingleDeviceSharding(devices[0])
        try:
            jax.jit(lambda: 0, out_shardings=sharding, compiler_options={name: value}).lower().compile()
        except (JaxRuntimeError, TypeError, ValueError, KeyError, AttributeError) as error:
            # A profile of the real step may not suit the empty program, and that is no fault of the option's.
            if isinstance(error, JaxRuntimeError) and name not in str(error):
                continue
            raise ShardingError(
                f"mp.jit at {planned.line}: the compiler for {devices[0].platform} does not take {name!r}: {value!r} "
                f"in compiler_options; correct it, or remove it. It said: {error}"
            ) from None


@contextmanager
def only_outermost(options: Mapping[str, Any] | None, line: Line) -> Iterator[None]:
    """Around the call of a step, which JAX refuses under another `jit` if it has options."""
    try:
        yield
    except ValueError as error:
        if not options or "can only be passed to top-level" not in str(error):
            raise
        raise ShardingError(
            f"mp.jit at {line} has compiler_options, but the step is called inside a jax.jit or a loop, and JAX takes "
            "options only for a whole program; give them to the outermost jax.jit."
        ) from None
