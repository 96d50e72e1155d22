import functools

import numpy as np

from jax_ops import build_octree, octree_conv
from jax_ops._self_check import Trial


def trial(rng: np.random.Generator) -> Trial:
    directions = rng.standard_normal((50_000, 3))
    sphere = 0.9 * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    octree = build_octree(sphere, depth=6)
    x = rng.standard_normal((octree.num_rows(6, nonempty=True), 32), np.float32)
    op = functools.partial(octree_conv, depth=6, nonempty=True)
    return Trial("octree_conv", op, (x, rng.standard_normal((27, 32, 32), np.float32)), (octree,))
