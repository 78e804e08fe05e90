"""cuDNN's attention, as JAX calls it, is split and pipelined unedited.

There is no GPU here, so plain ops stand in for the two kernels on the CPU. That checks how meshpar splits the calls and
routes their residuals, and not the kernels.
"""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as library

import cudnn_stand_ins  # noqa: F401
import meshpar as mp
from helpers import assert_close, normal, plain, shaped, text_for

MESH = mp.ProcessMesh.grid(dp=2, tp=4)
HEADS = {"0": ["dp", None, "tp", None]}

pytestmark = pytest.mark.usefixtures("cudnn")


def halves(*shape, seed=0):
    return jnp.asarray(normal(*shape, seed=seed), jnp.bfloat16)


def operands(key_heads=4):
    return halves(4, 6, 8, 8), halves(4, 6, key_heads, 8), halves(4, 6, key_heads, 8, seed=1)


def with_gradients(attend):
    def fn(*args):
        out, pullback = jax.vjp(attend, *args)
        return out, pullback(jnp.cos(out))

    return fn


attend = partial(jax.nn.dot_product_attention, implementation="cudnn")
LENGTHS = np.int32([6, 2, 5, 3])
CASES = {
    "causal": (partial(attend, is_causal=True), operands()),
    "window": (partial(attend, is_causal=True, local_window_size=(2, 0)), operands(8)),
    "fewer key heads than devices": (attend, operands(2)),
    "lengths": (partial(attend, key_value_seq_lengths=LENGTHS), operands()),
    "mask": (partial(attend, mask=(np.arange(6) < LENGTHS[:, None, None, None]) | np.eye(6, dtype=bool)), operands()),
    **{f"bias {size}": (attend, (*operands(), halves(*size, 6, 6))) for size in [(1, 8), (4, 8), (4, 1), (1, 1)]},
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_split_by_batch_and_heads(name):
    fn, args = with_gradients(CASES[name][0]), CASES[name][1]
    step = mp.jit(fn, MESH, specs=HEADS)
    assert_close(step(*args), plain(fn, *args), 2e-2)
    assert step.plan(*args).repeated_flops == 0
    assert {c.kind for c in step.plan(*args).collectives} <= {"all-reduce", "reduce-scatter"} or "fewer" in name
    calls = re.findall(r"@__cudnn\$\w+.*? : \(tensor<(\w+)>", text_for("cuda", step, *args))
    assert calls == ["2x6x2x8xbf16"] * 2


def test_heads_before_positions():
    fn = with_gradients(partial(library.dot_product_attention, qkv_layout="BNTH"))
    args = [x.swapaxes(1, 2) for x in operands()]
    step = mp.jit(fn, MESH, specs={"0": ["dp", "tp", None, None]})
    assert_close(step(*args), plain(fn, *args), 2e-2)
    assert step.plan(*args).bytes_sent == 0


def two_layers(attend):
    def loss(weights, batch):
        for w in weights:
            h = jnp.einsum("btd,dhk->bthk", batch, w)
            batch = batch + attend(h, h, h).reshape(batch.shape)
        return jnp.square(batch.astype(np.float32)).mean()

    return jax.grad(loss)


LAYERS = [halves(16, 2, 8, seed=i) / 4 for i in range(2)], halves(8, 6, 16)


def pipelined(fn):
    specs = {"1": ["dp", ...], "0/*": [None, "tp", None]}
    return mp.jit(fn, mp.ProcessMesh.grid(pp=2, dp=2, tp=2), specs=specs, pipeline=mp.Pipeline(2))


def test_it_runs_in_a_pipeline():
    fn = two_layers(partial(attend, is_causal=True))
    assert_close(pipelined(fn)(*LAYERS), plain(fn, *LAYERS), 3e-2)


def test_dropout_runs_whole_with_a_warning_and_is_refused_in_a_pipeline():
    dropping = partial(library.dot_product_attention, dropout_rate=0.1)
    with pytest.warns(mp.ShardingWarning, match="runs on replicated operands .* one fixed seed"):
        text = text_for("cuda", mp.jit(dropping, MESH, specs=HEADS), *operands())
    assert re.findall(r"@__cudnn\$\w+.*? : \(tensor<(\w+)>", text) == ["4x6x8x8xbf16"]
    with pytest.raises(mp.ShardingError, match=r"test_cudnn.py:\d+ cannot run a microbatch at a time: .* fixed seed"):
        pipelined(two_layers(dropping)).plan(*LAYERS)


def test_eight_bit_attention_takes_the_largest_magnitude_over_all_devices():
    scales = dict.fromkeys(library.fp8_params_keys, jnp.ones((1, 1, 1, 1)))
    fn = partial(library.dot_product_attention, fp8_params=scales, use_fp8=True)
    plan = mp.jit(fn, MESH, specs=HEADS).plan(*[shaped(4, 128, 8, 128, dtype=jnp.float8_e4m3fn)] * 3)
    assert [(c.kind, c.axes, c.shape) for c in plan.collectives] == [("all-reduce", ("dp", "tp"), (1, 1, 1, 1))] * 2


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "local_window_size": 2, "scale": 0.2}])
def test_mp_attention_hands_cudnn_its_own_residuals(options):
    step = mp.jit(with_gradients(partial(mp.attention, implementation="cudnn", **options)), MESH, specs=HEADS)
    want = plain(with_gradients(partial(jax.nn.dot_product_attention, **options)), *operands())
    assert_close(step(*operands()), want, 2e-2)
