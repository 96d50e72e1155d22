"""Random shapes and options, from Hypothesis.

An entry gets a `Draw` and does not import this file, so the contract runs without Hypothesis.
"""

import os

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from hypothesis.internal.conjecture import providers

from jax_ops import build_octree
from jax_ops.octree import plan_capacity

# Hypothesis mixes in the numbers that it finds in the source of the project's imported modules. An
# unrelated edit, or another order of the tests, would then change the examples. It has no setting.
assert callable(providers._get_local_constants)
providers._get_local_constants = providers.Constants


def examples(default):
    return int(os.environ.get("JAX_OPS_EXAMPLES", default))


seeded = settings(
    max_examples=examples(20),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def sizes(most, least=0):
    """Evenly spread, where `st.integers` favours the ends."""
    return st.sampled_from([*range(max(least, 1), most + 1), *range(least, 1)])


@st.composite
def clouds(draw):
    coordinates = st.floats(-1, 1, width=32, allow_subnormal=False) | st.sampled_from([-1, 0, 1])
    return draw(arrays(np.float32, (draw(sizes(25)), 3), elements=coordinates))


class Draw:
    """The choices of one example."""

    def __init__(self, data):
        self._draw = data.draw

    def flag(self):
        return self._draw(st.booleans())

    def one_of(self, *choices):
        return self._draw(st.sampled_from(choices))

    def some_of(self, choices):
        return self._draw(st.lists(st.sampled_from(choices), unique=True))

    def size(self, most, least=0):
        return self._draw(sizes(most, least))

    def shape(self, least_rank, last=150):
        """Up to three short axes, and then one of up to `last`."""
        leading = self._draw(st.lists(sizes(9), min_size=least_rank - 1, max_size=3))
        return (*leading, self.size(last))

    def octree(self):
        depth, batch = self.size(5, 1), self._draw(st.lists(clouds(), min_size=1, max_size=3))
        arguments = batch, depth, self.size(min(depth, 2))
        tree = build_octree(*arguments)
        if self.flag():
            return build_octree(*arguments, capacity=plan_capacity([tree], 1.5))
        return tree
