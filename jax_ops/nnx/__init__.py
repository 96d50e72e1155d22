"""The ops as Flax NNX layers."""

import jax_ops._layers  # noqa: F401  First, since it says what to install.
from jax_ops.nnx._layers import Dropout, GroupNormSiLU, PrRoIPool, ResBlock
from jax_ops.nnx._model_quantization import export_quantized, quantize_model
from jax_ops.nnx._octree import OctreeBatchNorm, OctreeConv, OctreeDeconv, OctreeGroupNorm
from jax_ops.nnx._octree_networks import OctreeResNet, OctreeUNet
from jax_ops.nnx._quantized import LSQ, QuantConv, QuantLinear
from jax_ops.nnx._torch import load_torch_state

__all__ = [
    "LSQ",
    "Dropout",
    "GroupNormSiLU",
    "OctreeBatchNorm",
    "OctreeConv",
    "OctreeDeconv",
    "OctreeGroupNorm",
    "OctreeResNet",
    "OctreeUNet",
    "PrRoIPool",
    "QuantConv",
    "QuantLinear",
    "ResBlock",
    "export_quantized",
    "load_torch_state",
    "quantize_model",
]
