"""Thins out the tests that take longest to compile. `make test-all` keeps every combination.

The sample changes with the commit. JAX_OPS_SEED repeats one.
"""

import collections
import hashlib
import os
import pathlib
import subprocess

EXHAUSTIVE = bool(os.environ.get("JAX_OPS_EXHAUSTIVE"))


def _commit():
    """Outside a git checkout, there is one fixed sample."""
    command = "git rev-parse --short HEAD || echo none"
    folder = pathlib.Path(__file__).parent
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    return done.stdout.strip()


# Through the environment, so that every process of one run takes the same sample.
SEED = os.environ["JAX_OPS_SEED"] = os.environ.get("JAX_OPS_SEED") or _commit()


def group_of(item):
    """A key shared by tests that stand in for each other, and of how many one is kept."""
    function = item.parent.nodeid, item.originalname
    if marker := item.get_closest_marker("one_in"):
        return function, marker.args[0]
    params = dict(item.callspec.params) if hasattr(item, "callspec") else {}
    if "edge" in params and params.get("dtype", "float32") != "float32":
        return (*function, id(params["edge"])), 3
    if "case" in params and item.get_closest_marker("numerics"):
        return item.nodeid, 1
    if item.cls and (name := next((n for n in ("case", "layout") if n in params), None)):
        cases = len(getattr(item.cls, name + "s"))
        del params[name]
        if params.get("implementation") == "xla":
            return function, 2 * cases
        return (*function, repr(params)), cases
    return item.nodeid, 1


def choose(items):
    """By a hash of the seed and the names, so that the cases take turns."""

    def rank(item):
        return hashlib.sha256(f"{SEED} {item.nodeid}".encode()).digest()

    groups = collections.defaultdict(list)
    for item in items:
        groups[group_of(item)].append(item)
    chosen = set()
    for (_, one_in), group in groups.items():
        chosen.update(sorted(group, key=rank)[::one_in])
    return chosen
