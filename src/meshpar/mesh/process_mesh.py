"""An array of ranks with named axes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from meshpar.errors import refusal
from meshpar.mesh import checks
from meshpar.mesh.checks import is_integer
from meshpar.mesh.default import open_blocks
from meshpar.mesh.devices import DeviceMap
from meshpar.mesh.group import Group
from meshpar.pictures.markup import fragment
from meshpar.pictures.ranks import mesh_picture
from meshpar.pictures.terminal import encodable

_MOST_RANKS_SHOWN = 16


class ProcessMesh:
    """Ranks arranged along named axes.

        mesh = ProcessMesh([[0, 1, 2], [3, 4, 5]], ["dp", "tp"])    # or ProcessMesh.grid(dp=2, tp=3)
        mesh[1]               # the sub-mesh [3, 4, 5], along "tp"
        mesh.groups("dp")     # [[0, 3], [1, 4], [2, 5]]
        with mesh: ...        # the default mesh for annotations

    Rank r is `devices[r]`, by default `jax.devices()[r]`, which is looked up only to compile or run: a mesh
    may be planned for on a machine that lacks its devices. Meshes are immutable, and equal when their ranks,
    their names and any devices given for those ranks are; and, once JAX has started, the order of its own.
    """

    _ranks: np.ndarray
    _names: tuple[str, ...]
    _devices: DeviceMap

    def __init__(
        self, mesh: Any, dim_names: Sequence[str] | None = None, *, devices: Sequence[Any] | np.ndarray | None = None
    ) -> None:
        ranks = checks.checked_ranks(mesh)
        names = checks.checked_names(dim_names, ranks.shape)
        given = None if devices is None else checks.checked_devices(devices)
        if given is not None and ranks.max() >= len(given):
            raise refusal(
                f"the mesh has rank {ranks.max()}, but devices has length {len(given)}; "
                "rank r is devices[r]: pass more devices, or use lower ranks."
            )
        vars(self).update(_ranks=ranks, _names=names, _devices=DeviceMap(given))

    @classmethod
    def _on(cls, devices: DeviceMap, ranks: np.ndarray, names: Sequence[str] | None) -> ProcessMesh:
        mesh = cls(ranks, names)
        vars(mesh).update(_devices=devices)
        return mesh

    @classmethod
    def grid(cls, *, devices: Sequence[Any] | np.ndarray | None = None, **sizes: int) -> ProcessMesh:
        """Ranks 0, 1, ... in row-major order: the last axis varies fastest. One size may be -1.

        Without `devices`, accelerators are ordered to suit their interconnect.
        """
        given = None if devices is None else checks.checked_devices(devices)
        shape = checks.checked_shape(sizes, given)
        if math.prod(shape) > checks.MOST_RANKS:
            raise refusal(f"a grid of {sizes} has {math.prod(shape):,} ranks; use at most {checks.MOST_RANKS:,}.")
        ranks = np.arange(math.prod(shape)).reshape(shape)
        if given is None:
            return cls._on(DeviceMap(grid=shape), ranks, tuple(sizes))
        return cls(ranks, tuple(sizes), devices=given)

    @classmethod
    def from_jax(cls, mesh: Mesh | AbstractMesh) -> ProcessMesh:
        """The inverse of `to_jax`. An abstract mesh, or one on other devices than JAX's own, gets row-major ranks."""
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise refusal(f"from_jax takes a jax.sharding.Mesh or AbstractMesh, not {type(mesh).__name__}.")
        if mesh.empty:
            raise refusal("the JAX mesh has no axes; give it at least one, as in jax.make_mesh((8,), ('dp',)).")
        shape, names = tuple(mesh.axis_sizes), mesh.axis_names
        row_major = np.arange(math.prod(shape)).reshape(shape)
        grid = cls._on(DeviceMap(grid=shape), row_major, names)
        if isinstance(mesh, AbstractMesh):
            return grid
        devices = list(mesh.devices.flat)
        rank_of = {device: rank for rank, device in enumerate(jax.devices())}
        if not all(device in rank_of for device in devices):
            return cls(row_major, names, devices=devices)
        # On a TPU, a grid's order is not that of jax.devices().
        if devices == list(grid._devices.lookup(grid.size, quietly=True)[: grid.size]):
            return grid
        return cls(np.reshape([rank_of[device] for device in devices], shape), names)

    def to_jax(self) -> Mesh:
        """This mesh on its devices, with automatic axes."""
        return self._jax_mesh

    @cached_property
    def _jax_mesh(self) -> Mesh:
        devices = np.array(self._devices.lookup(int(self._ranks.max()) + 1), dtype=object)
        return Mesh(devices[self._ranks], self._names, axis_types=(AxisType.Auto,) * len(self._names))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._ranks.shape

    @property
    def dim_names(self) -> tuple[str, ...]:
        return self._names

    @cached_property
    def process_ids(self) -> tuple[int, ...]:
        """The ranks in row-major order."""
        return tuple(self._ranks.ravel().tolist())

    @property
    def size(self) -> int:
        return self._ranks.size

    def groups(self, *axes: str) -> list[list[int]]:
        """The sets of ranks that differ only along `axes`. Sets and members are in mesh order, whatever `axes`' is."""
        inner = checks.checked_axes(axes, self._names)
        outer = [dim for dim in range(self._ranks.ndim) if dim not in inner]
        return self._ranks.transpose(outer + inner).reshape(-1, math.prod(self.shape[d] for d in inner)).tolist()

    def group(self, *axes: str, rank: int) -> Group:
        """The one of `groups(*axes)` that holds `rank`, as that rank sees it."""
        inner = checks.checked_axes(axes, self._names)
        if not is_integer(rank) or rank not in self._ranks:
            raise refusal(f"rank {rank!r} is not in {self}; choose one of its process_ids.")
        place = np.argwhere(self._ranks == rank)[0]
        members = self._ranks[tuple(slice(None) if dim in inner else at for dim, at in enumerate(place))]
        ranks = tuple(members.ravel().tolist())
        return Group(ranks, ranks.index(rank))

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> ProcessMesh:
        """A sub-mesh on the same devices. An integer drops its axis; a single rank gets the one axis "d0"."""
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > len(self._names):
            raise refusal(f"{len(parts)} indices are too many for {self}; give at most one for each axis.")
        for part, name, size in zip(parts, self._names, self.shape):
            _check_index(part, name, size)
        kept = [name for dim, name in enumerate(self._names) if dim >= len(parts) or isinstance(parts[dim], slice)]
        return self._on(self._devices, np.atleast_1d(self._ranks[parts]), kept or None)

    def __iter__(self) -> Iterator[ProcessMesh]:
        return (self[i] for i in range(self.shape[0]))

    def __enter__(self) -> ProcessMesh:
        open_blocks.enter(self)
        return self

    def __exit__(self, *exception: object) -> None:
        open_blocks.leave()

    @cached_property
    def _identity(self) -> tuple[Any, ...]:
        given = self._devices.given
        devices = given and tuple(given[rank] for rank in self.process_ids)
        return self._names, self.shape, self._ranks.tobytes(), devices

    @cached_property
    def _hash(self) -> int:
        return hash(self._identity)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ProcessMesh):
            return NotImplemented
        # The hash leaves out the order of the devices, which is not known until a back end has started.
        return self is other or (
            self._identity == other._identity and self._devices.orders_like(other._devices, self.process_ids)
        )

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a ProcessMesh is immutable")

    def __delattr__(self, name: str) -> None:
        raise AttributeError("a ProcessMesh is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        # Leaves the caches behind: a hash and a JAX mesh hold only in the process that made them.
        return self._on, (self._devices, self._ranks, self._names)

    def __deepcopy__(self, memo: object) -> ProcessMesh:
        return self

    def _repr_html_(self) -> str:
        return fragment(mesh_picture(self._ranks, self._names))

    def __repr__(self) -> str:
        return encodable(self._text())

    def _text(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in zip(self._names, self.shape))
        given, ids = self._devices.given, self.process_ids
        devices = f", devices=<{len(given)} {given[0].platform}>" if given else ""
        if ids == tuple(range(self.size)):
            return f"ProcessMesh.grid({sizes}{devices})"
        if self.size <= _MOST_RANKS_SHOWN:
            return f"ProcessMesh({self._ranks.tolist()}, {list(self._names)}{devices})"
        return f"ProcessMesh({sizes}, ranks=[{ids[0]}, {ids[1]}, {ids[2]}, ..., {ids[-1]}]{devices})"


def _check_index(part: object, name: str, size: int) -> None:
    if is_integer(part):
        if not -size <= part < size:
            raise refusal(f"index {part} is out of range for axis {name!r} of size {size}; use 0 to {size - 1}.")
    elif not isinstance(part, slice):
        raise refusal(f"a mesh is indexed by integers and slices, not {part!r}; to select by name, use mesh.group().")
    elif not all(end is None or is_integer(end) for end in (part.start, part.stop, part.step)) or part.step == 0:
        raise refusal(f"{part} cannot index axis {name!r}; use integer bounds, and a step other than 0.")
    elif not range(size)[part]:
        raise refusal(f"{part} selects nothing of axis {name!r} of size {size}; a sub-mesh needs at least one rank.")


def placement_key(mesh: ProcessMesh) -> Hashable:
    """Equal only for meshes that are on the same devices under any back end, which may not have started yet."""
    return mesh, mesh._devices.grid


def process_count(mesh: ProcessMesh) -> int:
    return mesh._devices.process_count(mesh.process_ids)


def as_mesh(mesh: object) -> ProcessMesh:
    """Whatever is accepted as a mesh, as a `ProcessMesh`."""
    if isinstance(mesh, ProcessMesh):
        return mesh
    if isinstance(mesh, Mesh | AbstractMesh):
        return ProcessMesh.from_jax(mesh)
    raise refusal(
        f"expected a ProcessMesh or a jax.sharding.Mesh, not {type(mesh).__name__}; "
        "make one with ProcessMesh.grid(dp=2, tp=4)."
    )
