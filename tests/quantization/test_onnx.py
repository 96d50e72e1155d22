"""`to_onnx`, run in onnxruntime."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_ops
from jax_ops.nnx import LSQ, ResBlock, calibrate, quantize_model, to_onnx
from tests.support.arrays import assert_close, normal

pytest.importorskip("jax2onnx", reason="the extra onnx is not installed")
import onnx
import onnxruntime

pytestmark = [
    pytest.mark.usefixtures("quick_compiles", "standard_promotion"),
    # jax2onnx imports all the libraries that it knows, and uses parts that they have deprecated.
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

call = nnx.jit(lambda model, *inputs: model(*inputs))


def run(proto, *inputs):
    """The first output of a session with no options."""
    onnx.checker.check_model(proto, full_check=True)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    feeds = {own.name: x for own, x in zip(proto.graph.input, inputs, strict=True)}
    return session.run(None, feeds)[0]


def fused_operators(proto, folder):
    """How often each operator is in the graph that onnxruntime runs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "fused.onnx")
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return collections.Counter(node.op_type for node in onnx.load(folder / "fused.onnx").graph.node)


def worst_channel(proto, model, x):
    """The largest relative error of any channel."""
    expected = np.float64(call(model, x))
    squares = [np.square(y).reshape(-1, y.shape[-1]) for y in (run(proto, x) - expected, expected)]
    return np.sqrt(squares[0].sum(0) / squares[1].sum(0)).max()


def calibrated(model, x, **options):
    model.eval()
    model = quantize_model(model, **{"weight_bits": 8, "input_bits": 8} | options)
    calibrate(model, [x])
    return model


def convolution(seed, sizes=1.0, **options):
    """From 8 channels to 8, which have these sizes."""
    layer = nnx.Conv(8, 8, (3, 3), **options, rngs=nnx.Rngs(seed))
    layer.kernel[...] *= np.float32(sizes)
    return layer


def stored_types(proto, least_size):
    sizes = collections.Counter()
    for tensor in proto.graph.initializer:
        if np.prod(tensor.dims) >= least_size:
            sizes[onnx.TensorProto.DataType.Name(tensor.data_type)] += np.prod(tensor.dims)
    return sizes


class Residual(nnx.Module):
    def __init__(self):
        options = {"rngs": nnx.Rngs(0), "bias_init": nnx.initializers.normal(0.3)}
        self.stem, self.first, self.second, self.last = (
            nnx.Conv(features, 8, (3, 3), **options) for features in (3, 8, 8, 8)
        )
        self.first.kernel[..., 0] = 0  # Only its bias is left.
        self.head = nnx.Linear(8, 5, **options)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), ((1, 0), (1, 1)))
        x = nnx.relu(x + self.second(nnx.relu(self.first(x))))
        return self.head(nnx.gelu(self.last(x)).mean((1, 2)))


@pytest.mark.parametrize(("input_bits", "tolerance"), [(8, 0.02), (5, 0.05)])
def test_a_residual_network_runs_on_integers(input_bits, tolerance, rng, tmp_path):
    x, unseen = normal(rng, (16, 8, 8, 3)), normal(rng, (5, 8, 8, 3))
    model = calibrated(Residual(), x, weight_bits=4, input_bits=input_bits)
    proto, expected = to_onnx(model, x[:2]), call(model, unseen)
    assert np.linalg.norm(run(proto, unseen) - expected) < tolerance * np.linalg.norm(expected)
    operators = fused_operators(proto, tmp_path)
    assert (operators["QLinearConv"], operators["QGemm"], operators["Conv"]) == (4, 1, 0)
    assert stored_types(proto, 40) == {"INT8": 9 * 8 * 27 + 40}


def test_examples_that_are_unlike_the_data_give_a_right_file(rng):
    x = 9 * normal(rng, (16, 8, 8, 3))
    model = calibrated(Residual(), x)
    expected = call(model, x)
    for example in 0 * x[:1], 20 + 0 * x[:1], x[:1] / 100, x[:1]:
        found = run(to_onnx(model, example), x)
        assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


UNEVEN = np.repeat([100, 0.3], 4)


