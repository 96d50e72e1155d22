"""Small steps on ONNX graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes import common as passes
from onnxruntime.capi import onnxruntime_pybind11_state as errors


def nodes(graph: ir.Graph, *operators: str) -> list[ir.Node]:
    return [node for node in graph if node.op_type in operators]


def maker(value: ir.Value | None, operator: str, through: Sequence[str] = ()) -> ir.Node | None:
    """The node of this operator that made the value, with only some others on the way."""
    node = value.producer() if value else None
    if node and node.op_type in through:
        return maker(node.inputs[0], operator, through)
    return node if node and node.op_type == operator else None


def constant(value: ir.Value | None) -> Any:
    """Its array, or None if it is computed."""
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return None if tensor is None else tensor.numpy()


def add_constant(graph: ir.Graph, array: Any) -> ir.Value:
    tensor = ir.tensor(np.array(array, order="C"))
    name = f"jax_ops_constant_{len(graph.initializers)}"
    value = ir.Value(
        name=name,
        type=ir.TensorType(tensor.dtype),
        shape=ir.Shape(np.shape(array)),
        const_value=tensor,
    )
    graph.register_initializer(value)
    return value


def add_dequantized(
    before: ir.Node, codes: Any, step: Any, zero_point: Any, **attributes: int
) -> ir.Value:
    assert before.graph is not None and isinstance(before.graph, ir.Graph)
    inputs = [add_constant(before.graph, array) for array in (codes, step, zero_point)]
    node = ir.node("DequantizeLinear", inputs, attributes)
    before.prepend(node)
    return node.outputs[0]


def replace_uses(old: ir.Value, new: ir.Value | None, but: ir.Node | None = None) -> None:
    for node, index in tuple(old.uses()):
        if node is not but:
            node.replace_input_with(index, new)


def finish(model: ir.Model) -> onnx.ModelProto:
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    return ir.to_proto(model)


def run(
    model: onnx.ModelProto, inputs: Sequence[np.ndarray], optimise: bool = True
) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # Errors only. An unfinished graph has unused constants.
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
    except (errors.NotImplemented, errors.InvalidGraph) as error:
        raise ValueError(
            "to_onnx: onnxruntime cannot run the converted model. If the model computes in half "
            f"precision, convert a float32 form of it. The runtime said: {error}"
        ) from error
    return session.run(
        None, {own.name: x for own, x in zip(model.graph.input, inputs, strict=True)}
    )


def evaluate(
    model: ir.Model, values: Sequence[Any], inputs: Sequence[np.ndarray]
) -> dict[Any, np.ndarray]:
    """What some inner values hold, in the graph as it is written."""
    if not (distinct := list(dict.fromkeys(values))):
        return {}
    passes.NameFixPass()(model)
    proto = ir.to_proto(model)
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in distinct)
    return dict(zip(distinct, run(proto, inputs, optimise=False), strict=True))
