"""The residual block of diffusion UNets and VAEs, which saves two activations for its gradient."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._core import ffi
from jax_ops._core.checks import Checks, Implementation, wide_dtype
from jax_ops._ops.dropout import op as dropout_op
from jax_ops._ops.group_norm import op as group_norm_op
from jax_ops._ops.resblock import image_conv, norm_conv
from jax_ops._ops.resblock.params import Params, parse_params

TimeEmbeddingNorm = Literal["default", "scale_shift"]


@dataclasses.dataclass(frozen=True)
class _Options(ffi.Options):
    half: norm_conv.Options
    scale_shift: bool
    output_scale_factor: float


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
    check = Checks("resblock")
    x = check.floats("x", x)
    check.shape("x", x, "N", "H", "W", "C")
    layers = parse_params(check, params, x.shape[3])
    scale_shift = parse_scale_shift(check, time_embedding_norm)
    temb = _parse_temb(check, temb, layers, x.shape[0], scale_shift)
    rate = dropout_op.parse_rate(check, dropout_rate, "dropout_rate")
    never_drops = isinstance(rate, np.ndarray) and rate == 0
    key_and_rate = (None, None) if never_drops else (dropout_op.parse_key(check, key), rate)
    channels = x.shape[3], layers["norm2"]["scale"].shape[0]
    half = norm_conv.Options(
        check.implementation(implementation),
        group_norm_op.parse_groups(check, num_groups, *channels),
        check.positive("epsilon", epsilon),
        check.precision(precision),
    )
    factor = check.positive("output_scale_factor", output_scale_factor)
    options = _Options(half.implementation, half, scale_shift, factor)
    return _resblock(x, layers, temb, *key_and_rate, options=options)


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


@ffi.jit_op(keeps_sharding_of="the batch")
def _resblock(
    x: jax.Array, params: Params, temb: Any, key: Any, rate: Any, options: _Options
) -> Any:
    dropping = None if key is None else dropout_op.Dropping.of(key, rate, x.dtype)
    run = _block if options.implementation == "xla" else _native
    return run(x, params, temb, dropping, options)


def _block(x: jax.Array, params: Params, temb: Any, dropping: Any, options: _Options) -> jax.Array:
    wide, precision = wide_dtype(x.dtype), options.half.precision
    is_twin = options.implementation == "xla"
    half = norm_conv.plain if is_twin else norm_conv.native
    convolve = image_conv.twin if is_twin else image_conv.ordered

    def norm(layer: str, shift: jax.Array | None) -> norm_conv.Norm:
        own = params[layer]
        return norm_conv.Norm(*group_norm_op.align(x, own["scale"], own["bias"], shift))

    def bias(layer: str) -> jax.Array:
        own = params[layer]
        return own.get("bias", jnp.zeros(own["kernel"].shape[-1], wide)).astype(wide)[None]

    def for_each_sample(row: jax.Array) -> jax.Array:
        return ffi.repeat(row[0], x.shape[0], options.implementation)

    # The second norm adds the first convolution's bias, and takes in the time embedding.
    second = norm("norm2", bias("conv1"))
    if temb is not None:
        kernel = params["time_emb_proj"]["kernel"].astype(wide)
        pixels = jax.nn.silu(temb.astype(wide))[:, None, None]
        time = convolve(pixels, kernel[None, None], precision)[:, 0, 0]
        if options.scale_shift:
            time += for_each_sample(bias("time_emb_proj"))
            scale, own_bias = modulate(
                for_each_sample(second.scale), for_each_sample(second.bias), time
            )
            second = second._replace(scale=scale, bias=own_bias)
        else:
            shift = for_each_sample(second.shift + bias("time_emb_proj")) + time
            second = second._replace(shift=shift)

    hidden = half(x, norm("norm1", None), params["conv1"]["kernel"], None, None, options.half)
    addends = norm_conv.Addends(bias("conv2"), x)
    if "conv_shortcut" in params:
        shortcut = convolve(x, params["conv_shortcut"]["kernel"], precision)
        addends = norm_conv.Addends(addends.offset + bias("conv_shortcut"), shortcut)
    y = half(hidden, second, params["conv2"]["kernel"], addends, dropping, options.half)
    return y if options.output_scale_factor == 1 else y / options.output_scale_factor


def modulate(scale: jax.Array, bias: jax.Array, time: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The scale and bias of a norm that does the work of "scale_shift" too. All have two axes."""
    time_scale, time_shift = jnp.split(time, 2, axis=1)
    return scale * (1 + time_scale), bias * (1 + time_scale) + time_shift


def _block_forward(
    x: jax.Array, params: Params, temb: Any, dropping: Any, options: _Options
) -> tuple[Any, Any]:
    """As one op, so that every parameter that a `vmap` shares gets an ordered sum."""
    return jax.vjp(functools.partial(_block, dropping=dropping, options=options), x, params, temb)


_native = ffi.differentiable(_block_forward, lambda _, pull_back, dy: (*pull_back(dy), None))
