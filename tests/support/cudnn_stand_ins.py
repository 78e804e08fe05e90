"""Importing this lets the CPU run cuDNN's two kernels, as plain ops."""

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as library
from jax.interpreters import mlir

from meshpar.compat import default_promotion


def scores_of(q, k, bias, q_lengths, k_lengths, *, scale, variadic_args, mask_type, sliding_window_length, **_):
    scores = scale * jnp.einsum("btnh,bsnh->bnts", q, jnp.repeat(k, q.shape[2] // k.shape[2], 2))
    scores += bias if variadic_args[0] else 0
    row, column = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
    seen = (column <= row) | ("CAUSAL" not in mask_type.name)
    seen &= row - column < (sliding_window_length or q.shape[1])
    seen &= column < k_lengths[:, None, None, None] if "PADDING" in mask_type.name else True
    return jnp.where(seen, scores, -np.inf)


def widened(arrays, layout):
    wide = [x.astype(np.float32) if x.dtype == jnp.bfloat16 else x for x in arrays]
    return [x.swapaxes(1, 2) if layout and i not in (3, 10) and x.ndim == 4 else x for i, x in enumerate(wide)]


def narrowed(x, layout):
    return (x.swapaxes(1, 2) if layout else x).astype(jnp.bfloat16)


def mixed(weights, v):
    return jnp.einsum("bnts,bsnh->btnh", weights, jnp.repeat(v, weights.shape[1] // v.shape[2], 2))


@default_promotion()
def forward(*operands, is_training, layout, **options):
    q, k, v, *rest = widened(operands, layout)
    scores = scores_of(q, k, *rest[:3], **options)
    return [narrowed(mixed(jax.nn.softmax(scores), v), layout), jax.nn.logsumexp(scores, -1)][: 1 + is_training]


@default_promotion()
def backward(*operands, layout, **options):
    """Like the kernel, it trusts the statistic and the output that it is given."""
    q, k, v, bias, *lengths, _, _, _, _, log_sum, output, cotangent = widened(operands, layout)

    def linearised(q, k, v, bias):
        weights = jnp.exp(scores_of(q, k, bias, *lengths, **options) - log_sum[..., None])
        return ((mixed(weights, v) - weights.sum(-1).swapaxes(1, 2)[..., None] * output) * cotangent).sum()

    *qkv, d_bias = jax.grad(linearised, (0, 1, 2, 3))(q, k, v, bias)
    return [narrowed(x, layout) for x in qkv] + [d_bias.astype(operands[3].dtype)] * options["variadic_args"][1]


mlir.register_lowering(library._dot_product_attention_fwd_p, mlir.lower_fun(forward), "cpu")
mlir.register_lowering(library._dot_product_attention_bwd_p, mlir.lower_fun(backward), "cpu")
