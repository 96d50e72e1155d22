"""Runs each op in the emulator as a card would cut it up: for 132 multiprocessors.

The emulator's other tests have two, so that small inputs go round the kernels' loops.
"""

import copy
import unittest.mock

import jax
import jax.numpy as jnp
import pytest

from jax_ops._core.ffi import backends
from tests.support.entry import each
from tests.support.kernels import register_emulator

pytestmark = pytest.mark.usefixtures("quick_compiles")

VARIABLE = "JAX_OPS_EMULATOR_MULTIPROCESSORS"


def plans(module, calls):
    return [(module.grids(*call), module.scratch_bytes(*call)) for call in calls]


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
@each("case", "plans")
@pytest.mark.one_in(2)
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
