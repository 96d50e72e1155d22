"""Results and gradients have the same bits on every run, and for any number of threads."""

import functools
import hashlib

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from jax_ops import _self_check, octree
from tests.ops.test_resblock import param_shapes
from tests.stored.record import batch_norm
from tests.support.helpers import normal, run_function


def programs(rng):
    """Functions with the arguments to differentiate by, at sizes where XLA splits its sums."""
    array = functools.partial(normal, rng)
    tree = jax_ops.build_octree(rng.uniform(-1, 1, (5000, 3)), 4)
    keys, masks = jax.random.split(jax.random.key(0), 256), rng.random((256, 320)) < 0.5
    boxes = np.abs(array((256, 2, 4))) + np.float32([0, 0, 4, 4])
    queries = np.pad(np.float32(rng.uniform(-1, 1, (200, 3))), ((0, 0), (0, 1)))
    long_table = rng.integers(-1, 9, (8, 20_000), np.int32)
    block = functools.partial(jax_ops.resblock, epsilon=1e-5, num_groups=2)

    def params(*sizes, members=()):
        return jax.tree.map(lambda p: array((*members, *p.shape)) / 9, param_shapes(*sizes))

    def lsq(x, step, zero_point, grad_scale=1.0):
        return jax_ops.lsq(x, step, zero_point, qmin=-4, qmax=3, axis=0, grad_scale=grad_scale)

    def norm(x, scale, shift=None):
        return jax_ops.group_norm_silu(x, scale, scale, shift=shift)

    def convolve(x, weight, bias):
        return jax_ops.octree_conv(x, weight, tree, 2, bias=bias)

    def interpolate(x, points):
        return octree.interpolate(x, tree, 2, points=points)

    def pad(depth):
        return lambda x, value: octree.pad(x, tree, depth, value=value)

    def shared_by(function, members):
        return lambda x: jax.vmap(lambda member: function(x, member))(members)

    steps, vmap = np.abs(array(320)) + 0.1, jax.vmap
    return {
        "norm-batch": (norm, array((64, 4, 320)), steps),
        "norm-vmap": (vmap(norm, (0, None, None)), array((128, 4, 3, 320)), steps, array((4, 320))),
        "batch-norm": (batch_norm, array((40_000, 24)), steps[:24], array((40_000, 24))),
        "lsq-vmap": (vmap(lsq, (0, None, None)), array((512, 320, 3)), steps, steps),
        "lsq-scalar-step": (lsq, array((2**19, 2)), steps[0], array(2**19)),
        "lsq-factors": (
            vmap(lsq, (None, None, None, 0)),
            array((320, 3)),
            steps,
            steps,
            array(512),
        ),
        "dropout-keys": (shared_by(lambda x, key: jax_ops.dropout(key, x, 0.5), keys), steps),
        "dropout-masks": (
            shared_by(lambda x, m: jax_ops.dropout_with_mask(x, m, 0.3), masks),
            steps,
        ),
        "prroi-boxes": (
            shared_by(lambda x, b: jax_ops.prroi_pool(x, b, 2), boxes),
            array((8, 8, 8)),
        ),
        "conv-vmap": (
            vmap(convolve, (0, None, None)),
            array((256, 64, 8)),
            array((27, 8, 8)),
            array(8),
        ),
        "conv-many-taps": (
            vmap(lambda x, weight: jax_ops.sparse_conv(x, weight, long_table), (0, None)),
            array((3, 9, 2)),
            array((20_000, 2, 3)),
        ),
        "interpolate-vmap": (vmap(interpolate, (0, None)), array((256, 64, 8)), queries),
        "pad-value": (pad(4), array((tree.num_rows(4, True), 64)), steps[0]),
        "pad-vmap": (vmap(pad(2), (None, 0)), array((64, 16)), array(256)),
        "block-shortcut": (block, array((64, 8, 8, 64)), params(64, 96, 512), array((64, 512))),
        # The CPU cuts these in other ways for other numbers of threads.
        "block-slices": (block, array((3, 9, 9, 200)), params(200, 200)),
        "block-shares": (block, array((2, 80, 80, 72)), params(72, 72)),
        "block-vmap": (vmap(block, (0, None)), array((64, 2, 4, 4, 16)), params(16, 32)),
        "block-ensemble": (vmap(block), array((2, 1, 2, 2, 1024)), params(1024, 16, members=[2])),
    }


def print_digests():
    """Of each array of two runs."""
    runs = {
        trial.name: _self_check.prepare(trial, "ffi", jax.devices("cpu")[0])
        for trial in _self_check.trials()
    }
    for name, (function, *args) in programs(np.random.default_rng(0)).items():

        def step(*args, function=function):
            y, vjp = jax.vjp(function, *args)
            return y, vjp(jnp.sin(y))

        runs[name] = functools.partial(jax.jit(step), *args)
    for name, run in runs.items():
        for index, pair in enumerate(zip(*map(jax.tree.leaves, (run(), run())), strict=True)):
            print(
                f"{name}[{index}]",
                *(hashlib.md5(np.asarray(x).tobytes()).hexdigest() for x in pair),
            )


def test_bits_do_not_depend_on_the_run_or_the_number_of_threads():
    """With XLA's default flags and one device, since the pool has a thread for each at least."""
    # XLA also plans by the number of threads, so each process must compile for itself.
    options = {"default_flags": True, "JAX_ENABLE_COMPILATION_CACHE": "0"}
    first, *others = (
        run_function(print_digests, NPROC=count, **options).splitlines() for count in "127"
    )
    assert len(first) > 50 and all(once == again for _, once, again in map(str.split, first))
    for other in others:
        assert [line.split()[0] for line in first if line not in other] == []
