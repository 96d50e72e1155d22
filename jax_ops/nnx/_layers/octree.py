"""Convolutions and norms on an octree's features."""

from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_ops._core.checks import Checks, Implementation
from jax_ops._flax import common
from jax_ops._flax import octree as shared
from jax_ops._flax.common import Initializer, PromoteDtype
from jax_ops._ops.group_norm.op import parse_groups
from jax_ops._stored import layers as stored_layers
from jax_ops.nnx._layers.parameters import Metadata, add_parameters, read_parameters
from jax_ops.nnx._layers.voxels import kernel_from_spconv
from jax_ops.octree import Octree
from jax_ops.octree._tree.tables import parse_kernel
from jax_ops.octree._tree.tree import parse_octree


@stored_layers.with_later_options
class _Convolution(nnx.Module):
    kernel: nnx.Param[jax.Array]
    bias: nnx.Param[jax.Array] | None
    _transposed: ClassVar[bool]
    _torch_names: ClassVar = {"kernel": "weights"}
    _torch_axes: ClassVar = {"kernel": (0, 1, 2)}

    _has_spconv_weights = False  # `load_torch_state` sets it.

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
        implementation: Implementation = "auto",
        promote_dtype: PromoteDtype | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Metadata = None,
        bias_metadata: Metadata = None,
    ) -> None:
        self.in_features, self.out_features, self.groups = in_features, out_features, groups
        self.kernel_size = parse_kernel(Checks(type(self).__name__), kernel_size, stride)[0]
        self.stride, self.nonempty, self.use_bias = stride, nonempty, use_bias
        self.dtype, self.precision, self.implementation = dtype, precision, implementation
        self.promote_dtype = promote_dtype
        default = shared.lecun_normal_transposed if self._transposed else common.lecun_normal
        initializers = {"kernel": kernel_init or default, "bias": bias_init}
        metadata = {"kernel": kernel_metadata, "bias": bias_metadata}
        shapes = shared.conv_shapes(self, in_features)
        add_parameters(self, shapes, initializers, metadata, param_dtype, rngs)
        if not use_bias:
            self.bias = nnx.data(None)

    def __call__(self, x: ArrayLike, octree: Octree, depth: int) -> jax.Array:
        """Convolves the features of one depth.

        Args:
            x: `(octree.num_rows(depth, nonempty), C)`.
            octree: From `build_octree`.
            depth: The depth of `x`. It is static under `jit`.

        Returns:
            `(rows, out_features)`, with zeros on padding.
        """
        if self._has_spconv_weights:
            self._refuse_full_depths(octree, depth)
        return shared.convolve(self, x, read_parameters(self), octree, depth)

    def _refuse_full_depths(self, octree: Octree, depth: int) -> None:
        """Above the full depth, empty cells have rows too, which they never have in spconv."""
        check = Checks(type(self).__name__)
        full_depth = parse_octree(check, "octree", octree).full_depth
        depth = check.integer("depth", depth, 0, octree.depth)
        coarsest = depth if self._transposed else max(depth + 1 - self.stride, 0)
        if coarsest < full_depth:
            expected = (
                f"have no rows for empty cells at depth {coarsest}, since the weights are "
                "spconv's (build it with full_depth=0)"
            )
            check.refuse("octree", expected, f"one with full_depth={full_depth}")

    def _from_spconv(self, check: Checks, name: str, weight: Any) -> np.ndarray:
        """`kernel`, from the `(out_features, *extents, in_features)` of spconv."""
        self._check_spconv_has_it(check, name)
        features = self.in_features, self.out_features
        taps = kernel_from_spconv(check, name, weight, self.kernel_size, features, self.stride)
        return taps.swapaxes(1, 2) if self._transposed else taps

    def _check_spconv_has_it(self, check: Checks, name: str) -> None:
        """Refuses a layer whose weight fits, but which computes what no layer of spconv does."""
        if self.groups != 1:
            check.refuse(
                name, "be for a layer without groups, as in spconv", f"{self.groups} groups"
            )
        if not self.nonempty:
            expected = "be for a layer with nonempty=True, since spconv has no rows for empty cells"
            check.refuse(name, expected, "one with nonempty=False")
        if self.stride == 2:
            # With any other extents, spconv's coarse voxels are not the parents of its fine ones.
            has_equal = self.kernel_size == (2, 2, 2)
        elif self._transposed:
            has_equal = self.kernel_size == (1, 1, 1)
        else:
            has_equal = 2 not in self.kernel_size
        if not has_equal:
            expected = (
                "be for a layer that computes what spconv's does: an OctreeConv with odd extents "
                "and stride 1, or an OctreeConv or OctreeDeconv with extents 2 and stride 2 "
                "(for any other, take the layers on a voxels.Grid)"
            )
            layer = f"an {type(self).__name__} with extents {self.kernel_size}"
            check.refuse(name, expected, f"{layer} and stride {self.stride}")


