"""`to_onnx`, run in onnxruntime."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_ops
from jax_ops.nnx import LSQ, ResBlock, calibrate, quantize_model, to_onnx
from support import assert_close, normal

pytest.importorskip("jax2onnx", reason="the extra onnx is not installed")
import onnx
import onnxruntime

pytestmark = [
    pytest.mark.usefixtures("quick_compiles", "standard_promotion"),
    # jax2onnx imports all the libraries that it knows, and uses parts that they have deprecated.
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


def run(proto, *inputs, fused_path=None):
    """The result, and how often each operator is in the graph that ran."""
    onnx.checker.check_model(proto, full_check=True)
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_DISABLE_ALL
    if fused_path:
        options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(fused_path)
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    (y,) = session.run(
        None, {own.name: x for own, x in zip(proto.graph.input, inputs, strict=True)}
    )
    graph = (onnx.load(fused_path) if fused_path else proto).graph
    return y, collections.Counter(node.op_type for node in graph.node)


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
def test_convolutions_and_sums_run_on_integers(input_bits, tolerance, rng, tmp_path):
    x, unseen = normal(rng, (16, 8, 8, 3)), normal(rng, (5, 8, 8, 3))
    model = quantize_model(Residual(), weight_bits=4, input_bits=input_bits)
    calibrate(model, [x])
    proto = to_onnx(model, x[:2])
    y, operators = run(proto, unseen, fused_path=tmp_path / "fused.onnx")
    expected = nnx.jit(Residual.__call__)(model, unseen)
    assert np.linalg.norm(y - expected) < tolerance * np.linalg.norm(expected)
    assert (operators["QLinearConv"], operators["QLinearAdd"], operators["Conv"]) == (4, 1, 0)
    assert stored_types(proto, 40) == {"INT8": 9 * 8 * 27 + 40}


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
    model = quantize_model(Mixed(), weight_bits=4, kinds="all", block_size=5, init="minmax")
    tokens = rng.integers(20, size=(3, 4), dtype=np.int32)
    proto = to_onnx(model, tokens[:1])
    assert not model.dropout.deterministic
    model.eval()
    assert_close(run(proto, tokens)[0], nnx.jit(Mixed.__call__)(model, tokens), 1e-4)
    assert "INT8" not in stored_types(proto, 1) and stored_types(proto, 1)["INT4"] > 3900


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
    assert_close(run(to_onnx(model, x), 2 * x)[0], model(2 * x))


def test_dummy_examples_bring_a_warning(rng):
    model, x = (
        quantize_model(Residual(), weight_bits=8, input_bits=8),
        9 * normal(rng, (4, 8, 8, 3)),
    )
    calibrate(model, [x])
    with pytest.warns(UserWarning, match="Pass a batch of real data"):
        to_onnx(model, 0 * x)


def test_what_cannot_be_converted_is_named():
    pool = nnx.Sequential(lambda x: jax_ops.prroi_pool(x[0], np.float32([[0, 0, 2, 2]]), 2))
    with pytest.raises(ValueError, match=r"^to_onnx: .*cannot convert.*jax_ops"):
        to_onnx(pool, np.ones((1, 4, 4, 2), np.float32))
    with pytest.raises(ValueError, match=r"^to_onnx: example_inputs must be the arrays"):
        to_onnx(pool)
    layer = quantize_model(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), weight_bits=20)
    with pytest.raises(ValueError, match=r"^to_onnx: every grid must have at most 16 bits"):
        to_onnx(layer, np.ones((1, 2), np.float32))


def test_kernels_that_could_saturate_are_unsigned(rng):
    """Neither input has negative values, so both have the zero point 0."""
    image = np.float32(rng.uniform(size=(4, 8, 8, 8)))
    for x, stored in (image, "UINT8"), (image**99, "INT8"):
        layer = quantize_model(nnx.Conv(8, 8, 3, rngs=nnx.Rngs(0)), weight_bits=8, input_bits=8)
        calibrate(layer, [x])
        assert stored_types(to_onnx(layer, x), 40).keys() == {stored}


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
    assert_close(run(proto, x)[0], model(x))


def test_a_norm_that_was_not_folded_gets_its_input_unrounded(rng):
    rngs, x = nnx.Rngs(0), normal(rng, (4, 6, 6, 3))
    conv, norm = nnx.Conv(3, 2, (3, 3), rngs=rngs), nnx.BatchNorm(2, epsilon=0, rngs=rngs)
    conv.kernel[..., 0] *= 1e-3
    norm.var[0] = 1e-6
    model = quantize_model(nnx.Sequential(conv, norm), weight_bits=8, input_bits=8)
    model.eval()
    calibrate(model, [x])
    with pytest.warns(UserWarning, match="Call fold_batch_norm"):
        assert_close(run(to_onnx(model, x), x)[0], model(x), 1e-4)


@pytest.mark.parametrize("convention", ["lsq", "torch"])
def test_zero_points_that_are_not_codes(convention, rng):
    steps, zero_points = np.float32([0.1, 0.2, 0.3]), np.float32([2.5, -3, 300])
    options = {"qmin": 0, "qmax": 15, "axis": 1, "convention": convention}
    model = nnx.Sequential(lambda x: jax_ops.lsq(x, steps, zero_points, **options))
    x = normal(rng, (4, 3, 5))
    assert_close(run(to_onnx(model, x), x)[0], model(x))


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
    assert_close(run(to_onnx(model, x), x)[0], model(x))
