"""The residual block of diffusion UNets and VAEs, which saves two activations for its gradient."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_ops._core.checks import Checks, Implementation
from jax_ops._ops.dropout import op as dropout_op
from jax_ops._ops.group_norm import op as group_norm_op
from jax_ops._ops.resblock import block, norm_conv
from jax_ops._ops.resblock.params import Params, parse_params

TimeEmbeddingNorm = Literal["default", "scale_shift"]


def resblock(
    x: ArrayLike,
    params: Mapping[str, Mapping[str, ArrayLike | None]],
    temb: ArrayLike | None = None,
    *,
    epsilon: float,
    num_groups: int = 32,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = "auto",
    time_embedding_norm: TimeEmbeddingNorm = "default",
    output_scale_factor: float = 1.0,
    dropout_rate: ArrayLike = 0.0,
    key: ArrayLike | None = None,
) -> jax.Array:
    """diffusers' `ResnetBlock2D`: twice GroupNorm, SiLU and a convolution, plus the input.

    The backward pass keeps only `x`, the first convolution's output and the statistics, and repeats
    no convolution. It draws the dropout mask again.

    Args:
        x: `(N, H, W, Cin)`.
        params: Maps "norm1" and "norm2" to `{"scale", "bias"}`, and "conv1", "conv2" and, if
            wanted, "conv_shortcut" (all HWIO) and "time_emb_proj" (`(T, C)`) to
            `{"kernel", "bias"}`. A convolution's bias may be missing, or None.
        temb: `(N, T)`. `time_emb_proj(silu(temb))` is added after the first convolution.
        epsilon: Of both norms. Stable Diffusion's UNet uses 1e-5, and its VAE 1e-6.
        num_groups: Of both norms.
        precision: Of the convolutions, as in `jax.lax`. On the CPU, 3x3 ones take Winograd's
            algorithm unless it is "highest" or `x` is float64.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
        time_embedding_norm: With "scale_shift", `time_emb_proj` gives 2C features, a scale and
            then a shift, and the second norm's result becomes `h * (1 + scale) + shift`.
        output_scale_factor: A static positive number, by which the result is divided.
        dropout_rate: Of a dropout after the second SiLU, with the mask of `jax_ops.dropout`.
        key: One PRNG key, which a rate above 0 needs.

    Returns:
        `(N, H, W, Cout)`, in the dtype of `x`.

    Examples:
        >>> norm = {"scale": jnp.ones(32), "bias": jnp.zeros(32)}
        >>> conv = {"kernel": jnp.zeros((3, 3, 32, 32)), "bias": jnp.ones(32)}
        >>> params = {"norm1": norm, "conv1": conv, "norm2": norm, "conv2": conv}
        >>> y = jax_ops.resblock(jnp.ones((1, 4, 4, 32)), params, epsilon=1e-5)
        >>> y.shape, float(y.mean())
        ((1, 4, 4, 32), 2.0)
    """
    return with_hooks(
        {},
        x,
        params,
        temb,
        epsilon=epsilon,
        num_groups=num_groups,
        precision=precision,
        implementation=implementation,
        time_embedding_norm=time_embedding_norm,
        output_scale_factor=output_scale_factor,
        dropout_rate=dropout_rate,
        key=key,
    )


def with_hooks(
    hooks: block.Hooks,
    x: ArrayLike,
    params: Mapping[str, Mapping[str, ArrayLike | None]],
    temb: ArrayLike | None,
    *,
    epsilon: float,
    num_groups: int,
    precision: jax.lax.PrecisionLike,
    implementation: Implementation,
    time_embedding_norm: TimeEmbeddingNorm,
    output_scale_factor: float,
    dropout_rate: ArrayLike,
    key: ArrayLike | None,
) -> jax.Array:
    """`resblock`, in which a layer's input first goes through its hook, such as a quantiser."""
    check = Checks("resblock")
    x = check.floats("x", x)
    check.shape("x", x, "N", "H", "W", "C")
    layers = parse_params(check, params, x.shape[3])
    scale_shift = parse_scale_shift(check, time_embedding_norm)
    temb = _parse_temb(check, temb, layers, x.shape[0], scale_shift)
    rate = dropout_op.parse_rate(check, dropout_rate, "dropout_rate")
    never_drops = isinstance(rate, np.ndarray) and rate == 0
    key_and_rate: tuple[Any, Any] = (None, None)
    if not never_drops:
        key_and_rate = dropout_op.parse_key(check, key), rate
    channels = x.shape[3], layers["norm2"]["scale"].shape[0]
    half = norm_conv.Options(
        check.implementation(implementation),
        group_norm_op.parse_groups(check, num_groups, *channels),
        check.positive("epsilon", epsilon),
        check.precision(precision),
    )
    factor = check.positive("output_scale_factor", output_scale_factor)
    options = block.Options(half.implementation, half, scale_shift, factor)
    if hooks:
        return block.unfused(x, layers, temb, *key_and_rate, options=options, hooks=hooks)
    return block.fused(x, layers, temb, *key_and_rate, options=options)


def parse_scale_shift(check: Checks, value: Any) -> bool:
    return check.choice("time_embedding_norm", value, get_args(TimeEmbeddingNorm)) == "scale_shift"


def _parse_temb(check: Checks, temb: Any, layers: Params, batch: int, scale_shift: bool) -> Any:
    if temb is None:
        if scale_shift:
            check.refuse("temb", "be given with time_embedding_norm='scale_shift'", None)
        return None
    temb = check.floats("temb", temb)
    if "time_emb_proj" not in layers:
        check.refuse("params", "have time_emb_proj when temb is given", list(layers))
    kernel, channels = layers["time_emb_proj"]["kernel"], layers["norm2"]["scale"].shape[0]
    why = f"for time_embedding_norm={'scale_shift' if scale_shift else 'default'!r}"
    outputs = 2 * channels if scale_shift else channels
    check.shape("params['time_emb_proj']['kernel']", kernel, "T", outputs, why=why)
    check.shape("temb", temb, batch, kernel.shape[0], why="for x and time_emb_proj")
    return temb