class UnevenSum(nnx.Module):
    """The next layer rounds the sum, but the sum is also a part of the result."""

    def __init__(self):
        self.first, self.second, self.next = (convolution(seed, UNEVEN) for seed in range(3))

    def __call__(self, x):
        x = self.first(x) + self.second(x)
        return jnp.concatenate([x, self.next(x)], -1)


def after_uneven_channels(*layers):
    return nnx.Sequential(convolution(0, UNEVEN), *layers)


def batch_norm_of_uneven_channels():
    norm = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    norm.var[...] = np.float32(UNEVEN**2)
    return norm


SMALL_CHANNELS = {
    "scores beside pixels": lambda: after_uneven_channels(
        lambda y: jnp.concatenate([y[..., :4], nnx.sigmoid(y[..., 4:])], -1)
    ),
    "softmax": lambda: after_uneven_channels(lambda y: nnx.softmax(y[..., 4:])),
    "batch norm": lambda: after_uneven_channels(batch_norm_of_uneven_channels(), convolution(1)),
    "group norm": lambda: after_uneven_channels(
        nnx.GroupNorm(8, 2, rngs=nnx.Rngs(0)), convolution(1)
    ),
    "slice": lambda: after_uneven_channels(
        lambda y: jnp.concatenate([y[..., 4:]] * 2, -1), nnx.silu, convolution(1)
    ),
    "depthwise": lambda: nnx.Sequential(
        convolution(0, np.repeat([1, 0.03], 4)), nnx.silu, convolution(1, feature_group_count=8)
    ),
    "sum": UnevenSum,
}


@pytest.mark.parametrize("kind", SMALL_CHANNELS)
def test_small_channels_keep_their_precision(kind, rng):
    x = normal(rng, (6, 6, 6, 8))
    model = calibrated(SMALL_CHANNELS[kind](), x)
    assert worst_channel(to_onnx(model, x[:2]), model, x) < 0.01


def test_a_float_layer_between_two_grids_keeps_its_weights(rng):
    """onnxruntime would round them, with one step for all channels."""
    x, grid = normal(rng, (4, 6, 6, 8)), {"signed": False, "learn_zero_point": True}
    small_and_large = convolution(0, np.repeat([1, 0.05], 4))
    model = nnx.Sequential(LSQ(8, **grid), small_and_large, LSQ(8, **grid))
    call(model, x)
    model.eval()
    assert worst_channel(to_onnx(model, x), model, x) < 0.01


def test_matrix_products_run_on_integers_with_exact_biases(rng, tmp_path):
    layer, x = nnx.Linear(16, 8, rngs=nnx.Rngs(0)), normal(rng, (6, 3, 16))
    layer.kernel[...] *= np.float32(UNEVEN)
    layer.bias[...] = normal(rng, (8,))
    model = calibrated(layer, x, per_channel=False)
    proto = to_onnx(model, x[:1])
    assert worst_channel(proto, model, x) < 1e-5 and fused_operators(proto, tmp_path)["QGemm"] == 1


@pytest.mark.parametrize(
    ("bits", "options", "shape", "stored"),
    [
        (8, {}, (4,), "INT8"),
        (8, {"per_channel": False}, (4, 2), "INT8"),
        (6, {"block_size": 32}, (4, 2), "INT8"),
        (4, {"block_size": 64}, (4,), "INT4"),
        (4, {"block_size": 512}, (4, 2), "INT4"),
        (2, {"block_size": None}, (4,), "INT4"),
    ],
)
def test_rounded_weights_alone_leave_the_inputs_as_they_are(bits, options, shape, stored, rng):
    """Rounding the inputs beside a few large ones, which no weight reads, would lose them."""
    layer = nnx.Linear(1100, 16, use_bias=False, rngs=nnx.Rngs(0))
    x = normal(rng, (*shape, 1100))
    x[..., ::32] *= 100
    layer.kernel[::32] = 0
    model = quantize_model(layer, weight_bits=bits, **options)
    proto = to_onnx(model, x[:1])
    model.eval()
    assert worst_channel(proto, model, x) < 1e-5
    assert stored_types(proto, 1000) == {stored: 1100 * 16}


