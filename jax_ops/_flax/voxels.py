"""What the layers on voxel grids compute, for both NNX and Linen."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax

from jax_ops._core.checks import Checks, Implementation
from jax_ops._flax import common
from jax_ops.voxels._convolutions import Convolution
from jax_ops.voxels._geometry import Sizes, Window
from jax_ops.voxels._tables import require_odd


class Config(common.Promoting, Protocol):
    out_features: int
    kernel_size: Sizes
    dilation: Sizes
    use_bias: bool
    precision: jax.lax.PrecisionLike
    implementation: Implementation


def window_of(layer: Config) -> Window:
    """A submanifold layer has neither a stride nor a padding."""
    check = Checks(type(layer).__name__)
    stride, padding = getattr(layer, "stride", 1), getattr(layer, "padding", None)
    window = Window.parse(check, layer.kernel_size, stride, padding, layer.dilation)
    if not hasattr(layer, "stride"):
        require_odd(check, window)
    return window


def shapes_of(layer: Config, in_features: int) -> common.Shapes:
    check = Checks(type(layer).__name__)
    first = check.integer("in_features", in_features, 1)
    last = check.integer("out_features", layer.out_features, 1)
    kernel = window_of(layer).volume, first, last
    return {"kernel": kernel, "bias": (last,)} if layer.use_bias else {"kernel": kernel}


def prepare(layer: Config, x: Any, params: Mapping[str, jax.Array]) -> tuple[Convolution, Any]:
    """The convolution, and its input in the dtype of the computation."""
    check = Checks(type(layer).__name__)
    x, params = common.promote(layer, check.floats("x", x), params)
    options = check.precision(layer.precision), check.implementation(layer.implementation)
    return Convolution(check, window_of(layer), params["kernel"], params.get("bias"), *options), x
