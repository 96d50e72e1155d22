"""Gives grids to the outputs of convolutions and to residual sums.

The model rounds each layer's input, but a runtime's integer operator needs a grid on its output as
well. Where the output goes on to the next layer's input, that grid serves. The rest are measured.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from jax_ops._lsq_grid import Codes
from jax_ops.nnx._onnx import graphs, weights
from jax_ops.nnx._onnx.graphs import constant, maker

# Rounding before these operators gives what rounding after them does.
_ONLY_MOVE = "Transpose", "Reshape", "MaxPool", "Identity"
_COMMUTE = *_ONLY_MOVE, "Relu"
_LEAST_HEADROOM = 1.25
_MOST_USUAL_HEADROOM = 4


class _Grid(NamedTuple):
    """Of codes from 0 to 255."""

    step: float
    zero_point: int


def add(model: ir.Model, examples: Sequence[np.ndarray]) -> None:
    graph = model.graph
    convolutions = [n for n in graphs.nodes(graph, "Conv") if weights.integer_operands(n)]
    # The model's own results keep their precision.
    convolutions = [n for n in convolutions if not _way_on(n.outputs[0])[-1].is_graph_output()]
    convolutions = _without_those_before_norms(convolutions)
    unknown = [node for node in convolutions if not _next_grid(node.outputs[0])]
    measured = dict(zip(unknown, _measure(model, unknown, examples), strict=True))
    for node in list(graph):
        wants_grid = node in convolutions or _is_integer_sum(node)
        if wants_grid and (grid := measured.get(node) or _next_grid(node.outputs[0])):
            _round(graph, node.outputs[0], grid)


def _without_those_before_norms(convolutions: list[ir.Node]) -> list[ir.Node]:
    """Channels differ so much in size before a batch norm that one grid would lose the small."""

    def feeds_a_norm(node: ir.Node) -> bool:
        users = _way_on(node.outputs[0])[-1].consumers()
        return any(user.op_type == "BatchNormalization" for user in users)

    kept = [node for node in convolutions if not feeds_a_norm(node)]
    if len(kept) < len(convolutions):
        warnings.warn(
            "to_onnx: convolutions that a BatchNorm follows will run in floating point. Call "
            "fold_batch_norm before you quantise.",
            stacklevel=5,
        )
    return kept


def _is_integer_sum(node: ir.Node) -> bool:
    terms = (maker(value, "DequantizeLinear", _ONLY_MOVE) for value in node.inputs)
    return node.op_type == "Add" and all(terms)


def _way_on(value: ir.Value) -> list[ir.Value]:
    """The value, and those that it alone becomes through operators that commute with rounding."""
    users = [node for node in value.consumers() if node.op_type != "Shape"]
    if len(users) == 1 and users[0].op_type in _COMMUTE and not value.is_graph_output():
        return [value, *_way_on(users[0].outputs[0])]
    return [value]


def _quantizers(value: ir.Value) -> dict[ir.Node, _Grid]:
    """The nodes that round a value, as it is or rearranged, to one step and all 256 codes."""
    found: dict[ir.Node, _Grid] = {}
    for node in value.consumers():
        if node.op_type == "Transpose":
            found |= _quantizers(node.outputs[0])
        elif node.op_type == "QuantizeLinear" and "axis" not in node.attributes:
            step, zero_point = map(constant, node.inputs[1:])
            is_clipped = any(user.op_type == "Clip" for user in node.outputs[0].consumers())
            if (
                step is not None
                and zero_point is not None
                and zero_point.dtype == np.uint8
                and not is_clipped
            ):
                found[node] = _Grid(float(step), int(zero_point))
    return found


def _next_grid(value: ir.Value) -> _Grid | None:
    """The widest of those that the value is going to get."""
    end = _way_on(value)[-1]
    grids = () if end.is_graph_output() else _quantizers(end).values()
    return max(grids, key=lambda grid: grid.step, default=None)


def _round(graph: ir.Graph, value: ir.Value, grid: _Grid) -> None:
    way = _way_on(value)
    # What follows may have nothing left to do, and would keep runtimes from fusing.
    for node, own in _quantizers(way[-1]).items():
        if own == grid:
            for user in node.outputs[0].consumers():
                graphs.replace_uses(user.outputs[0], node.inputs[0])
    _insert_pair(graph, value, grid)
    for later in way[1:]:
        if grid.zero_point == 0 and (relu := maker(later, "Relu")):
            graphs.replace_uses(later, relu.inputs[0])
        elif not maker(later, "Transpose"):
            _insert_pair(graph, later, grid)  # So that this operator runs on integers too.


def _insert_pair(graph: ir.Graph, value: ir.Value, grid: _Grid) -> None:
    arrays = np.float32(grid.step), np.uint8(grid.zero_point)
    parameters = [graphs.add_constant(graph, array) for array in arrays]
    quantize = ir.node("QuantizeLinear", [value, *parameters])
    dequantize = ir.node("DequantizeLinear", [quantize.outputs[0], *parameters])
    source = value.producer()
    assert source is not None
    source.append([quantize, dequantize])
    graphs.replace_uses(value, dequantize.outputs[0], but=quantize)


def _measure(
    model: ir.Model, convolutions: list[Any], examples: Sequence[np.ndarray]
) -> list[_Grid]:
    """The examples are few, so each range grows by as much as they fall short of the input's."""
    if not convolutions:
        return []
    values = [value for node in convolutions for value in (node.inputs[0], node.outputs[0])]
    arrays = graphs.evaluate(model, values, examples)
    grids, headrooms = [], []
    for node in convolutions:
        x, y = (np.nan_to_num(arrays[value]) for value in (node.inputs[0], node.outputs[0]))
        reach = _reach(maker(node.inputs[0], "DequantizeLinear", _ONLY_MOVE))
        headrooms.append(max(reach / max(np.abs(x).max(), reach / 255), _LEAST_HEADROOM))
        ends = np.array([y.min(initial=0), y.max(initial=0)], np.float32) * float(headrooms[-1])
        if any(maker(later, "Relu") for later in _way_on(node.outputs[0])):
            ends[0] = 0
        step, zero_point = Codes(0, 255, free_zero_point=True).covering(*ends)
        grids.append(_Grid(float(step), int(zero_point)))
    if np.median(headrooms) > _MOST_USUAL_HEADROOM:
        warnings.warn(
            "to_onnx: the example inputs fill little of the ranges that the model was calibrated "
            "for, so the grids that are measured on them may be poor. Pass a batch of real data.",
            stacklevel=5,
        )
    return grids


def _reach(dequantize: Any) -> float:
    """The largest size of a value on its grid."""
    step, zero_point = (float(constant(value)) for value in dequantize.inputs[1:])
    info = np.iinfo(constant(dequantize.inputs[2]).dtype)
    clip = maker(dequantize.inputs[0], "Clip")
    low, high = map(constant, clip.inputs[1:]) if clip else (info.min, info.max)
    return step * max(zero_point - float(low), float(high) - zero_point)
