"""Records what users store, so that later releases can be held to it.

`python tests/stored.py FOLDER [NAME ...]` writes each op's exported programs and each layer's
checkpoint, or only those named. tests/test_stored.py loads them.
"""

import functools
import itertools
import pathlib
import sys
import zlib

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict

import jax_ops
import jax_ops.linen
import jax_ops.nnx
from jax_ops import octree
from jax_ops._core.refusal import refuse_if
from jax_ops._ops.batch_norm import op as batch_norm_op
from tests.stored import scratch_sizes

CLOUDS = [np.sin(np.arange(3.0 * count) ** 2).reshape(count, 3) ** 3 for count in (14, 6)]
TREE = jax_ops.build_octree(CLOUDS, 3, 1)
QUERIES = octree.pad_points(CLOUDS, 21)
KEY = np.uint32([3, 4])


def values(*shape, seed=0):
    """Irregular enough to show a swapped axis, but periodic, so that the files compress."""
    return np.resize(np.float32(np.sin(seed + np.arange(251.0) ** 2)), shape)


def rows(depth, channels, nonempty=False):
    return values(TREE.num_rows(depth, nonempty), channels)


def two_by_two():
    automatic = (jax.sharding.AxisType.Auto,) * 2
    return jax.make_mesh((2, 2), ("a", "b"), automatic, devices=jax.devices()[:4])


def four_of(function, x, *shared):
    """An op without axes of its own to shard, mapped over four members."""
    mapped = jax.vmap(function, (0, *[None] * len(shared)))
    return mapped, values(4, *x.shape), *shared


def block(x, temb, vector, kernel, shortcut, precision="highest", **options):
    norm1 = {"scale": vector[:4], "bias": vector[4:]}
    params = {"norm1": norm1, "norm2": {"scale": vector, "bias": -vector}}
    params["conv1"] = {"kernel": kernel[:, :, :4], "bias": vector}
    params["conv2"] = {"kernel": kernel, "bias": vector}
    params["conv_shortcut"] = {"kernel": shortcut, "bias": vector}
    params["time_emb_proj"] = {"kernel": kernel[0, 0, :3], "bias": vector}
    return jax_ops.resblock(
        x, params, temb, epsilon=1e-5, num_groups=2, precision=precision, **options
    )


def batch_norm(x, scale, residual):
    options = batch_norm_op.Options("ffi", None, relu=True, has_residual=True)
    mask = values(*x.shape[:-1]) > -0.5
    y, _ = batch_norm_op.batch_norm(x, mask, scale, -scale, residual, None, 1e-5, options=options)
    return y


