import functools
from typing import Any

import jax
import numpy as np

from jax_ops import octree
from jax_ops._core.trial import Trial


def trials(rng: np.random.Generator) -> list[Trial]:
    return [_convolution(rng), _convolution_in_half_precision(rng), _interpolation(rng)]


def _convolution(rng: np.random.Generator) -> Trial:
    directions = rng.standard_normal((50_000, 3))
    sphere = 0.9 * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    tree = octree.build_octree(sphere, depth=6)
    x = rng.standard_normal((tree.num_rows(6, nonempty=True), 32), np.float32)
    op = functools.partial(octree.octree_conv, depth=6, nonempty=True)
    return Trial("octree_conv", op, (x, rng.standard_normal((27, 32, 32), np.float32)), (tree,))


def _convolution_in_half_precision(rng: np.random.Generator) -> Trial:
    """Takes the widest tiles through the tensor cores, which exact float32 never uses."""
    tree = octree.build_octree(rng.uniform(-1, 1, (2000, 3)), depth=4)
    shapes = (tree.num_rows(4, nonempty=True), 128), (27, 128, 128)
    parameters = [rng.standard_normal(shape).astype(np.float16) for shape in shapes]
    op = functools.partial(octree.octree_conv, depth=4, nonempty=True)
    # Each side rounds its results to float16 once.
    return Trial("octree_conv_f16", op, parameters, (tree,), tolerance=2**-9)


def _interpolation(rng: np.random.Generator) -> Trial:
    def op(x: jax.Array, tree: octree.Octree, points: jax.Array, **options: Any) -> jax.Array:
        return octree.interpolate(x, tree, 5, points=points, nonempty=True, **options)

    cloud = rng.uniform(-1, 1, (20_000, 3))
    tree = octree.build_octree(cloud, depth=5)
    x = rng.standard_normal((tree.num_rows(5, nonempty=True), 32), np.float32)
    return Trial("interpolate", op, (x,), (tree, octree.pad_points([cloud], len(cloud))))
