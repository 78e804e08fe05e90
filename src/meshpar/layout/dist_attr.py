"""A layout as users see it."""

import math
from dataclasses import dataclass, field

import numpy as np

from meshpar.errors import ShardingError
from meshpar.layout.grid import Grid
from meshpar.layout.layout import Layout, axes_on, is_contiguous, partial_axes
from meshpar.layout.spec import ANY, Spec
from meshpar.mesh import ProcessMesh
from meshpar.pictures.markup import Markup, fragment
from meshpar.pictures.ranks import Dimension, tensor_picture
from meshpar.source import caller

_FIELDS = ("process_mesh", "dims_mapping")


@dataclass(frozen=True, repr=False)
class DistAttr:
    """How a tensor lies on a mesh, or how an op sees it."""

    process_mesh: ProcessMesh
    _axes: tuple[tuple[str, ...], ...]
    _partial: tuple[str, ...] = ()
    _annotated: tuple[str, ...] = field(default=(), compare=False)
    _cuts: frozenset[int] = field(default=frozenset(), compare=False)
    """These cuts of the mesh give the grid whose axes `_axes` names."""
    _interleaved: bool = field(default=False, compare=False)
    """Whether a device holds several ranges of some dimension."""

    def __post_init__(self) -> None:
        is_ours = isinstance(self._axes, tuple) and all(isinstance(names, tuple) for names in self._axes)
        if not (is_ours and isinstance(self.process_mesh, ProcessMesh)):
            raise ShardingError(
                f"DistAttr at {caller()}: it is read from a plan, as in plan.inputs, and not made by hand; to say how "
                "a tensor lies, give a spec such as ['dp', None] to mp.shard_tensor or in specs."
            )

    @property
    def shard_spec(self) -> list[str | tuple[str, ...] | None]:
        """The axes on each dimension. `"tp.0"` is the major part of an axis that was cut."""
        return [names if len(names) > 1 else names[0] if names else None for names in self._axes]

    @property
    def dims_mapping(self) -> list[int | tuple[int, ...]]:
        """`shard_spec` as indices of mesh axes; -1 where a dimension is not split."""
        indices = [tuple(dict.fromkeys(map(self._index, names))) for names in self._axes]
        return [found if len(found) > 1 else found[0] if found else -1 for found in indices]

    @property
    def partial(self) -> tuple[str, ...]:
        """The axes along which the tensor is still partial."""
        return self._partial

    def is_annotated(self, name: str) -> bool:
        """Whether the user gave this field, `"process_mesh"` or `"dims_mapping"`, rather than completion."""
        if not isinstance(name, str) or name not in _FIELDS:
            raise ShardingError(
                f"is_annotated({name!r}) at {caller()}: there is no such field; ask for one of {list(_FIELDS)}."
            )
        return name in self._annotated

    def _index(self, name: str) -> int:
        names = self.process_mesh.dim_names
        return names.index(name if name in names else name.rpartition(".")[0])

    def _repr_html_(self) -> str:
        return fragment(picture(self, str(self)))

    def __str__(self) -> str:
        dims = ", ".join("*".join(names) or "-" for names in self._axes)
        return f"[{dims}]" + (f" partial {'*'.join(self._partial)}" if self._partial else "")

    def __repr__(self) -> str:
        return f"DistAttr({self.shard_spec}{f', partial={self._partial}' if self._partial else ''})"


def holders(attr: DistAttr) -> np.ndarray:
    """The ranks, indexed by term of the reduction, by shard of each dimension, and by copy."""
    grid = Grid(attr.process_mesh, attr._cuts)
    groups = [
        [axis for name in names for axis in (grid.named(name) if name in grid.spans else [grid.names.index(name)])]
        for names in (attr.partial, *attr._axes)
    ]
    groups.append([axis for axis in grid.devices if not any(axis in group for group in groups)])
    ranks = np.reshape(attr.process_mesh.process_ids, grid.sizes).transpose([a for group in groups for a in group])
    return ranks.reshape([math.prod(grid.sizes[axis] for axis in group) for group in groups])


def picture(attr: DistAttr, title: str, shape: tuple[int, ...] | None = None) -> Markup:
    dims = [
        Dimension("*".join(names), None if shape is None or (names and attr._interleaved) else shape[dim])
        for dim, names in enumerate(attr._axes)
    ]
    return tensor_picture(title, holders(attr), dims, "*".join(attr.partial))


def attr_of_layout(layout: Layout, rank: int, grid: Grid, annotated: bool = False) -> DistAttr:
    on_devices = layout[: len(grid.devices)]
    axes = tuple(grid.describe(axes_on(on_devices, dim)) for dim in range(rank))
    partial, interleaved = grid.describe(partial_axes(on_devices)), not is_contiguous(on_devices, grid.sizes)
    return DistAttr(grid.mesh, axes, partial, _FIELDS if annotated else (), grid.cuts, interleaved)


def attr_of_spec(spec: Spec | None, rank: int, mesh: ProcessMesh, mesh_given: bool = False) -> DistAttr:
    """What was annotated before completion; `spec` comes from `Spec.on_mesh`."""
    if spec is None:
        return DistAttr(mesh, ((),) * rank, (), _FIELDS[:1] if mesh_given else ())
    given = _FIELDS[:1] if set(spec.entries) == {ANY} else _FIELDS
    return DistAttr(spec.mesh or mesh, tuple(spec.names(dim) for dim in range(rank)), (), given)
