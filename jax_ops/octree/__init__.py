"""Octrees of point clouds, row for row those of ocnn, and the ops of networks on them."""

from jax_ops._ops.sparse_conv import sparse_conv
from jax_ops._stored import names as _stored_names
from jax_ops.octree import augment
from jax_ops.octree._build.batches import merge, plan_capacity, stack
from jax_ops.octree._build.grow import full_octree, split
from jax_ops.octree._build.in_jit import build_in_jit
from jax_ops.octree._build.on_host import build_from_voxels, build_octree
from jax_ops.octree._ops.conv import octree_conv, octree_deconv
from jax_ops.octree._ops.drop_path import drop_path
from jax_ops.octree._ops.interpolate import interpolate, upsample
from jax_ops.octree._ops.max_pool import max_pool, max_unpool
from jax_ops.octree._ops.pool import avg_pool, global_pool
from jax_ops.octree._ops.rows import depad, pad, to_columns, to_voxels
from jax_ops.octree._ops.search import align, locate, search
from jax_ops.octree._tree.capacity import Capacity, CapacityError
from jax_ops.octree._tree.points import bounding_cube, normalize_points, pad_points
from jax_ops.octree._tree.tree import Octree

__all__ = [
    "Capacity",
    "CapacityError",
    "Octree",
    "align",
    "augment",
    "avg_pool",
    "bounding_cube",
    "build_from_voxels",
    "build_in_jit",
    "build_octree",
    "depad",
    "drop_path",
    "full_octree",
    "global_pool",
    "interpolate",
    "locate",
    "max_pool",
    "max_unpool",
    "merge",
    "normalize_points",
    "octree_conv",
    "octree_deconv",
    "pad",
    "pad_points",
    "plan_capacity",
    "search",
    "sparse_conv",
    "split",
    "stack",
    "to_columns",
    "to_voxels",
    "upsample",
]

# Pickles name a class by its module, and must outlive the private files.
Capacity.__module__ = CapacityError.__module__ = Octree.__module__ = __name__

_stored_names.reopen(__name__)
