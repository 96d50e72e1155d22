"""Any mesh and any sharding give one device's result, without large temporaries.

The functions that are not tests run in a process of their own, which has more devices.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import jax_ops
from tests.support import registry, sampling, skips
from tests.support.arrays import assert_close, f64, normal
from tests.support.drawing import Draw, examples, seeded
from tests.support.ops import octree_toolkit, resblock
from tests.support.processes import run_function
from tests.support.sharding import collectives

MESHES = [(2,), (3,), (4,), (6,), (8,), (2, 2), (2, 3), (4, 2), (2, 2, 2), (2, 3, 2)]


def make_mesh(shape, order=None):
    devices = np.array(jax.devices())[order or slice(math.prod(shape))].reshape(shape)
    return jax.sharding.Mesh(devices, tuple("abc"[: len(shape)]))


@st.composite
def specs(draw, mesh, rank):
    """Each axis of the mesh shards any axis of the array, or none."""
    names = draw(st.permutations(mesh.axis_names))
    owners = [draw(st.sampled_from([*range(rank), None])) for _ in names]
    pairs = list(zip(names, owners, strict=True))
    return jax.P(*(tuple(name for name, owner in pairs if owner == axis) for axis in range(rank)))


def edit(x, how, spec, place):
    """An array like `x`, from a sharded one of another shape, so that its padding is not zero."""
    if not x.size or not x.ndim:
        return x
    axis = next((axis for axis, names in enumerate(spec) if names), 0)
    extent = x.shape[axis]

    def part(x, start, stop):
        return jax.lax.slice_in_dim(x, start, stop, axis=axis)

    if how == "slice":
        # Every count of shards divides 24, so this one has no padding, and real data beyond `x`.
        longer = jnp.take(x, np.arange(extent + 24 - extent % 24) % extent, axis)
        return place(part(place(longer, spec), 0, extent), spec)
    if how == "pad" and extent > 1:
        widths = [(0, int(other == axis), 0) for other in range(x.ndim)]
        return place(jax.lax.pad(place(part(x, 1, extent), spec), x.ravel()[0], widths), spec)
    halves = place(part(x, extent // 2, extent), spec), place(part(x, 0, extent // 2), spec)
    return place(jnp.concatenate(halves, axis), spec)


def compare(step, inputs, mesh, chosen_specs, how):
    """In float64, so that the order of a sum that cancels does not count."""
    inputs = [np.nan_to_num(f64(x)) if x.dtype.kind == "f" else x for x in map(np.asarray, inputs)]

    @jax.enable_x64(True)
    def run(place):
        def edited(*inputs):
            pairs = zip(inputs, chosen_specs, strict=True)
            return step(*(edit(x, how, spec, place) for x, spec in pairs))

        return jax.jit(edited)(*inputs)

    expected = run(lambda x, spec: x)
    with jax.set_mesh(mesh):
        found = run(jax.lax.with_sharding_constraint)
    for array, wanted in zip(found, expected, strict=True):
        assert_close(array, wanted, 1e-9)


def check_random_shardings(op, key, count):
    random_case = registry.entry(op).random[key]

    # Each example compiles two programs, so shrinking a failure would take many minutes.
    @settings(seeded, max_examples=count, phases=[Phase.generate])
    @given(data=st.data(), seed=st.integers(0, 2**32))
    def check(data, seed):
        case, rng = random_case(Draw(data)), np.random.default_rng(seed)
        function = case.function(data.draw(st.sampled_from(["ffi", "ffi", "xla"])))
        if mapped := data.draw(st.sets(st.integers(0, case.arity - 1)), label="mapped arguments"):
            inputs, _ = case.batch(rng, mapped, data.draw(st.integers(2, 7), label="members"))
            function = jax.vmap(function, [0 if i in mapped else None for i in range(case.arity)])
        else:
            inputs, _ = case.sample(rng)
        shape = data.draw(st.sampled_from(MESHES), label="mesh")
        mesh = make_mesh(
            shape, data.draw(st.permutations(range(math.prod(shape))), label="devices")
        )
        chosen = [data.draw(specs(mesh, x.ndim), label="spec") for x in inputs]
        how = data.draw(st.sampled_from(["slice", "pad", "concatenate"]))
        compare(case.with_gradients(function), inputs, mesh, chosen, how)

    check()


@pytest.mark.parametrize(
    ("op", "key"),
    [
        pytest.param(op, key, marks=pytest.mark.op(op))
        for op in registry.NAMES
        for key in registry.entry(op).random
    ],
)
def test_random_meshes_and_shardings(op, key):
    count = examples(12 if op in sampling.exhaustive_ops() else 6)
    run_function(check_random_shardings, op, key, count, JAX_NUM_CPU_DEVICES="12")


def check_what_xla_miscompiles():
    """Each of these shardings gives a wrong result or an internal error if XLA may keep it."""
    block = resblock.make_case((2, 4, 5, 6), 8, features=3, num_groups=1, side=2)
    voxels, rng = octree_toolkit.CASES["to_voxels"], np.random.default_rng(0)
    by_sample = jax.P(None, "a", None, "b"), jax.P(None, "b", None, None, "c")
    for implementation in ("ffi", "xla"):
        function = jax.vmap(block.function(implementation), (0, None, None))
        chosen = *by_sample, jax.P("c"), jax.P(None, ("a", "b"))
        inputs, _ = block.batch(rng, [0], 6)
        compare(block.with_gradients(function), inputs, make_mesh((2, 2, 2)), chosen, "pad")
    chosen = jax.P(None, None, None, None, "a"), jax.P("a", "b")
    step = voxels.with_gradients(voxels.function("ffi"))
    compare(step, voxels.sample(rng)[0], make_mesh((4, 2)), chosen, "slice")


def test_shardings_that_xla_miscompiles_are_avoided():
    run_function(check_what_xla_miscompiles, JAX_NUM_CPU_DEVICES="8")


def lsq_step(x, step, zero_point):
    def loss(*arrays):
        return (jax_ops.lsq(*arrays, qmin=-4, qmax=3, axis=-1) ** 2).sum()

    return jax.grad(loss, (0, 1, 2))(x, step, zero_point)


def check_uneven_sums(shardy):
    """Also inside a partly manual shard_map, where XLA numbers each group's devices anew."""
    if not shardy:
        jax.config.update("jax_use_shardy_partitioner", False)
    rng, mesh = np.random.default_rng(0), make_mesh((2, 3, 2))
    inputs = normal(rng, (2, 6, 6)), np.full((2, 5), 0.3, "f"), np.full((2, 5), 0.1, "f")
    expected = jax.vmap(lsq_step)(inputs[0][:, :5, :5], *inputs[1:])
    for spec in (jax.P(None, "a"), jax.P(None, "b", "a"), jax.P(None, ("b", "a"))):

        def run(x, *parameters, spec=spec):
            x = jax.lax.with_sharding_constraint(x, spec)[:, :5, :5]
            return jax.vmap(lsq_step)(jax.lax.with_sharding_constraint(x, spec), *parameters)

        manual = jax.shard_map(run, in_specs=jax.P("c"), out_specs=jax.P("c"), axis_names={"c"})
        with jax.set_mesh(mesh):
            for function in (run, manual):
                jax.tree.map(assert_close, jax.jit(function)(*inputs), expected)


