"""Precise RoI pooling and RoIAlign, from one map or from a pyramid."""

from collections.abc import Sequence

import jax
from flax import nnx
from jax.typing import ArrayLike

import jax_ops
from jax_ops._core.checks import Checks, Implementation
from jax_ops._flax import prroi
from jax_ops._ops.prroi.parsing import Layout, parse_scales
from jax_ops._stored import layers as stored_layers


@stored_layers.with_later_options
class PrRoIPool(nnx.Module):
    """Averages a feature map exactly over the bins of each box: `jax_ops.prroi_pool` as a layer.

    Args:
        output_size: Bins down and across: an int, or `(ph, pw)`.
        spatial_scale: A factor from the boxes' units to pixels.
        layout: "NHWC" or "NCHW", for the input and the result.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
        aligned: Whether to subtract 0.5 from the scaled coordinates, as RoIAlign does.

    Examples:
        >>> jax_ops.nnx.PrRoIPool(7)(jnp.ones((32, 32, 8)), jnp.array([[2, 4, 20, 17.5]])).shape
        (1, 7, 7, 8)
    """

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float = 1.0,
        *,
        layout: Layout = "NHWC",
        implementation: Implementation = "auto",
        aligned: bool = False,
    ) -> None:
        self.output_size: int | Sequence[int] = Checks("PrRoIPool").integers(
            "output_size", output_size, 2, 1
        )
        self.spatial_scale, self.layout = spatial_scale, layout
        self.implementation, self.aligned = implementation, aligned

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


class PrRoIPyramid(nnx.Module):
    """Pools each box from one map of a feature pyramid: `jax_ops.prroi_pool_pyramid` as a layer.

    Args:
        output_size: Bins down and across: an int, or `(ph, pw)`.
        spatial_scales: For each map, a factor from the boxes' units to its pixels.
        finest_scale: A box with a side below twice this goes to the first map, and each doubling
            one map further.
        aligned: Whether to subtract 0.5 from the scaled coordinates, as RoIAlign does.
        layout: "NHWC" or "NCHW", for the maps and the result.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Examples:
        >>> layer = jax_ops.nnx.PrRoIPyramid(7, (1 / 4, 1 / 8))
        >>> maps = [jnp.ones((64, 64, 8)), jnp.ones((32, 32, 8))]
        >>> layer(maps, jnp.array([[8, 8, 200, 200], [8, 8, 72, 72]])).shape
        (2, 7, 7, 8)
    """

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scales: Sequence[float],
        *,
        finest_scale: float = 56,
        aligned: bool = False,
        layout: Layout = "NHWC",
        implementation: Implementation = "auto",
    ) -> None:
        check = Checks("PrRoIPyramid")
        self.output_size: int | Sequence[int] = check.integers("output_size", output_size, 2, 1)
        self.spatial_scales: Sequence[float] = parse_scales(check, spatial_scales)
        self.finest_scale = finest_scale
        self.aligned, self.layout, self.implementation = aligned, layout, implementation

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


class RoIAlign(nnx.Module):
    """`jax_ops.roi_align` as a layer.

    Args:
        output_size: Bins down and across: an int, or `(ph, pw)`.
        spatial_scale: A factor from the boxes' units to pixels.
        sampling_ratio: The samples along each side of a bin. With 0, they adapt to its size.
        aligned: Whether to subtract 0.5 from the scaled coordinates.
        layout: "NHWC" or "NCHW", for the input and the result.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
    """

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float = 1.0,
        *,
        sampling_ratio: int = 0,
        aligned: bool = False,
        layout: Layout = "NHWC",
        implementation: Implementation = "auto",
    ) -> None:
        check = Checks("RoIAlign")
        self.output_size: int | Sequence[int] = check.integers("output_size", output_size, 2, 1)
        self.spatial_scale = spatial_scale
        self.sampling_ratio, self.aligned = sampling_ratio, aligned
        self.layout, self.implementation = layout, implementation

    def __call__(self, x: ArrayLike, rois: ArrayLike) -> jax.Array:
        """Pools each box.

        Args:
            x: As for `jax_ops.roi_align`.
            rois: Likewise.
        """
        return prroi.pool(jax_ops.roi_align, self, x, rois, sampling_ratio=self.sampling_ratio)


class RoIAlignPyramid(nnx.Module):
    """`jax_ops.roi_align_pyramid` as a layer.

    Args:
        output_size: Bins down and across: an int, or `(ph, pw)`.
        spatial_scales: For each map, a factor from the boxes' units to its pixels.
        finest_scale: A box with a side below twice this goes to the first map.
        sampling_ratio: The samples along each side of a bin. With 0, they adapt to its size.
        aligned: Whether to subtract 0.5 from the scaled coordinates.
        layout: "NHWC" or "NCHW", for the input and the result.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
    """

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scales: Sequence[float],
        *,
        finest_scale: float = 56,
        sampling_ratio: int = 0,
        aligned: bool = False,
        layout: Layout = "NHWC",
        implementation: Implementation = "auto",
    ) -> None:
        check = Checks("RoIAlignPyramid")
        self.output_size: int | Sequence[int] = check.integers("output_size", output_size, 2, 1)
        self.spatial_scales: Sequence[float] = parse_scales(check, spatial_scales)
        self.finest_scale = finest_scale
        self.sampling_ratio, self.aligned = sampling_ratio, aligned
        self.layout, self.implementation = layout, implementation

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
