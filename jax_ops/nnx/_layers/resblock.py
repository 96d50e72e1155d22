"""The residual block as a layer."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_ops._core.checks import Checks, Implementation
from jax_ops._flax import common, resblock
from jax_ops._flax.common import Initializer, PromoteDtype
from jax_ops._ops.dropout.op import parse_rate
from jax_ops._ops.resblock.op import TimeEmbeddingNorm
from jax_ops._stored import layers as stored_layers
from jax_ops.nnx._layers.dropout import Dropout
from jax_ops.nnx._layers.parameters import Metadata, Parameters, add_parameters


@stored_layers.with_later_options
class ResBlock(nnx.Module):
    """diffusers' `ResnetBlock2D`: `jax_ops.resblock` with its `params`.

    It applies GroupNorm, SiLU and a 3x3 convolution twice, and adds its input, through a 1x1
    convolution if the widths differ. A time embedding is added after the first convolution.

    Args:
        in_features: The channels of the input.
        out_features: The channels of the result.
        epsilon: Of both norms. Stable Diffusion's UNet uses 1e-5, and its VAE 1e-6.
        temb_features: The width of the time embedding, or None for a block without one.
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
        deterministic: True in evaluation, where nothing is dropped. None leaves it to the call.
        rng_collection: The name of the dropout's stream of keys.
        rngs: The keys for the initialisers, and for dropout.
        kernel_metadata: Keywords for the `nnx.Param` of each convolution's kernel, such as its
            sharding.
        time_kernel_metadata: The same for the time projection's.
        scale_metadata: The same for each norm's `scale`.
        bias_metadata: The same for each `bias`.

    Examples:
        >>> block = jax_ops.nnx.ResBlock(32, 64, epsilon=1e-5, temb_features=8, rngs=nnx.Rngs(0))
        >>> block(jnp.ones((2, 4, 4, 32)), jnp.ones((2, 8))).shape
        (2, 4, 4, 64)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        epsilon: float,
        temb_features: int | None = None,
        num_groups: int = 32,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: Initializer = common.lecun_normal,
        time_kernel_init: Initializer = common.lecun_normal,
        scale_init: Initializer = common.ones,
        bias_init: Initializer = common.zeros,
        implementation: Implementation = "auto",
        promote_dtype: PromoteDtype | None = None,
        time_embedding_norm: TimeEmbeddingNorm = "default",
        output_scale_factor: float = 1.0,
        dropout_rate: float = 0.0,
        use_bias: bool = True,
        use_shortcut: bool = False,
        use_shortcut_bias: bool | None = None,
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: nnx.Rngs,
        kernel_metadata: Metadata = None,
        time_kernel_metadata: Metadata = None,
        scale_metadata: Metadata = None,
        bias_metadata: Metadata = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.temb_features, self.num_groups, self.epsilon = temb_features, num_groups, epsilon
        self.dtype, self.precision, self.implementation = dtype, precision, implementation
        self.promote_dtype = promote_dtype
        self.time_embedding_norm, self.output_scale_factor = (
            time_embedding_norm,
            output_scale_factor,
        )
        parse_rate(Checks("ResBlock"), dropout_rate, "dropout_rate")
        self.use_bias = use_bias
        self.use_shortcut, self.use_shortcut_bias = use_shortcut, use_shortcut_bias
        for name, shapes in resblock.shapes(self, in_features, temb_features).items():
            initializers = {"kernel": kernel_init, "scale": scale_init, "bias": bias_init}
            metadata = {"kernel": kernel_metadata, "scale": scale_metadata, "bias": bias_metadata}
            if name == "time_emb_proj":
                initializers["kernel"], metadata["kernel"] = time_kernel_init, time_kernel_metadata
            layer = Parameters()
            add_parameters(layer, shapes, initializers, metadata, param_dtype, rngs)
            if "bias" not in shapes:
                layer.bias = nnx.data(None)
            setattr(self, name, layer)
        if dropout_rate > 0:
            # It holds the rate, the mode and the keys. The block's kernels do its work.
            self.dropout = Dropout(
                dropout_rate, deterministic=deterministic, rng_collection=rng_collection, rngs=rngs
            )

    @property
    def dropout_rate(self) -> float:
        """The rate of the sublayer `dropout`, or 0 if the block was built without one."""
        return self.dropout.rate if hasattr(self, "dropout") else 0.0

    def __call__(
        self,
        x: ArrayLike,
        temb: ArrayLike | None = None,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | jax.Array | None = None,
    ) -> jax.Array:
        """Applies the block.

        Args:
            x: `(N, H, W, in_features)`.
            temb: `(N, T)`, the time embedding.
            deterministic: Overrides the mode that `.train()` and `.eval()` set for the dropout.
            rngs: Keys, or one key, for the dropout in place of the layer's.

        Returns:
            `(N, H, W, out_features)`.
        """
        drops = self.dropout_rate > 0 and not self.dropout._is_deterministic(deterministic)
        key = self.dropout._next_key(rngs) if drops else None
        layers = {name: own for name, own in vars(self).items() if isinstance(own, Parameters)}
        params = {name: layer.read() for name, layer in layers.items()}
        hooks = {name: hook for name, own in layers.items() if (hook := own.input_hook) is not None}
        return resblock.apply(self, x, params, temb, key, hooks)
