"""Checks the parameters of a residual block, in our format or in torch's."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.checks import Checks
from jax_ops._core.state_dict import (
    check_names,
    entries_under,
    parse_mapping,
    refuse_resampling_block,
)

Params = dict[str, dict[str, Any]]

# Each layer's array beside "bias", which a convolution may lack. The last two layers are optional.
_WEIGHT_NAMES = {
    "norm1": "scale",
    "conv1": "kernel",
    "norm2": "scale",
    "conv2": "kernel",
    "conv_shortcut": "kernel",
    "time_emb_proj": "kernel",
}
_OPTIONAL = ("conv_shortcut", "time_emb_proj")


def parse_params(check: Checks, params: Any, in_channels: int) -> Params:
    for layer, arrays in parse_mapping(check, "params", params).items():
        parse_mapping(check, f"params[{layer!r}]", arrays)
    entries = {(layer, name): v for layer, arrays in params.items() for name, v in arrays.items()}
    # Flax gives None for a bias that a layer does not have.
    entries = {key: v for key, v in entries.items() if not (key[1] == "bias" and v is None)}
    return _parse_layers(check, entries, in_channels, _OURS)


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
    prefix, arrays = entries_under(check, state_dict, prefix)
    refuse_resampling_block(check, state_dict, prefix)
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

    def arrays_of(layer: str) -> tuple[str, ...]:
        has_bias = not layer.startswith("conv") or (layer, "bias") in entries
        return (_WEIGHT_NAMES[layer], "bias") if has_bias else (_WEIGHT_NAMES[layer],)

    wanted = [source.key(layer, name) for layer in names for name in arrays_of(layer)]
    labels = ([source.label(*key) for key in keys] for keys in (wanted, entries))
    check_names(check, "those of one block", *labels)

    layers: Params = {layer: {} for layer in names}

    def take(layer: str, *shape: int | str, like: Sequence[str] = ()) -> int:
        """Takes a layer, whose sizes come from those that it is `like`. Returns its channels."""
        for name in arrays_of(layer):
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
        return layers[layer][_WEIGHT_NAMES[layer]].shape[-1]

    first = take("norm1", in_channels)
    middle = take("conv1", "KH", "KW", first, "C", like=["norm1"])
    take("norm2", middle, like=["conv1"])
    if "conv_shortcut" in layers:
        last = take("conv2", "KH", "KW", middle, "Cout", like=["conv1"])
        take("conv_shortcut", "KH", "KW", first, last, like=["norm1", "conv2"])
    else:  # The input itself is added.
        take("conv2", "KH", "KW", middle, first, like=["conv1", "norm1"])
    if "time_emb_proj" in layers:
        # It gives a shift, or a scale and a shift.
        shape = np.shape(entries[source.key("time_emb_proj", "kernel")])
        gives_both = len(shape) == 2 and shape[source.axes(2).index(1)] == 2 * middle
        take("time_emb_proj", "T", 2 * middle if gives_both else middle, like=["conv1"])
    return layers
