import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.harness import heap
from jax_ops import dropout_mask, export_checks, resblock, resblock_params_from_torch
from tests.ops.test_group_norm import reference as group_norm
from tests.support.contract import Case, Contract
from tests.support.helpers import (
    DATA,
    assert_close,
    assert_equal,
    f64,
    load,
    normal,
    own_kernels,
    recorded,
    run_function,
    value_and_vjp,
    wide,
)
from tests.support.sharding import Layout, mesh_of

PASSES = "forward", "recompute", "backward"
NORM, NORM_WITH_DROPOUT = (
    [f"group_norm_{infix}{name}" for name in PASSES] for infix in ("", "dropout_")
)
FUSED = ("norm_conv_forward", "norm_conv_backward") * 2


def convolution(x, layer):
    kernel, (_, height, width, _) = layer["kernel"], x.shape
    top, left = ((n - 1) // 2 for n in kernel.shape[:2])
    padded = np.pad(x, ((0, 0), (top, kernel.shape[0]), (left, kernel.shape[1]), (0, 0)))
    taps = {
        (i, j): np.s_[:, i : i + height, j : j + width] for i, j in np.ndindex(kernel.shape[:2])
    }

    def vjp(dy):
        dpadded, dkernel = np.zeros_like(padded), np.zeros_like(kernel)
        for tap, window in taps.items():
            dpadded[window] += dy @ kernel[tap].T
            dkernel[tap] = np.einsum("nhwi,nhwo->io", padded[window], dy)
        return dpadded[taps[top, left]], {"kernel": dkernel, "bias": dy.sum((0, 1, 2))}

    return sum(padded[window] @ kernel[tap] for tap, window in taps.items()) + layer["bias"], vjp


def reference(x, params, temb, num_groups, kept=1.0):
    """`kept` is dropout's mask, times its factor."""
    x, params, temb = jax.tree.map(f64, (x, params, temb))
    a1, back_norm1 = group_norm(x, **params["norm1"], num_groups=num_groups)
    hidden, back_conv1 = convolution(a1, params["conv1"])
    if temb is not None:
        sigmoid = 1 / (1 + np.exp(-temb))
        projection = params["time_emb_proj"]
        hidden += ((temb * sigmoid) @ projection["kernel"] + projection["bias"])[:, None, None]
    a2, back_norm2 = group_norm(hidden, **params["norm2"], num_groups=num_groups)
    y, back_conv2 = convolution(a2 * kept, params["conv2"])
    skip, back_skip = x, None
    if "conv_shortcut" in params:
        skip, back_skip = convolution(x, params["conv_shortcut"])

    def vjp(dy):
        grads, dskip, dtemb = {}, dy, None
        da2, grads["conv2"] = back_conv2(dy)
        dhidden, *norm2 = back_norm2(da2 * kept)
        da1, grads["conv1"] = back_conv1(dhidden)
        dx, *norm1 = back_norm1(da1)
        for name, (dscale, dbias) in (("norm1", norm1), ("norm2", norm2)):
            grads[name] = {"scale": dscale, "bias": dbias}
        if back_skip:
            dskip, grads["conv_shortcut"] = back_skip(dy)
        if temb is not None:
            dshift = dhidden.sum((1, 2))
            grads["time_emb_proj"] = {"kernel": (temb * sigmoid).T @ dshift, "bias": dshift.sum(0)}
            dtemb = dshift @ projection["kernel"].T * sigmoid * (1 + temb * (1 - sigmoid))
        return dx + dskip, grads, dtemb

    return y + skip, vjp


def param_shapes(first, last, features=None, side=3):
    weights = {"norm1": (first,), "norm2": (last,)}
    weights |= {"conv1": (side, side, first, last), "conv2": (side, side, last, last)}
    weights |= {"conv_shortcut": (1, 1, first, last)} if first != last else {}
    weights |= {"time_emb_proj": (features, last)} if features else {}
    typed = functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)
    return {
        layer: {"scale" if len(shape) == 1 else "kernel": typed(shape), "bias": typed(shape[-1:])}
        for layer, shape in weights.items()
    }


