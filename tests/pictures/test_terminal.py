"""Everything that meshpar prints survives a terminal that knows only ASCII."""

import contextlib
import io

import jax.numpy as jnp
import rich.console

import meshpar as mp
from helpers import shaped

H100 = mp.Hardware("h100")


def shown(name, axis):
    def loss(params, batch):
        return jnp.tanh(
            batch @ params[name]
        ).sum()  # The plan shows this line, which is too long for it, and so is cut.

    args, mesh = ({name: shaped(8, 8)}, shaped(8, 8)), mp.ProcessMesh.grid(**{axis: 2})
    plan = mp.jit(loss, mesh, specs={"batch": [axis, None]}, hardware=H100).plan(*args)
    found = mp.search(loss, *args, mesh=mesh, hardware=H100, specs={f"params/{name}": [None, None]})
    return plan, found, found[0], plan.why(f"params/{name}"), mesh, mp.Schedule("1f1b", ranks=2, microbatches=2)


def test_meshpars_own_characters_are_ascii():
    texts = list(map(str, shown("w", "dp")))
    assert all(map(str.isascii, texts)) and "..." in texts[0]


def test_the_users_characters_are_spelled_out_only_where_they_must_be():
    for encoding, spelling in (("ascii", r"\u03b8"), ("utf-8", "θ")):
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding)) as terminal:
            things = shown("θ", "données")
            print(*things, flush=True)
            rich.console.Console(width=40).print(*things[:2])
        assert f"params/{spelling}" in terminal.buffer.getvalue().decode(encoding)
