import functools

import numpy as np

from jax_ops import prroi_pool
from jax_ops._core.trial import Trial


def trials(rng: np.random.Generator) -> list[Trial]:
    corners = rng.uniform(-2, 24, (4, 16, 2))
    rois = np.concatenate([corners, corners + rng.uniform(3, 16, corners.shape)], -1)
    x = rng.standard_normal((4, 36, 36, 128), np.float32)
    op = functools.partial(prroi_pool, output_size=5)
    return [Trial("prroi_pool", op, (x, rois.astype(np.float32)))]
