"""Writes `DequantizeLinear` as plain arithmetic wherever no integer operator is meant.

onnxruntime takes that operator as leave to approximate what follows it. It rounds the input of a
matrix product to 8 bits, rounds float weights and biases, and merges two grids into a third. It
does none of that after a cast and a product, which for weights it computes once, on loading.
"""

from collections.abc import Collection
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from jax_ops.nnx._quantization.onnx import graphs
from jax_ops.nnx._quantization.onnx.graphs import constant, insert


def spell_out(model: ir.Model, but: Collection[Any] = ()) -> None:
    graphs.remove_unused(model)
    for node in list(model.graph.all_nodes()):
        if node.op_type == "DequantizeLinear" and node not in but:
            _spell_out(node)


def _spell_out(node: Any) -> None:
    (codes, step, zero_point), (old,) = node.inputs, node.outputs
    values = insert(node, "Cast", _packed(codes), to=ir.DataType.FLOAT)
    if constant(zero_point) is None or constant(zero_point).any():
        zero_point = insert(node, "Cast", zero_point, to=ir.DataType.FLOAT)
        values = insert(node, "Sub", values, _for_each_code(node, zero_point, values))
    graphs.replace_uses(old, insert(node, "Mul", values, _for_each_code(node, step, values)))


def _packed(codes: ir.Value) -> Any:
    """Two codes in a byte, if they fit and nothing else needs them in whole bytes."""
    array = constant(codes)
    if array is None or array.dtype != np.int8 or len(codes.uses()) > 1:
        return codes
    return array.astype(ml_dtypes.int4) if array.min() >= -8 and array.max() <= 7 else codes


def _for_each_code(node: Any, values: ir.Value, codes: ir.Value) -> ir.Value:
    """The steps or the zero points, in a shape that broadcasts to the codes'."""
    attributes, shape = graphs.integer_attributes(node), node.outputs[0].shape
    if "axis" not in attributes:
        return values
    axis = attributes["axis"]
    if "block_size" not in attributes:
        along_axis = np.array([-1] + [1] * (len(shape) - 1 - axis), np.int64)
        return insert(node, "Reshape", values, along_axis)
    # Inside a loop, jax2onnx does not keep the length.
    length = insert(node, "Gather", insert(node, "Shape", codes), np.int64(axis))
    positions = insert(node, "Range", np.int64(0), length, np.int64(1))
    blocks = insert(node, "Div", positions, np.int64(attributes["block_size"]))
    return insert(node, "Gather", values, blocks, axis=axis)
