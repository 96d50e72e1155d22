"""A pytest plug-in that chooses the tests: those of some ops, and a sample of their combinations.

JAX_OPS_EXHAUSTIVE says which ops get every combination: "none", which is the default, "changed",
"all", or their names with commas between them. JAX_OPS_SEED chooses another sample.
"""

import collections
import hashlib
import os

import pytest

from tests.support import fingerprints, registry

SEED = os.environ.get("JAX_OPS_SEED") or "0"
EXHAUSTIVE = os.environ.get("JAX_OPS_EXHAUSTIVE") or "none"


def exhaustive_ops(setting=EXHAUSTIVE):
    if setting == "none":
        return []
    if setting == "all":
        return registry.NAMES
    if setting == "changed":
        return fingerprints.changed()
    if not set(names := setting.split(",")) <= set(registry.NAMES):
        choices = f"none, changed, all or some of {','.join(registry.NAMES)}"
        raise pytest.UsageError(f"JAX_OPS_EXHAUSTIVE must be {choices}, got {setting!r}")
    return names


def ops_of(item):
    """The ops that a test belongs to, by its marker or by its file."""
    if marker := item.get_closest_marker("op"):
        return marker.args
    return (name,) if (name := registry.owner(item.path)) else ()


def group_of(item):
    """A key shared by tests that stand in for each other, and of how many one is kept."""
    function = item.parent.nodeid, item.originalname, ops_of(item)
    if marker := item.get_closest_marker("one_in"):
        return function, marker.args[0]
    if not (contract := item.get_closest_marker("contract")):
        return item.nodeid, 1
    params, (cases,) = dict(item.callspec.params), contract.args
    if "edge" in params and params.get("dtype", "float32") != "float32":
        return (*function, id(params["edge"])), 3
    takes_turns = "layout" if "layout" in params else "case"
    if takes_turns not in params or item.get_closest_marker("numerics"):
        return item.nodeid, 1
    if params.get("implementation") == "xla":
        return function, 2 * cases
    del params[takes_turns]
    return (*function, repr(params)), cases


def sample(items):
    """Each group's choice depends only on the seed and its own tests' names."""

    def rank(item):
        return hashlib.sha256(f"{SEED} {item.nodeid}".encode()).digest()

    groups = collections.defaultdict(list)
    for item in items:
        groups[group_of(item)].append(item)
    chosen = set()
    for (_, one_in), group in groups.items():
        chosen.update(sorted(group, key=rank)[::one_in])
    return chosen


def pytest_addoption(parser):
    about = "only the tests of this op; it may be given several times"
    parser.addoption("--op", action="append", choices=registry.NAMES, help=about)


@pytest.fixture
def chosen_ops(pytestconfig):
    """For a test that runs the ops' tests again in another process."""
    return pytestconfig.getoption("op") or registry.NAMES


@pytest.hookimpl(trylast=True)  # After `-k` and `-m`, so that a test that is asked for runs.
def pytest_collection_modifyitems(config, items):
    wanted = items
    if names := config.getoption("op"):
        wanted = [item for item in items if set(ops_of(item)) & set(names)]
    if EXHAUSTIVE == "all":
        chosen = set(wanted)
    else:
        in_full = set(exhaustive_ops())
        chosen = sample(wanted) | {item for item in wanted if set(ops_of(item)) & in_full}
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def pytest_terminal_summary(terminalreporter):
    if EXHAUSTIVE == "all":
        return
    terminalreporter.write_line(f"The sample has JAX_OPS_SEED={SEED}.")
    if names := exhaustive_ops():
        terminalreporter.write_line(f"Every combination ran for {', '.join(names)}.")
        if EXHAUSTIVE == "changed":
            terminalreporter.write_line("Their files have changed since `make fingerprints`.")
