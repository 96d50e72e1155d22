"""Pickles of earlier releases name private modules that have moved. They still open."""

import functools
import lzma
import pickle
import pkgutil
import sys

import jax
import pytest

import jax_ops
from jax_ops._stored.names import MOVED
from tests.stored import record_pickles as recipes
from tests.support.arrays import assert_close
from tests.support.data import DATA
from tests.support.processes import run_python

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")

RELEASES = "7098379", "fa016b6"


@functools.cache
def stored_by(release):
    return pickle.loads(lzma.decompress((DATA / "pickles" / f"{release}.pickle.xz").read_bytes()))


def each_layer(framework):
    pairs = [(release, name) for release in RELEASES for name in stored_by(release)[framework]]
    return pytest.mark.parametrize(("release", "name"), pairs)


@pytest.mark.parametrize("release", RELEASES)
def test_every_public_name_is_found(release):
    for name, pickled in stored_by(release)["public"].items():
        assert pickle.loads(pickled) is pkgutil.resolve_name(name), name


@each_layer("nnx")
def test_an_nnx_layer_gives_its_outputs(release, name):
    pickled, outputs = stored_by(release)["nnx"][name]
    # A layer that is pickled again must not lose what it was given on the way in.
    layer = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    recipes.fill_weights(layer)
    _, *args = (recipes.LAYERS | recipes.LATER_LAYERS)[name]
    assert outputs[0].any()
    for found, expected in zip(recipes.call_nnx(layer, *args), outputs, strict=True):
        assert_close(found, expected)


@each_layer("linen")
def test_a_linen_layer_gives_its_outputs(release, name):
    pickled, (expected,) = stored_by(release)["linen"][name]
    _, *args = recipes.LINEN_LAYERS[name]
    assert_close(recipes.call_linen(pickle.loads(pickled), *args)[0], expected)


@pytest.mark.parametrize("release", RELEASES)
def test_the_treedef_of_an_octree(release):
    structure = pickle.loads(stored_by(release)["treedef"])
    leaves, todays_structure = jax.tree.flatten(recipes.TREE)
    assert jax.tree.structure(structure.unflatten(leaves)) == todays_structure


@pytest.mark.parametrize("name", ["jax_ops.nnx:OctreeResNet", "jax_ops:export_checks"])
def test_a_process_that_has_imported_nothing_finds_a_name(name, tmp_path):
    (tmp_path / "pickled").write_bytes(stored_by("7098379")["public"][name])
    program = "import pickle; print(pickle.load(open('pickled', 'rb')).__name__)"
    assert run_python("-c", program, cwd=tmp_path).stdout.strip() == name.partition(":")[2]


def test_the_table_leads_to_what_exists():
    for moved in MOVED.values():
        for old, new in moved.items():
            found = pkgutil.resolve_name(new)
            assert ":" not in old or pkgutil.resolve_name(old) is found


def test_a_name_that_never_existed_is_an_attribute_error():
    assert sys.modules["jax_ops._lsq"].lsq is jax_ops.lsq
    with pytest.raises(AttributeError, match="no_such_name"):
        pickle.loads(b"cjax_ops._lsq\nno_such_name\n.")
