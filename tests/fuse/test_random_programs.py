"""Seeded random programs, in which every value may be used again, against the unfused ones."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.arrays import normal
from tests.support.drawing import examples
from tests.support.fusing import assert_same_when_fused, convolve, counts_of

SIDE = 4  # Of every axis, so that a step on the wrong axis still has the right shape.


def program(seed):
    def run(x, kernels, vectors):
        rng = np.random.default_rng(seed)
        values, results = [x], []

        def one_of(*choices):
            return choices[rng.integers(len(choices))]

        def rarely(value, changed):
            return changed(value) if rng.random() < 0.08 else value

        def kept(value):
            return rarely(value, lambda value: results.append(value) or value)

        def vector():
            shape = rarely((1, 1, 1, SIDE), rng.permutation)
            return vectors[rng.integers(len(vectors))].reshape(tuple(shape))

        def normalise(x, axes):
            mean = kept(rarely(x.mean(axes, keepdims=True), jax.lax.stop_gradient))
            fast = lambda: jnp.maximum((x * x).mean(axes, keepdims=True) - mean * mean, 0)  # noqa: E731
            variance = kept(one_of(fast, lambda: x.var(axes, keepdims=True))())
            return kept(x - mean) * jax.lax.rsqrt(variance + one_of(0.1, 0.5))

        def batch_norm(x):
            return kept(normalise(x, rarely((0, 1, 2), lambda _: (0, 2, 3)))) * vector() + vector()

        def group_norm(x):
            grouped = x.reshape(SIDE, SIDE * SIDE, one_of(1, 2, 4), -1)
            y = normalise(grouped, rarely((1, 3), lambda _: (1, 2))).reshape(x.shape)
            return jax.nn.silu(kept(y * vector() + vector()))

        def convolution(x):
            size, groups = one_of(1, 2, 3, 3, 3), one_of(1, 1, 1, 2, 4)
            kernel = kernels[rng.integers(len(kernels)), :size, :size, : SIDE // groups]
            axes = rarely("NHWC", lambda axes: "".join(rng.permutation(list(axes))))
            return convolve(x, kernel, axes=(axes, "HWIO", "NHWC"), feature_group_count=groups)

        def pooling(x):
            # A slope breaks the ties that a ReLU leaves, which a rounding could otherwise decide.
            x = x + 0.01 * np.arange(SIDE * SIDE, dtype=np.float32).reshape(SIDE, SIDE, 1)
            return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 2, 1), (1,) * 4, "SAME")

        steps = [batch_norm, group_norm, convolution, lambda x: convolution(group_norm(x))] * 2
        steps += [pooling, jax.nn.relu, jax.nn.relu, lambda x: x + vector(), lambda x: x * vector()]
        steps += [lambda x: x + one_of(*values)] * 2 + [lambda x: x.transpose(rng.permutation(4))]
        for _ in range(9):
            values.append(kept(one_of(*steps)(values[-1])))
        return values[-1], results

    return run


@pytest.fixture
def arrays(rng):
    return (
        normal(rng, (SIDE,) * 4),
        normal(rng, (3, 3, 3, SIDE, SIDE)) / 4,
        1 + normal(rng, (9, SIDE)) / 4,
    )


@pytest.mark.parametrize("seed", range(examples(24)))
@pytest.mark.one_in(3)
def test_a_random_program_keeps_its_values_and_gradients(seed, arrays):
    assert_same_when_fused(program(seed), *arrays, tolerance=1e-4)


def test_the_programs_have_every_kind_of_match(arrays):
    found = sum(
        (collections.Counter(counts_of(program(seed), *arrays)) for seed in range(12)),
        collections.Counter(),
    )
    assert len(found) == 5 and min(found.values()) > 1
