"""Octrees of point clouds, row for row those of ocnn, and convolutions on them."""

from jax_ops.octree._build import build_octree
from jax_ops.octree._capacity import Capacity, CapacityError, plan_capacity, stack
from jax_ops.octree._conv import octree_conv, octree_deconv
from jax_ops.octree._points import bounding_cube, normalize_points
from jax_ops.octree._sparse_conv import sparse_conv
from jax_ops.octree._tree import Octree

__all__ = [
    "Capacity",
    "CapacityError",
    "Octree",
    "bounding_cube",
    "build_octree",
    "normalize_points",
    "octree_conv",
    "octree_deconv",
    "plan_capacity",
    "sparse_conv",
    "stack",
]

# Pickles name a class by its module, and must outlive the private files.
Capacity.__module__ = CapacityError.__module__ = Octree.__module__ = __name__
