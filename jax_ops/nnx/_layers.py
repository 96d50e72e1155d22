"""Pooling, dropout, the fused norm and the residual block."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

import jax_ops
from jax_ops._checks import Checks
from jax_ops._dropout import MODES
from jax_ops._group_norm import parse_groups
from jax_ops._layers import common
from jax_ops._layers.common import Initializer
from jax_ops.nnx._parameters import Parameters, add_parameters, read_parameters


class PrRoIPool(nnx.Module):
    """`jax_ops.prroi_pool` as a layer, without parameters."""

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float = 1.0,
        *,
        layout: str = "NHWC",
        implementation: str = "auto",
    ) -> None:
        self.output_size = Checks("PrRoIPool").integers("output_size", output_size, 2, 1)
        self.spatial_scale, self.layout = spatial_scale, layout
        self.implementation = implementation

    def __call__(self, x: ArrayLike, rois: ArrayLike) -> jax.Array:
        options = {"layout": self.layout, "implementation": self.implementation}
        return jax_ops.prroi_pool(x, rois, self.output_size, self.spatial_scale, **options)


class Dropout(nnx.Dropout):
    """Flax's `Dropout` on `jax_ops.dropout`. It uses the same keys, and draws other masks."""

    def __init__(
        self,
        rate: float,
        *,
        broadcast_dims: Sequence[int] = (),
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        mode: str = "upscale_in_train",
        implementation: str = "auto",
    ) -> None:
        super().__init__(
            rate,
            broadcast_dims=tuple(broadcast_dims),
            deterministic=deterministic,
            rng_collection=rng_collection,
            rngs=rngs,
        )
        self.mode = Checks("Dropout").choice("mode", mode, MODES)
        self.implementation = implementation

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | jax.Array | None = None,
    ) -> jax.Array:
        check, where = Checks("Dropout"), "be given to the layer or to the call"
        deterministic = self.deterministic if deterministic is None else deterministic
        if deterministic is None:
            check.refuse("deterministic", where, None)

        def next_key() -> jax.Array:
            source = self.rngs if rngs is None else rngs
            if source is None:
                check.refuse("rngs", f"{where} in training", None)
            stream = source[self.rng_collection] if isinstance(source, nnx.Rngs) else source
            return stream() if isinstance(stream, nnx.RngStream) else stream

        return common.drop(self, inputs, deterministic, next_key)


class GroupNormSiLU(nnx.Module):
    """`jax_ops.group_norm_silu` with the parameters of Flax's `GroupNorm`, `scale` and `bias`."""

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
        implementation: str = "auto",
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check = Checks("GroupNormSiLU")
        self.num_features = check.integer("num_features", num_features, 1)
        self.num_groups = parse_groups(check, num_groups, num_features)
        self.epsilon, self.dtype, self.implementation = epsilon, dtype, implementation
        initializers = {"scale": scale_init, "bias": bias_init}
        add_parameters(self, common.norm_shapes(num_features), initializers, param_dtype, rngs)

    def __call__(self, x: ArrayLike, shift: ArrayLike | None = None) -> jax.Array:
        return common.group_norm_silu(self, x, read_parameters(self), shift)


class ResBlock(nnx.Module):
    """`jax_ops.resblock` with its `params`. The kernels are 3x3, and the shortcut's is 1x1."""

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
        implementation: str = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.temb_features, self.num_groups, self.epsilon = temb_features, num_groups, epsilon
        self.dtype, self.precision, self.implementation = dtype, precision, implementation
        layers = common.resblock_shapes(in_features, out_features, temb_features, num_groups)
        for name, shapes in layers.items():
            kernel = time_kernel_init if name == "time_emb_proj" else kernel_init
            initializers = {"kernel": kernel, "scale": scale_init, "bias": bias_init}
            add_parameters(layer := Parameters(), shapes, initializers, param_dtype, rngs)
            setattr(self, name, layer)

    def __call__(self, x: ArrayLike, temb: ArrayLike | None = None) -> jax.Array:
        params = {k: read_parameters(v) for k, v in vars(self).items() if isinstance(v, Parameters)}
        return common.resblock(self, x, params, temb)
