"""Forward mode on the kernels, against the float64 gradients of every op's reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests.support.arrays import assert_close, f64, normal
from tests.support.entry import each
from tests.support.kernels import kernel_calls
from tests.support.sharding import mesh_of

pytestmark = [pytest.mark.usefixtures("quick_compiles"), pytest.mark.transformation]


@each("case", "cases")
def test_every_op_gives_the_transpose_of_its_reference_gradient(case, rng):
    (dy, *args), (y, *gradients) = case.sample(rng)
    point = [args[index] for index in case.differentiable]
    tangents = [normal(rng, array.shape) for array in point]

    def function(*moving):
        given = dict(zip(case.differentiable, moving, strict=True))
        return case.op(*(given.get(i, arg) for i, arg in enumerate(args)), implementation="auto")

    found, change = jax.jit(lambda *both: jax.jvp(function, *both))(point, tangents)
    assert_close(found, y)
    terms = np.concatenate([np.ravel(g * t) for g, t in zip(gradients, tangents, strict=True)])
    assert abs(np.vdot(f64(change), f64(dy)) - terms.sum()) < 1e-5 * np.abs(terms).sum()


def network(implementation):
    """Of `(4, 3, 2)` data, and a vector that all samples share."""

    def run(x, scale):
        x = jax_ops.group_norm_silu(x, scale, scale**2, num_groups=1, implementation=implementation)
        return jax_ops.dropout(np.uint32([1, 2]), x, 0.25, implementation=implementation)

    return run


def push(function):
    return lambda *args: jax.jvp(function, args, jax.tree.map(jnp.cos, args))[1]


def for_each_pair(function):
    def run(x, scale):
        return jax.vmap(function, (0, None))(x.reshape(2, 2, 3, 2), scale)

    return run


def in_scan(function):
    return lambda x, scale: jax.lax.fori_loop(0, 2, lambda _, x: function(x, scale), x)


def in_while_loop(function):
    def run(x, scale):
        def step(state):
            return state[0] + 1, function(state[1], scale)

        return jax.lax.while_loop(lambda state: state[0] < 2, step, (0, x))[1]

    return run


def total(function):
    return lambda *args: jnp.sin(function(*args)).sum()


def linearized_and_transposed(function):
    def run(*args):
        y, linear = jax.linearize(function, *args)
        return linear(*args), jax.linear_transpose(linear, *args)(y)

    return run


TRANSFORMS = {
    "jvp": push,
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "jacfwd of the shared vector": lambda f: jax.jacfwd(f, 1),
    "linearize": linearized_and_transposed,
    "jvp of vmap": lambda f: push(for_each_pair(f)),
    "vmap of jvp": lambda f: for_each_pair(push(f)),
    "jvp of scan": lambda f: push(in_scan(f)),
    "jvp of while_loop": lambda f: push(in_while_loop(f)),
    "jvp of checkpoint": lambda f: push(jax.checkpoint(f)),
    "jvp of jvp": lambda f: push(push(f)),
    "grad of jvp": lambda f: jax.grad(total(push(f)), (0, 1)),
    "grad of jvp of scan": lambda f: jax.grad(total(push(in_scan(f))), (0, 1)),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_with_other_transformations_it_matches_plain_jax(transform, x64, rng):
    args = normal(rng, (4, 3, 2), np.float64), normal(rng, 2, np.float64)
    found, expected = (jax.jit(transform(network(i)))(*args) for i in ("auto", "xla"))
    jax.tree.map(lambda *both: assert_close(*both, 1e-10), found, expected)


@pytest.mark.parametrize("without_jit", [False, True])
def test_eagerly(without_jit):
    def quantise(x, step):
        return jax_ops.lsq(x, step, qmin=-4, qmax=3)

    with jax.disable_jit(without_jit):
        by_x, by_step = jax.jacfwd(quantise, (0, 1))(jnp.array([0.625, 9.0]), 0.5)
    assert by_x.tolist() == [[1, 0], [0, 0]] and by_step.tolist() == [-0.25, 3]


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_on_a_sharded_batch(kind, rng):
    def norm(x, scale, implementation="auto"):
        return jax_ops.group_norm_silu(x, scale, scale, num_groups=1, implementation=implementation)

    x, scale = normal(rng, (4, 3, 2)), normal(rng, 2)
    expected = jax.jit(jax.jacfwd(lambda *args: norm(*args, "xla"), 1))(x, scale)
    with jax.set_mesh(mesh_of("Explicit" if kind == "Explicit" else "Auto")):
        if kind == "Manual":
            norm = jax.shard_map(norm, in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a"))
        assert_close(jax.jit(jax.jacfwd(norm, 1))(jax.device_put(x, jax.P("a")), scale), expected)


def test_it_exports_and_runs_no_backward_kernel(rng):
    args = normal(rng, (4, 3, 2)), normal(rng, 2)
    run = jax.jit(push(network("auto")))
    assert "group_norm_backward" not in kernel_calls(run.lower(*args).compile().as_text())
    exported = jax.export.export(run, disabled_checks=jax_ops.export_checks())(*args)
    found = jax.export.deserialize(exported.serialize()).call(*args)
    assert_close(found, jax.jit(push(network("xla")))(*args))
