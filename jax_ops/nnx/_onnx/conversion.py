"""Freezes a model's grids, converts it with jax2onnx, and checks the result."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import jax2onnx
import numpy as np
import onnx
import onnx_ir as ir
from flax import nnx
from jax.typing import ArrayLike

from jax_ops._checks import Checks
from jax_ops._layers import quantizer
from jax_ops.nnx._layers import ResBlock
from jax_ops.nnx._onnx import graphs, output_grids, plugins, pooling, weights
from jax_ops.nnx._parameters import read_parameters
from jax_ops.nnx._quantization import paths
from jax_ops.nnx._quantization.export import export_layer
from jax_ops.nnx._quantization.kinds import UnfusedResBlock
from jax_ops.nnx._quantized import LSQ, Quantized

_OPSET = 23
# Of the result's norm. Rounding the outputs to 8 bits changes a deep network by about a tenth.
_MOST_DISAGREEMENT = 0.3
_check = Checks("to_onnx")


def convert(model: nnx.Module, example_inputs: tuple[Any, ...]) -> onnx.ModelProto:
    paths.check_model(_check, model)
    examples = [np.asarray(jnp.asarray(_check.array("example_inputs", x))) for x in example_inputs]
    if not examples or not all(x.size for x in examples):
        got = [x.shape for x in examples] or "none"
        _check.refuse("example_inputs", "be the arrays of one call, and not empty", got)
    model = nnx.clone(model)
    model.eval()
    frozen = _frozen(model)
    expected = jax.tree.leaves(nnx.jit(lambda model, *inputs: model(*inputs))(model, *examples))
    converted = _trace(frozen, examples)
    weights.simplify(converted.graph)
    output_grids.add(converted, examples)
    weights.round_biases(converted.graph)
    weights.avoid_saturation(converted, examples)
    weights.pack(converted.graph)
    proto = graphs.finish(converted)
    _compare(graphs.run(proto, examples), expected)
    return proto


class _FrozenGrid(LSQ):
    """An `LSQ` whose step and zero point are constants."""

    def __call__(self, x: ArrayLike, *, deterministic: bool | None = None) -> jax.Array:
        x = quantizer.cast_input(self, x)
        return plugins.round_to_grid(
            x, self.fixed_step[...], self.fixed_zero_point[...], self._quantizer
        )

    fixed_step: nnx.Variable[Any]
    fixed_zero_point: nnx.Variable[Any]


class _FrozenKernel(_FrozenGrid):
    """Gives a kernel from its codes, and ignores the float one."""

    codes: nnx.Variable[Any]

    def __call__(self, x: Any, *, deterministic: bool | None = None) -> jax.Array:
        arrays = self.codes[...], self.fixed_step[...], self.fixed_zero_point[...]
        return plugins.dequantize(*arrays, self.axis, self.block_size).astype(x.dtype)


def _frozen(model: nnx.Module) -> nnx.Module:
    copy = nnx.clone(model)
    owned = set()
    for path, layer in paths.modules(copy, Quantized).items():
        arrays, lsq = export_layer(_check, path, layer), layer.weight_quantizer
        shape = lsq.initial_scale.shape
        _freeze(
            lsq, _FrozenKernel, arrays["step"].reshape(shape), arrays["zero_point"].reshape(shape)
        )
        lsq.codes = nnx.Variable(arrays["codes"].astype(lsq.fixed_zero_point.dtype))
        # A loop over a stack of layers would otherwise keep the float kernels as its inputs.
        tiny = layer._stacked_axes + (1,) * layer._axes.rank
        setattr(layer, layer._weights_name, nnx.Param(np.zeros(tiny, layer._weights.dtype)))
        if getattr(layer, "mask", None) is not None:
            layer.mask = nnx.data(None)  # It is in the codes.
        owned |= {id(lsq), id(layer.input_quantizer)}
    for path, lsq in paths.modules(copy, LSQ).items():
        if isinstance(lsq, _FrozenKernel):
            continue
        if id(lsq) not in owned and not lsq._quantizer.is_set(lsq._initial).any():
            _check.refuse(
                f"the layer {path!r}", "have seen a training batch or `calibrate`", "neither"
            )
        _freeze(lsq, _FrozenGrid, *lsq._quantizer.grid(lsq._initial, read_parameters(lsq)))
    for block in paths.modules(copy, ResBlock).values():
        if type(block) in (ResBlock, UnfusedResBlock):
            paths.change_class(block, _BlockForOnnx)
    return copy


class _BlockForOnnx(UnfusedResBlock):
    def _check_call(self, *arguments: Any) -> None:
        """The model itself has been called with these shapes."""


def _freeze(lsq: Any, frozen_class: type, step: Any, zero_point: Any) -> None:
    dtype = plugins.dtype_of_codes(lsq._quantizer.qmin, lsq._quantizer.qmax)
    paths.change_class(lsq, frozen_class)
    lsq.fixed_step = nnx.Variable(np.asarray(step, np.float32))
    lsq.fixed_zero_point = nnx.Variable(np.asarray(zero_point).astype(dtype))


def _trace(model: Any, examples: list[np.ndarray]) -> ir.Model:
    (batch,) = jax.export.symbolic_shape("batch")
    size = next((len(x) for x in examples if x.ndim), None)
    shapes = [(batch, *x.shape[1:]) if x.shape[:1] == (size,) else x.shape for x in examples]
    inputs = [
        jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, examples, strict=True)
    ]

    def call(*arrays: jax.Array) -> Any:
        with pooling.with_flaxs_arguments():
            # A clone, since a module may be changed only within the trace that made it.
            return nnx.clone(model)(*arrays)

    try:
        return ir.from_proto(jax2onnx.to_onnx(call, inputs, opset=_OPSET))
    except NotImplementedError as error:
        raise ValueError(
            f"to_onnx: the model has an operation that jax2onnx cannot convert: {error}"
        ) from error
    except (TypeError, ValueError, jax.errors.InconclusiveDimensionOperation) as error:
        error.add_note(
            f"to_onnx takes the first axis of every example of length {size} for the batch, and "
            "traces the model with a symbolic length there."
        )
        raise


def _compare(found: list[np.ndarray], expected: list[Any]) -> None:
    for theirs, ours in zip(found, expected, strict=True):
        theirs, ours = np.asarray(theirs, np.float32), np.asarray(ours, np.float32)
        error, size = np.linalg.norm(theirs - ours), np.linalg.norm(ours)
        if np.isfinite(size) and not error <= _MOST_DISAGREEMENT * size:
            warnings.warn(
                f"to_onnx: on the example inputs, onnxruntime's result differs from the model's by "
                f"{error:.3g}, where its norm is {size:.3g}. Test it before you deploy it.",
                stacklevel=4,
            )