def make_case(shape, last, features=None, num_groups=2, side=3, rate=0.0, exact=False):
    """The parameters travel as one vector, so that vmap's subsets stay few. A key comes last."""
    leaves, structure = jax.tree.flatten(param_shapes(shape[3], last, features, side))
    ends = np.cumsum([leaf.size for leaf in leaves])

    def unpack(vector):
        parts = zip(leaves, ends, strict=True)
        return structure.unflatten(vector[end - p.size : end].reshape(p.shape) for p, end in parts)

    def split(gradient):
        return np.split(gradient, ends[:-1], axis=-1)

    def make(rng, dtype):
        parts = [normal(rng, p.size, wide(dtype)) / math.sqrt(p.size / p.shape[-1]) for p in leaves]
        temb = [normal(rng, (shape[0], features), dtype)] if features else []
        key = [rng.integers(2**32, size=2, dtype=np.uint32)] if rate else []
        return normal(rng, shape, dtype), np.concatenate(parts), *temb, *key

    def op(x, vector, *rest, implementation):
        # By default a GPU would use TF32, and the CPU uses Winograd's algorithm.
        precision = "highest" if exact or jax.default_backend() == "gpu" else None
        options = {"epsilon": 1e-5, "num_groups": num_groups, "precision": precision}
        options |= {"dropout_rate": rate, "key": rest[-1]} if rate else {}
        temb = rest[0] if features else None
        return resblock(x, unpack(vector), temb, **options, implementation=implementation)

    def in_float64(x, vector, *rest):
        kept = 1.0
        if rate:
            mask = dropout_mask(rest[-1], (*shape[:3], last), rate, implementation="xla")
            kept = f64(mask) / (1 - rate)
        y, vjp = reference(x, unpack(vector), rest[0] if features else None, num_groups, kept)

        def packed(dy):
            dx, grads, dtemb = vjp(dy)
            dvector = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(grads)])
            return (dx, dvector, dtemb)[: 2 + bool(features)]

        return y, packed

    # That operand only delays the call, and is not read.
    delay = {(4, change) for change in (-3, -2, -1, "rank", "dtype")}
    free = {"group_norm_recompute": delay, "group_norm_dropout_recompute": delay}
    kernels = *NORM, *(NORM_WITH_DROPOUT if rate else NORM)
    fused = FUSED if side == 3 and not exact else ()
    differentiable = (0, 1, 2)[: 2 + bool(features)]
    # In half precision, each way, four activations and two kernels are rounded.
    return Case(op, make, in_float64, differentiable, kernels, 1, 12, free, {1: split}, fused)


def make_block(rng, batch, _):
    params = jax.tree.map(lambda p: normal(rng, p.shape) / 3, param_shapes(6, 10, 4))
    return normal(rng, (batch, 4, 5, 6)), params, normal(rng, (batch, 4))


def block_with_dropout(x, params, temb, implementation, precision=None):
    options = {"epsilon": 1e-5, "num_groups": 2, "dropout_rate": 0.3, "key": np.uint32([1, 2])}
    precision = "highest" if jax.default_backend() == "gpu" else precision
    return resblock(x, params, temb, **options, precision=precision, implementation=implementation)


class TestContract(Contract):
    cases = {
        "unet": make_case((4, 4, 5, 6), 10, features=3),
        "dropout": make_case((4, 3, 5, 6), 6, rate=0.25),
    }
    edges = {
        "vae": make_case((1, 9, 7, 34), 34),
        "highest": make_case((2, 4, 5, 6), 10, features=3, exact=True),
        # Wider than a slice of channels, with a short last slice, and longer than a strip.
        "slices": make_case((2, 5, 37, 70), 134, rate=0.5),
        "many-tiles": make_case((3, 42, 41, 4), 6, rate=0.1),
        "highest-dropout": make_case((3, 7, 9, 4), 22, rate=0.4, exact=True),
        "highest-dropout-aligned": make_case((2, 30, 40, 4), 32, rate=0.4, exact=True),
        "no-rows": make_case((2, 0, 4, 6), 6),
        "even-kernel": make_case((2, 4, 4, 6), 4, side=2),
        "one-pixel": make_case((2, 1, 1, 24), 24, features=5),
        "no-samples": make_case((0, 4, 4, 6), 6, features=5),
    }
    layouts = {
        "batch": Layout(block_with_dropout, make_block, "i,,i->i", shared_gradients=12, local=True),
        "highest": Layout(
            functools.partial(block_with_dropout, precision="highest"),
            make_block,
            "i,,i->i",
            shared_gradients=12,
            local=True,
        ),
    }
    larges = {
        "unet": make_case((2, 32, 32, 320), 640, features=1280, num_groups=32),
        "dropout": make_case((16, 32, 32, 128), 128, num_groups=32, rate=0.1),
    }


