"""The pass inside and outside JAX's transformations."""

import contextlib
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops import fuse
from tests.support.arrays import assert_close, normal
from tests.support.fusing import (
    assert_all_close,
    assert_same_when_fused,
    convolve,
    counts_of,
    with_gradients,
)
from tests.support.kernels import kernel_calls, own_kernels
from tests.support.sharding import collectives, mesh_of

COUNTS = {"batch_norm": 1, "conv": 1, "max_pool": 1, "norm_conv": 1}


def normalised(x, axes):
    return (x - x.mean(axes, keepdims=True)) * jax.lax.rsqrt(x.var(axes, keepdims=True) + 1e-3)


def model(x, kernel):
    """One match of each kind that has its own kernels. It keeps the shape."""
    y = jax.nn.relu(normalised(convolve(x, kernel), (0, 1, 2)) + x)
    y = convolve(jax.nn.silu(normalised(y, (1, 2, 3))), kernel)
    return jax.lax.reduce_window(y, -np.inf, jax.lax.max, (1, 2, 2, 1), (1,) * 4, "SAME")


@pytest.fixture
def arrays(rng):
    return normal(rng, (4, 4, 4, 4)), normal(rng, (3, 3, 4, 4)) / 6


INSIDE = {
    "jit": lambda f: jax.jit(jax.jit(f)),
    "scan": lambda f: (
        lambda x, k: jax.lax.scan(lambda x, k: (f(x, k), x.sum()), x, jnp.stack([k, -k]))
    ),
    "cond": lambda f: lambda x, k: jax.lax.cond(x.sum() < 1e9, f, lambda x, k: x, x, k),
    "remat": lambda f: jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable),
    "scan-of-remat": lambda f: (
        lambda x, k: jax.lax.fori_loop(0, 2, jax.checkpoint(lambda _, x: f(x, k)), x)
    ),
}


@pytest.mark.parametrize("wrap", INSIDE.values(), ids=INSIDE)
def test_it_reaches_into_bodies(wrap, arrays):
    assert counts_of(wrap(model), *arrays) == COUNTS
    assert "norm_conv_forward" in own_kernels(jax.jit(fuse(wrap(model))).lower(*arrays).as_text())
    assert_same_when_fused(wrap(model), *arrays, tolerance=1e-4)


def test_it_reaches_into_a_while_loop(arrays):
    def loop(x, kernel):
        return jax.lax.while_loop(
            lambda s: s[0] < 2, lambda s: (s[0] + 1, model(s[1], kernel)), (0, x)
        )

    assert counts_of(loop, *arrays) == COUNTS
    assert_close(jax.jit(fuse(loop))(*arrays)[1], jax.jit(loop)(*arrays)[1], 1e-4)


def _tangent(f):
    return lambda *args: jax.jvp(f, args, jax.tree.map(jnp.cos, args))


def _energy(f):
    return jax.grad(lambda *args: jnp.sin(f(*args)).sum(), (0, 1))


OUTSIDE = {
    "vmap": lambda f: lambda x, k: with_gradients(jax.vmap(f, (None, 0)))(x, jnp.stack([k, -k])),
    "per-example-gradients": lambda f: lambda x, k: jax.vmap(_energy(f), (0, None))(x[:, None], k),
    "remat": lambda f: with_gradients(jax.checkpoint(f)),
    "scan": lambda f: with_gradients(INSIDE["scan"](f)),
    "forward-mode": _tangent,
    "second-derivative": lambda f: _tangent(_energy(f)),
    "twice": lambda f: f if f is model else fuse(f),
}


@pytest.mark.parametrize("wrap", OUTSIDE.values(), ids=OUTSIDE)
@pytest.mark.one_in(2)
def test_a_fused_function_is_transformed(wrap, arrays):
    assert_all_close(*(jax.jit(wrap(f))(*arrays) for f in (fuse(model), model)), 1e-4)


