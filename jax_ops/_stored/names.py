"""Lets pickles find the classes and functions that have moved since they were written.

A pickle names each by the private module that defined it then. When you move one that a layer can
hold, add its old place here.
"""

import functools
import pkgutil
import sys
from types import ModuleType
from typing import Any

# By public package: an old module with the one that has its names today, or an old `module:name`
# with the new one. The package's `__init__.py` reopens its part.
MOVED = {
    "jax_ops": {
        "jax_ops._dropout": "jax_ops",
        "jax_ops._ffi": "jax_ops",
        "jax_ops._ffi.backends": "jax_ops",
        "jax_ops._group_norm": "jax_ops",
        "jax_ops._lsq": "jax_ops",
        "jax_ops._lsq_grid": "jax_ops",
        "jax_ops._prroi": "jax_ops",
        "jax_ops._resblock": "jax_ops",
        "jax_ops._resblock_params": "jax_ops",
        "jax_ops._sparse_conv": "jax_ops",
    },
    "jax_ops.octree": {
        "jax_ops.octree._batches": "jax_ops.octree",
        "jax_ops.octree._build": "jax_ops.octree",
        "jax_ops.octree._build_in_jit": "jax_ops.octree",
        "jax_ops.octree._capacity": "jax_ops.octree",
        "jax_ops.octree._conv": "jax_ops.octree",
        "jax_ops.octree._drop_path": "jax_ops.octree",
        "jax_ops.octree._grow": "jax_ops.octree",
        "jax_ops.octree._interpolate": "jax_ops.octree",
        "jax_ops.octree._levels": "jax_ops.octree._tree.levels",
        "jax_ops.octree._max_pool": "jax_ops.octree",
        "jax_ops.octree._points": "jax_ops.octree",
        "jax_ops.octree._pool": "jax_ops.octree",
        "jax_ops.octree._rows": "jax_ops.octree",
        "jax_ops.octree._search": "jax_ops.octree",
        "jax_ops.octree._sparse_conv": "jax_ops.octree",
        "jax_ops.octree._tree:Leaves": "jax_ops.octree._tree.levels:Leaves",
        "jax_ops.octree._tree:Level": "jax_ops.octree._tree.levels:Level",
    },
    "jax_ops.nnx": {
        "jax_ops.nnx._attention": "jax_ops.nnx",
        "jax_ops.nnx._layers": "jax_ops.nnx",
        "jax_ops.nnx._model_quantization": "jax_ops.nnx",
        "jax_ops.nnx._octree": "jax_ops.nnx",
        "jax_ops.nnx._octree_blocks": "jax_ops.nnx",
        "jax_ops.nnx._octree_blocks:BasicBlock": "jax_ops.nnx:OctreeResBlock2",
        "jax_ops.nnx._octree_blocks:Bottleneck": "jax_ops.nnx:OctreeResBlock",
        "jax_ops.nnx._octree_blocks:Normed": "jax_ops.nnx:OctreeConvBn",
        "jax_ops.nnx._octree_blocks:NormedLinear": "jax_ops.nnx:OctreeLinearBn",
        "jax_ops.nnx._octree_blocks:Stage": "jax_ops.nnx:OctreeResBlocks",
        "jax_ops.nnx._octree_decoders": "jax_ops.nnx._ocnn.decoders",
        "jax_ops.nnx._octree_hrnet": "jax_ops.nnx._ocnn.hrnet",
        "jax_ops.nnx._octree_networks": "jax_ops.nnx",
        "jax_ops.nnx._octree_normed": "jax_ops.nnx",
        "jax_ops.nnx._octree_plain_networks": "jax_ops.nnx",
        "jax_ops.nnx._onnx": "jax_ops.nnx",
        "jax_ops.nnx._parameters": "jax_ops.nnx._layers.parameters",
        "jax_ops.nnx._prroi": "jax_ops.nnx",
        "jax_ops.nnx._quantization.kinds:UnfusedResBlock": "jax_ops.nnx:ResBlock",
        "jax_ops.nnx._quantized": "jax_ops.nnx",
    },
    "jax_ops.linen": {
        "jax_ops.linen._layers:PrRoIPool": "jax_ops.linen:PrRoIPool",
    },
}


def reopen(package: str) -> None:
    """Has each old module answer for its names. One that is gone gets an empty stand-in."""
    moved = MOVED[package]
    for old_module in {old.partition(":")[0] for old in moved}:
        module = sys.modules.setdefault(old_module, ModuleType(old_module))
        vars(module)["__getattr__"] = functools.partial(_find, moved, old_module)


def _find(moved: dict[str, str], old_module: str, name: str) -> Any:
    if f"{old_module}:{name}" in moved:
        return pkgutil.resolve_name(moved[f"{old_module}:{name}"])
    # Tools ask every module for the likes of `__file__`, which must import nothing.
    if old_module in moved and not name.startswith("__"):
        return pkgutil.resolve_name(f"{moved[old_module]}:{name}")
    raise AttributeError(f"module {old_module!r} has no attribute {name!r}")
