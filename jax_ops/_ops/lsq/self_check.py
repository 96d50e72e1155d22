import functools

import numpy as np

from jax_ops import lsq
from jax_ops._core.trial import Trial


def trials(rng: np.random.Generator) -> list[Trial]:
    x = rng.standard_normal((2048, 512), np.float32)
    # Powers of two divide exactly, even where plain JAX's division is approximate, as on a GPU.
    scale, zero_point = 2.0 ** rng.integers(-3, 0, 512), rng.uniform(-1, 1, 512)
    op = functools.partial(lsq, qmin=-8, qmax=7, axis=-1)
    return [Trial("lsq", op, (x, scale.astype(np.float32), zero_point.astype(np.float32)))]
