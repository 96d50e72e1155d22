"""Native kernels for JAX: PrRoI pooling, LSQ, dropout, octree convolution and GroupNorm + SiLU."""

from jax_ops import octree, voxels
from jax_ops._core.ffi import export_checks
from jax_ops._fuse.api import fuse, fusion_report
from jax_ops._fuse.report import FusionReport
from jax_ops._ops.boxes import box_iou, nms
from jax_ops._ops.conv.op import conv
from jax_ops._ops.dropout.op import dropout, dropout_mask, dropout_with_mask
from jax_ops._ops.group_norm.op import group_norm_silu
from jax_ops._ops.lsq.grid import lsq_init
from jax_ops._ops.lsq.op import lsq, lsq_quantize
from jax_ops._ops.prroi.align import roi_align, roi_align_pyramid
from jax_ops._ops.prroi.op import prroi_pool, prroi_pool_pyramid
from jax_ops._ops.quantized_matmul.op import quantized_matmul
from jax_ops._ops.quantized_matmul.packing import PackedWeight, pack_weight
from jax_ops._ops.resblock.op import resblock
from jax_ops._ops.resblock.params import resblock_params_from_torch
from jax_ops._stored import names as _stored_names
from jax_ops._version import __version__ as __version__
from jax_ops.octree import Octree, build_octree, octree_conv, octree_deconv, sparse_conv

__all__ = [
    "FusionReport",
    "Octree",
    "PackedWeight",
    "box_iou",
    "build_octree",
    "conv",
    "dropout",
    "dropout_mask",
    "dropout_with_mask",
    "export_checks",
    "fuse",
    "fusion_report",
    "group_norm_silu",
    "lsq",
    "lsq_init",
    "lsq_quantize",
    "nms",
    "octree",
    "octree_conv",
    "octree_deconv",
    "pack_weight",
    "prroi_pool",
    "prroi_pool_pyramid",
    "quantized_matmul",
    "resblock",
    "resblock_params_from_torch",
    "roi_align",
    "roi_align_pyramid",
    "sparse_conv",
    "voxels",
]

_stored_names.reopen(__name__)
