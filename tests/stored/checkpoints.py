"""The layers whose checkpoints are stored, and how each is recorded and called."""

import functools
import zlib

import flax.linen
import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict

import jax_ops
import jax_ops.linen
import jax_ops.nnx
from tests.support.stored_inputs import (
    QUERIES,
    TREE,
    rows,
    values,
)

IMAGES, TIMES = values(2, 4, 4, 4), values(2, 3)
ON_TREE = rows(3, 4), TREE, 3
ON_GRID = values(5, 4), jax_ops.voxels.Grid([[0, 1, 2, x] for x in (3, 0, 1, 5, 4)], 6, 1)
BITS = {"weight_bits": 4, "input_bits": 6}
BLOCK_OPTIONS = {
    "time_embedding_norm": "scale_shift",
    "dropout_rate": 0.3,
    "use_shortcut": True,
    "use_shortcut_bias": False,
}
SMALL_UNET = {"encoder_features": (4, 8), "decoder_features": (4,), "encoder_blocks": 1}


def there_and_back(same, down, up, x, grid):
    return up(*down(same(x, grid), grid), grid)


class VoxelLayers(nnx.Module):
    def __init__(self, rngs):
        self.same = jax_ops.nnx.SubMConv3d(4, 3, (1, 3, 3), rngs=rngs)
        self.down = jax_ops.nnx.SparseConv3d(3, 2, 3, 2, 1, capacity=9, rngs=rngs)
        self.up = jax_ops.nnx.SparseInverseConv3d(2, 3, 3, 2, 1, rngs=rngs)

    def __call__(self, *inputs):
        return there_and_back(self.same, self.down, self.up, *inputs)


class LinenVoxelLayers(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, *inputs):
        ours = jax_ops.linen
        same, down = ours.SubMConv3d(3, (1, 3, 3)), ours.SparseConv3d(2, 3, 2, 1, capacity=9)
        return there_and_back(same, down, ours.SparseInverseConv3d(3, 3, 2, 1), *inputs)


def nnx_layers():
    """By name, a function from `rngs` to the layer, and the arguments of a call."""
    ours, make = jax_ops.nnx, functools.partial

    def quantised_model(rngs):
        model = nnx.Sequential(nnx.Conv(4, 3, (3, 3), rngs=rngs), nnx.Linear(3, 2, rngs=rngs))
        return ours.quantize_model(model, **BITS)

    def quantised_attention(rngs):
        heads = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        model = nnx.Sequential(ours.ResBlock(4, 4, epsilon=1e-5, num_groups=2, rngs=rngs), heads)
        blocks = {"*.conv1": {"block_size": 3}, "*.out": {"block_size": 2}}
        return ours.quantize_model(model, **BITS, kinds="all", overrides=blocks)

    return {
        "voxels": (VoxelLayers, *ON_GRID),
        "quantize_model_of_all_kinds": (quantised_attention, IMAGES),
        "Dropout": (make(ours.Dropout, 0.3), IMAGES),
        "GroupNormSiLU": (make(ours.GroupNormSiLU, 4, 2), IMAGES),
        "ResBlock": (
            make(ours.ResBlock, 4, 6, epsilon=1e-5, temb_features=3, num_groups=2),
            IMAGES,
            TIMES,
        ),
        "ResBlock_with_options": (
            make(ours.ResBlock, 4, 4, epsilon=1e-5, temb_features=3, num_groups=2, **BLOCK_OPTIONS),
            IMAGES,
            TIMES,
        ),
        "LSQ": (make(ours.LSQ, 4, axis=-1, num_features=4, learn_zero_point=True), IMAGES),
        "QuantLinear": (make(ours.QuantLinear, 4, 3, **BITS), IMAGES),
        "QuantConv": (make(ours.QuantConv, 4, 3, (3, 3), **BITS), IMAGES),
        "quantize_model": (quantised_model, IMAGES),
        "OctreeConv": (make(ours.OctreeConv, 4, 3, use_bias=True), *ON_TREE),
        "OctreeDeconv": (make(ours.OctreeDeconv, 4, 6, groups=2), *ON_TREE),
        "OctreeBatchNorm": (
            make(ours.OctreeBatchNorm, 4, momentum=0.99),
            rows(3, 4),
            TREE.children(3) >= 0,
        ),
        "OctreeGroupNorm": (make(ours.OctreeGroupNorm, 4, 2), *ON_TREE),
        "OctreeResNet": (make(ours.OctreeResNet, 4, 3, 1, 2), *ON_TREE),
        "OctreeUNet": (make(ours.OctreeUNet, 4, 3, **SMALL_UNET), *ON_TREE, QUERIES),
        "OctreeResBlockGn": (make(ours.OctreeResBlockGn, 4, 8), *ON_TREE),
        "OctreeLeNet": (make(ours.OctreeLeNet, 4, 3, 1), *ON_TREE),
        "OctreeSegNet": (make(ours.OctreeSegNet, 4, 3, 1), *ON_TREE),
    }


