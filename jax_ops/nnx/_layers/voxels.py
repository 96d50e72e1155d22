"""spconv's convolutions on voxel grids."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_ops._core.checks import Checks, Implementation
from jax_ops._flax import common
from jax_ops._flax import voxels as shared
from jax_ops._flax.common import Initializer, PromoteDtype
from jax_ops.nnx._layers.parameters import Metadata, add_parameters, read_parameters
from jax_ops.voxels import Grid
from jax_ops.voxels._geometry import Sizes


def kernel_from_spconv(
    check: Checks,
    name: str,
    weight: Any,
    extents: Sequence[int],
    features: tuple[int, int],
    stride: int,
) -> np.ndarray:
    """`(taps, Cin, Cout)`, from spconv's `(Cout, *extents, Cin)`."""
    (first, last), weight = features, check.floats(name, weight)
    check.shape(name, weight, last, *extents, first, why="as in spconv")
    if max(*extents, stride) == 1:
        # spconv multiplies by this weight's memory, as if its axes were in the other order.
        return np.reshape(weight, (1, first, last))
    return np.reshape(weight, (last, -1, first)).transpose(1, 2, 0)


class VoxelConvolution(nnx.Module):
    """What the three layers share."""

    kernel: nnx.Param[jax.Array]
    bias: nnx.Param[jax.Array] | None
    kernel_size: Sizes
    dilation: Sizes
    _torch_axes: ClassVar = {"kernel": (0, 1, 2)}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        sizes: dict[str, Any],
        *,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: Initializer = common.lecun_normal,
        bias_init: Initializer = common.zeros,
        implementation: Implementation = "auto",
        promote_dtype: PromoteDtype | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Metadata = None,
        bias_metadata: Metadata = None,
        **unknown: Any,
    ) -> None:
        check = Checks(type(self).__name__)
        if unknown:
            expected = "be this layer's own (spconv's bias is use_bias, and it needs no indice_key)"
            check.refuse("options", expected, ", ".join(unknown), TypeError)
        for name, value in sizes.items():
            setattr(self, name, check.integers(name, value, 3, 0))
        self.in_features, self.out_features, self.use_bias = in_features, out_features, use_bias
        self.dtype, self.precision, self.implementation = dtype, precision, implementation
        self.promote_dtype = promote_dtype
        initializers = {"kernel": kernel_init, "bias": bias_init}
        metadata = {"kernel": kernel_metadata, "bias": bias_metadata}
        shapes = shared.shapes_of(self, in_features)
        add_parameters(self, shapes, initializers, metadata, param_dtype, rngs)
        if not use_bias:
            self.bias = nnx.data(None)

    def _from_spconv(self, check: Checks, name: str, weight: Any) -> np.ndarray:
        window, features = shared.window_of(self), (self.in_features, self.out_features)
        return kernel_from_spconv(check, name, weight, window.taps, features, max(window.stride))


class SubMConv3d(VoxelConvolution):
    """spconv's submanifold convolution, whose result has the rows of its input.

    `kernel` is `(taps, in_features, out_features)`. The result has zeros on padding.

    Args:
        in_features: The channels of the input.
        out_features: The channels of the result.
        kernel_size: An odd int, or three for z, y and x.
        dilation: The distance between the taps, likewise.
        **options: `rngs`, and `use_bias`, which is True by default. As in `OctreeConv`, also
            `dtype`, `param_dtype`, `precision`, `kernel_init`, `bias_init`, `implementation`,
            `promote_dtype`, `kernel_metadata` and `bias_metadata`.

    Examples:
        >>> grid = jax_ops.voxels.Grid([[0, 1, 2, 3], [0, 1, 2, 4]], 8, 1)
        >>> jax_ops.nnx.SubMConv3d(4, 16, 3, rngs=nnx.Rngs(0))(jnp.ones((2, 4)), grid).shape
        (2, 16)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sizes,
        dilation: Sizes = 1,
        **options: Any,
    ) -> None:
        sizes = {"kernel_size": kernel_size, "dilation": dilation}
        super().__init__(in_features, out_features, sizes, **options)

    def __call__(self, x: ArrayLike, grid: Grid) -> jax.Array:
        """Convolves the features, and keeps their rows.

        Args:
            x: `(N, C)`, with a row for each of the grid's.
            grid: A `voxels.Grid`.
        """
        convolution, x = shared.prepare(self, x, read_parameters(self))
        return convolution.submanifold(x, grid)


class SparseConv3d(VoxelConvolution):
    """spconv's strided convolution, whose result has a row wherever the window holds a voxel.

    `kernel` is `(taps, in_features, out_features)`. The result has zeros on padding.

    Args:
        in_features: The channels of the input.
        out_features: The channels of the result.
        kernel_size: An int, or three for z, y and x.
        stride: The window's steps, likewise.
        padding: Empty cells round the grid, likewise.
        dilation: The distance between the taps, likewise.
        capacity: The rows of the result, with padding. It is needed under `jit`, and
            `plan_capacity` finds it. More voxels than that are an error.
        **options: As for `SubMConv3d`, such as `use_bias` and `rngs`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        capacity: int | None = None,
        **options: Any,
    ) -> None:
        sizes = {
            "kernel_size": kernel_size,
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
        }
        super().__init__(in_features, out_features, sizes, **options)
        self.capacity = capacity

    def __call__(self, x: ArrayLike, grid: Grid) -> tuple[jax.Array, Grid]:
        """Gives the features on a new grid, and that grid.

        Args:
            x: `(N, C)`, with a row for each of the grid's.
            grid: A `voxels.Grid`.
        """
        convolution, x = shared.prepare(self, x, read_parameters(self))
        return convolution.strided(x, grid, self.capacity)


class SparseInverseConv3d(VoxelConvolution):
    """spconv's inverse convolution, which goes back onto the grid that a strided one was given.

    `kernel` is `(taps, in_features, out_features)`. The result has zeros on padding.

    Args:
        in_features: The channels of the input.
        out_features: The channels of the result.
        kernel_size: An int, or three for z, y and x. All four sizes are the strided layer's.
        stride: Likewise.
        padding: Likewise.
        dilation: Likewise.
        **options: As for `SubMConv3d`, such as `use_bias` and `rngs`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        **options: Any,
    ) -> None:
        sizes = {
            "kernel_size": kernel_size,
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
        }
        super().__init__(in_features, out_features, sizes, **options)

    def __call__(self, x: ArrayLike, grid: Grid, onto: Grid) -> jax.Array:
        """Gives features on the rows of `onto`.

        Args:
            x: `(N, C)`, with a row for each of the grid's.
            grid: What a `SparseConv3d` of the same sizes gave.
            onto: The grid that it was given.
        """
        convolution, x = shared.prepare(self, x, read_parameters(self))
        return convolution.inverse(x, grid, onto)
