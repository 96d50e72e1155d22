"""Native kernels for JAX: PrRoI pooling, LSQ, dropout, octree convolution and GroupNorm + SiLU."""

from jax_ops import octree
from jax_ops._dropout import dropout, dropout_mask, dropout_with_mask
from jax_ops._ffi import export_checks
from jax_ops._group_norm import group_norm_silu
from jax_ops._lsq import lsq, lsq_quantize
from jax_ops._lsq_grid import lsq_init
from jax_ops._prroi import prroi_pool, prroi_pool_pyramid
from jax_ops._resblock import resblock
from jax_ops._resblock_params import resblock_params_from_torch
from jax_ops._version import __version__ as __version__
from jax_ops.octree import Octree, build_octree, octree_conv, octree_deconv, sparse_conv

__all__ = [
    "Octree",
    "build_octree",
    "dropout",
    "dropout_mask",
    "dropout_with_mask",
    "export_checks",
    "group_norm_silu",
    "lsq",
    "lsq_init",
    "lsq_quantize",
    "octree",
    "octree_conv",
    "octree_deconv",
    "prroi_pool",
    "prroi_pool_pyramid",
    "resblock",
    "resblock_params_from_torch",
    "sparse_conv",
]
