"""Sparse voxel grids, and the tables of spconv's convolutions on them."""

from jax_ops.voxels._capacity import plan_capacity
from jax_ops.voxels._grid import Grid, to_dense
from jax_ops.voxels._points import voxelize
from jax_ops.voxels._strides import downsample
from jax_ops.voxels._tables import neighbors

__all__ = ["Grid", "downsample", "neighbors", "plan_capacity", "to_dense", "voxelize"]
