"""Pickles every public name and every kind of layer that a release has, with the layers' outputs.

`python tests/stored/record_pickles.py FILE`, run with that release's package, writes them.
test_moved_names.py loads them.
"""

import functools
import lzma
import pathlib
import pickle
import sys
import zlib

import jax
import numpy as np
from flax import nnx

import jax_ops
import jax_ops.linen
import jax_ops.nnx as ours

PACKAGES = jax_ops, jax_ops.octree, jax_ops.nnx, jax_ops.linen


def values(*shape, seed=0):
    return np.float32(np.sin(seed + np.arange(np.prod(shape), dtype=float) ** 2)).reshape(shape)


CLOUDS = list(values(2, 40, 3))
TREE = jax_ops.build_octree(CLOUDS, 3, 2, normals=list(values(2, 40, 3, seed=1)))
ON_TREE = values(TREE.num_rows(3), 4), TREE, 3
ON_ROWS = ON_TREE[0], TREE.mask(3)
QUERIES = jax_ops.octree.pad_points(CLOUDS, 80)
IMAGES, TIMES, BOXES = values(2, 5, 5, 4), values(2, 3), np.float32([[[0.5, 1, 3, 3.5]]] * 2)
BITS = {"weight_bits": 4, "input_bits": 6}
BLOCK = {"epsilon": 1e-5, "temb_features": 3, "num_groups": 2}
SMALL_UNET = {"encoder_features": (4, 8), "decoder_features": (4,), "encoder_blocks": 1}
SMALL_DECODER = {"widths": [8] * 4, "blocks": 1}


def new(name, *args, **options):
    """Makes the layer only when it is asked for, since a release may lack it."""
    return lambda: getattr(ours, name)(*args, **options, rngs=nnx.Rngs(0))


def quantized(make, **options):
    return lambda: ours.quantize_model(make(), **BITS, kinds="all", **options)


def holding_functions():
    attention = nnx.MultiHeadAttention(
        2, 4, decode=False, attention_fn=ours.dot_product_attention, rngs=nnx.Rngs(0)
    )
    return nnx.Sequential(attention, functools.partial(jax_ops.lsq, scale=0.01, qmin=-99, qmax=99))


def folded():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Conv(4, 3, (3, 3), rngs=rngs), nnx.BatchNorm(3, rngs=rngs))
    return ours.fold_batch_norm(model, IMAGES)


def other_kinds():
    rngs = nnx.Rngs(0)
    layers = [nnx.Embed(5, 4, rngs=rngs), nnx.ConvTranspose(4, 3, (2,), rngs=rngs)]
    return nnx.Sequential(*layers, nnx.Einsum("bti,io->bto", (3, 2), rngs=rngs))


# By name: how to make the layer, and the arguments of a call. The first release has only these.
LAYERS = {
    "Dropout": (new("Dropout", 0.3, mode="downscale_in_infer"), IMAGES),
    "GroupNormSiLU": (new("GroupNormSiLU", 4, 2), IMAGES),
    "ResBlock": (new("ResBlock", 4, 6, **BLOCK), IMAGES, TIMES),
    "PrRoIPool": (lambda: ours.PrRoIPool(2), IMAGES, BOXES),
    "LSQ": (new("LSQ", 4), IMAGES),
    "QuantLinear": (new("QuantLinear", 4, 3, **BITS), IMAGES),
    "QuantConv": (new("QuantConv", 4, 3, (3, 3), **BITS), IMAGES),
    "OctreeConv": (new("OctreeConv", 4, 3), *ON_TREE),
    "OctreeDeconv": (new("OctreeDeconv", 4, 3), *ON_TREE),
    "OctreeBatchNorm": (new("OctreeBatchNorm", 4), *ON_ROWS),
    "OctreeGroupNorm": (new("OctreeGroupNorm", 4, 2), *ON_TREE),
    "OctreeResNet": (new("OctreeResNet", 4, 3, 1, 2), *ON_TREE),
    "OctreeUNet": (new("OctreeUNet", 4, 3, **SMALL_UNET), *ON_TREE, QUERIES),
}
LATER_LAYERS = {
    "PrRoIPyramid": (lambda: ours.PrRoIPyramid(2, (1, 0.5)), [IMAGES, IMAGES[:, :3, :3]], BOXES),
    "OctreeResBlockGn": (new("OctreeResBlockGn", 4, 8), *ON_TREE),
    "OctreeResBlock2": (new("OctreeResBlock2", 4, 8, 2), *ON_TREE),
    "OctreeLeNet": (new("OctreeLeNet", 4, 3, 1), *ON_TREE),
    "OctreeSegNet": (new("OctreeSegNet", 4, 3, 1), *ON_TREE),
    "OctreeHRNet": (new("OctreeHRNet", 4, 3, 1), *ON_TREE),
    "OctreeAutoEncoder": (new("OctreeAutoEncoder", 4, 4, 3, **SMALL_DECODER), TREE),
    "OctreeOUNet": (new("OctreeOUNet", 4, 4, 3, **SMALL_DECODER), TREE, TREE),
    "quantized_ResBlock": (quantized(new("ResBlock", 4, 6, **BLOCK)), IMAGES, TIMES),
    "quantized_scale_shift": (
        quantized(new("ResBlock", 4, 4, **BLOCK, time_embedding_norm="scale_shift")),
        IMAGES,
        TIMES,
    ),
    "quantized_OctreeConv": (quantized(new("OctreeConv", 4, 3)), *ON_TREE),
    "quantized_OctreeDeconv": (quantized(new("OctreeDeconv", 4, 3)), *ON_TREE),
    "quantized_other_kinds": (quantized(other_kinds), np.int32([[0, 3, 4]])),
    "holding_functions": (holding_functions, IMAGES),
    "folded": (folded, IMAGES),
}
LINEN_LAYERS = {
    "Dropout": (jax_ops.linen.Dropout(0.3, deterministic=True), IMAGES),
    "GroupNormSiLU": (jax_ops.linen.GroupNormSiLU(2), IMAGES),
    "ResBlock": (jax_ops.linen.ResBlock(6, 1e-5, 2), IMAGES, TIMES),
    "PrRoIPool": (jax_ops.linen.PrRoIPool(2), IMAGES, BOXES),
    "LSQ": (jax_ops.linen.LSQ(4), IMAGES),
    # It is long enough to get blocks, were it made today.
    "QuantDense": (jax_ops.linen.QuantDense(3, weight_bits=4), values(2, 72)),
    "QuantConv": (jax_ops.linen.QuantConv(3, (3, 3), **BITS), IMAGES),
    "OctreeConv": (jax_ops.linen.OctreeConv(3), *ON_TREE),
    "OctreeDeconv": (jax_ops.linen.OctreeDeconv(3), *ON_TREE),
    "OctreeBatchNorm": (jax_ops.linen.OctreeBatchNorm(False), *ON_ROWS),
    "OctreeGroupNorm": (jax_ops.linen.OctreeGroupNorm(2), *ON_TREE),
}


