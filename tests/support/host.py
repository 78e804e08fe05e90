"""Callbacks that note what they are given, so that a step's calls can be compared with one device's."""

import functools

import jax
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from helpers import assert_close, plain

VMAP_METHODS = (None, "sequential", "sequential_unrolled", "expand_dims", "broadcast_all")
_CALLS = []


def _noted(kind, x):
    _CALLS.append((kind, np.array(x)))
    return np.sin(np.asarray(x))


_FORWARD, _BACKWARD, _PRINTED = (functools.partial(_noted, kind) for kind in ("forward", "backward", "printed"))


def _like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def on_host(x, vmap_method=None):
    """A sine, by a `pure_callback`. Its backward pass makes another."""
    return jax.pure_callback(_FORWARD, _like(x), x, vmap_method=vmap_method)


on_host.defvjp(
    lambda x, method: (on_host(x, method), None),
    lambda method, _, d: (jax.pure_callback(_BACKWARD, _like(d), d, vmap_method=method),),
)


def printed(x):
    jax.debug.callback(_PRINTED, x)
    return x


def through_io(x, ordered=False):
    call = functools.partial(_noted, "ordered" if ordered else "io")
    return x + io_callback(call, _like(x), lax.stop_gradient(x), ordered=ordered)


def through_buffers(x, has_side_effect=False):
    def fill(_, out, x):
        np.asarray(out)[...] = _noted("buffer", np.asarray(x))

    return x + buffer_callback(fill, _like(x), has_side_effect=has_side_effect)(lax.stop_gradient(x))


def _with_calls(fn, *args):
    jax.effects_barrier()
    _CALLS.clear()
    results = jax.block_until_ready(fn(*args))
    jax.effects_barrier()
    return results, list(_CALLS)


def _is_alike(call, other):
    (kind, x), (other_kind, y) = call, other
    slack = 1e-3 * np.abs(y).max(initial=1e-2)
    return (kind, x.shape) == (other_kind, y.shape) and np.allclose(x, y, rtol=0, atol=slack)


def assert_same_calls(step, fn, *args):
    """`step` returns what `fn` does on one device, and the host sees the same values as often. Returns how often."""
    (got, ours), (want, theirs) = _with_calls(step, *args), _with_calls(plain, fn, *args)
    assert_close(got, want, 1e-3)
    assert sorted((kind, x.shape) for kind, x in ours) == sorted((kind, x.shape) for kind, x in theirs)
    in_order = ([call for call in calls if call[0] == "ordered"] for calls in (ours, theirs))
    assert all(map(_is_alike, *in_order)), "the ordered calls came in another order"
    for call in ours:
        alike = [i for i, other in enumerate(theirs) if _is_alike(call, other)]
        assert alike, f"one device never makes the call {call}"
        del theirs[min(alike, key=lambda i: np.abs(call[1] - theirs[i][1]).sum())]
    return len(ours)
