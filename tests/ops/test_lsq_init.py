"""First steps, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import lsq_init
from tests.support.arrays import assert_close, f64, normal

pytestmark = [pytest.mark.usefixtures("quick_compiles"), pytest.mark.transformation]

SHARINGS = [(None, None), (-2, None), (0, 16), (2, 5), (1, 99)]


def by_groups(function, x, axis, block_size):
    """`function` of the elements of each step."""
    if axis is None:
        return function(f64(x).ravel())
    if block_size is None:
        return np.array([function(channel.ravel()) for channel in np.moveaxis(f64(x), axis, 0)])
    blocks = np.split(f64(x), range(block_size, x.shape[axis], block_size), axis)
    return np.stack([np.apply_along_axis(function, axis, block) for block in blocks], axis)


def squared_error(x, step, qmin, qmax):
    return ((np.rint(x / step).clip(qmin, qmax) * step - x) ** 2).sum(-1)


def test_the_papers_step(rng, dtype):
    x = normal(rng, (300, 4, 7), dtype)
    step = lsq_init(x, qmin=-8, qmax=7, method="lsq")
    assert step.dtype == np.float32
    assert_close(step, 2 * np.abs(f64(x)).mean() / np.sqrt(7))
    assert_close(lsq_init(np.full(1000, 1e37, np.float32), qmin=0, qmax=4, method="lsq"), 1e37)


@pytest.mark.parametrize(("axis", "block_size"), SHARINGS)
def test_each_step_follows_its_own_elements(axis, block_size, rng):
    x, options = normal(rng, (48, 4, 7), jnp.bfloat16), {"axis": axis, "block_size": block_size}
    for method, qmin, rule in [
        ("lsq", -8, lambda v: 2 * np.abs(v).mean() / np.sqrt(7)),
        ("minmax", -8, lambda v: max(v.max() / 7, v.min() / -8)),
        ("minmax", 0, lambda v: max(v.max() / 7, 1e-8)),
    ]:
        step = lsq_init(x, qmin=qmin, qmax=7, method=method, **options)
        assert_close(step, by_groups(rule, x, axis, block_size))


@pytest.mark.parametrize(("qmin", "qmax"), [(-2, 1), (-8, 7), (0, 15), (-128, 127)])
def test_mse_is_as_good_as_a_dense_search(qmin, qmax, rng):
    draws = rng.normal, rng.laplace, rng.uniform, lambda size: rng.standard_t(2, size)
    x = np.float32([draw(size=2000) * size for draw in draws for size in (1e-4, 1, 1e25)])
    steps = f64(lsq_init(x, qmin=qmin, qmax=qmax, axis=0, method="mse"))
    for row, step in zip(f64(x), steps, strict=True):
        tried = np.abs(row).max() / qmax * np.geomspace(0.003, 1.2, 600)[:, None]
        least = squared_error(row, tried, qmin, qmax).min()
        assert squared_error(row, step, qmin, qmax) < 1.06 * least


def test_mse_is_never_worse_than_minmax_in_a_block(rng):
    x, options = normal(rng, (300, 16)), {"qmin": -4, "qmax": 3, "axis": 1, "block_size": 16}
    mse, minmax = (
        squared_error(f64(x), f64(lsq_init(x, **options, method=method)), -4, 3)
        for method in ("mse", "minmax")
    )
    assert (mse <= minmax * (1 + 1e-5)).all() and mse.sum() < 0.85 * minmax.sum()


@pytest.mark.parametrize("method", ["lsq", "minmax", "mse"])
def test_zeros_and_nothing_give_the_least_step_also_under_vmap(method):
    for x in (np.zeros((2, 3), np.float32), np.zeros((2, 0), np.float32)):
        steps = jax.vmap(lambda x: lsq_init(x, qmin=0, qmax=3, method=method))(x)
        assert steps.tolist() == [np.float32(1e-8)] * 2


@pytest.mark.parametrize("bits", [2, 4, 7, 8, 12])
def test_the_default_is_at_least_as_good_as_minmax(bits, rng):
    x, qmax = normal(rng, 9000), 2 ** (bits - 1) - 1
    step = lsq_init(x, qmin=-qmax - 1, qmax=qmax)
    ours, minmax = (
        squared_error(f64(x), own, -qmax - 1, qmax) for own in (f64(step), np.abs(x).max() / qmax)
    )
    assert ours < minmax * (0.8 if bits <= 4 else 1.05)


@pytest.mark.parametrize("method", ["auto", "lsq", "minmax", "mse"])
def test_values_that_are_not_finite_do_not_count(method, rng):
    x, grid = normal(rng, 20), {"qmin": -8, "qmax": 7, "method": method}
    spoilt = np.append(x, np.float32([np.inf, np.nan, -np.inf]))
    assert_close(lsq_init(spoilt, **grid), lsq_init(x, **grid))


def test_an_unknown_method():
    with pytest.raises(ValueError, match=r"^lsq_init: method must be one of .*got 'max'"):
        lsq_init(np.ones(3), qmin=0, qmax=3, method="max")