class OctreeConv(_Convolution):
    """A convolution on one depth of an octree: `jax_ops.octree_conv` with its parameters.

    `kernel` is `(K, in_features / groups, out_features)`, where K is the kernel's volume.

    Args:
        in_features: The channels of the input.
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
        rngs: The keys for the initialisers.
        kernel_metadata: Keywords for the `nnx.Param` of `kernel`, such as its sharding.
        bias_metadata: Keywords for the `nnx.Param` of `bias`.

    Examples:
        >>> tree = jax_ops.build_octree([[0.1, 0.2, 0.3], [0.9, 0.9, 0.9]], depth=3)
        >>> layer = jax_ops.nnx.OctreeConv(3, 16, nonempty=True, rngs=nnx.Rngs(0))
        >>> layer(tree.input_features("L", nonempty=True), tree, 3).shape, layer.bias
        ((2, 16), None)
    """

    _transposed = False


class OctreeDeconv(_Convolution):
    """The adjoint of `OctreeConv`: `jax_ops.octree_deconv` with its parameters.

    `kernel` is `(K, out_features / groups, in_features)`, where K is the kernel's volume.

    Args:
        in_features: The channels of the input.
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
        rngs: The keys for the initialisers.
        kernel_metadata: Keywords for the `nnx.Param` of `kernel`, such as its sharding.
        bias_metadata: Keywords for the `nnx.Param` of `bias`.
    """

    _transposed = True


@stored_layers.with_later_options
class OctreeBatchNorm(nnx.Module):
    """Flax's `BatchNorm` over the rows where `mask` is True. The others are ignored, and get 0.

    It gives `(x - mean) / sqrt(var + epsilon) * scale + bias`, where each of the four is `(C,)`.
    The running statistics pass over a channel that is not finite in a batch.

    Args:
        num_features: The channels of the input.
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
        rngs: The keys for the initialisers, if they are random.
        scale_metadata: Keywords for the `nnx.Param` of `scale`, such as its sharding.
        bias_metadata: Keywords for the `nnx.Param` of `bias`.
    """

    def __init__(
        self,
        num_features: int,
        *,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        axis_name: Hashable | None = None,
        use_running_average: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        scale_init: Initializer = common.ones,
        bias_init: Initializer = common.zeros,
        implementation: Implementation = "auto",
        promote_dtype: PromoteDtype | None = None,
        rngs: nnx.Rngs | None = None,
        scale_metadata: Metadata = None,
        bias_metadata: Metadata = None,
    ) -> None:
        self.num_features = Checks("OctreeBatchNorm").integer("num_features", num_features, 1)
        self.momentum, self.epsilon, self.axis_name = momentum, epsilon, axis_name
        self.use_running_average, self.dtype = use_running_average, dtype
        self.promote_dtype, self.implementation = promote_dtype, implementation
        initializers = {"scale": scale_init, "bias": bias_init}
        metadata = {"scale": scale_metadata, "bias": bias_metadata}
        shapes = common.norm_shapes(num_features)
        add_parameters(self, shapes, initializers, metadata, param_dtype, rngs)
        self.mean = nnx.BatchStat(jnp.zeros(num_features, jnp.float32))
        self.var = nnx.BatchStat(jnp.ones(num_features, jnp.float32))

    def __call__(
        self,
        x: ArrayLike,
        mask: ArrayLike,
        *,
        use_running_average: bool | None = None,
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
        frozen = self.use_running_average if use_running_average is None else use_running_average
        running = {"mean": self.mean[...], "var": self.var[...]}
        params = read_parameters(self)
        y, updated = shared.batch_norm(self, x, mask, params, running, not frozen, residual, relu)
        if not frozen:
            self.mean[...], self.var[...] = updated["mean"], updated["var"]
        return y

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`."""
        if use_running_average is not None:
            self.use_running_average = use_running_average


@stored_layers.with_later_options
class OctreeGroupNorm(nnx.Module):
    """Normalises each group of adjacent channels over the real rows of each cloud.

    The result is then multiplied by `scale` and shifted by `bias`, each `(C,)`.

    Args:
        num_features: The channels of the input.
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
        rngs: The keys for the initialisers, if they are random.
        scale_metadata: Keywords for the `nnx.Param` of `scale`, such as its sharding.
        bias_metadata: Keywords for the `nnx.Param` of `bias`.
    """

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
        promote_dtype: PromoteDtype | None = None,
        rngs: nnx.Rngs | None = None,
        scale_metadata: Metadata = None,
        bias_metadata: Metadata = None,
    ) -> None:
        check = Checks("OctreeGroupNorm")
        self.num_features = check.integer("num_features", num_features, 1)
        self.num_groups = parse_groups(check, num_groups, num_features)
        self.nonempty, self.epsilon, self.dtype = nonempty, epsilon, dtype
        self.promote_dtype = promote_dtype
        initializers = {"scale": scale_init, "bias": bias_init}
        metadata = {"scale": scale_metadata, "bias": bias_metadata}
        shapes = common.norm_shapes(num_features)
        add_parameters(self, shapes, initializers, metadata, param_dtype, rngs)

    def __call__(self, x: ArrayLike, octree: Octree, depth: int) -> jax.Array:
        """Normalises each cloud's features.

        Args:
            x: `(octree.num_rows(depth, nonempty), C)`.
            octree: From `build_octree`.
            depth: The depth of `x`. It is static under `jit`.

        Returns:
            An array in the shape of `x`, with zeros on padding.
        """
        return shared.group_norm(self, x, read_parameters(self), octree, depth)
