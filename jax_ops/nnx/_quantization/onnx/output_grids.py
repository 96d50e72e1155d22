"""Chooses the convolutions whose outputs may be rounded, and their grids.

The model rounds each layer's input, but a runtime's integer convolution rounds its output as well,
with one step for all channels. That costs nothing where the model is about to round the output to
the same grid. It costs little where all that becomes of the output is soon rounded about as
coarsely, as in a residual block. Any other convolution stays in floating point.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from jax_ops.nnx._quantization.onnx import graphs, products
from jax_ops.nnx._quantization.onnx.graphs import ONLY_MOVE, Batch, constant, maker

# Rounding both before and after these operators gives what rounding after them does.
_LIMIT = "Relu", "Clip", "Min", "Max"
_REARRANGE = "Concat", "Slice", "Split", "Gather", "Pad", "Expand", "Squeeze", "Unsqueeze"
_COMMUTE = *ONLY_MOVE, *_LIMIT, *_REARRANGE
# These pass an error on, and hardly enlarge it.
_MILD = "Add", "Sub", "Gelu", "Elu", "LeakyRelu", "HardSwish", "AveragePool"

# A measured grid's step may be so many times that of the model's next rounding.
_MOST_COARSENESS = 8
# A measured range grows by at least this factor, for the inputs that it was not measured on.
_LEAST_HEADROOM = 1.25
# Examples that span less of some convolution's input grid are too unlike the model's data.
_LEAST_FILL = 1 / 8


class Grid(NamedTuple):
    """Of codes from 0 to 255."""

    step: float
    zero_point: int

    def squared_error(self, x: np.ndarray) -> float:
        codes = np.clip(np.rint(x / self.step), -self.zero_point, 255 - self.zero_point)
        return float(np.square(codes * self.step - x).sum())


class _Rounding(NamedTuple):
    """One of the model's quantisers that a value reaches."""

    quantize: Any
    is_direct: bool  # Whether only operators that commute with rounding are on the way.
    gain: float  # The factor by which the value's rounding noise changes on the way.

    @property
    def grid(self) -> Grid:
        step, zero_point = map(constant, self.quantize.inputs[1:])
        return Grid(float(step), int(zero_point))


def exact(convolutions: Sequence[ir.Node]) -> dict[ir.Node, Grid]:
    """The grids that change no result, since the model rounds to them next."""
    grids = {}
    for node in convolutions:
        roundings = _next_roundings(node.outputs[0])
        if all(own.is_direct for own in roundings) and len({own.grid for own in roundings}) == 1:
            grids[node] = roundings[0].grid
    return grids


def measured(
    model: ir.Model, convolutions: Sequence[ir.Node], batches: Sequence[Batch]
) -> dict[ir.Node, Grid]:
    """Grids that the model does not have. The first batch holds the user's examples."""
    roundings = {node: _next_roundings(node.outputs[0]) for node in convolutions}
    known = exact(convolutions)
    wanted = [
        node
        for node, own in roundings.items()
        if own and node not in known and not any(map(_feeds_single_channels, own))
    ]
    if not wanted:
        return {}
    values = [node.inputs[0] for node in convolutions] + [node.outputs[0] for node in wanted]
    arrays = graphs.evaluate(model, values, batches)
    fills = {node: _fill(node, arrays[node.inputs[0]][0]) for node in convolutions}
    if min(fills.values()) < _LEAST_FILL:
        return {}
    grids = {}
    for node in wanted:
        y = np.concatenate([array.ravel() for array in arrays[node.outputs[0]]])
        grid = _grid_for(node, y, max(1 / fills[node], _LEAST_HEADROOM), roundings[node])
        if all(grid.step * own.gain <= _MOST_COARSENESS * own.grid.step for own in roundings[node]):
            grids[node] = grid
    return grids


def _next_roundings(output: ir.Value) -> list[_Rounding]:
    """Where the model next rounds all that a value becomes. Empty if some of it goes elsewhere."""
    found, pending = [], [(output, True, 1.0)]
    seen = set(pending)
    while pending:
        value, is_direct, gain = pending.pop()
        if value.is_graph_output():
            return []
        for node in graphs.users(value):
            if _rounds_to_bytes(node):
                found.append(_Rounding(node, is_direct, gain))
                continue
            if (own_gain := _gain_of(node)) is None:
                return []
            way = is_direct and node.op_type in _COMMUTE, gain * own_gain
            following = [(result, *way) for result in node.outputs]
            pending += [state for state in following if state not in seen]
            seen.update(following)
    return found


