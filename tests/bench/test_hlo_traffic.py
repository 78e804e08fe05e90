"""The traffic counter, on cases small enough to work out. X is f32[64, 32], 8192 bytes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.hlo_traffic import by_kind, collectives, launches, replica_groups

MESH = Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b"))
X, W = jax.ShapeDtypeStruct((64, 32), jnp.float32), jax.ShapeDtypeStruct((32, 32), jnp.float32)


def manual(f):
    mapped = jax.shard_map(f, mesh=MESH, in_specs=P(), out_specs=P(), check_vma=False)
    return jax.jit(mapped).lower(X).compile().as_text()


def automatic(f, x, w, out):
    x, w, out = (NamedSharding(MESH, spec) for spec in (x, w, out))
    return jax.jit(f, in_shardings=(x, w), out_shardings=out).lower(X, W).compile().as_text()


def repeat(n, f, x):
    return lax.fori_loop(0, n, lambda _, y: f(y), x)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: lax.psum(x, "b"), {"all-reduce": 12288}),
        (lambda x: lax.psum(x, ("a", "b")), {"all-reduce": 14336}),
        (lambda x: lax.psum((x, x[:8] + 1), "a"), {"all-reduce": 9216}),
        (lambda x: lax.all_gather(x, "b"), {"all-gather": 24576}),
        (lambda x: lax.psum_scatter(x, "b", tiled=True), {"reduce-scatter": 6144}),
        (lambda x: lax.all_to_all(x, "b", 0, 1, tiled=True), {"all-to-all": 6144}),
        (lambda x: lax.ppermute(x, "a", [(0, 1), (1, 0)]), {"collective-permute": 8192}),
        (lambda x: repeat(3, lambda y: repeat(5, lambda z: lax.psum(jnp.sin(z), "a"), y), x), {"all-reduce": 122880}),
    ],
)
def test_manual_collectives(f, expected):
    assert by_kind(collectives(manual(f), credit_slices=True)) == expected


def test_matmul_scatter_is_credited_inside_a_loop():
    text = automatic(lambda x, w: repeat(5, lambda y: y @ w, x), P(None, "b"), P("b"), P(None, "b"))
    assert by_kind(collectives(text)) == {"all-reduce": 5 * 12288}
    assert by_kind(collectives(text, credit_slices=True)) == {"reduce-scatter": 5 * 6144}
    assert launches(collectives(text)) == 5


def piece(x, axis, ways):
    return lax.dynamic_slice_in_dim(x, lax.axis_index(axis) * (64 // ways), 64 // ways)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: piece(lax.psum(x, "b"), "b", 4), {"reduce-scatter": 6144}),
        (lambda x: piece(lax.psum(x, ("a", "b")), "b", 4), {"reduce-scatter": 6144 + 2048}),
        (lambda x: piece(lax.psum(x, "b"), "a", 2), {"all-reduce": 12288}),
        (lambda x: piece(y := lax.psum(x, "b"), "b", 4) + y.sum(), {"all-reduce": 12288}),
    ],
)
def test_only_slices_that_split_the_group_are_credited(f, expected):
    assert by_kind(collectives(manual(f), credit_slices=True)) == expected


def test_unknown_trip_count_warns():
    text = manual(lambda x: lax.while_loop(lambda y: y[0, 0] < 9, lambda y: lax.psum(y + 1, "a"), x))
    with pytest.warns(UserWarning, match="trip count"):
        assert launches(collectives(text)) == 1


def test_async_forms_count_once():
    text = """HloModule m, num_partitions=4
%wrapped (p: f32[8]) -> f32[2] {
  %p = f32[8]{0} parameter(0)
  ROOT %rs = f32[2]{0} reduce-scatter(%p), replica_groups={}, dimensions={0}
}
ENTRY %main (x: f32[8]) -> f32[2] {
  %x = f32[8]{0} parameter(0)
  %g = (f32[8]{0}, f32[32]{0}) all-gather-start(f32[8]{0} %x), replica_groups=[1,4]<=[4]
  %gd = f32[32]{0} all-gather-done(%g)
  %y = f32[8]{0} copy(%x), control-predecessors={%gd}
  %r = f32[8]{0} all-reduce-start(%y), replica_groups={{0,1},{2,3}}
  %rd = f32[8]{0} all-reduce-done(%r)
  %c = (f32[8]{0}, f32[8]{0}, u32[], u32[]) collective-permute-start(%x), source_target_pairs={{0,1}}
  %cd = f32[8]{0} collective-permute-done(%c)
  %s = ((f32[8]{0}), f32[2]{0}) async-start(%x), calls=%wrapped
  ROOT %sd = f32[2]{0} async-done(%s), calls=%wrapped
}"""
    expected = {"all-gather": 96, "all-reduce": 32, "collective-permute": 32, "reduce-scatter": 24}
    assert by_kind(collectives(text)) == expected


@pytest.mark.parametrize(
    ("syntax", "expected"),
    [
        ("{{0,2},{1,3}}", [[0, 2], [1, 3]]),
        ("[2,2]<=[4]", [[0, 1], [2, 3]]),
        ("[2,2]<=[2,2]T(1,0)", [[0, 2], [1, 3]]),
        ("mesh['a'=2,'b'=2] {'a'}", [[0, 2], [1, 3]]),
        ("mesh['a'=2,'b'=2] {'a','b'}", [[0, 1, 2, 3]]),
        ("mesh['b'=4] {'b':(1)2}", [[0, 2], [1, 3]]),
        ("mesh['b'=4] {'b':(2)2}", [[0, 1], [2, 3]]),
        ("mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'b'}", [[0, 2], [1, 3]]),
    ],
)
def test_replica_groups(syntax, expected):
    assert replica_groups(f"replica_groups={syntax}, channel_id=1", 4) == expected


def test_rejects_other_text():
    with pytest.raises(ValueError, match="ENTRY"):
        collectives(jax.jit(jnp.sin).lower(X).as_text())
