import jax
import numpy as np

from jax_ops import group_norm_silu
from jax_ops._core.checks import Implementation
from jax_ops._core.trial import Trial


def trials(rng: np.random.Generator) -> list[Trial]:
    def op(*arrays: jax.Array, implementation: Implementation = "auto") -> jax.Array:
        x, scale, bias, shift = arrays
        return group_norm_silu(x, scale, bias, shift=shift, implementation=implementation)

    shapes = (2, 40, 40, 320), (320,), (320,), (2, 320)
    return [Trial("group_norm_silu", op, [rng.standard_normal(s, np.float32) for s in shapes])]
