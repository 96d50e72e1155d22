"""Four devices give one device's result."""

import functools

import jax
import numpy as np
import pytest

from tests.support.arrays import assert_close
from tests.support.kernels import own_kernels
from tests.support.sharding import collectives, mesh_of, with_gradients

OTHER_KINDS = "Explicit", "Manual", "Manual+Auto", "Manual+Explicit"
KINDS = "Auto", *(pytest.param(kind, marks=pytest.mark.transformation) for kind in OTHER_KINDS)


def assert_same(found, expected):
    jax.tree.map(assert_close, found, expected)


def constrain(values, specs):
    pairs = zip(values, specs, strict=True)
    return [jax.lax.with_sharding_constraint(value, spec) for value, spec in pairs]


@pytest.mark.parametrize("kind", KINDS)
def test_own_axes_on_a_two_axis_mesh(layout, implementation, kind, rng):
    mesh = mesh_of("Explicit" if "Explicit" in kind else "Auto", (2, 2), ("a", "b"))
    specs, inputs = layout.on_both_axes(), layout.sample(rng, 8, 6)
    op = alone = lambda *args: layout.op(*args, implementation=implementation)
    if "Manual" in kind:
        names, manual = ({"a"}, layout.specs("a", None)) if "+" in kind else ({"a", "b"}, specs)
        options = {"in_specs": tuple(manual[1:]), "out_specs": manual[0], "axis_names": names}
        op = jax.shard_map(alone, mesh=mesh, **options, check_vma=True)
        if layout.local:
            alone = shard_by_shard(alone, manual[1:])
    expected = jax.jit(with_gradients(alone))(*inputs)
    with jax.set_mesh(mesh):
        placed = [jax.device_put(x, spec) for x, spec in zip(inputs, specs, strict=True)]
        compiled = jax.jit(with_gradients(op)).lower(*placed).compile()
        found = compiled(*placed)
        forward = jax.jit(op).lower(*placed[1:]).compile()
    assert_same(found, expected)
    assert found[0].sharding.is_equivalent_to(placed[0].sharding, found[0].ndim)
    if kind == "Manual+Explicit":  # JAX gathers on entering such a shard_map, for any function.
        return
    assert not collectives(forward)
    counts = collectives(compiled)
    # A sum may take a step for each axis of the mesh.
    sums = counts.pop("all-reduce", 0)
    assert not counts and (sums <= 2 * layout.shared_gradients or implementation == "xla")


def test_sizes_that_the_mesh_does_not_divide(layout, implementation, rng):
    inputs = layout.sample(rng, 5, 3)
    op = with_gradients(lambda *args: layout.op(*args, implementation=implementation))
    specs, expected = layout.on_both_axes(), jax.jit(op)(*inputs)
    with jax.set_mesh(mesh_of("Auto", (2, 2), ("a", "b"))):
        assert_same(jax.jit(lambda *args: op(*constrain(args, specs)))(*inputs), expected)

        def total(*args):
            """Scalars, since a result that the mesh does not divide is gathered to leave."""
            return [(leaf**2).sum() for leaf in jax.tree.leaves(op(*constrain(args, specs)))]

        counts = collectives(jax.jit(total).lower(*inputs).compile())
        assert "all-gather" not in counts or implementation == "xla"


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.transformation
def test_any_other_sharding_is_correct(layout, kind, axis, rng):
    """Parameters are sharded too, and no mesh is set."""
    mesh = mesh_of(kind, (2, 2), ("a", "b"))
    dy, *args = layout.sample(rng, 8, 6)

    def place(leaf, name):
        spec = [None] * leaf.ndim
        if leaf.ndim and leaf.shape[axis] % 2 == 0:
            spec[axis] = name
        return jax.device_put(leaf, jax.NamedSharding(mesh, jax.P(*spec)))

    def loss(*args):
        y = layout.op(*args, implementation="ffi")
        return (y * dy).sum(), y

    def run(*args):
        _, vjp, y = jax.vjp(loss, *args, has_aux=True)
        gradients = jax.tree.leaves(vjp(np.float32(1)))
        return y, [g for g in gradients if g.dtype != jax.dtypes.float0]

    # vmap demands that a stacking axis has one explicit sharding, which no other axis shares.
    names = ["a" if axis == 0 and spec else "b" for spec in layout.specs("a", None)[2:]]
    names = names if kind == "Explicit" else "b" * len(names)
    placed = [
        jax.tree.map(functools.partial(place, name=name), arg)
        for arg, name in zip(args, ["a", *names], strict=True)
    ]
    assert_same(jax.jit(run)(*placed), jax.jit(run)(*args))


