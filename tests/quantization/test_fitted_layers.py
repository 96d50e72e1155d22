"""`fit_rounding` and the report with batches, on every kind of layer and way to call one."""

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
    fit_rounding,
    quantization_report,
    quantize_model,
)
from tests.support.arrays import assert_equal, normal
from tests.support.fitting import correlated, distance, errors_of

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")

ONES = {"bias_init": nnx.initializers.ones}
MASK = np.float32(np.random.default_rng(0).uniform(size=(3, 8, 6)) < 0.7)
# Each layer, and the shape of an input.
LAYERS = {
    "linear": (lambda r: nnx.Linear(80, 6, rngs=r, **ONES), (80, 9, 80)),
    "strided": (lambda r: nnx.Conv(4, 6, (3, 2), (2, 1), rngs=r, **ONES), (4, 37, 35, 4)),
    "grouped": (
        lambda r: nnx.Conv(
            8, 6, 3, feature_group_count=2, kernel_dilation=2, padding="CIRCULAR", rngs=r
        ),
        (3, 20, 12, 8),
    ),
    "depthwise": (
        lambda r: nnx.Conv(6, 6, (3, 3), feature_group_count=6, padding="REFLECT", rngs=r),
        (6, 12, 12, 6),
    ),
    "masked": (lambda r: nnx.Conv(8, 6, 3, mask=MASK, padding="CAUSAL", rngs=r), (60, 12, 8)),
    "transposed": (lambda r: nnx.ConvTranspose(8, 6, 4, 2, rngs=r, **ONES), (60, 12, 8)),
    "adjoint": (
        lambda r: nnx.ConvTranspose(8, 6, 3, 2, padding="CIRCULAR", transpose_kernel=True, rngs=r),
        (60, 12, 8),
    ),
    "to heads": (lambda r: nnx.LinearGeneral(16, (2, 3), rngs=r, **ONES), (600, 16)),
    "from heads": (lambda r: nnx.LinearGeneral((3, 8), 6, axis=(1, 3), rngs=r), (90, 3, 7, 8)),
    "batched": (lambda r: nnx.LinearGeneral(16, 6, batch_axis={0: 2}, rngs=r), (2, 300, 16)),
    "experts": (
        lambda r: nnx.Einsum("...ed,edf->...ef", (2, 16, 6), (2, 6), rngs=r, **ONES),
        (30, 20, 2, 16),
    ),
    "turned": (lambda r: nnx.Einsum("bdt,fd->fbt", (6, 16), rngs=r), (60, 16, 10)),
}


def assert_report_is_what_the_layer_does(model, batch, call):
    """So the report, which shares its view of a layer with the fit, has the right patches."""
    quantized = quantize_model(model, weight_bits=3, input_bits=4)
    calibrate(quantized, [batch], call=call)
    (row,) = quantization_report(quantized, [batch], call=call).layers
    expected = distance(call(quantized, batch), call(model, batch))
    assert row.output_error == pytest.approx(expected, 1e-3)
    return quantized, row


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.one_in(2)
def test_each_kind_of_layer_is_measured_rightly_and_gains(kind, rng):
    make, shape = LAYERS[kind]
    model, x, other = make(nnx.Rngs(0)), correlated(rng, shape), correlated(rng, shape)
    quantized, row = assert_report_is_what_the_layer_does(model, x, lambda m, x: m(x))
    if not hasattr(model, "kernel_size"):
        assert row.input_error == pytest.approx(distance(quantized.input_quantizer(x), x), 1e-3)
    nearest, fitted = errors_of(model, [x], [other], weight_bits=3)
    assert fitted < 0.7 * nearest


@pytest.mark.parametrize(
    "options",
    [{"per_channel": False}, {"block_size": 3}, {"input_bits": 8}, {"input_bits": 12}],
    ids=str,
)
@pytest.mark.one_in(2)
def test_each_kind_of_grid_gains(options, rng):
    make, shape = LAYERS["strided"]
    batches = [correlated(rng, shape)], [correlated(rng, shape)]
    nearest, fitted = errors_of(make(nnx.Rngs(0)), *batches, weight_bits=3, **options)
    assert fitted < 0.7 * nearest


