"""The quantised form of each layer that `quantize_model` knows."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jax_ops._core.checks import Checks
from jax_ops._flax.rule import KernelAxes
from jax_ops.nnx._layers.lsq import LSQ
from jax_ops.nnx._layers.octree import OctreeConv, OctreeDeconv
from jax_ops.nnx._layers.parameters import Parameters, read_parameters
from jax_ops.nnx._layers.quantized import QuantConv, Quantized, QuantLinear
from jax_ops.nnx._quantization.paths import modules
from jax_ops.octree import Octree
from jax_ops.octree._ops.features import parse_features

Kind = Literal["linear", "conv", "attention", "embed", "conv_transpose", "resblock", "octree"]


class QuantLinearGeneral(Quantized, nnx.LinearGeneral):
    @property
    def _axes(self) -> KernelAxes:
        inputs, outputs = len(self.in_features), len(self.out_features)
        return KernelAxes(
            len(self.batch_axis) + inputs + outputs,
            inputs=tuple(range(-inputs - outputs, -outputs)),
            outputs=(
                *range(-inputs - outputs - len(self.batch_axis), -inputs - outputs),
                *range(-outputs, 0),
            ),
        )

    @property
    def _example_rank(self) -> int:
        return len(self.in_features)


class QuantEinsum(Quantized, nnx.Einsum):
    @property
    def _axes(self) -> KernelAxes:
        """The inputs are the axes that the equation sums over."""
        operands, result = self.einsum_str.split("->")
        letters, rank = operands.split(",")[1], len(self.kernel_shape)
        letters = letters.replace("...", "." * (rank - len(letters) + 3))
        inputs = tuple(axis for axis in range(-rank, 0) if letters[axis] not in result)
        outputs = tuple(axis for axis in range(-rank, 0) if axis not in inputs)
        return KernelAxes(rank, inputs, outputs)

    @property
    def _example_rank(self) -> int:
        return len(self._axes.inputs)


class QuantEmbed(Quantized, nnx.Embed):
    """Each row is an output channel of `attend`, whose query is the input that is quantised."""

    _weights_name: ClassVar[str] = "embedding"

    @property
    def _axes(self) -> KernelAxes:
        return KernelAxes(2, inputs=(-1,), outputs=(-2,))

    def __call__(self, inputs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        return nnx.Embed.__call__(self._stand_in(), inputs, *args, **kwargs)

    def attend(self, query: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        return nnx.Embed.attend(self._stand_in(), self._quantize_input(query), *args, **kwargs)


class QuantConvTranspose(Quantized, nnx.ConvTranspose):
    @property
    def _axes(self) -> KernelAxes:
        inputs, outputs = (-1, -2) if self.transpose_kernel else (-2, -1)
        return KernelAxes(2 + len(self.kernel_size), (inputs,), (outputs,), is_convolution=True)


def without_padding(layer: Any, x: Any, octree: Octree, depth: int) -> jax.Array:
    """Padding may hold anything, and must reach neither an input's step nor its gradient."""
    x, _ = parse_features(Checks(type(layer).__name__), x, octree, depth, layer.nonempty)
    return jnp.where(octree.mask(depth, layer.nonempty)[:, None], x, 0)


class _QuantizedOnOctree(Quantized):
    @property
    def _example_rank(self) -> int:
        return 1

    def __call__(self, x: Any, octree: Octree, depth: int) -> jax.Array:  # type: ignore[override]
        if self._needs_its_input:
            x = without_padding(self, x, octree, depth)
        return super().__call__(x, octree, depth)


class QuantOctreeConv(_QuantizedOnOctree, OctreeConv):
    @property
    def _axes(self) -> KernelAxes:
        return KernelAxes(3, is_convolution=True)


class QuantOctreeDeconv(_QuantizedOnOctree, OctreeDeconv):
    @property
    def _axes(self) -> KernelAxes:
        is_depthwise = self.groups == self.in_features == self.out_features
        inputs, outputs = (-2, -1) if is_depthwise else (-1, -2)
        return KernelAxes(3, (inputs,), (outputs,), is_convolution=True)


class QuantBlockLayer(Quantized, Parameters):
    """A convolution or the time projection of a `ResBlock`."""

    taps: tuple[int, ...]

    @property
    def _axes(self) -> KernelAxes:
        return KernelAxes(2 + len(self.taps), is_convolution=bool(self.taps))

    def read(self) -> dict[str, jax.Array]:
        return read_parameters(self._stand_in())

    @property
    def input_hook(self) -> Callable[[jax.Array], jax.Array] | None:
        return self._quantize_input if self._needs_its_input else None


class Form(NamedTuple):
    kind: Kind
    quantized: type[Quantized]


FORMS: dict[type, Form] = {
    nnx.Linear: Form("linear", QuantLinear),
    nnx.Conv: Form("conv", QuantConv),
    nnx.LinearGeneral: Form("attention", QuantLinearGeneral),
    nnx.Einsum: Form("attention", QuantEinsum),
    nnx.Embed: Form("embed", QuantEmbed),
    nnx.ConvTranspose: Form("conv_transpose", QuantConvTranspose),
    Parameters: Form("resblock", QuantBlockLayer),
    OctreeConv: Form("octree", QuantOctreeConv),
    OctreeDeconv: Form("octree", QuantOctreeDeconv),
}


class Weights(NamedTuple):
    """A kernel or an embedding."""

    path: str  # Of its layer, or its own if the layer is of no known kind.
    owner: str
    layer: nnx.Module
    kind: Kind | None
    variable: nnx.Variable[jax.Array]


def weights_of(model: nnx.Module) -> list[Weights]:
    """Of a user's own layers, every parameter with two axes or more counts."""
    found = []
    for path, layer in modules(model).items():
        if isinstance(layer, LSQ):
            continue
        kind = next((form.kind for base, form in FORMS.items() if isinstance(layer, base)), None)
        for name, variable in vars(layer).items():
            if not isinstance(variable, nnx.Variable):
                continue
            # A layer's kernel may be frozen as another type of variable, and a Param be a number.
            is_matrix = isinstance(variable, nnx.Param) and len(getattr(variable, "shape", ())) > 1
            if kind and name in ("kernel", "embedding"):
                found.append(Weights(path, path, layer, kind, variable))
            elif is_matrix and name not in ("bias", "scale"):
                found.append(Weights(f"{path}.{name}".lstrip("."), path, layer, None, variable))
    return found


def count(weights: list[Weights]) -> int:
    """How many numbers they hold. Those that are tied count once."""
    return sum({id(own.variable): math.prod(own.variable.shape) for own in weights}.values())
