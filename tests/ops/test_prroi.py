"""PrRoI pooling: its recorded vectors and unusual boxes."""

import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import prroi_pool
from tests.support.arrays import assert_close, assert_equal, f64, normal, value_and_vjp
from tests.support.data import load, recorded
from tests.support.kernels import kernel_calls
from tests.support.ops.prroi import make_case, reference

pytestmark = pytest.mark.usefixtures("quick_compiles")


def check_recorded(path, implementation):
    data = load(path)
    tolerance = 5e-5 if path.stem == "subpixel" else 1e-5
    for layout, axes in (("NCHW", (0, 1, 2, 3)), ("NHWC", (0, 2, 3, 1))):
        x, dy, y, dx = (data[key].transpose(axes) for key in ("x", "grad_out", "out", "grad_x"))
        options = {key: data[key] for key in ("output_size", "spatial_scale")}
        op = functools.partial(prroi_pool, **options, layout=layout, implementation=implementation)
        results = value_and_vjp(op, dy, x, data["rois"])
        for found, expected in zip(results, (y, dx, data["grad_rois"]), strict=True):
            bound = tolerance * np.abs(expected).max() or 1e-6
            np.testing.assert_allclose(found, expected, rtol=0, atol=bound)


@pytest.mark.numerics
@pytest.mark.parametrize(**recorded("prroi"))
def test_recorded_vectors(path, implementation):
    check_recorded(path, implementation)


@pytest.mark.numerics
def test_the_originals_own_test_values(external_data, implementation):
    paths = list(pathlib.Path(external_data, "prroi").glob("*.npz"))
    assert paths
    for path in paths:
        check_recorded(path, implementation)


def test_box_gradient_against_finite_differences(x64, rng):
    x, rois = make_case("single", (1, 8, 9, 2), 3).make(rng, np.dtype(np.float64))
    loss = lambda rois: jnp.sin(prroi_pool(x, rois, 3)).sum()  # noqa: E731
    steps = 1e-6 * np.eye(rois.size).reshape(-1, *rois.shape)
    slopes = [(loss(rois + step) - loss(rois - step)) / 2e-6 for step in steps]
    assert_close(jax.grad(loss)(rois).ravel(), slopes, 1e-7)
    curves = [(jax.grad(loss)(rois + step) - jax.grad(loss)(rois - step)) / 2e-6 for step in steps]
    assert_close(jax.hessian(loss)(rois).reshape(steps.shape), curves, 1e-6)


@pytest.mark.parametrize("bins", [1, 2, 7])
def test_a_linear_map_has_no_curvature_even_where_edges_lie_on_pixels(bins, implementation, x64):
    ramp = np.arange(8.0)[None, :, None] + 2 * np.arange(8.0)[:, None, None]
    edges = np.arange(1, 6.1, 0.25)
    boxes = np.array([[low, 1, high, 4.5] for low in edges for high in edges if high > low])

    def loss(box):
        pooled = prroi_pool(ramp, box[None], bins, implementation=implementation)
        return jnp.vdot(pooled, np.arange(1.0, bins**2 + 1))

    assert np.abs(jax.jit(jax.vmap(jax.hessian(loss)))(boxes)).max() < 1e-8


@pytest.mark.numerics
@pytest.mark.parametrize(
    "box",
    [
        [2.3, 3.6, 2.301, 3.601],
        [2.9996, 3.9993, 3.0006, 4.0003],
        [3, 4, 3.000001, 4.000001],
        [-0.0004, 5.9999, 0.0006, 6.0009],
        [-1e9, -1e9, 1e9, 1e9],
        [-1e9, 1.5, 5.25, 4],
        [2.5, 1.5, 1e9, 1.501],
        [1, 1, 4, 3],
    ],
    ids=str,
)
def test_tiny_huge_and_aligned_boxes(box, implementation, rng):
    x, rois = normal(rng, (7, 8, 3)), np.float32([box])
    y, vjp = reference(x, rois, (2, 3))
    dy = normal(rng, y.shape)
    op = functools.partial(prroi_pool, output_size=(2, 3), implementation=implementation)
    for found, expected in zip(value_and_vjp(op, dy, x, rois), (y, *vjp(f64(dy))), strict=True):
        assert_close(found, expected)


@pytest.mark.numerics
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_padding_and_invalid_boxes(layout, implementation, rng):
    nan, inf = np.nan, np.inf
    zero = [[-1, nan, 0, inf, 3], [0, 2, 2, 2, 4], [1, 3, 1, 1, 4], [0, 3, 3, 1, 1]]
    invalid = [[2, 1, 1, 3, 3], [3e9, 1, 1, 3, 3], [nan, 1, 1, 3, 3], [0, 1, -inf, 3, 3]]
    invalid += [[1, 3, 1, 1, nan], [5, 2, 2, 2, 2]]
    x, rois = normal(rng, (2, 5, 5, 5)), np.float32([[1.9, 1, 1, 3.5, 3], *zero, *invalid])
    op = functools.partial(prroi_pool, output_size=2, layout=layout, implementation=implementation)
    alone, vjp = reference(x, rois[:1], (2, 2), layout=layout)
    dy = np.full((len(rois), *alone.shape[1:]), nan, np.float32)
    dy[0] = 1
    y, dx, drois = map(np.asarray, value_and_vjp(op, dy, x, rois))
    assert_close(y[:1], alone)
    assert_close(dx, vjp(f64(dy[:1]))[0])
    assert (y[1:5] == 0).all() and (drois[1:5] == 0).all() and (drois[:, 0] == 0).all()
    assert np.isnan(y[5:]).all() and np.isnan(drois[5:, 1:]).all()


