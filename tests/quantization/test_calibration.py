"""`calibrate`, and folding batch norms before it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_ops.nnx import LSQ, calibrate, export_quantized, fold_batch_norm, quantize_model
from tests.support.arrays import assert_close, assert_equal, f64, normal

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")


def grid_of(lsq):
    return float(lsq.step), float(lsq.initial_zero_point[...])


def minmax_grid(x, top=255):
    step = (max(x.max(), 0) - min(x.min(), 0)) / top
    return pytest.approx((step, np.rint(-min(x.min(), 0) / step)), 1e-5)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.shared = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.shared(9 * self.shared(self.first(x)))))


@pytest.mark.parametrize("call", [None, nnx.jit(Net.__call__)], ids=["eager", "jit"])
def test_it_sees_float_activations_in_every_call_and_changes_nothing_else(call, rng):
    plain, batches = Net(), [normal(rng, (count, 4)) * count for count in (3, 9, 3)]
    model = quantize_model(plain, weight_bits=2, input_bits=8)
    model(99 * batches[0])
    nnx.update(model, jax.tree.map(lambda p: p + 0.01, nnx.state(model, nnx.Param)))
    nnx.update(plain, nnx.state(model, nnx.Any(*(nnx.PathContains(n) for n in ("kernel", "bias")))))
    others = lambda: jax.tree.leaves((model.norm, model.dropout.rngs.count, model.first.kernel))  # noqa: E731
    before = [np.array(leaf) for leaf in others()]
    with pytest.raises(ValueError, match=r"^calibrate: overwrite must be True .*'first.input_q"):
        calibrate(model, batches)
    calibrate(model, iter(batches), call=call, method="minmax", overwrite=True)
    calibrate(model, batches[::-1], call=call, method="minmax")  # Now nothing is learned.
    hidden = plain.first(x := np.concatenate(batches))
    assert grid_of(model.first.input_quantizer) == minmax_grid(x)
    assert grid_of(model.shared.input_quantizer) == minmax_grid(
        np.array([hidden, 9 * plain.shared(hidden)])
    )
    kernel = np.asarray(model.first.kernel[...])
    assert_close(model.first.weight_quantizer.step, np.maximum(kernel.max(0), kernel.min(0) / -2))
    for leaf, old in zip(others(), before, strict=True):
        assert_equal(leaf, old)
    assert not model.norm.use_running_average and type(model.first.input_quantizer) is LSQ


@pytest.mark.parametrize("method", ["lsq", "minmax", "mse"])
@pytest.mark.parametrize("axis", [None, 1])
def test_many_batches_in_any_order_are_as_good_as_one(method, axis, rng):
    batches = [np.float32(rng.laplace(1, size, (500, 3))).clip(-1) for size in (1e-3, 1, 5, 2)]
    batches[1][0] = np.inf, np.nan, 0
    options = {"axis": axis, "num_features": axis and 3, "learn_zero_point": True, "init": method}
    whole, forward, backward = (LSQ(4, **options) for _ in range(3))
    calibrate(forward, batches)
    calibrate(backward, batches[::-1])
    assert_close(forward.step, backward.step)
    x = np.concatenate(batches)
    error, least = (
        np.nansum(np.where(np.isfinite(x), f64(lsq(x)) - x, 0) ** 2) for lsq in (forward, whole)
    )
    assert error == pytest.approx(least, 0.005)


def test_each_layer_of_a_stack_gets_its_own_steps(rng):
    make = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))
    plain, x = make(jax.random.split(jax.random.key(0), 3)), normal(rng, (5, 4))
    stack = quantize_model(plain, weight_bits=8, input_bits=8, init="minmax")
    scan = nnx.scan(lambda x, layer: (2 * layer(x), x))
    calibrate(stack, [x], call=lambda stack, x: scan(x, stack))
    (own,) = export_quantized(stack).values()
    for index, inputs in enumerate(np.asarray(scan(x, plain)[1])):
        assert (own["input_step"][index], own["input_zero_point"][index]) == minmax_grid(inputs)
    assert_close(own["codes"] * own["step"][:, None], plain.kernel[...], 0.5)


def test_a_layer_that_is_shared_inside_jaxs_own_transformations(rng):
    layer, x = LSQ(8, signed=False, learn_zero_point=True, init="minmax"), normal(rng, (3, 2, 5))
    calibrate(layer, [x], call=lambda layer, x: jax.lax.map(jax.vmap(lambda row: layer(row)), x))
    assert grid_of(layer) == minmax_grid(x)


def test_it_observes_in_evaluation_and_leaves_the_mode_alone(rng):
    rngs, x = nnx.Rngs(0), 5 + normal(rng, (8, 4))
    noisy = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(*noisy, nnx.Linear(4, 4, rngs=rngs))
    model = quantize_model(model, weight_bits=8, input_bits=8, init="minmax")
    calibrate(model, np.split(x, 2))
    norm, dropout, linear = model.layers
    assert grid_of(linear.input_quantizer) == minmax_grid(x)
    assert not (norm.use_running_average or dropout.deterministic)
    assert linear.input_quantizer.deterministic is False


class Amplified(nnx.Module):
    """A wrapper of a user's, which leaves the stored kernel as it is."""

    def __init__(self, layer, rngs=None):
        self.layer = layer

    def __call__(self, x):
        copy = nnx.clone(self.layer)
        copy.kernel[...] *= 30
        return copy(x)