def test_an_equation_that_is_no_product_of_matrices_is_rounded_to_nearest(rng):
    model, x = nnx.Einsum("bd,def->bf", (8, 3, 4), rngs=nnx.Rngs(0)), normal(rng, (99, 8))
    nearest, fitted = errors_of(model, [x], [x], weight_bits=3, input_bits=8)
    assert fitted == pytest.approx(nearest, 0.02)


@pytest.mark.parametrize(
    ("kind", "stride", "groups", "nonempty"),
    [(OctreeConv, 1, 1, True), (OctreeConv, 2, 2, False), (OctreeDeconv, 2, 2, True)],
)
@pytest.mark.one_in(2)
def test_octree_layers_ignore_nan_on_padding(kind, stride, groups, nonempty, rng):
    capacity = jax_ops.octree.Capacity(4, 2, 1, (1, 8, 64, 600, 3000))
    tree = jax_ops.build_octree(rng.uniform(-1, 1, (3000, 3)), depth=4, capacity=capacity)
    depth = 3 if kind is OctreeDeconv else 4
    model = kind(16, 6, 3, stride, groups=groups, nonempty=nonempty, rngs=nnx.Rngs(0))
    is_real = np.asarray(tree.mask(depth, nonempty))[:, None]
    assert not is_real.all()
    x = np.where(is_real, correlated(rng, (len(is_real), 16)), np.float32(np.nan))
    call = lambda model, batch: model(*batch, depth)  # noqa: E731
    assert_report_is_what_the_layer_does(model, (x, tree), call)
    nearest, fitted = errors_of(model, [(x, tree)], [(x, tree)], call, weight_bits=3)
    assert fitted < 0.7 * nearest


def test_a_residual_block_gains_and_all_its_layers_are_measured(rng):
    model = ResBlock(8, 16, epsilon=1e-5, temb_features=8, num_groups=2, rngs=nnx.Rngs(0))
    seen, unseen = ([(correlated(rng, (32, 8, 8, 8)), correlated(rng, (32, 8)))] for _ in range(2))
    call = lambda model, batch: model(*batch)  # noqa: E731
    nearest, fitted = errors_of(model, seen, unseen, call, weight_bits=3)
    assert fitted < 0.6 * nearest
    report = quantization_report(quantize_model(model, weight_bits=3), seen, call=call)
    assert len(report.layers) == 4 and all(0.02 < row.output_error < 0.5 for row in report.layers)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(16, bias_init=nnx.initializers.normal(0.1), rngs=rngs)
        self.up, self.down = nnx.Linear(16, 32, rngs=rngs), nnx.Linear(32, 16, rngs=rngs)

    def __call__(self, x):
        return x + self.down(nnx.relu(self.up(self.norm(x))))


def stack_of_blocks():
    return nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))


def member(stack, index):
    definition, state = nnx.split(stack)
    return nnx.merge(definition, jax.tree.map(lambda array: array[index], state))


def by_scan(stack, x, reverse=False):
    body = nnx.remat(lambda x, block: block(x))
    return nnx.scan(body, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry, reverse=reverse)(x, stack)


def by_index(stack, x):
    for index in range(3):
        x = member(stack, index)(x)
    return x


@pytest.mark.parametrize(
    "call", [by_scan, nnx.jit(by_scan), by_index], ids=["scan", "jit", "index"]
)
def test_a_stack_gets_the_codes_that_its_members_would_one_by_one(call, rng):
    stack, x = stack_of_blocks(), correlated(rng, (600, 16))
    apart = quantize_model(nnx.Sequential(*(member(stack, n) for n in range(3))), weight_bits=3)
    stack = quantize_model(stack, weight_bits=3)
    fit_rounding(apart, [x])
    fit_rounding(stack, [x], call=call)
    expected, found = export_quantized(apart), export_quantized(stack)
    for index in range(3):
        assert_equal(found["down"]["codes"][index], expected[f"layers.{index}.down"]["codes"])


def recurrent(block, x):
    return jax.lax.scan(lambda state, _: (block(state),) * 2, x, length=3)[1]


def by_condition(block, x):
    return nnx.cond(x[0, 0] > 0, lambda m, x: m(x), lambda m, x: x * np.float32(np.nan), block, x)


