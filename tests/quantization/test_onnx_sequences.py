"""`to_onnx` on integer models, and with a free length of sequence."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_ops.nnx import calibrate, quantize_model, to_integer, to_onnx
from jax_ops.nnx._quantization import progress
from tests.support.arrays import assert_close, normal
from tests.support.processes import run_function

pytest.importorskip("jax2onnx", reason="the extra onnx is not installed")
import onnxruntime

pytestmark = [
    pytest.mark.usefixtures("quick_compiles", "standard_promotion"),
    # jax2onnx imports all the libraries that it knows, and uses parts that they have deprecated.
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


def run(proto, *inputs):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return session.run(None, {f"in_{index}": x for index, x in enumerate(inputs)})[0]


class LanguageModel(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.places = nnx.Embed(3000, 72, rngs=rngs), nnx.Embed(12, 72, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 72, decode=False, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens) + self.places(jnp.arange(tokens.shape[1]))
        return self.embed.attend(x + self.attention(x, mask=nnx.make_causal_mask(tokens)))


def small_model(embedding_bits=8):
    overrides = {"embed": {"weight_bits": embedding_bits}}
    return quantize_model(LanguageModel(), weight_bits=4, overrides=overrides)


@pytest.mark.parametrize(("bits", "is_integer"), [(4, True), (8, True), (4, False)])
def test_any_length_of_sequence_and_a_tied_embedding_stored_once(bits, is_integer, rng):
    quantized, tokens = small_model(bits), rng.integers(3000, size=(3, 12), dtype=np.int32)
    proto = to_onnx(to_integer(quantized) if is_integer else quantized, tokens, free_axes=(0, 1))
    for own in (tokens[:1, :1], tokens[:2, :7]):
        assert_close(run(proto, own), quantized(own))
    assert 1 < proto.ByteSize() / (3000 * 72 * bits / 8) < 1.7


class Decoder(nnx.Module):
    def __init__(self):
        self.places = nnx.Param(jax.random.normal(jax.random.key(1), (20, 2, 4)))

    def __call__(self, x, is_real):
        x += self.places[: x.shape[1]]
        return jax.nn.dot_product_attention(x, x, x, mask=is_real[:, None, None], is_causal=True)


def test_causal_attention_with_a_mask_and_a_slice_of_positions(rng):
    model, x, is_real = Decoder(), normal(rng, (3, 20, 2, 4)), rng.uniform(size=(3, 20)) < 0.7
    is_real[:, 0] = True
    proto = to_onnx(model, x[:2, :9], is_real[:2, :9], free_axes=(0, 1))
    assert_close(run(proto, x, is_real), model(x, is_real))


def test_an_integer_model_gives_the_operators_of_the_quantised_one(rng):
    rngs, x = nnx.Rngs(0), normal(rng, (4, 6, 6, 3))
    layers = nnx.Conv(3, 8, (3, 3), rngs=rngs), nnx.relu, nnx.Linear(8, 5, rngs=rngs)
    quantized = quantize_model(nnx.Sequential(*layers), weight_bits=4, input_bits=8)
    calibrate(quantized, [x])
    found, expected = (to_onnx(model, x) for model in (to_integer(quantized), quantized))
    assert [node.op_type for node in found.graph.node] == [n.op_type for n in expected.graph.node]
    assert_close(run(found, x), run(expected, x))


def test_a_scanned_stack_of_integer_layers(rng):
    class Stack(nnx.Module):
        def __init__(self):
            keys = jax.random.split(jax.random.key(0), 3)
            self.layers = nnx.vmap(lambda key: nnx.Linear(70, 70, rngs=nnx.Rngs(key)))(keys)

        def __call__(self, x):
            step = lambda x, layer: layer(x)  # noqa: E731
            return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)

    quantized, x = quantize_model(Stack(), weight_bits=4), normal(rng, (5, 70))
    assert_close(run(to_onnx(to_integer(quantized), x[:2]), x), quantized(x))


def test_only_the_axes_that_are_named_are_free(rng):
    model, x = nnx.Linear(4, 3, rngs=nnx.Rngs(0)), normal(rng, (2, 5, 4))
    for free_axes, sizes in [((), [2, 5, 4]), (1, [2, 0, 4]), ([0, 1], [0, 0, 4])]:
        (given,) = to_onnx(model, x, free_axes=free_axes).graph.input
        assert [axis.dim_value for axis in given.type.tensor_type.shape.dim] == sizes
    with pytest.raises(ValueError, match="free_axes must be from 0 to 2, got 3"):
        to_onnx(model, x, free_axes=(0, 3))
    with pytest.raises(TypeError, match="frees axis 2 of length 4"):
        to_onnx(model, x, free_axes=(2,))


def convert_and_print_what_was_said():
    """In a new process, since some libraries speak only when they are imported."""
    progress._SECONDS_BEFORE_PROGRESS = 999
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    to_onnx(to_integer(small_model()), np.ones((2, 5), np.int32), free_axes=(0, 1))


def test_the_libraries_print_nothing():
    assert run_function(convert_and_print_what_was_said, default_flags=True) == ""


class TwoSequences(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(4, 3, rngs=nnx.Rngs(0))

    def __call__(self, source, target, source_mask, target_mask):
        return self.layer(source * source_mask).mean(1) + self.layer(target * target_mask).mean(1)


def test_sequences_that_are_equally_long_by_chance_may_differ_in_the_file(rng):
    def inputs(batch, *lengths):
        return [normal(rng, (batch, length, width)) for width in (4, 1) for length in lengths]

    model = TwoSequences()
    proto = to_onnx(model, *inputs(1, 5, 5), free_axes=(0, 1))
    session, arrays = onnxruntime.InferenceSession(proto.SerializeToString()), inputs(2, 3, 7)
    (y,) = session.run(None, {f"in_{index}": x for index, x in enumerate(arrays)})
    assert_close(y, model(*arrays))
    assert [own.shape[:2] for own in session.get_inputs()] == 2 * [
        ["batch", "axis_1"],
        ["batch", "axis_1_1"],
    ]
