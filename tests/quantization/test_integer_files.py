"""The files of `save_quantized`: what they hold, and what loading says of a bad one."""

import json
import os
import re
import stat
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from flax import nnx

from jax_ops.nnx import calibrate, load_quantized, quantize_model, save_quantized, to_integer
from tests.support.arrays import assert_equal, normal
from tests.support.processes import run_python

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")


class Model(nnx.Module):
    def __init__(self, width=24, dtype=jnp.float32, use_bias=True, seed=0):
        rngs = nnx.Rngs(seed)
        self.first = nnx.Linear(70, width, use_bias=use_bias, rngs=rngs)
        self.norm = nnx.BatchNorm(width, param_dtype=dtype, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.last = nnx.Linear(width, 3, rngs=rngs)
        self.extras = nnx.Variable({"half": jnp.full((2, 3), seed, jnp.bfloat16), "count": seed})
        self.turned = nnx.data(np.arange(6, dtype=np.float32).reshape(2, 3).T + seed)

    def __call__(self, x):
        return self.last(self.dropout(self.norm(self.first(x))))


X = normal(np.random.default_rng(0), (5, 70))


@pytest.fixture(scope="module")
def quantized():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        model = Model(seed=3)
        model(X)  # It moves the statistics and the count of keys.
        model = quantize_model(model, weight_bits=4, overrides={"last": {"input_bits": 6}})
        calibrate(model, [X])
    return model


@pytest.fixture
def file(quantized, tmp_path):
    save_quantized(quantized, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def assert_refused(file, cause, model=None):
    with pytest.raises(ValueError, match=f"{re.escape(str(file))}.*{cause}"):
        load_quantized(model or nnx.eval_shape(Model), file)


def rewrite(file, change):
    """`change(arrays, metadata)` edits them in place."""
    with safetensors.safe_open(file, "numpy") as old:
        arrays, metadata = safetensors.numpy.load_file(file), old.metadata()
    change(arrays, metadata)
    safetensors.numpy.save_file(arrays, file, metadata)


@pytest.mark.parametrize(
    "structure", [Model, lambda: nnx.eval_shape(Model)], ids=["real", "shapes"]
)
def test_every_variable_comes_back_and_the_structure_is_not_changed(quantized, file, structure):
    given = structure()
    loaded, integer = load_quantized(given, str(file)), to_integer(quantized)
    assert type(given.first) is nnx.Linear and loaded.dropout.deterministic
    assert_equal(loaded(X), integer(X))
    for model in (loaded, integer):
        model.train()
    assert_equal(loaded(X), integer(X))  # The dropout goes on from the same key.
    jax.tree.map(assert_equal, loaded.extras.get_value(), integer.extras.get_value())
    assert_equal(loaded.turned, integer.turned)


def test_an_integer_model_saves_the_same_arrays_again(file, tmp_path):
    save_quantized(load_quantized(Model(), file), tmp_path / "again")
    first, second = (safetensors.numpy.load_file(own) for own in (file, tmp_path / "again"))
    jax.tree.map(assert_equal, first, second)
    assert {name for name in first if name.startswith("first")} == {
        "first.bias",
        "first.packed.steps",
        "first.packed.words",
    }


def test_a_file_that_is_cut_anywhere_or_is_of_another_kind(file):
    whole = file.read_bytes()
    claims = ((size).to_bytes(8, "little") + whole[8:] for size in (2**63, 2**40, 99_000_000, 0))
    cut = (whole[:size] for size in (0, 5, 8, 300, len(whole) // 2, len(whole) - 1))
    for contents in (*cut, *claims, whole + b"\0", b"PK\3\4" * 99, b"version https://git-lfs\n"):
        file.write_bytes(contents)
        assert_refused(file, "be a whole safetensors file")
    for metadata in (None, {"format": "pt"}):
        safetensors.numpy.save_file({"first.kernel": X}, file, metadata)
        assert_refused(file, "come from save_quantized")


def test_a_later_version(file):
    rewrite(file, lambda _, metadata: metadata.update(version="2"))
    assert_refused(file, "format version 1 .*upgrade jax_ops.*'2'")


def test_damage_that_keeps_the_size(file):
    whole = file.read_bytes()
    for damaged in (whole[:-300] + bytes(300), whole.replace(b'bits\\": 6', b'bits\\": 7')):
        assert damaged != whole
        file.write_bytes(damaged)
        assert_refused(file, "match its checksum")


@pytest.mark.parametrize(
    "value", [None, -1, 0, 10**30, 1.5, "a", [], [10**12, 10**12], {}, True], ids=str
)
def test_any_entry_of_the_description_may_be_nonsense(file, value):
    whole = file.read_bytes()
    with safetensors.safe_open(file, "numpy") as opened:
        layers = json.loads(opened.metadata()["layers"])
    changes = [value, {**layers, "last": value}]
    changes += [{**layers, "last": {**layers["last"], key: value}} for key in layers["last"]]
    for changed in (own for own in changes if json.dumps(own) != json.dumps(layers)):
        file.write_bytes(whole)
        rewrite(file, lambda _, metadata, own=changed: metadata.update(layers=json.dumps(own)))
        assert_refused(file, "must")


def test_a_model_that_is_not_the_files(file):
    renamed, other_kind = Model(), Model()
    renamed.head = renamed.last
    del renamed.last
    other_kind.last = nnx.Conv(24, 3, 1, rngs=nnx.Rngs(0))
    for model, cause in [
        (Model(width=25), r"'first' must have a kernel of float32\[70, 24\].*\[70, 25\]"),
        (Model(use_bias=False), "1 only in the file, such as 'first.bias'"),
        (Model(dtype=jnp.bfloat16), "'norm.bias' must have dtype float32.*got bfloat16"),
        (renamed, "'last' must be a Linear.*no such layer"),
        (other_kind, "'last' must be a Linear.*a Conv"),
    ]:
        assert_refused(file, cause, model)


def test_arrays_that_are_missing_or_of_another_shape(file):
    rewrite(file, lambda arrays, _: arrays.update({"first.packed.words": np.zeros(3, np.uint32)}))
    assert_refused(file, r"'first.packed.words' must have shape \(3,\)")
    rewrite(file, lambda arrays, _: arrays.pop("norm.mean"))
    assert_refused(file, "1 only in the model, such as 'norm.mean'")


def test_paths_that_name_no_file(quantized, tmp_path):
    for path, error in [
        (tmp_path / "no" / "file", FileNotFoundError),
        (tmp_path, IsADirectoryError),
    ]:
        for use in (save_quantized, load_quantized):
            with pytest.raises(error, match=re.escape(str(path))):
                use(quantized, path)


@pytest.mark.parametrize("error", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_earlier_file_whole(file, error, monkeypatch):
    def fail(descriptor):
        raise error

    before = file.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        save_quantized(quantize_model(Model(), weight_bits=2), file)
    assert file.read_bytes() == before and list(file.parent.iterdir()) == [file]


def test_a_link_is_followed_and_the_file_has_the_usual_permissions(file, tmp_path):
    (link := tmp_path / "link").symlink_to(file)
    before = file.read_bytes()
    save_quantized(quantize_model(Model(), weight_bits=2), link)
    (plain := tmp_path / "plain").touch()
    assert link.is_symlink() and file.read_bytes() != before
    assert stat.S_IMODE(file.stat().st_mode) == stat.S_IMODE(plain.stat().st_mode)


def test_loading_never_holds_the_float_weights(tmp_path):
    """In floating point they would take 256 MB, and the file has 32."""
    program = f"""
import resource, jax, numpy as np
from flax import nnx
from jax_ops.nnx import load_quantized, save_quantized
from jax_ops.nnx._quantization.integer import conversion, kernels

make = lambda: nnx.Linear(8192, 8192, use_bias=False, rngs=nnx.Rngs(0))
layer, form = nnx.eval_shape(make), kernels.KernelForm((8192, 8192), "float32", 4, (1,), 1, None)
arrays = np.zeros((512, 1024, 16), np.uint32), np.ones((512, 1, 16), np.float32)
conversion.replace_kernel(layer, kernels.PackedKernel(*arrays, form), None)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
save_quantized(layer, {str(tmp_path / "large")!r})
loaded = load_quantized(nnx.eval_shape(make), {str(tmp_path / "large")!r})
assert not loaded(np.ones(8192, np.float32)).any()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    # A process starts with its parent's peak, so its parent must be a small one.
    launch = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
    rise = int(run_python("-c", launch, "-c", program).stdout)
    assert 30e6 < rise * (1 if sys.platform == "darwin" else 1024) < 230e6


class WithTable(nnx.Module):
    def __init__(self, table):
        self.layer, self.table = nnx.Linear(70, 4, rngs=nnx.Rngs(0)), table

    def __call__(self, x):
        return self.layer(x) + self.table


def test_plain_arrays_come_back_as_they_were(tmp_path):
    def make():
        table = jnp.sin(jnp.arange(4.0))
        return nnx.List([WithTable(table), WithTable(table)])

    quantized = quantize_model(make(), weight_bits=4)
    save_quantized(quantized, tmp_path / "file")
    loaded = load_quantized(nnx.eval_shape(make), tmp_path / "file")
    for found, expected in zip(loaded, to_integer(quantized), strict=True):
        assert_equal(found(X), expected(X))
    large = np.array([2**40 + 5])
    save_quantized(quantize_model(WithTable(large), weight_bits=4), tmp_path / "file")
    assert_equal(load_quantized(WithTable(0 * large), tmp_path / "file").table, large)


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    def quantised(table=0):
        return quantize_model(WithTable(table), weight_bits=4)

    cast = to_integer(quantised())
    cast.layer.packed.steps.set_value(cast.layer.packed.steps[...].astype(jnp.bfloat16))
    for model, cause in [
        (cast, "keep its steps in float32"),
        (quantised(jnp.ones(4, jnp.float8_e4m3fn)), "'table' must have a usual dtype"),
        (nnx.eval_shape(quantised), "hold arrays, got only the shape"),
    ]:
        with pytest.raises(ValueError, match=cause):
            save_quantized(model, tmp_path / "file")
    assert not list(tmp_path.iterdir())


def test_an_array_of_a_dtype_that_numpy_lacks(file):
    rewrite(file, lambda arrays, _: arrays.update({"last.bias": np.ones(3, jnp.float8_e4m3fn)}))
    assert_refused(file, "'last.bias' must have a dtype that save_quantized writes, got F8_E4M3")