def state_dict(data, kind="param", prefix=""):
    return {prefix + k.split(":")[1]: v for k, v in data.items() if k.startswith(f"{kind}:")}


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


def stack_of_blocks(x, blocks):
    for params in blocks:
        x = resblock(x, params, epsilon=1e-6)
    return jnp.square(x).sum()


@pytest.mark.parametrize("last", [256, 128])
@pytest.mark.transformation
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
def test_four_blocks_train_in_ten_inputs():
    """In a real run, so that the kernels' own memory counts. The gradients themselves do not."""
    if jax.default_backend() != "cpu":
        pytest.skip("cuDNN's workspace would count; the benchmark reports it")
    peak = run_function(print_peak_of_four_blocks, default_flags=True, MALLOC_ARENA_MAX="1")
    if np.isnan(inputs := float(peak)):
        pytest.skip("this system does not tell the peak of resident memory")
    assert 7 < inputs <= 10


@pytest.mark.transformation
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
def test_an_ensemble_with_sharded_kernels(kind, side, implementation, rng):
    case = make_case((2, 6, 6, 4), 8, side=side)
    inputs, expected = case.batch(rng, [0, 1], size=4)
    run = jax.jit(jax.vmap(case.with_gradients(case.function(implementation))))
    with jax.set_mesh(mesh_of(kind)):
        case.check(run(*jax.device_put(inputs, jax.P("a"))), expected, inputs)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.transformation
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


class Tensor:
    """Like a torch parameter, it converts only once it is detached and, in bfloat16, widened."""

    def __init__(self, array, detached=False):
        self.array, self.detached, self.dtype = array, detached, f"torch.{array.dtype}"

    def detach(self):
        return Tensor(self.array, True)

    def cpu(self):
        return self

    def float(self):
        return Tensor(self.array.astype(np.float32), self.detached)

    def __array__(self, dtype=None, copy=None):
        assert self.detached and self.array.dtype != jnp.bfloat16
        return self.array


@pytest.mark.parametrize("prefix", ["up.resnets.1", "up.resnets.1."])
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_loading_tensors_out_of_a_larger_model(prefix, name):
    data = load(DATA / "resblock" / "unet.npz")
    arrays = state_dict(data, prefix="up.resnets.1.") | state_dict(data, "grad", "up.resnets.10.")
    found = resblock_params_from_torch(
        {k: Tensor(v.astype(name)) for k, v in arrays.items()}, prefix
    )
    assert found["conv1"]["kernel"].dtype == name
    assert_equal(
        found["conv1"]["kernel"][2, 0], data["param:conv1.weight"][..., 2, 0].T.astype(name)
    )
    expected = jax.tree.map(lambda a: a.astype(name), resblock_params_from_torch(state_dict(data)))
    jax.tree.map(assert_equal, found, expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b.norm2.bias": None}, ValueError, "missing: b.norm2.bias$"),
        ({"b.conv_shortcut.weight": None}, ValueError, "missing: b.conv_shortcut.weight$"),
        ({"b.norm1.running_mean": 0.0}, ValueError, "left over: b.norm1.running_mean$"),
        ({"b.gamma": 0.0}, ValueError, "left over: b.gamma$"),
        ({"b.conv2.weight": np.ones((3, 3))}, ValueError, r"b.conv2.weight must .*got \(3, 3\)"),
        ({"b.conv1.bias": np.ones(1)}, ValueError, r"b.conv1.bias must have shape .*got \(1,\)"),
        ({"b.norm1.weight": np.ones(3)}, ValueError, r"beside b.norm1.weight \(3,\)"),
        ({"b.conv1.weight": np.ones((4, 16, 0, 3))}, ValueError, "b.conv1.weight must not be"),
        ({"b.norm1.weight": np.ones(3, int)}, TypeError, "b.norm1.weight must have dtype"),
    ],
)
def test_a_bad_state_dict(changes, error, message):
    entries = state_dict(load(DATA / "resblock" / "unet.npz"), prefix="b.") | changes
    with pytest.raises(error, match=f"^resblock_params_from_torch: .*{message}"):
        resblock_params_from_torch({k: v for k, v in entries.items() if v is not None}, "b")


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
