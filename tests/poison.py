"""Puts the worst values into padding, so that any op that lets it through gives a wrong result."""

from unittest import mock

import jax.numpy as jnp
import numpy as np

from meshpar.graph.ir import MASK, Op, Value
from meshpar.passes import padding


def poisoned_padding():
    """Inside this `with`, plans fill the padding of each operand of each op with NaN, or with a large number."""
    version = padding._Versions._version

    def poisoned(versions, value, wanted, site, reader=None):
        x = version(versions, value, wanted, site, reader)
        padded = tuple((dim, extent) for dim, extent in enumerate(wanted) if extent.is_padded)
        if not padded or not isinstance(x.dtype, np.dtype):
            return x
        worst = np.nan if jnp.issubdtype(x.dtype, jnp.inexact) else 101
        fill, result = Value((), x.dtype, np.asarray(worst).astype(x.dtype)), x.padded(wanted)
        versions._ops.append(Op(MASK, [x, fill], [result], {"padding": padded}, site))
        return result

    return mock.patch.object(padding._Versions, "_version", poisoned)
