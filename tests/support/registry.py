"""Finds the ops: each has a file in tests/support/ops/, and every generic suite takes it from here.

It imports neither pytest nor jax_ops, so that a tool can plan its jobs before anything is built.
"""

import importlib

from tests.support.builds import ROOT

NAMES = sorted(path.stem for path in ROOT.glob("tests/support/ops/[!_]*.py"))
CONTRACT = "tests/ops/contract"
# The call layer has a kernel of its own, which belongs to no op.
SHARED_KERNEL, SHARED_KERNELS_TESTS = "ordered_sum", "tests/call_layer/test_ordered_sum.py"

# For `-k`. The twin never reaches a kernel, and compiling it would take most of the time.
KERNELS_ONLY = "not xla and not on_the_twin"
# For `-m`, which replaces the default choice, and so must leave out the sizes for a GPU itself.
NUMERICS = "numerics and not large and not huge"


def entry(name):
    return importlib.import_module(f"tests.support.ops.{name}").ENTRY


def table(field):
    """A table of all ops, such as "cases", with each op's name before its keys."""
    return {
        f"{name}-{key}": value
        for name in NAMES
        for key, value in getattr(entry(name), field).items()
    }


def cases_with_distinct_kernels():
    """One for each set of kernels, for a test that is about the handlers and not the values."""
    by_kernels = {case.kernels: (name, case) for name, case in table("cases").items()}
    return {name: case for name, case in by_kernels.values() if case.kernels}


def owner(path):
    """The op whose own tests a file holds: test_<op>.py or test_<op>_*.py, in ops/ or octree/."""
    if path.parent not in (ROOT / "tests" / "ops", ROOT / "tests" / "octree"):
        return None
    matching = [name for name in NAMES if f"{path.stem}_".startswith(f"test_{name}_")]
    return max(matching, key=len, default=None)


def own_tests(names):
    paths = sorted(ROOT.glob("tests/*/test_*.py"))
    return [path.relative_to(ROOT).as_posix() for path in paths if owner(path) in names]


def pytest_arguments(names):
    """Those that choose the contract and the own tests of these ops."""
    return [CONTRACT, *own_tests(names), *(f"--op={name}" for name in names)]


def kernels_tests(names):
    """Those, and the call layer's kernel too if they are all ops."""
    if list(names) == NAMES:
        return [CONTRACT, *own_tests(names), SHARED_KERNELS_TESTS]
    return pytest_arguments(names)
