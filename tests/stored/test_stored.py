"""Programs and checkpoints that earlier releases wrote still load, and give the same numbers.

The programs also freeze each custom call's operands, results and attributes: a handler that
changed any of them would refuse these calls or give other values.
"""

import dataclasses
import json

import jax
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

import jax_ops
import jax_ops.linen
import jax_ops.nnx
from jax_ops._core.ffi import backends
from tests.stored import record as stored
from tests.support.helpers import DATA, assert_close, kernel_calls, load, refused, run_python

pytestmark = pytest.mark.usefixtures("quick_compiles")


def files(kind):
    paths = sorted(DATA.glob(f"stored/*/{kind}/*.npz"))
    assert paths
    return paths


def each_file(kind):
    return pytest.mark.parametrize("path", files(kind), ids=lambda p: f"{p.parts[-3]}-{p.stem}")


def under(prefix, arrays):
    return {key.removeprefix(prefix): v for key, v in arrays.items() if key.startswith(prefix)}


def check_program(arrays, platform, layout):
    """Runs a stored program and its stored gradient, whichever platform they were made for."""
    forward = jax.export.deserialize(bytearray(arrays[f"{platform}_{layout}"]))
    args, gradients = ([*under(name, arrays).values()] for name in ("argument_", "gradient_"))
    here = ("cuda",) if jax.default_backend() == "gpu" else ("cpu",)
    for program, inputs, expected in (
        (forward, args, [arrays["y"]]),
        (forward.vjp(), [*args, arrays["dy"]], gradients),
    ):
        if layout == "sharded":
            inputs = jax.device_put(inputs, jax.NamedSharding(stored.two_by_two(), jax.P()))
        found = jax.jit(dataclasses.replace(program, platforms=here).call)(*inputs)
        for array, wanted in zip(jax.tree.leaves(found), expected, strict=True):
            assert_close(array, wanted)


@each_file("programs")
@pytest.mark.parametrize("layout", ["single", "sharded"])
def test_a_stored_program_and_its_gradient(path, layout):
    if layout == "sharded" and jax.device_count() < 4:
        pytest.skip("needs four devices")
    check_program(load(path), "cuda" if jax.default_backend() == "gpu" else "cpu", layout)


def test_a_stored_program_still_refuses():
    platform = "cuda" if jax.default_backend() == "gpu" else "cpu"
    arrays = load(DATA / "stored/5/programs/refusal.npz")
    program = jax.export.deserialize(bytearray(arrays[f"{platform}_single"]))
    with refused("x is too large"):
        program.call(arrays["argument_0"] + 10).block_until_ready()


def check_cuda_programs():
    for path in files("programs"):
        for layout in ("single", "sharded"):
            print(path.stem, layout, flush=True)
            check_program(load(path), "cuda", layout)


def test_the_stored_cuda_programs_in_the_emulator():
    """The emulator takes the CPU module's place, and so its targets' names."""
    program = """
import sys, builds, conftest
sys.modules["jax_ops._cpu_baseline"] = builds.import_built("_emulator")
from tests.stored import test_stored
test_stored.check_cuda_programs()
"""
    variables = {"JAX_OPS_CPU_ISA": "baseline", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    run_python("-c", program, PYTHONPATH="tests", JAX_PLATFORMS="cpu", **variables)


def test_a_stored_program_calls_every_target():
    """A new kernel needs a recording, by tests/stored.py, before it is released."""
    called = set()
    for arrays in map(load, files("programs")):
        for layout in ("single", "sharded"):
            program = jax.export.deserialize(bytearray(arrays[f"cpu_{layout}"]))
            called.update(kernel_calls(program.mlir_module() + program.vjp().mlir_module()))
    targets = {check.is_custom_call() for check in jax_ops.export_checks()}
    assert {f"jax_ops_{name}" for name in called} == targets


@each_file("scratch")
def test_no_kernel_asks_for_more_scratch_than_a_release_did(path):
    if "cuda" not in backends.BACKENDS:
        pytest.skip("built without nvcc")
    for *call, size in json.loads(load(path)["calls"].tobytes()):
        assert backends.BACKENDS["cuda"].module.scratch_bytes(*call) <= max(size, 1), call


@each_file("trees")
def test_a_stored_program_that_takes_an_octree(path):
    arrays = load(path)
    assert_close(
        jax.export.deserialize(bytearray(arrays["program"])).call(stored.TREE), arrays["y"]
    )


@each_file("nnx")
def test_a_stored_nnx_checkpoint(path, standard_promotion):
    arrays, (make, *args) = load(path), stored.nnx_layers()[path.stem]
    layer, state = nnx.eval_shape(lambda: make(rngs=nnx.Rngs(1))), under("state/", arrays)
    state = flatten_dict(jax_ops.nnx.upgrade_state(unflatten_dict(state, sep="/")), sep="/")
    variables = stored.nnx_variables(layer)
    assert variables.keys() == state.keys()
    for name, variable in variables.items():
        is_key = isinstance(variable, nnx.RngKey)
        value = jax.random.wrap_key_data(state[name]) if is_key else jax.numpy.asarray(state[name])
        assert (value.shape, value.dtype) == (variable.shape, variable.dtype)
        variable.set_value(value)
    assert_close(stored.call_nnx(layer, *args), arrays["training"])
    layer.eval()
    assert_close(stored.call_nnx(layer, *args), arrays["evaluation"])


@each_file("linen")
def test_a_stored_linen_checkpoint(path, standard_promotion):
    arrays, (layer, *args) = load(path), stored.linen_layers()[path.stem]
    state = jax_ops.linen.upgrade_state(unflatten_dict(under("state/", arrays), sep="/"))
    fresh = jax.eval_shape(lambda: stored.Parent(layer).init(jax.random.key(1), *args))
    assert flatten_dict(fresh, sep="/").keys() == flatten_dict(state, sep="/").keys()
    y, _ = stored.call_linen(layer, state, *args)
    assert_close(y, arrays["training"])