def test_members_that_share_their_input_share_its_statistics(arrays):
    def layer(x, scale):
        return normalised(x, (0, 1, 2)) * scale, x.mean((0, 1, 2))

    def by_hand(x, scale):
        mean = x.mean((0, 1, 2))
        return (x - mean) * jax.lax.rsqrt(x.var((0, 1, 2)) + 1e-3) * scale, mean

    x, scales = arrays[0], arrays[1][0, 0]
    assert counts_of(by_hand, x, scales[0]) == {"batch_norm": 1}
    members = (jax.vmap(f, (None, 0), (0, None)) for f in (fuse(by_hand), layer))
    assert_all_close(*(jax.jit(with_gradients(f))(x, scales) for f in members))


def test_outside_grad_it_is_right_too(arrays):
    gradient = _energy(model)
    assert_all_close(*(jax.jit(f)(*arrays) for f in (fuse(gradient), gradient)), 1e-4)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_batch_is_not_gathered(kind, arrays):
    expected = jax.jit(_energy(model))(*arrays)
    with jax.set_mesh(mesh_of(kind)):
        placed = jax.device_put(arrays, (jax.P("a"), jax.P()))
        assert counts_of(model, *placed) == COUNTS
        compiled = jax.jit(_energy(fuse(model))).lower(*placed).compile()
        found = compiled(*placed)
    assert_all_close(*jax.device_get((found, expected)), 1e-4)
    assert set(collectives(compiled)) == {"all-reduce"}


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_features_keep_their_sharding(kind, arrays):
    def layer(x, kernel):
        return jax.nn.relu(convolve(x, kernel, out_sharding=spec if kind == "Explicit" else None))

    spec, expected = jax.P(None, None, None, "a"), jax.nn.relu(convolve(*arrays))
    with jax.set_mesh(mesh_of(kind)):
        placed = jax.device_put(arrays, (jax.P(), spec))
        found = jax.jit(fuse(layer))(*placed)
        assert jax.typeof(found) == jax.typeof(jax.jit(layer)(*placed))
    assert_close(found, expected)


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_with_shard_map(where, arrays):
    mapped = functools.partial(
        jax.shard_map, mesh=mesh_of("Auto"), in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a")
    )
    fused = mapped(fuse(model)) if where == "inside" else fuse(mapped(model))
    assert "window_max_forward" in own_kernels(jax.jit(fused).lower(*arrays).as_text())
    assert_all_close(*(jax.jit(_energy(f))(*arrays) for f in (fused, mapped(model))), 1e-4)


def test_a_jit_with_shardings_keeps_them(arrays):
    whole = jax.NamedSharding(mesh_of("Auto"), jax.P(None, "a"))
    inner = jax.jit(convolve, out_shardings=whole)
    assert counts_of(inner, *arrays) == {"conv": 1}
    found = fuse(inner)(*arrays)
    assert found.sharding == whole
    assert_close(found, convolve(*arrays))


@pytest.mark.cuda_module
def test_it_is_exported(arrays):
    export = functools.partial(jax.export.export, disabled_checks=jax_ops.export_checks())
    stored = export(jax.jit(fuse(model)), platforms=["cpu", "cuda"])(*arrays).serialize()
    assert_close(jax.export.deserialize(stored).call(*arrays), model(*arrays), 1e-4)


def test_a_symbolic_batch_stays_with_xla(arrays):
    x, kernel = arrays
    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 4, 4"), x.dtype)
    assert_close(
        jax.export.export(jax.jit(fuse(model)))(images, kernel).call(x[:3], kernel),
        model(x[:3], kernel),
    )


def test_a_static_arrays_mean_may_meet_a_symbolic_batch(arrays):
    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 4, 4"), np.float32)
    assert jax.eval_shape(fuse(lambda x, k: x * k.mean()), images, arrays[1]) == images


@pytest.mark.parametrize("linear_in", [0, 1])
def test_a_fused_convolution_is_transposed(linear_in, arrays):
    def transposed(layer):
        def linear(own):
            return layer(own, arrays[1]) if linear_in == 0 else layer(arrays[0], own)

        return jax.vmap(jax.linear_transpose(linear, arrays[linear_in]))(arrays[0][None])

    def layer(x, kernel):
        return 2 * convolve(x, kernel)

    assert_all_close(transposed(fuse(layer)), transposed(layer))


