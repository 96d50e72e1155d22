import jax
import numpy as np

from jax_ops import resblock
from jax_ops._core.checks import Implementation
from jax_ops._core.trial import Trial


def trials(rng: np.random.Generator) -> list[Trial]:
    def op(*arrays: jax.Array, implementation: Implementation = "auto") -> jax.Array:
        x, kernel, scale, bias = arrays
        norm, conv = {"scale": scale, "bias": bias}, {"kernel": kernel / 24, "bias": bias}
        params = {"norm1": norm, "conv1": conv, "norm2": norm, "conv2": conv}
        return resblock(x, params, epsilon=1e-5, implementation=implementation)

    shapes = (2, 32, 32, 64), (3, 3, 64, 64), (64,), (64,)
    return [Trial("resblock", op, [rng.standard_normal(shape, np.float32) for shape in shapes])]
