"""Compares a fused function with the same one unfused, which is the pass's definition."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from tests.support.arrays import assert_close, normal

NHWC = "NHWC", "HWIO", "NHWC"


def convolve(x, kernel, strides=(1, 1), padding="SAME", axes=NHWC, **options):
    return jax.lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=axes, **options
    )


def counts_of(function, *args):
    counts = jax_ops.fusion_report(function, *args).counts
    return {kind: count for kind, count in counts.items() if count}


def reasons_of(function, *args):
    return " ".join(row.detail for row in jax_ops.fusion_report(function, *args).near_misses)


def with_gradients(function):
    """Every floating-point result gets a cotangent, so statistics must have their gradients too."""

    def run(*args):
        results, vjp = jax.vjp(function, *args)
        rng = np.random.default_rng(1)
        return results, vjp(jax.tree.map(lambda y: normal(rng, y.shape, y.dtype), results))

    return run


def assert_all_close(found, expected, tolerance=2e-5):
    """Each against its own size, or the largest's if it is only the noise of a sum that cancels."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    pairs = list(zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True))
    sizes = [float(jnp.abs(jnp.nan_to_num(theirs)).max(initial=0)) for _, theirs in pairs]
    for (ours, theirs), size in zip(pairs, sizes, strict=True):
        assert jax.typeof(ours).update(sharding=None) == jax.typeof(theirs).update(sharding=None)
        if size < tolerance * max(sizes):
            assert float(jnp.abs(ours).max(initial=0)) < tolerance * max(sizes)
        else:
            assert_close(ours, theirs, tolerance)


def assert_same_when_fused(function, *args, tolerance=2e-5):
    both = jax.jit(
        lambda *args: [with_gradients(f)(*args) for f in (jax_ops.fuse(function), function)]
    )
    assert_all_close(*both(*args), tolerance)
