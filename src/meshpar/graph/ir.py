"""The graph's types."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh, get_abstract_mesh, use_abstract_mesh

from meshpar.graph.site import Site
from meshpar.layout.layout import Choice, Placement

ANNOTATION = "shard_tensor"
SCAN, WHILE, COND, CHECKPOINT, KERNEL = "scan", "while", "cond", "checkpoint", "shard_map"
PIPELINE, RETYPE = "pipeline", "on_current_mesh"

_WIDE = frozenset(map(np.dtype, ("float64", "complex128", "int64", "uint64")))


def needs_x64(types: Iterable[Any]) -> bool:
    """Whether JAX, as it is set now, would narrow one of these tensors to 32 bits."""
    return any(getattr(x, "dtype", None) in _WIDE for x in types) and not jax.enable_x64.value


def x64_if(needed: bool) -> AbstractContextManager[Any]:
    return jax.enable_x64(True) if needed else nullcontext()


_NO_MESH = AbstractMesh((), ())
_retype_p = Primitive(RETYPE)
_retype_p.def_impl(lambda x, *, mesh: x)
_retype_p.def_abstract_eval(lambda x, *, mesh: x.update(sharding=jax.NamedSharding(mesh, jax.P())))
mlir.register_lowering(_retype_p, lambda _, x, *, mesh: [x])
batching.fancy_primitive_batchers[_retype_p] = lambda _, xs, dims, *, mesh: (_retype_p.bind(*xs, mesh=mesh), *dims)


def _on_current_mesh(x: Any) -> Any:
    """The identity. An array's type names a mesh, and JAX refuses it under any other."""
    is_array = isinstance(jax.typeof(x), jax.core.ShapedArray)
    return _retype_p.bind(x, mesh=get_abstract_mesh()) if is_array else x


class Value:
    """A tensor, with its global shape."""

    __slots__ = ("constant", "dtype", "fill", "in_time", "nbytes", "producer", "shape")

    def __init__(self, shape: Sequence[int], dtype: Any, constant: Any = None) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self.nbytes: int = math.prod(self.shape) * getattr(dtype, "itemsize", 0)
        self.constant = constant
        self.producer: Op | None = None
        self.in_time: Placement = None
        """In a microbatch loop: the dimension that is cut, or the reduction that is accumulating."""
        self.fill: Any = None
        """The number in every element, where that is known."""
        if constant is not None and not self.shape and not isinstance(constant, jax.core.Tracer):
            self.fill = np.asarray(constant).item() if isinstance(dtype, np.dtype) and self.nbytes else None

    def like(self, shape: Sequence[int] | None = None) -> Value:
        return Value(self.shape if shape is None else shape, self.dtype)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(eq=False, slots=True)
class Op:
    """A JAX primitive; or, with no primitive, control flow or an op that simplification made."""

    name: str
    inputs: list[Value]
    outputs: list[Value]
    params: dict[str, Any]
    site: Site
    primitive: Any = None
    regions: list[Block] = field(default_factory=list)
    effectful: bool = False
    partitionable: bool | None = None
    """For a random op, the `jax_threefry_partitionable` that it was traced under."""
    in_time: Choice = None
    """How the op runs along the microbatch axis."""
    mesh: AbstractMesh | None = None
    """For an op that holds a jaxpr, such as `pallas_call`, the JAX mesh that it is typed on and must be bound under."""

    def __post_init__(self) -> None:
        for value in self.outputs:
            value.producer = self

    def bind(self, *operands: Any, **changes: Any) -> list[Any]:
        """Applies the primitive, with some parameters changed."""
        params = self.primitive.get_bind_params({**self.params, **changes})
        with ExitStack() as settings:
            for hint in self.site.hints:
                settings.enter_context(hint())
            if self.partitionable is not None:
                settings.enter_context(jax.threefry_partitionable(self.partitionable))
            if foreign := self.mesh is not None and get_abstract_mesh() not in (self.mesh, _NO_MESH):
                settings.enter_context(use_abstract_mesh(_NO_MESH))  # JAX swaps a mesh only for one of its size
                if not self.mesh.explicit_axes:
                    settings.enter_context(use_abstract_mesh(self.mesh))
                operands = tuple(map(_on_current_mesh, operands))
            result = self.primitive.bind(*operands, **params)
        results = list(result) if self.primitive.multiple_results else [result]
        return list(map(_on_current_mesh, results)) if foreign else results

    def __str__(self) -> str:
        return f"{self.name} at {self.site.line}"


@dataclass(eq=False)
class Block:
    """Ops in order. They read only the block's parameters, each other, and constants."""

    params: list[Value]
    ops: list[Op]
    results: list[Value]

    def walk(self) -> Iterator[Op]:
        """Every op, those of regions included."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()
