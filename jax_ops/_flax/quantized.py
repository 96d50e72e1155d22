"""Which grids a quantised layer gives to its kernel and its input."""

from collections.abc import Hashable
from typing import Any, Literal, NamedTuple, Protocol

from jax_ops._core.checks import Checks, Implementation
from jax_ops._ops.lsq.grid import Init
from jax_ops._ops.lsq.op import Convention

BlockSize = int | Literal["auto"] | None

_USUAL_BLOCK_SIZE = 64


class QuantizedConfig(Protocol):
    """What a quantised layer adds to the float one."""

    weight_bits: int
    input_bits: int | None
    per_channel: bool
    block_size: BlockSize
    init_method: Init
    axis_name: Hashable | None
    convention: Convention
    implementation: Implementation


class KernelAxes(NamedTuple):
    """What a kernel's axes are for. They count from its end, as a stack of layers has more."""

    rank: int
    inputs: tuple[int, ...] = (-2,)
    outputs: tuple[int, ...] = (-1,)
    is_convolution: bool = False


def for_weights(layer: QuantizedConfig, shape: tuple[int, ...], axes: KernelAxes) -> dict[str, Any]:
    """The arguments of the `LSQ` for a quantised layer's kernel, which has this shape."""
    axis, block_size = _steps_of_kernel(layer, shape, axes)
    # In ResNet-18, clipping the kernels costs more than it gains, down to 4 bits.
    has_enough_bits = isinstance(layer.weight_bits, int) and layer.weight_bits >= 4
    keeps_its_largest = layer.init_method == "auto" and axes.is_convolution and has_enough_bits
    return {
        "bits": layer.weight_bits,
        "axis": axis,
        "block_size": block_size,
        "init": "minmax" if keeps_its_largest else layer.init_method,
        "convention": layer.convention,
        "implementation": layer.implementation,
    }


def _steps_of_kernel(
    layer: QuantizedConfig, shape: tuple[int, ...], axes: KernelAxes
) -> tuple[int | None, int | None]:
    """The axis and the block size."""
    check = Checks(type(layer).__qualname__)
    per_channel = check.flag("per_channel", layer.per_channel)
    longest = max(reversed(axes.inputs), key=lambda axis: shape[axis], default=-1)
    if isinstance(layer.block_size, str):
        check.choice("block_size", layer.block_size, ["auto"])
        # With one step for a long channel, a language model's few large weights leave the rest no
        # codes. But an integer product with a quantised input needs that one step.
        has_few_bits = isinstance(layer.weight_bits, int) and layer.weight_bits <= 4
        is_long_matrix = not axes.is_convolution and shape[longest] > _USUAL_BLOCK_SIZE
        if per_channel and has_few_bits and layer.input_bits is None and is_long_matrix:
            return longest, _USUAL_BLOCK_SIZE
    elif layer.block_size is not None:
        block_size = check.integer("block_size", layer.block_size, 1)
        if not per_channel:
            check.refuse("per_channel", "be True with a block_size", False)
        # Blocks would give a stem or a depthwise convolution a step for every few weights.
        if not (axes.is_convolution and shape[longest] < block_size):
            return longest, block_size
    if not per_channel or not axes.outputs:
        return None, None
    if len(axes.outputs) > 1 and len(axes.inputs) == 1:
        # As in attention's (features, heads, depth): one block holds all of a channel's weights.
        return axes.inputs[0], shape[axes.inputs[0]]
    return axes.outputs[-1], None


def for_inputs(layer: QuantizedConfig, example_rank: int) -> dict[str, Any]:
    """Likewise for its input. The zero point fits the grid to inputs of one sign or of both."""
    return {
        "bits": layer.input_bits,
        "signed": False,
        "learn_zero_point": True,
        "init": layer.init_method,
        "example_rank": example_rank,
        "axis_name": layer.axis_name,
        "convention": layer.convention,
        "implementation": layer.implementation,
    }
