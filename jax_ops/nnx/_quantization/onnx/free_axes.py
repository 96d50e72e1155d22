"""Finds which lengths a file leaves free, and which of them the model needs to be equal."""

import itertools
from typing import Any, NamedTuple

import jax
from flax import nnx

from jax_ops._core.checks import Checks, is_sequence
from jax_ops.nnx._quantization.onnx.graphs import Batch

_BATCH_SIZE = 4


class FreeAxis(NamedTuple):
    """One length, which some of the examples share along an axis."""

    name: str
    axis: int
    examples: tuple[int, ...]
    length: int  # In the examples.
    other_length: int  # At which the file is checked.


def find(check: Checks, model: nnx.Module, examples: Batch, free_axes: Any) -> list[FreeAxis]:
    """The first example that has an axis gives its length."""
    rank = max(x.ndim for x in examples)
    given = free_axes if is_sequence(free_axes) else [free_axes]
    # Scalars have no batch to free, and the default must suit them too.
    axes = {check.integer("free_axes", own, 0, max(rank - 1, 0)) for own in given}
    found = []
    for axis in sorted(axes) if rank else ():
        length = next(x.shape[axis] for x in examples if x.ndim > axis)
        alike = tuple(i for i, x in enumerate(examples) if x.shape[axis : axis + 1] == (length,))
        for number, group in enumerate(_independent_groups(model, examples, axis, alike, alike)):
            name = (f"axis_{axis}" if axis else "batch") + (f"_{number}" if number else "")
            found.append(FreeAxis(name, axis, group, length, _other_length(axis, length, number)))
    return found


def shapes(examples: Batch, lengths: dict[tuple[int, int], Any]) -> list[jax.ShapeDtypeStruct]:
    """The examples' shapes, with these lengths by an example's index and its axis."""
    found = [list(x.shape) for x in examples]
    for (index, axis), length in lengths.items():
        found[index][axis] = length
    return [jax.ShapeDtypeStruct(own, x.dtype) for own, x in zip(found, examples, strict=True)]


def _other_length(axis: int, length: int, number: int) -> int:
    """A sequence gets shorter, since the example may be as long as the model allows."""
    if axis == 0:
        return _BATCH_SIZE + (length == _BATCH_SIZE) + number
    return min((length + 1) // 2 + number, length) if length > 1 else 2 + number


def _independent_groups(
    model: nnx.Module, examples: Batch, axis: int, alike: tuple[int, ...], group: tuple[int, ...]
) -> list[tuple[int, ...]]:
    """A source and a target may be equally long by chance, where tokens and their mask must be.

    A runtime does not check that two lengths of one name are equal, and would use one for both.
    """
    for count in range(1, len(group) // 2 + 1):
        for part in itertools.combinations(group, count):
            if _may_differ(model, examples, axis, alike, part):
                rest = tuple(index for index in group if index not in part)
                halves = (
                    _independent_groups(model, examples, axis, alike, x) for x in (part, rest)
                )
                return sorted(itertools.chain(*halves))
    return [group]


def _may_differ(
    model: nnx.Module, examples: Batch, axis: int, alike: tuple[int, ...], part: tuple[int, ...]
) -> bool:
    """Neither length is 1, which would broadcast."""
    longer = max(examples[part[0]].shape[axis], 3)
    shorter = (longer + 1) // 2
    arrays = shapes(
        examples, {(index, axis): shorter if index in part else longer for index in alike}
    )
    try:
        jax.eval_shape(lambda *own: nnx.clone(model)(*own), *arrays)  # type: ignore[operator]
    except Exception:  # A model may object in any way, as by an assertion.
        return False
    return True
