"""Precise RoI pooling and RoIAlign, from one map or from a pyramid."""

from collections.abc import Sequence

import jax
from flax import linen as nn
from jax.typing import ArrayLike

import jax_ops
from jax_ops._core.checks import Implementation
from jax_ops._flax import prroi
from jax_ops._ops.prroi.parsing import Layout


class PrRoIPool(nn.Module):
    """Averages a feature map exactly over the bins of each box: `jax_ops.prroi_pool` as a layer.

    Attributes:
        output_size: Bins down and across: an int, or `(ph, pw)`.
        spatial_scale: A factor from the boxes' units to pixels.
        layout: "NHWC" or "NCHW", for the input and the result.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
        aligned: Whether to subtract 0.5 from the scaled coordinates, as RoIAlign does.
    """

    output_size: int | Sequence[int]
    spatial_scale: float = 1.0
    layout: Layout = "NHWC"
    implementation: Implementation = "auto"
    aligned: bool = False

    def __call__(self, x: ArrayLike, rois: ArrayLike) -> jax.Array:
        """Pools each box.

        Args:
            x: `(N, H, W, C)` images, or one `(H, W, C)` image.
            rois: `(R, 5)` rows of image index, x1, y1, x2, y2; or `(N, R, 4)`; or, for one image,
                `(R, 4)`.

        Returns:
            `(*rois.shape[:-1], ph, pw, C)`.
        """
        return prroi.pool(jax_ops.prroi_pool, self, x, rois)


class PrRoIPyramid(nn.Module):
    """Pools each box from one map of a feature pyramid: `jax_ops.prroi_pool_pyramid` as a layer.

    Attributes:
        output_size: Bins down and across: an int, or `(ph, pw)`.
        spatial_scales: For each map, a factor from the boxes' units to its pixels.
        finest_scale: A box with a side below twice this goes to the first map, and each doubling
            one map further.
        aligned: Whether to subtract 0.5 from the scaled coordinates, as RoIAlign does.
        layout: "NHWC" or "NCHW", for the maps and the result.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
    """

    output_size: int | Sequence[int]
    spatial_scales: Sequence[float]
    finest_scale: float = 56
    aligned: bool = False
    layout: Layout = "NHWC"
    implementation: Implementation = "auto"

    def __call__(
        self, maps: Sequence[ArrayLike], rois: ArrayLike, levels: ArrayLike | None = None
    ) -> jax.Array:
        """Pools each box.

        Args:
            maps: A list of `(N, H, W, C)` or `(H, W, C)` maps, finest first.
            rois: `(R, 5)` rows of image index, x1, y1, x2, y2; or `(N, R, 4)`; or, for one image,
                `(R, 4)`.
            levels: Integers of shape `rois.shape[:-1]` that choose the maps, in place of the sizes.

        Returns:
            `(*rois.shape[:-1], ph, pw, C)`.
        """
        return prroi.pool_pyramid(jax_ops.prroi_pool_pyramid, self, maps, rois, levels=levels)


class RoIAlign(nn.Module):
    """`jax_ops.roi_align` as a layer.

    Attributes:
        output_size: Bins down and across: an int, or `(ph, pw)`.
        spatial_scale: A factor from the boxes' units to pixels.
        sampling_ratio: The samples along each side of a bin. With 0, they adapt to its size.
        aligned: Whether to subtract 0.5 from the scaled coordinates.
        layout: "NHWC" or "NCHW", for the input and the result.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
    """

    output_size: int | Sequence[int]
    spatial_scale: float = 1.0
    sampling_ratio: int = 0
    aligned: bool = False
    layout: Layout = "NHWC"
    implementation: Implementation = "auto"

    def __call__(self, x: ArrayLike, rois: ArrayLike) -> jax.Array:
        """Pools each box.

        Args:
            x: As for `jax_ops.roi_align`.
            rois: Likewise.
        """
        return prroi.pool(jax_ops.roi_align, self, x, rois, sampling_ratio=self.sampling_ratio)


class RoIAlignPyramid(nn.Module):
    """`jax_ops.roi_align_pyramid` as a layer.

    Attributes:
        output_size: Bins down and across: an int, or `(ph, pw)`.
        spatial_scales: For each map, a factor from the boxes' units to its pixels.
        finest_scale: A box with a side below twice this goes to the first map.
        sampling_ratio: The samples along each side of a bin. With 0, they adapt to its size.
        aligned: Whether to subtract 0.5 from the scaled coordinates.
        layout: "NHWC" or "NCHW", for the input and the result.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
    """

    output_size: int | Sequence[int]
    spatial_scales: Sequence[float]
    finest_scale: float = 56
    sampling_ratio: int = 0
    aligned: bool = False
    layout: Layout = "NHWC"
    implementation: Implementation = "auto"

    def __call__(
        self, maps: Sequence[ArrayLike], rois: ArrayLike, levels: ArrayLike | None = None
    ) -> jax.Array:
        """Pools each box.

        Args:
            maps: As for `jax_ops.roi_align_pyramid`.
            rois: Likewise.
            levels: Likewise.
        """
        own = {"levels": levels, "sampling_ratio": self.sampling_ratio}
        return prroi.pool_pyramid(jax_ops.roi_align_pyramid, self, maps, rois, **own)