def linen_layers():
    """By name, the layer and the arguments of a call."""
    ours = jax_ops.linen
    return {
        "voxels": (LinenVoxelLayers(), *ON_GRID),
        "GroupNormSiLU": (ours.GroupNormSiLU(2), IMAGES),
        "ResBlock": (ours.ResBlock(6, 1e-5, 2), IMAGES, TIMES),
        "ResBlock_with_options": (
            ours.ResBlock(4, 1e-5, 2, **BLOCK_OPTIONS, deterministic=True),
            IMAGES,
            TIMES,
        ),
        "LSQ": (ours.LSQ(4, axis=-1, learn_zero_point=True), IMAGES),
        "QuantDense": (ours.QuantDense(3, **BITS), IMAGES),
        "QuantDense_in_blocks": (ours.QuantDense(3, **BITS, block_size=3), IMAGES),
        "QuantConv": (ours.QuantConv(3, (3, 3), **BITS), IMAGES),
        "OctreeConv": (ours.OctreeConv(3, use_bias=True), *ON_TREE),
        "OctreeDeconv": (ours.OctreeDeconv(6, groups=2), *ON_TREE),
        "OctreeBatchNorm": (ours.OctreeBatchNorm(False), rows(3, 4), TREE.children(3) >= 0),
        "OctreeGroupNorm": (ours.OctreeGroupNorm(2), *ON_TREE),
    }


class Parent(flax.linen.Module):
    """Holds a Linen layer without naming it, since the name that Flax chooses is stored too."""

    layer: flax.linen.Module

    @flax.linen.compact
    def __call__(self, *args):
        return self.layer.copy(name=None)(*args)


def nnx_variables(layer):
    flat = nnx.to_flat_state(nnx.state(layer))
    return {"/".join(map(str, path)): variable for path, variable in flat}


def call_nnx(layer, *args):
    return nnx.jit(lambda layer: layer(*args))(layer)


def call_linen(layer, variables, *args):
    return jax.jit(lambda own: Parent(layer).apply(own, *args, mutable="batch_stats"))(variables)


def trained(path, shape):
    """A parameter that is nowhere at its initial value."""
    size = 0.01 if "quantizer" in path else 0.1
    return jnp.asarray(size * values(*shape, seed=zlib.crc32(path.encode()) % 1000))


def record_nnx(make, *args):
    layer = make(rngs=nnx.Rngs(0))
    for path, variable in nnx_variables(layer).items():
        if isinstance(variable, nnx.Param):
            variable[...] = trained(path, variable.shape)
    call_nnx(layer, args[0] * 0.8, *args[1:])
    arrays = {}
    for path, variable in nnx_variables(layer).items():
        is_key = isinstance(variable, nnx.RngKey)
        arrays[f"state/{path}"] = jax.random.key_data(variable[...]) if is_key else variable[...]
    arrays["training"] = call_nnx(layer, *args)
    layer.eval()
    return arrays | {"evaluation": call_nnx(layer, *args)}


def record_linen(layer, *args):
    variables = Parent(layer).init(jax.random.key(0), *args)
    variables["params"] = jax.tree.map_with_path(
        lambda path, leaf: trained(jax.tree_util.keystr(path), leaf.shape), variables["params"]
    )
    variables |= call_linen(layer, variables, args[0] * 0.8, *args[1:])[1]
    arrays = {f"state/{path}": leaf for path, leaf in flatten_dict(variables, sep="/").items()}
    return arrays | {"training": call_linen(layer, variables, *args)[0]}
