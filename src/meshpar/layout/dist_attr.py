"""A layout as users see it."""

from __future__ import annotations

from dataclasses import dataclass, field

from meshpar.errors import ShardingError
from meshpar.layout.grid import Grid
from meshpar.layout.layout import Layout, axes_on, pending_axes
from meshpar.layout.spec import Spec
from meshpar.mesh import ProcessMesh

_FIELDS = ("process_mesh", "dims_mapping")


@dataclass(frozen=True, repr=False)
class DistAttr:
    """How a tensor lies on a mesh, or how an op sees it."""

    process_mesh: ProcessMesh
    _axes: tuple[tuple[str, ...], ...]
    _partial: tuple[str, ...] = ()
    _annotated: tuple[str, ...] = field(default=(), compare=False)

    @property
    def shard_spec(self) -> list[str | tuple[str, ...] | None]:
        """The axes on each dimension. `"tp.0"` is the major piece of an axis that was cut."""
        return [names if len(names) > 1 else names[0] if names else None for names in self._axes]

    @property
    def dims_mapping(self) -> list[int | tuple[int, ...]]:
        """`shard_spec` as indices of mesh axes; -1 where a dimension is not split."""
        indices = [tuple(dict.fromkeys(map(self._index, names))) for names in self._axes]
        return [found if len(found) > 1 else found[0] if found else -1 for found in indices]

    @property
    def partial(self) -> tuple[str, ...]:
        """The axes along which a reduction is still pending."""
        return self._partial

    def is_annotated(self, name: str) -> bool:
        """Whether the user gave this field, `"process_mesh"` or `"dims_mapping"`, rather than completion."""
        if name not in _FIELDS:
            raise ShardingError(f"is_annotated({name!r}): there is no such field; ask for one of {list(_FIELDS)}.")
        return name in self._annotated

    def _index(self, name: str) -> int:
        names = self.process_mesh.dim_names
        return names.index(name if name in names else name.rpartition(".")[0])

    def __str__(self) -> str:
        dims = ", ".join("*".join(names) or "-" for names in self._axes)
        return f"[{dims}]" + (f" pending {'*'.join(self._partial)}" if self._partial else "")

    def __repr__(self) -> str:
        return f"DistAttr({self.shard_spec}{f', partial={self._partial}' if self._partial else ''})"


def attr_of_layout(layout: Layout, rank: int, grid: Grid, annotated: bool = False) -> DistAttr:
    on_devices = layout[: len(grid.devices)]
    axes = tuple(grid.describe(axes_on(on_devices, dim)) for dim in range(rank))
    return DistAttr(grid.mesh, axes, grid.describe(pending_axes(on_devices)), _FIELDS if annotated else ())


def attr_of_spec(spec: Spec | None, rank: int, mesh: ProcessMesh, mesh_given: bool = False) -> DistAttr:
    """What was said before completion; `spec` comes from `Spec.on_mesh`."""
    if spec is None:
        return DistAttr(mesh, ((),) * rank, (), _FIELDS[:1] if mesh_given else ())
    return DistAttr(spec.mesh or mesh, tuple(spec.names(dim) for dim in range(rank)), (), _FIELDS)
