"""Runs the ops' tests on the emulated CUDA kernels, and tests the emulator itself."""

import ast
import importlib.metadata
import math
import pathlib
import re
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops._core.ffi import backends
from tests.support.builds import import_built
from tests.support.helpers import (
    NUMERICS,
    SANITIZER_PRELOAD,
    assert_equal,
    normal,
    register_emulator,
    run_function,
    run_pytest,
    run_python,
    sanitizer_environment,
)
from tests.support.sampling import EXHAUSTIVE, SEED
from tools.gpu.check import KERNELS_ONLY, OPS

# In the order of Fault in probes.cu.
FAULTS = [
    "none",
    "missing barrier",
    "missing wait",
    "unwritten result",
    "misaligned load",
    "divergent barrier",
    "divergent shuffle",
    "too much shared memory",
    "shared overrun",
    "global overrun",
    "unlisted kernel",
]
CPU = jax.devices("cpu")[0]
PACKETS = np.arange(1024, dtype=np.float32).reshape(256, 4)
# In `-k`, "numerics" is the marker. The recorded vectors are too large for the sanitizer's speed.
UNDER_THE_SANITIZER = "numerics and not mismatched" + ("" if EXHAUSTIVE else " and not recorded")


def run_emulated(schedule, markers, names, module="_emulator", **environment):
    """The schedules change with the commit, as the sample does."""
    files = (f"tests/test_{op}.py" for op in (*OPS, "ordered_sum", "prroi_pyramid"))
    seed = zlib.crc32(SEED.encode()) % 1000 + schedule
    environment |= {"JAX_OPS_EMULATE": module, "JAX_OPS_EMULATOR_SEED": str(seed)}
    run_pytest("-s", *files, "-m", markers, "-k", f"{KERNELS_ONLY} and ({names})", **environment)


def test_the_ops_tests():
    """Values that the sanitizer's run checks are checked again only by `make test-all`."""
    checks_all = EXHAUSTIVE or not SANITIZER_PRELOAD.exists()
    names = "test_" if checks_all else f"not ({UNDER_THE_SANITIZER})"
    run_emulated(0, "not large and not huge and not transformation", names)


def test_their_values_under_address_sanitizer():
    run_emulated(1, NUMERICS, UNDER_THE_SANITIZER, "_emulator_asan", **sanitizer_environment())


def test_their_values_on_sm_75():
    """Its convolutions differ by their dtype."""
    names = "not mismatched and not float64"
    if not EXHAUSTIVE:
        names += " and (test_sparse_conv or (TestContract or ordered_sum) and bfloat16)"
    run_emulated(2, NUMERICS, names, JAX_OPS_EMULATOR_SM="75")


def test_the_emulator_stands_in_when_asked():
    program = """
import conftest, jax, jax_ops
conftest.pytest_configure()
print(jax.jit(lambda x: jax_ops.lsq(x, 1, qmin=0, qmax=3)).lower(1.0).as_text())
"""
    output = run_python("-c", program, PYTHONPATH="tests", JAX_OPS_EMULATE="_emulator").stdout
    assert "@jax_ops_emulated_lsq_forward" in output


def test_every_cpu_kernel_has_a_cuda_namesake():
    kernels = {name for name in register_emulator().module.handlers if not name.startswith("probe")}
    for backend in backends.BACKENDS.values():
        # On a GPU, the residual block's convolutions are cuDNN's.
        assert set(backend.module.handlers) - {"norm_conv_forward", "norm_conv_backward"} == kernels


def probe(name, choice, operand, shape, module="_emulator"):
    register_emulator(module)
    results = jax.ShapeDtypeStruct(shape, operand.dtype), jax.ShapeDtypeStruct((1,), np.uint8)
    numbers = {"choice": choice, "batch_rank": 0, "moved_first": 0, "varies": [-1] * 3}
    attributes = {key: np.int64(value) for key, value in numbers.items()}
    call = jax.ffi.ffi_call(f"jax_ops_emulated_probe_{name}", results)
    return np.asarray(call(jax.device_put(operand, CPU), **attributes)[0])


def reverse(fault, module="_emulator"):
    return probe("reverse", FAULTS.index(fault), PACKETS, PACKETS.shape, module)


