"""Every public function and layer documents its arguments, and its examples run."""

import dataclasses
import doctest
import importlib.metadata
import inspect
import re

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

import jax_ops
import jax_ops.linen
import jax_ops.nnx
from tests.support.builds import ROOT

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (
        jax_ops,
        jax_ops.octree,
        jax_ops.octree.augment,
        jax_ops.voxels,
        jax_ops.nnx,
        jax_ops.linen,
    )
    for name in module.__all__
    if name not in ("octree", "augment", "voxels")
}


def undocumented(names, docstring):
    described = re.findall(r"^ +\**(\w+): ", docstring or "", re.M)
    return [name for name in names if name not in ("self", *described) and name[0] != "_"]


@pytest.mark.parametrize("name", [name for name in PUBLIC if not name.endswith("Error")])
def test_every_argument_is_described(name):
    thing = PUBLIC[name]
    if inspect.isclass(thing) and issubclass(thing, linen.Module):
        base = next(base for base in thing.__mro__ if base.__module__.startswith("flax."))
        inherited = {*getattr(base, "__dataclass_fields__", ()), "parent", "name"}
        names = [field.name for field in dataclasses.fields(thing) if field.name not in inherited]
    elif hasattr(thing, "_fields"):
        names = thing._fields
    else:
        names = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing).parameters
    assert thing.__doc__ and undocumented(names, thing.__doc__) == []
    if inspect.isclass(thing) and issubclass(thing, linen.Module | nnx.Module):
        call = thing.__call__
        assert undocumented(inspect.signature(call).parameters, call.__doc__) == []


@pytest.mark.parametrize("name", [name for name in PUBLIC if ">>>" in PUBLIC[name].__doc__])
def test_the_examples_run(name, standard_promotion, quick_compiles):
    names = {"jax": jax, "jnp": jnp, "jax_ops": jax_ops, "nnx": nnx}
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    assert doctest.DocTestRunner(verbose=False).run(test).failed == 0


def test_the_reference_lists_every_public_name():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    packages = set(re.findall(r"^::: (\S+)", pages, re.M))
    assert packages == {name.rpartition(".")[0] for name in PUBLIC}


def test_the_version_is_the_packages():
    assert jax_ops.__version__ == importlib.metadata.version("jax_ops")
