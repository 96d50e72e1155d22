"""`fit_rounding`: what it gains, and what it does with bad input."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jax_ops.nnx import LSQ, calibrate, export_quantized, fit_rounding, quantize_model
from jax_ops.nnx._quantization.fitting import codes
from tests.support.arrays import assert_close, assert_equal, f64, normal
from tests.support.fitting import correlated, distance, errors_of, snapshot

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")


def mlp(*widths, **options):
    rngs, layers = nnx.Rngs(0), []
    for first, last in itertools.pairwise(widths):
        layers += [nnx.Linear(first, last, rngs=rngs, **options), nnx.relu]
    return nnx.Sequential(*layers[:-1])


def gptq(weights, x, steps, top):
    """As the paper has it, in float64."""
    weights, gram = f64(weights).copy(), f64(x).T @ f64(x)
    gram += 0.01 * np.diag(gram).mean() * np.eye(len(gram))
    order = np.argsort(-np.diag(gram))
    upper = np.linalg.cholesky(np.linalg.inv(gram[order][:, order])).T
    for place, row in enumerate(order):
        rounded = np.clip(np.rint(weights[row] / steps), -top - 1, top) * steps
        error = (weights[row] - rounded) / upper[place, place]
        weights[order[place:]] -= np.outer(upper[place, place:], error)
    return weights


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_one_layer_does_better_than_gptq_on_other_samples(bits, rng):
    seen, unseen = np.split(correlated(rng, (9000, 72)), 2)
    model = nnx.Linear(72, 40, use_bias=False, rngs=nnx.Rngs(0))
    fitted = quantize_model(model, weight_bits=bits, block_size=None)
    steps = f64(export_quantized(fitted)[""]["step"])
    theirs = unseen @ gptq(model.kernel[...], seen, steps, 2 ** (bits - 1) - 1)
    fit_rounding(fitted, np.split(seen, 3))
    assert distance(fitted(unseen), model(unseen)) < distance(theirs, model(unseen))
    exported = export_quantized(fitted)[""]
    assert_close(exported["codes"] * exported["step"], fitted.kernel[...])


def test_a_layer_makes_up_for_the_errors_before_it(rng):
    """The first layer has spare outputs, from which the second can tell its errors apart."""
    rngs, x = nnx.Rngs(0), normal(rng, (4000, 8))
    model = nnx.Sequential(nnx.Linear(8, 32, rngs=rngs), nnx.Linear(32, 8, rngs=rngs))
    options = {"weight_bits": 2, "overrides": {"layers.1": {"weight_bits": 8}}}
    nearest, fitted = errors_of(model, [x], [normal(rng, (500, 8))], **options)
    assert fitted < nearest / 10


def test_a_branch_makes_up_for_the_errors_of_its_shortcut(rng):
    class Sum(nnx.Module):
        def __init__(self, rngs):
            self.rough, self.fine = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)

        def __call__(self, x):
            return self.rough(x) + self.fine(x)

    options = {"weight_bits": 2, "overrides": {"fine": {"weight_bits": 8}}}
    batches = [normal(rng, (4000, 8))], [normal(rng, (500, 8))]
    nearest, fitted = errors_of(Sum(nnx.Rngs(0)), *batches, **options)
    assert fitted < nearest / 10


def test_a_bias_takes_the_error_that_is_the_same_for_all_inputs(rng):
    model, x = nnx.Linear(16, 8, rngs=nnx.Rngs(0)), 50 + normal(rng, (2000, 16))
    nearest, fitted = errors_of(model, [x[:1000]], [x[1000:]], weight_bits=3)
    assert fitted < nearest / 10


@pytest.mark.parametrize("rows", [1, 3, 40])
def test_fewer_samples_than_features_do_no_harm(rows, rng):
    x = correlated(rng, (rows + 500, 64))
    nearest, fitted = errors_of(mlp(64, 64, 64), [x[:rows]], [x[rows:]], weight_bits=3)
    assert fitted < 1.1 * nearest


@pytest.mark.parametrize("share", [0.6, 0.97])
def test_a_majority_of_quiet_rows_does_not_drown_the_others(share, rng):
    x = correlated(rng, (6000, 32))
    x[rng.uniform(size=len(x)) < share] *= 0.01
    batches = [x[:3000]], [x[3000:]]
    nearest, fitted = errors_of(mlp(32, 32, 32), *batches, weight_bits=8, input_bits=8)
    assert fitted < 1.1 * nearest


def test_repeated_rows_and_padding_are_not_taken_for_more_samples(rng):
    model, x = mlp(32, 32, 32), correlated(rng, (3000, 32))
    nearest, fitted = errors_of(model, [np.tile(x[:8], (375, 1))], [x], weight_bits=4)
    assert fitted < 1.1 * nearest
    _, alone = errors_of(model, [x[:300]], [x], weight_bits=4)
    padded = np.concatenate([x[:300], np.tile(x[300], (2700, 1))])
    assert errors_of(model, [padded], [x], weight_bits=4)[1] < 1.1 * alone


def test_it_needs_no_implicit_promotion(rng):
    rngs, x = nnx.Rngs(0), correlated(rng, (600, 16))
    model = nnx.Sequential(nnx.Linear(16, 16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs))
    x[:, 3] *= 50
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        nearest, fitted = errors_of(model, [x], [x], weight_bits=3, input_bits=8)
    assert fitted < nearest


def test_dead_constant_and_repeated_features_keep_their_weights_for_other_inputs(rng):
    model, x = mlp(64, 64, 64), correlated(rng, (900, 64))
    x[:, :20], x[:, 20:25], x[:, 25:30] = 0, 3, x[:, 30:35]
    nearest, fitted = errors_of(model, [x[:600]], [x[600:]], weight_bits=3)
    assert fitted < 0.7 * nearest
    nearest, fitted = errors_of(model, [x], [normal(rng, (600, 64))], weight_bits=3)
    assert fitted < 2 * nearest
    nearest, fitted = errors_of(model, [0 * x], [x], weight_bits=3)
    assert fitted < 1.1 * nearest


@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_the_size_of_the_inputs_does_not_matter(size, rng):
    model, x = mlp(16, 16, 16, use_bias=False), correlated(rng, (600, 16))
    nearest, fitted = errors_of(model, [x * np.float32(size)], [x], weight_bits=3)
    assert fitted < 0.7 * nearest


def test_half_precision_parameters_keep_their_dtype_and_their_codes(rng):
    model, x = mlp(16, 16, 16, param_dtype=jnp.bfloat16), correlated(rng, (600, 16))
    quantized = quantize_model(model, weight_bits=3, input_bits=8)
    dtypes = [leaf.dtype for leaf in snapshot(quantized)]
    fit_rounding(quantized, [x.astype(jnp.bfloat16)])
    assert [leaf.dtype for leaf in snapshot(quantized)] == dtypes
    assert distance(quantized(x), model(x)) < 0.7 * errors_of(model, [x], [x], weight_bits=3)[0]


def test_any_form_of_the_same_batches_gives_the_same_model(rng):
    model, batches = mlp(16, 16, 16), np.split(correlated(rng, (600, 16)), 3)

    def fitted(batches, **options):
        quantized = quantize_model(model, weight_bits=3, input_bits=6)
        fit_rounding(quantized, batches, **options)
        return snapshot(quantized)

    def refilling():
        buffer = np.empty_like(batches[0])
        for batch in batches:
            buffer[:] = batch
            yield buffer

    records = [{"x": batch, "name": "a cat", "label": 3} for batch in batches]
    lists = [batch.tolist() for batch in batches]
    forms = (
        fitted(refilling()),
        fitted(records, call=lambda model, batch: model(batch["x"])),
        fitted(batches, call=lambda model, batch: model(np.ascontiguousarray(batch))),
        fitted(lists, call=lambda model, batch: model(np.float32(batch))),
    )
    expected = fitted(batches)
    for form in forms:
        for leaf, other in zip(form, expected, strict=True):
            assert_equal(leaf, other)


class Noisy(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(16, 16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.own = LSQ(6, learn_zero_point=True)

    def __call__(self, x):
        return self.last(self.own(self.dropout(self.norm(self.first(x)))))


def test_it_fits_in_evaluation_and_leaves_the_mode_the_statistics_and_the_float_model(rng):
    model, x = Noisy(nnx.Rngs(0)), correlated(rng, (600, 16))
    quantized, before = quantize_model(model, weight_bits=3), snapshot(model)
    others = snapshot(quantized.norm) + snapshot(quantized.dropout)
    structure = nnx.graphdef(quantized)
    fit_rounding(quantized, [x])
    after = snapshot(quantized.norm) + snapshot(quantized.dropout) + snapshot(model)
    for leaf, old in zip(after, others + before, strict=True):
        assert_equal(leaf, old)
    assert nnx.graphdef(quantized) == structure and not quantized.dropout.deterministic
    quantized.eval()
    exact = model.last(model.norm(model.first(x), use_running_average=True))
    nearest = quantize_model(model, weight_bits=3)
    calibrate(nearest, [x])
    nearest.eval()
    assert distance(quantized(x), exact) < 0.7 * distance(nearest(x), exact)


def test_the_result_is_restored_whole_guarded_and_fine_tuned(rng):
    model, x = mlp(16, 16, 16), correlated(rng, (600, 16))
    fitted, restored, partly = (quantize_model(model, weight_bits=3) for _ in range(3))
    fit_rounding(fitted, [x])
    nnx.update(restored, nnx.state(fitted))
    assert_equal(restored(x), fitted(x))
    nnx.update(partly, nnx.state(fitted, nnx.Param))
    with pytest.raises(ValueError, match="restore the batch statistics too"):
        partly(x)
    with pytest.raises(ValueError, match=r"overwrite must be True .*`fit_rounding`"):
        calibrate(fitted, [x])
    with pytest.raises(ValueError, match=r"^fit_rounding: model must still hold its float weights"):
        fit_rounding(fitted, [x])

    @nnx.jit
    def step(own, optimizer):
        loss, gradients = nnx.value_and_grad(lambda m: jnp.square(m(x) - target).mean())(own)
        optimizer.update(own, gradients)
        return loss

    # The fit has left nothing to gain on the float model's own outputs for these samples.
    target, optimizer = 1.5 * model(x), nnx.Optimizer(fitted, optax.adam(1e-3), wrt=nnx.Param)
    losses = [float(step(fitted, optimizer)) for _ in range(100)]
    assert losses[0] == pytest.approx(np.square(restored(x) - target).mean(), 1e-4)
    assert losses[-1] < 0.5 * losses[0] and export_quantized(fitted)


def with_nan(x):
    x = x.copy()
    x[7, 3] = np.nan
    return x


def in_a_loop(model, x):
    return jax.lax.while_loop(lambda x: x.sum() < 0, model, x)


def skipping_the_last(model, x):
    return nnx.cond(
        x.sum() > 1e9, lambda m, x: m.layers[2](x), lambda m, x: x, model, model.layers[0](x)
    )


@pytest.mark.parametrize(
    ("batches", "call", "error", "message"),
    [
        (lambda x: [], None, ValueError, "batches must hold a batch, got none"),
        (lambda x: iter([]), None, ValueError, "an iterator may be used up"),
        (lambda x: x, None, TypeError, r"such as \[x\] for a single one"),
        (lambda x: itertools.repeat(x), None, ValueError, "must end within 4096 batches"),
        (lambda x: [x[:0]], None, ValueError, r"no input for these.*'layers.0'"),
        (lambda x: [x, with_nan(x)], None, ValueError, "finite inputs, got NaN.*from batch 1"),
        (
            lambda x: [x],
            lambda m, x: m.layers[2](jnp.log(m.layers[0](x))),
            ValueError,
            "'layers.2' finite inputs",
        ),
        (lambda x: [x], lambda m, x: m.layers[0](x), ValueError, r"never called: \['layers.2'\]"),
        (lambda x: [x], skipping_the_last, ValueError, r"never called: \['layers.2'\]"),
        (lambda x: [x], lambda m, x: x, ValueError, "the model that it is given"),
        (lambda x: [x], in_a_loop, ValueError, "'layers.0' outside a `while`"),
        (lambda x: [x], lambda m, x: float(m(x).sum()), TypeError, "one that `jit` can trace"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(batches, call, error, message, rng):
    model = quantize_model(mlp(16, 16, 16), weight_bits=3, input_bits=8)
    before = snapshot(model)
    with pytest.raises(error, match=f"^fit_rounding: .*{message}"):
        fit_rounding(model, batches(normal(rng, (600, 16))), call=call)
    for leaf, old in zip(snapshot(model), before, strict=True):
        assert_equal(leaf, old)


def test_a_model_without_quantisers_or_with_nan_is_refused(rng):
    model, batches = mlp(16, 16, 16), [normal(rng, (600, 16))]
    with pytest.raises(ValueError, match="model must have a quantised layer"):
        fit_rounding(model, batches)
    model.layers[2].kernel[...] = with_nan(np.array(model.layers[2].kernel[...]))
    with pytest.raises(ValueError, match=r"'layers.2' must have finite weights"):
        fit_rounding(quantize_model(model, weight_bits=4), batches)


@pytest.mark.parametrize("place", ["solving", "storing"])
def test_an_interrupted_fit_leaves_the_model_as_it_was(place, monkeypatch, rng):
    model = quantize_model(mlp(16, 16, 16), weight_bits=3, input_bits=8)
    before, calls = snapshot(model), itertools.count()
    target = {"solving": "codes.solve", "storing": "fit.assign"}[place]
    real = codes.solve if place == "solving" else lambda variable, value: variable.set_value(value)

    def interrupted(*arguments):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(f"jax_ops.nnx._quantization.fitting.{target}", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit_rounding(model, [normal(rng, (600, 16))])
    for leaf, old in zip(snapshot(model), before, strict=True):
        assert_equal(leaf, old)


def test_the_activations_in_memory_do_not_grow_with_the_depth(monkeypatch, rng):
    batches, real = np.split(normal(rng, (3 * 613, 16)), 3), codes.solve

    def most_held(depth):
        counts = []

        def counting(*arguments):
            counts.append(sum(array.size for array in jax.live_arrays() if array.size % 613 == 0))
            return real(*arguments)

        monkeypatch.setattr(codes, "solve", counting)
        fit_rounding(quantize_model(mlp(*[16] * (depth + 1)), weight_bits=3), batches)
        return max(counts)

    assert 0 < most_held(12) <= most_held(3)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_batches_and_kernels_give_as_good_a_model_and_stay_sharded(kind, rng):
    model, x = mlp(16, 16, 16), correlated(rng, (600, 16))
    _, expected = errors_of(model, [x], [x], weight_bits=3, input_bits=8)
    exact = np.asarray(model(x))
    with jax.set_mesh(
        jax.make_mesh((2, 2), ("a", "b"), (getattr(jax.sharding.AxisType, kind),) * 2)
    ):
        nnx.update(model, jax.device_put(nnx.state(model), jax.P()))
        model.layers[2].kernel.set_value(
            jax.device_put(model.layers[2].kernel[...], jax.P(None, "b"))
        )
        quantized, sharded = (
            quantize_model(model, weight_bits=3, input_bits=8),
            jax.device_put(x, jax.P("a")),
        )
        fit_rounding(quantized, [sharded])
        assert quantized.layers[2].kernel[...].sharding.spec == jax.P(None, "b")
        assert distance(quantized(sharded), exact) < 1.2 * expected
