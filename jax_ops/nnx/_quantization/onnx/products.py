"""Puts convolutions and matrix products into the forms that runtimes compute on integers."""

from typing import Any

import numpy as np
import onnx_ir as ir

from jax_ops.nnx._quantization.onnx import graphs
from jax_ops.nnx._quantization.onnx.graphs import ONLY_MOVE, constant, insert, maker

# On x86 without VNNI, onnxruntime adds pairs of unsigned-by-signed products in 16 bits. Two codes
# of this size, each times 255, still fit.
_LARGEST_SAFE_CODE = 64


def input_of(product: ir.Node) -> Any:
    """The node that dequantises a product's input."""
    return maker(product.inputs[0], "DequantizeLinear", ONLY_MOVE)


def _kernel_of(product: ir.Node) -> Any:
    return maker(product.inputs[1], "DequantizeLinear", ("Transpose",))


def _order_of_kernel(product: ir.Node) -> list[int]:
    """The axes of the stored codes, in the order in which the product reads them."""
    order, value = np.arange(constant(_kernel_of(product).inputs[0]).ndim), product.inputs[1]
    while transpose := maker(value, "Transpose"):
        order = np.array(transpose.attributes.get_ints("perm"))[order]
        value = transpose.inputs[0]
    return order.tolist()


def _output_axis(product: ir.Node) -> int:
    """Of the kernel."""
    return 0 if product.op_type == "Conv" or product.attributes.get_int("transB") else 1


def find(graph: ir.Graph) -> list[ir.Node]:
    """The products of bytes that have one step for the input, and one for each output channel."""
    return [node for node in graphs.nodes(graph, "Conv", "Gemm", "MatMul") if _suits_integers(node)]


def _suits_integers(product: ir.Node) -> bool:
    x, kernel = input_of(product), _kernel_of(product)
    if not (x and kernel) or "axis" in x.attributes or "block_size" in kernel.attributes:
        return False
    arrays = [constant(value) for value in (*x.inputs[1:], *kernel.inputs, *product.inputs[2:])]
    if any(array is None for array in arrays):
        return False
    _, input_zero_point, codes, step, zero_point, *_ = arrays
    if input_zero_point.dtype != np.uint8 or codes.dtype != np.int8 or zero_point.any():
        return False
    if product.op_type != "Conv" and codes.ndim != 2:
        return False
    output_axis = _order_of_kernel(product)[_output_axis(product)]
    return not step.ndim or kernel.attributes.get_int("axis") == output_axis


def make_integer(products: list[ir.Node]) -> None:
    """Gives each product operands that come straight from `DequantizeLinear` nodes."""
    # A tied kernel is stored once, whatever else reads it.
    for kernel in dict.fromkeys(map(_kernel_of, products)):
        _recode(kernel)
    for weights in dict.fromkeys(product.inputs[1] for product in products):
        _transpose_codes([product for product in products if product.inputs[1] is weights])
    for product in products:
        grid = input_of(product).inputs[1:]
        codes = _codes_of(product.inputs[0], product)
        product.replace_input_with(0, insert(product, "DequantizeLinear", codes, *grid))
        if len(product.inputs) > 2:
            (_round_bias if product.op_type == "Conv" else _add_bias_afterwards)(product)


def _codes_of(value: Any, product: ir.Node) -> ir.Value:
    """The codes of a dequantised input, moved as its values were."""
    node = value.producer()
    if node.op_type == "DequantizeLinear":
        return node.inputs[0]
    codes = _codes_of(node.inputs[0], product)
    return insert(product, node.op_type, codes, *node.inputs[1:], **node.attributes)


def _recode(kernel: ir.Node) -> None:
    """Chooses codes that give the same weights, and with which no sum can saturate."""
    codes, step, zero_point = map(constant, kernel.inputs)
    largest = int(np.abs(codes.astype(np.int16)).max(initial=1))
    if largest > _LARGEST_SAFE_CODE:
        codes, zero_point = (np.uint8(np.int16(array) + 128) for array in (codes, zero_point))
    else:
        # The finer the kernel's step, the less a bias loses when it is rounded.
        factor = 2 ** int(np.log2(_LARGEST_SAFE_CODE / largest))
        codes, step = codes * factor, step / factor
    attributes = graphs.integer_attributes(kernel)
    recoded = insert(kernel, "DequantizeLinear", codes, step, zero_point, **attributes)
    recoded.type, recoded.shape = kernel.outputs[0].type, kernel.outputs[0].shape
    graphs.replace_uses(kernel.outputs[0], recoded)


def _transpose_codes(readers: list[ir.Node]) -> None:
    """For products that read one kernel in one order."""
    kernel, order = _kernel_of(readers[0]), _order_of_kernel(readers[0])
    codes, step, zero_point = kernel.inputs
    if order != sorted(order) and len(kernel.outputs[0].uses()) == 1:
        codes = graphs.add_constant(kernel.graph, constant(codes).transpose(order))
    elif order != sorted(order):
        codes = insert(kernel, "Transpose", codes, perm=order)
    for product in readers:
        attributes = {"axis": _output_axis(product)} if constant(step).ndim else {}
        weights = insert(product, "DequantizeLinear", codes, step, zero_point, **attributes)
        product.replace_input_with(1, weights)


def _add_bias_afterwards(product: ir.Node) -> None:
    """An integer matrix product may have a result in floating point, and so an exact bias."""
    add = ir.node("Add", [product.outputs[0], product.inputs[2]])
    product.append(add)
    product.resize_inputs(2)
    graphs.replace_uses(product.outputs[0], add.outputs[0], but=add)


def _round_bias(convolution: ir.Node) -> None:
    """An integer convolution adds it to sums, whose step is the input's times the kernel's."""
    kernel, bias = _kernel_of(convolution), constant(convolution.inputs[2])
    input_step, step = constant(input_of(convolution).inputs[1]), constant(kernel.inputs[1])
    # A channel of zeros, or nearly so, has a step in which its bias would overflow.
    least = np.abs(bias) / (input_step * 2**30)
    if (least > step).any():
        step = _widen_steps(convolution, np.maximum(step, least))
    sum_step = np.float32(step * input_step)
    codes = np.rint(np.float64(bias) / sum_step).astype(np.int32)
    zeros, attributes = np.zeros(step.shape, np.int32), {"axis": 0} if step.ndim else {}
    rounded = insert(convolution, "DequantizeLinear", codes, sum_step, zeros, **attributes)
    convolution.replace_input_with(2, rounded)


def _widen_steps(convolution: ir.Node, wider: np.ndarray) -> np.ndarray:
    codes, step, zero_point = _kernel_of(convolution).inputs
    if transpose := maker(codes, "Transpose"):
        codes = constant(transpose.inputs[0]).transpose(transpose.attributes.get_ints("perm"))
    else:
        codes = constant(codes)
    zero_point = np.broadcast_to(constant(zero_point), wider.shape)
    zero, ratios = (
        np.expand_dims(np.float64(array), tuple(range(1, codes.ndim)))
        for array in (zero_point, constant(step) / wider)
    )
    codes = (np.rint((codes - zero) * ratios) + zero).astype(codes.dtype)
    weights = insert(convolution, "DequantizeLinear", codes, wider, zero_point, axis=0)
    convolution.replace_input_with(1, weights)
    return wider
