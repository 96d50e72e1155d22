"""Runs the ops' tests on the emulated CUDA kernels."""

import zlib

import pytest

from tests.support import registry, sampling
from tests.support.kernels import SANITIZER_PRELOAD, sanitizer_environment
from tests.support.processes import run_pytest

pytestmark = pytest.mark.op(*registry.NAMES)

# Only `make test-all` checks a value under more than one schedule of the threads.
REPEATS = sampling.EXHAUSTIVE == "all"
# In `-k`, "numerics" is the marker. The recorded vectors are too large for the sanitizer's speed.
UNDER_THE_SANITIZER = "numerics and not mismatched" + ("" if REPEATS else " and not recorded")


def run_emulated(ops, schedule, markers, names, module="_emulator", **environment):
    seed = zlib.crc32(sampling.SEED.encode()) % 1000 + schedule
    environment |= {"JAX_OPS_EMULATE": module, "JAX_OPS_EMULATOR_SEED": str(seed)}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # XLA's own code is not under test here.
    chosen = "-m", markers, "-k", f"{registry.KERNELS_ONLY} and ({names})"
    run_pytest("-s", *registry.kernels_tests(ops), *chosen, **environment)


def test_the_ops_tests(chosen_ops):
    checks_all = REPEATS or not SANITIZER_PRELOAD.exists()
    names = "test_" if checks_all else f"not ({UNDER_THE_SANITIZER})"
    run_emulated(chosen_ops, 0, "not large and not huge and not transformation", names)


def test_their_values_under_address_sanitizer(chosen_ops):
    choice = registry.NUMERICS, UNDER_THE_SANITIZER
    run_emulated(chosen_ops, 1, *choice, "_emulator_asan", **sanitizer_environment())


def test_their_values_on_sm_75(chosen_ops):
    """Only the kernels on tensor cores have a form for each dtype there. The rest take one."""
    names = "not mismatched and not float64"
    if not REPEATS:
        in_every_dtype = [name for name in chosen_ops if registry.entry(name).uses_tensor_cores]
        others = f"(contract or {registry.SHARED_KERNEL}) and bfloat16"
        names += f" and ({' or '.join([*in_every_dtype, others])})"
    run_emulated(chosen_ops, 2, registry.NUMERICS, names, JAX_OPS_EMULATOR_SM="75")