@pytest.mark.numerics
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_a_nan_pixel_reaches_only_nearby_bins(layout):
    x = np.ones((12, 12, 3), np.float32)
    x[5, 8, 1] = np.nan
    x = np.moveaxis(x, -1, 0) if layout == "NCHW" else x
    y = prroi_pool(x, [[0.5, 0.5, 10.5, 10.5]], 5, layout=layout)[0]
    y = np.moveaxis(y, 0, -1) if layout == "NCHW" else y
    assert np.argwhere(np.isnan(y)).tolist() == [[1, 3, 1], [1, 4, 1], [2, 3, 1], [2, 4, 1]]


@pytest.mark.numerics
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("long_axis", [0, 1])
def test_a_very_long_bin_stays_accurate(long_axis, layout, implementation):
    """The map is 1.1 plus a slope of 1 across the bin, so both edges there have the slope 1/2."""
    length, order = 300_000, slice(None, None, -1 if long_axis else 1)
    x = np.broadcast_to(np.float32([1.1, 2.1, 3.1])[:, None, None], (3, length, 2))
    x = x if long_axis else x.swapaxes(0, 1)
    box = np.float32([[*[0.25, 1][order], *[0.75, length - 2][order]]])
    op = functools.partial(prroi_pool, output_size=1, layout=layout, implementation=implementation)
    x = x if layout == "NHWC" else np.moveaxis(x, 2, 0)
    y, vjp = jax.vjp(lambda box: op(x, box).mean(), box)
    assert_close(y, 1.6)
    assert_close(vjp(np.float32(1))[0], [[0.5, 0][order] * 2])


@pytest.mark.numerics
def test_a_bin_of_a_million_pixels_stays_accurate():
    y = prroi_pool(np.full((1001, 1001, 1), 0.7, np.float32), [[0, 0, 1000, 1000]], 1)
    assert_close(y, np.full((1, 1, 1, 1), 0.7), 2e-5)


def test_boxes_of_other_types(implementation, rng):
    x, boxes = normal(rng, (6, 6, 2)), [[1, 0, 4, 5]]
    op = functools.partial(prroi_pool, x, output_size=2, implementation=implementation)
    for rois in (boxes, np.uint8(boxes), jnp.int32(boxes), jnp.bfloat16(boxes)):
        assert_equal(op(rois), op(np.float32(boxes)))
    assert jax.grad(lambda rois: op(rois).sum())(jnp.float16(boxes)).dtype == jnp.float16
    with jax.enable_x64(True):
        assert_close(op(np.float64(boxes)), reference(x, np.float64(boxes), (2, 2))[0])
        assert jax.grad(lambda rois: op(rois).sum())(np.float64(boxes)).dtype == np.float64
    far = prroi_pool(x[None], [[2**32, 1, 0, 4, 5]], 2, implementation=implementation)
    assert np.isnan(far).all()


@pytest.mark.parametrize(("used", "kernel"), [(0, "prroi_backward"), (1, "prroi_box_backward")])
def test_an_unused_gradient_is_not_computed(used, kernel):
    climb = jax.jit(jax.grad(lambda x, rois: prroi_pool(x, rois, 2).sum(), used))
    text = climb.lower(jnp.ones((4, 4, 2)), jnp.ones((1, 4))).compile().as_text()
    assert kernel_calls(text) == [kernel]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((2, 4, 4, 3), np.uint8)}, TypeError, "x must have dtype .*got uint8"),
        ({"x": np.ones((4, 4))}, ValueError, r"x must have the axes NHWC.*got \(4, 4\)"),
        ({"x": np.ones((4, 4, 3))}, ValueError, r"rois must have shape \(R, 4\).*got \(1, 5\)"),
        ({"rois": np.ones((1, 4))}, ValueError, r"rois must .*or \(R, 5\).*got \(1, 4\)"),
        ({"rois": np.ones((3, 1, 4))}, ValueError, r"rois must .*\(2, R, 4\).*got \(3, 1, 4\)"),
        ({"rois": np.ones((1, 5), np.float16)}, TypeError, "rois must be float32 .*got float16"),
        ({"output_size": 0}, ValueError, "output_size must be at least 1, got 0"),
        ({"output_size": 2.0}, TypeError, "output_size must be a static int, got 2.0"),
        ({"output_size": (1, 2, 3)}, ValueError, r"output_size must be .*2 ints, got \(1, 2, 3\)"),
        ({"spatial_scale": 0}, ValueError, "spatial_scale must be positive and finite, got 0"),
        ({"layout": "HWC"}, ValueError, "layout must be one of 'NHWC', 'NCHW', got 'HWC'"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"x": np.ones((2, 4, 4, 3)), "rois": np.ones((1, 5)), "output_size": 2}
    with pytest.raises(error, match=f"^prroi_pool: {message}"):
        prroi_pool(**(arguments | changes))


def test_a_traced_scale_is_refused():
    with pytest.raises(TypeError, match=r"^prroi_pool: spatial_scale must be a static number"):
        jax.jit(lambda scale: prroi_pool(np.ones((4, 4, 1)), np.ones((1, 4)), 2, scale))(1.0)
