"""Puts integer weights and biases into the forms that runtimes look for."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from jax_ops.nnx._onnx import graphs
from jax_ops.nnx._onnx.graphs import constant, maker

# Below this share of large codes, two are hardly ever neighbours.
_RARE = 0.02


def simplify(graph: ir.Graph) -> None:
    """Transposes the codes themselves, so that a kernel comes straight from `DequantizeLinear`."""
    for node in graphs.nodes(graph, "Transpose"):
        source = maker(node.inputs[0], "DequantizeLinear")
        if not source or any(constant(value) is None for value in source.inputs):
            continue
        order = list(node.attributes.get_ints("perm") or ())
        attributes = {name: attribute.as_int() for name, attribute in source.attributes.items()}
        if "axis" in attributes:
            attributes["axis"] = order.index(attributes["axis"])
        arrays = (constant(value) for value in source.inputs)
        moved = (array.transpose(order) if array.ndim == len(order) else array for array in arrays)
        graphs.replace_uses(node.outputs[0], graphs.add_dequantized(node, *moved, **attributes))


def integer_operands(node: ir.Node) -> tuple[ir.Node, ir.Node] | None:
    """What dequantises a product's input and kernel, if it can run on 8-bit integers."""
    x = maker(node.inputs[0], "DequantizeLinear", through=("Transpose", "Reshape", "MaxPool"))
    kernel = maker(node.inputs[1], "DequantizeLinear")
    if not (x and kernel) or "axis" in x.attributes or "block_size" in kernel.attributes:
        return None
    zero_points = constant(x.inputs[2]), constant(kernel.inputs[2])
    return (x, kernel) if all(z is not None and z.itemsize == 1 for z in zero_points) else None


def round_biases(graph: ir.Graph) -> None:
    """An integer operator adds its bias to sums, whose step is the input's times the kernel's."""
    for node in graphs.nodes(graph, "Conv", "Gemm"):
        bias = constant(node.inputs[2]) if len(node.inputs) > 2 else None
        if bias is None or bias.ndim != 1 or not (operands := integer_operands(node)):
            continue
        x, kernel = operands
        input_step, (codes, step, zero_point) = constant(x.inputs[1]), map(constant, kernel.inputs)
        if input_step is None or codes is None:
            continue
        if step.ndim:
            # A channel of zeros, or nearly so, has a step in which its bias would overflow.
            axis = kernel.attributes.get_int("axis")
            wider = np.maximum(step, np.abs(bias) / (input_step * 2**30))
            if (wider > step).any():
                ratios = np.expand_dims(step / wider, [a for a in range(codes.ndim) if a != axis])
                codes, step = np.rint(codes * ratios).astype(codes.dtype), wider
                node.replace_input_with(
                    1, graphs.add_dequantized(node, codes, step, zero_point, axis=axis)
                )
        sum_step = np.float32(step * input_step)
        rounded = np.rint(np.float64(bias) / sum_step)
        if np.abs(rounded).max() < 2**31:
            zeros, attributes = np.zeros(step.shape, np.int32), {"axis": 0} if step.ndim else {}
            value = graphs.add_dequantized(
                node, rounded.astype(np.int32), sum_step, zeros, **attributes
            )
            node.replace_input_with(2, value)


def avoid_saturation(model: ir.Model, examples: Sequence[np.ndarray]) -> None:
    """Stores a kernel as unsigned where its input often has large codes, as an image does.

    On x86 without VNNI, onnxruntime adds pairs of unsigned-by-signed products in 16 bits. Inputs
    that are mostly near code 0, as after a ReLU, seldom overflow that, and keep its speed.
    """
    products = graphs.nodes(model.graph, "Conv", "Gemm", "MatMul")
    operands = {node: pair for node in products if (pair := integer_operands(node))}
    input_codes = graphs.evaluate(model, [x.inputs[0] for x, _ in operands.values()], examples)
    for node, (x, kernel) in operands.items():
        codes, step, zero_point = map(constant, kernel.inputs)
        if codes is None or np.abs(np.int16(codes)).max() <= 64:
            continue
        is_signed = constant(x.inputs[2]) >= 32
        if not is_signed and np.mean(input_codes[x.inputs[0]] > 128) < _RARE:
            continue
        codes, zero_point = (np.uint8(np.int16(array) + 128) for array in (codes, zero_point))
        attributes = {name: attribute.as_int() for name, attribute in kernel.attributes.items()}
        node.replace_input_with(
            1, graphs.add_dequantized(node, codes, step, zero_point, **attributes)
        )


def pack(graph: ir.Graph) -> None:
    """Stores two codes in a byte where they fit, but integer operators take only whole bytes."""
    products = graphs.nodes(graph, "Conv", "Gemm", "MatMul")
    in_bytes = {operands[1] for operands in map(integer_operands, products) if operands}
    for node in graphs.nodes(graph, "DequantizeLinear"):
        codes, _, zero_point = map(constant, node.inputs)
        if codes is None or codes.dtype != np.int8 or node in in_bytes:
            continue
        if codes.min() >= -8 and codes.max() <= 7:
            node.replace_input_with(0, graphs.add_constant(graph, codes.astype(ml_dtypes.int4)))
            node.replace_input_with(
                2, graphs.add_constant(graph, zero_point.astype(ml_dtypes.int4))
            )
