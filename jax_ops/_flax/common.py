"""The parts of the simpler layers that do not depend on how parameters are stored.

Each protocol lists the attributes that a function reads from an NNX or a Linen layer.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import linen
from flax.linen import dtypes
from jax.typing import ArrayLike, DTypeLike

import jax_ops
from jax_ops._core.checks import Checks, Implementation
from jax_ops._ops.dropout.op import Mode

Initializer = Callable[..., Any]
# NNX calls it with a tuple of arrays, and Linen with the arrays themselves. Both add `dtype=`.
PromoteDtype = Callable[..., Sequence[Any]]
Shapes = dict[str, tuple[int, ...]]

lecun_normal = jax.nn.initializers.lecun_normal()
zeros, ones = jax.nn.initializers.zeros, jax.nn.initializers.ones


class Promoting(Protocol):
    dtype: DTypeLike | None
    promote_dtype: PromoteDtype | None


def promote(layer: Promoting, x: ArrayLike, params: Any) -> tuple[jax.Array, Any]:
    """`x` and the pytree of parameters, as the layer's `promote_dtype` casts them.

    Without one, `x` gets the dtype that Flax would compute in. The kernels take wider parameters
    as they are, so those are not rounded.
    """
    leaves, structure = jax.tree.flatten(params)
    with jax.numpy_dtype_promotion("standard"):
        if layer.promote_dtype is None:
            return jnp.asarray(x, dtypes.canonicalize_dtype(x, *leaves, dtype=layer.dtype)), params
        if isinstance(layer, linen.Module):
            promoted, *leaves = layer.promote_dtype(x, *leaves, dtype=layer.dtype)
        else:
            promoted, *leaves = layer.promote_dtype((x, *leaves), dtype=layer.dtype)
    return jnp.asarray(promoted), jax.tree.unflatten(structure, leaves)


class DropoutConfig(Protocol):
    rate: float
    broadcast_dims: Sequence[int]
    mode: Mode
    implementation: Implementation


def drop(
    layer: DropoutConfig, x: Any, deterministic: bool, next_key: Callable[[], jax.Array]
) -> jax.Array:
    """Takes a key exactly when Flax's layer would, so that the other layers' keys stay the same."""
    dropout = functools.partial(
        jax_ops.dropout, rate=layer.rate, mode=layer.mode, implementation=layer.implementation
    )
    if deterministic or layer.rate == 0:
        return x if layer.mode == "upscale_in_train" else dropout(None, x, deterministic=True)
    if layer.rate == 1:
        return jnp.zeros_like(x)
    return dropout(next_key(), x, axis=_varying(layer.broadcast_dims, x))


def _varying(broadcast_dims: Sequence[int], x: ArrayLike) -> list[int]:
    shape = jnp.shape(x)
    constant = [Checks("Dropout").axis("broadcast_dims", dim, shape) for dim in broadcast_dims]
    return [axis for axis in range(len(shape)) if axis not in constant]


def drop_attention(
    weights: jax.Array, key: Any, rate: float, broadcast: bool, implementation: Implementation
) -> jax.Array:
    """As in Flax, a broadcast mask is the same for every example and head."""
    axis = (-2, -1) if broadcast else None
    return jax_ops.dropout(key, weights, rate, axis=axis, implementation=implementation)


def norm_shapes(channels: int) -> Shapes:
    return {"scale": (channels,), "bias": (channels,)}


class NormConfig(Promoting, Protocol):
    num_groups: int
    epsilon: float
    implementation: Implementation


def group_norm_silu(
    layer: NormConfig, x: ArrayLike, params: Any, shift: ArrayLike | None
) -> jax.Array:
    x, params = promote(layer, x, params)
    return jax_ops.group_norm_silu(
        x,
        params["scale"],
        params["bias"],
        num_groups=layer.num_groups,
        epsilon=layer.epsilon,
        shift=shift,
        implementation=layer.implementation,
    )


def channels_of(layer: str, name: str, array: ArrayLike) -> int:
    if not (shape := jnp.shape(array)):
        Checks(layer).refuse(name, "have channels on its last axis", "a scalar")
    return shape[-1]