CALLS = {
    "reversed": (stack_of_blocks, lambda stack, x: by_scan(stack, x, reverse=True)),
    "ensemble": (stack_of_blocks, lambda s, x: nnx.vmap(Block.__call__, in_axes=(0, None))(s, x)),
    "mapped": (lambda: Block(nnx.Rngs(0)), lambda m, x: jax.vmap(m, 1)(x.reshape(-1, 3, 16))),
    "twins": (lambda: Block(nnx.Rngs(0)), lambda m, x: m(x[:300]) * m(x[300:])),
    "recurrent": (lambda: Block(nnx.Rngs(0)), recurrent),
    "forces": (lambda: Block(nnx.Rngs(0)), lambda m, x: jax.grad(lambda x: (m(x) ** 2).sum())(x)),
    "weight norm": (
        lambda: nnx.WeightNorm(nnx.Linear(16, 32, rngs=(r := nnx.Rngs(0))), rngs=r),
        None,
    ),
}


@pytest.mark.parametrize("way", CALLS)
def test_each_way_to_call_a_layer_gains(way, rng):
    make, call = CALLS[way]
    batches = [correlated(rng, (600, 16))], [correlated(rng, (600, 16))]
    nearest, fitted = errors_of(make(), *batches, call, weight_bits=3)
    assert fitted < (0.9 if way == "forces" else 0.7) * nearest


def test_only_the_branch_that_is_taken_counts(rng):
    taken, other = correlated(rng, (600, 16)), normal(rng, (600, 16))
    taken[0, 0], other[0, 0] = 1, -1
    model = Block(nnx.Rngs(0))
    plain, branching = (quantize_model(model, weight_bits=3) for _ in range(2))
    fit_rounding(plain, [taken])
    fit_rounding(branching, [taken, other], call=by_condition)
    assert_equal(branching(taken), plain(taken))


def test_batches_may_differ_in_shape_and_in_the_layers_that_they_reach(rng):
    model = nnx.Sequential(Block(nnx.Rngs(0)), Block(nnx.Rngs(1)))
    batches = [
        (correlated(rng, (rows, 16)), index) for rows, index in [(600, 1), (300, 0), (600, 0)]
    ]
    call = lambda model, batch: model.layers[batch[1]](batch[0])  # noqa: E731
    nearest, fitted = errors_of(model, batches, batches, call, weight_bits=3)
    assert fitted < 0.7 * nearest


def test_rows_that_a_router_sends_elsewhere_are_not_compared(rng):
    class Sorted(nnx.Module):
        def __init__(self, rngs):
            self.router, self.expert = nnx.Linear(16, 1, rngs=rngs), nnx.Linear(16, 32, rngs=rngs)

        def __call__(self, x):
            order = jnp.argsort(self.router(x)[:, 0])
            return self.expert(x[order])[jnp.argsort(order)]

    batches = [correlated(rng, (600, 16))]
    nearest, fitted = errors_of(Sorted(nnx.Rngs(0)), batches, batches, weight_bits=3)
    assert fitted < 0.7 * nearest


