"""The mesh that an annotation uses when it names none."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import jax

if TYPE_CHECKING:
    from meshpar.mesh.process_mesh import ProcessMesh

# A user context is part of JAX's cache keys, so a trace made under one mesh is not reused under another.
_default = jax.make_user_context(default_value=None)


def default_mesh() -> ProcessMesh | None:
    """This thread's innermost default mesh."""
    return _default.value


def use_default_mesh(mesh: ProcessMesh | None) -> AbstractContextManager[None]:
    """A context in which `mesh` is this thread's default; `None` hides an outer one."""
    return _default(mesh)


class OpenBlocks(threading.local):
    """The `with mesh:` blocks that a thread is inside. A mesh is shared and re-entrant, so it cannot hold them."""

    def __init__(self) -> None:
        self._contexts: list[AbstractContextManager[None]] = []

    def enter(self, mesh: ProcessMesh) -> None:
        context = use_default_mesh(mesh)
        context.__enter__()
        self._contexts.append(context)

    def leave(self) -> None:
        self._contexts.pop().__exit__(None, None, None)


open_blocks = OpenBlocks()
