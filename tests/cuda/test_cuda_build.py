"""What nvcc made of the kernels. `make test` keeps the PTX, and fails if ptxas reports a spill."""

import dataclasses
import functools
import re
import shutil
import subprocess

import pytest

from jax_ops._core.ffi import backends
from tests.support import registry
from tests.support.builds import BUILD
from tools.gpu import kernel_budgets, sass

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@functools.cache
def kernels_for(architecture):
    """The PTX of each kernel, by its mangled name."""
    paths = list(BUILD.glob(f"ptx/*/*.compute_{architecture}.ptx"))
    assert paths, "run `make test-build`"
    entries = [entry for path in paths for entry in path.read_text().split(".entry ")[1:]]
    return {entry.split("(")[0]: entry for entry in entries}


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def kernels(request):
    return kernels_for(request.param)


def test_the_module_loads_without_a_driver():
    assert "cuda" in backends.BACKENDS


def plain_names(mangled):
    """Kernels' names, or those in their Listings, with template arguments but no parameters."""
    spelt = subprocess.check_output(["c++filt", "--types", *mangled], text=True).splitlines()
    name = r"jax_ops::(?!Listing<).*?[\w>](?=\(|>$)"
    return {re.search(name, line)[0] for line in spelt}


def test_every_kernel_in_the_ptx_is_loaded_before_a_program_starts():
    module = backends.BACKENDS["cuda"].module
    assert all(set(stages) == {"initialize", "execute"} for stages in module.handlers.values())
    entries = plain_names(kernels_for(90))
    assert len(entries) == len(kernels_for(90))
    assert plain_names(module.launchable_names()) == entries


def test_nothing_but_a_launch_is_left_for_the_driver_to_do_while_a_program_runs():
    """Other calls, such as a memset, may load something too."""
    objects = BUILD.glob("CMakeFiles/cuda_kernels.dir/**/*.o")
    objects = [path for path in objects if path.name != "driver.cu.o"]
    listing = subprocess.check_output(["nm", "--undefined-only", *objects], text=True)
    assert set(re.findall(r" U (cu[a-zA-Z]\w+)", listing)) == {
        "cudaLaunchKernel",
        "cudaGetErrorString",
    }


@pytest.mark.parametrize(
    ("name", "count", "instructions"),
    [row for op in registry.NAMES for row in registry.entry(op).ptx],
)
def test_kernels_use_the_intended_instructions(kernels, name, count, instructions):
    chosen = [code for mangled, code in kernels.items() if re.search(name, mangled)]
    assert len(chosen) == count
    for instruction in instructions:
        assert all(re.search(instruction, code) for code in chosen), instruction


def test_sm_75_has_every_kernel_and_multiplies_float16_on_tensor_cores():
    old, new = kernels_for(75), kernels_for(90)
    assert old.keys() == new.keys()
    convolutions = [name for name in old if re.search("Convolve|SumWeightGradient", name)]
    multiplying = [name for name in convolutions if "mma.sync" in old[name]]
    assert len(multiplying) == 4 and all("7Float16" in name for name in multiplying)


def test_main_loops_keep_to_their_budgets(standard_promotion):
    too_tight = dataclasses.replace(kernel_budgets.BUDGETS[0], label="planted", most=5)
    assert kernel_budgets.check([*kernel_budgets.BUDGETS, too_tight]) == ["planted"]


def test_a_loop_is_counted_without_its_slow_path():
    program = [
        "MOV R0, RZ",
        "@P0 LDG.E.128 R4, [R2]",
        "@P1 BRA 0x50",
        "MUFU.RCP R1, R4",
        "CALL.REL 0xa0",
        "@P2 BRA 0x80",  # The way round the store is shorter, but leaves work undone.
        "FMUL R4, R4, R1",
        "STG.E.128 [R2], R4",
        "@P3 BRA 0x10",
        "EXIT",
    ]
    listing = "".join(f"/*{16 * index:04x}*/  {line} ;\n" for index, line in enumerate(program))
    assert sass.main_loop(sass.parse(listing), sass.WIDE_LOAD) == (6, 1)


@pytest.mark.parametrize(
    ("block", "count"),
    [((128, 254, 75_000), 1), ((256, 128, 0), 2), ((256, 129, 0), 1), ((256, 16, 0), 6)],
)
def test_the_blocks_that_fit_100_kilobytes(block, count):
    assert kernel_budgets.SMALL.blocks(*block) == count


def test_only_reversing_a_table_uses_atomics_and_those_are_on_integers(kernels):
    found = {
        ("FindHeads" in name, instruction)
        for name, code in kernels.items()
        for instruction in re.findall(r"\b(?:atom|red)\.\S+", code)
    }
    assert found and all(allowed and kind.endswith(".max.s32") for allowed, kind in found)


def test_the_builds_flags_turn_a_spill_into_an_error(tmp_path):
    flags = re.search(r"--Werror=all-warnings .*?-Xptxas=\S+", (BUILD / "build.ninja").read_text())
    source = tmp_path / "spill.cu"
    source.write_text("""
__global__ void Spill(volatile float* data) {
  float values[100];
  _Pragma("unroll") for (int i = 0; i < 100; ++i) values[i] = data[i];
  _Pragma("unroll") for (int i = 0; i < 100; ++i) data[99 - i] = values[i];
}""")
    command = ["nvcc", "-cubin", "-arch=sm_80", *flags[0].split(), source]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0
    squeezed = subprocess.run([*command, "-maxrregcount=32"], cwd=tmp_path, capture_output=True)
    assert squeezed.returncode and b"spill" in squeezed.stdout + squeezed.stderr