@pytest.mark.parametrize("fault", ["missing barrier", "missing wait", "unwritten result"])
def test_a_planted_race_or_gap_shows_as_poison(fault, monkeypatch):
    patterns = set()
    for seed in range(4):
        monkeypatch.setenv("JAX_OPS_EMULATOR_SEED", str(seed))
        assert_equal(reverse("none"), PACKETS[::-1])
        poisoned = np.isnan(reverse(fault))
        assert poisoned.any()
        patterns.add(poisoned.tobytes())
    assert fault != "missing barrier" or len(patterns) > 1  # The seed changes the schedule.


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("misaligned load", "a misaligned access in block 0, thread 255"),
        ("divergent barrier", "a barrier that only some threads reach"),
        ("divergent shuffle", "a warp operation that only some lanes reach"),
        ("too much shared memory", "a launch beyond the device's limits"),
        ("unlisted kernel", "a kernel that was not loaded beforehand"),
    ],
)
def test_a_planted_fault_is_an_error(fault, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        reverse(fault)


@pytest.mark.parametrize("fault", ["none", "shared overrun", "global overrun"])
def test_address_sanitizer_finds_a_planted_overrun(fault):
    program = f"import test_emulator; test_emulator.reverse({fault!r}, '_emulator_asan')"
    result = run_python("-c", program, check=False, PYTHONPATH="tests", **sanitizer_environment())
    planted = fault != "none"
    assert ("heap-buffer-overflow" in result.stderr) == bool(result.returncode) == planted


def run_stored_program(path, stages):
    """Registers those stages of each handler, and prints the result or the error."""
    for kernel, handlers in import_built("_emulator").handlers.items():
        chosen = {stage: handlers[stage] for stage in stages}
        jax.ffi.register_ffi_target(f"jax_ops_emulated_{kernel}", chosen)
    program = jax.export.deserialize(bytearray(pathlib.Path(path).read_bytes()))
    try:
        print(program.call(jax.device_put(np.float32([1.2, 7]), CPU)))
    except (ValueError, RuntimeError) as error:
        print(error)


def test_a_program_that_was_lowered_elsewhere_loads_the_kernels_before_it_runs(
    tmp_path, monkeypatch
):
    monkeypatch.setitem(backends.BACKENDS, "cpu", register_emulator())
    function = jax.jit(lambda x: jax_ops.lsq(x, 1, qmin=0, qmax=3))
    export = jax.export.export(function, platforms=["cpu"], disabled_checks=jax_ops.export_checks())
    path = tmp_path / "program"
    path.write_bytes(export(np.zeros(2, np.float32)).serialize())
    assert "not loaded beforehand" in run_function(run_stored_program, str(path), ["execute"])
    # This process finds the compiled program in the cache.
    assert run_function(run_stored_program, str(path), ["instantiate", "execute"]) == "[1. 3.]\n"


def take_bank_counts(stride=0):
    """The phases of shared accesses since the last time, and the passes that conflicts added."""
    return probe("banks", stride, np.zeros(1, np.uint32), (2,)).tolist()


@pytest.mark.parametrize(
    ("stride", "extra"), [(1, 0), (3, 0), (2, 1 + 4), (8, 7 + 28), (32, 31 + 28)]
)
def test_planted_bank_conflicts_are_counted(stride, extra, monkeypatch):
    """A warp's words are one phase, and its packets four."""
    monkeypatch.setenv("JAX_OPS_EMULATOR_BANKS", "1")
    take_bank_counts()
    assert take_bank_counts(stride) == [5, extra]


@pytest.mark.parametrize("dtype_name", ["bfloat16", "float32"])
@pytest.mark.parametrize("channels", [32, 64, 128])
def test_the_kernels_have_no_bank_conflicts(channels, dtype_name, monkeypatch, rng):
    monkeypatch.setenv("JAX_OPS_EMULATOR_BANKS", "1")
    monkeypatch.setitem(backends.BACKENDS, "cpu", register_emulator())
    table, ones = rng.integers(-1, 520, (520, 2), np.int32), np.ones(channels, np.float32)

    def loss(x, weight):
        x = jax_ops.sparse_conv(jax_ops.lsq(x, 0.1, qmin=-8, qmax=7), weight, table)
        return jax_ops.group_norm_silu(x[None], ones, ones).sum()

    shapes = (520, channels), (2, channels, channels)
    arrays = [normal(rng, shape, jnp.dtype(dtype_name)) for shape in shapes]
    take_bank_counts()
    jax.block_until_ready(jax.jit(jax.grad(loss, (0, 1)))(*jax.device_put(arrays, CPU)))
    phases, extra_passes = take_bank_counts()
    assert phases > 1000 and extra_passes == 0


def cute_layout(header, traits, member):
    """From CuTe's source: the index that each (lane, value) of a layout maps to."""
    try:
        package = importlib.metadata.distribution("nvidia-cutlass")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the package nvidia-cutlass")
    folder = pathlib.Path(package.locate_file("cutlass_library/source/include/cute/atom"))
    source = (folder / header).read_text()
    parent, body = re.search(
        rf"_Traits<{traits}>\s*(?::\s*\w+<(\w+)>)?\s*{{(.*?)}};", source, re.S
    ).groups()
    if not (found := re.search(rf"using {member}\s*=\s*(.*?);", body, re.S)):
        return cute_layout(header, parent, member)
    text = found[1]
    if "<" not in text:
        text = re.search(rf"using {text}\s*=\s*(.*?);", source, re.S)[1]
    shape, stride = ast.literal_eval(re.sub(r"[A-Za-z_\s]", "", text).translate({60: "(", 62: ")"}))

    def indices(shape, stride):
        """The first mode changes fastest."""
        extents, steps = jax.tree.leaves(shape), jax.tree.leaves(stride)
        return np.dot(steps, np.unravel_index(np.arange(math.prod(extents)), extents, order="F"))

    return indices(shape[0], stride[0])[:, None] + indices(shape[1], stride[1])[None]


@pytest.mark.parametrize(
    ("choice", "traits", "dtype", "depth"),
    [
        (0, "SM80_16x8x16_F32F16F16F32_TN", np.float16, 16),
        (1, "SM80_16x8x16_F32BF16BF16F32_TN", jnp.bfloat16, 16),
        (2, "SM80_16x8x8_F32TF32TF32F32_TN", np.float32, 8),
    ],
)
def test_mma_has_cutes_fragment_layouts(choice, traits, dtype, depth, rng):
    a, b = rng.integers(-50, 50, (16, depth)), rng.integers(-50, 50, (8, depth))
    a_at, b_at, c_at = (cute_layout("mma_traits_sm80.hpp", traits, f"{x}Layout") for x in "ABC")
    fragments = a.ravel("F")[a_at], b.ravel("F")[b_at], np.zeros(b_at.shape)
    registers = np.concatenate(fragments, axis=1).astype(dtype).view(np.uint32)
    found = probe("instruction", choice, registers, (32, 4)).view(np.float32)
    assert_equal(found, (a @ b.T).ravel("F")[c_at])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("choice", "dtype", "depth"), [(0, np.float16, 16), (1, jnp.bfloat16, 16), (2, np.float32, 8)]
)
def test_mma_truncates_its_sums(choice, dtype, depth, sign):
    """The sums start at 2^23, where a float's last place is 1. Terms keep two bits beyond that."""

    def added(*terms):
        """The first four lanes hold the first row of `a`."""
        a, b = np.zeros((32, depth // 2), dtype), np.ones((32, depth // 4), dtype)
        a[: len(terms), 0] = np.multiply(sign, terms)
        start = np.full((32, 2), sign * 2**23, np.float32)
        registers = np.concatenate([each.view(np.uint32) for each in (a, b, start)], axis=1)
        return (
            sign * probe("instruction", choice, registers, (32, 4)).view(np.float32)[0, 0] - 2**23
        )

    assert added(0.75) == 0 and added(1.75) == 1
    assert added(0.25, 0.25, 0.25, 0.25) == 1
    assert added(0.375, 0.375, 0.375) == 0


@pytest.mark.parametrize(("choice", "traits"), [(3, "SM75_U32x4_LDSM_N"), (4, "SM75_U16x8_LDSM_T")])
def test_ldmatrix_has_cutes_layouts(choice, traits, rng):
    bits = rng.integers(2, size=4096, dtype=np.uint8)

    def registers(member):
        layout = cute_layout("copy_traits_sm75.hpp", traits, member)
        return np.packbits(bits[layout], axis=1, bitorder="little").view(np.uint32)

    rows = np.pad(registers("SrcLayout"), ((0, 0), (0, 4)))
    assert_equal(probe("instruction", choice, rows, (32, 4)), registers("DstLayout"))
