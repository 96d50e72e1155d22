"""Runs each op in the emulator as a card would cut it up: for 132 multiprocessors.

The emulator's other tests have two, so that small inputs go round the kernels' loops.
"""

import copy
import unittest.mock

import jax
import jax.numpy as jnp
import pytest

from jax_ops._core.ffi import backends
from jax_ops.octree import build_octree
from tests.octree import test_octree_conv, test_octree_toolkit
from tests.ops import (
    test_batch_norm,
    test_dropout,
    test_group_norm,
    test_lsq,
    test_resblock,
    test_sparse_conv,
)
from tests.support import prroi_cases
from tests.support.helpers import register_emulator
from tools.gpu.check import OPS

pytestmark = pytest.mark.usefixtures("quick_compiles")

VARIABLE = "JAX_OPS_EMULATOR_MULTIPROCESSORS"
GRID = build_octree([[]], 4, 4)
# By op, cases that are just large enough for the number of multiprocessors to matter.
CASES = {
    "batch_norm": {"rows": test_batch_norm.make_case((9001, 64), relu=False)},
    "dropout": {"dense": test_dropout.make_case((3, 70_001))},
    "group_norm": {"image": test_group_norm.make_case((2, 67, 65, 64), 8)},
    "lsq": {
        "per-tensor": test_lsq.make_case((601, 1001)),
        "first-axis": test_lsq.make_case((5, 90_001), 0),
        "last-axis": test_lsq.make_case((9001, 64), 1),
        "blocks": test_lsq.make_blocks((601, 1024), 1, 64),
    },
    "octree_conv": {
        "dense": test_octree_conv.make_case(False, (3, 1, 3), 1, False, tree=GRID, fine=4),
        "depthwise": test_octree_conv.make_case(False, (3, 1, 3), 1, False, 40, GRID, 4, (1, 1)),
    },
    "octree_toolkit": {
        "max_pool": test_octree_toolkit.max_pool_case(False, 168, build_octree([[]] * 16, 3, 3)),
        "blend": test_octree_toolkit.blend_case(700, 5001, 8, 16),
    },
    "prroi": {
        "indexed": prroi_cases.make_case("indexed", (2, 20, 24, 64), 90, (7, 7)),
        "pyramid": prroi_cases.make_pyramid("indexed", (2, 48, 40, 64), 40),
    },
    "resblock": {"dropout": test_resblock.make_case((1, 73, 65, 64), 64, side=1, rate=0.1)},
    "sparse_conv": {
        "split-taps": test_sparse_conv.make_case(700, 601, 27, 16, 24),
        "split-rows": test_sparse_conv.make_case(9000, 9001, 1, 8, 8),
        "wide": test_sparse_conv.make_case(1500, 1301, 2, 72, 136),
    },
}


def plans(module, calls):
    return [(module.grids(*call), module.scratch_bytes(*call)) for call in calls]


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "case", [pytest.param(case, id=f"{op}-{key}") for op in OPS for key, case in CASES[op].items()]
)
def test_values_and_gradients_with_the_plan_of_a_card(case, name, monkeypatch, rng):
    emulator, calls = register_emulator(), []
    monkeypatch.setitem(backends.BACKENDS, "cpu", emulator)
    monkeypatch.setenv(VARIABLE, "132")
    measure = emulator.module.scratch_bytes

    def note(*call):
        calls.append(copy.deepcopy(call))
        return measure(*call)

    inputs, expected = case.sample(rng, jnp.dtype(name))
    step = jax.jit(case.with_gradients(case.function("ffi")))
    with unittest.mock.patch.object(emulator.module, "scratch_bytes", note):
        case.check(step(*jax.device_put(inputs, jax.devices("cpu")[0])), expected, inputs)

    executed = plans(emulator.module, calls)
    if "cuda" in backends.BACKENDS:
        assert executed == plans(backends.BACKENDS["cuda"].module, calls)
    monkeypatch.delenv(VARIABLE)
    assert executed != plans(emulator.module, calls)
