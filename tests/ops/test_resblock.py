"""The residual block: its recorded vectors, its memory and its sharding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.harness import heap
from jax_ops import export_checks, resblock, resblock_params_from_torch
from tests.support.arrays import assert_close, assert_equal, f64, normal, value_and_vjp
from tests.support.data import DATA, load, recorded, state_dict
from tests.support.kernels import own_kernels
from tests.support.ops.resblock import (
    FUSED,
    block_with_dropout,
    make_block,
    make_case,
    param_shapes,
    reference,
    stack_of_blocks,
)
from tests.support.processes import run_function
from tests.support.sharding import mesh_of


@pytest.mark.numerics
@pytest.mark.parametrize(**recorded("resblock"))
@pytest.mark.parametrize("precision", [None, "highest"])
def test_recorded_vectors(path, precision, implementation):
    if precision is None and jax.default_backend() == "gpu":
        pytest.skip("TF32 is not meant to reach this tolerance")
    data = load(path)
    x, dy, y, dx = (np.moveaxis(data[key], 1, -1) for key in ("x", "grad_out", "out", "grad_x"))
    params, grads = (resblock_params_from_torch(state_dict(data, k)) for k in ("param", "grad"))
    options = {key: data[key] for key in ("num_groups", "epsilon")}
    op = functools.partial(resblock, **options, precision=precision, implementation=implementation)
    found, vjp = jax.vjp(op, x, params, data.get("temb"))
    check = functools.partial(assert_close, tolerance=2e-5)
    jax.tree.map(check, (found, *vjp(dy)), (y, dx, grads, data.get("grad_temb")))


@pytest.mark.parametrize("last", [256, 128])
@pytest.mark.transformation
@pytest.mark.usefixtures("quick_compiles")
def test_a_block_saves_two_activations_and_repeats_no_convolution(last):
    x, params = jax.ShapeDtypeStruct((1, 256, 256, 256), np.float32), param_shapes(256, last)
    op = functools.partial(resblock, epsilon=1e-6)
    saved = jax.eval_shape(lambda *args: jax.vjp(op, *args)[1], x, params)
    assert sum(leaf.size for leaf in jax.tree.leaves(saved)) <= (1.1 + last / 256) * x.size
    step = jax.jit(jax.value_and_grad(stack_of_blocks, (0, 1))).trace(x, [params])
    assert step.lower(lowering_platforms=("tpu",)).as_text().count("stablehlo.convolution") == 6
    on_the_cpu = step.lower(lowering_platforms=("cpu",)).as_text()
    assert own_kernels(on_the_cpu) == sorted(FUSED) and "stablehlo.convolution" not in on_the_cpu


def print_peak_of_four_blocks():
    x = jnp.ones((1, 192, 192, 256))
    blocks = jax.tree.map(lambda p: jnp.full(p.shape, 0.01), [param_shapes(256, 256)] * 4)
    step = jax.jit(jax.grad(stack_of_blocks, (0, 1))).lower(x, blocks).compile()
    peak = heap.peak_bytes(lambda: jax.block_until_ready(step(x, blocks)))
    results = step.memory_analysis().output_size_in_bytes
    print("nan" if peak is None else (peak - results) / x.nbytes)


@pytest.mark.transformation
@pytest.mark.usefixtures("quick_compiles")
def test_four_blocks_train_in_ten_inputs():
    """In a real run, so that the kernels' own memory counts. The gradients themselves do not."""
    if jax.default_backend() != "cpu":
        pytest.skip("cuDNN's workspace would count; the benchmark reports it")
    peak = run_function(print_peak_of_four_blocks, default_flags=True, MALLOC_ARENA_MAX="1")
    if np.isnan(inputs := float(peak)):
        pytest.skip("this system does not tell the peak of resident memory")
    assert 7 < inputs <= 10


@pytest.mark.transformation
@pytest.mark.usefixtures("quick_compiles")
def test_second_derivatives_through_the_fused_kernels(rng):
    """The contract takes them in float64, which has the direct form."""
    point, direction = (make_block(rng, 2, None) for _ in range(2))

    def product(implementation):
        loss = lambda args: jnp.sin(block_with_dropout(*args, implementation)).sum()  # noqa: E731
        return jax.jit(lambda at: jax.jvp(jax.grad(loss), [at], [direction])[1])(point)

    jax.tree.map(functools.partial(assert_close, tolerance=1e-4), product("ffi"), product("xla"))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("side", [1, 3])
@pytest.mark.transformation
@pytest.mark.usefixtures("quick_compiles")
def test_an_ensemble_with_sharded_kernels(kind, side, implementation, rng):
    case = make_case((2, 6, 6, 4), 8, side=side)
    inputs, expected = case.batch(rng, [0, 1], size=4)
    run = jax.jit(jax.vmap(case.with_gradients(case.function(implementation))))
    with jax.set_mesh(mesh_of(kind)):
        case.check(run(*jax.device_put(inputs, jax.P("a"))), expected, inputs)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.transformation
