"""Results of 64 MB or more, which the CPU kernels write past the cache on any machine."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests.support.arrays import assert_close, normal, value_and_vjp
from tests.support.ops.group_norm import make_case


def large(row, dtype, seed=0):
    """An odd number of such rows, from values whose period suits no vector or row."""
    rows = (2**26 // (math.prod(row) * jnp.dtype(dtype).itemsize) + 1) | 1
    values = np.random.default_rng(seed).standard_normal(100_003).astype(jnp.dtype(dtype))
    return jnp.asarray(np.resize(values, (rows, *row)))


def assert_same_in_pieces(step, *arrays):
    """Pieces of the first axis are small enough to take the ordinary stores."""
    piece = 2**22 // arrays[0][0].nbytes
    whole = list(map(np.asarray, step(*arrays)))
    for start in [*range(0, len(arrays[0]) - piece, piece), len(arrays[0]) - piece]:
        rows = slice(start, start + piece)
        parts = step(*(np.asarray(array)[rows] for array in arrays))
        assert [part[rows].tobytes() for part in whole] == [np.asarray(p).tobytes() for p in parts]


@pytest.mark.parametrize(
    ("row", "axis", "dtype_name"),
    [
        ((1001,), None, "float32"),
        ((1024,), 1, "bfloat16"),
        ((3,), 1, "float32"),
        ((5, 512), 1, "float16"),
        ((5, 513), 1, "float32"),
    ],
)
def test_lsq(row, axis, dtype_name):
    scale = np.linspace(0.1, 0.3, row[0], dtype=np.float32) if axis else 0.25
    op = functools.partial(jax_ops.lsq, scale=scale, qmin=-8, qmax=7, axis=axis)
    step = jax.jit(functools.partial(value_and_vjp, op))
    assert_same_in_pieces(step, large(row, dtype_name, 1), large(row, dtype_name))


@pytest.mark.parametrize(("axis", "dtype_name"), [(None, "float32"), (1, "bfloat16")])
def test_dropout(axis, dtype_name):
    op = functools.partial(jax_ops.dropout, jax.random.key(0), large((1001,), dtype_name), 0.3)
    found, expected = (op(axis=axis, implementation=name) for name in ("ffi", "xla"))
    assert np.array_equal(found, expected)


@pytest.mark.parametrize(
    ("row", "dtype_name"),
    [((1001, 64), "float32"), ((20_001, 3), "float32"), ((20_001, 48), "bfloat16")],
)
def test_group_norm(row, dtype_name):
    scale, bias = np.linspace((1, -1), (2, 1), row[1], dtype=np.float32).T
    op = functools.partial(jax_ops.group_norm_silu, scale=scale, bias=bias, num_groups=1)
    step = jax.jit(functools.partial(value_and_vjp, op))
    assert_same_in_pieces(step, large(row, dtype_name, 1), large(row, dtype_name))


@pytest.mark.parametrize(("shape", "dtype_name"), [((64,), "float32"), ((6,), "float16")])
def test_group_norm_of_one_sample(shape, dtype_name):
    case = make_case((), 2, shift=False)
    dy, x = (large(shape, dtype_name, seed)[None] for seed in (1, 0))
    inputs = dy, x, *np.linspace((1, -1), (2, 1), shape[0], dtype=np.float32).T
    found, expected = (
        jax.jit(case.with_gradients(case.function(name)))(*inputs) for name in ("ffi", "xla")
    )
    for ours, twins in zip(found[:2], expected, strict=False):
        assert_close(ours[0, ::7], twins[0, ::7], 1e-4 if dtype_name == "float32" else 1e-3)


@pytest.mark.parametrize(
    ("layout", "row", "dtype_name"),
    [("NHWC", (33, 35, 48), "float32"), ("NCHW", (21, 33, 35), "bfloat16")],
)
def test_prroi(layout, row, dtype_name, rng):
    def step(x, rois):
        y, vjp = jax.vjp(lambda x: jax_ops.prroi_pool(x, rois, 2, layout=layout), x)
        return vjp(y)

    x = large(row, dtype_name)
    rois = rng.uniform((-2, -2, 20, 20), (10, 10, 37, 35), (len(x), 2, 4)).astype(np.float32)
    assert_same_in_pieces(jax.jit(step), x, rois)


@pytest.mark.parametrize(("channels", "dtype_name"), [(48, "float32"), (96, "bfloat16")])
def test_prroi_with_many_boxes(channels, dtype_name, rng):
    x = normal(rng, (20, 20, channels), jnp.dtype(dtype_name))
    count = len(large((7, 7, channels), dtype_name))
    rois = rng.uniform((-2, -2, 10, 10), (10, 10, 22, 22), (count, 4)).astype(np.float32)
    pool = functools.partial(jax_ops.prroi_pool, x, output_size=7)
    pieces = [np.asarray(pool(piece)) for piece in np.array_split(rois, 16)]
    assert np.asarray(pool(rois)).tobytes() == np.concatenate(pieces).tobytes()
