"""Every kernel and every op's source has an entry in tests/support/ops/."""

import pytest

from jax_ops._core.ffi import backends
from tests.support import fingerprints, registry
from tests.support.builds import ROOT
from tests.support.kernels import register_emulator

ENTRIES = [registry.entry(name) for name in registry.NAMES]


def test_the_entries_cases_call_every_cpu_kernel():
    called = {registry.SHARED_KERNEL}.union(*(entry.cpu_kernels for entry in ENTRIES))
    assert set(backends.BACKENDS["cpu"].module.handlers) == called


def test_every_kernel_but_the_fused_ones_has_a_cuda_namesake():
    called = {registry.SHARED_KERNEL}.union(*(entry.kernels for entry in ENTRIES))
    emulated = {
        name for name in register_emulator().module.handlers if not name.startswith("probe")
    }
    assert emulated == called
    if "cuda" in backends.BACKENDS:
        assert set(backends.BACKENDS["cuda"].module.handlers) == called


def test_every_source_of_an_op_is_in_a_fingerprint():
    sources = {*ROOT.glob("jax_ops/**/_ops/**/*.py"), *ROOT.glob("csrc/*/*.*")}
    # The code that all ops share, the call layer's kernel and the octree builder.
    of_no_op = {ROOT / "csrc" / name for name in ("common", registry.SHARED_KERNEL, "octree")}
    left = sources.difference(*map(fingerprints.files_of, registry.NAMES))
    assert {path for path in left if path.parent not in of_no_op} == {
        ROOT / "jax_ops" / "_ops" / "__init__.py"
    }


@pytest.mark.parametrize("name", registry.NAMES)
def test_an_entry_is_complete(name):
    """An empty table would keep the op out of a suite."""
    entry = registry.entry(name)
    assert [source for source in entry.sources if not (ROOT / source).exists()] == []
    tables = "cases", "edges", "layouts", "larges", "random", *["plans"] * bool(entry.kernels)
    assert [table for table in tables if not getattr(entry, table)] == []
    assert entry.programs()


@pytest.mark.parametrize(
    ("path", "op"),
    [
        ("ops/test_lsq.py", "lsq"),
        ("ops/test_lsq_init.py", "lsq"),
        ("ops/test_lsq_dense_speed.py", "lsq_dense"),
        ("ops/test_lsqr.py", None),
        ("layers/test_lsq.py", None),
    ],
)
def test_a_file_belongs_to_the_op_with_the_longest_name_that_fits(path, op, monkeypatch):
    monkeypatch.setattr(registry, "NAMES", ["lsq", "lsq_dense"])
    assert registry.owner(ROOT / "tests" / path) == op
