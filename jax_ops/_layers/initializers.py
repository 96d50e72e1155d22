"""LeCun's normal initialiser with JAX's numbers, but without a compilation for every shape.

A network has dozens of shapes, and compiling a truncated normal for each takes most of the time of
constructing it. Threefry gives each element a number by its index alone, so the start of a longer
draw is the same as a shorter one, and a few lengths serve all shapes.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._unpromised import Tracer

_LENGTHS = 2**17, 2**21
# The deviation of a standard normal that is cut off at -2 and 2.
_TRUNCATED_DEVIATION = np.float32(0.87962566103423978)


def _lecun_normal(
    in_axis: int, out_axis: int, key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32
) -> jax.Array:
    size = math.prod(shape)
    length = next((length for length in _LENGTHS if 0 < size <= length), None)
    if length is None or np.dtype(dtype) != np.float32 or not _draws_by_index(key):
        return jax.nn.initializers.lecun_normal(in_axis, out_axis)(key, shape, dtype)
    values = np.asarray(jax.random.truncated_normal(key, -2, 2, (length,), dtype))[:size]
    fan_in = size // shape[out_axis]
    deviation = np.sqrt(np.float32(1 / fan_in)) / _TRUNCATED_DEVIATION
    return jnp.asarray(values.reshape(shape) * deviation)


def _draws_by_index(key: jax.Array) -> bool:
    """And whether its numbers may pass through the host: it is concrete, and tied to no device."""
    is_plain = not isinstance(key, Tracer) and not isinstance(jnp.zeros(()), Tracer)
    if not is_plain or key.committed or not jax.sharding.get_abstract_mesh().empty:
        return False
    is_threefry = str(jax.random.key_impl(key)) == "threefry2x32"
    return is_threefry and jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]


lecun_normal = functools.partial(_lecun_normal, -2, -1)
# A deconvolution's kernel has its input channels last.
lecun_normal_transposed = functools.partial(_lecun_normal, -1, -2)
