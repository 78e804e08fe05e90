"""Validation of what users pass to a mesh."""

import math
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import jax
import numpy as np

from meshpar.errors import refusal

MOST_RANKS = 2**24


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_flag(value: object) -> bool:
    return isinstance(value, int | np.integer | np.bool) and value in (0, 1)


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim > 0)


def checked_ranks(mesh: Any) -> np.ndarray:
    """A read-only copy of nested rank lists."""
    try:
        ranks = np.array(mesh)
    except ValueError:
        raise refusal(f"the mesh {reprlib.repr(mesh)} is ragged; give every row the same length.") from None
    except TypeError:  # A traced array or a key has no values for NumPy.
        raise refusal(f"the mesh is {reprlib.repr(mesh)}; give its ranks as lists or as a NumPy array.") from None
    if ranks.ndim == 0:
        raise refusal(
            f"a mesh is made of nested lists of ranks, not {reprlib.repr(mesh)}; "
            "write ProcessMesh([[0, 1], [2, 3]], ['dp', 'tp']) or ProcessMesh.grid(dp=2, tp=2)."
        )
    if ranks.size == 0:
        raise refusal("the mesh is empty; give it at least one rank.")
    if ranks.dtype.kind not in "iu":
        raise refusal(f"ranks must be integers, not {reprlib.repr(ranks.ravel().tolist())}; pass devices as devices=.")
    ranks = ranks.astype(np.int64, order="C")
    if ranks.min() < 0:
        raise refusal(f"rank {ranks.min()} is negative; count ranks from 0.")
    values, counts = np.unique(ranks, return_counts=True)
    if len(values) < ranks.size:
        raise refusal(f"rank {values[counts > 1][0]} is repeated in the mesh; list each rank once.")
    ranks.flags.writeable = False
    return ranks


def checked_names(names: Any, shape: tuple[int, ...]) -> tuple[str, ...]:
    if names is None:
        return tuple(f"d{i}" for i in range(len(shape)))
    if isinstance(names, str):
        raise refusal(f"dim_names is a list of names, not one string; write [{names!r}].")
    if not is_list(names) or not all(isinstance(name, str) and name for name in names):
        raise refusal(f"dim_names must be a list of non-empty strings, such as ['dp', 'tp'], not {names!r}.")
    names = [str(name) for name in names]
    if len(names) != len(shape):
        raise refusal(f"dim_names {names} does not fit a mesh of shape {shape}; give one name for each axis.")
    _refuse_repeats(names)
    return tuple(names)


def checked_axes(axes: tuple[str, ...], names: tuple[str, ...]) -> list[int]:
    """The positions of `axes` among `names`, in mesh order."""
    for axis in axes:
        if not isinstance(axis, str):
            raise refusal(f"an axis is given by name, not as {axis!r}; pass each of them as its own argument.")
        if axis not in names:
            raise refusal(f"unknown axis {axis!r}; the mesh has {', '.join(map(repr, names))}.")
    _refuse_repeats(axes)
    return sorted(map(names.index, axes))


def _refuse_repeats(names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise refusal(f"axis {name!r} is repeated in {list(names)}; name each axis once.")


def checked_devices(devices: Any) -> tuple[Any, ...]:
    if isinstance(devices, np.ndarray):
        devices = devices.ravel()
    found = tuple(devices) if np.iterable(devices) else ()
    if not found or not all(isinstance(device, jax.Device) for device in found):
        raise refusal(f"devices must be a list of JAX devices, such as jax.devices(), not {reprlib.repr(devices)}.")
    if len(set(found)) < len(found):
        raise refusal(f"device {Counter(found).most_common(1)[0][0]} is repeated in devices; list each device once.")
    return found


def checked_shape(sizes: Mapping[str, Any], devices: Sequence[Any] | None) -> tuple[int, ...]:
    """The sizes of a grid, with a -1 filled in from the number of devices."""
    if not sizes:
        raise refusal("a grid needs at least one axis; write ProcessMesh.grid(dp=2, tp=4).")
    for name, size in sizes.items():
        if not is_integer(size) or (size < 1 and size != -1):
            raise refusal(f"axis {name!r} has size {size!r}; a size is a positive integer, or -1 for all that is left.")
    shape = tuple(map(int, sizes.values()))
    if -1 not in shape:
        return shape
    if shape.count(-1) > 1:
        raise refusal(f"only one size may be -1, but the sizes are {dict(sizes)}; fix all but one.")
    count, known = jax.device_count() if devices is None else len(devices), -math.prod(shape)
    if count % known:
        raise refusal(
            f"cannot infer the -1 in {dict(sizes)}: the other sizes multiply to {known}, which does not divide "
            f"the number of devices, {count}; change them, or give every size."
        )
    return tuple(count // known if size == -1 else size for size in shape)