def weights_of(layer):
    for path, variable in nnx.to_flat_state(nnx.state(layer, nnx.Param)):
        if path[-1] in ("kernel", "embedding"):
            yield zlib.crc32(repr(path).encode()) % 1000, variable


def fill_weights(layer):
    """They are stored as zeros, which compress to nothing."""
    for seed, variable in weights_of(layer):
        size = np.float32((variable.shape[-1] / variable.size) ** 0.5)
        variable.set_value(jax.device_put(size * values(*variable.shape, seed=seed)))


def call_nnx(layer, *args):
    """Its floating-point results. A decoder also gives a tree."""
    results = jax.tree.leaves(nnx.jit(lambda layer: layer(*args))(layer))
    return [np.asarray(array) for array in results if array.dtype == np.float32]


def with_initializers(layer, initializer):
    """Those of a Linen layer are closures, which plain pickle does not take."""
    return layer.clone(**{name: initializer for name in vars(layer) if name.endswith("_init")})


def call_linen(layer, *args):
    layer = with_initializers(layer, jax.nn.initializers.normal(0.3))

    def first_step():
        return layer.apply(layer.init(jax.random.key(0), *args), *args, mutable="batch_stats")[0]

    return [np.asarray(jax.jit(first_step)())]


def record_nnx(make, *args):
    layer = make()
    fill_weights(layer)
    layer.train()
    call_nnx(layer, *args)  # It sets the steps, and moves the norms' statistics.
    layer.eval()
    outputs = call_nnx(layer, *args)
    for _, variable in weights_of(layer):
        variable.set_value(jax.numpy.zeros_like(variable[...]))
    # Flax's own layers hold initialisers that only cloudpickle takes.
    for _, module in nnx.iter_modules(layer):
        for name in [name for name in vars(module) if name.endswith("_init")]:
            vars(module)[name] = None
    return pickle.dumps(layer), outputs


def main(file):
    layers = LAYERS | (LATER_LAYERS if hasattr(ours, "OctreeHRNet") else {})
    public = {
        f"{package.__name__}:{name}": pickle.dumps(getattr(package, name))
        for package in PACKAGES
        for name in package.__all__
        if callable(getattr(package, name))
    }
    stored = {
        "public": public,
        "treedef": pickle.dumps(jax.tree.structure(TREE)),
        "nnx": {name: record_nnx(*recipe) for name, recipe in layers.items()},
        "linen": {
            name: (pickle.dumps(with_initializers(layer, None)), call_linen(layer, *args))
            for name, (layer, *args) in LINEN_LAYERS.items()
        },
    }
    pathlib.Path(file).write_bytes(lzma.compress(pickle.dumps(stored)))


if __name__ == "__main__":
    main(*sys.argv[1:])
