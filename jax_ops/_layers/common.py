"""The parts of the simpler layers that do not depend on how parameters are stored."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.linen import dtypes
from jax.typing import ArrayLike, DTypeLike

import jax_ops
from jax_ops._checks import Checks
from jax_ops._group_norm import parse_groups

Initializer = Callable[..., Any]
Shapes = dict[str, tuple[int, ...]]

lecun_normal = jax.nn.initializers.lecun_normal()
zeros, ones = jax.nn.initializers.zeros, jax.nn.initializers.ones


def promote(x: ArrayLike, parameters: Any, dtype: DTypeLike | None) -> jax.Array:
    """`x` in the dtype that Flax would compute in. The kernels take the parameters as they are."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.asarray(
            x, dtypes.canonicalize_dtype(x, *jax.tree.leaves(parameters), dtype=dtype)
        )


def drop(layer: Any, x: Any, deterministic: bool, next_key: Callable[[], jax.Array]) -> jax.Array:
    """Takes a key exactly when Flax's layer would, so that the other layers' keys stay the same."""
    options = {"mode": layer.mode, "implementation": layer.implementation}
    if deterministic or layer.rate == 0:
        if layer.mode == "upscale_in_train":
            return x
        return jax_ops.dropout(None, x, layer.rate, deterministic=True, **options)
    if layer.rate == 1:
        return jnp.zeros_like(x)
    return jax_ops.dropout(
        next_key(), x, layer.rate, axis=_varying(layer.broadcast_dims, x), **options
    )


def _varying(broadcast_dims: Sequence[int], x: ArrayLike) -> list[int]:
    shape = jnp.shape(x)
    constant = [Checks("Dropout").axis("broadcast_dims", dim, shape) for dim in broadcast_dims]
    return [axis for axis in range(len(shape)) if axis not in constant]


def norm_shapes(channels: int) -> Shapes:
    return {"scale": (channels,), "bias": (channels,)}


def resblock_shapes(
    in_features: int, out_features: int, temb_features: int | None, num_groups: int
) -> dict[str, Shapes]:
    check = Checks("ResBlock")
    first = check.integer("in_features", in_features, 1)
    last = check.integer("out_features", out_features, 1)
    parse_groups(check, num_groups, first, last)

    def linear(*leading: int) -> Shapes:
        return {"kernel": (*leading, last), "bias": (last,)}

    layers = {"norm1": norm_shapes(first), "conv1": linear(3, 3, first)}
    layers |= {"norm2": norm_shapes(last), "conv2": linear(3, 3, last)}
    if first != last:
        layers["conv_shortcut"] = linear(1, 1, first)
    if temb_features is not None:
        layers["time_emb_proj"] = linear(check.integer("temb_features", temb_features, 1))
    return layers


def group_norm_silu(layer: Any, x: ArrayLike, params: Any, shift: ArrayLike | None) -> jax.Array:
    options = options_of(layer, "num_groups", "epsilon", "implementation")
    return jax_ops.group_norm_silu(
        promote(x, params, layer.dtype), **params, shift=shift, **options
    )


def resblock(layer: Any, x: ArrayLike, params: Any, temb: ArrayLike | None) -> jax.Array:
    options = options_of(layer, "num_groups", "epsilon", "precision", "implementation")
    return jax_ops.resblock(promote(x, params, layer.dtype), params, temb, **options)


def options_of(layer: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in names}


def channels_of(layer: str, name: str, array: ArrayLike) -> int:
    if not (shape := jnp.shape(array)):
        Checks(layer).refuse(name, "have channels on its last axis", "a scalar")
    return shape[-1]
