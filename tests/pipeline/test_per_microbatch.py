"""`per_microbatch` cuts what is by example, folds keys, and refuses any other leaf of the batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import meshpar as mp
from helpers import assert_close, normal

KEY, LABELS = jax.random.PRNGKey(0), np.uint32([1, 0])
DRAWS = {
    "at once": jax.random.normal,
    "under checkpoint": jax.checkpoint(jax.random.normal),
    "in a scan": lambda key: lax.scan(lambda key, _: (jax.random.split(key)[0], jax.random.normal(key)), key, length=1)[
        1
    ][0],
    "in a branch": lambda key: lax.cond(True, jax.random.normal, lambda _: 0.0, jax.jit(lambda key: key)(key)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_raw_key_is_told_from_two_labels_by_its_use(name):
    def loss(batch):
        return jnp.square(batch["x"] - batch["y"]).mean(), DRAWS[name](batch["key"])

    batch = {"x": normal(2), "y": LABELS, "key": KEY}
    got = mp.per_microbatch(loss, 2, has_aux=True)(batch)
    assert_close(got, (loss(batch)[0], jnp.stack([jax.random.normal(jax.random.fold_in(KEY, i)) for i in range(2)])))


def test_a_raw_key_in_a_loss_that_takes_only_a_slice():
    def loss(batch):
        return batch["x"].reshape(2, 2).sum() + jax.random.normal(batch["key"])

    sliced = mp.per_microbatch(loss, 2)
    assert_close(sliced({"x": normal(8), "key": KEY}), sliced({"x": normal(8), "key": jax.random.wrap_key_data(KEY)}))


def test_a_raw_key_that_is_only_handed_back_is_folded():
    _, keys = mp.per_microbatch(lambda batch: (batch[0].sum(), batch[1]), 4, has_aux=True)((normal(8), KEY))
    assert_close(keys, jnp.stack([jax.random.fold_in(KEY, i) for i in range(4)]))


def test_two_labels_that_seed_keys_are_cut():
    def loss(labels):
        return jax.vmap(lambda label: jax.random.normal(jax.random.fold_in(KEY, label)))(labels).mean()

    assert_close(mp.per_microbatch(loss, 2)(LABELS), loss(LABELS))


def looks_up(batch):
    return (jnp.asarray(batch["w"])[batch["y"]] * batch["x"][:, 0]).mean()


def maps_a_lookup(batch):
    weights = batch["w"] / 2
    return (jax.vmap(lambda label: jnp.take(weights, label))(batch["y"]) * batch["x"][:, 0]).mean()


def looks_up_what_it_works_out(batch):
    return (jnp.log1p(batch["w"] ** 2)[batch["y"] % 3] * batch["x"][:, 0]).mean()


def broadcasts(batch):
    return (batch["x"] * batch["w"]).mean()


@pytest.mark.parametrize(
    ("loss", "weights", "n", "message"),
    [
        (looks_up, normal(2), 2, "w has 2 rows and x has 4"),
        (looks_up, normal(6), 2, "w has 6 rows and x has 4"),
        (looks_up, np.uint32([3, 1]), 2, "w has 2 rows and x has 4.* If it is a key, give it a type"),
        (looks_up, normal(4), 2, "looks up rows of w by the numbers in y"),
        (maps_a_lookup, normal(4), 4, "looks up rows of w by the numbers in y"),
        (looks_up_what_it_works_out, normal(4), 2, "looks up rows of w by the numbers in y"),
        (broadcasts, normal(4), 2, "takes the whole batch, but not another number of rows of w, x, y"),
        (broadcasts, normal(4), 4, "takes the whole batch, but not another number of rows of w, x, y"),
    ],
)
def test_class_weights_in_the_batch_are_refused_until_they_are_left_out(loss, weights, n, message):
    batch = {"x": normal(4, 4), "y": np.int32([1, 0, 1, 1]), "w": weights}
    with pytest.raises(mp.ShardingError, match=rf"per_microbatch at test_per_microbatch.py:\d+: .*{message}"):
        mp.per_microbatch(loss, n)(batch)
    assert_close(mp.per_microbatch(loss, n, batch=("batch/x", "batch/y"))(batch), jnp.array(loss(batch)))


@pytest.mark.parametrize("pick", [lambda x: jnp.argsort(x[:, 0]), lambda x: (x @ -x.T).argmax(1)])
def test_rows_that_a_slice_picks_among_its_own_are_no_table(pick):
    def loss(batch):
        return (batch["x"][pick(batch["y"])] * batch["y"]).mean()

    batch = {"x": normal(8, 3), "y": normal(8, 3) ** 3}
    halves = [loss(jax.tree.map(lambda x: x[start : start + 4], batch)) for start in (0, 4)]
    assert_close(mp.per_microbatch(loss, 2)(batch), sum(halves) / 2)


def test_parts_with_their_own_paths_may_differ_in_rows():
    def loss(batch):
        return jnp.mean(batch["labelled"]) + jnp.mean(batch["unlabelled"])

    batch = {"labelled": normal(2), "unlabelled": normal(6)}
    assert_close(mp.per_microbatch(loss, 2, batch=("batch/labelled", "batch/unlabelled"))(batch), loss(batch))


def test_labels_may_pick_from_their_own_rows():
    def loss(batch):
        x, labels = map(jnp.asarray, batch)
        picked = x[jnp.arange(len(x)), labels] + jnp.take_along_axis(x, labels[:, None], 1)[:, 0]
        return picked.mean() + x[jnp.argsort(labels)].mean()

    batch = normal(4, 4), np.int32([3, 0, 1, 3])
    assert_close(mp.per_microbatch(loss, 2)(batch), loss(batch))


def test_the_users_own_error_passes_through():
    def loss(batch):
        if len(batch[0]) < 4:
            raise ValueError("too few")
        return batch[0].sum()

    with pytest.raises(ValueError, match=r"^too few"):
        mp.per_microbatch(loss, 2)((normal(4), normal(4)))
