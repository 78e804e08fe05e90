"""Everything that differs between JAX versions, and every private JAX name."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
from jax import lax
from jax._src import compute_on as _compute_on  # 0.10.2 alone has a public form of this block
from jax._src import config as _config  # 0.10.2 to 0.12.1: no public name for what keys JAX's trace caches
from jax._src import distributed as _distributed  # 0.10.2 to 0.12.1: none for the processes' key-value store
from jax._src import effects as _effects  # 0.10.2 to 0.12.1: none for which ordered effects several devices keep
from jax.errors import JaxRuntimeError
from jax.experimental.xla_metadata import set_xla_metadata

from meshpar.source import Line

VMA_CASTS = [
    "pvary",
    "preduced",
    "vary_unreduced_cast",
    "vary_unreduced_cast_p",
    "reduced_vary_cast",
    "reduced_vary_cast_p",
]
"""The primitives of `lax.pcast`, which change only a type. Those that end in `_p` are 0.10.2's."""


def trace_context() -> Hashable:
    """The settings that change what a function traces to, such as the default matmul precision."""
    return _config.trace_context()


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """The jaxpr and the values of its `constvars`. 0.10.2 holds them in a `ClosedJaxpr`, 0.12.1 in the `Jaxpr`."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_arity(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:  # 0.10.2
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def composite_body(params: Mapping[str, Any]) -> Any:
    return params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]  # 0.10.2, and 0.12.1


def expand(eqn: Any, operands: Sequence[Any]) -> Any:
    """Applies the ops that a `call_hi_primitive` stands for. 0.12.1 traces parts of `jax.numpy` to one."""
    return eqn.primitive.to_lojax(*operands, **eqn.params)


def platform_switch(platforms: Sequence[Any], branches: Sequence[Any], operands: Sequence[Any]) -> Any:
    """The `cond` that `lax.platform_dependent` traces to, again. None among `platforms` is the default."""
    named = {name: branch for names, branch in zip(platforms, branches) for name in names or ("default",)}
    return lax.platform_dependent(operands, **named)


def threefry_partitionable(eqn: Any) -> bool:
    """The setting under which a random op was traced. The versions keep it in `eqn.ctx` in different forms."""
    with eqn.ctx.manager:
        return bool(_config.threefry_partitionable.value)


def traced_mesh(eqn: Any) -> Any:
    """The abstract mesh that was current when an op was traced."""
    with eqn.ctx.manager:
        return jax.sharding.get_abstract_mesh()


def hints(eqn: Any) -> tuple[Callable[[], AbstractContextManager[Any]], ...]:
    """The `set_xla_metadata` and `compute_on` blocks around an op. In 0.12.1 the second is an op of its own."""
    metadata, compute_type = eqn.ctx.xla_metadata, getattr(eqn.ctx, "compute_type", None)
    found = (partial(set_xla_metadata, **metadata),) if metadata else ()
    return (*found, partial(_compute_on.extend_compute_type, compute_type)) if compute_type else found


def permute_order(names: Sequence[str], mesh_names: Sequence[str]) -> Sequence[str]:
    """The axes by which a `ppermute` over `names` numbers devices, major first. 0.10.2 takes the mesh's order."""
    is_as_given = jax.__version_info__ >= (0, 12, 1) or hasattr(jax, "raise_on_ppermute_sort_diff")
    return names if is_as_given else sorted(names, key=mesh_names.index)


def checking_vma(check_vma: bool) -> AbstractContextManager[Any]:
    """For tracing again a part of a `shard_map` that had this setting."""
    return _config._check_vma(check_vma)


def needs_one_device(effect: Any) -> bool:
    """Whether JAX keeps this effect's order on one device only."""
    return _effects.ordered_effects.contains(effect) and not _effects.shardable_ordered_effects.contains(effect)


def post(key: str, message: bytes) -> None:
    """For all processes of `jax.distributed` to read."""
    store: Any = _distributed.global_state.client
    store.key_value_set_bytes(key, message)


def await_post(key: str, seconds: float) -> bytes | None:
    """None if nothing is posted in time."""
    store: Any = _distributed.global_state.client
    try:
        return store.blocking_key_value_get_bytes(key, int(1000 * seconds))
    except JaxRuntimeError as error:
        if "DEADLINE_EXCEEDED" not in str(error):
            raise
        return None


def traceback_lines(traceback: Any) -> Iterator[Line]:
    """Innermost first. Inside a `jax.jit` the frames end at that function."""
    if traceback is not None:
        for code, instruction in zip(*traceback.raw_frames()):
            yield Line(code.co_filename, traceback.code_addr2line(code, instruction))
