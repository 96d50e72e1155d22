"""Makes a second batch from the user's examples, of another size and with other values.

A file can be right on the examples and wrong elsewhere, above all if they are zeros or ones.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ops._core.checks import Checks, is_sequence
from jax_ops.nnx._quantization import paths
from jax_ops.nnx._quantization.onnx.graphs import Batch

# By each axis that is to be free, its length in the examples.
FreeLengths = dict[int, int]

_BATCH_SIZE = 4


def free_lengths(check: Checks, examples: Batch, free_axes: Any) -> FreeLengths:
    """The first example that has an axis gives its length."""
    free, rank = {}, max(x.ndim for x in examples)
    for given in free_axes if is_sequence(free_axes) else [free_axes]:
        # Scalars have no batch to free, and the default must suit them too.
        axis = check.integer("free_axes", given, 0, max(rank - 1, 0))
        if rank:
            free[axis] = next(x.shape[axis] for x in examples if x.ndim > axis)
    return free


def free_axes_of(x: np.ndarray, free: FreeLengths) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if free.get(axis) == size]


def _other_length(axis: int, length: int) -> int:
    """A sequence gets shorter, since the example may be as long as the model allows."""
    if axis == 0:
        return _BATCH_SIZE + (length == _BATCH_SIZE)
    return (length + 1) // 2 if length > 1 else 2


def like(examples: Batch, free: FreeLengths, model: nnx.Module) -> list[np.ndarray]:
    """The values stay close to the examples', since a model need not accept any others."""
    rng = np.random.default_rng(0)
    tables = [layer.num_embeddings for layer in paths.modules(model, nnx.Embed).values()]
    probes = []
    for example in examples:
        x = example
        for axis in free_axes_of(example, free):
            x = x.take(np.arange(_other_length(axis, free[axis])), axis, mode="wrap")
        if x.ndim and jnp.issubdtype(x.dtype, jnp.floating):
            x = _other_floats(x, rng)
        elif x.ndim and jnp.issubdtype(x.dtype, jnp.integer):
            x = _other_integers(x, min(tables, default=None), rng)
        probes.append(x.astype(example.dtype))
    return probes


def _other_floats(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    x = x.astype(np.float64)
    distinct = np.unique(x)
    if not np.isfinite(distinct).all() or len(distinct) == 2:
        return x  # It may be a mask.
    if len(distinct) == 1 and distinct[0]:
        return x * rng.uniform(size=x.shape)
    if len(distinct) == 1:
        # The first half is for models that take only positive numbers.
        values = rng.normal(size=x.shape)
        values[: len(x) // 2] = rng.uniform(size=values[: len(x) // 2].shape)
        return values
    # Each feature keeps its own values, unless it has only one.
    features = x.reshape(-1, x.shape[-1])
    anywhere = rng.choice(x.ravel(), features.shape)
    varies = np.ptp(features, axis=0) > 0
    return np.where(varies, rng.permuted(features, axis=0), anywhere).reshape(x.shape)


def _other_integers(x: np.ndarray, table_rows: int | None, rng: np.random.Generator) -> np.ndarray:
    if x.min() < x.max():
        return x  # They may be indices, lengths or a mask, whose rules only the model knows.
    if x.itemsize == 1 and x.ndim > 2:
        return rng.integers(128, size=x.shape)  # An image.
    if table_rows is not None and table_rows > 1:
        return rng.integers(min(x.max(), 1), table_rows, x.shape)
    return x
