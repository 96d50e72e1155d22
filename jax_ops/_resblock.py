"""The residual block of diffusion UNets and VAEs, which saves two activations for its gradient."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops import _ffi, _group_norm, _image_conv, _state_dict
from jax_ops._checks import Checks, Implementation, wide_dtype
from jax_ops._xla_tricks import computed_once

Params = dict[str, dict[str, Any]]

# Each layer's arrays, beside "bias". The last two layers are optional.
_WEIGHT_NAMES = {
    "norm1": "scale",
    "conv1": "kernel",
    "norm2": "scale",
    "conv2": "kernel",
    "conv_shortcut": "kernel",
    "time_emb_proj": "kernel",
}
_OPTIONAL = ("conv_shortcut", "time_emb_proj")


@dataclasses.dataclass(frozen=True)
class _Options(_group_norm.Options):
    precision: jax.lax.PrecisionLike


def resblock(
    x: ArrayLike,
    params: Mapping[str, Mapping[str, ArrayLike]],
    temb: ArrayLike | None = None,
    *,
    epsilon: float,
    num_groups: int = 32,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """diffusers' `ResnetBlock2D`: twice GroupNorm, SiLU and a convolution, plus the input.

    The backward pass keeps only `x`, the first convolution's output and the statistics, and repeats
    no convolution.

    Args:
        x: `(N, H, W, Cin)`.
        params: Maps "norm1" and "norm2" to `{"scale", "bias"}`, and "conv1", "conv2" and, if
            wanted, "conv_shortcut" (all HWIO) and "time_emb_proj" (`(T, C)`) to
            `{"kernel", "bias"}`.
        temb: `(N, T)`. `time_emb_proj(silu(temb))` is added after the first convolution.
        epsilon: Of both norms. Stable Diffusion's UNet uses 1e-5, and its VAE 1e-6.
        num_groups: Of both norms.
        precision: Of the convolutions, as in `jax.lax`. They run in the dtype of `x`.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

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
    for layer, arrays in _state_dict.parse_mapping(check, "params", params).items():
        _state_dict.parse_mapping(check, f"params[{layer!r}]", arrays)
    entries = {(layer, name): v for layer, arrays in params.items() for name, v in arrays.items()}
    layers = _parse_layers(check, entries, x.shape[3], _OURS)
    if temb is not None:
        temb = check.floats("temb", temb)
        if "time_emb_proj" not in layers:
            check.refuse("params", "have time_emb_proj when temb is given", list(layers))
        features = layers["time_emb_proj"]["kernel"].shape[0]
        check.shape("temb", temb, x.shape[0], features, why="for x and time_emb_proj")
    channels = x.shape[3], layers["norm2"]["scale"].shape[0]
    options = _Options(
        check.implementation(implementation),
        _group_norm.parse_groups(check, num_groups, *channels),
        check.positive("epsilon", epsilon),
        check.precision(precision),
    )
    return _resblock(x, layers, temb, options=options)


def resblock_params_from_torch(state_dict: Mapping[str, Any], prefix: str = "") -> Params:
    """The `params` of `resblock`, from the arrays of a diffusers `ResnetBlock2D`.

    Args:
        state_dict: Any mapping of names to arrays or tensors.
        prefix: The block's name in a larger model, such as "down_blocks.0.resnets.1". Entries
            outside it are ignored. One inside that is missing, left over or misshapen is an error.

    Returns:
        The `params` of `resblock`, with kernels as HWIO and `(T, C)`.
    """
    check = Checks("resblock_params_from_torch")
    prefix, arrays = _state_dict.entries_under(check, state_dict, prefix)
    entries = {}
    for key, array in arrays.items():
        layer, _, name = key.rpartition(".")
        entries[layer, name] = array
    layers = _parse_layers(check, entries, "Cin", _Format(prefix, torch=True))
    return jax.tree.map(jnp.asarray, layers)


@dataclasses.dataclass(frozen=True)
class _Format:
    """How a source names its entries and orders their axes."""

    prefix: str
    torch: bool

    def key(self, layer: str, name: str) -> tuple[str, str]:
        return layer, "weight" if self.torch and name != "bias" else name

    def label(self, layer: str, name: str) -> str:
        if self.torch:
            return self.prefix + f"{layer}.{name}".removeprefix(".")
        return f"params[{layer!r}][{name!r}]"

    def axes(self, rank: int) -> tuple[int, ...]:
        """For each of its axes, which of ours that is."""
        return {4: (3, 2, 0, 1), 2: (1, 0), 1: (0,)}[rank] if self.torch else tuple(range(rank))


_OURS = _Format("", torch=False)


