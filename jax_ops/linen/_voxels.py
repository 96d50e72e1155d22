"""spconv's convolutions on voxel grids. The arguments are those in `jax_ops.nnx`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from jax_ops._core.checks import Implementation
from jax_ops._flax import common
from jax_ops._flax import voxels as shared
from jax_ops._flax.common import Initializer, PromoteDtype
from jax_ops.linen._parameters import declare
from jax_ops.voxels import Grid
from jax_ops.voxels._convolutions import Convolution
from jax_ops.voxels._geometry import Sizes


class _Options(nn.Module, kw_only=True):  # type: ignore[call-arg]
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: jax.lax.PrecisionLike = None
    kernel_init: Initializer = common.lecun_normal
    bias_init: Initializer = common.zeros
    implementation: Implementation = "auto"
    promote_dtype: PromoteDtype | None = None


def _prepare(layer: Any, x: ArrayLike) -> tuple[Convolution, Any]:
    shapes = shared.shapes_of(layer, common.channels_of(type(layer).__name__, "x", x))
    return shared.prepare(layer, x, declare(layer, shapes))


class SubMConv3d(_Options):
    """spconv's submanifold convolution, whose result has the rows of its input.

    Attributes:
        out_features: The channels of the result.
        kernel_size: An odd int, or three for z, y and x.
        dilation: The distance between the taps, likewise.
        use_bias: Whether to add a `bias`, `(out_features,)`, on the real rows.
        dtype: The dtype of the computation. By default, that of the input and the parameters
            together.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax.dot`. On a GPU, float32 uses TF32 by default.
        kernel_init: The initialiser of `kernel`, `(taps, in_features, out_features)`.
        bias_init: The initialiser of `bias`.
        implementation: "auto", "ffi" (the native kernels) or "xla" (plain JAX).
        promote_dtype: Casts the input and the parameters to `dtype`, as in Flax.
    """

    out_features: int
    kernel_size: Sizes
    dilation: Sizes = 1

    @nn.compact
    def __call__(self, x: ArrayLike, grid: Grid) -> jax.Array:
        """Convolves the features, and keeps their rows.

        Args:
            x: `(N, C)`, with a row for each of the grid's.
            grid: A `voxels.Grid`.
        """
        convolution, x = _prepare(self, x)
        return convolution.submanifold(x, grid)


class SparseConv3d(_Options):
    """spconv's strided convolution, whose result has a row wherever the window holds a voxel.

    Attributes:
        out_features: The channels of the result.
        kernel_size: An int, or three for z, y and x.
        stride: The window's steps, likewise.
        padding: Empty cells round the grid, likewise.
        dilation: The distance between the taps, likewise.
        capacity: The rows of the result, with padding. It is needed under `jit`, and
            `plan_capacity` finds it. More voxels than that are an error.
        use_bias: Whether to add a `bias`, `(out_features,)`, on the real rows.
        dtype: The dtype of the computation. By default, that of the input and the parameters
            together.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax.dot`. On a GPU, float32 uses TF32 by default.
        kernel_init: The initialiser of `kernel`, `(taps, in_features, out_features)`.
        bias_init: The initialiser of `bias`.
        implementation: "auto", "ffi" (the native kernels) or "xla" (plain JAX).
        promote_dtype: Casts the input and the parameters to `dtype`, as in Flax.
    """

    out_features: int
    kernel_size: Sizes
    stride: Sizes = 1
    padding: Sizes = 0
    dilation: Sizes = 1
    capacity: int | None = None

    @nn.compact
    def __call__(self, x: ArrayLike, grid: Grid) -> tuple[jax.Array, Grid]:
        """Gives the features on a new grid, and that grid.

        Args:
            x: `(N, C)`, with a row for each of the grid's.
            grid: A `voxels.Grid`.
        """
        convolution, x = _prepare(self, x)
        return convolution.strided(x, grid, self.capacity)


class SparseInverseConv3d(_Options):
    """spconv's inverse convolution, which goes back onto the grid that a strided one was given.

    Attributes:
        out_features: The channels of the result.
        kernel_size: An int, or three for z, y and x. All four sizes are the strided layer's.
        stride: Likewise.
        padding: Likewise.
        dilation: Likewise.
        use_bias: Whether to add a `bias`, `(out_features,)`, on the real rows.
        dtype: The dtype of the computation. By default, that of the input and the parameters
            together.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax.dot`. On a GPU, float32 uses TF32 by default.
        kernel_init: The initialiser of `kernel`, `(taps, in_features, out_features)`.
        bias_init: The initialiser of `bias`.
        implementation: "auto", "ffi" (the native kernels) or "xla" (plain JAX).
        promote_dtype: Casts the input and the parameters to `dtype`, as in Flax.
    """

    out_features: int
    kernel_size: Sizes
    stride: Sizes = 1
    padding: Sizes = 0
    dilation: Sizes = 1

    @nn.compact
    def __call__(self, x: ArrayLike, grid: Grid, onto: Grid) -> jax.Array:
        """Gives features on the rows of `onto`.

        Args:
            x: `(N, C)`, with a row for each of the grid's.
            grid: What a `SparseConv3d` of the same sizes gave.
            onto: The grid that it was given.
        """
        convolution, x = _prepare(self, x)
        return convolution.inverse(x, grid, onto)
