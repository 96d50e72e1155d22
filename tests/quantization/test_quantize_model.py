"""The kinds of layer that `quantize_model` takes, its patterns, and the report."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_ops
from jax_ops.nnx import (
    OctreeConv,
    OctreeDeconv,
    ResBlock,
    calibrate,
    export_quantized,
    quantization_report,
    quantize_model,
)
from tests.support.arrays import assert_close, assert_equal, normal
from tests.support.sharding import mesh_of

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")

RNG = np.random.default_rng(0)
TREE = jax_ops.build_octree(RNG.uniform(-1, 1, (20, 3)), 3, 1)
IMAGES, ROWS = normal(RNG, (2, 4, 4, 6)), normal(RNG, (TREE.num_rows(3), 6))
BIASED = {"bias_init": nnx.initializers.normal()}


def block(rngs):
    return ResBlock(6, 8, epsilon=1e-5, temb_features=6, num_groups=2, rngs=rngs, **BIASED)


# By name: how to make it and call it, its kind, and the shapes of its steps: by channel, and in
# blocks of 4.
LAYERS = {
    "heads": (
        lambda rngs: nnx.LinearGeneral(6, (2, 3), rngs=rngs),
        lambda layer: layer(IMAGES),
        "attention", (1, 2, 3), (2, 2, 3),
    ),
    "joined-heads": (
        lambda rngs: nnx.LinearGeneral((4, 6), 5, axis=(-2, -1), rngs=rngs),
        lambda layer: layer(IMAGES),
        "attention", (5,), (4, 2, 5),
    ),
    "einsum": (
        lambda rngs: nnx.Einsum("...d, ndh -> ...nh", (2, 6, 3), rngs=rngs),
        lambda layer: layer(IMAGES),
        "attention", (2, 1, 3), (2, 2, 3),
    ),
    "embed": (
        lambda rngs: nnx.Embed(5, 6, rngs=rngs),
        lambda layer: layer.attend(layer(jnp.arange(4)) + IMAGES),
        "embed", (5, 1), (5, 2),
    ),
    "transposed": (
        lambda rngs: nnx.ConvTranspose(6, 5, (2, 2), (2, 2), rngs=rngs),
        lambda layer: layer(IMAGES),
        "conv_transpose", (5,), (2, 2, 2, 5),
    ),
    "transposed-kernel": (
        lambda rngs: nnx.ConvTranspose(6, 5, (2, 2), transpose_kernel=True, rngs=rngs),
        lambda layer: layer(IMAGES),
        "conv_transpose", (5, 1), (2, 2, 5, 2),
    ),
    "depthwise": (
        lambda rngs: nnx.Conv(6, 6, (3, 3), feature_group_count=6, rngs=rngs),
        lambda layer: layer(IMAGES),
        "conv", (6,), (6,),
    ),
    "resblock": (
        block, lambda layer: layer(IMAGES, IMAGES[:, 0, 0]), "resblock", (8,), (3, 3, 2, 8),
    ),
    "octree": (
        lambda rngs: OctreeConv(6, 5, use_bias=True, rngs=rngs),
        lambda layer: layer(ROWS, TREE, 3),
        "octree", (5,), (27, 2, 5),
    ),
    "octree-deconv": (
        lambda rngs: OctreeDeconv(6, 5, rngs=rngs),
        lambda layer: layer(ROWS, TREE, 3),
        "octree", (5, 1), (27, 5, 2),
    ),
}  # fmt: skip


def kernel_of(arrays):
    step, codes = arrays["step"], arrays["codes"]
    if "block_size" in arrays:
        axis = arrays["block_axis"]
        step = step.take(np.arange(codes.shape[axis]) // arrays["block_size"], axis)
    return codes * step


def with_exported_kernels(model, exported):
    copy, layers = nnx.clone(model), {}
    for path, layer in nnx.iter_modules(copy):
        layers[".".join(map(str, path))] = layer
    for path, arrays in exported.items():
        name = "embedding" if isinstance(layers[path], nnx.Embed) else "kernel"
        getattr(layers[path], name)[...] = jnp.asarray(kernel_of(arrays))
    return copy


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("block_size", [None, 4])
def test_a_kind_is_the_float_layer_with_its_exported_kernel(name, block_size):
    make, call, kind, *steps = LAYERS[name]
    model, run = make(nnx.Rngs(0)), nnx.jit(call)
    options = {"kinds": kind, "block_size": block_size, "init": "minmax"}
    quantized = quantize_model(model, weight_bits=3, **options, overrides={(): {"weight_bits": 3}})
    y, exported = run(quantized), export_quantized(quantized)
    first = next(iter(exported.values()))
    assert first["step"].shape == steps[block_size is not None] and first["bits"] == 3
    assert first["codes"].min() >= -4 and first["codes"].max() == 3
    assert_close(y, run(with_exported_kernels(model, exported)))
    assert 0.01 < np.linalg.norm(y - run(model)) / np.linalg.norm(y) < 0.3
    assert quantization_report(quantized).share == 1


@pytest.mark.parametrize("name", ["heads", "embed", "resblock", "octree"])
def test_inputs_are_rounded_and_every_step_learns(name):
    make, call, *_ = LAYERS[name]
    model = make(nnx.Rngs(0))
    quantized = quantize_model(model, weight_bits=16, overrides={(): {"input_bits": 9}})
    loss = nnx.value_and_grad(lambda model: (jnp.sin(y := call(model)).sum(), y), has_aux=True)
    (_, y), gradients = nnx.jit(loss)(quantized)
    assert 1e-4 < np.linalg.norm(y - nnx.jit(call)(model)) / np.linalg.norm(y) < 0.02
    steps = [
        g[...]
        for path, g in nnx.to_flat_state(gradients)
        if "quantizer" in path[-2:][0] and path[-1] == "log_scale"
    ]
    assert len(steps) == 2 * len(export_quantized(quantized)) and all(g.any() for g in steps)


def test_an_octrees_padding_reaches_neither_the_step_nor_its_gradient():
    padded = TREE.with_capacity(jax_ops.octree.plan_capacity([TREE], headroom=2))
    x = np.full((padded.num_rows(3), 6), 1e9, np.float32)
    x[: len(ROWS)], x[-1] = ROWS, np.nan
    layer = quantize_model(
        OctreeConv(6, 5, rngs=nnx.Rngs(0)),
        weight_bits=8,
        input_bits=8,
        kinds="octree",
        init="minmax",
    )
    gradients = nnx.jit(nnx.grad(lambda layer: layer(x, padded, 3).sum()))(layer)
    assert_close(layer.input_quantizer.step, np.ptp(ROWS) / 255)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


def test_an_embedding_that_only_looks_up_needs_no_input_step():
    layer = quantize_model(
        nnx.Embed(5, 6, rngs=nnx.Rngs(0)), weight_bits=4, overrides={(): {"input_bits": 8}}
    )
    calibrate(layer, [jnp.arange(3)])
    assert "input_step" not in export_quantized(layer)[""]


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_blocks_of_a_kernel_that_is_sharded_on_both_axes(kind, rng):
    def run(**options):
        layer = nnx.Linear(12, 4, rngs=nnx.Rngs(0), **options)
        layer = quantize_model(layer, weight_bits=4, input_bits=8, block_size=4)
        sharding = {"out_sharding": jax.P()} if options and kind == "Explicit" else {}
        calibrate(layer, [x], call=lambda layer, x: layer(x, **sharding))
        return nnx.jit(nnx.grad(lambda layer: jnp.sin(layer(x, **sharding)).sum()))(layer)

    x = normal(rng, (4, 12))
    expected = run()
    with jax.set_mesh(mesh_of(kind, (2, 2), ("a", "b"))):
        found = run(kernel_metadata={"out_sharding": ("a", "b")})
    for array, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_close(array, wanted, 1e-4)


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(10, 4, rngs=rngs)
        self.blocks = nnx.List(
            nnx.Dict(up=nnx.Linear(4, 5, rngs=rngs), down=nnx.Linear(5, 4, rngs=rngs)) for _ in "ab"
        )
        self.head = self.blocks[1]["up"]


def bits_of(model):
    return {row.path: (row.bits, row.input_bits) for row in quantization_report(model).layers}


def test_globs_and_overrides():
    overrides = {
        "blocks": {"input_bits": 6},
        "*.up": {"weight_bits": 3},
        "he?d": {"weight_bits": 8},
    }
    model = quantize_model(Model(), weight_bits=4, kinds="all", skip="*.0.d*", overrides=overrides)
    assert bits_of(model) == {
        "blocks.0.down": (None, None),
        "blocks.0.up": (3, 6),
        "blocks.1.down": (4, 6),
        "blocks.1.up": (8, 6),
        "embed": (8, None),
    }


def test_embeddings_keep_eight_bits_unless_overridden():
    def bits(**options):
        return bits_of(quantize_model(Model(), **options))["embed"][0]

    assert bits_of(quantize_model(Model(), weight_bits=8, input_bits=8))["embed"] == (8, None)
    assert [bits(weight_bits=own) for own in (2, 8, 12)] == [8, 8, 12]
    assert bits(weight_bits=4, overrides={"embed": {"weight_bits": 4}}) == 4
    assert bits(weight_bits=4, overrides={"embed": {"block_size": 2}}) == 8
    model = Model()
    model.out = nnx.Einsum("bd,vd->bv", (10, 4), rngs=nnx.Rngs(0))
    model.out.kernel = model.embed.embedding
    assert bits_of(quantize_model(model, weight_bits=4))["out"] == (8, None)


@pytest.mark.parametrize(
    ("layer", "options", "steps"),
    [
        ((nnx.Linear, 130, 3), {}, (3, 3)),
        ((nnx.Linear, 130, 3), {"weight_bits": 2}, (3, 3)),
        ((nnx.LinearGeneral, 128, (2, 3)), {}, (2, 2, 3)),
        ((nnx.Embed, 3, 128), {"overrides": {(): {"weight_bits": 4}}}, (3, 2)),
        ((nnx.Embed, 3, 128), {}, (3,)),
        ((nnx.Linear, 130, 3), {"weight_bits": 5}, (3,)),
        ((nnx.Linear, 130, 3), {"input_bits": 8}, (3,)),
        ((nnx.Linear, 130, 3), {"block_size": None}, (3,)),
        ((nnx.Linear, 130, 3), {"per_channel": False}, ()),
        ((nnx.Linear, 64, 3), {}, (3,)),
        ((nnx.Conv, 130, 3, 1), {}, (3,)),
    ],
)
def test_long_matrices_of_few_bits_with_float_inputs_get_blocks(layer, options, steps):
    def make():
        return quantize_model(
            layer[0](*layer[1:], rngs=nnx.Rngs(0)), **{"weight_bits": 4} | options
        )

    assert nnx.eval_shape(make).weight_quantizer.log_scale.shape == steps


def test_layers_that_differ_only_in_their_paths_can_be_stacked():
    model = quantize_model(Model(), weight_bits=4, input_bits=8)
    stack = jax.tree.map(lambda *arrays: jnp.stack(arrays), *model.blocks)
    assert stack["up"].kernel.shape == (2, 4, 5)


def test_it_warns_of_weights_that_stay_in_floating_point_unasked():
    model = Model()
    assert quantization_report(quantize_model(model, weight_bits=4)).share == 1
    quantize_model(model, weight_bits=4, skip=["embed"])
    quantize_model(model, weight_bits=4, kinds=["linear"])
    model.experts = nnx.Param(jnp.ones((3, 40)))
    with pytest.warns(UserWarning, match="50% of the weights stay .* such as 'experts'"):
        assert quantization_report(quantize_model(model, weight_bits=4, kinds="all")).share == 0.5
    quantize_model(model, weight_bits=4, kinds="all", skip=["exp*"])


def test_frozen_kernels_are_quantised_and_a_parameter_may_be_a_number():
    model = Model()
    model.temperature = nnx.Param(0.07)
    model.head.kernel = nnx.Variable(model.head.kernel[...])
    assert bits_of(quantize_model(model, weight_bits=4, kinds="all"))["blocks.1.up"] == (4, None)


def test_the_report_gives_each_layers_error_and_changes_nothing():
    model = quantize_model(Model(), weight_bits=3, kinds="linear")
    report, kernel = quantization_report(model), model.head.kernel[...]
    change = kernel_of(export_quantized(model)["blocks.1.up"]) - kernel
    error = np.linalg.norm(change) / np.linalg.norm(kernel)
    assert report.layers[3][:5] == ("blocks.1.up", 3, None, 20, pytest.approx(error, 1e-5))
    lines = [line.split() for line in str(report).splitlines()]
    assert lines[4:6] == [
        ["blocks.1.up", "3", "float", "20", f"{error:.2%}"],
        ["embed", "float", "float", "40"],
    ]
    assert lines[6][0] == "66.7%"
    assert_equal(model.head.weight_quantizer.initial_scale[...], np.zeros(5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kinds": ["dense"]}, "kinds must be one of 'linear', .*got 'dense'"),
        ({"kinds": "conv"}, r"model must have a layer of kinds 'conv' .*\['embed', 'linear'\]"),
        ({"skip": ["*.left"]}, r"skip must name submodules .*got '\*.left'"),
        ({"overrides": {"tail": {}}}, "overrides must name submodules .*got 'tail'"),
        ({"overrides": {"head": {"bits": 8}}}, r"overrides\['head'\] must be a dict with keys"),
        ({"overrides": {"head": {}}, "skip": "head"}, ".* must match a layer that is quantised"),
        ({"overrides": ["head"]}, "overrides must be a mapping, got list"),
        ({"block_size": 4, "per_channel": False}, "per_channel must be True with a block_size"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=f": {message}"):
        quantize_model(Model(), weight_bits=4, **{"kinds": "all"} | options)
