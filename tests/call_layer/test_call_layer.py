"""Loading the native modules, and handlers that are called wrongly."""

import tomllib
import types

import jax
import numpy as np
import pytest
from packaging.requirements import Requirement

import jax_ops
from jax_ops._core.ffi import backends
from tests.support.arrays import assert_equal, normal
from tests.support.builds import ROOT
from tests.support.processes import run_python
from tests.support.sharding import mesh_of


@pytest.mark.parametrize("step", [(0, 1), (1, 0)])
def test_a_module_newer_than_jaxlib_is_refused_before_it_registers(step):
    major, minor = np.add(backends.runtime_ffi_version(), step).tolist()
    module = types.SimpleNamespace(ffi_version=(major, minor))  # Without handlers to register.
    with pytest.raises(ImportError, match=f"built for XLA FFI {major}.{minor}, but .*Upgrade"):
        backends.register("newer", module, "cpu")


def test_a_version_that_the_runtime_has_dropped_is_refused_and_jax_still_starts():
    """XLA takes handlers from version 0.1 on."""
    program = """
import types, jax, pytest
from jax_ops._core.ffi import backends
with pytest.raises(ImportError, match="built for XLA FFI 0.0, .* has dropped that version"):
    backends.register("older", types.SimpleNamespace(ffi_version=(0, 0)), "cpu")
assert jax.numpy.ones(2).sum() == 2
"""
    run_python("-c", program)


@pytest.mark.parametrize(("text", "cause"), [(None, "No such file"), ("", "it does not define")])
def test_a_missing_or_strange_header_is_named(text, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    if text is not None:
        (tmp_path / "xla/ffi/api").mkdir(parents=True)
        (tmp_path / "xla/ffi/api/c_api.h").write_text(text)
    with pytest.raises(ImportError, match=f"header .*c_api.h: {cause}"):
        backends.runtime_ffi_version()


@pytest.mark.parametrize("minor", range(11, 18))
def test_the_build_asks_for_one_jaxlib_on_each_python(minor):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    (jaxlib,) = (
        requirement
        for requirement in map(Requirement, listed)
        if requirement.name == "jaxlib"
        and requirement.marker.evaluate({"python_version": f"3.{minor}"})
    )
    # jaxlib 0.10.2 has no wheel for Python 3.15 or later.
    assert (str(jaxlib.specifier) == "==0.10.2") == (minor < 15)


def test_results_too_large_to_address_are_refused():
    """In a process of its own, since XLA would abort."""
    program = """
import jax, jax_ops, numpy as np, pytest
x, box, key = np.ones((4, 4, 1), "f"), np.float32([[0, 0, 3, 3]]), np.uint32([1, 2])
wide = np.ones((0, 0, 2**40), "f")
for call in (
    lambda: jax_ops.prroi_pool(x, box, 2**31),
    lambda: jax_ops.prroi_pool(x, box[:0], 2**40, implementation="xla"),
    lambda: jax.vmap(lambda box: jax_ops.prroi_pool(x, box, 2**26))(np.stack([box] * 4096)),
    lambda: jax_ops.dropout_mask(key, (2**32, 2**32), 0.1),
    lambda: jax_ops.dropout_mask(key, (2**32, 2**32), 0.1, axis=()),
    lambda: jax_ops.sparse_conv(np.ones((1, 0), "f"), wide, np.ones((2**30, 0), "i")),
):
    with pytest.raises(ValueError, match="must be small enough to address"):
        call()
"""
    run_python("-c", program)


@pytest.mark.parametrize("shape", [(8, 12, 6), (7, 5, 6)])
def test_dropouts_mask_does_not_depend_on_the_sharding(shape):
    key = jax.random.key(0)
    expected = jax_ops.dropout_mask(key, shape, 0.5)
    for spec in (jax.P("a", "b"), jax.P(None, None, ("a", "b")), jax.P("b", None, "a")):

        def draw(key, spec=spec):
            x = jax.lax.with_sharding_constraint(jax.numpy.ones(shape), spec)
            mask = jax.lax.with_sharding_constraint(jax_ops.dropout_mask(key, shape, 0.5), spec)
            return mask, jax_ops.dropout(key, x, 0.5) != 0

        with jax.set_mesh(mesh_of("Auto", (2, 2), ("a", "b"))):
            for mask in jax.jit(draw)(key):
                assert_equal(mask, expected)


def test_a_program_exported_for_one_device_is_right_on_several(rng):
    x, key = normal(rng, (8, 40)), np.uint32([1, 2])
    op = jax.jit(lambda x: jax_ops.dropout(key, x, 0.5))
    exported = jax.export.export(op, disabled_checks=jax_ops.export_checks())(x)
    sharding = jax.NamedSharding(mesh_of("Auto"), jax.P("a"))
    assert_equal(jax.jit(exported.call, out_shardings=sharding)(jax.device_put(x, sharding)), op(x))


def test_symbolic_shapes_are_refused():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4"), np.float32)
    with pytest.raises(ValueError, match=r"lsq_forward needs static shapes, got \(b, 4\)"):
        jax.export.export(jax.jit(lambda x: jax_ops.lsq(x, 1, qmin=0, qmax=3)))(x)


def test_a_cuda_module_that_does_not_load_is_reported(monkeypatch):
    def fail(name):
        raise ImportError("undefined symbol")

    monkeypatch.setattr(backends.importlib.util, "find_spec", lambda name: None)
    assert backends.import_cuda() is None
    monkeypatch.setattr(backends.importlib.util, "find_spec", lambda name: object())
    monkeypatch.setattr(backends.importlib, "import_module", fail)
    with pytest.raises(ImportError, match="built but does not load: undefined symbol"):
        backends.import_cuda()


ONE, FOUR = np.float32(1), np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("operands", "changes", "message"),
    [
        ((FOUR[:3], ONE, ONE), {}, "buffers disagree on a batch axis"),
        ((FOUR, FOUR, ONE), {}, r"scale must have shape \(\), got \(4\)"),
        ((FOUR, np.int32(1), ONE), {}, "scale must have dtype float32, got int32"),
        ((FOUR, np.int8(1), ONE), {}, "a buffer has a dtype that no kernel takes"),
        ((FOUR, ONE), {}, "varies must have one entry for each buffer"),
        ((FOUR, ONE), {"varies": np.int64([1, -1, 1])}, "zero_point is missing"),
        ((FOUR, ONE, ONE), {"batch_rank": 2}, "a buffer has fewer axes than batch_rank"),
        ((FOUR, ONE, ONE), {"convention": 3}, "convention must be 0, 1 or 2"),
        ((FOUR, ONE, ONE), {"qmin": 0.5}, "the attribute qmin must be an int64"),
    ],
)
def test_a_handler_checks_its_own_arguments(operands, changes, message):
    attributes = {"batch_rank": 1, "varies": np.int64([1, -1, -1, 1]), "moved_first": 0}
    attributes |= {"qmin": 0, "qmax": 3, "convention": 0, "codes": 0} | changes
    call = jax.ffi.ffi_call("jax_ops_lsq_forward", jax.ShapeDtypeStruct((4,), np.float32))
    typed = {name: np.asarray(value)[()] for name, value in attributes.items()}
    with pytest.raises((ValueError, RuntimeError), match=f"jax_ops_lsq_forward: {message}"):
        jax.block_until_ready(call(*operands, **typed))
