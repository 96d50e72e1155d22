"""Which of an array's elements belongs to each place of a layer, through reshapes and transposes.

A layer has a frame: some axes, such as batch, height, width and channels. An index says where an
array has the element for each place in the frame, as a sum over digits of the place's coordinates.
With 32 channels in groups of 4, the index of a group's mean has the digit `channel // 4 % 8`.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax

from jax_ops._fuse.graph import KEEP_ORDER, Node


class Unknown(Exception):
    """The program does something that the pass cannot be certain of. The message says what."""


class Digit(NamedTuple):
    """It adds `coordinate // unit % extent * stride` to an element's row-major position."""

    axis: int
    unit: int
    extent: int
    stride: int


Index = tuple[Digit, ...]


def joined(digits: Iterable[Digit]) -> Index:
    """The one way to write them, so that equal indices compare as equal."""
    index: list[Digit] = []
    for digit in sorted(own for own in digits if own.extent > 1):
        last = index[-1] if index else None
        if last and (last.axis, last.unit * last.extent, last.stride * last.extent) == (
            digit.axis,
            digit.unit,
            digit.stride,
        ):
            index[-1] = last._replace(extent=last.extent * digit.extent)
        else:
            index.append(digit)
    return tuple(index)


def of_axes(shape: Sequence[int], frame_axes: Iterable[int]) -> Index:
    """For an array whose own axes are these axes of the frame."""
    pairs = zip(frame_axes, shape, strict=True)
    return assemble([[Digit(axis, 1, extent, 1)] for axis, extent in pairs], shape)


def axes_of(index: Index) -> set[int]:
    return {digit.axis for digit in index}


def extent_of(index: Iterable[Digit]) -> int:
    return math.prod(digit.extent for digit in index)


def by_axis(index: Index, shape: Sequence[int]) -> list[list[Digit]]:
    """For each of the array's own axes its digits, with strides that count within the axis."""
    found: list[list[Digit]] = [[] for _ in shape]
    for digit in index:
        step = 1
        for axis in reversed(range(len(shape))):
            limit = step * shape[axis]
            if digit.extent > 1 and digit.stride < limit:
                extent = min(digit.extent, limit // digit.stride)
                if digit.stride % step or digit.extent % extent or limit % (digit.stride * extent):
                    raise Unknown("a reshape cuts across its axes")
                found[axis].append(digit._replace(extent=extent, stride=digit.stride // step))
                digit = Digit(digit.axis, digit.unit * extent, digit.extent // extent, limit)
            step = limit
    return found


def assemble(axes: Sequence[Iterable[Digit]], shape: Sequence[int]) -> Index:
    """The inverse of `by_axis`. Along an axis of size 1, every place has the same element."""
    return joined(
        digit._replace(stride=digit.stride * math.prod(shape[axis + 1 :]))
        for axis, digits in enumerate(axes)
        for digit in digits
        if shape[axis] > 1
    )


def of_input(node: Node, which: int, index: Index) -> Index:
    """From the index of the output of a move, or of an elementwise operation."""
    shape = node.inputs[which].shape
    if node.name == "reshape" and node.params["dimensions"]:
        raise Unknown("a reshape also transposes")
    if node.name in KEEP_ORDER or (shape == node.output.shape and node.name != "transpose"):
        return index
    axes = by_axis(index, node.output.shape)
    if node.name == "transpose":
        sources = [node.params["permutation"].index(axis) for axis in range(len(shape))]
    else:
        sources = node.params.get("broadcast_dimensions", range(len(shape)))
    return assemble([axes[source] for source in sources], shape)


def of_output(node: Node, index: Index) -> Index:
    """From the index of the input of a node that only rearranges it."""
    if node.name != "transpose":
        return index
    axes = by_axis(index, node.inputs[0].shape)
    return assemble([axes[source] for source in node.params["permutation"]], node.output.shape)


def _orders(index: Index) -> tuple[list[Digit], list[Digit]]:
    """The digits from the slowest to the fastest: in the array, and in the frame."""
    in_array = sorted(index, key=lambda digit: -digit.stride)
    return in_array, sorted(index, key=lambda digit: (digit.axis, -digit.unit))


def _rearranged(array: jax.Array, old: list[Digit], new: list[Digit]) -> jax.Array:
    if old == new:
        return array
    return array.reshape([digit.extent for digit in old]).transpose([*map(old.index, new)])


def into_frame(array: jax.Array, index: Index, frame: Sequence[int]) -> jax.Array:
    """With the frame's axes. Those along which it does not vary have size 1."""
    in_array, in_frame = _orders(index)
    array = _rearranged(array, in_array, in_frame)
    # Between and round an axis's digits lie those along which the array is repeated.
    own: list[int] = []
    repeated: list[int] = []
    for axis in sorted(axes_of(index)):
        left = frame[axis]
        for digit in (each for each in in_frame if each.axis == axis):
            own += [1, digit.extent]
            repeated += [left // (digit.unit * digit.extent), digit.extent]
            left = digit.unit
        own.append(1)
        repeated.append(left)
    if own != repeated:
        array = jax.lax.broadcast_in_dim(array.reshape(own), repeated, range(len(own)))
    return array.reshape(
        [extent if axis in axes_of(index) else 1 for axis, extent in enumerate(frame)]
    )


def out_of_frame(array: jax.Array, index: Index, shape: Sequence[int]) -> jax.Array:
    """The inverse of `into_frame`, for an array in which nothing is repeated."""
    in_array, in_frame = _orders(index)
    return _rearranged(array, in_frame, in_array).reshape(shape)
