"""Dropout: its masks, its recorded vectors and unusual input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import dropout, dropout_mask, dropout_with_mask
from jax_ops._ops.dropout import op as dropout_op
from tests.support.arrays import assert_close, assert_equal, f64, normal, value_and_vjp
from tests.support.data import DATA, load, recorded
from tests.support.ops.dropout import (
    DOWNSCALE,
    KEY,
    UPSCALE,
    philox,
    reference_mask,
)
from tests.support.sharding import mesh_of


def test_the_reference_is_philox():
    words = philox([np.zeros(1, np.uint64)] * 4, [0, 0])
    assert [int(word[0]) for word in words] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def mask_from(first_index, key, size, rate, implementation):
    options = dropout_op._Options(implementation, (size,), (size,), first_index=first_index)
    return dropout_op._dropout_mask(key, rate, options=options)


@pytest.mark.numerics
@pytest.mark.parametrize("number", range(5))
def test_pinned_mask(number, implementation):
    data = load(DATA / "dropout" / "mask_stream.npz")
    names = "key_data", "rate", "first_index", "keep"
    key, rate, first, keep = (data[f"{name}_{number}"] for name in names)
    assert_equal(mask_from(int(first), key, keep.size, rate, implementation), keep)
    if first == 0:
        assert_equal(dropout_mask(key, keep.shape, rate, implementation=implementation), keep)
        y = dropout(key, np.ones(keep.shape, np.float32), rate, implementation=implementation)
        assert_equal(y != 0, keep)


@pytest.mark.numerics
def test_the_counter_carries_into_its_second_word(implementation):
    first = 2**35 - 21
    expected = reference_mask(KEY, (500,), 0.5, first=first)
    assert_equal(mask_from(first, KEY, 500, 0.5, implementation), expected)


@pytest.mark.parametrize(**recorded("dropout", "paddle_*"))
def test_recorded_vectors(path):
    data = load(path)
    dtype = jnp.dtype(str(data["dtype"]))
    options = {"mode": str(data["mode"]), "deterministic": not data["training"]}
    op = functools.partial(dropout_with_mask, mask=data["mask"], rate=float(data["p"]), **options)
    with jax.enable_x64(dtype == np.float64):
        found = value_and_vjp(op, data["grad_out"].astype(dtype), data["x"].astype(dtype))
    for array, expected in zip(found, (data["out"], data["grad_x"]), strict=True):
        assert array.dtype == dtype
        if dtype == np.float64:  # Paddle rounds the rate to float32.
            np.testing.assert_allclose(array, expected, rtol=1e-7)
            continue
        finite = np.isfinite(expected)
        array = f64(array)
        assert_equal(array[~finite], expected[~finite])
        last_place = np.spacing(np.abs(expected[finite])) * (65536 if dtype == jnp.bfloat16 else 1)
        assert (np.abs(array[finite] - expected[finite]) <= 2 * last_place).all()


@pytest.mark.parametrize(
    "kind", ["threefry2x32", "threefry4x32", "philox2x32", "philox4x32", "rbg", "unsafe_rbg"]
)
def test_typed_keys_use_their_data_words(kind, implementation):
    keys = jax.random.split(jax.random.key(7, impl=kind), 2)
    draw = lambda key: dropout_mask(key, (3, 11), 0.4, implementation=implementation)  # noqa: E731
    expected = [reference_mask(words, (3, 11), 0.4) for words in jax.random.key_data(keys)]
    assert_equal(draw(keys[0]), expected[0])
    assert_equal(jax.vmap(draw)(keys), expected)
    x = np.ones((3, 11), np.float32)
    drop = jax.vmap(lambda key: dropout(key, x, 0.4, implementation=implementation) != 0)
    assert_equal(drop(keys), expected)
    assert_equal(drop(jax.random.key_data(keys)), expected)


@pytest.mark.huge
@pytest.mark.parametrize("shape", [(2**31 + 1003,), (2**21 + 1, 1027)])
def test_more_than_2_to_the_31_elements(shape):
    run = jax.jit(lambda x: value_and_vjp(lambda x: dropout(KEY, x, 0.5), x, x))
    for found in run(jnp.ones(shape, jnp.bfloat16)):
        flat = np.asarray(found).reshape(-1)
        for first in (0, 2**31 - 500, flat.size - 1000):
            expected = 2 * reference_mask(KEY, (1000,), 0.5, first=first)
            assert_equal(flat[first : first + 1000], expected)


@pytest.mark.numerics
@pytest.mark.parametrize(("axis", "varying"), [(1, (1,)), ([-1, 0], (0, 2)), (None, None)])
def test_the_three_functions_agree(axis, varying, implementation, dtype, rng):
    x = normal(rng, (5, 6, 7), dtype)
    mask = dropout_mask(KEY, x.shape, 0.3, axis=axis, implementation=implementation)
    assert mask.dtype == bool
    assert_equal(mask, reference_mask(KEY, x.shape, 0.3, varying))
    y = dropout(KEY, x, 0.3, axis=axis, implementation=implementation)
    assert_equal(y, dropout_with_mask(x, mask, 0.3))


@pytest.mark.numerics
def test_dropped_values_that_are_not_finite_become_zero(implementation, dtype):
    x = np.resize(np.array([np.nan, np.inf, -np.inf], dtype), 99)
    op = lambda x: dropout(KEY, x, 0.5, implementation=implementation)  # noqa: E731
    for found in value_and_vjp(op, x, x):
        assert_equal(found, np.where(reference_mask(KEY, (99,), 0.5), f64(x), 0))


@pytest.mark.numerics
@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("mode", [UPSCALE, DOWNSCALE])
def test_extreme_rates(mode, axis, implementation, rng):
    x = normal(rng, (9, 5), jnp.bfloat16)
    options = {"mode": mode, "axis": axis, "implementation": implementation}
    op = lambda rate: dropout(KEY, x, rate, **options)  # noqa: E731
    for rate, factor in ((0, 1), (1, 0)):
        assert_equal(op(rate), f64(x) * factor)
        assert_equal(dropout_with_mask(x, 1 - factor, rate, mode=mode), f64(x) * factor)
        evaluated = dropout(None, x, jnp.bfloat16(rate), deterministic=True, **options)
        assert_equal(evaluated, f64(x) * (factor if mode == DOWNSCALE else 1))
    for rate, factor in ((0.0, 1), (-3.0, 1), (1.0, 0), (np.inf, 0), (np.nan, np.nan)):
        assert_equal(jax.jit(op)(rate), f64(x) * factor)


@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_a_key_is_used_up(implementation):
    x, options = np.ones(8, np.float32), {"implementation": implementation}

    def two_draws(first, second):
        return dropout(first, x, 0.5, **options) * dropout_mask(second, 8, 0.5, **options).any()

    with jax.debug_key_reuse(True), jax.numpy_dtype_promotion("standard"):
        for wrap in (jax.jit, lambda function: function):
            wrap(two_draws)(*jax.random.split(jax.random.key(0)))
            with pytest.raises(jax.errors.KeyReuseError):
                wrap(lambda key: two_draws(key, key))(jax.random.key(0))
        jax.grad(lambda x: dropout(jax.random.key(1), x, 0.5, **options).sum())(x)


@pytest.mark.transformation
def test_a_stored_mask_transposes_and_lends_its_explicit_sharding():
    x, mask = np.ones((4, 2), np.float32), np.arange(8).reshape(4, 2) % 3 > 0
    assert_equal(jax.linear_transpose(lambda x: dropout_with_mask(x, mask, 0.5), x)(x)[0], 2 * mask)
    with jax.set_mesh(mesh_of("Explicit")):
        y = dropout_with_mask(x, jax.device_put(mask, jax.P("a")), 0.5)
    assert y.sharding.spec[0] == "a"


def test_evaluation_needs_no_key(rng):
    x = normal(rng, 10)
    assert_equal(dropout(None, x, 0.25, deterministic=True), x)
    assert_equal(dropout(None, x, 0.25, deterministic=True, mode=DOWNSCALE), x * np.float32(0.75))


@pytest.mark.parametrize("axis", [None, 1])
def test_only_the_key_and_the_rate_are_saved(axis, implementation):
    op = lambda x: dropout(KEY, x, 0.5, axis=axis, implementation=implementation)  # noqa: E731
    _, vjp = jax.vjp(op, jnp.ones((100, 100)))
    assert sum(leaf.size for leaf in jax.tree.leaves(vjp)) <= 5


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones(3, int)}, TypeError, "x must have dtype float32.*got int64"),
        ({"rate": 1.5}, ValueError, "rate must be from 0 to 1, got 1.5"),
        ({"rate": np.nan}, ValueError, "rate must be from 0 to 1, got nan"),
        ({"rate": [0.1]}, ValueError, r"rate must be a scalar, got shape \(1,\)"),
        ({"key": None}, TypeError, "key must be one typed PRNG key.*got None"),
        ({"key": 7}, TypeError, "key must be one typed PRNG key.*got 7"),
        ({"key": np.ones(2)}, TypeError, "key must be .*got dtype float64"),
        ({"key": np.ones((3, 2), np.uint32)}, ValueError, r"key must be .*got shape \(3, 2\)"),
        ({"axis": 2}, ValueError, r"axis must be an axis of shape \(2, 3\), got 2"),
        ({"axis": (1, -1)}, ValueError, r"axis must name each axis once, got \(1, -1\)"),
        ({"mode": "up"}, ValueError, "mode must be one of 'upscale_in_train', .*got 'up'"),
        ({"deterministic": "no"}, TypeError, "deterministic must be a static bool, got 'no'"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"key": KEY, "x": np.ones((2, 3), np.float32), "rate": 0.5}
    with pytest.raises(error, match=f"^dropout: {message}"):
        dropout(**(arguments | changes))


def test_the_helpers_name_themselves_in_errors():
    with pytest.raises(ValueError, match=r"^dropout_mask: shape must be at least 0, got -1"):
        dropout_mask(KEY, (2, -1), 0.5)
    with pytest.raises(ValueError, match=r"^dropout_with_mask: mask must .*\(3,\), got shape \(2,"):
        dropout_with_mask(np.ones(3), np.ones((2, 3)), 0.5)


@pytest.mark.numerics
@pytest.mark.parametrize(
    ("length", "key_words"),
    [(1, 2), (3, 4), (8, 2), (9, 1), (32, 3), (33, 2), (700, 4), (2048, 2), (2049, 4)],
)
@pytest.mark.parametrize("mapped", ["x", "x key", "key", "x rate"])
def test_vmap_over_many_short_rows(length, key_words, mapped, rng):
    """The CPU takes such rows in pieces of 2048 elements. These make two stacks of a few pieces."""
    batch = 2, 4500 // length + 3
    whole = {
        "x": normal(rng, (*batch, length)),
        "key": rng.integers(2**32, size=(*batch, key_words), dtype=np.uint32),
        "rate": rng.uniform(0.1, 0.6, batch).astype(np.float32),
    }
    own = {name: name in mapped.split() for name in whole}
    x, key, rate = (np.where(own[n], array, array[:, :1]) for n, array in whole.items())
    key = np.pad(key, ((0, 0), (0, 0), (0, 4 - key_words)))
    counters, k0, k1, k2, k3 = np.broadcast_arrays(
        np.arange(length, dtype=np.uint64) // 8, *np.moveaxis(key[:, :, None].astype("u8"), -1, 0)
    )
    words = np.choose(np.arange(length) % 8 // 2, philox([counters, 0 * k0, k2, k3], [k0, k1]))
    draws = words >> np.arange(length, dtype=np.uint64) % 2 * 16 & 0xFFFF
    expected = x * (draws >= np.rint(65536 * rate[..., None])) / (1 - f64(rate[..., None]))

    inner = jax.vmap(
        lambda x, key, rate: dropout(key, x, rate), [0 if o else None for o in own.values()]
    )
    arguments = (array if own[name] else array[:, 0] for name, array in whole.items())
    assert_close(jax.jit(jax.vmap(inner))(*arguments), expected)


def test_plain_jax_in_evaluation_exports_without_a_waiver_under_vmap():
    def total(x):
        options = {"mode": "downscale_in_infer", "deterministic": True, "implementation": "xla"}
        by_rates = jax.vmap(lambda rate: dropout(None, x, rate, **options))
        return by_rates(np.float32([0.25, 0.5])).sum()

    x = np.ones(3, np.float32)
    assert jax.export.export(jax.jit(jax.grad(total)))(x).call(x).tolist() == [1.25] * 3
