"""Native kernels for JAX: Precise RoI pooling, LSQ, dropout and octree convolution."""

from jax_ops import octree
from jax_ops._dropout import dropout, dropout_mask, dropout_with_mask
from jax_ops._ffi import export_checks
from jax_ops._lsq import lsq, lsq_init, lsq_quantize
from jax_ops._prroi import prroi_pool
from jax_ops.octree import Octree, build_octree, octree_conv, octree_deconv, sparse_conv

__all__ = [
    "Octree",
    "build_octree",
    "dropout",
    "dropout_mask",
    "dropout_with_mask",
    "export_checks",
    "lsq",
    "lsq_init",
    "lsq_quantize",
    "octree",
    "octree_conv",
    "octree_deconv",
    "prroi_pool",
    "sparse_conv",
]
