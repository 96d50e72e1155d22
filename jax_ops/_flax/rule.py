"""How a layer is quantised, and the grids that this gives to its kernel and its input."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

from jax_ops._core.checks import Checks, Implementation
from jax_ops._ops.lsq.grid import Init
from jax_ops._ops.lsq.op import Convention

BlockSize = int | Literal["auto"] | None

_USUAL_BLOCK_SIZE = 64


class KernelAxes(NamedTuple):
    """What a kernel's axes are for. They count from its end, as a stack of layers has more."""

    rank: int
    inputs: tuple[int, ...] = (-2,)
    outputs: tuple[int, ...] = (-1,)
    is_convolution: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule:
    """The keywords that `QuantLinear` describes. Its `init` is `init_method` here, as in Linen."""

    weight_bits: int
    input_bits: int | None
    per_channel: bool
    block_size: BlockSize
    init_method: Init
    axis_name: Hashable | None
    convention: Convention
    implementation: Implementation

    @classmethod
    def of(cls, layer: Any) -> "Rule":
        """From a layer's attributes of the same names."""
        return cls(**{field.name: getattr(layer, field.name) for field in dataclasses.fields(cls)})

    def for_weights(
        self, check: Checks, shape: tuple[int, ...], axes: KernelAxes
    ) -> dict[str, Any]:
        """The arguments of the `LSQ` for a kernel of this shape."""
        axis, block_size = self._steps_of_kernel(check, shape, axes)
        # In ResNet-18, clipping the kernels costs more than it gains, down to 4 bits.
        has_enough_bits = isinstance(self.weight_bits, int) and self.weight_bits >= 4
        keeps_its_largest = self.init_method == "auto" and axes.is_convolution and has_enough_bits
        return {
            "bits": self.weight_bits,
            "axis": axis,
            "block_size": block_size,
            "init": "minmax" if keeps_its_largest else self.init_method,
            "convention": self.convention,
            "implementation": self.implementation,
        }

    def for_inputs(self, example_rank: int) -> dict[str, Any]:
        """Likewise for the input. The zero point fits the grid to inputs of one sign or of both."""
        return {
            "bits": self.input_bits,
            "signed": False,
            "learn_zero_point": True,
            "init": self.init_method,
            "example_rank": example_rank,
            "axis_name": self.axis_name,
            "convention": self.convention,
            "implementation": self.implementation,
        }

    def _steps_of_kernel(
        self, check: Checks, shape: tuple[int, ...], axes: KernelAxes
    ) -> tuple[int | None, int | None]:
        """The axis and the block size."""
        per_channel = check.flag("per_channel", self.per_channel)
        longest = max(reversed(axes.inputs), key=lambda axis: shape[axis], default=-1)
        if isinstance(self.block_size, str):
            check.choice("block_size", self.block_size, ["auto"])
            # With one step for a long channel, a language model's few large weights leave the rest
            # no codes. But an integer product with a quantised input needs that one step.
            has_few_bits = isinstance(self.weight_bits, int) and self.weight_bits <= 4
            is_long_matrix = not axes.is_convolution and shape[longest] > _USUAL_BLOCK_SIZE
            if per_channel and has_few_bits and self.input_bits is None and is_long_matrix:
                return longest, _USUAL_BLOCK_SIZE
        elif self.block_size is not None:
            block_size = check.integer("block_size", self.block_size, 1)
            if not per_channel:
                check.refuse("per_channel", "be True with a block_size", False)
            # Blocks would give a stem or a depthwise convolution a step for every few weights.
            if not (axes.is_convolution and shape[longest] < block_size):
                return longest, block_size
        if not per_channel or not axes.outputs:
            return None, None
        if len(axes.outputs) > 1 and len(axes.inputs) == 1:
            # As in attention's (features, heads, depth): one block holds all of a channel.
            return axes.inputs[0], shape[axes.inputs[0]]
        return axes.outputs[-1], None
