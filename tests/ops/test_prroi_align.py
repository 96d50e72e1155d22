"""RoIAlign, which runs on PrRoI's kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import roi_align, roi_align_pyramid
from tests.support.arrays import assert_close, assert_equal, normal
from tests.support.data import load, recorded
from tests.support.ops.prroi import reference

pytestmark = pytest.mark.numerics
each_implementation = pytest.mark.parametrize("implementation", ["auto", "xla"])


def with_gradients(x, rois, dy, **options):
    y, vjp = jax.vjp(functools.partial(roi_align, **options), x, rois)
    return y, *vjp(dy)


@each_implementation
@pytest.mark.parametrize(**recorded("roi_align", "[at]*"))
def test_torchvisions_recorded_values(path, implementation):
    data = load(path)
    options = {
        name: data[name].tolist()
        for name in ("output_size", "spatial_scale", "sampling_ratio", "aligned")
    }
    arrays = data["x"], data["rois"], data["grad_out"]
    y, dx, _ = with_gradients(*arrays, **options, layout="NCHW", implementation=implementation)
    assert_close(y, data["out"], 1e-5)
    assert_close(dx, data["grad_x"], 1e-5)


@each_implementation
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("sampling_ratio", [0, 1, 2])
def test_whole_numbers_put_samples_on_pixels_and_borders(
    sampling_ratio, aligned, implementation, rng
):
    """Among them are boxes without area, and boxes that are turned round."""
    x, options = normal(rng, (5, 6, 2)), {"sampling_ratio": sampling_ratio, "aligned": aligned}
    corners = rng.integers(-6, 15, (300, 2)) / 2
    rois = np.float32(np.hstack([corners, corners + rng.choice([-4, 0, 1, 2, 4, 8], (300, 2))]))
    y, vjp = reference(x, rois, (2, 2), **options)
    dy = normal(rng, y.shape)
    found = with_gradients(x, rois, dy, output_size=2, **options, implementation=implementation)
    jax.tree.map(assert_close, found, (y, *vjp(dy)))


@each_implementation
def test_a_width_of_whole_bins_takes_no_further_sample(implementation, rng):
    x, options = normal(rng, (3, 100, 1)), {"sampling_ratio": 0, "aligned": False}
    rois = np.float32([[0.25, 0, 0.25 + 7 * count, 1] for count in range(1, 14)])
    found = roi_align(x, rois, (1, 7), **options, implementation=implementation)
    assert_close(found, reference(x, rois, (1, 7), **options)[0], 2e-5)


@each_implementation
@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_no_sample_is_lost_between_two_cells(sampling_ratio, implementation, rng):
    corners = rng.integers(0, 48, (2000, 2))
    rois = np.float32(np.hstack([corners, corners + rng.integers(1, 60, (2000, 2))]).clip(0, 96))
    rois[0] = 28, 56, 78, 80
    options = {"sampling_ratio": sampling_ratio, "aligned": True, "implementation": implementation}
    assert_close(
        roi_align(np.ones((24, 24, 1), "f4"), rois, 7, 0.25, **options), np.ones((2000, 7, 7, 1))
    )


@each_implementation
def test_roundings_at_a_jump_fall_as_in_torchvision(implementation):
    """The values are its own, in float32."""
    pool = functools.partial(roi_align, implementation=implementation)
    squares, ones = (np.arange(24, dtype="f4") ** 2)[None, :, None], np.ones((24, 24, 1), "f4")
    # A side that is widened to a pixel, and bins that are two pixels long.
    np.testing.assert_allclose(pool(squares, [[157, 0, 165, 5]], 1, 0.1), 262.6, rtol=1e-5)
    found = pool(squares, [[33, 0, 173, 5]], (1, 7), 0.1).ravel()[:2]
    np.testing.assert_allclose(found, [18.944, 40.144], rtol=5e-5)
    # Samples that lie exactly a pixel outside.
    found = pool(ones, [[1, 24, 9, 26], [-1, 1, 1, 2]], 7, sampling_ratio=2, aligned=True)
    np.testing.assert_allclose([found[0, 1, 0, 0], found[1, 0, 1, 0]], [1, 0.5], rtol=1e-5)


@each_implementation
def test_a_ramps_slope_survives_samples_that_round_onto_pixels(implementation):
    ramp = np.broadcast_to(np.float32(100 + np.arange(60))[None, :, None], (3, 60, 1))
    rois = np.float32(
        [[left, 0.5, left + width, 1.5] for left in (1, 2.5) for width in range(2, 50)]
    )
    dy = np.ones((len(rois), 1, 7, 1), np.float32) / 7
    for ratio in 0, 3, 5:
        *_, drois = with_gradients(
            ramp, rois, dy, output_size=(1, 7), sampling_ratio=ratio, implementation=implementation
        )
        np.testing.assert_allclose(drois[:, ::2], 0.5, atol=1e-3)


@each_implementation
def test_the_boxes_gradient_is_the_values_slope(implementation, x64, rng):
    x, rois = normal(rng, (7, 8, 3), np.float64), rng.uniform(-1, 8, (30, 4))
    dy, step = normal(rng, (30, 2, 3, 3), np.float64), 1e-7 * normal(rng, (30, 4), np.float64)
    for aligned in False, True:
        options = {
            "output_size": (2, 3),
            "sampling_ratio": 2,
            "aligned": aligned,
            "implementation": implementation,
        }
        change = roi_align(x, rois + step, **options) - roi_align(x, rois - step, **options)
        *_, drois = with_gradients(x, rois, dy, **options)
        assert_close((change * dy).sum((1, 2, 3)) / 2, (drois * step).sum(1), 1e-6)


@each_implementation
@pytest.mark.parametrize("sampling_ratio", [0, 2, 2**20])
def test_huge_padding_and_invalid_boxes(sampling_ratio, implementation, rng):
    huge = [[0, -size, -size, size, size] for size in (1e9, 1e30)]
    padding, invalid = (
        [[-1, np.nan, 0, 3, 3]],
        [[1, 0, 0, 3, 3], [0, 0, 0, np.inf, 3], [0, np.nan, 0, 3, 3]],
    )
    x, rois = normal(rng, (1, 4, 5, 2)), np.float32(huge + padding + invalid)
    options = {"sampling_ratio": sampling_ratio, "implementation": implementation}
    y, dx, drois = with_gradients(
        x, rois, np.ones((6, 2, 2, 2), np.float32), output_size=2, **options
    )
    assert max(jnp.abs(own).max() for own in (y[:3], dx, drois[:3])) < 1e-8
    assert not y[2].any() and np.isnan(y[3:]).all() and np.isnan(drois[3:, 1:]).all()


def test_a_negative_ratio_adapts(rng):
    x, rois = normal(rng, (9, 9, 2)), [[0, 0, 7, 5]]
    assert_equal(roi_align(x, rois, 2, sampling_ratio=-1), roi_align(x, rois, 2))


@pytest.mark.parametrize("ratio", [1.5, None, 2**21])
def test_a_bad_ratio_is_named(ratio):
    with pytest.raises((TypeError, ValueError), match=r"^roi_align_pyramid: sampling_ratio must"):
        roi_align_pyramid([np.ones((2, 2, 1))], [[0, 0, 1, 1]], 1, [1], sampling_ratio=ratio)