class Mixed(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(20, 12, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 12, decode=False, rngs=rngs)
        self.block = ResBlock(12, 12, epsilon=1e-5, num_groups=2, rngs=rngs)
        self.up = nnx.ConvTranspose(12, 12, (2, 2), (2, 2), rngs=rngs)
        self.dropout = jax_ops.nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, tokens):
        x = self.attention(self.dropout(self.embed(tokens)))
        x = nnx.avg_pool(self.up(self.block(x[:, None])), (2, 2), (1, 2), "SAME")
        return self.embed.attend(nnx.max_pool(x, (3,), (2,), "SAME"))


def test_every_kind_in_blocks_is_exact_and_takes_half_a_byte(rng):
    model = quantize_model(
        Mixed(), weight_bits=4, block_size=5, init="minmax", overrides={"embed": {"weight_bits": 4}}
    )
    tokens = rng.integers(20, size=(3, 4), dtype=np.int32)
    proto = to_onnx(model, tokens[:1])
    assert not model.dropout.deterministic
    model.eval()
    assert_close(run(proto, tokens), nnx.jit(Mixed.__call__)(model, tokens), 1e-4)
    assert "INT8" not in stored_types(proto, 1) and stored_types(proto, 1)["INT4"] > 3900


class FunctionalBlock(nnx.Module):
    def __init__(self):
        options = {"epsilon": 1e-5, "num_groups": 2, "time_embedding_norm": "scale_shift"}
        self.options = nnx.static(tuple(options.items()))
        biased = {"bias_init": nnx.initializers.normal(1), "rngs": nnx.Rngs(0)}
        self.block = ResBlock(4, 6, temb_features=4, **options, **biased)

    def __call__(self, x):
        params = nnx.to_pure_dict(nnx.state(self.block))
        return jax_ops.resblock(x, params, x.mean((1, 2)), **dict(self.options))


def test_the_residual_block_as_a_function(rng):
    model, x = FunctionalBlock(), normal(rng, (3, 5, 5, 4))
    assert_close(run(to_onnx(model, x[:1]), x), call(model, x), 1e-4)


class Grids(nnx.Module):
    def __init__(self):
        self.wide = LSQ(11, axis=1, num_features=3, learn_zero_point=True)

    def __call__(self, x):
        steps = jnp.float32([[0.1, 0.2]] * 3)
        blocks = jax_ops.lsq(x[0], steps, 1, qmin=-3, qmax=5, axis=1, block_size=3)
        return self.wide(x) + jax_ops.lsq(x, 0.3, qmin=0, qmax=3) * blocks


def test_the_layer_and_the_function_clip_to_their_own_ranges(rng):
    model, x = Grids(), normal(rng, (2, 3, 4))
    with pytest.raises(ValueError, match=r"^to_onnx: the layer 'wide' must have seen"):
        to_onnx(model, x)
    model(x)
    assert_close(run(to_onnx(model, x), 2 * x), model(2 * x))


def test_what_cannot_be_converted_is_named():
    pool = nnx.Sequential(lambda x: jax_ops.prroi_pool(x[0], np.float32([[0, 0, 2, 2]]), 2))
    with pytest.raises(ValueError, match=r"^to_onnx: .*cannot convert.*jax_ops"):
        to_onnx(pool, np.ones((1, 4, 4, 2), np.float32))
    with pytest.raises(ValueError, match=r"^to_onnx: example_inputs must be the arrays"):
        to_onnx(pool)
    layer = quantize_model(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), weight_bits=20)
    with pytest.raises(ValueError, match=r"^to_onnx: every grid must have at most 16 bits"):
        to_onnx(layer, np.ones((1, 2), np.float32))


@pytest.mark.parametrize(("bits", "stored"), [(8, "UINT8"), (7, "INT8")])
def test_no_input_saturates_the_sums(bits, stored, rng):
    """On x86 without VNNI, two large signed weights times two large inputs overflow 16 bits."""
    layer = nnx.Linear(64, 8, kernel_init=nnx.initializers.uniform(1), rngs=nnx.Rngs(0))
    bright = np.float32(rng.uniform(0.9, 1, (8, 64)))
    sparse = bright * np.eye(8, 64, dtype=np.float32)
    model = calibrated(layer, sparse, weight_bits=bits)
    proto = to_onnx(model, sparse)
    assert worst_channel(proto, model, bright) < 1e-5 and stored_types(proto, 64).keys() == {stored}


