"""The native modules that only the tests use. It imports no jax_ops, so they can stand in."""

import importlib.machinery
import importlib.util
import pathlib

ROOT = pathlib.Path(__file__).parents[2]
BUILD = ROOT / "build" / "dev"


def import_built(name):
    spec = importlib.machinery.PathFinder.find_spec(name, [str(BUILD / "tests")])
    assert spec, f"{name} is not built: run `make test-build`"
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