def programs():
    """By name, a function and its arguments. The first argument's first axis may be sharded."""
    lsq = functools.partial(jax_ops.lsq, qmin=-4, qmax=3)
    steps, boxes = 0.3 + values(6) / 9, 3 * values(4, 2, 4) + np.float32([2, 2, 6, 6])
    exact, dropping = {"precision": "highest"}, {"dropout_rate": 0.3, "key": KEY}
    of_block = (
        values(4, 3, 4, 4),
        values(4, 3),
        values(8),
        values(3, 3, 8, 8) / 4,
        values(1, 1, 4, 8),
    )
    return {
        "lsq": (lsq, values(8, 5, 6), steps[0], steps[1]),
        "lsq_per_channel": (
            functools.partial(lsq, axis=2, convention="torch"),
            values(8, 5, 6),
            steps,
            values(6),
        ),
        "lsq_uneven_shards": (
            lambda x, step: (lsq(x[:7].swapaxes(0, 1), step, axis=3) ** 2).sum(),
            values(8, 12, 8, 6),
            steps,
        ),
        "lsq_short_last_block": (
            functools.partial(lsq, axis=1, block_size=3),
            values(8, 5, 6),
            0.3 + values(8, 2, 6) / 9,
            values(8, 2, 6),
        ),
        "lsq_quantize": (
            lambda x, step: x * jax_ops.lsq_quantize(x, step, qmin=-4, qmax=3).astype(x.dtype),
            values(8, 6),
            steps[0],
        ),
        "dropout": (lambda x: jax_ops.dropout(KEY, x, 0.3), values(8, 5, 6)),
        "dropout_by_axis": (lambda x: jax_ops.dropout(KEY, x, 0.3, axis=(0, 2)), values(8, 5, 6)),
        "prroi_pool": (
            lambda x, boxes: jax_ops.prroi_pool(x, boxes, (2, 3), 0.5),
            values(4, 5, 6, 3),
            boxes,
        ),
        "prroi_pool_indexed": (
            lambda x, boxes: jax_ops.prroi_pool(x, boxes, 2, layout="NCHW"),
            values(4, 3, 5, 6),
            np.column_stack([np.float32([3, 0, 1, 0]), boxes[:, 0]]),
        ),
        "prroi_pool_pyramid": (
            lambda fine, coarse, boxes: jax_ops.prroi_pool_pyramid(
                [fine, coarse], boxes, 2, (0.5, 0.25), finest_scale=2, aligned=True
            ),
            values(4, 5, 6, 3),
            values(4, 3, 3, 3, seed=2),
            boxes,
        ),
        "group_norm_silu": (
            lambda x, scale, shift: jax_ops.group_norm_silu(
                x, scale, -scale, num_groups=2, shift=shift
            ),
            values(4, 3, 3, 8),
            values(8),
            values(4, 8),
        ),
        "batch_norm": (batch_norm, values(12, 5), values(5, seed=2), values(12, 5, seed=3)),
        "resblock": (block, *of_block),
        "resblock_fused": (functools.partial(block, precision=None, **dropping), *of_block),
        "resblock_with_dropout": (functools.partial(block, **dropping), *of_block),
        "sparse_conv": four_of(
            lambda x, w: jax_ops.sparse_conv(x, w, np.int32(6 * values(7, 3)), **exact),
            values(5, 3),
            values(3, 3, 2),
        ),
        "octree_conv": four_of(
            lambda x, w, b: jax_ops.octree_conv(x, w, TREE, 3, nonempty=True, bias=b, **exact),
            rows(3, 3, True),
            values(27, 3, 2),
            values(2),
        ),
        "octree_deconv_depthwise": four_of(
            lambda x, w: jax_ops.octree_deconv(x, w, TREE, 1, kernel_size=2, stride=2, groups=8),
            rows(1, 8),
            values(8, 1, 8),
        ),
        "interpolate": four_of(
            lambda x, points: octree.interpolate(x, TREE, 2, points=points), rows(2, 2), QUERIES
        ),
        "interpolate_on_the_kernel": four_of(
            lambda x, points: octree.interpolate(x, TREE, 2, points=points, implementation="ffi"),
            rows(2, 2),
            QUERIES,
        ),
        "refusal": (lambda x: 2 * refuse_if({"x is too large": x > 9}, x), values(8, 3)),
        "max_pool": four_of(lambda x: octree.max_pool(x, TREE, 3, nonempty=True), rows(3, 2, True)),
    }


def record_program(function, *args):
    y, vjp = jax.vjp(function, *args)
    dy = values(*y.shape, seed=1)
    arrays = {"y": y, "dy": dy}
    for index, (arg, gradient) in enumerate(zip(args, vjp(dy), strict=True)):
        arrays |= {f"argument_{index}": arg, f"gradient_{index}": gradient}
    specs = [jax.P(("a", "b")), *[jax.P()] * (len(args) - 1)]
    sharded = [jax.NamedSharding(two_by_two(), spec) for spec in specs]
    jitted = {"single": jax.jit(function), "sharded": jax.jit(function, in_shardings=sharded)}
    for platform, layout in itertools.product(("cpu", "cuda"), jitted):
        export = jax.export.export(
            jitted[layout], platforms=[platform], disabled_checks=jax_ops.export_checks()
        )
        serialised = export(*args).serialize(vjp_order=1)
        arrays[f"{platform}_{layout}"] = np.frombuffer(serialised, np.uint8)
    return arrays


IMAGES, TIMES = values(2, 4, 4, 4), values(2, 3)
ON_TREE = rows(3, 4), TREE, 3
BITS = {"weight_bits": 4, "input_bits": 6}
BLOCK_OPTIONS = {
    "time_embedding_norm": "scale_shift",
    "dropout_rate": 0.3,
    "use_shortcut": True,
    "use_shortcut_bias": False,
}
SMALL_UNET = {"encoder_features": (4, 8), "decoder_features": (4,), "encoder_blocks": 1}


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


def record_octree_argument():
    """A program that takes a tree also stores the names and order of the tree's arrays."""
    function = jax.jit(lambda tree: tree.input_features("LP"))
    program = jax.export.export(function, platforms=["cpu", "cuda"])(TREE).serialize()
    return {"program": np.frombuffer(program, np.uint8), "y": function(TREE)}


def main(folder, *names):
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps local paths out of the files.
    kinds = {
        "programs": (record_program, programs()),
        "trees": (record_octree_argument, {"octree_argument": ()}),
        "scratch": (scratch_sizes.record, {"cuda_scratch": ()}),
        "nnx": (record_nnx, nnx_layers()),
        "linen": (record_linen, linen_layers()),
    }
    for kind, (record, table) in kinds.items():
        for name in table.keys() & set(names or table):
            path = pathlib.Path(folder, kind, f"{name}.npz")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:  # What a release stored is never recorded again.
                np.savez_compressed(file, **record(*table[name]))


if __name__ == "__main__":
    main(*sys.argv[1:])
