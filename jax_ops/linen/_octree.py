"""Convolutions and norms on an octree's features. The arguments are those in `jax_ops.nnx`."""

from collections.abc import Hashable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from jax_ops._core.checks import Implementation
from jax_ops._flax import common
from jax_ops._flax import octree as shared
from jax_ops._flax.common import Initializer, PromoteDtype
from jax_ops.linen._parameters import declare
from jax_ops.octree import Octree


class _Convolution(nn.Module):
    _transposed: ClassVar[bool]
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
    implementation: Implementation = "auto"
    promote_dtype: PromoteDtype | None = None

    @nn.compact
    def __call__(self, x: ArrayLike, octree: Octree, depth: int) -> jax.Array:
        """Convolves the features of one depth.

        Args:
            x: `(octree.num_rows(depth, nonempty), C)`.
            octree: From `build_octree`.
            depth: The depth of `x`. It is static under `jit`.

        Returns:
            `(rows, out_features)`, with zeros on padding.
        """
        shapes = shared.conv_shapes(self, common.channels_of(type(self).__name__, "x", x))
        return shared.convolve(self, x, declare(self, shapes), octree, depth)


class OctreeConv(_Convolution):
    """A convolution on one depth of an octree: `jax_ops.octree_conv` with its parameters.

    `kernel` is `(K, in_features / groups, out_features)`, where K is the kernel's volume.

    Attributes:
        out_features: The channels of the result.
        kernel_size: The x, y and z extents, each 1, 2, 3, 5 or 7, or one int for all.
        stride: 1, or 2 for a result at `depth - 1`.
        nonempty: Whether features have rows for the non-empty nodes only.
        use_bias: Whether to add a `bias`, `(out_features,)`.
        groups: The number of independent convolutions on adjacent channels.
        dtype: The dtype of the computation. By default, that of the input and the parameters
            together.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax.dot`. On a GPU, float32 uses TF32 by default.
        kernel_init: The initialiser of `kernel`. The default is LeCun's normal.
        bias_init: The initialiser of `bias`.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
        promote_dtype: Casts the input and the parameters to `dtype`, as in Flax. By default
            only the input is cast, since the kernels take wider parameters as they are.
    """

    _transposed: ClassVar[bool] = False


class OctreeDeconv(_Convolution):
    """The adjoint of `OctreeConv`: `jax_ops.octree_deconv` with its parameters.

    `kernel` is `(K, out_features / groups, in_features)`, where K is the kernel's volume.

    Attributes:
        out_features: The channels of the result.
        kernel_size: The x, y and z extents, each 1, 2, 3, 5 or 7, or one int for all.
        stride: 1, or 2 for a result at `depth + 1`.
        nonempty: Whether features have rows for the non-empty nodes only.
        use_bias: Whether to add a `bias`, `(out_features,)`.
        groups: The number of independent convolutions on adjacent channels.
        dtype: The dtype of the computation. By default, that of the input and the parameters
            together.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax.dot`. On a GPU, float32 uses TF32 by default.
        kernel_init: The initialiser of `kernel`. The default is LeCun's normal.
        bias_init: The initialiser of `bias`.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
        promote_dtype: Casts the input and the parameters to `dtype`, as in Flax. By default
            only the input is cast, since the kernels take wider parameters as they are.
    """

    _transposed: ClassVar[bool] = True
    kernel_init: Initializer = shared.lecun_normal_transposed


class OctreeBatchNorm(nn.Module):
    """Flax's `BatchNorm` over the rows where `mask` is True. The others are ignored, and get 0.

    It gives `(x - mean) / sqrt(var + epsilon) * scale + bias`, where each of the four is `(C,)`.
    The running statistics pass over a channel that is not finite in a batch.

    Attributes:
        momentum: The share of the running statistics that a batch leaves. It is 1 minus
            torch's, and the default is ocnn's.
        epsilon: Added to the variance.
        axis_name: A mapped axis to take the statistics over. Every real row counts alike,
            however many each member has.
        use_running_average: True in evaluation, where the stored statistics are used and kept.
        dtype: The dtype of the computation. By default, that of the input and the parameters
            together.
        param_dtype: The dtype of the parameters.
        scale_init: The initialiser of `scale`.
        bias_init: The initialiser of `bias`.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
        promote_dtype: Casts the input and the parameters to `dtype`, as in Flax. By default
            only the input is cast, since the kernels take wider parameters as they are.
    """

    use_running_average: bool | None = None
    momentum: float = 0.9
    epsilon: float = 1e-5
    axis_name: Hashable | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    scale_init: Initializer = common.ones
    bias_init: Initializer = common.zeros
    promote_dtype: PromoteDtype | None = None
    implementation: Implementation = "auto"

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        mask: ArrayLike,
        use_running_average: bool | None = None,
        *,
        residual: ArrayLike | None = None,
        relu: bool = False,
    ) -> jax.Array:
        """Normalises the real rows and, in training, updates the running statistics.

        Args:
            x: `(..., C)`.
            mask: Bool, in the shape of `x` without its channels, such as `octree.mask(depth)`.
            use_running_average: For this call.
            residual: Added after the norm, in the shape of `x`.
            relu: Whether a ReLU comes last. One kernel computes `relu(norm(x) + residual)`.

        Returns:
            An array in the shape of `x`.
        """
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
        y, updated = shared.batch_norm(self, x, mask, params, running, train, residual, relu)
        if train:
            for name, variable in stored.items():
                variable.value = updated[name]
        return y


class OctreeGroupNorm(nn.Module):
    """Normalises each group of adjacent channels over the real rows of each cloud.

    The result is then multiplied by `scale` and shifted by `bias`, each `(C,)`.

    Attributes:
        num_groups: The number of groups of adjacent channels. It must divide the channels.
        nonempty: Whether features have rows for the non-empty nodes only.
        epsilon: Added to the variance.
        dtype: The dtype of the computation. By default, that of the input and the parameters
            together.
        param_dtype: The dtype of the parameters.
        scale_init: The initialiser of `scale`.
        bias_init: The initialiser of `bias`.
        promote_dtype: Casts the input and the parameters to `dtype`, as in Flax. By default
            only the input is cast, since the kernels take wider parameters as they are.
    """

    num_groups: int
    nonempty: bool = False
    epsilon: float = 1e-5
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    scale_init: Initializer = common.ones
    bias_init: Initializer = common.zeros
    promote_dtype: PromoteDtype | None = None

    @nn.compact
    def __call__(self, x: ArrayLike, octree: Octree, depth: int) -> jax.Array:
        """Normalises each cloud's features.

        Args:
            x: `(octree.num_rows(depth, nonempty), C)`.
            octree: From `build_octree`.
            depth: The depth of `x`. It is static under `jit`.

        Returns:
            An array in the shape of `x`, with zeros on padding.
        """
        params = declare(self, common.norm_shapes(common.channels_of("OctreeGroupNorm", "x", x)))
        return shared.group_norm(self, x, params, octree, depth)
