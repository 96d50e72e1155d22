"""Thins out the tests that take longest to compile. `make test-all` keeps every combination."""

import collections
import os
import zlib

EXHAUSTIVE = bool(os.environ.get("JAX_OPS_EXHAUSTIVE"))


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
    """By a hash of the names, so that the cases take turns and every run is the same."""
    groups = collections.defaultdict(list)
    for item in items:
        groups[group_of(item)].append(item)
    chosen = set()
    for (_, one_in), group in groups.items():
        chosen.update(sorted(group, key=lambda item: zlib.crc32(item.nodeid.encode()))[::one_in])
    return chosen
