"""The ops as Flax Linen layers."""

import jax_ops._flax  # noqa: F401  First, since it says what to install.
from jax_ops._stored import names as _stored_names
from jax_ops.linen._attention import dot_product_attention
from jax_ops.linen._layers import Dropout, GroupNormSiLU, ResBlock
from jax_ops.linen._octree import OctreeBatchNorm, OctreeConv, OctreeDeconv, OctreeGroupNorm
from jax_ops.linen._prroi import PrRoIPool, PrRoIPyramid, RoIAlign, RoIAlignPyramid
from jax_ops.linen._quantized import LSQ, QuantConv, QuantDense
from jax_ops.linen._upgrade import upgrade_state
from jax_ops.linen._voxels import SparseConv3d, SparseInverseConv3d, SubMConv3d

__all__ = [
    "LSQ",
    "Dropout",
    "GroupNormSiLU",
    "OctreeBatchNorm",
    "OctreeConv",
    "OctreeDeconv",
    "OctreeGroupNorm",
    "PrRoIPool",
    "PrRoIPyramid",
    "QuantConv",
    "QuantDense",
    "ResBlock",
    "RoIAlign",
    "RoIAlignPyramid",
    "SparseConv3d",
    "SparseInverseConv3d",
    "SubMConv3d",
    "dot_product_attention",
    "upgrade_state",
]

_stored_names.reopen(__name__)
