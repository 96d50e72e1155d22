"""How the LSQ layer keeps its step, and the way from a float model to integers."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, traverse_util

from jax_ops import linen
from jax_ops.nnx import LSQ, QuantConv, QuantLinear, export_quantized, quantize_model
from tests.support.arrays import assert_close, assert_equal, normal
from tests.support.sharding import mesh_of

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")

call = nnx.jit(lambda layer, x: layer(x))
KEY = jax.random.key(0)


def test_the_first_training_batch_sets_the_step(rng):
    layer, x = LSQ(4, init="lsq"), normal(rng, (6, 5))
    call(layer, 0 * x)  # Zeros tell nothing.
    first = call(layer, x)
    call(layer, 9 * x)
    assert_equal(call(nnx.view(layer, deterministic=True), x), first)
    assert_close(layer.step, 2 * np.abs(x).mean() / np.sqrt(7))


def test_in_linen_neither_init_nor_evaluation_sets_the_step(rng):
    layer, x = linen.LSQ(4, signed=False, init="lsq"), normal(rng, (6, 5))
    variables = layer.init(KEY, 9 * x)
    with pytest.raises(ValueError, match=r'^LSQ: .* has no step yet.*mutable=\["batch_stats"\]'):
        layer.apply(variables, x)
    evaluated, changed = layer.apply(variables, x, mutable=["batch_stats"])
    variables |= layer.apply(variables | changed, 9 * x, mutable=["batch_stats"])[1]
    assert_close(variables["batch_stats"]["initial_scale"], 2 * np.abs(x).mean() / np.sqrt(15))
    assert_equal(layer.apply(variables, x), evaluated)


@pytest.mark.parametrize(
    ("init", "expected"), [("lsq", [8, 0, 8]), ("minmax", [5, -5, 5]), ("mse", [4, -4, 4])]
)
def test_values_that_are_not_finite_do_not_spoil_the_step(init, expected):
    y = LSQ(2, init=init)(np.float32([np.nan, np.inf, -3, 5]))
    np.testing.assert_allclose(y, [np.nan, *expected], rtol=0.01)


@pytest.mark.parametrize("init", ["lsq", "minmax", "mse"])
def test_members_of_a_named_vmap_and_shards_share_the_step(init, rng):
    make, x = functools.partial(LSQ, 3, learn_zero_point=True, init=init), normal(rng, (4, 70))
    mapped = nnx.vmap(lambda layer, x: layer(x), in_axes=(None, 0), axis_name="batch")
    expected = make()(x)
    assert_close(mapped(make(axis_name="batch"), x), expected)
    specs = {"in_specs": (jax.P(), jax.P("a")), "out_specs": jax.P("a")}
    sharded = nnx.shard_map(lambda layer, x: layer(x), mesh=mesh_of("Auto"), **specs)
    assert_close(nnx.jit(sharded)(make(), x), expected)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_default_zero_point_follows_the_range(bits, rng):
    layer, x = LSQ(bits, signed=False, learn_zero_point=True), jax.nn.gelu(2 * normal(rng, 4000))
    y = layer(x)
    assert layer.initial_zero_point[...] <= 2**bits / 16 and len(np.unique(y)) > 2**bits * 0.6
    assert np.linalg.norm(y - x) < np.linalg.norm(x) * 2.5 / 2**bits


def test_blocks_are_the_same_in_linen_and_nnx(rng):
    x, options = normal(rng, (3, 10)), {"weight_bits": 3, "block_size": 4, "init": "minmax"}
    ours, theirs = QuantLinear(10, 5, **options, rngs=nnx.Rngs(0)), linen.QuantDense(5, **options)
    variables = theirs.init(KEY, x)
    assert variables["params"]["weight_quantizer"]["log_scale"].shape == (3, 5)
    variables["params"]["kernel"] = kernel = np.asarray(ours.kernel[...])
    blocks = np.split(kernel, [4, 8])
    steps = [np.maximum(block.max(0) / 3, block.min(0) / -4) for block in blocks]
    expected = x @ np.concatenate([np.rint(b / s) * s for b, s in zip(blocks, steps, strict=True)])
    assert_close(call(ours, x), expected)
    assert_close(theirs.clone().apply(variables, x), expected)


def test_a_layer_that_a_release_pickled_keeps_the_papers_rule(rng):
    old, x = QuantLinear(4, 3, weight_bits=4, input_bits=4, rngs=nnx.Rngs(0)), normal(rng, (5, 4))
    for _, module in nnx.iter_modules(old):
        del module.block_size, module.init_method
    expected = QuantLinear(4, 3, weight_bits=4, input_bits=4, init="lsq", rngs=nnx.Rngs(0))(x)
    assert_equal(old(x), expected)


@pytest.mark.parametrize(("signed", "lowest", "middle"), [(True, -8, 0), (False, 0, 8)])
def test_the_zero_point_starts_where_the_data_needs_it(signed, lowest, middle):
    layer = LSQ(4, signed=signed, axis=0, num_features=2, learn_zero_point=True, init="lsq")
    layer(np.float32([[0, 2], [-1, 1]]))
    assert_equal(layer.initial_zero_point[...], [lowest, middle])
    assert_close(layer.step, 2 / np.sqrt([15, 7]))


@pytest.mark.parametrize(
    "optimizer", [optax.sgd(1.0), optax.adam(1.0), optax.adamw(1.0, weight_decay=1)]
)
def test_the_step_stays_positive_at_a_learning_rate_of_one(optimizer, rng):
    layer, x = LSQ(3, axis=1, num_features=5, learn_zero_point=True), normal(rng, (9, 5)) / 10
    optimizer = nnx.Optimizer(layer, optimizer, wrt=nnx.Param)

    @nnx.jit
    def step(layer, optimizer):
        optimizer.update(layer, nnx.grad(lambda layer: jnp.abs(layer(x)).sum())(layer))
        return layer.step

    steps = np.array([step(layer, optimizer) for _ in range(30)])
    assert (steps > 0).all() and np.isfinite(steps).all() and np.ptp(np.log(steps), 0).min() > 1


@pytest.mark.parametrize("log_scale", [-1e9, 1e9])
def test_a_step_driven_to_an_extreme_stays_finite_and_keeps_a_gradient(log_scale):
    layer, x = LSQ(3), np.float32([1, 2])
    layer(x)
    layer.log_scale[...] += log_scale
    assert 0 < layer.step < np.inf
    slope = nnx.grad(lambda layer: ((layer(x) - x) ** 2).sum())(layer).log_scale[...]
    assert np.sign(slope) == np.sign(log_scale)


def test_a_kernel_sharded_along_its_channels(rng):
    x, init = normal(rng, (3, 6)), nnx.initializers.lecun_normal()
    expected = QuantLinear(6, 4, weight_bits=4, rngs=nnx.Rngs(0))(x)
    for kind in ("Auto", "Explicit"):
        with jax.set_mesh(mesh_of(kind)):
            sharded = nnx.with_partitioning(init, (None, "a"))
            layer = QuantLinear(6, 4, weight_bits=4, kernel_init=sharded, rngs=nnx.Rngs(0))
            assert_close(call(layer, x), expected)
            gradients = nnx.jit(nnx.grad(lambda layer: layer(x).sum()))(layer)
            assert gradients["weight_quantizer"]["log_scale"][...].any()


def test_a_model_cast_to_half_precision_keeps_its_step(rng):
    layer, x = LSQ(2, init="lsq"), jnp.bfloat16([-3, 1])
    layer(x)
    nnx.update(layer, jax.tree.map(jnp.bfloat16, nnx.state(layer)))
    assert_equal(call(layer, 3 * x), [-8, 4])
    assert layer.initial_scale.dtype == jnp.bfloat16
    layer.reset()
    assert_equal(call(layer, 3 * x), [-12, 0])


class Model(nnx.Module):
    def __init__(self, conv=nnx.Conv, linear=nnx.Linear, seed=0, **options):
        options |= {"rngs": nnx.Rngs(seed), "bias_init": nnx.initializers.normal()}
        self.stem = conv(
            2,
            4,
            3,
            padding="CIRCULAR",
            mask=np.resize([1, 1, 0], (3, 2, 4)) * jnp.ones(()),
            **options,
        )
        self.blocks = nnx.List([linear(4, 4, **options) for _ in range(2)])
        self.tied = self.blocks[0]

    def __call__(self, x):
        return self.tied(self.blocks[1](nnx.relu(self.blocks[0](self.stem(x)))))


def test_a_float_checkpoint_loads_in_nnx(rng):
    x, model = normal(rng, (3, 6, 2)), Model(seed=1)
    quantized = Model(QuantConv, QuantLinear, weight_bits=8)
    nnx.update(quantized, nnx.state(model))
    assert_equal(quantized(x), quantize_model(model, weight_bits=8)(x))
    assert_close(quantized(x), model(x), 0.2)


def test_a_float_checkpoint_loads_in_linen(rng):
    class Network(nn.Module):
        conv: type
        dense: type
        options: dict

        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(self.dense(5, **self.options)(self.conv(4, 3, **self.options)(x)))

    x, plain = normal(rng, (3, 6, 2)), Network(nn.Conv, nn.Dense, {})
    quantized = Network(linen.QuantConv, linen.QuantDense, {"weight_bits": 16, "input_bits": 16})
    saved = plain.init(jax.random.key(1), x)
    fresh, old = map(traverse_util.flatten_dict, (quantized.init(KEY, x), saved))
    assert old.keys() < fresh.keys()
    y, _ = quantized.apply(traverse_util.unflatten_dict(fresh | old), x, mutable="batch_stats")
    assert_close(y, plain.apply(saved, x), 0.02)


def test_quantize_model_copies_and_keeps_ties(rng):
    model, x = Model(), normal(rng, (3, 6, 2))
    before = model(x)
    copy = quantize_model(model, weight_bits=4, input_bits=4)
    assert copy.tied is copy.blocks[0] and isinstance(copy.stem, QuantConv)
    direct = Model(QuantConv, QuantLinear, weight_bits=4, input_bits=4)
    copy.train()
    assert_equal(call(copy, x), call(direct, x))
    copy.stem.kernel[...] *= 0
    assert_equal(model(x), before)
    assert isinstance(quantize_model(model.tied, weight_bits=2), QuantLinear)


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        (lambda m: ["blocks"], ["stem"]),
        (lambda m: ["tied"], ["blocks.1", "stem"]),
        (lambda m: "stem", ["blocks.0", "blocks.1"]),
        (lambda m: [("blocks", 1), m.stem], ["blocks.0"]),
    ],
)
def test_skipping(skip, left):
    model = Model()
    assert list(export_quantized(quantize_model(model, weight_bits=4, skip=skip(model)))) == left


@pytest.mark.parametrize("per_channel", [True, False])
def test_the_exported_integers_reproduce_each_layer(per_channel, rng):
    model = quantize_model(Model(), weight_bits=3, input_bits=4, per_channel=per_channel)
    model.train()
    model(normal(rng, (3, 6, 2)))
    nnx.update(model, jax.tree.map(lambda p: p - 0.03, nnx.state(model, nnx.Param)))
    exported = export_quantized(model)
    for path, layer in (("stem", model.stem), ("blocks.1", model.blocks[1])):
        own, x = exported[path], normal(rng, (2, 6, layer.in_features))
        assert own["codes"].dtype == np.int8 and own["step"].shape == (4,) * per_channel
        assert own["input_zero_point"].dtype == np.int32 and -4 <= own["codes"].min() < 0
        codes = np.rint(x / own["input_step"]).astype(int) + own["input_zero_point"]
        codes = codes.clip(0, 2 ** own["input_bits"] - 1) - own["input_zero_point"]
        kernel = own["codes"] - own["zero_point"]
        if path == "stem":
            sums = sum(np.roll(codes, 1 - tap, 1) @ kernel[tap] for tap in range(3))
        else:
            sums = codes @ kernel
        assert_close(layer(x), sums * own["step"] * own["input_step"] + own["bias"])


def test_layers_stacked_for_scan(rng):
    make = nnx.vmap(lambda key: nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(key)))
    stack, x = quantize_model(make(jax.random.split(KEY, 3)), weight_bits=4), normal(rng, (2, 4))
    y = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, stack)
    (own,) = export_quantized(stack).values()
    assert_close(y, np.linalg.multi_dot([x, *(own["codes"] * own["step"][:, None])]))


class Custom(nnx.Linear):
    pass


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: LSQ(1), "LSQ: bits must be from 2 to 24, got 1"),
        (lambda: LSQ(4, axis=0), "LSQ: num_features must be given exactly when axis is"),
        (lambda: LSQ(4, axis=0, num_features=2)(np.ones(3)), "LSQ: x must have 2 features"),
        (lambda: LSQ(4, init="max"), "LSQ: init must be one of 'auto', 'lsq'"),
        (lambda: LSQ(4, block_size=2), "LSQ: axis must be given with block_size"),
        (lambda: LSQ(4, axis=0, num_features=6, block_size=2),
         "LSQ: num_features must be the input's shape"),
        (lambda: LSQ(4, axis=0, num_features=(6, 2), block_size=2)(np.ones((6, 3))),
         r"LSQ: x must make \(3, 2\) blocks"),
        (lambda: LSQ(4)(np.ones(3, int)), "LSQ: x must have dtype float32"),
        (lambda: quantize_model(LSQ(4), weight_bits=4), "quantize_model: model must have a Linear"),
        (lambda: quantize_model({}, weight_bits=4), "quantize_model: model must be an nnx.Module"),
        (lambda: quantize_model(Model(), weight_bits=4, skip=["ste"]), ".*skip must .*got 'ste'"),
        (lambda: quantize_model(Model(linear=Custom), weight_bits=4), ".*'blocks.0' must .*skip"),
        (lambda: export_quantized(Model()), "export_quantized: model must have a quantised layer"),
        (lambda: export_quantized(quantize_model(Model(), weight_bits=4, input_bits=4)),
         "export_quantized: the layer 'blocks.0' must have seen a training batch"),
    ],
)  # fmt: skip
def test_bad_use(run, message):
    with pytest.raises((ValueError, TypeError), match=f"^{message}"):
        run()
