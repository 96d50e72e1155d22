"""Every kernel against its float64 reference, over seeded random shapes and options.

JAX_OPS_EXAMPLES sets the number of examples for each op.
"""

import jax
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support.drawing import Draw, seeded
from tests.support.entry import each

pytestmark = pytest.mark.usefixtures("quick_compiles")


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


@each("random_case", "random")
@seeded
@given(data=st.data(), seed=st.integers(0, 2**32))
def test_random_shapes_and_options(random_case, data, seed):
    case = random_case(Draw(data))
    # A chain's roundings to half precision have no bound that holds for every shape.
    halves = ["bfloat16", "float16"] * (case.roundings == 1)
    name = data.draw(st.sampled_from(["float32", "float64", *halves]))
    with jax.enable_x64(name == "float64"):
        rng = np.random.default_rng(seed)
        inputs, expected = case.sample(rng, jax.numpy.dtype(name))
        assume(not a_sum_cancels(case, rng, inputs, expected))
        case.check(jax.jit(case.with_gradients(case.function("ffi")))(*inputs), expected, inputs)
