"""Precise RoI pooling (Jiang et al., 2018): exact means of the bilinear map over bins."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jax_ops._core.checks import ArrayOrList, Checks, Implementation
from jax_ops._ops.prroi.parsing import Layout, from_one_map, from_pyramid


def prroi_pool(
    x: ArrayLike,
    rois: ArrayOrList,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    *,
    layout: Layout = "NHWC",
    implementation: Implementation = "auto",
    aligned: bool = False,
) -> jax.Array:
    """Averages a feature map over the bins of each box. Differentiable in the map and the boxes.

    Args:
        x: `(N, H, W, C)` images, or one `(H, W, C)` image.
        rois: `(R, 5)` rows of image index, x1, y1, x2, y2; or `(N, R, 4)` boxes for each image;
            or, for one image, `(R, 4)`. A negative index or a box with no area gives zeros. An
            index of N or more, or an entry that is not finite, gives NaN.
        output_size: Bins down and across: an int, or `(ph, pw)`.
        spatial_scale: A static factor from the boxes' units to pixels. Pixel (i, j) is at y = i,
            x = j, and the map is zero outside the image.
        layout: "NHWC" or "NCHW", for `x` and the result.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
        aligned: Whether to subtract 0.5 from the scaled coordinates, as RoIAlign does in
            torchvision and mmcv. Pixel (i, j) then covers the square from (i, j) to (i + 1, j + 1).

    Returns:
        `(*rois.shape[:-1], ph, pw, C)`, or `(*rois.shape[:-1], C, ph, pw)`, in the dtype of `x`.

    Examples:
        >>> ramp = jnp.broadcast_to(jnp.arange(8.0)[None, :, None], (8, 8, 1))  # The value is x.
        >>> jax_ops.prroi_pool(ramp, [[1, 1, 5, 3]], output_size=(1, 2)).ravel().tolist()
        [2.0, 4.0]
    """
    return from_one_map(
        Checks("prroi_pool"),
        x,
        rois,
        spatial_scale,
        output_size=output_size,
        aligned=aligned,
        layout=layout,
        implementation=implementation,
    )


def prroi_pool_pyramid(
    maps: Sequence[ArrayLike],
    rois: ArrayOrList,
    output_size: int | Sequence[int],
    spatial_scales: Sequence[float],
    *,
    finest_scale: float = 56,
    levels: ArrayOrList | None = None,
    aligned: bool = False,
    layout: Layout = "NHWC",
    implementation: Implementation = "auto",
) -> jax.Array:
    """Pools each box from one map of a feature pyramid. Differentiable in the maps and the boxes.

    Args:
        maps: A list of feature maps, finest first, each like `prroi_pool`'s `x`. They have the
            same images, channels and dtype.
        rois: In any of `prroi_pool`'s forms.
        output_size: Bins down and across: an int, or `(ph, pw)`.
        spatial_scales: For each map, a static factor from the boxes' units to its pixels.
        finest_scale: A box's level is `floor(log2(sqrt(area) / finest_scale + 1e-6))`, clipped to
            the maps, as in mmdetection. So a box with a side below twice this goes to `maps[0]`.
        levels: Integers of shape `rois.shape[:-1]` that choose the maps instead. A negative one
            gives zeros, and one past the last map NaN.
        aligned: Whether to subtract 0.5 from the scaled coordinates.
        layout: "NHWC" or "NCHW", for the maps and the result.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        What `prroi_pool` gives for each box on its map, in the order of `rois`.

    Examples:
        >>> maps = [jnp.full((64, 64, 1), 1.0), jnp.full((32, 32, 1), 2.0)]
        >>> boxes = [[8, 8, 200, 200], [8, 8, 72, 72]]
        >>> jax_ops.prroi_pool_pyramid(maps, boxes, 1, (1 / 4, 1 / 8)).ravel().round(3).tolist()
        [2.0, 1.0]
    """
    return from_pyramid(
        Checks("prroi_pool_pyramid"),
        maps,
        rois,
        spatial_scales,
        finest_scale,
        levels,
        output_size=output_size,
        aligned=aligned,
        layout=layout,
        implementation=implementation,
    )