def _parse_layers(
    check: Checks, entries: dict[tuple[str, str], Any], in_channels: int | str, source: _Format
) -> Params:
    """Checks that the entries make one block, and returns them in our format."""
    present = {layer for layer, _ in entries}
    names = [layer for layer in _WEIGHT_NAMES if layer in present or layer not in _OPTIONAL]
    wanted = [source.key(layer, name) for layer in names for name in (_WEIGHT_NAMES[layer], "bias")]
    labels = ([source.label(*key) for key in keys] for keys in (wanted, entries))
    _state_dict.check_names(check, "those of one block", *labels)

    layers: Params = {layer: {} for layer in names}

    def take(layer: str, *shape: int | str, like: Sequence[str] = ()) -> int:
        """Takes a layer, whose sizes come from those that it is `like`. Returns its channels."""
        for name in (_WEIGHT_NAMES[layer], "bias"):
            key, axes = source.key(layer, name), source.axes(len(shape))
            array = check.floats(source.label(*key), entries[key])
            # Either entry of a mismatch may be the wrong one, so the error names both.
            others = [source.key(other, _WEIGHT_NAMES[other]) for other in like]
            why = " and ".join(f"beside {source.label(*k)} {np.shape(entries[k])}" for k in others)
            check.shape(source.label(*key), array, *(shape[axis] for axis in axes), why=why)
            if array.size == 0:
                check.refuse(source.label(*key), "not be empty", f"shape {array.shape}")
            layers[layer][name] = array.transpose(np.argsort(axes)) if source.torch else array
            shape, like = layers[layer][name].shape[-1:], [layer]
        return len(layers[layer]["bias"])

    first = take("norm1", in_channels)
    middle = take("conv1", "KH", "KW", first, "C", like=["norm1"])
    take("norm2", middle, like=["conv1"])
    if "conv_shortcut" in layers:
        last = take("conv2", "KH", "KW", middle, "Cout", like=["conv1"])
        take("conv_shortcut", "KH", "KW", first, last, like=["norm1", "conv2"])
    else:  # The input itself is added.
        take("conv2", "KH", "KW", middle, first, like=["conv1", "norm1"])
    if "time_emb_proj" in layers:
        take("time_emb_proj", "T", middle, like=["conv1"])
    return layers


@_ffi.jit_op(keeps_sharding_of="the batch")
def _resblock(x: jax.Array, params: Params, temb: jax.Array | None, options: _Options) -> jax.Array:
    return (_block if options.implementation == "xla" else _native)(x, params, temb, options)


def _block(x: jax.Array, params: Params, temb: jax.Array | None, options: _Options) -> jax.Array:
    wide = wide_dtype(x.dtype)
    is_twin = options.implementation == "xla"
    run = _plain_half if is_twin else _native_half
    convolve = _image_conv.plain if is_twin else _image_conv.ordered

    def half(x: jax.Array, norm: Any, shift: jax.Array | None, conv: Any) -> jax.Array:
        parameters = _group_norm.align(x, norm["scale"], norm["bias"], shift)
        return run(x, *parameters, conv["kernel"], options)

    def bias(layer: str) -> jax.Array:
        return params[layer]["bias"].astype(wide)[None]

    # The second norm adds the first convolution's bias, with the time embedding.
    shift = bias("conv1")
    if temb is not None:
        kernel = params["time_emb_proj"]["kernel"].astype(wide)
        shift += bias("time_emb_proj")
        pixels = jax.nn.silu(temb.astype(wide))[:, None, None]
        projected = convolve(pixels, kernel[None, None], options.precision)[:, 0, 0]
        shift = _ffi.repeat(shift[0], x.shape[0], options.implementation) + projected
    hidden = half(x, params["norm1"], None, params["conv1"])
    y, offset = half(hidden, params["norm2"], shift, params["conv2"]), bias("conv2")
    if "conv_shortcut" in params:
        x = convolve(x, params["conv_shortcut"]["kernel"], options.precision)
        offset += bias("conv_shortcut")
    return (_plain_sum if is_twin else _native_sum)(y, x, offset, options)


def _block_forward(x: jax.Array, params: Params, temb: Any, options: _Options) -> tuple[Any, Any]:
    """Differentiates every part, whichever gradients are wanted.

    A part that was left out would stay a `custom_vjp`, and refuse an outer forward-mode derivative.
    """
    return jax.vjp(functools.partial(_block, options=options), x, params, temb)


_native = _ffi.differentiable(_block_forward, lambda options, pull_back, dy: pull_back(dy))


def _plain_sum(y: jax.Array, x: jax.Array, offset: jax.Array, options: _Options) -> jax.Array:
    total = y.astype(offset.dtype) + x.astype(offset.dtype) + offset[:, None, None]
    return computed_once(total.astype(x.dtype))


def _sum_backward(options: _Options, _: None, dy: jax.Array) -> tuple[jax.Array, ...]:
    return dy, dy, _ffi.ordered_sum(dy, range(3))[0, 0]


_native_sum = _ffi.differentiable(
    lambda y, x, offset, options: (_plain_sum(y, x, offset, options), None), _sum_backward
)


# Half a block: GroupNorm, SiLU and a convolution without its bias.


def _plain_half(
    x: jax.Array, scale: Any, bias: Any, shift: Any, kernel: jax.Array, options: _Options
) -> jax.Array:
    activated = _group_norm.plain(x, scale, bias, shift, options)
    return _image_conv.plain(activated, kernel, options.precision)


def _half_forward(
    x: jax.Array, scale: Any, bias: Any, shift: Any, kernel: jax.Array, options: _Options
) -> tuple[jax.Array, tuple[Any, jax.Array]]:
    activated, saved = _group_norm.native_forward(x, scale, bias, shift, options)
    return _image_conv.forward(activated, kernel, options.precision), (saved, kernel)


def _half_backward(options: _Options, residuals: Any, dy: jax.Array) -> tuple[jax.Array, ...]:
    saved, kernel = residuals
    dactivated = _image_conv.input_gradient(dy, kernel, options.precision)
    activated = _group_norm.native_recompute(options, saved, after=dactivated)
    dkernel = _image_conv.kernel_gradient(activated, kernel, dy, options.precision)
    return *_group_norm.native_backward(options, saved, dactivated), dkernel


_native_half = _ffi.differentiable(_half_forward, _half_backward)
