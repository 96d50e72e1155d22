"""Trees of seeded random clouds, on the host and under `jit`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_ops.octree import Capacity
from tests.octree.brute_force import (
    check_against_sets_of_cells,
    check_building,
    check_growing,
    check_searching,
)
from tests.support.drawing import clouds, seeded, sizes

pytestmark = pytest.mark.usefixtures("quick_compiles")


@seeded
@given(points=clouds(), depth=sizes(16, 1), full_depth=sizes(2), batch_size=sizes(4, 1))
def test_random_octrees(points, depth, full_depth, batch_size):
    ids = np.arange(len(points)) * 7 % batch_size
    check_against_sets_of_cells(points, ids, depth, min(depth, full_depth), batch_size)


# A few capacities, since each compiles. The first is never too small, and the others often are.
capacities = st.sampled_from(
    [
        Capacity(4, 1, 3, (3, 24, 75, 75, 75)),
        Capacity(3, 0, 3, (2, 9, 7, 12)),
        Capacity(2, 2, 3, (3, 24, 20)),
    ]
)


@settings(seeded, max_examples=5 * seeded.max_examples)
@given(batch=st.lists(clouds(), min_size=3, max_size=3), capacity=capacities, seed=sizes(99))
def test_random_octrees_under_jit(batch, capacity, seed):
    rng = np.random.default_rng(seed)
    tree = check_building(batch, capacity, rng)
    check_searching(tree, rng)
    check_growing(capacity, rng)
