"""The options of the layers of PrRoI and RoIAlign, in NNX and in Linen."""

import pickle

import numpy as np
import pytest

import jax_ops.linen
import jax_ops.nnx
from jax_ops import prroi_pool
from tests.support.arrays import assert_close, assert_equal
from tests.support.ops.prroi import levels_of, make_case, make_pyramid, pyramid_reference

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize(
    ("one_map", "several", "sampling"),
    [("PrRoIPool", "PrRoIPyramid", {}), ("RoIAlign", "RoIAlignPyramid", {"sampling_ratio": 3})],
)
def test_the_layers_pass_their_options_on(one_map, several, sampling, rng):
    *maps, rois = make_pyramid("indexed", (2, 8, 8, 3), 9, layout="NCHW").make(rng, np.dtype("f4"))
    options, levels = {"aligned": True, "layout": "NCHW", **sampling}, np.arange(9) % 2
    for layers, call in (
        (jax_ops.nnx, lambda m, *a: m(*a)),
        (jax_ops.linen, lambda m, *a: m.apply({}, *a)),
    ):
        pyramid = getattr(layers, several)(2, (1, 0.5), finest_scale=1.5, **options)
        for given, chosen in (((), levels_of(rois, 1.5, 2)), ((levels,), levels)):
            expected, _ = pyramid_reference(maps, rois, (2, 2), (1, 0.5), chosen, **options)
            assert_close(call(pyramid, maps, rois, *given), expected)
        expected, _ = pyramid_reference(maps[:1], rois, (2, 2), [1], np.zeros(9), **options)
        assert_close(call(getattr(layers, one_map)(2, **options), maps[0], rois), expected)


def test_a_layer_that_was_pickled_without_aligned_still_pools(rng):
    x, rois = make_case("single", (1, 5, 5, 2), 3).make(rng, np.dtype("f4"))
    for package in (jax_ops.nnx, jax_ops.linen):
        layer = package.PrRoIPool(2)
        del vars(layer)["aligned"]
        now, then = type(layer).__module__, f"{package.__name__}._layers"
        stored = pickle.dumps(layer, protocol=2).replace(f"{now}\n".encode(), f"{then}\n".encode())
        assert b"._layers\nPrRoIPool" in stored
        layer = pickle.loads(stored)
        found = layer(x, rois) if package is jax_ops.nnx else layer.apply({}, x, rois)
        assert_equal(found, prroi_pool(x, rois, 2))
