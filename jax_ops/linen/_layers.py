"""Pooling, dropout, the fused norm and the residual block."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

import jax_ops
from jax_ops._layers import common
from jax_ops._layers.common import Initializer
from jax_ops.linen._parameters import Parameters, declare


class PrRoIPool(nn.Module):
    """`jax_ops.prroi_pool` as a layer, without parameters."""

    output_size: int | Sequence[int]
    spatial_scale: float = 1.0
    layout: str = "NHWC"
    implementation: str = "auto"

    def __call__(self, x: ArrayLike, rois: ArrayLike) -> jax.Array:
        options = common.options_of(self, "spatial_scale", "layout", "implementation")
        return jax_ops.prroi_pool(x, rois, self.output_size, **options)


class Dropout(nn.Dropout):
    """Flax's `Dropout` on `jax_ops.dropout`. It uses the same keys, and draws other masks."""

    mode: str = "upscale_in_train"
    implementation: str = "auto"

    @nn.compact
    def __call__(
        self, inputs: ArrayLike, deterministic: bool | None = None, rng: jax.Array | None = None
    ) -> jax.Array:
        def next_key() -> jax.Array:
            return self.make_rng(self.rng_collection) if rng is None else rng

        deterministic = nn.merge_param("deterministic", self.deterministic, deterministic)
        return common.drop(self, inputs, deterministic, next_key)


class GroupNormSiLU(nn.Module):
    """`jax_ops.group_norm_silu` with the parameters of Flax's `GroupNorm`, `scale` and `bias`."""

    num_groups: int = 32
    epsilon: float = 1e-5
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    scale_init: Initializer = common.ones
    bias_init: Initializer = common.zeros
    implementation: str = "auto"

    @nn.compact
    def __call__(self, x: ArrayLike, shift: ArrayLike | None = None) -> jax.Array:
        params = declare(self, common.norm_shapes(common.channels_of("GroupNormSiLU", "x", x)))
        return common.group_norm_silu(self, x, params, shift)


class ResBlock(nn.Module):
    """`jax_ops.resblock` with its `params`. The kernels are 3x3, and the shortcut's is 1x1.

    It has a time projection if `init` is given a `temb`.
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
    implementation: str = "auto"

    @nn.compact
    def __call__(self, x: ArrayLike, temb: ArrayLike | None = None) -> jax.Array:
        first = common.channels_of("ResBlock", "x", x)
        time = None if temb is None else common.channels_of("ResBlock", "temb", temb)
        layers = common.resblock_shapes(first, self.out_features, time, self.num_groups)
        params = {}
        for name, shapes in layers.items():
            kernel = self.time_kernel_init if name == "time_emb_proj" else self.kernel_init
            rest = self.scale_init, self.bias_init, self.param_dtype
            params[name] = Parameters(kernel, *rest, name=name)(shapes)
        return common.resblock(self, x, params, temb)
