"""XLA's real GPU compiler takes every op. The checks are in gpu_compiler.py."""

import re
import shutil

import pytest

from tests.support import registry
from tests.support.builds import BUILD, ROOT
from tests.support.processes import run_pytest


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.op(*registry.NAMES)
def test_every_op_compiles_for_four_h100s(pytestconfig):
    plugin = ROOT / ".venv" / "gpu-compiler"
    assert plugin.is_dir(), "`make test` installs it"
    settings = max(BUILD.glob("CMakeFiles/*/CMakeCUDACompiler.cmake")).read_text()
    toolkit = re.search(r'TOOLKIT_ROOT "(.*)"', settings)[1]
    run_pytest(
        "tests/cuda/gpu_compiler.py",
        *(f"--op={name}" for name in pytestconfig.getoption("op") or ()),
        PYTHONPATH=str(plugin),
        JAX_PLATFORMS="cpu",
        JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1",
        JAX_ENABLE_COMPILATION_CACHE="false",
        XLA_FLAGS=f"--xla_gpu_cuda_data_dir={toolkit} --xla_gpu_autotune_level=0",
    )
