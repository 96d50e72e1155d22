"""Programs and checkpoints that earlier releases wrote still load, and give the same numbers.

The programs also freeze each custom call's operands, results and attributes: a handler that
changed any of them would refuse these calls or give other values. A CUDA program holds the size of
its scratch too, so a kernel that lays its scratch out anew needs a new target.
"""

import dataclasses

import jax
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

import jax_ops
import jax_ops.linen
import jax_ops.nnx
from tests.stored import checkpoints
from tests.stored.record_quantized import EveryKind
from tests.support.arrays import assert_close, refused
from tests.support.data import DATA, load
from tests.support.kernels import kernel_calls
from tests.support.processes import run_python
from tests.support.stored_inputs import TREE, two_by_two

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
            inputs = jax.device_put(inputs, jax.NamedSharding(two_by_two(), jax.P()))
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
import sys
import tests.conftest
from tests.support import builds
sys.modules["jax_ops._cpu_baseline"] = builds.import_built("_emulator")
from tests.stored.test_stored import check_cuda_programs
check_cuda_programs()
"""
    variables = {"JAX_OPS_CPU_ISA": "baseline", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    run_python("-c", program, JAX_PLATFORMS="cpu", **variables)


def test_a_stored_program_calls_every_target():
    """A new kernel needs a recording, by record.py, before it is released."""
    called = set()
    for arrays in map(load, files("programs")):
        for layout in ("single", "sharded"):
            program = jax.export.deserialize(bytearray(arrays[f"cpu_{layout}"]))
            called.update(kernel_calls(program.mlir_module() + program.vjp().mlir_module()))
    targets = {check.is_custom_call() for check in jax_ops.export_checks()}
    assert {f"jax_ops_{name}" for name in called} == targets


@each_file("trees")
def test_a_stored_program_that_takes_an_octree(path):
    arrays = load(path)
    assert_close(jax.export.deserialize(bytearray(arrays["program"])).call(TREE), arrays["y"])


@each_file("nnx")
def test_a_stored_nnx_checkpoint(path, standard_promotion):
    arrays, (make, *args) = load(path), checkpoints.nnx_layers()[path.stem]
    layer, state = nnx.eval_shape(lambda: make(rngs=nnx.Rngs(1))), under("state/", arrays)
    state = flatten_dict(jax_ops.nnx.upgrade_state(unflatten_dict(state, sep="/")), sep="/")
    variables = checkpoints.nnx_variables(layer)
    assert variables.keys() == state.keys()
    for name, variable in variables.items():
        is_key = isinstance(variable, nnx.RngKey)
        value = jax.random.wrap_key_data(state[name]) if is_key else jax.numpy.asarray(state[name])
        assert (value.shape, value.dtype) == (variable.shape, variable.dtype)
        variable.set_value(value)
    assert_close(checkpoints.call_nnx(layer, *args), arrays["training"])
    layer.eval()
    assert_close(checkpoints.call_nnx(layer, *args), arrays["evaluation"])


@each_file("linen")
def test_a_stored_linen_checkpoint(path, standard_promotion):
    arrays, (layer, *args) = load(path), checkpoints.linen_layers()[path.stem]
    state = jax_ops.linen.upgrade_state(unflatten_dict(under("state/", arrays), sep="/"))
    fresh = jax.eval_shape(lambda: checkpoints.Parent(layer).init(jax.random.key(1), *args))
    assert flatten_dict(fresh, sep="/").keys() == flatten_dict(state, sep="/").keys()
    y, _ = checkpoints.call_linen(layer, state, *args)
    assert_close(y, arrays["training"])


@each_file("quantized")
def test_a_stored_quantised_model(path, standard_promotion):
    structure = nnx.eval_shape(lambda: EveryKind(nnx.Rngs(1)))
    outputs = jax_ops.nnx.load_quantized(structure, path.with_suffix(".safetensors"))()
    for name, expected in load(path).items():
        assert_close(outputs[name], expected)
