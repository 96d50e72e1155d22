"""Fills NNX modules from the state dicts of torch models."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jax_ops._core.checks import Checks
from jax_ops._core.state_dict import (
    check_names,
    entries_under,
    parse_mapping,
    refuse_resampling_block,
)
from jax_ops.nnx._layers.parameters import assign, children_of
from jax_ops.nnx._layers.quantized import LSQ
from jax_ops.nnx._layers.resblock import ResBlock
from jax_ops.nnx._layers.voxels import VoxelConvolution

Transform = Callable[[str, np.ndarray], Mapping[str, Any]]


class _Entry(NamedTuple):
    variable: nnx.Variable[jax.Array]
    # For each axis in torch, which of ours it is; None for a unit one.
    axes: tuple[int | None, ...]
    layer: Any


# What torch calls a layer's variables, unless its class says otherwise in `_torch_names`.
_NAMES = dict.fromkeys(("kernel", "embedding", "scale"), "weight")
_NAMES |= {"mean": "running_mean", "var": "running_var"}
# Torch's BatchNorm counts its batches, and uses the count only without a momentum.
_UNUSED = "num_batches_tracked"


def load_torch_state(
    module: nnx.Module,
    state_dict: Mapping[str, Any],
    prefix: str = "",
    *,
    transform: Transform | None = None,
) -> None:
    """Fills a `ResBlock`, or a layer or network for point clouds, from diffusers, ocnn or spconv.

    A module of your own works too, if it is made of those, the other layers here, and Flax's
    `Linear`, `Conv`, `Embed` and norms, under the attribute names of the torch model. A key that is
    missing, left over or misshapen is an error that names it, and then nothing is changed. So are
    different values for a tied weight, a value too large for its variable's dtype, and a weight of
    spconv's for a layer that computes something else.

    Every `LSQ` in the module forgets its step, and fits a new one to the next training batch.
    A module from `nnx.eval_shape` has no keys for its dropout until you call `nnx.reseed`.

    Args:
        module: Its variables keep their dtypes and shardings.
        state_dict: Any mapping of names to arrays or tensors.
        prefix: The module's name in a larger model. Entries outside it are ignored.
        transform: Takes each entry's name, without the prefix, and its NumPy array. It returns a
            dict of the entries to use instead, in torch's layout: none to drop it, or several to
            split it.

    Examples:
        >>> layer = nnx.Linear(2, 3, use_bias=False, rngs=nnx.Rngs(0))
        >>> state = {"w": jnp.ones((2, 3))}
        >>> jax_ops.nnx.load_torch_state(layer, state, transform=lambda _, w: {"weight": w.T})
        >>> float(layer.kernel[...].sum())
        6.0
    """
    check = Checks("load_torch_state")
    if not isinstance(module, nnx.Module):
        check.refuse("module", "be an nnx.Module", type(module).__name__, TypeError)
    prefix, given = entries_under(check, state_dict, prefix)
    if transform is not None:
        given = _transformed(check, given, transform)
    given = {prefix + key: value for key, value in given.items() if not key.endswith(_UNUSED)}
    for name, layer in _layers(module, prefix):
        if isinstance(layer, ResBlock):
            refuse_resampling_block(check, state_dict, name)
    wanted = _entries(check, module, prefix)
    spconv_keys = _convert_spconv_weights(check, wanted, given)
    # safetensors stores a tied weight once, under one of its names.
    filled = {id(entry.variable) for key, entry in wanted.items() if key in given}
    wanted = {k: e for k, e in wanted.items() if k in given or id(e.variable) not in filled}
    check_names(check, "those of the module", list(wanted), list(given))
    values = {key: _value_for(check, key, entry, given[key]) for key, entry in wanted.items()}
    _check_ties(check, wanted, values)
    for key, (variable, _, layer) in wanted.items():
        assign(variable, values[key])
        if _is_octree_kernel(key, layer) and layer._has_spconv_weights != (key in spconv_keys):
            layer._has_spconv_weights = key in spconv_keys
    # The steps were fitted to the old weights, and to the activations that those gave.
    for _, layer in nnx.iter_modules(module):
        if isinstance(layer, LSQ):
            for _, variable in nnx.to_flat_state(nnx.state(layer)):
                assign(variable, np.zeros(variable.shape, variable.dtype))


def _transformed(check: Checks, entries: dict[str, Any], transform: Transform) -> dict[str, Any]:
    if not callable(transform):
        check.refuse("transform", "be a function", type(transform).__name__, TypeError)
    results, sources = {}, dict[str, str]()
    for source, array in entries.items():
        made = transform(source, np.asarray(array))
        for name, value in parse_mapping(check, "transform's result", made).items():
            if name in results:
                check.refuse(
                    "transform", f"give {name!r} once", f"it for {sources[name]!r} and {source!r}"
                )
            results[name], sources[name] = value, source
    return results


def _layers(node: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """A module and every module or container in it, each with the prefix of its names in torch."""
    yield prefix, node
    for name, child in _children(node).items():
        if isinstance(child, nnx.Module | list | tuple | dict) and not isinstance(child, LSQ):
            own = getattr(node, "_torch_names", {}).get(name, name)
            yield from _layers(child, f"{prefix}{own}.")


def _children(node: Any) -> dict[str, Any]:
    return children_of(node.layers if isinstance(node, nnx.Sequential) else node)


def _entries(check: Checks, module: nnx.Module, prefix: str) -> dict[str, _Entry]:
    """The variables to fill, by their names in torch."""
    entries: dict[str, _Entry] = {}
    for path, layer in _layers(module, prefix):
        if isinstance(layer, nnx.ConvTranspose):
            check.refuse(path[:-1] or "module", "have torch's layout", "a ConvTranspose", TypeError)
        names = _NAMES | getattr(layer, "_torch_names", {})
        for name, child in _children(layer).items():
            if not isinstance(child, nnx.Param | nnx.BatchStat):
                continue
            key = path + names.get(name, name)
            if key in entries and entries[key].variable is not child:
                check.refuse(key, "name one variable", f"{name} and another (rename one of them)")
            rank = child.ndim  # Torch's kernels start with the output and input channels.
            axes = (
                (rank - 1, rank - 2, *range(rank - 2)) if name == "kernel" else tuple(range(rank))
            )
            entries[key] = _Entry(child, getattr(layer, "_torch_axes", {}).get(name, axes), layer)
    return entries


def _is_octree_kernel(key: str, layer: Any) -> bool:
    return key.endswith("weights") and hasattr(layer, "_from_spconv")


def _convert_spconv_weights(
    check: Checks, wanted: Mapping[str, _Entry], given: dict[str, Any]
) -> set[str]:
    """Gives spconv's entries our layout, in place. Returns the names of those for octree layers."""
    converted = set()
    for key, entry in wanted.items():
        # ocnn calls a convolution's kernel "weights", and spconv "weight".
        theirs = key.removesuffix("s")
        if _is_octree_kernel(key, entry.layer) and key not in given and theirs in given:
            given[key] = entry.layer._from_spconv(check, theirs, given.pop(theirs))
            converted.add(key)
        elif isinstance(entry.layer, VoxelConvolution) and key.endswith("weight") and key in given:
            given[key] = entry.layer._from_spconv(check, key, given[key])
    return converted


