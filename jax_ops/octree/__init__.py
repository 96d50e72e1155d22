"""Octrees of point clouds, row for row those of ocnn, and the ops of networks on them."""

from jax_ops._sparse_conv import sparse_conv
from jax_ops.octree._batches import plan_capacity, stack
from jax_ops.octree._build import build_octree
from jax_ops.octree._capacity import Capacity, CapacityError
from jax_ops.octree._conv import octree_conv, octree_deconv
from jax_ops.octree._interpolate import interpolate, upsample
from jax_ops.octree._max_pool import max_pool, max_unpool
from jax_ops.octree._points import bounding_cube, normalize_points, pad_points
from jax_ops.octree._pool import avg_pool, global_pool
from jax_ops.octree._rows import depad, pad, to_columns, to_voxels
from jax_ops.octree._tree import Octree

__all__ = [
    "Capacity",
    "CapacityError",
    "Octree",
    "avg_pool",
    "bounding_cube",
    "build_octree",
    "depad",
    "global_pool",
    "interpolate",
    "max_pool",
    "max_unpool",
    "normalize_points",
    "octree_conv",
    "octree_deconv",
    "pad",
    "pad_points",
    "plan_capacity",
    "sparse_conv",
    "stack",
    "to_columns",
    "to_voxels",
    "upsample",
]

# Pickles name a class by its module, and must outlive the private files.
Capacity.__module__ = CapacityError.__module__ = Octree.__module__ = __name__