@pytest.mark.parametrize("wrapper", [nnx.WeightNorm, nnx.SpectralNorm, Amplified])
@pytest.mark.parametrize("call", [None, nnx.jit(lambda model, x: model(x))], ids=["eager", "jit"])
def test_a_kernel_is_fitted_as_its_wrapper_rewrites_it(wrapper, call, rng):
    rngs, x = nnx.Rngs(0), normal(rng, (9, 16))
    small = nnx.Linear(16, 8, kernel_init=nnx.initializers.normal(0.02), rngs=rngs)
    (model := wrapper(small, rngs=rngs)).eval()
    quantized = quantize_model(model, weight_bits=8, input_bits=8)
    calibrate(quantized, [x], call=call)
    assert_equal(jax.tree.leaves(nnx.state(quantized, nnx.PathContains("kernel"))), [small.kernel])
    expected = model(x)
    if wrapper is not Amplified:
        (own,) = export_quantized(quantized).values()
        assert_close(x @ (own["codes"] * own["step"]), expected, 0.02)
    assert_close(quantized(x), expected, 0.02)


def test_only_the_rewritten_members_of_a_stack_get_other_steps(rng):
    make = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))
    stack = quantize_model(make(jax.random.split(jax.random.key(0), 2)), weight_bits=8)
    calibrate(stack, [])
    plain, gains = stack.weight_quantizer.step, np.float32([1, 4])

    def member(layer, gain):
        layer.kernel[...] *= gain
        return layer(jnp.ones(4))

    calibrate(stack, [gains], call=nnx.vmap(member))
    assert_close(stack.weight_quantizer.step, plain * gains[:, None])


def test_a_spectral_norm_takes_no_blocks(rng):
    model = nnx.SpectralNorm(nnx.Linear(128, 2, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))
    x = normal(rng, (9, 128))
    assert_close(quantize_model(model, weight_bits=4)(x), model(x), 0.3)
    with pytest.raises(ValueError, match="have no blocks, since it is a SpectralNorm"):
        quantize_model(model, weight_bits=4, block_size=32)


def test_a_branch_that_is_never_taken_stays_unset(rng):
    layer = LSQ(8)
    with pytest.warns(UserWarning, match="never called"):
        call = lambda layer, x: jax.lax.cond(x[0] > 99, lambda: layer(x), lambda: x)  # noqa: E731
        calibrate(layer, [normal(rng, (5,))], call=call)
    assert layer.initial_scale[...] == 0


def test_weights_need_no_batches_and_unused_layers_are_named(rng):
    model = quantize_model(Net(), weight_bits=4)
    calibrate(model, [])
    assert (model.shared.weight_quantizer.step > 0.01).all()
    with pytest.warns(UserWarning, match=r"never called.*\['shared'\]"):
        calibrate(model, [normal(rng, (2, 4))], call=lambda model, x: model.first(x))


