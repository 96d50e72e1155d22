"""RoIAlign (He et al., 2017): means of bilinear samples over bins, with torchvision's numbers."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jax_ops._core.checks import ArrayOrList, Checks, Implementation
from jax_ops._ops.prroi.parsing import Layout, from_one_map, from_pyramid

_MOST_SAMPLES = 2**20  # Along a bin. Plain JAX counts them in float32.


def roi_align(
    x: ArrayLike,
    rois: ArrayOrList,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    *,
    sampling_ratio: int = 0,
    aligned: bool = False,
    layout: Layout = "NHWC",
    implementation: Implementation = "auto",
) -> jax.Array:
    """torchvision's `roi_align`. It is differentiable in the map, and in the boxes too.

    Args:
        x: `(N, H, W, C)` images, or one `(H, W, C)` image.
        rois: `(R, 5)` rows of image index, x1, y1, x2, y2; or `(N, R, 4)` boxes for each image;
            or, for one image, `(R, 4)`. A negative index gives zeros. An index of N or more, or an
            entry that is not finite, gives NaN.
        output_size: Bins down and across: an int, or `(ph, pw)`.
        spatial_scale: A static factor from the boxes' units to pixels.
        sampling_ratio: The samples along each side of a bin. With 0 or less, a bin has as many as
            it is pixels long, rounded up.
        aligned: Whether to subtract 0.5 from the scaled coordinates. Without it, a box is at least
            a pixel wide and high.
        layout: "NHWC" or "NCHW", for `x` and the result.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        `(*rois.shape[:-1], ph, pw, C)`, or `(*rois.shape[:-1], C, ph, pw)`, in the dtype of `x`.

    Examples:
        >>> squares = jnp.arange(4.0).reshape(1, 4, 1) ** 2
        >>> jax_ops.roi_align(squares, [[0, 0, 3, 1]], 1, sampling_ratio=1).item()  # At x = 1.5.
        2.5
    """
    check = Checks("roi_align")
    return from_one_map(
        check,
        x,
        rois,
        spatial_scale,
        output_size=output_size,
        sampling_ratio=_parse_ratio(check, sampling_ratio),
        aligned=aligned,
        layout=layout,
        implementation=implementation,
    )


def roi_align_pyramid(
    maps: Sequence[ArrayLike],
    rois: ArrayOrList,
    output_size: int | Sequence[int],
    spatial_scales: Sequence[float],
    *,
    sampling_ratio: int = 0,
    finest_scale: float = 56,
    levels: ArrayOrList | None = None,
    aligned: bool = False,
    layout: Layout = "NHWC",
    implementation: Implementation = "auto",
) -> jax.Array:
    """`roi_align` of each box on one map of a feature pyramid, as `prroi_pool_pyramid` chooses it.

    Args:
        maps: A list of feature maps, finest first, with the same images, channels and dtype.
        rois: In any of `roi_align`'s forms.
        output_size: Bins down and across: an int, or `(ph, pw)`.
        spatial_scales: For each map, a static factor from the boxes' units to its pixels.
        sampling_ratio: As for `roi_align`.
        finest_scale: A box with a side below twice this goes to the first map, and each doubling
            one map further.
        levels: Integers of shape `rois.shape[:-1]` that choose the maps instead. A negative one
            gives zeros, and one past the last map NaN.
        aligned: As for `roi_align`.
        layout: "NHWC" or "NCHW", for the maps and the result.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        What `roi_align` gives for each box on its map, in the order of `rois`.

    Examples:
        >>> maps = [jnp.full((64, 64, 1), 1.0), jnp.full((32, 32, 1), 2.0)]
        >>> boxes = [[8, 8, 200, 200], [8, 8, 72, 72]]
        >>> jax_ops.roi_align_pyramid(maps, boxes, 1, (1 / 4, 1 / 8)).ravel().round(3).tolist()
        [2.0, 1.0]
    """
    check = Checks("roi_align_pyramid")
    return from_pyramid(
        check,
        maps,
        rois,
        spatial_scales,
        finest_scale,
        levels,
        output_size=output_size,
        sampling_ratio=_parse_ratio(check, sampling_ratio),
        aligned=aligned,
        layout=layout,
        implementation=implementation,
    )


def _parse_ratio(check: Checks, sampling_ratio: int) -> int:
    return max(check.integer("sampling_ratio", sampling_ratio, -_MOST_SAMPLES, _MOST_SAMPLES), 0)
