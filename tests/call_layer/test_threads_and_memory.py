"""Every op under many threads and many calls."""

import concurrent.futures
import ctypes
import gc
import hashlib
import mmap
import pathlib
import platform
import sys
import time

import jax
import numpy as np
import pytest

import jax_ops
from jax_ops import _self_check, build_octree
from jax_ops._core.ffi import backends
from tests.support import registry
from tests.support.ops.resblock import param_shapes
from tests.support.processes import run_function

pytestmark = pytest.mark.usefixtures("quick_compiles")

FLAT = 16  # Bytes for each call. The smallest block of the heap has 32.


def digest(arrays):
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()


def test_eight_threads_on_four_devices_agree():
    """At sizes that keep XLA's pool busy."""
    trials = _self_check.trials()
    runs = [[_self_check.prepare(t, "ffi", device) for t in trials] for device in jax.devices()]
    expected = [digest(run()) for run in runs[0]]

    def work(thread):
        order = np.random.default_rng(thread).permutation(len(trials))
        found = {index: digest(runs[thread % len(runs)][index]()) for index in order}
        return [found[index] for index in range(len(trials))]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(16), timeout=600)) == [expected] * 16


def test_threads_may_trace_and_compile_at_once():
    def work(job):
        thread, case = job
        inputs, expected = case.sample(np.random.default_rng(thread))
        placed = jax.device_put(inputs, jax.devices()[thread % jax.device_count()])
        case.check(jax.jit(case.with_gradients(case.function("ffi")))(*placed), expected, inputs)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, enumerate(registry.table("cases").values()), timeout=600))


class Mallinfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t * n) for name, n in zip("abcde", (4, 1, 2, 1, 2), strict=True)
    ]


def heap_bytes():
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    info = mallinfo()
    return info.b[0] + info.d[0]  # hblkhd and uordblks: mapped on their own, and in the arenas.


def growth_per_call(call, count):
    before = heap_bytes()
    for _ in range(count):
        jax.block_until_ready(call())
    return (heap_bytes() - before) / count


def print_growth_per_call():
    rng, leaked, calls = np.random.default_rng(0), [], {}
    for name, case in registry.cases_with_distinct_kernels().items():
        inputs = jax.device_put(case.sample(rng)[0])
        step = jax.jit(case.with_gradients(case.function("ffi")))
        calls[name] = lambda step=step, inputs=inputs: step(*inputs)
    x, points = jax.numpy.ones(5), rng.uniform(-1, 1, (9, 3))
    calls["eager"] = lambda: jax_ops.lsq(x, 0.5, qmin=0, qmax=3)
    calls["build_octree"] = lambda: build_octree(points, 2, 1, normals=points)
    calls["planted"] = lambda: leaked.append(object())
    for name, call in calls.items():
        growth_per_call(call, 500)
        # XLA's threads fill caches for thousands of calls. A leak goes on in every stretch.
        for _ in range(3):
            if (growth := growth_per_call(call, 10_000)) <= FLAT:
                break
        print(name, growth)


def print_megabytes_of_idle_scratch():
    """After blocks of ever more channels, each of which needs larger working memory."""

    def resident():
        return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20

    for channels in range(320, 900, 64):
        params = jax.tree.map(lambda p: np.ones(p.shape, p.dtype), param_shapes(channels, channels))
        x = np.ones((3, 32, 32, channels), np.float32)
        jax_ops.resblock(x, params, epsilon=1e-5).block_until_ready()
    time.sleep(0.1)  # Another thread frees XLA's temporaries.
    before = resident()
    backends.BACKENDS["cpu"].module.release_idle_scratch()
    print(before - resident())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_scratch_that_is_kept_has_a_limit():
    assert 30 < float(run_function(print_megabytes_of_idle_scratch, JAX_PLATFORMS="cpu")) <= 64


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc for the heap's size")
def test_memory_stays_flat_over_ten_thousand_calls():
    output = run_function(print_growth_per_call, PYTHONMALLOC="malloc")
    growth = {name: float(size) for name, size in map(str.split, output.splitlines())}
    assert [name for name, size in growth.items() if size > FLAT] == ["planted"], growth
