"""Every kernel against its float64 reference, over seeded random shapes and options.

JAX_OPS_EXAMPLES sets the number of examples for each op.
"""

import os

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jax_ops import build_octree
from jax_ops.octree import Capacity, plan_capacity
from tests.octree import test_octree, test_octree_conv, test_octree_growth, test_octree_toolkit
from tests.ops import (
    test_batch_norm,
    test_dropout,
    test_group_norm,
    test_lsq,
    test_resblock,
    test_sparse_conv,
)
from tests.support import prroi_cases

pytestmark = pytest.mark.usefixtures("quick_compiles")
seeded = settings(
    max_examples=int(os.environ.get("JAX_OPS_EXAMPLES", 20)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def sizes(most, least=0):
    """Evenly spread, where `st.integers` favours the ends."""
    return st.sampled_from([*range(max(least, 1), most + 1), *range(least, 1)])


@st.composite
def shapes(draw, least_rank, last=150):
    return (*draw(st.lists(sizes(9), min_size=least_rank - 1, max_size=3)), draw(sizes(last)))


@st.composite
def lsq_cases(draw):
    shape = draw(shapes(1))
    axis = draw(st.none() | st.integers(0, len(shape) - 1))
    convention = draw(st.sampled_from(test_lsq.CONVENTIONS))
    vectors = draw(st.tuples(st.booleans(), st.booleans()))
    if axis is not None and draw(st.booleans()):
        return test_lsq.make_blocks(shape, axis, draw(st.integers(1, 40)), convention, vectors)
    return test_lsq.make_case(shape, axis, convention, vectors, draw(st.booleans()))


@st.composite
def dropout_cases(draw):
    shape = draw(shapes(1))
    axis = draw(st.none() | st.lists(st.integers(0, len(shape) - 1), unique=True))
    mode = draw(st.sampled_from([test_dropout.UPSCALE, test_dropout.DOWNSCALE]))
    return test_dropout.make_case(shape, axis, mode)


@st.composite
def group_norm_cases(draw):
    (*lead, width), groups = draw(shapes(2, last=20)), draw(sizes(9, 1))
    # In a smaller group the gradient is a difference of equal terms, and all rounding error.
    width = width and width + 3
    epsilon = draw(st.sampled_from([1e-6, 1e-5, 0.1]))
    return test_group_norm.make_case((*lead, width * groups), groups, draw(st.booleans()), epsilon)


prroi_cases = st.builds(
    prroi_cases.make_case,
    form=st.sampled_from(["indexed", "per-image", "single"]),
    shape=st.tuples(sizes(3, 1), sizes(14), sizes(14), sizes(90)),
    boxes=sizes(6),
    output_size=st.tuples(sizes(5, 1), sizes(5, 1)),
    spatial_scale=st.sampled_from([1.0, 0.0625, 0.3, 2.5]),
    layout=st.sampled_from(["NHWC", "NCHW"]),
)

sparse_conv_cases = st.builds(
    test_sparse_conv.make_case,
    *(sizes(most) for most in (600, 600, 30, 70, 150)),
    weight_dtype=st.sampled_from([None, np.float32]),
)


@st.composite
def clouds(draw):
    coordinates = st.floats(-1, 1, width=32, allow_subnormal=False) | st.sampled_from([-1, 0, 1])
    return draw(arrays(np.float32, (draw(sizes(25)), 3), elements=coordinates))


@st.composite
def octrees(draw):
    depth = draw(st.integers(1, 5))
    arguments = draw(st.lists(clouds(), min_size=1, max_size=3)), depth, draw(sizes(min(depth, 2)))
    tree = build_octree(*arguments)
    padded = build_octree(*arguments, capacity=plan_capacity([tree], 1.5))
    return padded if draw(st.booleans()) else tree


@st.composite
def octree_conv_cases(draw):
    tree = draw(octrees())
    return test_octree_conv.make_case(
        transposed=draw(st.booleans()),
        extents=draw(st.tuples(*[st.sampled_from([1, 2, 3, 3, 5, 7])] * 3)),
        stride=draw(sizes(2, 1)),
        nonempty=draw(st.booleans()),
        groups=draw(st.sampled_from([1, 1, 2, 3, 19])),
        tree=tree,
        fine=draw(sizes(tree.depth, 1)),
        widths=draw(st.sampled_from([(1, 1), (1, 2), (4, 4)]) | st.tuples(*[sizes(18, 1)] * 2)),
    )


@st.composite
def blend_cases(draw):
    return test_octree_toolkit.blend_case(*(draw(sizes(most)) for most in (400, 400, 9, 70)))


@st.composite
def resblock_cases(draw):
    groups = draw(sizes(3, 1))
    first, last = (groups * (draw(sizes(6, 1)) + 3) for _ in range(2))
    shape = draw(sizes(3)), draw(sizes(6, 1)), draw(sizes(6, 1)), first
    features = draw(st.none() | sizes(5, 1))
    side, rate = draw(st.sampled_from([3, 3, 2, 1])), draw(st.sampled_from([0.0, 0.3]))
    return test_resblock.make_case(shape, last, features, groups, side, rate, draw(st.booleans()))


@st.composite
def batch_norm_cases(draw):
    # With fewer rows the gradient is a difference of equal terms, and all rounding error.
    shape = draw(sizes(300, 20)), draw(sizes(150, 1))
    return test_batch_norm.make_case(shape, *(draw(st.booleans()) for _ in range(3)))


STRATEGIES = {
    "batch_norm": batch_norm_cases(),
    "blend": blend_cases(),
    "dropout": dropout_cases(),
    "group_norm": group_norm_cases(),
    "lsq": lsq_cases(),
    "octree_conv": octree_conv_cases(),
    "prroi": prroi_cases,
    "resblock": resblock_cases(),
    "sparse_conv": sparse_conv_cases,
}


def a_sum_cancels(case, rng, inputs, expected):
    """A gradient of few elements may by chance be far smaller than its terms' rounding allows for.

    Other cotangents show what size it usually has.
    """
    few = [index for index, array in enumerate(expected) if 0 < np.size(array) <= 4]
    others = [case.sample(rng, args=inputs[1:])[1] for _ in range(3 if few else 0)]
    return any(
        np.abs(expected[index]).max() < np.abs([other[index] for other in others]).max() / 20
        for index in few
    )


@pytest.mark.parametrize("op", STRATEGIES)
@seeded
@given(data=st.data(), seed=st.integers(0, 2**32))
def test_random_shapes_and_options(op, data, seed):
    case = data.draw(STRATEGIES[op])
    # A chain's roundings to half precision have no bound that holds for every shape.
    halves = ["bfloat16", "float16"] * (case.roundings == 1)
    name = data.draw(st.sampled_from(["float32", "float64", *halves]))
    with jax.enable_x64(name == "float64"):
        rng = np.random.default_rng(seed)
        inputs, expected = case.sample(rng, jax.numpy.dtype(name))
        assume(not a_sum_cancels(case, rng, inputs, expected))
        case.check(jax.jit(case.with_gradients(case.function("ffi")))(*inputs), expected, inputs)


@seeded
@given(points=clouds(), depth=sizes(16, 1), full_depth=sizes(2), batch_size=sizes(4, 1))
def test_random_octrees(points, depth, full_depth, batch_size):
    ids = np.arange(len(points)) * 7 % batch_size
    test_octree.check_against_sets_of_cells(points, ids, depth, min(depth, full_depth), batch_size)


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
    tree = test_octree_growth.check_building(batch, capacity, rng)
    test_octree_growth.check_searching(tree, rng)
    test_octree_growth.check_growing(capacity, rng)
