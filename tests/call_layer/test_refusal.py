"""Errors from inside compiled programs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops._core.refusal import refuse_if
from tests.support.arrays import assert_equal, refused
from tests.support.kernels import kernel_calls
from tests.support.processes import run_function
from tests.support.sharding import mesh_of

pytestmark = pytest.mark.usefixtures("quick_compiles")

GOOD = np.arange(8, dtype=np.float32).reshape(4, 2)
NEGATIVE, LARGE = (np.where(GOOD == 5, value, GOOD) for value in (-1, 99))


def doubled(x):
    return 2 * refuse_if({"doubled: x is negative": x < 0, "doubled: x is large": x > 9}, x)


def sharded(kind):
    def run(x):
        mesh, function = (
            mesh_of(kind.replace("Manual", "Auto").replace("Unchecked", "Auto")),
            doubled,
        )
        if kind in ("Manual", "Unchecked"):
            specs = {"in_specs": jax.P("a"), "out_specs": jax.P("a")}
            function = jax.shard_map(doubled, mesh=mesh, **specs, check_vma=kind == "Manual")
        with jax.set_mesh(mesh):
            y = jax.jit(function)(jax.device_put(x, jax.P("a")))
        # The devices whose own shards are good must fail too.
        y.addressable_shards[0].data.block_until_ready()
        return np.asarray(y)

    return run


def exported(x):
    program = jax.export.export(jax.jit(doubled), disabled_checks=jax_ops.export_checks())
    rows = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("rows"), 2), x.dtype)
    return jax.export.deserialize(program(rows).serialize()).call(x)


WAYS = {
    "eager": doubled,
    "jit": jax.jit(doubled),
    "vmap": jax.vmap(jax.vmap(doubled), 1, 1),
    "jit-vmap": jax.jit(jax.vmap(jax.vmap(doubled))),
    "scan": functools.partial(jax.lax.map, doubled),
    "grad": jax.jit(jax.grad(lambda x: (jax.checkpoint(doubled)(x) ** 2).sum() / 4)),
    "linear-grad": jax.jit(lambda x: x * jax.grad(lambda x: doubled(x).sum())(x)),
    "jvp": jax.jit(lambda x: jax.jvp(doubled, (x,), (x,))[1]),
    "export": exported,
    **{kind: sharded(kind) for kind in ("Auto", "Explicit", "Manual", "Unchecked")},
}


@pytest.mark.parametrize("way", WAYS)
def test_it_raises_the_message_of_the_fault_and_only_then(way):
    for x, message in ((NEGATIVE, "doubled: x is negative"), (LARGE, "doubled: x is large")):
        with refused(message):
            np.asarray(WAYS[way](x))
        assert_equal(WAYS[way](GOOD), 2 * GOOD)


def test_the_first_fault_is_named():
    with refused("x is negative"):
        np.asarray(jax.jit(doubled)(np.float32([99, -1])))


def test_known_values_raise_the_chosen_error_while_tracing_and_leave_no_call():
    def run(flag):
        return jax.jit(lambda x: refuse_if({"no": flag}, x, error=KeyError)).lower(GOOD).as_text()

    assert kernel_calls(run(np.False_)) == []
    with pytest.raises(KeyError, match="no"):
        run(np.True_)


def test_a_branch_that_is_not_taken_raises_nothing():
    run = jax.jit(lambda x: jax.lax.cond(x.min() >= 0, doubled, lambda x: x, x))
    assert_equal(run(NEGATIVE), NEGATIVE)


def test_a_platform_that_cannot_raise_gives_no_plausible_number():
    function = jax.jit(lambda x: refuse_if({"no": x < 0}, (x, x.astype(np.int32))))
    program = jax.export.export(function, platforms=["tpu"])(GOOD)
    object.__setattr__(program, "platforms", ("cuda" if jax.default_backend() == "gpu" else "cpu",))
    assert_equal(program.call(GOOD), [GOOD, GOOD])
    assert_equal(program.call(NEGATIVE), [GOOD * np.nan, 0 * GOOD - 1])


def fail_among_collectives(kind, repeats):
    """The sums do not depend on the check, so a device could reach either first."""

    def branches(x, shared, total):
        parts = [total(jnp.sin(x * n) @ jnp.ones((64, 64))) for n in range(12)]
        parts = [total(jnp.cos(x + part[None])) for part in parts]
        return sum(parts) + doubled(shared @ shared).sum() + total(doubled(x))

    mesh = mesh_of("Auto", (2, 2), ("a", "b"))
    step = functools.partial(branches, total=lambda x: x.sum(0))
    if kind != "Auto":
        axes = ("a", "b") if kind == "Manual" else ("a",)
        step = functools.partial(branches, total=lambda x: jax.lax.psum(x.sum(0), axes))
        specs = {"in_specs": (jax.P(axes), jax.P()), "out_specs": jax.P()}
        step = jax.shard_map(step, mesh=mesh, **specs, axis_names=set(axes))
    ones, shared = np.ones((512, 64), np.float32), np.full((200, 200), 0.1, np.float32)
    one_bad_shard = np.concatenate([ones[1:], -ones[:1]])
    good, bad = jax.device_put((ones, one_bad_shard), jax.NamedSharding(mesh, jax.P(("a", "b"))))
    step = jax.jit(step).lower(good, shared).compile()
    # A race is rare, so also look for what rules it out: a collective in each branch that fails.
    failing = [part for part in step.as_text().split("\n\n") if '"jax_ops_refuse"' in part]
    assert len(failing) == 4 and all(" all-reduce(" in part for part in failing)
    for _ in range(repeats):
        for inputs in ((bad, shared), (good, 9 * shared)):
            with refused("doubled: x is"):
                np.asarray(step(*inputs))
    assert np.isfinite(step(good, shared)).all()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs its operations in order")
@pytest.mark.parametrize("kind", ["Auto", "Manual", "Manual+Auto"])
def test_no_device_is_left_waiting_in_a_collective(kind):
    """In a process of its own, since XLA aborts one that waits too long."""
    mesh_of("Auto")  # It skips the test where there are too few devices.
    run_function(fail_among_collectives, kind, 30)
