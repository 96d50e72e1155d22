"""Every kind of layer as a product of matrices: `(groups, rows, features) @ (groups, features,
outputs)`. A convolution's rows are its patches.
"""

import copy
import dataclasses
import functools
import math
import string
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ops.nnx._layers.octree import OctreeConv, OctreeDeconv
from jax_ops.nnx._layers.quantized import Quantized
from jax_ops.nnx._quantization.kinds import QuantBlockLayer

# Positions go through a convolution in digits, which stay exact in any algorithm and precision.
_BASE = 1024


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one call of a layer uses its kernel and its input."""

    kernel_shape: tuple[int, ...]
    split_shape: tuple[int, ...]  # The kernel's, with the groups on an axis of their own.
    order: tuple[int, ...]  # Of those axes: the groups', the features' and the outputs'.
    groups: int
    features: int
    # The input's axes of groups and features. They count from the end, since `vmap` adds others.
    input_axes: tuple[int, ...] = (-1,)
    # Whether the result and the bias end in the groups and the outputs, in this order.
    is_plain: bool = True

    @property
    def outputs(self) -> int:
        return math.prod(self.kernel_shape) // (self.groups * self.features)

    def to_matrices(self, kernel: Any) -> Any:
        moved = kernel.reshape(self.split_shape).transpose(self.order)
        return moved.reshape(self.groups, self.features, self.outputs)

    def to_kernel(self, matrices: Any) -> Any:
        moved = matrices.reshape([self.split_shape[axis] for axis in self.order])
        return moved.transpose(np.argsort(self.order)).reshape(self.kernel_shape)

    def channels_of(self, x: Any) -> int:
        return math.prod(x.shape[axis] for axis in self.input_axes)


@dataclasses.dataclass(frozen=True)
class Product:
    """A call's layout, and for a convolution, which rows of its input make each patch."""

    layout: Layout
    # `(patches, taps)`, for one example. It has -1 where a tap falls outside.
    table: jax.Array | None = None
    input_rows: int = 1  # Of one example.


def product_of(layer: Any, x: jax.Array, *args: Any, **kwargs: Any) -> Product | None:
    """From the arguments of a call. It is None for an equation that is no product of matrices."""
    shape = layer._weights.shape
    if isinstance(layer, nnx.Einsum):
        equation = args[0] if args else kwargs.get("einsum_str")
        return _from_equation(equation or layer.einsum_str, shape, x.shape)
    if isinstance(layer, nnx.LinearGeneral):
        return _from_axes(layer, shape, x.ndim)
    if isinstance(layer, nnx.Embed):
        return Product(Layout(shape, shape, (1, 0), 1, shape[1]))
    if not layer._axes.is_convolution:
        return Product(Layout(shape, shape, (0, 1), 1, shape[0]))

    taps, is_transposed = math.prod(shape[:-2]), _has_inputs_last(layer)
    groups = getattr(layer, "groups", getattr(layer, "feature_group_count", 1))
    split = taps, shape[-2], groups, shape[-1] // groups
    order = (2, 0, 3, 1) if is_transposed else (2, 0, 1, 3)
    layout = Layout(shape, split, order, groups, taps * split[order[2]])
    identity = jnp.eye(taps, dtype=np.float32).reshape(*shape[:-2], 1, taps)
    identity = identity.swapaxes(-1, -2) if is_transposed else identity
    is_on_octree = isinstance(layer, OctreeConv | OctreeDeconv)
    extents = x.shape[-2:-1] if is_on_octree else x.shape[1 - len(shape) : -1]
    convolve = functools.partial(_convolve, layer, identity, args if is_on_octree else ())
    return Product(layout, _table(convolve, extents), math.prod(extents))


def _has_inputs_last(layer: Quantized) -> bool:
    return isinstance(layer, OctreeDeconv) or getattr(layer, "transpose_kernel", False)


def _table(convolve: Callable[[jax.Array], jax.Array], extents: tuple[int, ...]) -> jax.Array:
    """An image of positions, through a kernel that copies each tap, shows where the taps fall.

    So the layer itself accounts for its strides, dilations and padding, or for its octree.
    """
    count = math.prod(extents)
    positions = jnp.arange(1, count + 1, dtype=np.int32).reshape(*extents, 1)
    table, unit = jnp.int32(-1), 1
    while unit <= max(count, 1):
        digits = convolve((positions // unit % _BASE).astype(np.float32))
        table += unit * jnp.round(digits).astype(np.int32)
        unit *= _BASE
    return table.reshape(-1, table.shape[-1])


def _convolve(layer: Any, kernel: jax.Array, args: tuple[Any, ...], image: jax.Array) -> jax.Array:
    """As the layer does, but with this kernel, on one channel, and in float32."""
    if isinstance(layer, QuantBlockLayer):
        axes = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(image[None], kernel, (1, 1), "SAME", None, None, axes)
    plain = copy.copy(layer)
    vars(plain).update(
        kernel=nnx.Param(kernel),
        kernel_shape=kernel.shape,
        in_features=1,
        groups=1,
        feature_group_count=1,
        bias=None,
        use_bias=False,
        mask=None,
        dtype=np.float32,
        precision=jax.lax.Precision.HIGHEST,
        preferred_element_type=None,
        promote_dtype=lambda arrays, **_: arrays,
    )
    return super(Quantized, plain).__call__(image, *args)  # type: ignore[misc]


def _from_axes(layer: nnx.LinearGeneral, shape: tuple[int, ...], rank: int) -> Product:
    """Flax sorts the input's axes, and pairs them with the kernel's in that order."""
    shared, summed = (
        sorted(axis % rank - rank for axis in axes) for axes in (layer.batch_axis, layer.axis)
    )
    groups, features = math.prod(shape[: len(shared)]), math.prod(layer.in_features)
    order = tuple(range(len(shape)))
    return Product(Layout(shape, shape, order, groups, features, (*shared, *summed), not shared))


def _from_equation(
    equation: str, shape: tuple[int, ...], input_shape: tuple[int, ...]
) -> Product | None:
    of_input, of_kernel, of_result = _spell_out(equation, len(input_shape), len(shape))
    shared = [name for name in of_result if name in of_kernel and name in of_input]
    outputs = [name for name in of_result if name in of_kernel and name not in of_input]
    summed = [name for name in of_kernel if name in of_input and name not in of_result]
    rows = [name for name in of_input if name in of_result and name not in of_kernel]
    if len(shared + summed + outputs) != len(shape) or len(rows + shared + summed) != len(of_input):
        return None
    order = tuple(map(of_kernel.index, shared + summed + outputs))
    input_axes = tuple(of_input.index(name) - len(of_input) for name in shared + summed)
    extents = [input_shape[axis] for axis in input_axes]
    if len(set(order)) != len(order) or extents != [shape[axis] for axis in order[: len(extents)]]:
        return None
    groups, features = math.prod(extents[: len(shared)]), math.prod(extents[len(shared) :])
    is_plain = list(of_result) == rows + shared + outputs
    return Product(Layout(shape, shape, order, groups, features, input_axes, is_plain))


def _spell_out(equation: str, input_rank: int, kernel_rank: int) -> list[str]:
    """The equation's three terms, with letters in place of each ellipsis."""
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    counts = [
        rank - len(term.replace("...", ""))
        for term, rank in zip(terms, (input_rank, kernel_rank), strict=False)
    ]
    unused = "".join(letter for letter in string.ascii_letters if letter not in equation)
    return [
        term.replace("...", unused[len(unused) - count :])
        for term, count in zip(terms, [*counts, max(counts)], strict=True)
    ]
