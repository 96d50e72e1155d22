"""What is traced in place of functions that jax2onnx 0.17 refuses, or converts wrongly.

Its own forms of Flax's layers know only the usual axes and arguments. With any others, Flax's code
is traced, and becomes elementary operators.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax2onnx.plugins._patching import AssignSpec, apply_patches

from jax_ops._ops.dropout import op as dropout_op
from jax_ops._ops.resblock import block, image_conv, norm_conv
from jax_ops.nnx._layers import convolutions
from jax_ops.nnx._quantization.onnx import pooling

_jaxs_resize, _jaxs_arange = jax.image.resize, jnp.arange
_flaxs_functions = {name: getattr(nnx, name) for name in ("avg_pool", "dot_product_attention")}


def _is_last(axes: Any, x: Any) -> bool:
    return [axis % x.ndim for axis in np.ravel(axes)] == [x.ndim - 1]


def _normalises_last_axis(layer: Any, x: Any) -> bool:
    return _is_last(layer.reduction_axes, x) and _is_last(layer.feature_axes, x)


# For each layer, whether jax2onnx's form of it is right for this input.
_IS_USUAL: dict[Any, Callable[[Any, Any], bool]] = {
    nnx.LayerNorm: _normalises_last_axis,
    nnx.RMSNorm: _normalises_last_axis,
    nnx.BatchNorm: lambda layer, x: x.ndim > 1 and _is_last(layer.axis, x),
    nnx.GroupNorm: lambda layer, x: layer.reduction_axes is None,
    nnx.Linear: lambda layer, x: x.ndim > 1,
    nnx.LinearGeneral: lambda layer, x: not layer.batch_axis and _is_last(layer.axis, x),
    nnx.Einsum: lambda layer, x: layer.bias is None,
    nnx.Dropout: lambda layer, x: False,
}
_flaxs_calls = {layer: layer.__call__ for layer in _IS_USUAL}


def _call_of(layer_class: Any) -> Callable[..., Any]:
    theirs, flaxs = layer_class.__call__, _flaxs_calls[layer_class]

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        has_one_argument = len(args) == 1 and all(value is None for value in kwargs.values())
        if has_one_argument and _IS_USUAL[layer_class](layer, args[0]):
            return theirs(layer, args[0])
        return flaxs(layer, *args, **kwargs)

    return call


def _resize(
    image: Any, shape: Any, method: Any, antialias: bool = True, precision: Any = None
) -> jax.Array:
    """JAX resizes each axis by itself, and linearly. So its result on an identity says how."""
    if isinstance(method, str):
        method = jax.image.ResizeMethod.from_string(method)
    for axis, (old, new) in enumerate(zip(image.shape, shape, strict=True)):
        if old == new:
            continue
        if method == jax.image.ResizeMethod.NEAREST:
            with jax.ensure_compile_time_eval():
                sources = np.asarray(_jaxs_resize(np.arange(old, dtype=np.int32), (new,), method))
            image = jnp.take(image, sources, axis=axis)
            continue
        with jax.ensure_compile_time_eval():
            identity = np.eye(old, dtype=np.float32)
            weights = np.asarray(_jaxs_resize(identity, (old, new), method, antialias))
        if not jnp.issubdtype(image.dtype, jnp.floating):
            image = image.astype(np.float32)
        rows = jnp.moveaxis(image, axis, -1)
        image = jnp.moveaxis(jnp.matmul(rows, weights.astype(image.dtype)), -1, axis)
    return image


def _with_free_lengths(theirs: Callable[..., Any], jaxs: Callable[..., Any]) -> Callable[..., Any]:
    """jax2onnx's form forgets which free length it was given."""

    def call(*args: Any, **kwargs: Any) -> Any:
        is_free = any(map(jax.export.is_symbolic_dim, (*args, *kwargs.values())))
        return (jaxs if is_free else theirs)(*args, **kwargs)

    return call


def _with_causal_mask(attention: Callable[..., Any]) -> Callable[..., Any]:
    """jax2onnx makes that mask only for a fixed length."""

    def call(query: Any, key: Any, *args: Any, **options: Any) -> Any:
        lengths = query.shape[-3], key.shape[-3]
        if options.get("is_causal") and any(map(jax.export.is_symbolic_dim, lengths)):
            rows, columns = (jax.lax.broadcasted_iota(np.int32, lengths, axis) for axis in (0, 1))
            mask, given = (rows >= columns)[None, None], options.get("mask")
            options |= {"is_causal": False, "mask": mask if given is None else mask & given}
        return attention(query, key, *args, **options)

    return call


def _downscale(x: Any, rate: Any, options: Any) -> jax.Array:
    return (x.astype(np.float32) * (1 - rate).astype(np.float32)).astype(x.dtype)


def _convolve(x: Any, kernel: Any, precision: Any) -> jax.Array:
    """Without the primitives that serve only sharding and gradients."""
    return image_conv.direct(x, kernel.astype(x.dtype), precision)


@contextlib.contextmanager
def in_place() -> Iterator[None]:
    """For use while jax2onnx traces, on top of its own replacements."""
    specs = [
        *(AssignSpec(layer, "__call__", _call_of(layer)) for layer in _IS_USUAL),
        *(AssignSpec(nnx, name, function) for name, function in _flaxs_functions.items()),
        AssignSpec(nnx, "max_pool", pooling.max_pool),
        AssignSpec(jnp, "arange", _with_free_lengths(jnp.arange, _jaxs_arange)),
        AssignSpec(
            jax.nn, "dot_product_attention", _with_causal_mask(jax.nn.dot_product_attention)
        ),
        AssignSpec(jax.image, "resize", _resize),
        AssignSpec(dropout_op, "_downscale", _downscale),
        AssignSpec(convolutions, "natively", lambda layer, call: call),
        AssignSpec(image_conv, "twin", _convolve),
        AssignSpec(block, "fused", functools.partial(block.unfused, hooks={})),
        AssignSpec(norm_conv, "computed_once", lambda y: y),
    ]
    with apply_patches(specs):
        yield
