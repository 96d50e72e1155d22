"""Export to ONNX. The other modules here need the extra "onnx", so they are imported on use."""

import importlib.util
from typing import TYPE_CHECKING, Any

from flax import nnx

if TYPE_CHECKING:
    import onnx


def to_onnx(model: nnx.Module, *example_inputs: Any) -> "onnx.ModelProto":
    """The model in evaluation, as ONNX with integer weights and a free batch axis.

    Each grid becomes `QuantizeLinear` and `DequantizeLinear` nodes. A convolution with a quantised
    input also gets a grid on its output, so that runtimes can run it on integers. It warns if
    onnxruntime's result on the examples is far from the model's. It needs `jax_ops[onnx]`.

    Args:
        model: An NNX module, quantised or not. The steps of its inputs must be set.
        *example_inputs: The arrays of one call, each with the batch first. Pass real data: the
            grids that the model does not have are measured on it.
    """
    if importlib.util.find_spec("jax2onnx") is None:
        raise ModuleNotFoundError(
            'to_onnx needs jax2onnx. Install jax_ops[onnx], as with `pip install ".[onnx]"`.',
            name="jax2onnx",
        )
    from jax_ops.nnx._onnx.conversion import convert

    return convert(model, example_inputs)
