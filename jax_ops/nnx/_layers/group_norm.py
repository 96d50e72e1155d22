"""GroupNorm + SiLU as a layer."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_ops._core.checks import Checks, Implementation
from jax_ops._flax import common
from jax_ops._flax.common import Initializer, PromoteDtype
from jax_ops._ops.group_norm.op import parse_groups
from jax_ops._stored import layers as stored_layers
from jax_ops.nnx._layers.parameters import Metadata, add_parameters, read_parameters


@stored_layers.with_later_options
class GroupNormSiLU(nnx.Module):
    """`silu(group_norm(x + shift) * scale + bias)`: `jax_ops.group_norm_silu` as a layer.

    Its parameters are those of Flax's `GroupNorm`: `scale` and `bias`, each `(C,)`.

    Args:
        num_features: The channels of the input.
        num_groups: The number of groups of adjacent channels. It must divide the channels.
        epsilon: Added to the variance.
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

    Examples:
        >>> jax_ops.nnx.GroupNormSiLU(64)(jnp.ones((2, 8, 8, 64))).shape
        (2, 8, 8, 64)
    """

    def __init__(
        self,
        num_features: int,
        num_groups: int = 32,
        *,
        epsilon: float = 1e-5,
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
        check = Checks("GroupNormSiLU")
        self.num_features = check.integer("num_features", num_features, 1)
        self.num_groups = parse_groups(check, num_groups, num_features)
        self.epsilon, self.dtype, self.implementation = epsilon, dtype, implementation
        self.promote_dtype = promote_dtype
        initializers = {"scale": scale_init, "bias": bias_init}
        metadata = {"scale": scale_metadata, "bias": bias_metadata}
        shapes = common.norm_shapes(num_features)
        add_parameters(self, shapes, initializers, metadata, param_dtype, rngs)

    def __call__(self, x: ArrayLike, shift: ArrayLike | None = None) -> jax.Array:
        """Normalises each sample, and applies SiLU.

        Args:
            x: `(N, *spatial, C)`.
            shift: `(N, C)`, added at every position first.

        Returns:
            An array in the shape of `x`.
        """
        return common.group_norm_silu(self, x, read_parameters(self), shift)
