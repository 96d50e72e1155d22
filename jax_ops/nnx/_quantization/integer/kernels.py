"""A layer's kernel of any rank, as a packed matrix."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_ops._core.checks import Implementation
from jax_ops._ops.lsq.grid import Sharing
from jax_ops._ops.quantized_matmul.op import quantized_matmul
from jax_ops._ops.quantized_matmul.packing import (
    PANEL,
    PackedWeight,
    Packing,
    codes_of,
    pack,
    values_of,
    without_panels,
)


@dataclasses.dataclass(frozen=True)
class KernelForm:
    """The matrix has a column for each place along `outputs`, and a row for each along the rest.

    The steps lie as in `lsq`, by `step_axis` and `block_size`. No axis counts from the end.
    """

    shape: tuple[int, ...]
    dtype: str
    bits: int
    outputs: tuple[int, ...]
    step_axis: int | None
    block_size: int | None

    @property
    def sharing(self) -> Sharing:
        return Sharing(self.shape, self.step_axis, self.block_size)

    @property
    def inputs(self) -> tuple[int, ...]:
        """The axis of the blocks comes last, so that a block's rows are adjacent."""
        others = (axis for axis in range(len(self.shape)) if axis not in self.outputs)
        return tuple(sorted(others, key=lambda axis: axis == self.step_axis))

    @property
    def padding(self) -> int:
        """The zeros after the last input axis, without which a block could span two of its runs."""
        if self.block_size is None or len(self.inputs) == 1:
            return 0
        return -self.shape[self.inputs[-1]] % self.block_size

    def extents(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes)

    @property
    def padded_inputs(self) -> tuple[int, ...]:
        extents = self.extents(self.inputs)
        return (*extents[:-1], extents[-1] + self.padding) if self.padding else extents

    @property
    def packing(self) -> Packing:
        features, columns = math.prod(self.padded_inputs), math.prod(self.extents(self.outputs))
        return Packing(features, columns, self.bits, self.block_size or max(features, 1))

    def takes(self, x: jax.Array) -> bool:
        """Whether `x` ends in the kernel's input axes."""
        extents = self.extents(self.inputs)
        return bool(extents) and x.shape[-len(extents) :] == extents

    def pad_inputs(self, array: jax.Array, last_input: int) -> jax.Array:
        margins = [(0, 0)] * array.ndim
        margins[last_input] = 0, self.padding
        return jnp.pad(array, margins) if self.padding else array

    def to_kernel(self, matrix: jax.Array) -> jax.Array:
        padded = matrix.reshape(*self.padded_inputs, *self.extents(self.outputs))
        order = *self.inputs, *self.outputs
        array = padded[tuple(map(slice, self.extents(order)))]
        return jnp.moveaxis(array, range(array.ndim), order)


class Packed(nnx.Variable[jax.Array]):
    """Codes or their steps. It is no `nnx.Param`, so gradients and optimisers pass it over."""


class PackedKernel(nnx.Module):
    """Like the kernel that it replaces, its arrays have leading axes in a stack of layers."""

    # Whether `multiply` and `take_columns` may be used. `unpack` always may.
    runs_packed = True

    def __init__(
        self, words: Any, steps: Any, form: KernelForm, implementation: Implementation = "auto"
    ) -> None:
        self.words, self.steps = Packed(words), Packed(steps)
        self.form, self.implementation = form, implementation

    @property
    def weight(self) -> PackedWeight:
        return PackedWeight(self.words[...], self.steps[...], self.form.packing)

    @property
    def stack(self) -> tuple[int, ...]:
        return self.words.shape[:-3]

    def unpack(self) -> jax.Array:
        matrix = self.weight.unpack(self.form.dtype)
        return _over_stack(self.form.to_kernel, len(self.stack))(matrix)

    def codes_and_steps(self) -> tuple[jax.Array, jax.Array]:
        """In the shapes that `lsq` has for them."""
        return _codes_and_steps(self.words[...], self.steps[...], self.form)

    def multiply(self, x: jax.Array) -> jax.Array:
        """Turns the input axes, at the end of `x`, into the output axes."""
        form, leading = self.form, x.shape[: x.ndim - len(self.form.inputs)]
        rows = form.pad_inputs(x, -1).reshape(*leading, form.packing.features)
        y = quantized_matmul(rows, self.weight, implementation=self.implementation)
        return y.reshape(*leading, *form.extents(form.outputs))

    def take_columns(self, indices: jax.Array) -> jax.Array:
        """A row for each index. As in `jnp.take`, one that is out of range gives NaN."""
        return _take_columns(self.words[...], self.steps[...], indices, self.form)


def _over_stack(function: Callable[..., Any], axes: int) -> Callable[..., Any]:
    for _ in range(axes):
        function = jax.vmap(function)
    return function


@functools.partial(jax.jit, static_argnums=2)
def pack_kernel(codes: jax.Array, steps: jax.Array, form: KernelForm) -> PackedWeight:
    """From the shapes that `lsq` has for them."""
    order, packing = (*form.inputs, *form.outputs), form.packing

    def pack_one(codes: jax.Array, steps: jax.Array) -> PackedWeight:
        matrix = form.pad_inputs(codes.transpose(order), len(form.inputs) - 1)
        if form.block_size is None:
            by_column = [n if axis in form.outputs else 1 for axis, n in enumerate(form.shape)]
            steps = jnp.broadcast_to(form.sharing.align(steps), by_column)
        steps = steps.transpose(order).reshape(packing.blocks, packing.columns)
        return pack(matrix.reshape(packing.features, packing.columns), steps, packing)

    return _over_stack(pack_one, codes.ndim - len(form.shape))(codes, steps)


@functools.partial(jax.jit, static_argnums=2)
def _codes_and_steps(words: jax.Array, steps: jax.Array, form: KernelForm) -> Any:
    order, packing = (*form.inputs, *form.outputs), form.packing

    def of_one(*arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
        words, steps = (without_panels(array, packing.columns) for array in arrays)
        codes = codes_of(words, packing).reshape(-1, packing.columns)[: packing.features]
        if form.block_size is None:
            by_column = steps.reshape(form.extents(form.outputs))
            steps = by_column[
                tuple(slice(None) if a == form.step_axis else 0 for a in form.outputs)
            ]
        else:
            steps = steps.reshape([form.sharing.steps[axis] for axis in order])
            steps = jnp.moveaxis(steps, range(steps.ndim), order)
        return form.to_kernel(codes).astype(jnp.int8), steps

    return _over_stack(of_one, words.ndim - 3)(words, steps)


@functools.partial(jax.jit, static_argnums=3)
def _take_columns(words: jax.Array, steps: jax.Array, indices: jax.Array, form: KernelForm) -> Any:
    columns = form.packing.columns
    indices = indices if indices.dtype.itemsize >= 4 else indices.astype(jnp.int32)
    indices = jnp.where(indices < 0, indices + columns, indices)
    exists = (indices >= 0) & (indices < columns)
    panel, lane = jnp.divmod(jnp.where(exists, indices, 0), PANEL)
    sharding = jax.typeof(indices).sharding
    placed = sharding.update(spec=jax.P(*sharding.spec, None))
    options: Any = {"out_sharding": placed} if sharding.mesh.explicit_axes else {}
    words, steps = (own.at[panel, :, lane].get(**options)[..., None] for own in (words, steps))
    rows = values_of(words, steps, form.packing, jnp.float32)[..., 0]
    return jnp.where(exists[..., None], rows, jnp.nan).astype(form.dtype)
