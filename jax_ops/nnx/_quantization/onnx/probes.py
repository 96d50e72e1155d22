"""Makes a second batch from the user's examples, of another size and with other values.

A file can be right on the examples and wrong elsewhere, above all if they are zeros or ones.
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ops.nnx._quantization import paths
from jax_ops.nnx._quantization.onnx.free_axes import FreeAxis
from jax_ops.nnx._quantization.onnx.graphs import Batch


def like(examples: Batch, free: list[FreeAxis], model: nnx.Module) -> list[np.ndarray]:
    """The values stay close to the examples', since a model need not accept any others."""
    rng = np.random.default_rng(0)
    tables = [layer.num_embeddings for layer in paths.modules(model, nnx.Embed).values()]
    probes = []
    for index, example in enumerate(examples):
        x = example
        for own in free:
            if index in own.examples:
                x = x.take(np.arange(own.other_length), own.axis, mode="wrap")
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
