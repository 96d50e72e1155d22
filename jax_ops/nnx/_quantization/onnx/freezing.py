"""Copies of a model with other quantisers in place of its own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jax_ops._core.checks import Checks
from jax_ops._flax import quantizer
from jax_ops.nnx._layers.lsq import LSQ
from jax_ops.nnx._layers.parameters import read_parameters
from jax_ops.nnx._layers.quantized import Quantized
from jax_ops.nnx._quantization import inference, paths
from jax_ops.nnx._quantization.export import export_layer, for_each_in_stack
from jax_ops.nnx._quantization.integer.kernels import PackedKernel
from jax_ops.nnx._quantization.onnx import plugins
from jax_ops.nnx._quantization.progress import progress
from jax_ops.nnx._quantization.wrappers import with_kernels_as_used

_check = Checks("to_onnx")


def activation_quantizers(model: nnx.Module) -> dict[str, LSQ]:
    """Every `LSQ` but those of the quantised layers' weights, by its path."""
    of_weights = {id(layer.weight_quantizer) for layer in paths.modules(model, Quantized).values()}
    found = paths.modules(model, LSQ)
    return {path: lsq for path, lsq in found.items() if id(lsq) not in of_weights}


class _Unset(LSQ):
    """Refuses only when it is called, since an embedding that only looks up never needs a step."""

    path: str

    def __call__(self, x: ArrayLike, *, deterministic: bool | None = None) -> jax.Array:
        expected = "have seen a training batch or `calibrate`, which set its step"
        _check.refuse(f"the layer {self.path!r}", expected, "neither")


def in_evaluation(model: nnx.Module) -> nnx.Module:
    """A copy in evaluation mode, which refuses to use a step that is not set."""
    copy = nnx.clone(model)
    copy.eval()
    for path, lsq in activation_quantizers(copy).items():
        inference.settle_if_set(lsq)
        if not lsq._quantizer.is_set(lsq._initial).any():
            paths.change_class(lsq, _Unset)
            lsq.path = path.removesuffix(".input_quantizer")
    as_used = paths.modules(with_kernels_as_used(copy), Quantized)
    for path, layer in progress(paths.modules(copy, Quantized).items(), "Setting steps"):
        for name, value in for_each_in_stack(_kernels_statistics, as_used[path]).items():
            getattr(layer.weight_quantizer, name).set_value(value)
        paths.change_class(layer.weight_quantizer, inference.SettledLSQ)
    return copy


def _kernels_statistics(layer: Quantized) -> quantizer.Variables:
    lsq = layer.weight_quantizer
    return lsq._quantizer.to_stored(lsq._observe(layer._weights[...], is_training=False))


class _Unrounded(LSQ):
    def __call__(self, x: ArrayLike, *, deterministic: bool | None = None) -> jax.Array:
        return jnp.asarray(quantizer.cast_input(self, x))


def unrounded(model: nnx.Module) -> nnx.Module:
    """A copy that rounds its weights alone."""
    copy = nnx.clone(model)
    for lsq in activation_quantizers(copy).values():
        paths.change_class(lsq, _Unrounded)
    return copy


class _FrozenGrid(LSQ):
    """An `LSQ` whose step and zero point are constants."""

    fixed_step: nnx.Variable[Any]
    fixed_zero_point: nnx.Variable[Any]

    def __call__(self, x: ArrayLike, *, deterministic: bool | None = None) -> jax.Array:
        x = quantizer.cast_input(self, x)
        return plugins.round_to_grid(
            x, self.fixed_step[...], self.fixed_zero_point[...], self._quantizer
        )


class _FrozenKernel(_FrozenGrid):
    """Gives a kernel from its codes, and ignores the float one."""

    codes: nnx.Variable[Any]

    def __call__(self, x: Any, *, deterministic: bool | None = None) -> jax.Array:
        arrays = self.codes[...], self.fixed_step[...], self.fixed_zero_point[...]
        return plugins.dequantize(*arrays, self.axis, self.block_size).astype(x.dtype)


class _FrozenPacked(PackedKernel):
    """Gives the kernel just as a quantised layer does."""

    runs_packed = False
    codes: nnx.Variable[Any]

    def unpack(self) -> jax.Array:
        form, steps = self.form, self.steps[...]
        arrays = self.codes[...], steps, np.zeros(steps.shape, np.int8)
        return plugins.dequantize(*arrays, form.step_axis, form.block_size).astype(form.dtype)


def frozen(model: nnx.Module) -> nnx.Module:
    """A copy for jax2onnx to trace, whose grids and integer weights are constants."""
    copy = nnx.clone(with_kernels_as_used(model))
    for path, layer in progress(paths.modules(copy, Quantized).items(), "Exporting layers"):
        _freeze_kernel(path, layer)
    for lsq in activation_quantizers(copy).values():
        if not isinstance(lsq, _Unset):
            _freeze(lsq, _FrozenGrid, *lsq._quantizer.grid(lsq._initial, read_parameters(lsq)))
    for packed in paths.modules(copy, PackedKernel).values():
        codes, steps = jax.device_get(packed.codes_and_steps())
        paths.change_class(packed, _FrozenPacked)
        packed.codes, packed.steps = nnx.Variable(codes), nnx.Variable(steps)
        del packed.words
    inference.freeze_wrappers(copy)
    for module in paths.modules(copy).values():
        if isinstance(module, nnx.Conv | nnx.ConvTranspose):
            _widen_parameters(module)
    return copy


def _widen_parameters(layer: nnx.Module) -> None:
    """jax2onnx stores constants in float32, and would give a convolution operands of two types."""
    for variable in vars(layer).values():
        if isinstance(variable, nnx.Param) and variable.dtype in (jnp.float16, jnp.bfloat16):
            variable.set_value(np.asarray(variable[...], np.float32))


def _freeze_kernel(path: str, layer: Any) -> None:
    arrays, lsq = export_layer(_check, path, layer), layer.weight_quantizer
    shape = lsq.initial_scale.shape
    _freeze(lsq, _FrozenKernel, arrays["step"].reshape(shape), arrays["zero_point"].reshape(shape))
    lsq.codes = nnx.Variable(arrays["codes"].astype(lsq.fixed_zero_point.dtype))
    # A loop over a stack of layers would otherwise keep the float kernels as its inputs.
    tiny = layer._stacked_axes + (1,) * layer._axes.rank
    setattr(layer, layer._weights_name, nnx.Param(np.zeros(tiny, layer._weights.dtype)))
    if getattr(layer, "mask", None) is not None:
        layer.mask = nnx.data(None)  # It is in the codes.


def _freeze(lsq: Any, frozen_class: type, step: Any, zero_point: Any) -> None:
    dtype = plugins.dtype_of_codes(lsq._quantizer.qmin, lsq._quantizer.qmax)
    paths.change_class(lsq, frozen_class)
    lsq.fixed_step = nnx.Variable(np.asarray(step, np.float32))
    lsq.fixed_zero_point = nnx.Variable(np.asarray(zero_point).astype(dtype))
