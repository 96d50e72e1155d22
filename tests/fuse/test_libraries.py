"""Models in NNX, Linen and Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_ops
import jax_ops.linen
import jax_ops.nnx
from examples.diffusion import vae
from examples.diffusion.plain_block import PlainBlock
from examples.pretrained.resnet_model import Block
from tests.support.arrays import assert_close, assert_equal, normal
from tests.support.fusing import assert_all_close, assert_same_when_fused, counts_of
from tests.support.kernels import own_kernels
from tests.support.outside import peer


@pytest.fixture
def x(rng):
    return jnp.asarray(normal(rng, (2, 8, 8, 4)))


class Small(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0, dropout=1)
        self.block, self.dropout = Block(4, 8, rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        y = nnx.max_pool(self.block(x), (2, 2))
        self.pooled = nnx.Intermediate(y)
        return self.dropout(y)


def test_a_training_step_changes_an_nnx_model_as_the_plain_one_does(x):
    def loss(model, x):
        return (model(x) ** 2).sum()

    assert counts_of(loss, Small(), x) == {"batch_norm": 3, "conv": 3, "max_pool": 1}
    ours, theirs = Small(), Small()
    found = nnx.jit(nnx.value_and_grad(jax_ops.nnx.fuse(loss)))(ours, x)
    expected = nnx.jit(nnx.value_and_grad(loss))(theirs, x)
    kinds = nnx.Any(nnx.BatchStat, nnx.Intermediate)
    assert_all_close((found, nnx.state(ours, kinds)), (expected, nnx.state(theirs, kinds)))
    assert ours.block.bn1.mean[...].any() and ours.dropout.rngs.count[...] == 1


@pytest.mark.parametrize(
    "part", [lambda model: model, lambda model: model.__call__], ids=["module", "method"]
)
def test_a_module_or_its_method_is_fused_with_the_same_draws(part, x):
    rngs = nnx.Rngs(0, dropout=1)
    ours = nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    theirs, fused = nnx.clone(ours), jax_ops.nnx.fuse(part(ours))
    assert counts_of(part(ours), x) == {"batch_norm": 1}
    for _ in range(2):
        assert_close(fused(x), theirs(x))
    assert_all_close(nnx.state(ours, nnx.BatchStat), nnx.state(theirs, nnx.BatchStat))


def test_a_change_that_would_be_lost_is_an_error(x):
    model = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    for fused in (jax_ops.fuse(model), jax_ops.nnx.fuse(lambda x: model(x))):
        with pytest.raises(Exception, match="different trace level"):
            fused(x)


def test_in_evaluation_the_norms_join_their_convolutions(x):
    model = Block(4, 8, nnx.Rngs(0))
    nnx.jit(Block.__call__)(model, x)
    model.eval()
    assert counts_of(model, x) == {"conv": 3}
    assert_same_when_fused(Block.__call__, model, x)


@pytest.mark.parametrize("features", [32, 64])
def test_a_plain_block_compiles_to_the_residual_blocks_kernels(features, rng):
    block = PlainBlock(32, features, epsilon=1e-5, temb_features=3, rngs=nnx.Rngs(0))
    inputs = block, normal(rng, (2, 4, 4, 32)), normal(rng, (2, 3))
    lowered = jax.jit(jax_ops.fuse(PlainBlock.__call__)).lower(*inputs).as_text()
    assert own_kernels(lowered) == ["conv_forward"] * (features > 32) + ["norm_conv_forward"] * 2
    assert_same_when_fused(PlainBlock.__call__, *inputs)


class InLinen(linen.Module):
    dtype: str = "float32"

    @linen.compact
    def __call__(self, x, train):
        options = {"dtype": self.dtype}
        x = linen.Conv(8, (3, 3), 2, padding="CIRCULAR", **options)(x)
        x = linen.relu(linen.BatchNorm(not train, **options)(x))
        x += linen.Conv(8, (3, 3), **options)(linen.silu(linen.GroupNorm(2, **options)(x)))
        x = linen.swish(linen.GroupNorm(4, use_fast_variance=False, use_bias=False, **options)(x))
        x = linen.ConvTranspose(4, (4, 4), (2, 2), **options)(linen.Dropout(0.2)(x, not train))
        return linen.max_pool(x, (2, 2), (2, 2))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_linen_model_with_its_statistics_and_draws(dtype, x):
    model = InLinen(dtype)
    variables = jax.jit(model.init, static_argnums=2)(jax.random.key(0), x, False)

    def apply(variables, x):
        return model.apply(variables, x, True, rngs=jax.random.key(1), mutable=["batch_stats"])

    counts = {"norm_conv": 1, "group_norm_silu": 1, "batch_norm": 1, "conv": 2, "max_pool": 1}
    assert counts_of(apply, variables, x) == counts
    if dtype == "float32":
        assert_same_when_fused(apply, variables, x, tolerance=1e-4)
    else:  # A rounding may change a window's winner, so only the values are compared.
        assert_all_close(*(jax.jit(f)(variables, x) for f in (jax_ops.fuse(apply), apply)), 3e-2)


def test_an_equinox_model_with_its_channels_first_under_vmap(x):
    key = jax.random.key(0)
    layers = [eqx.nn.Conv2d(8, 6, 3, key=key), eqx.nn.Lambda(jax.nn.relu)]
    layers += [
        eqx.nn.GroupNorm(2, 6),
        eqx.nn.Lambda(jax.nn.silu),
        eqx.nn.Conv2d(6, 6, 3, padding=1, key=key),
    ]
    layers += [eqx.nn.ConvTranspose2d(6, 4, 2, 2, key=key), eqx.nn.MaxPool2d(2, 2)]
    arrays, rest = eqx.partition(eqx.nn.Sequential(layers), eqx.is_array)

    def apply(arrays, x):
        return jax.vmap(eqx.combine(arrays, rest))(x)

    assert counts_of(apply, arrays, x) == {"norm_conv": 1, "conv": 2, "max_pool": 1}
    assert_same_when_fused(apply, arrays, x)


def test_an_equinox_batch_norm_over_the_axis_of_a_vmap(x):
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "batch", mode="batch")

    def apply(x):
        y, changed = jax.vmap(layer, (0, None), (0, None), axis_name="batch")(x, state)
        return y, changed.get(layer.batch_state_index)

    assert counts_of(apply, x) == {"batch_norm": 1}
    assert_same_when_fused(apply, x)


@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_the_quantised_convolutions_take_the_kernel_without_the_pass(implementation, x):
    options = {"weight_bits": 4, "implementation": implementation}
    in_nnx = jax_ops.nnx.QuantConv(4, 4, (3, 3), **options, rngs=nnx.Rngs(0))
    in_linen = jax_ops.linen.QuantConv(4, (3, 3), weight_bits=4).clone(
        implementation=implementation
    )
    variables = jax.eval_shape(in_linen.init, jax.random.key(0), x)
    for lowered in (
        nnx.jit(lambda layer: layer(x)).lower(in_nnx),
        jax.jit(in_linen.apply).lower(variables, x),
    ):
        assert ("conv_forward" in own_kernels(lowered.as_text())) == (implementation == "auto")


def test_the_report_changes_nothing_and_names_the_users_lines(x):
    model = Small()
    report = jax_ops.fusion_report(model, jax.ShapeDtypeStruct(x.shape, x.dtype))
    assert_equal(model.block.bn1.mean[...], np.zeros(8))
    assert {row.source.partition(":")[0] for row in report.matches} == {
        "resnet_model.py",
        "test_libraries.py",
    }
    heading, first, *_ = str(report).splitlines()
    assert heading == "Fused: 3 batch_norm, 3 conv, 1 max_pool"
    assert first.split(maxsplit=2)[::2] == ["conv", "(2, 8, 8, 4) by (3, 3, 4, 8), strides (2, 2)"]


@pytest.mark.filterwarnings("ignore:::torch", "ignore:::diffusers")
def test_the_examples_vae_gives_diffusers_numbers_when_fused(rng):
    torch, widths = peer("torch"), (32, 64)
    torch.manual_seed(0)
    theirs = peer("diffusers").AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=widths,
        layers_per_block=2,
    )
    model, images = vae.load(theirs.state_dict(), widths), normal(rng, (1, 8, 8, 3))
    with torch.no_grad():
        expected = theirs(torch.tensor(images).movedim(3, 1)).sample.movedim(1, 3).numpy()

    def round_trip(model, images):
        return model.decode(model.encode(images))

    assert counts_of(round_trip, model, images) == {"norm_conv": 30, "conv": 8}
    with jax.default_matmul_precision("highest" if jax.default_backend() == "gpu" else None):
        assert_close(jax.jit(jax_ops.fuse(round_trip))(model, images), expected, 2e-5)
