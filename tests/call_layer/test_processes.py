"""Every op across processes: distributed training, export and the compilation cache.

The functions that are not tests are the programs of the other processes.
"""

import collections
import concurrent.futures
import pathlib
import pickle
import socket

import jax
import numpy as np
import pytest

import jax_ops
import jax_ops.nnx
from tests.support import registry
from tests.support.arrays import assert_close
from tests.support.kernels import kernel_calls
from tests.support.processes import run_function, run_python

pytestmark = pytest.mark.usefixtures("quick_compiles")


def train(mesh=None):
    """One step of gradient descent through every op, on a batch that is sharded over the mesh."""
    rng, ops, inputs = np.random.default_rng(0), {}, {}
    for name, layout in registry.table("layouts").items():
        ops[name], inputs[name] = layout.op, layout.sample(rng, 16, 3)
        if mesh:
            pairs = zip(inputs[name], layout.specs("data", None), strict=True)
            inputs[name] = [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in pairs]

    def loss(inputs):
        return sum(
            (ops[name](*args, implementation="ffi") * target).sum()
            for name, (target, *args) in inputs.items()
        )

    def step(inputs):
        value, gradients = jax.value_and_grad(loss, allow_int=True)(inputs)
        pairs = zip(*map(jax.tree.leaves, (inputs, gradients)), strict=True)
        return [value, *(x - g for x, g in pairs if g.dtype != jax.dtypes.float0)]

    return jax.jit(step)(inputs)


def train_as_one_of_two(port, rank, path):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    assert jax.device_count() == 2 * jax.local_device_count()
    shards = []
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        results = train(jax.make_mesh((jax.device_count(),), ("data",), axis_types=(kind,)))
        shards += [[[(s.index, np.asarray(s.data)) for s in x.addressable_shards] for x in results]]
    pathlib.Path(path).write_bytes(pickle.dumps(shards))
    # Each process calibrates on a batch of its own, and both must get the step of the two.
    layer = jax_ops.nnx.LSQ(8)
    jax_ops.nnx.calibrate(layer, [np.float32([1, 127 * (1 + rank)])])
    assert layer.step == 2


def test_a_data_parallel_step_in_two_processes_matches_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    paths = [tmp_path / name for name in ("first", "second")]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        runs = [
            pool.submit(run_function, train_as_one_of_two, port, rank, str(path))
            for rank, path in enumerate(paths)
        ]
        expected = train()
        for run in runs:
            run.result()
    for first, second in zip(*(pickle.loads(path.read_bytes()) for path in paths), strict=True):
        for wanted, *halves in zip(expected, first, second, strict=True):
            found = np.full(wanted.shape, np.nan, np.float32)
            for index, values in (*halves[0], *halves[1]):
                found[index] = values
            assert_close(found, wanted)


def every_op():
    """A function of every op's inputs that gives all results and gradients, and one sample."""
    cases, rng = registry.cases_with_distinct_kernels(), np.random.default_rng(0)

    def run(inputs):
        pairs = zip(cases.values(), inputs, strict=True)
        return [case.with_gradients(case.function("auto"))(*own) for case, own in pairs]

    return jax.jit(run), *zip(*(case.sample(rng) for case in cases.values()), strict=True)


LOAD = """
import pathlib, pickle, sys, jax, jax_ops
path = pathlib.Path(sys.argv[1])
program, inputs = pickle.loads(path.read_bytes())
path.write_bytes(pickle.dumps(jax.device_get(jax.export.deserialize(program).call(inputs))))
"""


def test_an_exported_program_runs_in_another_process(tmp_path):
    run, inputs, expected = every_op()
    exported = jax.export.export(run, disabled_checks=jax_ops.export_checks())(inputs)
    assert "lsq_backward" in kernel_calls(exported.mlir_module())
    (path := tmp_path / "exchange").write_bytes(pickle.dumps((exported.serialize(), inputs)))
    run_python("-c", LOAD, path, cwd=tmp_path, JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    jax.tree.map(assert_close, pickle.loads(path.read_bytes()), list(expected))


def run_with_cache(folder):
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = collections.Counter()
    jax.monitoring.register_event_listener(lambda event, **_: events.update([event]))
    run, inputs, expected = every_op()
    jax.tree.map(assert_close, run(inputs), list(expected))
    train(jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,)))
    print(*(events[f"/jax/compilation_cache/cache_{name}"] for name in ("hits", "misses")))


def test_the_persistent_cache_hits_in_a_second_process(tmp_path):
    first, second = (
        run_function(run_with_cache, str(tmp_path), PYTHONHASHSEED=seed).split() for seed in "12"
    )
    assert int(first[1]) >= 2 and first[0] == "0" and second == first[::-1]