@pytest.mark.parametrize("shardy", [True, False], ids=["shardy", "gspmd"])
def test_no_sum_takes_in_padding(shardy):
    if not shardy and not jax.__version__.startswith("0.10."):
        pytest.skip(skips.ONLY_SHARDY)
    run_function(check_uneven_sums, shardy, JAX_NUM_CPU_DEVICES="12")


def check_temporaries():
    key = np.uint32([1, 2])

    def drop(x, dy, step):
        y, vjp = jax.vjp(lambda x: jax_ops.dropout(key, x, 0.1), x)
        return y, vjp(dy)

    def quantise(x, dy, step):
        y, vjp = jax.vjp(lambda *both: jax_ops.lsq(*both, qmin=-4, qmax=3, axis=-1), x, step)
        return y, vjp(dy)

    for shape in [(6, 2048, 1024), (8, 12, 1025, 1025), (64, 61, 61, 64), (8, 63, 7, 4099)]:
        mesh = make_mesh(shape[:1])
        x = jax.ShapeDtypeStruct(shape, np.float32, sharding=jax.NamedSharding(mesh, jax.P("a")))
        for function in (drop, quantise):
            compiled = jax.jit(function).lower(x, x, np.ones(shape[-1], np.float32)).compile()
            temporary = compiled.memory_analysis().temp_size_in_bytes
            assert temporary < 4 * math.prod(shape[1:]) / 20, (shape, function, temporary)
            assert set(collectives(compiled)) <= {"all-reduce"}


def test_an_axis_that_is_not_sharded_costs_no_temporary():
    run_function(check_temporaries, default_flags=True, JAX_NUM_CPU_DEVICES="64")
