"""The inputs of the programs and checkpoints in tests/data/stored."""

import jax
import numpy as np

import jax_ops
from jax_ops import octree

CLOUDS = [np.sin(np.arange(3.0 * count) ** 2).reshape(count, 3) ** 3 for count in (14, 6)]
TREE = jax_ops.build_octree(CLOUDS, 3, 1)
QUERIES = octree.pad_points(CLOUDS, 21)
KEY = np.uint32([3, 4])


def values(*shape, seed=0):
    """Irregular enough to show a swapped axis, but periodic, so that the files compress."""
    return np.resize(np.float32(np.sin(seed + np.arange(251.0) ** 2)), shape)


def rows(depth, channels, nonempty=False):
    return values(TREE.num_rows(depth, nonempty), channels)


def two_by_two():
    automatic = (jax.sharding.AxisType.Auto,) * 2
    return jax.make_mesh((2, 2), ("a", "b"), automatic, devices=jax.devices()[:4])


def four_of(function, x, *shared):
    """An op without axes of its own to shard, mapped over four members."""
    mapped = jax.vmap(function, (0, *[None] * len(shared)))
    return mapped, values(4, *x.shape), *shared
