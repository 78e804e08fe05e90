"""Puts the worst values into padding, so that any op that lets it through gives a wrong result."""

from unittest import mock

import jax.numpy as jnp
import numpy as np

from meshpar.graph.ir import MASK, Op, Value
from meshpar.passes.padding import pad as padding


def _is_residual(value, graph):
    """What a kernel saves is opaque: its padding is not where its shape says."""
    kernels = (node.op.params["kernel"] for node in graph.nodes if node.op and "kernel" in node.op.params)
    blocks = (block for kernel in kernels if kernel.saved for block in kernel.saved.forward.blocks.values())
    return any(value.shape[-block.ndim :] == block.shape for block in blocks)


def poisoned_padding():
    """Inside this `with`, plans fill the padding of each operand of each op with NaN, or with a large number."""
    version = padding._Versions._version

    def poisoned(versions, value, wanted, site, reader=None):
        x = version(versions, value, wanted, site, reader)
        padded = tuple((dim, extent) for dim, extent in enumerate(wanted) if extent.is_padded)
        if not padded or not isinstance(x.dtype, np.dtype) or _is_residual(value, versions._step.graph):
            return x
        worst = np.nan if jnp.issubdtype(x.dtype, jnp.inexact) else 101
        fill, result = Value((), x.dtype, np.asarray(worst).astype(x.dtype)), x.padded(wanted)
        versions._ops.append(Op(MASK, [x, fill], [result], {"padding": padded}, site))
        return result

    return mock.patch.object(padding._Versions, "_version", poisoned)
