"""Steps that are missing, stale or trained: each gives the right result or an error."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_ops
from jax_ops import linen
from jax_ops.nnx import LSQ, calibrate, export_quantized, quantization_report, quantize_model
from tests.support.arrays import assert_close, assert_equal, normal, refused
from tests.support.kernels import kernel_calls
from tests.support.sharding import mesh_of

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")

X = normal(np.random.default_rng(0), (64, 16))
call = jax.jit(lambda model, x: nnx.clone(model)(x))
call_and_keep = nnx.jit(lambda model, x: model(x))


def mlp(seed=0, width=16, middle=lambda rngs: nnx.relu):
    rngs = nnx.Rngs(seed)
    first, last = nnx.Linear(width, 2 * width, rngs=rngs), nnx.Linear(2 * width, 8, rngs=rngs)
    return nnx.Sequential(first, middle(rngs), last)


def error(found, right):
    return np.linalg.norm(found - right) / np.linalg.norm(right)


def train(model, x, target, optimizer, steps):
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: ((model(x) - target) ** 2).mean())(model))

    optimizer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)
    for _ in range(steps):
        step(model, optimizer)
    return error(call(nnx.view(model, deterministic=True, raise_if_not_found=False), x), target)


def calibrated(model, x=X, **options):
    quantized = quantize_model(model, **{"weight_bits": 8, "input_bits": 8} | options)
    calibrate(quantized, [x])
    return quantized


@pytest.mark.parametrize(
    ("optimizer", "steps"),
    [(optax.adam(1e-3), 1), (optax.adam(1e-3), 40), (optax.sgd(0.1, 0.9), 40)],
    ids=["adam-once", "adam", "sgd"],
)
def test_one_learning_rate_suits_weights_and_steps_at_eight_bits(optimizer, steps, rng):
    model, x = mlp(width=128), normal(rng, (256, 128))
    quantized, target = calibrated(model, x), model(x) + 0.1 * normal(rng, (256, 8))
    ours, floats = (train(own, x, target, optimizer, steps) for own in (quantized, model))
    assert ours < 1.1 * floats + 0.02
    export_quantized(quantized)


@pytest.mark.parametrize("optimizer", [optax.adam(1e-2), optax.sgd(0.1, 0.9)], ids=["adam", "sgd"])
def test_a_poor_step_is_learned(optimizer):
    layer = LSQ(2, init="minmax")
    before = error(layer(X), X)
    assert train(layer, X, X, optimizer, 60) < 0.75 * before


@pytest.mark.parametrize("optimizer", [optax.adam(3e-3), optax.sgd(0.1, 0.9)], ids=["adam", "sgd"])
@pytest.mark.parametrize("size", [0, 1e-4])
def test_a_kernel_that_starts_at_zero_grows_as_a_float_one_does(size, optimizer):
    init = nnx.initializers.normal(size)
    model, target = nnx.Linear(16, 8, kernel_init=init, rngs=nnx.Rngs(0)), mlp()(X)
    quantized = quantize_model(model, weight_bits=8)
    ours, floats = (train(own, X, target, optimizer, 200) for own in (quantized, model))
    assert ours < floats + 0.05 < 0.8
    export_quantized(quantized)


@pytest.mark.parametrize("evaluates", [False, True])
def test_a_kernel_that_has_learned_to_be_clipped_is_exported(evaluates):
    model = calibrated(mlp(), input_bits=None)
    model.eval() if evaluates else model.train()
    train(model, X, 0.2 * mlp()(X), optax.adam(3e-2), 100)
    assert max(row.error for row in quantization_report(model).layers) > 0.2
    export_quantized(model)


@pytest.mark.parametrize("middle", [nnx.Dropout, nnx.BatchNorm])
@pytest.mark.parametrize("evaluates", [False, True])
def test_the_quantisers_take_the_models_mode(middle, evaluates):
    model = mlp(middle=lambda rngs: middle(0.5 if middle is nnx.Dropout else 32, rngs=rngs))
    model.eval() if evaluates else model.train()
    quantized = quantize_model(model, weight_bits=8, input_bits=8)
    modes = [own.deterministic for _, own in nnx.iter_modules(quantized) if isinstance(own, LSQ)]
    assert modes == [evaluates] * 4


def test_in_a_model_that_shows_no_mode_only_a_gradient_sets_the_steps():
    quantized = quantize_model(mlp(), weight_bits=8, input_bits=8)
    with refused("has no step yet"):
        np.asarray(call(quantized, np.ones_like(X)))
    explicit = nnx.clone(quantized)
    explicit.train()
    expected = call_and_keep(explicit, X)
    nnx.grad(lambda model: call_and_keep(model, X).sum())(quantized)
    assert_close(call(quantized, X), expected)
    assert_close(jax.jit(jax.vmap(lambda x: quantized(x)))(X), expected)
    weights_alone = quantize_model(mlp(), weight_bits=8)
    call_and_keep(weights_alone, X)
    nnx.update(weights_alone, nnx.state(mlp(1)))
    assert error(call(weights_alone, X), mlp(1)(X)) < 0.02


def exported(model, x):
    graph, state = nnx.split(model)
    function = jax.jit(lambda state, x: nnx.merge(graph, state)(x))
    return jax.export.export(function, disabled_checks=jax_ops.export_checks())(state, x).call(
        state, x
    )


def on_shards(model, x):
    specs = {"in_specs": (jax.P(), jax.P("a")), "out_specs": jax.P("a")}
    return jax.jit(jax.shard_map(call, mesh=mesh_of("Auto"), **specs))(model, x)


def explicitly_sharded(model, x):
    with jax.set_mesh(mesh_of("Explicit")):
        return call(model, jax.device_put(x, jax.P("a")))


WAYS = {
    "eager": lambda model, x: model(x),
    "jit": call,
    "closure": lambda model, x: jax.jit(lambda x: model(x))(x),
    "vmap": jax.vmap(call, (None, 0)),
    "scan": lambda model, x: jax.lax.map(lambda row: call(model, row), x),
    "grad": lambda model, x: jax.vjp(call, model, x)[0],
    "export": exported,
    "shard_map": on_shards,
    "explicit": explicitly_sharded,
}


@pytest.mark.parametrize("way", WAYS)
def test_evaluation_without_an_inputs_step_is_an_error_that_names_the_layer(way):
    model = quantize_model(mlp(), weight_bits=8, input_bits=8, skip="layers.0")
    model.eval()
    with refused(r"LSQ: the input of the layer 'layers.2' has no step yet.*`calibrate"):
        np.asarray(WAYS[way](model, X))
    calibrate(model, [X])
    assert error(np.asarray(WAYS[way](model, X)), mlp()(X)) < 0.03


def test_calibrate_names_the_loss_of_a_model_in_a_failed_call():
    (model := quantize_model(mlp(width=128), weight_bits=8, input_bits=8)).eval()
    with refused("has no step yet"):
        np.asarray(call_and_keep(model, np.tile(X, 8)))
    with pytest.raises(ValueError, match=r"^calibrate: `nnx.jit` has replaced the model's arrays"):
        calibrate(model, [np.tile(X, 8)])


def test_a_model_that_a_program_closes_over_exports_without_a_check():
    (model := calibrated(mlp(), implementation="xla")).eval()
    assert kernel_calls(jax.export.export(jax.jit(lambda x: model(x)))(X).mlir_module()) == []


def test_an_expert_that_saw_only_zeros_takes_zeros_and_nothing_else():
    make = nnx.vmap(lambda key: nnx.Linear(16, 4, rngs=nnx.Rngs(key)))
    plain, run = make(jax.random.split(jax.random.key(0), 2)), nnx.vmap(lambda one, x: one(x))
    experts, routed = quantize_model(plain, weight_bits=8, input_bits=8), np.stack([X, 0 * X])
    calibrate(experts, [routed], call=run)
    experts.eval()
    assert_close(run(experts, routed), run(plain, routed), 0.03)
    with refused("has seen only zeros"):
        np.asarray(run(experts, routed[::-1]))


@pytest.mark.parametrize("input_bits", [None, 3])
def test_trained_parameters_without_their_statistics_are_an_error(input_bits):
    trained = calibrated(mlp(), weight_bits=3, input_bits=input_bits)
    train(trained, X, mlp()(X), optax.adam(1e-2), 2)
    restored = quantize_model(mlp(1), weight_bits=3, input_bits=input_bits)
    nnx.update(restored, nnx.state(trained, nnx.Param))
    restored.eval()
    with refused("has a trained step without its first value"):
        np.asarray(call(restored, X))
    for way_out in (export_quantized, quantization_report):
        with refused(r"'layers.0' has a trained step without its first value"):
            way_out(restored)


def test_in_linen_a_kernel_takes_its_own_step_and_an_input_does_not():
    class Model(nn.Module):
        input_bits: int | None

        @nn.compact
        def __call__(self, x):
            return linen.QuantDense(3, weight_bits=8, input_bits=self.input_bits)(x)

    variables = Model(8).init(jax.random.key(0), X)
    expected = X @ variables["params"]["Dense_0"]["kernel"]
    assert_close(jax.jit(Model(None).apply)(variables, X), expected, 0.02)
    with refused("LSQ: 'Dense_0/input_quantizer' has no step yet"):
        np.asarray(jax.jit(Model(8).apply)(variables, X))


def test_a_moving_average_that_began_before_the_steps_were_set_has_them_in_full():
    model = quantize_model(mlp(), weight_bits=8, input_bits=8)
    model.eval()
    average = nnx.clone(model)
    calibrate(model, [X])
    nnx.update(average, optax.incremental_update(nnx.state(model), nnx.state(average), 0.01))
    assert_close(call(average, X), call(model, X), 0.01)


@pytest.mark.parametrize(
    ("bits", "factor", "steps"), [(8, 1.3, 0), (8, 0.02, 0), (4, 2, 0), (2, 4, 0), (8, 2, 3)]
)
def test_export_refuses_steps_that_were_set_for_other_weights(bits, factor, steps):
    model = calibrated(mlp(width=80), np.tile(X, 5), weight_bits=bits, input_bits=None)
    if steps:
        train(model, np.tile(X, 5), 1.0, optax.adam(1e-3), steps)
    export_quantized(model)
    model.layers[2].kernel[...] *= factor
    with pytest.raises(
        ValueError, match=r"^export_quantized: the layer 'layers.2' must have steps"
    ):
        export_quantized(model)
    calibrate(model, [], overwrite=True)
    assert_equal(export_quantized(model)["layers.2"]["codes"].min(), -(2 ** (bits - 1)))


@pytest.mark.parametrize("evaluates", [False, True])
def test_export_refuses_weights_that_were_loaded_after_fine_tuning(evaluates):
    model = calibrated(mlp(), input_bits=None)
    model.eval() if evaluates else model.train()
    train(model, X, 1.0, optax.adam(1e-3), 3)
    model.layers[0].kernel[...] *= 2
    with pytest.raises(ValueError, match="run `calibrate` with overwrite=True"):
        export_quantized(model)


def test_export_refuses_one_new_row_in_a_large_table():
    table = quantize_model(nnx.Embed(20_000, 8, rngs=nnx.Rngs(0)), weight_bits=8)
    calibrate(table, [])
    table.embedding[...] = table.embedding[...].at[7].multiply(2)
    with pytest.raises(ValueError, match="must have steps that fit its weights"):
        export_quantized(table)


@pytest.mark.parametrize("check_vma", [True, False])
def test_sharded_experts_of_which_one_lacks_a_step(check_vma):
    """One shard alone must not enter the check, where it would wait for the others."""
    plain = nnx.vmap(lambda key: nnx.Linear(16, 4, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 4)
    )
    plain.kernel[...] = plain.kernel[...].at[1, :, 2].set(0)
    experts, routed = quantize_model(plain, weight_bits=8, input_bits=8), np.stack([X, X, X, 0 * X])
    calibrate(experts, [routed], call=nnx.vmap(lambda one, x: one(x)))
    experts.eval()
    specs = {"in_specs": jax.P("a"), "out_specs": jax.P("a"), "check_vma": check_vma}
    run = jax.jit(jax.shard_map(jax.vmap(call), mesh=mesh_of("Auto"), **specs))
    assert_close(run(experts, routed), jax.vmap(call)(plain, routed), 0.03)
    with refused("has seen only zeros"):
        np.asarray(run(experts, routed[::-1]))


@pytest.mark.parametrize(("bits", "method"), [(8, "lsq"), (2, "minmax"), (12, "lsq")])
def test_export_takes_the_steps_of_any_method(bits, method):
    model = quantize_model(mlp(), weight_bits=bits)
    calibrate(model, [], method=method)
    assert_equal(export_quantized(model)["layers.0"]["step"], model.layers[0].weight_quantizer.step)


def test_a_tied_embedding_keeps_the_predictions_at_four_bits():
    """As in a language model, two features of the last state are far larger than the rest."""

    class Tied(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(200, 64, rngs=nnx.Rngs(0))
            self.embed.embedding[...] = self.embed.embedding[...].at[:, :2].set(-0.3)

        def __call__(self, tokens):
            state = 8 * self.embed(tokens) + 100 * (jnp.arange(64) < 2)
            return nnx.log_softmax(self.embed.attend(state))

    tokens = np.arange(200)
    right, found = call(Tied(), tokens), call(quantize_model(Tied(), weight_bits=4), tokens)
    assert (np.exp(right) * (right - found)).sum(1).mean() < 0.02
