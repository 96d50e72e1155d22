import jax
import numpy as np

from jax_ops import dropout
from jax_ops._core.checks import Implementation
from jax_ops._core.trial import Trial


def trials(rng: np.random.Generator) -> list[Trial]:
    def op(x: jax.Array, key: jax.Array, implementation: Implementation = "auto") -> jax.Array:
        return dropout(key, x, 0.1, implementation=implementation)

    key = rng.integers(2**32, size=2, dtype=np.uint32)
    return [Trial("dropout", op, (rng.standard_normal((2048, 512), np.float32),), (key,))]