def _gain_of(node: ir.Node) -> float | None:
    """The factor by which an operator changes noise. None if it may enlarge one channel's."""
    if node.op_type in _COMMUTE + _MILD or _is_part_of_silu(node):
        return 1
    if node.op_type in ("ReduceMean", "ReduceSum") and (count := _count_of_terms(node)):
        return math.sqrt(count) if node.op_type == "ReduceSum" else 1 / math.sqrt(count)
    if node.op_type in ("Mul", "Div"):
        factor = constant(node.inputs[1])
        if factor is not None and factor.size == 1 and factor.item():
            return abs(factor.item() if node.op_type == "Mul" else 1 / factor.item())
    return None


def _rounds_to_bytes(node: ir.Node) -> bool:
    if node.op_type != "QuantizeLinear" or "axis" in node.attributes:
        return False
    step, zero_point = map(constant, node.inputs[1:])
    return step is not None and zero_point is not None and zero_point.dtype == np.uint8


def _is_part_of_silu(node: ir.Node) -> bool:
    if node.op_type == "Sigmoid":
        users = graphs.users(node.outputs[0])
        return all(user.op_type == "Mul" and node.inputs[0] in user.inputs for user in users)
    sigmoids = [maker(value, "Sigmoid") for value in node.inputs]
    return node.op_type == "Mul" and any(own and own.inputs[0] in node.inputs for own in sigmoids)


def _count_of_terms(reduction: Any) -> int | None:
    """How many elements make each result, if the graph says."""
    x, *others = reduction.inputs
    axes = constant(others[0]) if others else None
    if x.shape is None or axes is None:
        return None
    extents = [x.shape[int(axis)] for axis in axes]
    return math.prod(extents) if all(isinstance(n, int) for n in extents) else None


def _feeds_single_channels(rounding: _Rounding) -> bool:
    """A depthwise layer does not mix a small channel with large ones, and may scale it up."""
    pending = [rounding.quantize]
    while pending:
        node = pending.pop()
        if node.op_type == "Conv" and node.attributes.get_int("group", 1) > 1:
            return True
        if node.op_type in ("QuantizeLinear", "DequantizeLinear", *_COMMUTE):
            pending += graphs.users(node.outputs[0])
    return False


def _fill(convolution: ir.Node, x: np.ndarray) -> float:
    """The share of its grid that a convolution's input spans."""
    dequantize = products.input_of(convolution)
    clip = maker(dequantize.inputs[0], "Clip")
    low, high = map(constant, clip.inputs[1:]) if clip else (0, 255)
    return float(np.ptp(x) / (constant(dequantize.inputs[1]) * (int(high) - int(low))))


def _grid_for(node: ir.Node, y: np.ndarray, headroom: float, roundings: list[_Rounding]) -> Grid:
    if _is_rectified(node.outputs[0]):
        y = np.maximum(y, 0)
    low, high = (headroom * float(end) for end in (y.min(initial=0), y.max(initial=0)))
    step = max((high - low) / 255, min(own.grid.step for own in roundings) / 256)
    # A grid that the model has spares one of the value's uses a second rounding.
    candidates = [own.grid for own in roundings if own.is_direct]
    candidates.append(Grid(step, round(-low / step)))
    return min(candidates, key=lambda grid: grid.squared_error(y))


def _way_on(value: ir.Value) -> list[ir.Value]:
    """The value, and those that it alone becomes by moves and ReLUs."""
    users = graphs.users(value)
    if len(users) == 1 and users[0].op_type in (*ONLY_MOVE, "Relu"):
        return [value, *_way_on(users[0].outputs[0])]
    return [value]


def _is_rectified(value: ir.Value) -> bool:
    return any(maker(later, "Relu") for later in _way_on(value))


def apply(convolution: ir.Node, grid: Grid) -> list[ir.Node]:
    """Rounds a convolution's output. Gives the `DequantizeLinear` nodes that this adds."""
    output, *later = _way_on(convolution.outputs[0])
    added = [_round(output, grid)]
    for value in later:
        if grid.zero_point == 0 and (relu := maker(value, "Relu")):
            graphs.replace_uses(value, relu.inputs[0])
        elif maker(value, "MaxPool"):
            added.append(_round(value, grid))  # So that it runs on integers too.
    return added


def _round(value: Any, grid: Grid) -> ir.Node:
    source = value.producer()
    arrays = np.float32(grid.step), np.uint8(grid.zero_point)
    parameters = [graphs.add_constant(source.graph, array) for array in arrays]
    quantize = ir.node("QuantizeLinear", [value, *parameters])
    dequantize = ir.node("DequantizeLinear", [quantize.outputs[0], *parameters])
    source.append([quantize, dequantize])
    graphs.replace_uses(value, dequantize.outputs[0], but=quantize)
    return dequantize