def test_a_stack_of_layers_keeps_no_float_kernels(rng):
    class Stack(nnx.Module):
        def __call__(self, x):
            return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)

    model, x = Stack(), normal(rng, (2, 64))
    make = nnx.vmap(lambda key: nnx.Linear(64, 64, rngs=nnx.Rngs(key)))
    model.layers = make(jax.random.split(jax.random.key(0), 3))
    model = quantize_model(model, weight_bits=8)
    proto = to_onnx(model, x)
    assert proto.ByteSize() < 2 * 3 * 64 * 64
    assert_close(run(proto, x), model(x))


@pytest.mark.parametrize("convention", ["lsq", "torch"])
def test_zero_points_that_are_not_codes(convention, rng):
    steps, zero_points = np.float32([0.1, 0.2, 0.3]), np.float32([2.5, -3, 300])
    options = {"qmin": 0, "qmax": 15, "axis": 1, "convention": convention}
    model = nnx.Sequential(lambda x: jax_ops.lsq(x, steps, zero_points, **options))
    x = normal(rng, (4, 3, 5))
    assert_close(run(to_onnx(model, x), x), model(x))


def test_a_dtype_that_the_runtime_lacks_is_named():
    layer = nnx.Conv(2, 2, (3, 3), dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    model = nnx.Sequential(layer, jnp.float32)
    with pytest.raises(ValueError, match="convert a float32 form"):
        to_onnx(model, np.ones((1, 4, 4, 2), np.float32))


def test_attention_with_our_dropout_exports_with_its_mask(rng):
    class Model(nnx.Module):
        def __init__(self):
            ours = {"attention_fn": jax_ops.nnx.dot_product_attention, "dropout_rate": 0.1}
            self.attention = nnx.MultiHeadAttention(2, 8, decode=False, **ours, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.attention(x, mask=np.tri(5, dtype=bool)[None, None], deterministic=True)

    model, x = Model(), normal(rng, (2, 5, 8))
    assert_close(run(to_onnx(model, x), x), model(x))


def test_a_tied_embedding_is_stored_once_and_needs_a_step_only_to_attend(rng):
    class Tied(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(50, 16, rngs=nnx.Rngs(0))

        def __call__(self, tokens):
            return self.embed.attend(self.embed(tokens))

    tokens = rng.integers(50, size=(3, 5), dtype=np.int32)
    query = {"overrides": {"embed": {"input_bits": 8}}}
    unset = quantize_model(Tied(), weight_bits=8, **query)
    with pytest.raises(ValueError, match=r"^to_onnx: the layer 'embed' must have seen"):
        to_onnx(unset, tokens)
    unset.eval()
    assert_close(run(to_onnx(unset.embed, tokens), tokens), unset.embed(tokens))
    model = calibrated(Tied(), tokens, **query)
    proto = to_onnx(model, 0 * tokens[:1])
    assert worst_channel(proto, model, tokens) < 1e-5 and stored_types(proto, 800).total() == 800


@pytest.mark.parametrize("wrapper", [nnx.WeightNorm, nnx.SpectralNorm])
def test_a_wrapped_layer_is_exported_as_it_is_used(wrapper, rng):
    rngs, x = nnx.Rngs(0), normal(rng, (64, 16))
    layer = nnx.Linear(16, 8, kernel_init=nnx.initializers.normal(0.02), rngs=rngs)
    model = wrapper(layer, rngs=rngs)
    proto = to_onnx(calibrated(model, x), x[:2])
    assert worst_channel(proto, model, x) < 0.03 and stored_types(proto, 128) == {"UINT8": 128}


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-6)


NORMS = {
    "rms": (
        lambda rngs: nnx.RMSNorm(4, reduction_axes=(1, 3), rngs=rngs),
        lambda x: x / np.sqrt((x**2).mean((1, 3), keepdims=True) + 1e-6),
    ),
    "layer": (
        lambda rngs: nnx.LayerNorm(4, reduction_axes=1, feature_axes=1, rngs=rngs),
        lambda x: standardised(x, 1),
    ),
    "group": (
        lambda rngs: nnx.GroupNorm(4, 1, reduction_axes=(2, 3), rngs=rngs),
        lambda x: standardised(x, (2, 3)),
    ),
}


@pytest.mark.parametrize("kind", NORMS)
def test_norms_over_other_axes(kind, rng):
    (make, expected), x = NORMS[kind], normal(rng, (3, 4, 4, 4))
    proto = to_onnx(make(nnx.Rngs(0)), np.ones_like(x[:1]))
    assert_close(run(proto, x), np.float32(expected(np.float64(x))), 1e-4)


def test_a_batch_norm_with_the_channels_first(rng):
    norm, x = nnx.BatchNorm(4, axis=1, epsilon=0, rngs=nnx.Rngs(0)), normal(rng, (3, 4, 4))
    norm.mean[...], norm.var[...] = np.float32([0, 1, 2, 3]), np.float32([1, 4, 9, 16])
    expected = (x - np.float32([[0], [1], [2], [3]])) / np.float32([[1], [2], [3], [4]])
    assert_close(run(to_onnx(norm, x[:1]), x), expected)


@pytest.mark.parametrize(
    ("method", "antialias"),
    [("nearest", True), ("bilinear", True), ("bilinear", False), ("cubic", True)],
)
def test_an_image_is_resized_up_and_down(method, antialias, rng):
    model = nnx.Sequential(lambda x: jax.image.resize(x, (x.shape[0], 13, 4, 2), method, antialias))
    x = normal(rng, (3, 6, 10, 2))
    assert_close(run(to_onnx(model, x[:1]), x), call(model, x))


def test_dropout_that_scales_in_evaluation(rng):
    layer = jax_ops.nnx.Dropout(0.25, mode="downscale_in_infer", rngs=nnx.Rngs(0))
    x = normal(rng, (3, 5))
    assert_close(run(to_onnx(layer, x[:1]), x), 0.75 * x)


def faulty(change):
    """A layer that does nothing, but which jax2onnx sees as `change`."""
    return lambda x: x if isinstance(x.shape[0], int) else change(x)


def test_an_error_in_one_small_channel_is_refused(rng):
    sizes, errors = np.float32([100, 100, 0.1]), np.float32([1, 1, 1.01])
    model = nnx.Sequential(
        lambda x: x * sizes, faulty(lambda x: x * errors), lambda x: (x[0, 0], x)
    )
    for example in normal(rng, (2, 3)), np.zeros((1, 3), np.float32):
        with pytest.raises(ValueError, match=r"^to_onnx: .*channel 2 along axis 1 of output 1"):
            to_onnx(model, example)


def test_an_error_that_needs_a_larger_batch_is_refused(rng):
    model = nnx.Sequential(faulty(lambda x: 0 * x + x.mean(0)))
    with pytest.raises(ValueError, match=r"^to_onnx: .*differs from the model's"):
        to_onnx(model, normal(rng, (1, 3)))


def test_rounding_noise_is_allowed_but_hides_no_error(rng):
    x = normal(rng, (4, 6, 6, 8))
    layers = [layer for seed in range(8) for layer in (convolution(seed), nnx.relu)]
    model = calibrated(nnx.Sequential(*layers[:-1]), x, weight_bits=4, input_bits=4)
    assert worst_channel(to_onnx(model, x), model, x) < 0.5
    with pytest.raises(ValueError, match=r"^to_onnx: .*differs from the model's"):
        to_onnx(nnx.Sequential(model, faulty(lambda x: 1.01 * x)), x)


def test_outputs_that_are_hard_to_compare_are_not_refused(rng):
    rngs, x = nnx.Rngs(0), normal(rng, (3, 5, 8))
    layer = nnx.Linear(8, 8, rngs=rngs)
    layer.kernel[...] *= np.float32([0, 1e-9, 1, 1, 1, 1, 1, 1])

    def outputs(y):
        return y, y.argmax(-1), y > 0, jnp.log(y), nnx.sigmoid(y - 15), y.astype(np.float16) * 3

    model = nnx.Sequential(nnx.LayerNorm(8, rngs=rngs), layer, outputs)
    for example in x, np.full_like(x, 0.37):
        assert_close(run(to_onnx(model, example), x), call(model, x)[0])


def test_a_model_in_half_precision(rng):
    layer = nnx.Conv(4, 4, (3, 3), param_dtype=jnp.float16, rngs=nnx.Rngs(0))
    x = np.float16(normal(rng, (3, 5, 5, 4)))
    assert worst_channel(to_onnx(layer, x[:1]), layer, x) < 2e-3
