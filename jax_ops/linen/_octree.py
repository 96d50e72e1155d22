"""Convolutions and norms on an octree's features. The arguments are those in `jax_ops.nnx`."""

from collections.abc import Hashable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from jax_ops._layers import common
from jax_ops._layers import octree as shared
from jax_ops._layers.common import Initializer
from jax_ops.linen._parameters import declare
from jax_ops.octree import Octree


class _Convolution(nn.Module):
    out_features: int
    kernel_size: int | Sequence[int] = 3
    stride: int = 1
    nonempty: bool = False
    use_bias: bool = False
    groups: int = 1
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: jax.lax.PrecisionLike = None
    kernel_init: Initializer = common.lecun_normal
    bias_init: Initializer = common.zeros
    implementation: str = "auto"

    @nn.compact
    def __call__(self, x: ArrayLike, octree: Octree, depth: int) -> jax.Array:
        shapes = shared.conv_shapes(self, common.channels_of(type(self).__name__, "x", x))
        return shared.convolve(self, x, declare(self, shapes), octree, depth)


class OctreeConv(_Convolution):
    """`jax_ops.octree_conv` with its parameters."""

    _transposed: ClassVar[bool] = False


class OctreeDeconv(_Convolution):
    """`jax_ops.octree_deconv` with its parameters."""

    _transposed: ClassVar[bool] = True
    kernel_init: Initializer = shared.lecun_normal_transposed


class OctreeBatchNorm(nn.Module):
    """Flax's `BatchNorm` over the rows where `mask` is True. The others become 0."""

    use_running_average: bool | None = None
    momentum: float = 0.99
    epsilon: float = 1e-5
    axis_name: Hashable | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    scale_init: Initializer = common.ones
    bias_init: Initializer = common.zeros

    @nn.compact
    def __call__(
        self, x: ArrayLike, mask: ArrayLike, use_running_average: bool | None = None
    ) -> jax.Array:
        frozen = nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        channels = common.channels_of("OctreeBatchNorm", "x", x)
        params = declare(self, common.norm_shapes(channels))
        stored = {
            name: self.variable("batch_stats", name, fill, channels, jnp.float32)
            for name, fill in (("mean", jnp.zeros), ("var", jnp.ones))
        }
        # In `init` the named axis may not exist yet.
        train = not frozen and not self.is_initializing()
        running = {name: variable.value for name, variable in stored.items()}
        y, updated = shared.batch_norm(self, x, mask, params, running, train)
        if train:
            for name, variable in stored.items():
                variable.value = updated[name]
        return y


class OctreeGroupNorm(nn.Module):
    """Normalises each group of adjacent channels over the real rows of each cloud."""

    num_groups: int
    nonempty: bool = False
    epsilon: float = 1e-5
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    scale_init: Initializer = common.ones
    bias_init: Initializer = common.zeros

    @nn.compact
    def __call__(self, x: ArrayLike, octree: Octree, depth: int) -> jax.Array:
        params = declare(self, common.norm_shapes(common.channels_of("OctreeGroupNorm", "x", x)))
        return shared.group_norm(self, x, params, octree, depth)
