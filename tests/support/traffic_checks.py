"""Runs a step against one device, and gives the traffic that an expert's plan would have."""

import meshpar as mp
from helpers import assert_close, compiled_bytes, plain

X = mp.ProcessMesh.grid(x=8)
ROWS, COLUMNS = ["x", ...], [None, "x", ...]


def checked(fn, specs, *args, mesh=X, **options):
    step = mp.jit(fn, mesh, specs=specs, **options)
    assert_close(step(*args), plain(fn, *args), 1e-4)
    assert compiled_bytes(step, *args) <= 1.02 * step.plan(*args).bytes_sent + 64
    return step.plan(*args)


def swapped(array, devices=8):
    """What a device sends in an all-to-all of the array."""
    return array.nbytes * (devices - 1) / devices**2


def summed(array, devices=8):
    return 2 * array.nbytes * (devices - 1) / devices
