"""The ops as Flax NNX layers."""

import jax_ops._flax  # noqa: F401  First, since it says what to install.
from jax_ops._stored import names as _stored_names
from jax_ops.nnx._capacity import plan_capacity
from jax_ops.nnx._fuse import fuse
from jax_ops.nnx._layers.attention import dot_product_attention
from jax_ops.nnx._layers.dropout import Dropout
from jax_ops.nnx._layers.group_norm import GroupNormSiLU
from jax_ops.nnx._layers.lsq import LSQ
from jax_ops.nnx._layers.octree import OctreeBatchNorm, OctreeConv, OctreeDeconv, OctreeGroupNorm
from jax_ops.nnx._layers.prroi import PrRoIPool, PrRoIPyramid, RoIAlign, RoIAlignPyramid
from jax_ops.nnx._layers.quantized import QuantConv, QuantLinear
from jax_ops.nnx._layers.resblock import ResBlock
from jax_ops.nnx._layers.voxels import SparseConv3d, SparseInverseConv3d, SubMConv3d
from jax_ops.nnx._ocnn.blocks import (
    OctreeResBlock,
    OctreeResBlock2,
    OctreeResBlockGn,
    OctreeResBlocks,
)
from jax_ops.nnx._ocnn.decoders import OctreeAutoEncoder, OctreeDecoded, OctreeOUNet
from jax_ops.nnx._ocnn.hrnet import OctreeHRNet
from jax_ops.nnx._ocnn.networks import OctreeResNet, OctreeUNet
from jax_ops.nnx._ocnn.normed import OctreeConvBn, OctreeConvGn, OctreeLinearBn, OctreeLinearGn
from jax_ops.nnx._ocnn.plain_networks import OctreeLeNet, OctreeSegNet
from jax_ops.nnx._quantization.calibration import calibrate
from jax_ops.nnx._quantization.conversion import quantize_model
from jax_ops.nnx._quantization.export import export_quantized
from jax_ops.nnx._quantization.fitting.fit import fit_rounding
from jax_ops.nnx._quantization.folding import fold_batch_norm
from jax_ops.nnx._quantization.integer.conversion import to_integer
from jax_ops.nnx._quantization.integer.files import load_quantized, save_quantized
from jax_ops.nnx._quantization.onnx import to_onnx
from jax_ops.nnx._quantization.report import QuantizationReport, quantization_report
from jax_ops.nnx._torch import load_torch_state
from jax_ops.nnx._upgrade import upgrade_state

__all__ = [
    "LSQ",
    "Dropout",
    "GroupNormSiLU",
    "OctreeAutoEncoder",
    "OctreeBatchNorm",
    "OctreeConv",
    "OctreeConvBn",
    "OctreeConvGn",
    "OctreeDecoded",
    "OctreeDeconv",
    "OctreeGroupNorm",
    "OctreeHRNet",
    "OctreeLeNet",
    "OctreeLinearBn",
    "OctreeLinearGn",
    "OctreeOUNet",
    "OctreeResBlock",
    "OctreeResBlock2",
    "OctreeResBlockGn",
    "OctreeResBlocks",
    "OctreeResNet",
    "OctreeSegNet",
    "OctreeUNet",
    "PrRoIPool",
    "PrRoIPyramid",
    "QuantConv",
    "QuantLinear",
    "QuantizationReport",
    "ResBlock",
    "RoIAlign",
    "RoIAlignPyramid",
    "SparseConv3d",
    "SparseInverseConv3d",
    "SubMConv3d",
    "calibrate",
    "dot_product_attention",
    "export_quantized",
    "fit_rounding",
    "fold_batch_norm",
    "fuse",
    "load_quantized",
    "load_torch_state",
    "plan_capacity",
    "quantization_report",
    "quantize_model",
    "save_quantized",
    "to_integer",
    "to_onnx",
    "upgrade_state",
]

_stored_names.reopen(__name__)