@pytest.mark.usefixtures("quick_compiles")
def test_the_gpus_forms_of_the_convolutions(kind, mapped, rng, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    # No other test has these sizes, so nothing that is traced here is reused.
    case = make_case((4, 5, 7 + mapped, 4), 8)
    op = case.function("ffi")
    (dy, x, *rest), expected = case.batch(rng, [0], size=4) if mapped else case.sample(rng)
    if mapped:
        op, expected = jax.vmap(op, (0, *[None] * len(rest))), case.summed(expected, [0])
    with jax.set_mesh(mesh_of(kind)):
        found = jax.jit(case.with_gradients(op))(*jax.device_put((dy, x), jax.P("a")), *rest)
    case.check(found, expected, (dy, x, *rest))


@pytest.mark.parametrize(
    ("side", "specs", "exported"),
    [
        (3, (jax.P(None, "a"), jax.P()), False),
        (2, (jax.P(None, None, "a"), jax.P(None, None, None, "b")), False),
        (3, (jax.P(None, "a"), jax.P()), True),
    ],
    ids=["rows", "columns-and-channels", "exported-for-one-device"],
)
@pytest.mark.transformation
@pytest.mark.usefixtures("quick_compiles")
def test_a_mesh_that_only_in_shardings_names(side, specs, exported, implementation, rng):
    """XLA miscompiles these convolutions if it is free to shard them."""
    x, dy, kernel = *normal(rng, (2, 2, 2, 6, 4)), normal(rng, (side, side, 4, 4))
    norm = {"scale": np.ones(4, np.float32), "bias": np.zeros(4, np.float32)}

    def params(kernel):
        conv = {"kernel": kernel, "bias": norm["bias"]}
        return {"norm1": norm, "conv1": conv, "norm2": norm, "conv2": conv}

    def step(x, kernel):
        options = {"epsilon": 1e-5, "num_groups": 2, "precision": "highest"}
        op = functools.partial(resblock, **options, implementation=implementation)
        return value_and_vjp(lambda x, kernel: op(x, params(kernel)), dy, x, kernel)

    if exported:
        step = jax.export.export(jax.jit(step), disabled_checks=export_checks())(x, kernel).call
    mesh = mesh_of("Auto", (2, 2), ("a", "b"))
    found = jax.jit(step, in_shardings=[jax.NamedSharding(mesh, spec) for spec in specs])(x, kernel)
    y, vjp = reference(x, params(kernel), None, 2)
    dx, grads, _ = vjp(f64(dy))
    jax.tree.map(assert_close, found, (y, dx, grads["conv1"]["kernel"] + grads["conv2"]["kernel"]))


@pytest.mark.transformation
@pytest.mark.usefixtures("quick_compiles")
def test_forward_mode_over_the_gradient_of_the_last_layer_alone(x64, rng):
    """The inner derivative does not touch the block's first half."""
    x, params, _ = jax.tree.map(f64, make_block(rng, 1, None))

    def product(implementation):
        def loss(last, x):
            options = {"epsilon": 1e-5, "num_groups": 2, "implementation": implementation}
            return (resblock(x, params | {"conv2": last}, **options) ** 2).sum()

        gradient = functools.partial(jax.grad(loss), params["conv2"])
        return jax.jit(lambda x: jax.jvp(gradient, [x], [x**2])[1])(x)

    jax.tree.map(functools.partial(assert_close, tolerance=1e-10), product("ffi"), product("xla"))


def test_a_time_projection_may_go_unused(rng):
    params = resblock_params_from_torch(state_dict(load(DATA / "resblock" / "unet.npz")))
    x = normal(rng, (1, 3, 3, len(params["norm1"]["scale"])))
    op = functools.partial(resblock, x, epsilon=1e-5, num_groups=2)
    assert_equal(op(params), op({k: v for k, v in params.items() if k != "time_emb_proj"}))


PARAMS = jax.tree.map(lambda leaf: np.ones(leaf.shape), param_shapes(4, 6, features=3))


def without(layer):
    return {name: arrays for name, arrays in PARAMS.items() if name != layer}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((5, 5, 4))}, ValueError, r"x must have shape \(N, H, W, C\)"),
        ({"x": np.ones((2, 5, 5, 8))}, ValueError, r"\['norm1'\]\['scale'\] .*\(8,\), got \(4,\)"),
        ({"params": [1]}, TypeError, "params must be a mapping, got list"),
        ({"params": PARAMS | {"norm1": None}}, TypeError, r"\['norm1'\] must be a mapping"),
        ({"params": without("conv1")}, ValueError, r"missing: params\['conv1'\]\['kernel'\]"),
        ({"params": without("conv_shortcut")}, ValueError, r"\['conv2'\].*\(KH, KW, 6, 4\)"),
        ({"params": without("time_emb_proj")}, ValueError, "params must have time_emb_proj"),
        ({"temb": np.ones((1, 3))}, ValueError, r"temb must have shape \(2, 3\).*got \(1, 3\)"),
        ({"dropout_rate": 0.1}, TypeError, "key must be one typed PRNG key.*got None"),
        ({"dropout_rate": 1.5}, ValueError, "dropout_rate must be from 0 to 1, got 1.5"),
        ({"output_scale_factor": 0}, ValueError, "output_scale_factor must be"),
        ({"time_embedding_norm": "ada_group"}, ValueError, "time_embedding_norm must be one of"),
        ({"time_embedding_norm": "scale_shift"}, ValueError, r"\(T, 12\) for time_embedding_norm"),
        ({"time_embedding_norm": "scale_shift", "temb": None}, ValueError, "temb must be given"),
        ({"num_groups": 4}, ValueError, "num_groups must divide the 6 channels, got 4"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"x": np.ones((2, 5, 5, 4)), "params": PARAMS, "temb": np.ones((2, 3))}
    with pytest.raises(error, match=f"^resblock: .*{message}"):
        resblock(**(arguments | {"epsilon": 1e-5, "num_groups": 2} | changes))
