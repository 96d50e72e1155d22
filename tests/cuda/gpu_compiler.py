"""Compiles the ops with XLA's GPU compiler, for four H100s that are not there.

test_gpu_compiler.py runs this file in a process that has the compiler.
"""

import json
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import xla_bridge
from jax.experimental import topologies

import jax_ops
from jax_ops._core.ffi import backends
from jax_ops._core.refusal import refuse_if
from tests.support.entry import each
from tests.support.kernels import kernel_calls, own_kernels
from tests.support.ops import lsq, resblock
from tests.support.sharding import collectives, with_gradients

# As XLA's GpuTargetConfigProto. The figures are those of NVIDIA's data sheet for the SXM5 card.
# Without the card's two versions, XLA would keep every custom call out of CUDA graphs.
H100 = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version {{ major: 13 }}
dnn_version_info {{ major: 9 minor: 12 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }}
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: {80 * 10**9}
  memory_bandwidth: {3350 * 10**9}
  l2_cache_size: {50 * 2**20}
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: {2**16}
  registers_per_core_limit: {2**16}
  shared_memory_per_block: {48 * 2**10}
  shared_memory_per_block_optin: {227 * 2**10}
  shared_memory_per_core: {228 * 2**10}
  block_dim_limit_x: {2**31 - 1}
  block_dim_limit_y: {2**16 - 1}
  block_dim_limit_z: {2**16 - 1}
}}
"""
CARDS = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x4").devices
DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64", "pred": "bool"}
DTYPES |= {"s8": "int8", "u8": "uint8", "s32": "int32", "u32": "uint32"}


@pytest.fixture(autouse=True)
def _cards_without_a_client(monkeypatch):
    """JAX would ask the machine what kind of platform "gpu" is."""
    usual = xla_bridge.canonicalize_platform
    monkeypatch.setattr(
        xla_bridge, "canonicalize_platform", lambda name: "cuda" if name == "gpu" else usual(name)
    )


def mesh_of(kind, shape, names):
    types = (getattr(jax.sharding.AxisType, kind),) * len(shape)
    return jax.sharding.Mesh(np.reshape(CARDS[: math.prod(shape)], shape), names, types)


def compile_on(mesh, function, args, specs=None, **options):
    def abstract(tree, spec):
        sharding = jax.NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        placed = map(abstract, args, specs or [jax.P()] * len(args))
        compiled = jax.jit(function).lower(*placed).compile(options)
    check_calls(compiled.as_text())
    return compiled


def buffers_in(text):
    """The shapes and dtypes in a piece of HLO, all of which must be row-major."""
    buffers = []
    for dtype, sizes, layout in re.findall(r"(\w+)\[([\d,]*)\](?:{([\d,]*)})?", text):
        shape = [int(size) for size in sizes.split(",") if size]
        assert layout == ",".join(map(str, reversed(range(len(shape))))), text
        buffers.append((shape, DTYPES[dtype]))
    return buffers


def attributes_in(line):
    attributes = {}
    for name, items, size in re.findall(r"(\w+) = dense<(.*?)> : tensor<(\d+)xi64>", line):
        # One number stands for a list of equal ones.
        attributes[name] = np.broadcast_to(json.loads(items or "[]"), int(size)).tolist()
    for name, value, kind in re.findall(r"(\w+) = (\S+) : ([if])64", line):
        attributes[name] = int(value) if kind == "i" else float(value)
    return attributes


def check_calls(text):
    """Each kernel's own host code must accept its call as XLA left it, and the scratch's size."""
    types = dict(re.findall(r"^ *(?:ROOT )?(%\S+) = (\S+) ", text, re.M))
    for line in text.splitlines():
        pattern = r' = (.*) custom-call\((.*?)\), custom_call_target="jax_ops_(\w+)"'
        if not (found := re.search(pattern, line)) or backends.REFUSAL in line:
            continue
        results, names, kernel = found.groups()
        operands = buffers_in(" ".join(types[name] for name in re.findall(r"%[\w.-]+", names)))
        *results, ([scratch], _) = buffers_in(results)
        module = backends.BACKENDS["cuda"].module
        attributes = attributes_in(line)
        attributes["varies"].pop()  # The scratch's own entry.
        needed = module.scratch_bytes(kernel, operands, results, attributes)
        assert scratch == max(needed, 1), line


def with_every_graph(folder):
    """Options that have XLA capture even the shortest run of kernels, and write its thunks down."""
    return {"xla_dump_to": str(folder), "xla_gpu_graph_min_graph_size": 1}


def calls_by_capture(folder):
    """How many custom calls lie inside CUDA graphs, and how many outside."""
    (path,) = folder.glob("*.thunk_sequence_after_thunk_passes.txt")
    inside, outside, graph_indent = 0, 0, math.inf
    for spaces, kind in re.findall(r"^( *)\d+: (k\w+)", path.read_text(), re.M):
        if len(spaces) > graph_indent:
            inside += kind == "kCustomCall"
        else:
            outside += kind == "kCustomCall"
            graph_indent = len(spaces) if kind == "kCommandBuffer" else math.inf
    return inside, outside


@each("case", "cases")
@pytest.mark.parametrize("name", ["float32", "bfloat16"])
@pytest.mark.one_in(2)
def test_one_card(case, name, rng, tmp_path):
    inputs, _ = case.sample(rng, jnp.dtype(name))
    step = case.with_gradients(case.function("auto"))
    compiled = compile_on(mesh_of("Auto", (1,), ("a",)), step, inputs, **with_every_graph(tmp_path))
    assert own_kernels(compiled.as_text()) == sorted(case.kernels)
    assert calls_by_capture(tmp_path) == (len(kernel_calls(compiled.as_text())), 0)


@pytest.mark.parametrize("cards", [1, 4])
@pytest.mark.parametrize("captured", ["", "CONDITIONAL,WHILE"], ids=["default", "branches"])
def test_a_refusal_stays_out_of_the_graphs_around_it(cards, captured, tmp_path):
    """XLA calls a handler to record it in a graph, so this one would fail with no fault."""

    def step(x):
        x = jax_ops.lsq(x, 1, qmin=0, qmax=3)
        return jax_ops.lsq(refuse_if({"too large": x > 2}, x), 2, qmin=0, qmax=3)

    options = with_every_graph(tmp_path)
    if captured:
        options["xla_gpu_enable_command_buffer"] = f"FUSION,CUSTOM_CALL,{captured}"
    x = np.ones((8, 100), np.float32)
    compiled = compile_on(mesh_of("Auto", (cards,), ("a",)), step, [x], [jax.P("a")], **options)
    assert kernel_calls(compiled.as_text()) == ["lsq_forward", "lsq_forward", "refuse"]
    assert calls_by_capture(tmp_path) == (2, 1)


@each("case", "cases")
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.one_in(2)
def test_a_sharded_batch_with_shared_parameters(case, kind, rng):
    inputs, _ = case.batch(rng, [0], 8)
    others = case.arity - 1
    step = case.with_gradients(jax.vmap(case.function("auto"), (0, *[None] * others)))
    specs = [jax.P("a")] * 2 + [jax.P()] * others
    compiled = compile_on(mesh_of(kind, (4,), ("a",)), step, inputs, specs)
    assert own_kernels(compiled.as_text()) == sorted(case.kernels)
    assert collectives(compiled).keys() <= {"all-reduce"}


@each("layout", "layouts")
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
@pytest.mark.one_in(2)
def test_own_axes_on_a_two_axis_mesh(layout, kind, rng):
    mesh = mesh_of("Explicit" if kind == "Explicit" else "Auto", (2, 2), ("a", "b"))
    specs = layout.on_both_axes()

    def op(*args):
        return layout.op(*args, implementation="auto")

    if kind == "Manual":
        op = jax.shard_map(op, mesh=mesh, in_specs=tuple(specs[1:]), out_specs=specs[0])
    compiled = compile_on(mesh, with_gradients(op), layout.sample(rng, 8, 6), specs)
    counts = collectives(compiled)
    # A sum may take a step for each axis of the mesh.
    assert counts.pop("all-reduce", 0) <= 2 * layout.shared_gradients and not counts


def test_four_blocks_train_in_twelve_inputs():
    """Without a card, XLA does not choose cuDNN's algorithms, so their workspace is left out."""
    x = jax.ShapeDtypeStruct((1, 256, 256, 256), np.float32)
    args = x, [resblock.param_shapes(256, 256)] * 4
    step = jax.grad(resblock.stack_of_blocks, (0, 1))
    compiled = compile_on(mesh_of("Auto", (1,), ("a",)), step, args)
    assert 4 * x.size < compiled.memory_analysis().temp_size_in_bytes <= 12 * 4 * x.size


@pytest.mark.parametrize(
    ("old", "new"), [(r"u8\[\d+\]", "u8[3]"), (re.escape("{2,1,0}"), "{0,1,2}")]
)
def test_a_planted_scratch_size_or_layout_is_caught(old, new, rng):
    case = lsq.CASES["per-tensor"]
    step = case.with_gradients(case.function("auto"))
    text = compile_on(mesh_of("Auto", (1,), ("a",)), step, case.sample(rng)[0]).as_text()
    with pytest.raises(AssertionError):
        check_calls(re.sub(old, new, text))
