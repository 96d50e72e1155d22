"""The integers of a quantised model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ops._core.checks import Checks
from jax_ops._ops.lsq.op import lsq_quantize
from jax_ops.nnx._layers.lsq import LSQ
from jax_ops.nnx._layers.parameters import read_parameters
from jax_ops.nnx._layers.quantized import Quantized
from jax_ops.nnx._quantization import paths
from jax_ops.nnx._quantization.kernel_steps import check_fit
from jax_ops.nnx._quantization.kinds import QuantEmbed
from jax_ops.nnx._quantization.progress import progress
from jax_ops.nnx._quantization.wrappers import with_kernels_as_used

Arrays = dict[str, np.ndarray]


def export_quantized(model: nnx.Module) -> dict[str, Arrays]:
    """The integers of each quantised layer, by its path, as NumPy arrays.

    The kernel is `(codes - zero_point) * step`, and its codes have `bits` bits. In a layer with
    blocks, first repeat each step and zero point `block_size` times along `block_axis`. A layer may
    also have a float `bias` and, if it quantises its input, `input_step`, `input_zero_point` and
    `input_bits`. Steps that are missing, or that do not fit their weights, are an error.

    Args:
        model: An NNX module with quantised layers, as from `quantize_model`.
    """
    check = Checks("export_quantized")
    layers = quantized_layers(check, model)
    items = progress(layers.items(), "Exporting layers")
    return {path: export_layer(check, path, layer) for path, layer in items}


def quantized_layers(check: Checks, model: nnx.Module) -> dict[str, Quantized]:
    paths.check_model(check, model)
    if not (layers := paths.modules(with_kernels_as_used(model), Quantized)):
        check.refuse("model", "have a quantised layer (see quantize_model)", "none")
    return layers


def for_each_in_stack(function: Callable[[Any], Any], layer: Quantized) -> Any:
    for _ in layer._stacked_axes:
        function = nnx.vmap(function)
    return function(layer)


def export_layer(check: Checks, path: str, layer: Quantized) -> Arrays:
    """Refuses a layer whose integers would not reproduce it."""
    name, lsq = f"the layer {path!r}", layer.input_quantizer
    arrays = jax.device_get(for_each_in_stack(_arrays_of, layer))
    if lsq is not None and not lsq._quantizer.is_set(lsq._initial).all():
        if not isinstance(layer, QuantEmbed):
            expected = "have seen a training batch or `calibrate`, which set its input's step"
            check.refuse(name, expected, "neither")
        # It serves only for look-ups, which have no input to round.
        arrays = {key: array for key, array in arrays.items() if not key.startswith("input_")}
    if (mask := getattr(layer, "mask", None)) is not None and not np.isin(mask, (0, 1)).all():
        check.refuse(name, "have a mask of zeros and ones", "other values")
    if not all(np.isfinite(array).all() for array in (layer._weights[...], *arrays.values())):
        check.refuse(name, "have finite weights and steps", "some that are not")
    # Steps that were not set have just been made for these weights.
    if (fitted := np.asarray(layer.weight_quantizer.fitted[...])).any():
        check_fit(check, name, layer, arrays["step"].reshape(fitted.shape))
    return arrays


def grid_of(lsq: LSQ, initial: Any) -> tuple[jax.Array, jax.Array]:
    step, zero_point = lsq._quantizer.grid(initial, read_parameters(lsq))
    return step, zero_point.astype(jnp.int32)


def _arrays_of(layer: Any) -> dict[str, jax.Array]:
    kernel, lsq = layer._weights[...], layer.weight_quantizer
    own = lsq._quantizer
    step, zero_point = grid_of(lsq, lsq._observe(kernel, is_training=False))
    codes = lsq_quantize(kernel, step, zero_point, **own.arguments)
    if getattr(layer, "mask", None) is not None:
        codes = jnp.where(layer.mask != 0, codes, 0)
    if own.axis is not None and own.block_size is None:  # So that they broadcast to the codes.
        step, zero_point = (v.reshape(-1, *[1] * (-1 - own.axis)) for v in (step, zero_point))
    arrays = {"codes": codes, "step": step, "zero_point": zero_point, "bits": jnp.int32(own.bits)}
    if own.block_size is not None:
        arrays |= {"block_size": jnp.int32(own.block_size), "block_axis": jnp.int32(own.axis)}
    if getattr(layer, "bias", None) is not None:
        arrays["bias"] = layer.bias[...]
    if (lsq := layer.input_quantizer) is not None:
        arrays["input_step"], arrays["input_zero_point"] = grid_of(lsq, lsq._initial)
        arrays["input_bits"] = jnp.int32(lsq.bits)
    return arrays