@pytest.mark.parametrize(
    ("model", "batches", "message"),
    [
        (Net, [], "model must have a quantised layer"),
        (lambda: LSQ(4), [], "batches must hold a batch"),
        (lambda: LSQ(4), np.ones((2, 3)), r"batches must be an iterable of batches, such as \[x\]"),
    ],
)
def test_bad_calibration(model, batches, message):
    with pytest.raises((ValueError, TypeError), match=f"^calibrate: {message}"):
        calibrate(model(), batches)


def trained_norm(rng, **options):
    norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0), **options)
    nnx.update(norm, jax.tree.map(lambda v: jnp.float32(rng.uniform(0.5, 2, 4)), nnx.state(norm)))
    return norm


class Wired(nnx.Module):
    def __init__(self, wiring, rng, **options):
        rngs, self.wiring = nnx.Rngs(0), wiring
        self.conv = nnx.Conv(4, 4, 3, use_bias=False, rngs=rngs)
        self.linear = nnx.Linear(4, 4, bias_init=nnx.initializers.normal(1), rngs=rngs)
        self.a, self.b = (
            trained_norm(rng, **options),
            trained_norm(rng, use_scale=False, use_bias=False),
        )

    def __call__(self, x):
        return self.wiring(self, x)


@pytest.mark.parametrize(
    ("wiring", "options", "left"),
    [
        (lambda m, x: m.b(m.linear(m.a(m.conv(x), use_running_average=True))), {}, ""),
        (nnx.remat(lambda m, x: m.a(m.conv(m.a(m.conv(x))))), {}, "b"),
        (lambda m, x: m.a(y := m.conv(x)) + y + m.b(m.linear(x)), {}, "a"),
        (lambda m, x: (m.a(y := m.conv(x)), y)[1], {}, "ab"),
        (lambda m, x: m.a(nnx.relu(m.conv(x))), {}, "ab"),
        (lambda m, x: m.a(m.conv(x)) + m.a(m.linear(x)), {}, "ab"),
        (lambda m, x: m.a(m.conv(x)) + m.conv(2 * x), {}, "ab"),
        (lambda m, x: m.a(m.conv(x)), {"axis": 1}, "ab"),
    ],
    ids=["both", "twice", "residual", "returned", "relu", "shared-norm", "shared-layer", "axis"],
)
def test_a_norm_is_folded_exactly_if_nothing_else_sees_its_input(wiring, options, left, rng):
    model, x = Wired(wiring, rng, **options), normal(rng, (2, 4, 4))
    folded = fold_batch_norm(model, x)
    assert (
        "".join(name for name in "ab" if isinstance(getattr(folded, name), nnx.BatchNorm)) == left
    )
    assert not model.a.use_running_average and model.conv.bias is None
    model.eval()
    assert_close(nnx.view(folded, use_running_average=True)(x), model(x))


def test_folding_a_stack_of_layers(rng):
    class Stack(nnx.Module):
        def __call__(self, x):
            return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)

    model, x = Stack(), normal(rng, (2, 4, 4))
    wiring = lambda m, x: m.a(m.conv(x))  # noqa: E731
    model.layers = jax.tree.map(lambda *v: jnp.stack(v), *(Wired(wiring, rng) for _ in range(3)))
    model.eval()
    folded = fold_batch_norm(model, x)
    assert folded.layers.conv.bias.shape == (3, 4)
    assert_close(folded(x), model(x))


def test_folding_an_abstract_model(rng):
    def make():
        model = nnx.Sequential(
            nnx.Linear(4, 3, rngs=nnx.Rngs(0)), nnx.BatchNorm(3, rngs=nnx.Rngs(0))
        )
        return fold_batch_norm(model, jnp.ones((1, 4)))

    assert len(jax.tree.leaves(nnx.state(nnx.eval_shape(make)))) == 2


def test_folding_refuses_what_it_would_change(rng):
    model = Wired(lambda m, x: m.a(m.linear(x)) @ m.linear.kernel[...].T, rng)
    with pytest.raises(ValueError, match="only by calling the layer, got other outputs"):
        fold_batch_norm(model, normal(rng, (2, 4)))
    with pytest.raises(ValueError, match="fold first, and then quantise"):
        fold_batch_norm(quantize_model(model, weight_bits=8), normal(rng, (2, 4)))
