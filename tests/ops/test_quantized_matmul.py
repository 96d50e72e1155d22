"""Packing, and what is particular to the product with packed weights."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops import PackedWeight, pack_weight, quantized_matmul
from jax_ops._ops.quantized_matmul.packing import Packing
from tests.support.arrays import assert_close, assert_equal, f64, normal, refused
from tests.support.kernels import kernel_calls
from tests.support.ops.quantized_matmul import pack_by_hand, random_weight
from tests.support.sharding import collectives, mesh_of

pytestmark = pytest.mark.usefixtures("quick_compiles")


def sample(rng, features=70, columns=40, bits=4, block_size=32):
    """A packed weight, and its matrix in float64."""
    codes, steps = random_weight(rng, Packing(features, columns, bits, block_size))
    matrix = codes * np.repeat(f64(steps), block_size, 0)[:features]
    return pack_weight(codes, steps, bits=bits, block_size=block_size), matrix


@pytest.mark.transformation
@pytest.mark.parametrize(
    ("bits", "block_size"), [(2, 70), (3, 16), (4, 13), (4, 64), (5, 1), (7, 6), (8, 70)]
)
def test_the_layout_is_the_documented_one_and_unpacks_exactly(bits, block_size, rng):
    packing = Packing(70, 35, bits, block_size)
    codes, steps = random_weight(rng, packing)
    weight = pack_weight(codes, steps, bits=bits, block_size=block_size)
    words, in_panels = pack_by_hand(codes, steps, packing)
    assert_equal(weight.words, words)
    assert_equal(weight.steps, in_panels)
    assert weight.nbytes == words.nbytes + in_panels.nbytes and weight.shape == (70, 35)
    assert_equal(weight.unpack(), np.float32(codes) * np.repeat(steps, block_size, 0)[:70])


def test_the_words_of_a_small_matrix():
    weight = pack_weight([[1, -8], [-1, 0], [7, 2]], 0.5, bits=4)
    assert weight.words.tolist() == [[[0x7F1, 0x208, *[0] * 14]]]


@pytest.mark.transformation
@pytest.mark.parametrize("shape", [(), (5,), (1, 5)])
@pytest.mark.parametrize("dtype", ["int4", "int8", "uint8", "int64"])
def test_each_form_of_step_and_dtype_of_codes(shape, dtype, rng):
    codes, step = rng.integers(8, size=(9, 5)), normal(rng, shape)
    weight = pack_weight(codes.astype(jnp.dtype(dtype)), step, bits=4, block_size=99)
    assert_equal(weight.unpack(), np.float32(codes) * step)


@pytest.mark.numerics
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_every_count_of_rows(bits, rng):
    weight, matrix = sample(rng, 150, 48, bits, 64)
    x = normal(rng, (35, 150))
    for rows in (*range(1, 10), 16, 17, 32, 33, 35):
        assert_close(quantized_matmul(x[:rows], weight), x[:rows] @ matrix)


@pytest.mark.numerics
@pytest.mark.parametrize("rows", [1, 40])
def test_inputs_are_not_rounded_beside_huge_ones(rows, implementation, rng):
    codes, x = rng.integers(-8, 8, (64, 16)), normal(rng, (rows, 64))
    codes[5], x[:, 5] = 0, 1e30
    y = quantized_matmul(x, pack_weight(codes, 1.0, bits=4), implementation=implementation)
    assert_close(y, np.delete(f64(x), 5, 1) @ np.delete(codes, 5, 0))


@pytest.mark.numerics
@pytest.mark.parametrize("rows", [3, 40])
def test_nan_stays_in_its_row(rows, rng):
    (weight, matrix), x = sample(rng, 21, 20, 4, 5), normal(rng, (rows, 21))
    x[1, 0] = np.nan
    assert_close(quantized_matmul(x, weight), x @ matrix)


@pytest.mark.transformation
def test_the_steps_have_a_gradient_too(rng):
    codes, steps = random_weight(rng, Packing(12, 5, 4, 4))
    x, dy = normal(rng, (3, 12)), normal(rng, (3, 5))

    def product(x, steps):
        return quantized_matmul(x, pack_weight(codes, steps, bits=4, block_size=4))

    dx, dsteps = jax.vjp(product, x, steps)[1](dy)
    assert_close(dx, dy @ (codes * np.repeat(f64(steps), 4, 0)).T)
    assert_close(dsteps, (codes * (f64(x).T @ dy)).reshape(3, 4, 5).sum(1))


@pytest.mark.transformation
def test_the_gradient_of_tangents_that_a_stack_of_weights_shares(rng):
    weights, matrices = zip(*(sample(rng) for _ in range(3)), strict=True)
    stack, x = jax.tree.map(lambda *own: jnp.stack(own), *weights), normal(rng, 70)
    assert_close(stack.unpack(), np.stack(matrices))

    def total(tangent):
        change = lambda w: jax.jvp(lambda x: quantized_matmul(x, w), [x], [tangent])[1]  # noqa: E731
        return jax.vmap(change)(stack).sum()

    assert_close(jax.grad(total)(x), np.sum(matrices, (0, 2)))


@pytest.mark.transformation
def test_a_weight_is_pickled_and_is_an_exported_programs_argument(rng):
    (weight, matrix), x = sample(rng), normal(rng, 70)
    export = jax.export.export(jax.jit(quantized_matmul), disabled_checks=jax_ops.export_checks())
    program = jax.export.deserialize(export(x, weight).serialize())
    assert_close(program.call(x, pickle.loads(pickle.dumps(weight))), x @ matrix)


@pytest.mark.transformation
@pytest.mark.cuda_module
def test_on_cuda_many_rows_go_to_xla_also_under_vmap(rng):
    weight, _ = sample(rng)
    for shape, calls in [((4, 4, 70), 1), ((4, 5, 70), 0)]:
        for function in (quantized_matmul, jax.vmap(quantized_matmul, (0, None))):
            traced = jax.jit(function).trace(normal(rng, shape), weight)
            assert len(kernel_calls(traced.lower(lowering_platforms=("cuda",)).as_text())) == calls


@pytest.mark.transformation
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_codes_pack_and_multiply_where_they_are(kind, rng):
    codes, steps = random_weight(rng, Packing(16, 128, 4, 8))
    x = normal(rng, (3, 16))
    with jax.set_mesh(mesh_of(kind)):
        placed = jax.device_put((codes.astype(np.int8), steps), jax.P(None, "a"))
        weight = pack_weight(*placed, bits=4, block_size=8)
        compiled = jax.jit(quantized_matmul).lower(x, weight).compile()
        assert_close(y := compiled(x, weight), x @ (codes * np.repeat(f64(steps), 8, 0)))
    assert y.sharding.shard_shape(y.shape) == (3, 32) and not collectives(compiled)


@pytest.mark.transformation
def test_panels_that_the_mesh_does_not_divide(rng):
    (weight, matrix), x = sample(rng, columns=70), normal(rng, (3, 70))

    def step(x, weight):
        weight = jax.lax.with_sharding_constraint(weight, jax.P("a"))
        y, vjp = jax.vjp(lambda x: quantized_matmul(x, weight), x)
        return y, *vjp(y)

    with jax.set_mesh(mesh_of("Auto")):
        y, dx = jax.jit(step)(x, weight)
    assert_close(y, x @ matrix)
    assert_close(dx, x @ matrix @ matrix.T)


@pytest.mark.transformation
@pytest.mark.parametrize("code", [8, -9, 2**32 + 1])
def test_a_code_that_does_not_fit_is_an_error(code):
    codes, pack = np.array([[0, code]]), lambda codes: pack_weight(codes, 1.0, bits=4).words
    for function in (pack, jax.jit(pack))[: 1 + (code < 99)]:
        with refused("codes must be from -8 to 7 for 4 bits"):
            function(codes).block_until_ready()


def test_bad_arguments_are_named(rng):
    codes, (weight, _) = np.zeros((6, 3), np.int8), sample(rng)
    stack = jax.tree.map(lambda own: own[None], weight)
    shard = PackedWeight(weight.words[:1], weight.steps[:1], weight.packing)
    cast, x = jax.tree.map(jnp.float32, weight), normal(rng, 70)
    for call, message in [
        (lambda: pack_weight(np.float32(codes), 1, bits=4), "codes must have an integer dtype"),
        (lambda: pack_weight(codes[0], 1, bits=4), r"codes must have shape \(K, N\)"),
        (lambda: pack_weight(codes, 1, bits=9), "bits must be from 2 to 8"),
        (lambda: pack_weight(codes, np.ones(6), bits=4), r"step must have shape \(\), \(3,\)"),
        (lambda: pack_weight(codes, np.ones((2, 3)), bits=4), "with block_size=None"),
        (lambda: pack_weight(codes, np.ones((2, 3)), bits=4, block_size=2), r"or \(3, 3\)"),
        (lambda: pack_weight(codes, 1, bits=4, block_size=0), "block_size must be at least 1"),
        (lambda: quantized_matmul(x[1:], weight), r"x must have shape \(..., 70\)"),
        (lambda: quantized_matmul(np.int32(x), weight), "x must have dtype float32"),
        (lambda: quantized_matmul(x, codes), "weight must come from pack_weight"),
        (lambda: quantized_matmul(x, stack), "one of a stack with vmap"),
        (lambda: quantized_matmul(x, shard), "a multiple of 16 columns"),
        (lambda: quantized_matmul(x, cast), "words must have dtype uint32"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
