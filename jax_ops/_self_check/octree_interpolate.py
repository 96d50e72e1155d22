from typing import Any

import jax
import numpy as np

from jax_ops import Octree, build_octree, octree
from jax_ops._self_check import Trial


def _op(x: jax.Array, tree: Octree, points: jax.Array, **options: Any) -> jax.Array:
    return octree.interpolate(x, tree, 5, points=points, nonempty=True, **options)


def trial(rng: np.random.Generator) -> Trial:
    cloud = rng.uniform(-1, 1, (20_000, 3))
    tree = build_octree(cloud, depth=5)
    x = rng.standard_normal((tree.num_rows(5, nonempty=True), 32), np.float32)
    return Trial("interpolate", _op, (x,), (tree, octree.pad_points([cloud], len(cloud))))