def test_a_solver_takes_a_fused_operator(arrays):
    x, kernel = arrays
    operator = fuse(lambda x: convolve(x, kernel) + 5 * x)
    assert_close(jax.scipy.sparse.linalg.bicgstab(operator, operator(x))[0], x, 1e-4)


@pytest.mark.cuda_module
def test_on_a_gpu_only_the_norms_are_ours(arrays):
    traced = jax.jit(_energy(fuse(model))).trace(*arrays)
    called = own_kernels(traced.lower(lowering_platforms=("cuda",)).as_text())
    assert {name.partition("_norm_")[0] for name in called} == {"batch", "group"}
    assert kernel_calls(traced.lower(lowering_platforms=("tpu",)).as_text()) == []


def test_effects_keep_their_order_and_their_values(arrays):
    def run(wrap):
        seen, total = [], jax.new_ref(jnp.zeros(4))

        def layer(x, kernel):
            y = convolve(x, kernel)
            mean = y.mean((0, 1, 2))
            jax.debug.callback(seen.append, mean, ordered=True)
            total[...] += mean
            z = (y - mean) * jax.lax.rsqrt(y.var((0, 1, 2)) + 1e-3) * total[...]
            total[...] *= 2
            jax.debug.callback(seen.append, z, ordered=True)
            return z

        assert counts_of(layer, *arrays) == {"batch_norm": 1, "conv": 1}
        result = jax.jit(wrap(layer))(*arrays)
        jax.effects_barrier()
        return result, seen, total[...]

    assert_all_close(run(fuse), run(lambda f: f))


def test_pythons_own_values_pass_through(arrays):
    def layer(x, name, *, kernel, flip):
        return {"name": name, "none": None, "x": x, "y": convolve(x, -kernel if flip else kernel)}

    x, kernel = arrays
    found = fuse(layer)(x, "first", kernel=kernel, flip=True)
    assert (found["name"], found["none"], fuse(layer).__name__) == ("first", None, "layer")
    assert found["x"] is x
    assert_close(found["y"], -convolve(x, kernel))


def test_constant_results_are_arrays():
    def constants():
        return jnp.array([1.0, 2.0]), jnp.asarray(1.0), jnp.zeros(()), jax.random.key(0)

    for found, expected in zip(fuse(constants)(), constants(), strict=True):
        assert type(found) is type(expected) and jax.typeof(found) == jax.typeof(expected)


def test_the_report_leaves_numpys_integers_static(arrays):
    def layer(x, kernel, shape):
        return convolve(x, kernel).reshape(shape)

    assert counts_of(layer, *arrays, np.array([4, -1])) == {"conv": 1}


def test_scopes_stay_for_the_profiler(arrays):
    def layer(x, kernel):
        with jax.named_scope("outer"):
            return jax.jit(jax.named_scope("inner")(lambda x: jnp.tanh(convolve(x, kernel))))(x)

    last = jax.make_jaxpr(fuse(layer))(*arrays).eqns[-1]
    assert (last.primitive.name, str(last.source_info.name_stack)) == ("tanh", "outer/inner")


@pytest.mark.parametrize("function", [fuse, jax_ops.fusion_report])
def test_what_is_no_function_is_refused(function):
    with pytest.raises(TypeError, match="f must be a function, got dict"):
        function({})


@contextlib.contextmanager
def counting_calls(counts):
    sys.setprofile(
        lambda frame, *_: counts.append(1) if "_fuse" in frame.f_code.co_filename else None
    )
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(
    "layer",
    [model, lambda x, _: normalised(x, (0, 1, 2)), lambda x, _: normalised(x, (3,)) + x],
    ids=["blocks", "bare-batch-norms", "layer-norms"],
)
def test_its_work_grows_no_faster_than_the_model(layer, arrays):
    def work(depth):
        with counting_calls(counts := []):
            jax.eval_shape(
                fuse(lambda x, kernel: functools.reduce(layer, [kernel] * depth, x)), *arrays
            )
        return len(counts)

    assert work(12) < 2.2 * work(6)
