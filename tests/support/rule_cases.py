"""For each family of rules, functions that use its ops: (the ops to check, the function, its arguments)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from helpers import normal

X, Y, CUBE, ROW = normal(6, 12), normal(6, 12, seed=1), normal(6, 12, 2), normal(12)
TIES = np.round(X)
WILD = TIES.copy()
WILD[0, 7], WILD[0, 10], WILD[1, 2], WILD[2, 5], WILD[2, 11], WILD[3] = np.nan, np.nan, np.inf, np.inf, -np.inf, -np.inf
INTS, FLAGS, COMPLEX = (5 * X).astype(np.int32), X > 1, (X + 1j * Y).astype(np.complex64)
BF16, FP8, EMPTY = TIES.astype(jnp.bfloat16), TIES.astype(jnp.float8_e4m3fn), normal(6, 0)
KEY_DATA = np.arange(144, dtype=np.uint32).reshape(6, 12, 2)
INDICES = np.array([3, -1, 12, 3, -13, 11, 0, 100, 7, -12, 3, 6], np.int32)
SQUARE = normal(6, 3, 3) + 4 * np.eye(3, dtype=np.float32)
SYMMETRIC = SQUARE @ SQUARE.transpose(0, 2, 1)
keys = jax.random.wrap_key_data


def with_gradient(fn):
    def both(*args):
        result, pull = jax.vjp(fn, *args)
        return result, pull(jnp.cos(jnp.arange(result.size, dtype=result.dtype)).reshape(result.shape))

    return both


def each(fn, *arrays):
    return (lambda *arrays: [fn(x) for x in arrays]), *arrays


ELEMENTWISE = {
    "linear": ("add sub neg", lambda x, y: -(x + y) - y[:1], X, Y),
    "scaled": ("mul div", lambda x, n: (x * 3, 2 * x, x / 4, 4 / x, x * x, lax.div(n, 2), n * 3), X[:1], INTS[:1]),
    "scaled by zero or infinity": ("mul div", lambda x: (x * np.inf, x * 0, x / 0), X[:1]),
    "complex": ("real imag conj complex abs", lambda z: (lax.complex(z.imag, z.real), z.conj(), abs(z)), COMPLEX[:1]),
    "narrow": ("add", *each(lambda x: lax.add(x, x), FP8[:1], BF16[:1], INTS[:1].astype(np.int8))),
    "select": ("select_n clamp", lambda x, y: (lax.select(x > 0, x, y), lax.clamp(-1.0, x, 1.0)), X, Y),
    "convert": (
        "convert_element_type",
        lambda x, h, n: (x.astype(np.int32), x.astype(FP8.dtype), h.astype(np.float32), n.astype(bool)),
        *(X[:1], BF16[:1], INTS[:1]),
    ),
    "bitcast": ("bitcast_convert_type", lambda x: lax.bitcast_convert_type(x, np.uint8), X),
}

SHAPES = {
    "broadcast": ("broadcast_in_dim", lambda x: lax.broadcast_in_dim(x[:, None], (6, 2, 6, 12), (0, 2, 3)), X),
    "iota": ("iota", lambda: (lax.broadcasted_iota(np.float32, (6, 12), 1), lax.iota(np.uint8, 6))),
    "transpose": ("transpose squeeze", lambda x: x[None].transpose(2, 0, 1).squeeze(1), X),
    "reshape": ("reshape", lambda x: (x.ravel(), x.reshape(4, 18), x.reshape(2, 3, 2, 6)), X),
    "reshape in another order": ("reshape", lambda x: lax.reshape(x, (24, 6), (1, 2, 0)), CUBE),
    "stack": ("stack unstack", lambda x, y: (jnp.stack([x, y], 1), jnp.unstack(x[:2])), X, Y),
    "tile": ("tile", lambda x: jnp.tile(x, (2, 3)), X),
    "reverse": ("rev", lambda x, k: (x[::-1, ::-1], x[:, ::-1], keys(k)[::-1]), X, KEY_DATA),
    "empty": (
        "reduce_max dot_general pad",
        lambda e: (lax.reduce_max(e, (1,)), e @ e.T, lax.pad(e, 1.0, [(0, 0, 0), (6, 0, 0)])),
        EMPTY,
    ),
    "empty edges": ("concatenate slice", with_gradient(lambda x: jnp.pad(x, ((0, 0), (1, 0)), "edge")), X),
}


def _known_windows(x):
    numbers = lax.GatherDimensionNumbers((0, 1), (), (1,))
    gathered = [lax.gather(x, jnp.full(1, i), numbers, (6, 6), mode="fill") for i in (-1, 6, 7)]
    return gathered, [lax.dynamic_slice(x, (0, i), (6, 2)) for i in (-3, 11)], jnp.split(x, [1, 7], 1)


SLICING = {
    "slice": ("slice", lambda x: (x[:, 3:9], x[:, 6:], x[2:3, 4:8], x[:, 5:5]), X),
    "edges": ("slice pad", with_gradient(lambda x: x[:, 2:5] + x[:, 5:8]), X),
    "cropped edge": ("pad", lambda x: lax.pad(x, 3.0, [(0, 0, 0), (-1, 11, 0)]), X[:, :2]),
    "windows at known places": ("slice", _known_windows, X),
    "strided slice": (
        "slice",
        lambda x: (lax.slice(x, (0, 1), (6, 12), (1, 2)), lax.slice(x, (1, 2), (5, 9), (3, 3))),
        X,
    ),
    "slice of other types": ("slice", *each(lambda x: (x[4:5], x[:, 1:7]), FLAGS, FP8, COMPLEX)),
    "keys": (
        "slice concatenate dynamic_slice gather",
        lambda k, i: (jnp.concatenate([keys(k)[4:5], keys(k)[:3]]), keys(k)[i[0]], keys(k)[i]),
        *(KEY_DATA, INDICES % 6),
    ),
    "pad": (
        "pad",
        lambda x, v: [lax.pad(x, v, [(0, 0, 0), e]) for e in [(5, 1, 0), (12, 0, 0), (-4, -2, 0)]],
        X,
        X[0, 0],
    ),
    "interior pad": (
        "pad",
        lambda x: (lax.pad(x, 2.0, [(1, 0, 1), (-1, 3, 2)]), lax.pad(x[:1], 2.0, [(4, 1, 3), (0, 1, 1)])),
        X,
    ),
    "concatenate": ("concatenate", lambda x, y: (jnp.hstack([x, y]), jnp.hstack([x, y[:, :6], x])), X, Y),
    "split": ("split", lambda x: (jnp.split(x, 2, 1), jnp.split(jnp.tile(x, 2), [6, 18], 1)), X),
    "roll": ("shift", lambda x: (jnp.roll(x, 1, 1), jnp.roll(x, -7, 1)), X),
    "shift": (
        "shift",
        lambda x: (jnp.pad(x, ((0, 0), (2, 0)), constant_values=7)[:, :-2], x.at[:, 1:].set(x[:, :-1])),
        X,
    ),
    "shift in a row": (
        "shift",
        lambda x, y: [jnp.hstack([new, x[:, :-1]]) for new in (y, jnp.ones((6, 1)))],
        X,
        Y[:, :1],
    ),
    "shift of booleans": ("shift", lambda x: jnp.roll(x, 2, 0), FLAGS),
    "update by a function": ("scatter", lambda x: x.at[:, 1:].apply(jnp.sin), X),
}


def _window_gather(x, starts, mode):
    return lax.gather(x, starts, lax.GatherDimensionNumbers((1,), (1,), (1, 0)), (2, 1), mode=mode)


def _take(x, i):
    return [x.at[:, i].get(mode=mode) for mode in ("clip", "fill", "promise_in_bounds")]


def _slices(x, starts):
    return [lax.dynamic_slice(x, (starts[i], starts[j]), sizes) for i, j, sizes in [(0, 1, (6, 5)), (7, 4, (1, 1))]]


def _updates(x, y, starts):
    places = [(0, 1, y[:, :5]), (7, 0, y[:1]), (0, 8, y[:1, :3]), (4, 0, y[:2, :2]), (0, 0, y[:, :0])]
    return [lax.dynamic_update_slice(x, part, (starts[i], starts[j])) for i, j, part in places]


INDEXING = {
    "dynamic slice": ("dynamic_slice", _slices, WILD, INDICES),
    "dynamic slice, unsigned": ("dynamic_slice", _slices, INTS, INDICES.astype(np.uint8)),
    "dynamic update": ("dynamic_update_slice", _updates, X, Y, INDICES),
    "dynamic update, narrow": ("dynamic_update_slice", _updates, FLAGS, ~FLAGS, INDICES.astype(np.int8)),
    "take": ("gather", _take, WILD, INDICES),
    "take, unsigned": ("gather", _take, INTS, INDICES.astype(np.uint32)),
    "take, narrow": (
        "gather",
        lambda x, i: x.at[i].get(mode="fill", fill_value=True),
        FLAGS.T,
        INDICES.astype(np.int8),
    ),
    "take of two indices": ("gather", lambda x, i: x.at[i[::-1], i].get(mode="fill", fill_value=5), CUBE, INDICES),
    "take along": ("gather", lambda x, i: jnp.take_along_axis(x, i, 1), X, INTS * 2),
    "take by row": ("gather scatter-add", lambda x, i: with_gradient(lambda x: x[jnp.arange(6), i])(x), X, INDICES[:6]),
    "take windows": (
        "gather",
        lambda x, i: [_window_gather(x, i, m) for m in ("clip", "fill")],
        X,
        INDICES.reshape(6, 2),
    ),
    "mapped slices": ("gather", jax.vmap(lambda x, i: lax.dynamic_slice(x, (i, i), (1, 2))), CUBE, INDICES[:6]),
    "mapped updates": (
        "scatter",
        jax.vmap(lambda x, i: lax.dynamic_update_slice(x, -x[:1], (i, i))),
        CUBE,
        INDICES[:6],
    ),
    "set": ("scatter", lambda x, i, y: [x.at[:, i].set(y, mode=mode) for mode in ("drop", "clip")], X, INDICES, Y),
    "add": ("scatter-add", lambda x, i, y: [x.at[:, i].add(y, mode=m) for m in (None, "clip")], X, INDICES, Y),
    "add, unsigned": (
        "scatter-add",
        lambda x, i: x.at[:, i].add(x, mode="promise_in_bounds"),
        INTS,
        INDICES.astype(np.uint8),
    ),
    "subtract and multiply": (
        "scatter-sub scatter-mul",
        lambda x, i: x.at[:, i].subtract(x).at[:, i].mul(x),
        X,
        INDICES,
    ),
    "extremes": ("scatter-max scatter-min", lambda x, i, y: (x.at[:, i].max(y), y.at[:, i].min(x)), X, INDICES, WILD),
    "write one row": (
        "scatter scatter-add scatter-max",
        lambda x, i: [x.at[i[0]].set(2.0), x.at[:, i[1]].add(x[:, 0], mode="clip"), x.at[i[2], i[3]].max(0.0)],
        X,
        INDICES,
    ),
    "add booleans": ("scatter-max", lambda x, i: x.at[:, i].max(x), FLAGS, INDICES),
    "mapped add": ("scatter-add", jax.vmap(lambda x, i, y: x.at[i].add(y)), X, INTS, Y),
    "segment sum": ("scatter-add", lambda x, i: jax.ops.segment_sum(x.T, jnp.sort(i), 6, True), X, INDICES),
}

_RUNNING = (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
REDUCTIONS = {
    "sum": ("reduce_sum", *each(lambda x: lax.reduce_sum(x, (1,)), WILD, INTS, COMPLEX, BF16, FP8)),
    "extremes": ("reduce_max reduce_min", *each(lambda x: (x.max(1), x.min()), WILD, INTS)),
    "extremes of narrow types": ("reduce_max", *each(lambda x: x.max(1), FLAGS, FP8)),
    "product": ("reduce_prod", lambda x, n: (x.prod(1), n.prod()), WILD, INTS | 1),
    "large product": ("reduce_prod", lambda x: x.prod(1), normal(1001, 6)),
    "logic": ("reduce_or reduce_and", lambda x: (x.any(1), (~x).all(0)), FLAGS),
    "bits": (
        "reduce_or reduce_and reduce_xor",
        lambda x: [f(x, (1,)) for f in (lax.reduce_or, lax.reduce_and, lax.reduce_xor)],
        INTS,
    ),
    "by a function": ("reduce", lambda x: lax.reduce(x, 1.0, lambda a, b: a + b + 0 * a, (1,)), X),
    "argmax": ("argmax", *each(lambda x: x.argmax(1), WILD, FLAGS, BF16)),
    "argmin": ("argmin", lambda x, n: (x.argmin(1), lax.argmin(n, 0, np.uint8)), WILD, INTS),
    "running": ("cumsum cumprod cummax cummin cumlogsumexp", lambda x: [f(x, 1) for f in _RUNNING], WILD),
    "running backwards": (
        "cumsum cummax",
        lambda x, z: (lax.cummax(x, 1, True), lax.cumsum(z, 0, True)),
        INTS,
        COMPLEX,
    ),
    "sort": ("sort", lambda x: (jnp.argsort(x, 1), jnp.sort(x, 0)), WILD),
    "top k": ("top_k", lambda x, n: (lax.top_k(x, 2), lax.top_k(n, 3, axis=0), lax.top_k(x, 5)), WILD, INTS),
    "approximate top k": ("approx_top_k", lambda x: lax.approx_max_k(x, 2), X),
}


def _convolution(taps, stride=1, padding="SAME", features=(2, 3), **options):
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (stride,), padding, dimension_numbers=("NWC", "WIO", "NWC"), **options)

    kernel = normal(taps, features[0] // options.get("feature_group_count", 1), features[1])
    return "conv_general_dilated", with_gradient(convolve), normal(2, 24, features[0]), kernel


def _pooling(names, reduce, start, taps, stride, padding, x=TIES):
    return names, with_gradient(lambda x: lax.reduce_window(x, start, reduce, (1, taps), (1, stride), padding)), x


_MAX_POOL = "reduce_window_max select_and_scatter_add"
WINDOWS = {
    "convolution": _convolution(3),
    "strided": _convolution(4, 2),
    "valid": _convolution(7, padding="VALID"),
    "dilated": _convolution(3, rhs_dilation=(5,)),
    "transposed": _convolution(3, padding=[(2, 1)], lhs_dilation=(2,)),
    "cropped": _convolution(2, padding=[(-2, -3)]),
    "grouped": _convolution(3, features=(6, 12), feature_group_count=3),
    "depthwise": _convolution(2, features=(6, 6), feature_group_count=6),
    "causal": (
        "conv_general_dilated",
        with_gradient(lambda x, w: lax.conv(jnp.pad(x, ((0, 0), (0, 0), (2, 0))), w, (1,), "VALID")),
        *(normal(1, 1, 12), normal(1, 1, 3)),
    ),
    "image": (
        "conv_general_dilated",
        with_gradient(lambda x, w: lax.conv(x, w, (1, 2), "SAME")),
        normal(1, 1, 6, 12),
        normal(1, 1, 3, 3),
    ),
    "max pool": _pooling(_MAX_POOL, lax.max, -np.inf, 2, 2, "VALID"),
    "overlapping max pool": _pooling(_MAX_POOL, lax.max, -np.inf, 3, 2, "SAME"),
    "max pool of infinities": _pooling(_MAX_POOL, lax.max, -np.inf, 4, 1, "SAME", np.nan_to_num(WILD, neginf=-np.inf)),
    "min pool with gaps": _pooling("reduce_window_min select_and_scatter_add", lax.min, np.inf, 1, 2, "VALID"),
    "sum pool": _pooling("reduce_window_sum", lax.add, 0.0, 3, 2, "SAME"),
    "dilated pool": (
        "reduce_window_max",
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 3), (1, 1), ((1, 0), (3, 2)), (1, 2), (1, 2)),
        X,
    ),
    "tangent of a pool": (
        "select_and_gather_add",
        lambda x, t: jax.jvp(lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 3), (1, 1), "SAME"), (x,), (t,)),
        *(X, Y),
    ),
    "pool by a function": ("reduce_window", lambda x: lax.reduce_window(x, 1.0, lax.mul, (1, 2), (1, 2), "VALID"), X),
}

GROUPS = np.array([3, 0, 1, 4, 2, 1], np.int32)


def _ragged_by_example(x, w, sizes):
    return lax.ragged_dot_general(x, w, sizes, lax.RaggedDotDimensionNumbers((((2,), (1,)), ((), ())), (1,), (0,)))


def _scaled(x, exponents):
    x, scale = x.astype(FP8.dtype), (2**exponents).astype(jnp.float8_e8m0fnu)
    return lax.scaled_dot(x, x.T, lhs_scale=scale, rhs_scale=scale.T, preferred_element_type=np.float32)


ALGEBRA = {
    "matmul": ("dot_general", lambda x, y: jnp.einsum("bij,bki->bkj", x, y), CUBE, normal(6, 3, 12)),
    "matmul of other types": ("dot_general", *each(lambda x: lax.dot(x[:2], x[0]), INTS, FLAGS, COMPLEX, BF16, FP8)),
    "matmul into integers": ("dot_general", lambda x, y: lax.dot(x, y.T, preferred_element_type=np.int32), X, Y),
    "ragged": ("ragged_dot_general", with_gradient(lambda x, w: lax.ragged_dot(x, w, GROUPS)), X.T, normal(6, 6, 2)),
    "ragged past the end": ("ragged_dot_general", lambda x, w: lax.ragged_dot(x, w, 2 * GROUPS), X.T, normal(6, 6, 1)),
    "ragged by example": ("ragged_dot_general", _ragged_by_example, CUBE, normal(6, 2, 3), abs(INTS[:, :6]) // 2),
    "scaled": ("scaled_dot", _scaled, np.round(normal(6, 192)) / 8, np.round(normal(6, 6))),
    "cholesky": ("cholesky eigh", lambda x: (lax.linalg.cholesky(x), lax.linalg.eigh(x)), SYMMETRIC),
    "solve": ("lu triangular_solve", jnp.linalg.solve, SQUARE, normal(6, 3, 2)),
    "solve from the right": ("triangular_solve", lax.linalg.triangular_solve, SQUARE, normal(6, 2, 3)),
    "factor": ("qr svd", lambda x: (jnp.linalg.qr(x), jnp.linalg.svd(x)), SQUARE),
    "tridiagonal": (
        "tridiagonal_solve",
        lambda x: lax.linalg.tridiagonal_solve(x[:, 0], x[:, 1] + 9, x[:, 2], x),
        SQUARE,
    ),
    "fft": ("fft", lambda x: jnp.fft.irfft(jnp.fft.rfft(x)) + jnp.fft.fft(x, axis=0), X),
}


def _bits(data, dtypes=(np.uint32,), shape=(6, 12)):
    return [jax.random.bits(keys(data), shape, dtype) for dtype in dtypes]


def _unpartitionable(data):
    with jax.threefry_partitionable(False):
        old = jax.vmap(lambda d: _bits(d, shape=(6,)))(data), jax.vmap(jax.random.split)(keys(data))
    return old, jax.vmap(lambda d: _bits(d, shape=(6,)))(data)


RANDOM = {
    "bits": ("random_bits", lambda k: _bits(k, (np.uint8, np.uint16, np.uint32)), KEY_DATA[1, 1]),
    "a batch of keys": ("random_bits random_wrap", jax.vmap(_bits), KEY_DATA[:, 0]),
    "new keys": (
        "random_seed random_split random_fold_in random_unwrap",
        jax.vmap(lambda n: jax.random.key_data(jax.random.split(jax.random.fold_in(jax.random.key(n), n), 6))),
        INDICES,
    ),
    "one key folded with many": (
        "random_fold_in",
        lambda k, n: jax.vmap(jax.random.fold_in, (None, 0))(keys(k), n),
        KEY_DATA[0, 0],
        INDICES,
    ),
    "unpartitionable": ("random_bits random_split", _unpartitionable, KEY_DATA[:, 0]),
    "gamma": ("random_gamma", lambda k, a: jax.vmap(jax.random.gamma)(keys(k), a), KEY_DATA[:2, 0], abs(X[:2, :2])),
}

WIDE = {
    "bits": ("random_bits", lambda k: _bits(k, (np.uint64,)), KEY_DATA[1, 1]),
    "take": ("gather", _take, X.astype(np.float64), INDICES.astype(np.int64) * np.array([1, 2**32 + 1] * 6)),
    "add": ("scatter-add", lambda x, i: x.at[:, i].add(x), X.astype(np.float64), INDICES.astype(np.int64)),
    "slices": (
        "dynamic_slice dynamic_update_slice",
        lambda x, i: (_slices(x, i), _updates(x, x, i)),
        X,
        INDICES.astype(np.int64),
    ),
    "shifts": (
        "shift slice pad rev",
        lambda x: (jnp.roll(x, 1, 1), x[2:3, 1:7], jnp.pad(x, 3), x[::-1]),
        X.astype(np.float64),
    ),
    "order": ("argmax top_k cumsum", lambda x: (x.argmax(1), lax.top_k(x, 2), x.cumsum(1)), WILD.astype(np.float64)),
    "pool": _pooling(_MAX_POOL, lax.max, -np.inf, 3, 2, "SAME", X.astype(np.float64)),
}

FAMILIES = {
    "elementwise": ELEMENTWISE,
    "shapes": SHAPES,
    "slicing": SLICING,
    "indexing": INDEXING,
    "reductions": REDUCTIONS,
    "windows": WINDOWS,
    "algebra": ALGEBRA,
    "random": RANDOM,
}
CASES = {f"{family}: {name}": case for family, cases in FAMILIES.items() for name, case in cases.items()}
