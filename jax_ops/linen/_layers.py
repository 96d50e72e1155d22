"""Dropout, the fused norm and the residual block."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from jax_ops._core.checks import Implementation
from jax_ops._flax import common, resblock
from jax_ops._flax.common import Initializer, PromoteDtype
from jax_ops._ops.dropout.op import Mode
from jax_ops._ops.resblock.op import TimeEmbeddingNorm
from jax_ops.linen._parameters import Parameters, declare


class Dropout(nn.Dropout):
    """Sets random elements to zero: Flax's `Dropout` on `jax_ops.dropout`.

    It uses the same keys as Flax's, draws other masks, and saves none for the gradient.

    Attributes:
        rate: The probability of dropping, in [0, 1].
        broadcast_dims: The axes along which the mask is constant.
        deterministic: True in evaluation, where nothing is dropped. None leaves it to the call.
        rng_collection: The name of the stream of keys.
        mode: "upscale_in_train" divides kept elements by `1 - rate`. "downscale_in_infer"
            leaves them, and multiplies by `1 - rate` in evaluation.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
    """

    mode: Mode = "upscale_in_train"
    implementation: Implementation = "auto"

    @nn.compact
    def __call__(
        self, inputs: ArrayLike, deterministic: bool | None = None, rng: jax.Array | None = None
    ) -> jax.Array:
        """Drops elements, in training.

        Args:
            inputs: A floating-point array of any shape.
            deterministic: Give it here or to the layer, not both.
            rng: A key, in place of one from `make_rng`.

        Returns:
            An array in the shape of `inputs`.
        """

        def next_key() -> jax.Array:
            return self.make_rng(self.rng_collection) if rng is None else rng

        deterministic = nn.merge_param("deterministic", self.deterministic, deterministic)
        return common.drop(self, inputs, deterministic, next_key)


class GroupNormSiLU(nn.Module):
    """`silu(group_norm(x + shift) * scale + bias)`: `jax_ops.group_norm_silu` as a layer.

    Its parameters are those of Flax's `GroupNorm`: `scale` and `bias`, each `(C,)`.

    Attributes:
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
    """

    num_groups: int = 32
    epsilon: float = 1e-5
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    scale_init: Initializer = common.ones
    bias_init: Initializer = common.zeros
    implementation: Implementation = "auto"
    promote_dtype: PromoteDtype | None = None

    @nn.compact
    def __call__(self, x: ArrayLike, shift: ArrayLike | None = None) -> jax.Array:
        """Normalises each sample, and applies SiLU.

        Args:
            x: `(N, *spatial, C)`.
            shift: `(N, C)`, added at every position first.

        Returns:
            An array in the shape of `x`.
        """
        params = declare(self, common.norm_shapes(common.channels_of("GroupNormSiLU", "x", x)))
        return common.group_norm_silu(self, x, params, shift)


class ResBlock(nn.Module):
    """diffusers' `ResnetBlock2D`: `jax_ops.resblock` with its `params`.

    It applies GroupNorm, SiLU and a 3x3 convolution twice, and adds its input, through a 1x1
    convolution if the widths differ. A time embedding is added after the first convolution.

    Attributes:
        out_features: The channels of the result.
        epsilon: Of both norms. Stable Diffusion's UNet uses 1e-5, and its VAE 1e-6.
        num_groups: Of both norms.
        dtype: The dtype of the computation. By default, that of the input and the parameters
            together.
        param_dtype: The dtype of the parameters.
        precision: Of the convolutions, as in `jax.lax`.
        kernel_init: The initialiser of the convolutions' kernels.
        time_kernel_init: The initialiser of the time projection's kernel.
        scale_init: The initialiser of `scale`.
        bias_init: The initialiser of `bias`.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
        promote_dtype: Casts the input and the parameters to `dtype`, as in Flax. By default
            only the input is cast, since the kernels take wider parameters as they are.
        time_embedding_norm: "default" adds the projected embedding. With "scale_shift" it
            scales and shifts the second norm's result.
        output_scale_factor: The result is divided by it.
        dropout_rate: Of a dropout after the second SiLU, in training.
        use_bias: Whether the convolutions have biases.
        use_shortcut: Whether the input goes through a 1x1 convolution at equal widths too.
        use_shortcut_bias: Whether that convolution has a bias. None follows `use_bias`.
        deterministic: True in evaluation. With dropout, give it here or to the call.
        rng_collection: The name of the dropout's stream of keys.

    Examples:
        >>> block, x = jax_ops.linen.ResBlock(64, epsilon=1e-5), jnp.ones((2, 4, 4, 32))
        >>> block.apply(block.init(jax.random.key(0), x), x).shape
        (2, 4, 4, 64)
    """

    out_features: int
    epsilon: float
    num_groups: int = 32
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: jax.lax.PrecisionLike = None
    kernel_init: Initializer = common.lecun_normal
    time_kernel_init: Initializer = common.lecun_normal
    scale_init: Initializer = common.ones
    bias_init: Initializer = common.zeros
    implementation: Implementation = "auto"
    promote_dtype: PromoteDtype | None = None
    time_embedding_norm: TimeEmbeddingNorm = "default"
    output_scale_factor: float = 1.0
    dropout_rate: float = 0.0
    use_bias: bool = True
    use_shortcut: bool = False
    use_shortcut_bias: bool | None = None
    deterministic: bool | None = None
    rng_collection: str = "dropout"

    @nn.compact
    def __call__(
        self, x: ArrayLike, temb: ArrayLike | None = None, deterministic: bool | None = None
    ) -> jax.Array:
        """Applies the block.

        Args:
            x: `(N, H, W, in_features)`.
            temb: `(N, T)`, the time embedding. The block has a projection if `init` is given one.
            deterministic: With dropout, give it here or to the layer, not both.

        Returns:
            `(N, H, W, out_features)`.
        """
        first = common.channels_of("ResBlock", "x", x)
        time = None if temb is None else common.channels_of("ResBlock", "temb", temb)
        params = {}
        for name, shapes in resblock.shapes(self, first, time).items():
            kernel = self.time_kernel_init if name == "time_emb_proj" else self.kernel_init
            rest = self.scale_init, self.bias_init, self.param_dtype
            params[name] = Parameters(kernel, *rest, name=name)(shapes)
        drops = self.dropout_rate > 0 and not nn.merge_param(
            "deterministic", self.deterministic, deterministic
        )
        key = self.make_rng(self.rng_collection) if drops else None
        return resblock.apply(self, x, params, temb, key)
