from typing import Any

import jax
import numpy as np

from jax_ops import sparse_conv, voxels
from jax_ops._core.trial import Trial


def trials(rng: np.random.Generator) -> list[Trial]:
    def op(x: jax.Array, weight: jax.Array, grid: voxels.Grid, **options: Any) -> jax.Array:
        coarse, _ = voxels.downsample(grid, 3, 2, 1, capacity=2 * len(x), **options)
        return sparse_conv(
            x, weight, voxels.neighbors(grid, 3, 2, onto=coarse, **options), **options
        )

    directions = rng.standard_normal((10_000, 3))
    sphere = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    x, grid = voxels.voxelize(sphere, 0.04, (-1, -1, -1, 1, 1, 1))
    return [Trial("voxels", op, (x, rng.standard_normal((27, 3, 16), np.float32)), (grid,))]
