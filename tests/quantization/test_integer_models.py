"""`to_integer` on every kind of layer, and each such model through its file."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_ops
from jax_ops.nnx import (
    LSQ,
    OctreeConv,
    OctreeDeconv,
    QuantLinear,
    ResBlock,
    calibrate,
    export_quantized,
    fold_batch_norm,
    load_quantized,
    quantization_report,
    quantize_model,
    save_quantized,
    to_integer,
)
from tests.support.arrays import assert_close, assert_equal, normal
from tests.support.fitting import snapshot
from tests.support.kernels import kernel_calls
from tests.support.sharding import collectives, mesh_of

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")

ONES = {"bias_init": nnx.initializers.ones}
MASK = np.float32(np.random.default_rng(0).uniform(size=(3, 8, 6)) < 0.7)


def doubling_dot(x, kernel, axes, **options):
    return jax.lax.dot_general(x, 2 * kernel, axes, **options)


# Each layer, the shape of an input, and how many packed products it runs.
LAYERS = {
    "linear": (lambda r: nnx.Linear(80, 6, rngs=r, **ONES), (2, 3, 80), 1),
    "hooked": (lambda r: nnx.Linear(9, 6, dot_general=doubling_dot, rngs=r), (9,), 0),
    "strided": (lambda r: nnx.Conv(7, 6, (3, 2), (2, 1), rngs=r, **ONES), (2, 7, 5, 7), 0),
    "depthwise": (lambda r: nnx.Conv(6, 6, (3, 3), feature_group_count=6, rngs=r), (2, 5, 5, 6), 0),
    "masked": (lambda r: nnx.Conv(8, 6, 3, mask=MASK, rngs=r), (2, 9, 8), 0),
    "adjoint": (
        lambda r: nnx.ConvTranspose(8, 6, 3, 2, transpose_kernel=True, rngs=r),
        (2, 4, 8),
        0,
    ),
    "to heads": (lambda r: nnx.LinearGeneral(16, (2, 3), rngs=r, **ONES), (5, 16), 1),
    "from heads": (lambda r: nnx.LinearGeneral((8, 3), 6, axis=(1, 3), rngs=r), (2, 8, 7, 3), 1),
    "both": (lambda r: nnx.LinearGeneral((3, 7), (2, 4), axis=(1, 2), rngs=r), (5, 3, 7), 1),
    "batched": (lambda r: nnx.LinearGeneral(16, 6, batch_axis={0: 2}, rngs=r), (2, 3, 16), 0),
    "experts": (lambda r: nnx.Einsum("...ed,edf->...ef", (2, 16, 6), rngs=r), (3, 2, 16), 0),
    "turned": (lambda r: nnx.Einsum("bdt,fd->fbt", (6, 16), (6,), rngs=r, **ONES), (3, 16, 4), 1),
    "dotted": (lambda r: nnx.Einsum("...d,hdk->...hk", (2, 9, 5), rngs=r), (3, 4, 9), 1),
    "summed": (lambda r: nnx.Einsum("bd,def->bf", (8, 3, 4), rngs=r), (5, 8), 0),
    "weight norm": (lambda r: nnx.WeightNorm(nnx.Linear(16, 8, rngs=r), rngs=r), (3, 16), 1),
    "spectral norm": (lambda r: nnx.SpectralNorm(nnx.Linear(4, 8, rngs=r), rngs=r), (3, 4), 1),
}
GRIDS = {
    "channels": {"weight_bits": 8, "input_bits": 8},
    "blocks": {"weight_bits": 3, "block_size": 5},
    "one step": {"weight_bits": 2, "per_channel": False},
}


def plainly(model, x):
    return model(x)


def largest_float_array(model):
    leaves = jax.tree.leaves(nnx.state(model, nnx.Param))
    return max((leaf.size for leaf in leaves), default=0)


def assert_integer_forms_agree(make, x, folder, call=plainly, **options):
    """Gives the integer model. The loaded one must give its very bits."""
    quantized = quantize_model(make(nnx.Rngs(0)), **options)
    quantized.eval()
    calibrate(quantized, [x], call=call)
    before, integer = snapshot(quantized), to_integer(quantized)
    jax.tree.map(assert_equal, snapshot(quantized), before)
    found, expected = call(integer, x), call(quantized, x)
    assert found.dtype == expected.dtype
    assert_close(found, expected, 1e-5 if found.dtype == np.float32 else 2e-2)
    save_quantized(quantized, folder / "model")
    loaded = load_quantized(nnx.eval_shape(lambda: make(nnx.Rngs(1))), folder / "model")
    assert_equal(call(loaded, x), found)
    return integer


def products_in(model, x, call=plainly):
    text = jax.jit(call).lower(model, x).compile().as_text()
    return kernel_calls(text).count("quantized_matmul_forward")


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.one_in(4)
def test_each_kind_of_layer_on_each_grid(kind, grid, rng, tmp_path):
    make, shape, products = LAYERS[kind]
    x, options = normal(rng, shape), GRIDS[grid]
    if kind == "spectral norm":  # It cannot have blocks.
        options = options | {"block_size": None}
    integer = assert_integer_forms_agree(make, x, tmp_path, **options)
    assert largest_float_array(integer) <= 12  # A bias.
    assert products_in(integer, x) == products


@pytest.mark.parametrize(
    "dtypes",
    [
        {"dtype": jnp.bfloat16},
        {"param_dtype": jnp.bfloat16},
        {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32},
    ],
    ids=str,
)
def test_half_precision_gives_the_dtype_that_flax_does(dtypes, rng, tmp_path):
    for dtype in (np.float32, jnp.bfloat16):
        x, make = normal(rng, (3, 70), dtype), lambda r: nnx.Linear(70, 20, rngs=r, **dtypes)
        quantized = quantize_model(make(nnx.Rngs(0)), weight_bits=4)
        found, expected = to_integer(quantized)(x), quantized(x)
        assert found.dtype == expected.dtype
        assert_close(found, expected, 2e-2)


class LanguageModel(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.norm = nnx.Embed(50, 72, rngs=rngs), nnx.LayerNorm(72, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 72, decode=False, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        return self.embed.attend(self.norm(x + self.dropout(self.attention(x))))


@pytest.mark.parametrize("bits", [4, 8])
def test_attention_and_a_tied_embedding_run_packed(bits, rng, tmp_path):
    tokens, overrides = rng.integers(50, size=(2, 5)), {"embed": {"weight_bits": bits}}
    options = {"weight_bits": 4, "overrides": overrides}
    integer = assert_integer_forms_agree(LanguageModel, tokens, tmp_path, **options)
    assert products_in(integer, tokens) == 5 and largest_float_array(integer) == 72


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.int8])
def test_lookups_outside_the_table_are_as_in_flax(dtype):
    quantized = quantize_model(nnx.Embed(130, 6, rngs=nnx.Rngs(0)), weight_bits=8)
    tokens = np.array([[0, 129, 130, 143], [-1, -128, -131, 255]]).astype(dtype)
    assert_close(to_integer(quantized)(tokens), quantized(np.int32(tokens)))
    with pytest.raises(ValueError, match="must be an integer"):
        to_integer(quantized)(np.zeros(2))


@pytest.mark.parametrize(("kind", "depth"), [(OctreeConv, 3), (OctreeDeconv, 2)])
def test_octree_layers(kind, depth, rng, tmp_path):
    capacity = jax_ops.octree.Capacity(3, 1, 1, (1, 8, 64, 300))
    tree = jax_ops.build_octree(rng.uniform(-1, 1, (50, 3)), 3, 1, capacity=capacity)
    is_real = np.asarray(tree.mask(depth, True))[:, None]
    x = np.where(is_real, normal(rng, (len(is_real), 4)), np.float32(np.nan))
    make = lambda r: kind(4, 6, 3, 2, nonempty=True, rngs=r)  # noqa: E731
    call = lambda model, x: model(x, tree, depth)  # noqa: E731
    assert_integer_forms_agree(make, x, tmp_path, call, weight_bits=4, input_bits=8)


@pytest.mark.parametrize("input_bits", [None, 8])
def test_a_residual_block(input_bits, rng, tmp_path):
    make = lambda r: ResBlock(4, 8, epsilon=1e-5, temb_features=6, num_groups=2, rngs=r)  # noqa: E731
    batch, call = (normal(rng, (2, 4, 4, 4)), normal(rng, (2, 6))), lambda m, own: m(*own)
    integer = assert_integer_forms_agree(
        make, batch, tmp_path, call, weight_bits=4, input_bits=input_bits
    )
    assert largest_float_array(integer) == 8


@pytest.mark.parametrize("options", [{"block_size": 8}, {"input_bits": 8}], ids=str)
def test_a_scanned_stack(options, rng, tmp_path):
    def make(rngs):
        keys = jax.random.split(rngs.params(), 3)
        return nnx.vmap(lambda key: nnx.Linear(20, 20, rngs=nnx.Rngs(key)))(keys)

    def call(stack, x):
        return nnx.scan(lambda x, own: own(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, stack)

    x = normal(rng, (4, 20))
    integer = assert_integer_forms_agree(make, x, tmp_path, call, weight_bits=4, **options)
    assert integer.kernel.shape == (3, 20, 20)


def test_layers_that_share_a_kernel_hold_it_once_unless_their_grids_differ(rng, tmp_path):
    def make(rngs):
        first, second, third = (nnx.Linear(16, 16, rngs=rngs) for _ in range(3))
        second.kernel = third.kernel = first.kernel
        return nnx.Sequential(first, second, first, third)

    options = {"weight_bits": 4, "overrides": {"layers.3": {"weight_bits": 8}}}
    integer = assert_integer_forms_agree(make, normal(rng, (3, 16)), tmp_path, **options)
    assert sum(leaf.dtype == np.uint32 for leaf in jax.tree.leaves(nnx.state(integer))) == 2


def test_folded_norms_and_a_quantiser_of_ones_own(rng, tmp_path):
    x = normal(rng, (5, 6))

    def make(rngs):
        norms = (nnx.BatchNorm(8, bias_init=nnx.initializers.ones, rngs=rngs) for _ in range(2))
        first, layer = nnx.Linear(6, 8, use_bias=False, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)
        folded = fold_batch_norm(nnx.Sequential(first, next(norms), nnx.relu, next(norms)), x)
        return nnx.Sequential(folded, LSQ(6), layer)

    assert_integer_forms_agree(make, x, tmp_path, weight_bits=4)


def test_a_low_rank_adapter_trains_on_a_frozen_four_bit_layer(rng):
    rngs = nnx.Rngs(0)
    first, last = (
        to_integer(quantize_model(nnx.Linear(*sizes, rngs=rngs), weight_bits=4))
        for sizes in ((96, 80), (80, 24))
    )
    # The adapter's gradient has to pass through the packed layer after it.
    model = nnx.Sequential(nnx.LoRA(96, 2, 80, base_module=first, rngs=rngs), last)
    x, frozen = normal(rng, (64, 96)), snapshot(first) + snapshot(last)
    target = last(first(x) + x @ normal(rng, (96, 2)) @ normal(rng, (2, 80)) / 10)
    optimizer = nnx.Optimizer(model, optax.adam(2e-2), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(model, optimizer):
        loss = lambda model: ((model(x) - target) ** 2).mean()  # noqa: E731
        value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
        optimizer.update(model, gradients)
        return value

    losses = [step(model, optimizer) for _ in range(150)]
    assert losses[-1] < losses[0] / 1000
    jax.tree.map(assert_equal, snapshot(first) + snapshot(last), frozen)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_output_features_stay_sharded(kind, rng, tmp_path):
    def make():
        metadata = {"out_sharding": (None, "a")}
        return nnx.Linear(20, 128, use_bias=False, kernel_metadata=metadata, rngs=nnx.Rngs(0))

    x = normal(rng, (3, 20))
    with jax.set_mesh(mesh_of(kind)):
        quantized = quantize_model(make(), weight_bits=4)
        save_quantized(quantized, tmp_path / "model")
        loaded = load_quantized(nnx.eval_shape(make), tmp_path / "model")
        for model in (to_integer(quantized), loaded):
            compiled = jax.jit(plainly).lower(model, x).compile()
            assert_close(y := compiled(model, x), quantized(x))
            assert y.sharding.shard_shape(y.shape) == (3, 32) and not collectives(compiled)


def test_what_cannot_be_packed_is_named():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs))
    for other, message in [
        (model, "must have a quantised layer"),
        (quantize_model(model, weight_bits=9), "'layers.0' must have at most 8 bits"),
        (quantize_model(model, weight_bits=4, input_bits=8), "'layers.0' must have seen a train"),
    ]:
        with pytest.raises(ValueError, match=f"to_integer: .*{message}"):
            to_integer(other)

    class Mine(QuantLinear):
        pass

    with pytest.raises(TypeError, match="be a plain quantised layer, got Mine"):
        to_integer(Mine(4, 4, weight_bits=4, rngs=rngs))


def test_what_needs_float_kernels_says_that_they_are_gone():
    integer = to_integer(QuantLinear(4, 4, weight_bits=4, rngs=nnx.Rngs(0)))
    for function in (
        export_quantized,
        quantization_report,
        lambda model: quantize_model(model, weight_bits=4),
        lambda model: calibrate(model, [np.ones(4, np.float32)]),
    ):
        with pytest.raises(ValueError, match="still have its float kernels"):
            function(integer)


@pytest.mark.parametrize(
    "use",
    [
        lambda layer: layer.kernel[...],
        lambda layer: layer.kernel.T,
        lambda layer: jnp.ones(8) @ layer.kernel,
        lambda layer: jnp.asarray(layer.kernel),
        lambda layer: layer.kernel.set_value(jnp.ones((8, 4))),
        lambda layer: setattr(layer, "kernel", nnx.Param(jnp.ones((8, 4)))),
    ],
)
def test_the_kernels_values_are_neither_read_nor_written(use):
    layer = to_integer(QuantLinear(8, 4, weight_bits=4, rngs=nnx.Rngs(0)))
    assert (layer.kernel.shape, layer.kernel.dtype) == ((8, 4), np.float32)
    with pytest.raises(TypeError, match="no float kernel to read or write"):
        use(layer)


def test_flax_tabulates_an_integer_model():
    layer = to_integer(QuantLinear(8, 4, weight_bits=4, rngs=nnx.Rngs(0)))
    assert "IntegerLinear" in nnx.tabulate(layer, jnp.ones(8), console_kwargs={"width": 200})
