"""Export to ONNX. The other modules here need the extra "onnx", so they are imported on use."""

import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from flax import nnx

if TYPE_CHECKING:
    import onnx


def to_onnx(
    model: nnx.Module, *example_inputs: Any, free_axes: Sequence[int] = (0,)
) -> "onnx.ModelProto":
    """The model in evaluation, as ONNX with integer weights and a free batch axis.

    A layer with quantised inputs runs on integers wherever no channel suffers by that. The file
    is run in a default onnxruntime session, on the examples and on a second batch, and each output
    channel is compared with the model's. One that differs is an error. It needs `jax_ops[onnx]`.

    Args:
        model: A float, quantised or integer NNX module. The steps of its inputs must be set.
        *example_inputs: The arrays of one call, each with the batch first. With real data, more
            convolutions run on integers, since the ranges of their outputs can be measured.
        free_axes: The axes that may have any length in the file. `(0, 1)` also frees a sequence's.
            An axis is freed in each example in which it is as long as in the first. Two examples
            may then differ in length, if the model allows that.
    """
    if importlib.util.find_spec("jax2onnx") is None:
        raise ModuleNotFoundError(
            'to_onnx needs jax2onnx. Install jax_ops[onnx], as with `pip install ".[onnx]"`.',
            name="jax2onnx",
        )
    from jax_ops.nnx._quantization.onnx.conversion import convert

    return convert(model, example_inputs, free_axes)
