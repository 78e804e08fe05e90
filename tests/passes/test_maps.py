"""A loop over the rows or the chunks of a split batch shares its work, and gives what one device gives."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import meshpar as mp
from helpers import normal
from traffic_checks import ROWS, checked, summed, swapped

W, H = normal(16, 256) / 4, normal(16, 32, 16)


def chunk_loss(w, tokens):
    return jax.nn.logsumexp(tokens @ w, -1).sum()


def scanned(count):
    def loss(w, h):
        turn = jax.checkpoint(lambda total, tokens: (total + chunk_loss(w, tokens), None))
        return lax.scan(turn, 0.0, h.reshape(count, -1, 16))[0]

    return loss


LOSSES = {
    "fewer chunks than devices": scanned(4),
    "a chunk a device": scanned(8),
    "subtracted": lambda w, h: lax.scan(lambda total, tokens: (total - chunk_loss(w, tokens), None), 0.0, h)[0],
    "map": lambda w, h: lax.map(lambda tokens: chunk_loss(w, tokens), h).sum(),
    "fori": lambda w, h: lax.fori_loop(
        0, 4, lambda i, s: s + chunk_loss(w, lax.dynamic_slice_in_dim(h, 4 * i, 4)), 0.0
    ),
    "unrolled": lambda w, h: sum(chunk_loss(w, h[i : i + 4]) for i in range(0, 16, 4)),
}


@pytest.mark.parametrize("weights", [[None, None], ROWS], ids=["whole", "fsdp"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_chunked_loss_repeats_nothing_and_never_sends_logits(name, weights):
    plan = checked(jax.grad(LOSSES[name]), {"0": weights, "1": ROWS}, W, H)
    assert plan.repeated_flops == 0 and plan.bytes_sent <= summed(W) + 2 * swapped(H)


def nested(w, h):
    return lax.scan(lambda h, _: (lax.map(lambda row: jnp.tanh(row @ w[:, :16]), h), None), h, length=2)[0]


def with_noise(w, h):
    keys = jax.random.split(jax.random.key(0), len(h))
    return lax.map(lambda pair: pair[0] @ w + jax.random.normal(pair[1], (32, 256)), (h, keys))


MAPS = {
    "repeated and constant results": lambda w, h: lax.map(lambda row: (row, row @ w, row @ w, 1.0), h),
    "gradients of examples": lambda w, h: lax.map(lambda row: jnp.abs(jax.grad(chunk_loss)(w, row)).max(), h),
    "cond": lambda w, h: lax.map(lambda row: lax.cond(row[0, 0] > 0, lambda: row @ w, lambda: -row @ w), h),
    "one after another": lambda w, h: lax.map(lambda row: row @ w.T, lax.map(lambda row: row @ w, h)),
    "inside a scan": nested,
    "keys": with_noise,
}


@pytest.mark.parametrize("name", MAPS)
def test_each_device_maps_over_its_own_rows(name):
    plan = checked(MAPS[name], {"1": ROWS}, W, H)
    assert plan.repeated_flops == 0 and plan.bytes_sent == 0


@pytest.mark.filterwarnings("ignore:.*no known trip count")
def test_rows_may_take_different_numbers_of_turns():
    def shrunk(w, h):
        return lax.map(lambda row: lax.while_loop(lambda x: (x @ x) > 1, lambda x: x @ w[:, :16] / 2, row), h[:, 0])

    assert checked(shrunk, {"h": ROWS}, W, H).repeated_flops == 0


def test_a_map_in_a_map_is_shared_along_both_axes():
    def fn(w, h):
        return lax.map(lambda rows: lax.map(lambda row: row @ w, rows), h)

    plan = checked(fn, {"h": ["x", "y", None]}, W, H, mesh=mp.ProcessMesh.grid(x=4, y=2))
    assert plan.repeated_flops == 0 and plan.bytes_sent == 0


@pytest.mark.parametrize(
    "turn",
    [
        lambda total, row: (total + row, total),
        lambda total, row: (total + total + row, None),
        lambda total, row: (total + jnp.sin(total) * row, None),
        lambda total, row: (row, None),
    ],
    ids=["running total", "doubled", "read", "replaced"],
)
def test_turns_that_depend_on_earlier_ones_stay_in_order(turn):
    checked(lambda h: lax.scan(turn, jnp.ones((32, 16)), h, reverse=True), {"h": ROWS}, H)