class Language(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.places = nnx.Embed(99, 16, rngs=rngs), nnx.Embed(12, 16, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens) + self.places(jnp.arange(12))
        return self.embed.attend((x + self.attention(x)).cumsum(-1))


def test_a_tied_embedding_is_fitted_and_one_that_only_looks_up_keeps_its_floats(rng):
    model, tokens = Language(nnx.Rngs(0)), rng.integers(99, size=(2, 60, 12), dtype=np.int32)
    overrides = {"embed": {"weight_bits": 3}}
    nearest, fitted = errors_of(model, [tokens[0]], [tokens[1]], weight_bits=3, overrides=overrides)
    assert fitted < 0.8 * nearest
    quantized = quantize_model(model, weight_bits=3, overrides=overrides)
    fit_rounding(quantized, [tokens[0]])
    fitted = {row.path for row in quantization_report(quantized).layers if row.is_fitted}
    assert "embed" in fitted and "places" not in fitted and len(fitted) == 5
    assert_equal(quantized.places.embedding[...], model.places.embedding[...])


def test_a_kernel_that_two_layers_share_is_fitted_unless_it_has_another_use(rng):
    model, x = mlp_with_one_kernel(), correlated(rng, (600, 16))
    nearest, fitted = errors_of(model, [x], [x], weight_bits=3)
    assert fitted < 0.9 * nearest
    for options, call in [
        ({"skip": ["layers.1"]}, None),
        ({"overrides": {"layers.1": {"weight_bits": 8}}}, None),
        ({}, lambda m, x: m(x) @ m.layers[0].kernel[...].T),
    ]:
        quantized = quantize_model(model, weight_bits=3, **options)
        fit_rounding(quantized, [x], call=call)
        assert_equal(quantized.layers[0].kernel[...], model.layers[0].kernel[...])
        assert export_quantized(quantized)


def mlp_with_one_kernel():
    first, second = (nnx.Linear(16, 16, rngs=nnx.Rngs(seed)) for seed in range(2))
    second.kernel = first.kernel
    return nnx.Sequential(first, second)


def with_outliers(block):
    """The same function, in which one input feature of each layer is a thousand times larger."""
    for variable in (block.norm.scale, block.norm.bias):
        variable[...] = variable[...].at[..., 3].multiply(1000)
    block.up.kernel[...] = block.up.kernel[...].at[..., 3, :].divide(1000).at[..., 5].multiply(1000)
    block.down.kernel[...] = block.down.kernel[...].at[..., 5, :].divide(1000)
    return block


@pytest.mark.parametrize("call", [None, by_scan], ids=["plain", "scan"])
def test_outliers_move_into_the_weights(call, rng):
    model = with_outliers(stack_of_blocks() if call else Block(nnx.Rngs(0)))
    batches = [normal(rng, (600, 16))], [normal(rng, (600, 16))]
    nearest, fitted = errors_of(model, *batches, call, weight_bits=8, input_bits=8)
    assert nearest > 0.2 and fitted < 0.03


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: jnp.concatenate([m.down(m.up(h := m.norm(x))), h], 1),
        lambda m, x: m.down(m.up(h := m.norm(x))) + h,
        lambda m, x: m.down(m.up(m.norm(x))) * m.norm.scale[...].sum(),
        lambda m, x: m.down(m.up(jnp.maximum(m.norm(x), 0.5))),
        lambda m, x: m.down(m.up((h := m.norm(x)) * h)),
        lambda m, x: m.down(m.up(m.norm(x) + x)),
        lambda m, x: m.down(m.up(m.norm(x)[:, ::-1])),
        lambda m, x: (m.down(m.up(h := m.norm(x))), h),
    ],
    ids=["joined", "added", "read", "floor", "square", "unscaled term", "reversed", "returned"],
)
def test_no_factor_moves_where_it_would_change_a_result(call, rng):
    model = with_outliers(Block(nnx.Rngs(0)))
    quantized = quantize_model(model, weight_bits=8, input_bits=8)
    fit_rounding(quantized, [normal(rng, (600, 16))], call=call)
    assert_equal(quantized.norm.scale[...], model.norm.scale[...])


def test_features_that_a_method_returns_keep_their_scale_though_the_call_drops_them(rng):
    class Classifier(Block):
        def features(self, x):
            return self.norm(x)

        def __call__(self, x):
            return self.down(self.up(self.features(x)))

    model, x = with_outliers(Classifier(nnx.Rngs(0))), normal(rng, (600, 16))
    quantized = quantize_model(model, weight_bits=8, input_bits=8)
    fit_rounding(quantized, [x], call=nnx.jit(lambda model, x: model(x).sum()))
    assert_equal(quantized.features(x), model.features(x))


def test_the_report_shows_the_layer_that_hurts_and_not_those_after_it(rng):
    model = nnx.Sequential(
        Block(nnx.Rngs(0)), with_outliers(Block(nnx.Rngs(1))), Block(nnx.Rngs(2))
    )
    quantized, x = quantize_model(model, weight_bits=8, input_bits=8), normal(rng, (600, 16))
    report = quantization_report(quantized, iter([x]))
    hurt = [row.path for row in report.layers if row.output_error > 0.05]
    assert hurt == ["layers.1.down", "layers.1.up"]
    assert str(report).splitlines()[0].split()[-4:] == ["input", "error", "output", "error"]
    assert not quantized.layers[0].up.input_quantizer.fitted[...]
    fit_rounding(quantized, [x])
    assert "fitted" in str(quantization_report(quantized)).splitlines()[1]
