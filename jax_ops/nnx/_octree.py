"""Convolutions and norms on an octree's features."""

from collections.abc import Hashable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_ops._checks import Checks
from jax_ops._group_norm import parse_groups
from jax_ops._layers import common
from jax_ops._layers import octree as shared
from jax_ops._layers.common import Initializer
from jax_ops.nnx._parameters import add_parameters, read_parameters
from jax_ops.octree import Octree


class _Convolution(nnx.Module):
    _transposed: ClassVar[bool]
    _torch_names: ClassVar = {"kernel": "weights"}
    _torch_axes: ClassVar = {"kernel": (0, 1, 2)}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int] = 3,
        stride: int = 1,
        *,
        nonempty: bool = False,
        use_bias: bool = False,
        groups: int = 1,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: Initializer | None = None,
        bias_init: Initializer = common.zeros,
        implementation: str = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.out_features, self.groups = in_features, out_features, groups
        self.kernel_size = Checks(type(self).__name__).integers("kernel_size", kernel_size, 3, 1, 3)
        self.stride, self.nonempty, self.use_bias = stride, nonempty, use_bias
        self.dtype, self.precision, self.implementation = dtype, precision, implementation
        default = shared.lecun_normal_transposed if self._transposed else common.lecun_normal
        initializers = {"kernel": kernel_init or default, "bias": bias_init}
        add_parameters(self, shared.conv_shapes(self, in_features), initializers, param_dtype, rngs)

    def __call__(self, x: ArrayLike, octree: Octree, depth: int) -> jax.Array:
        return shared.convolve(self, x, read_parameters(self), octree, depth)


class OctreeConv(_Convolution):
    """`jax_ops.octree_conv` with its `kernel`, `(K, in_features / groups, out_features)`."""

    _transposed = False


class OctreeDeconv(_Convolution):
    """`jax_ops.octree_deconv` with its `kernel`, `(K, out_features / groups, in_features)`."""

    _transposed = True


class OctreeBatchNorm(nnx.Module):
    """Flax's `BatchNorm` over the rows where `mask` is True. The others are ignored, and become 0.

    Over `axis_name`, every real row counts alike, however many each device has.
    """

    def __init__(
        self,
        num_features: int,
        *,
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        axis_name: Hashable | None = None,
        use_running_average: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        scale_init: Initializer = common.ones,
        bias_init: Initializer = common.zeros,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.num_features = Checks("OctreeBatchNorm").integer("num_features", num_features, 1)
        self.momentum, self.epsilon, self.axis_name = momentum, epsilon, axis_name
        self.use_running_average, self.dtype = use_running_average, dtype
        initializers = {"scale": scale_init, "bias": bias_init}
        add_parameters(self, common.norm_shapes(num_features), initializers, param_dtype, rngs)
        self.mean = nnx.BatchStat(jnp.zeros(num_features, jnp.float32))
        self.var = nnx.BatchStat(jnp.ones(num_features, jnp.float32))

    def __call__(
        self, x: ArrayLike, mask: ArrayLike, *, use_running_average: bool | None = None
    ) -> jax.Array:
        frozen = self.use_running_average if use_running_average is None else use_running_average
        running = {"mean": self.mean[...], "var": self.var[...]}
        y, updated = shared.batch_norm(self, x, mask, read_parameters(self), running, not frozen)
        if not frozen:
            self.mean[...], self.var[...] = updated["mean"], updated["var"]
        return y

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`."""
        if use_running_average is not None:
            self.use_running_average = use_running_average


class OctreeGroupNorm(nnx.Module):
    """Normalises each group of adjacent channels over the real rows of each cloud."""

    _torch_names: ClassVar = {"scale": "weights"}
    _torch_axes: ClassVar = {"scale": (None, 0), "bias": (None, 0)}

    def __init__(
        self,
        num_features: int,
        num_groups: int,
        *,
        nonempty: bool = False,
        epsilon: float = 1e-5,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        scale_init: Initializer = common.ones,
        bias_init: Initializer = common.zeros,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check = Checks("OctreeGroupNorm")
        self.num_features = check.integer("num_features", num_features, 1)
        self.num_groups = parse_groups(check, num_groups, num_features)
        self.nonempty, self.epsilon, self.dtype = nonempty, epsilon, dtype
        initializers = {"scale": scale_init, "bias": bias_init}
        add_parameters(self, common.norm_shapes(num_features), initializers, param_dtype, rngs)

    def __call__(self, x: ArrayLike, octree: Octree, depth: int) -> jax.Array:
        return shared.group_norm(self, x, read_parameters(self), octree, depth)
