"""Small steps on ONNX graphs."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes import common as passes
from onnxruntime.capi import onnxruntime_pybind11_state as errors

Batch = Sequence[np.ndarray]  # The arrays of one call.

_RUNTIME_ERRORS = (
    errors.Fail,
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.NotImplemented,
    errors.RuntimeException,
)
# These operators only move or pick elements, so they keep values on their grid.
ONLY_MOVE = "Transpose", "Reshape", "MaxPool", "Identity"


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


def users(value: ir.Value) -> list[ir.Node]:
    """The nodes that read its elements."""
    return [node for node in value.consumers() if node.op_type != "Shape"]


def integer_attributes(node: ir.Node) -> dict[str, int]:
    return {name: attribute.as_int() for name, attribute in node.attributes.items()}


def add_constant(graph: Any, array: Any) -> ir.Value:
    tensor = ir.tensor(np.array(array, order="C"))
    names = (f"jax_ops_constant_{n}" for n in itertools.count(len(graph.initializers)))
    name = next(name for name in names if name not in graph.initializers)
    value = ir.Value(
        name=name,
        type=ir.TensorType(tensor.dtype),
        shape=ir.Shape(np.shape(array)),
        const_value=tensor,
    )
    graph.register_initializer(value)
    return value


def insert(before: ir.Node, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
    """Adds a node and gives its result. Inputs that are arrays become constants."""
    values = [x if isinstance(x, ir.Value) else add_constant(before.graph, x) for x in inputs]
    node = ir.node(operator, values, attributes)
    before.prepend(node)
    return node.outputs[0]


def replace_uses(old: Any, new: Any, but: ir.Node | None = None) -> None:
    for node, index in tuple(old.uses()):
        if node is not but:
            node.replace_input_with(index, new)
    if old.is_graph_output():
        outputs = old.graph.outputs
        new.type, new.shape = old.type, old.shape
        for index in [index for index, output in enumerate(outputs) if output is old]:
            outputs[index] = new


def tidy(model: ir.Model) -> onnx.ModelProto:
    """Evens out what jax2onnx gives, so that the later steps have fewer forms to know."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.type is None:
                value.shape = None  # It cannot be stored alone, and would be logged.
    # A tied kernel comes once for each of its uses.
    passes.DeduplicateHashedInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    # A ReLU that the model took before jax2onnx replaced it comes as a maximum.
    for node in nodes(model.graph, "Max"):
        x, *others = node.inputs
        floor: Any = constant(others[0]) if len(others) == 1 else None
        if np.array_equal(floor, 0) and floor.dtype == np.float32:
            rectified = insert(node, "Relu", x)
            rectified.type, rectified.shape = node.outputs[0].type, node.outputs[0].shape
            replace_uses(node.outputs[0], rectified)
    return finish(model)


def remove_unused(model: ir.Model) -> None:
    passes.RemoveUnusedNodesPass()(model)


def finish(model: ir.Model) -> onnx.ModelProto:
    remove_unused(model)
    passes.NameFixPass()(model)
    return ir.to_proto(model)


def run(
    model: onnx.ModelProto, batches: Sequence[Batch], optimise: bool = True
) -> list[list[np.ndarray]]:
    """The outputs for each batch."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # What goes wrong is raised.
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    names = [value.name for value in model.graph.input]
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        return [session.run(None, dict(zip(names, batch, strict=True))) for batch in batches]
    except _RUNTIME_ERRORS as error:
        raise ValueError(
            "to_onnx: onnxruntime cannot run the converted model. If the model computes in half "
            f"precision, convert a float32 form of it. The runtime said: {error}"
        ) from error


def evaluate(
    model: ir.Model, values: Sequence[Any], batches: Sequence[Batch]
) -> dict[Any, tuple[np.ndarray, ...]]:
    """What some inner values hold for each batch, in the graph as it is written."""
    distinct = list(dict.fromkeys(values))
    proto = finish(model)
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in distinct)
    results = run(proto, batches, optimise=False)
    return dict(zip(distinct, zip(*results, strict=True), strict=True))
