import functools

import numpy as np

from jax_ops import prroi_pool, roi_align
from jax_ops._core.trial import Trial


def trials(rng: np.random.Generator) -> list[Trial]:
    corners = rng.uniform(-2, 24, (4, 16, 2))
    rois = np.concatenate([corners, corners + rng.uniform(3, 16, corners.shape)], -1)
    x = rng.standard_normal((4, 36, 36, 128), np.float32)
    return [
        Trial(op.__name__, functools.partial(op, output_size=5), (x, rois.astype(np.float32)))
        for op in (prroi_pool, roi_align)
    ]