def _value_for(check: Checks, key: str, entry: _Entry, given: Any) -> np.ndarray:
    """An entry of the state dict, in the layout and the dtype of its variable."""
    variable, array = entry.variable, check.floats(key, given)
    check.shape(key, array, *(1 if axis is None else variable.shape[axis] for axis in entry.axes))
    own = [axis for axis in entry.axes if axis is not None]
    array = np.asarray(array).reshape([variable.shape[axis] for axis in own])
    array = array.transpose(np.argsort(own))
    if array.dtype == variable.dtype:
        return array.copy()
    with np.errstate(over="ignore"):
        value = array.astype(variable.dtype)
    if (too_large := array[np.isfinite(array) & ~np.isfinite(value)]).size:
        expected = f"fit {value.dtype} (give the layer a wider param_dtype)"
        check.refuse(key, expected, f"the value {too_large[0]}")
    return value


def _check_ties(
    check: Checks, wanted: Mapping[str, _Entry], values: Mapping[str, np.ndarray]
) -> None:
    """A variable with several names can take only one value."""
    first_keys: dict[int, str] = {}
    for key, entry in wanted.items():
        first = first_keys.setdefault(id(entry.variable), key)
        if first != key and not np.array_equal(values[first], values[key], equal_nan=True):
            expected = "be equal, since the module ties them (untie them, or drop one by transform)"
            check.refuse(f"{first} and {key}", expected, "different values")