@pytest.mark.transformation
def test_explicit_sharding_inside_scan(layout, rng):
    inputs, weights = layout.sample(rng, 8, 6), np.float32([0.25, 0.75])

    def op(*args):
        return layout.op(*args, implementation="ffi")

    def scanned(x, *rest):
        return jax.lax.map(lambda w: w * op(x + 0 * w, *rest), weights).sum(0)

    expected = jax.jit(with_gradients(op))(*inputs)
    with jax.set_mesh(mesh_of("Explicit", (2, 2), ("a", "b"))):
        placed = map(jax.device_put, inputs, layout.on_both_axes())
        assert_same(with_gradients(scanned)(*placed), expected)


@pytest.mark.parametrize(
    ("kind", "size"), [("Auto", 8), ("Auto", 7), ("Explicit", 8), ("Manual", 8)]
)
@pytest.mark.transformation
def test_sharded_batch_with_shared_parameters(case, implementation, kind, size, rng):
    mesh = mesh_of("Explicit" if kind == "Explicit" else "Auto")
    sharding = jax.NamedSharding(mesh, jax.P("a"))
    inputs, expected = case.batch(rng, [0], size)
    others = case.arity - 1
    batched = jax.vmap(case.function(implementation), (0, *[None] * others))
    if kind == "Manual":
        specs = jax.P("a"), *[jax.P()] * others
        batched = jax.shard_map(batched, mesh=mesh, in_specs=specs, out_specs=jax.P("a"))

    def run(dy, data, *rest):
        place = jax.reshard if kind == "Explicit" else jax.lax.with_sharding_constraint
        return case.with_gradients(batched)(*place((dy, data), sharding), *rest)

    with jax.set_mesh(mesh):
        compiled = jax.jit(run).lower(*inputs).compile()
        case.check(compiled(*inputs), case.summed(expected, [0]), inputs)
    if implementation == "ffi":
        assert own_kernels(compiled.as_text()) == sorted(case.kernels_here)
    # A result that the mesh does not divide is gathered on its way out of the program.
    assert size % 4 or "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.transformation
def test_data_sharded_along_any_axis(case, kind, rng):
    mesh = mesh_of(kind, (2, 2), ("a", "b"))
    (dy, data, *rest), expected = case.sample(rng)
    for axis in range(data.ndim):
        if kind == "Explicit" and data.shape[axis] % 2:
            continue
        spec = jax.P(*[None] * axis, "a")

        def run(dy, data, *rest, spec=spec, free=axis < case.shardable):
            place = jax.reshard if kind == "Explicit" else jax.lax.with_sharding_constraint
            dy = place(dy, spec) if free else dy
            return case.with_gradients(case.function("ffi"))(dy, place(data, spec), *rest)

        with jax.set_mesh(mesh):
            compiled = jax.jit(run).lower(dy, data, *rest).compile()
            case.check(compiled(dy, data, *rest), expected, (dy, data, *rest))
        if axis < case.shardable and data.shape[axis] % 2 == 0:
            assert "all-gather" not in compiled.as_text()


def shard_by_shard(op, specs):
    """Calls `op` on the parts of its arguments that `specs` give each device of a 2x2 mesh."""

    def run(*args, axis=0):
        if axis == len(specs[0]):
            return op(*args)
        names = specs[0][axis]
        count = 1 if names is None else 2 ** np.size(names)
        parts = [
            jax.numpy.split(arg, count, axis) if axis < len(spec) and spec[axis] else [arg] * count
            for arg, spec in zip(args, specs, strict=True)
        ]
        results = [run(*own, axis=axis + 1) for own in zip(*parts, strict=True)]
        return jax.numpy.concatenate(results, axis)

    return run
