"""Pyramids and `aligned`, beside their cases in the contract."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import prroi_pool, prroi_pool_pyramid
from tests.support.arrays import assert_close, assert_equal, f64, normal, value_and_vjp
from tests.support.kernels import compile_as_users_do
from tests.support.ops.prroi import make_case, pyramid_reference

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_a_box_on_the_border_of_two_levels_takes_the_upper(implementation):
    maps = [np.full((40, 40, 1), level, np.float32) for level in range(4)]
    sides = [1, 111.9, 112, 223.9, 224, 448, 2000]
    boxes = np.float32([[64, 64, 64 + side, 64 + side] for side in sides] + [[64, 64, 120, 288]])
    y = prroi_pool_pyramid(maps, boxes, 1, [1 / 64] * 4, implementation=implementation)
    assert_close(y.ravel(), [0, 0, 1, 1, 2, 3, 3, 1])


@pytest.mark.numerics
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_given_levels_padding_and_invalid_boxes(layout, implementation, rng):
    maps, box = [normal(rng, (2, 6, 6, 6)) for _ in range(2)], [1, 1, 4, 3.5]
    regular = [[1, *box], [0, *box]]
    zero = [[0, *box], [-1, *box], [0, 3, 1, 1, 4]]
    invalid = [[0, *box], [2, *box], [0, 1, 1, np.nan, 3]]
    rois, levels = np.float32(regular + zero + invalid), np.array([1, 0, -1, 9, 1, 2**40, 1, 1])

    def op(maps, rois):
        options = {"levels": levels, "layout": layout, "implementation": implementation}
        return prroi_pool_pyramid(maps, rois, 2, (1, 0.5), **options)

    expected, vjp = pyramid_reference(maps, rois[:2], (2, 2), (1, 0.5), levels[:2], layout=layout)
    dy = normal(rng, (len(rois), *expected.shape[1:]))
    y, dmaps, drois = jax.tree.map(np.asarray, value_and_vjp(op, dy, maps, rois))
    for found, wanted in zip(
        (y[:2], *dmaps, drois[:2]), (expected, *vjp(f64(dy[:2]))), strict=True
    ):
        assert_close(found, wanted)
    assert (y[2:5] == 0).all() and (drois[2:5] == 0).all() and (drois[:, 0] == 0).all()
    assert np.isnan(y[5:]).all() and np.isnan(drois[5:, 1:]).all()


def test_boxes_that_have_no_size_still_have_a_level(implementation):
    maps, boxes = [np.ones((4, 4, 1), np.float32)] * 2, [[3, 1, 1, 300], [0, 0, np.nan, 1]]
    y = prroi_pool_pyramid(maps, boxes, 1, (1, 1), implementation=implementation)
    assert_equal(y.ravel(), [0, np.nan])


@pytest.mark.numerics
@pytest.mark.parametrize("form", ["indexed", "per-image", "single"])
def test_aligned_on_one_map(form, implementation, rng):
    x, rois = make_case(form, (2, 6, 7, 3), 4, spatial_scale=0.25).make(rng, np.dtype("f4"))
    op = functools.partial(
        prroi_pool, output_size=2, spatial_scale=0.25, aligned=True, implementation=implementation
    )
    y, vjp = pyramid_reference([x], rois, (2, 2), [0.25], np.zeros(rois.shape[:-1]), aligned=True)
    dy = normal(rng, y.shape)
    for found, expected in zip(value_and_vjp(op, dy, x, rois), (y, *vjp(f64(dy))), strict=True):
        assert_close(found, expected)


def test_an_aligned_box_round_a_pixel_is_centred_on_it():
    ramp = np.broadcast_to(np.arange(8, dtype=np.float32)[None, :, None], (8, 8, 1))
    assert_close(prroi_pool(ramp, [[12, 8, 16, 12]], 1, 0.25, aligned=True).ravel(), [3])


@pytest.mark.transformation
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="CUDA's tables are a temporary")
def test_a_step_has_no_temporary_of_the_results_size():
    maps = [jnp.ones((2, 64 >> level, 64 >> level, 32)) for level in range(4)]
    op = functools.partial(prroi_pool_pyramid, output_size=7, spatial_scales=(1, 0.5, 0.25, 0.125))
    dy, rois = jnp.ones((200, 7, 7, 32)), jnp.ones((200, 5))
    step = compile_as_users_do(jax.jit(functools.partial(value_and_vjp, op)).lower(dy, maps, rois))
    assert step.memory_analysis().temp_size_in_bytes < dy.nbytes / 20


MAP = np.ones((2, 4, 4, 3), np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"maps": MAP}, TypeError, "maps must be a list or tuple of arrays, got ndarray"),
        ({"maps": {"p2": MAP}}, TypeError, "maps must be a list or tuple of arrays, got dict"),
        ({"maps": []}, ValueError, "maps must hold at least one map"),
        ({"maps": [MAP, MAP[:1]]}, ValueError, r"maps\[1\] must have shape \(2, H, W, 3\)"),
        ({"maps": [MAP, MAP[..., :2]]}, ValueError, r"maps\[1\] must .*got \(2, 4, 4, 2\)"),
        ({"maps": [MAP, MAP.astype("f2")]}, TypeError, r"maps\[1\] must have the dtype .*float16"),
        ({"spatial_scales": 0.5}, TypeError, "spatial_scales must be a sequence"),
        ({"spatial_scales": [1]}, ValueError, "spatial_scales must have one entry for each of 2"),
        ({"spatial_scales": [1, 0]}, ValueError, "spatial_scales must be positive"),
        ({"finest_scale": 0}, ValueError, "finest_scale must be positive"),
        ({"levels": [0.5]}, TypeError, "levels must have an integer dtype"),
        ({"levels": [0, 1]}, ValueError, r"levels must have shape \(1,\)"),
        ({"aligned": "yes"}, TypeError, "aligned must be a static bool"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"maps": [MAP, MAP], "rois": np.ones((1, 5)), "spatial_scales": (1, 0.5)}
    with pytest.raises(error, match=f"^prroi_pool_pyramid: {message}"):
        prroi_pool_pyramid(output_size=2, **(arguments | changes))


def test_a_second_derivative_weighs_the_boxes_once_for_all_levels():
    """The weights are most of the program, and of its time to compile."""

    def floors(count):
        maps = [jnp.ones((1, 16 >> level, 16 >> level, 2)) for level in range(count)]
        slope = jax.grad(lambda rois: (prroi_pool_pyramid(maps, rois, 2, [1] * count) ** 2).sum())
        curvature = jax.jit(jax.grad(lambda rois: slope(rois).sum()))
        return curvature.lower(jnp.ones((1, 3, 4))).as_text().count("stablehlo.floor")

    assert 0 < floors(4) == floors(1)
