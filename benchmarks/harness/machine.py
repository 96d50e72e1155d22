"""Describes what a run ran on. It leaves out names and paths, so that a result can be shared."""

import importlib.metadata
import os
import pathlib
import platform
import re

import jax
import jax.numpy as jnp

from benchmarks.harness.measure import measure
from benchmarks.harness.results import Work
from benchmarks.harness.workload import Contestant, Role, Workload, arithmetic_floor
from jax_ops._core.ffi import cards
from jax_ops._core.ffi.backends import BACKENDS

_LIBRARIES = "jax_ops", "jax", "jaxlib", "flax", "numpy", "torch", "ocnn"


def libraries() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in importlib.metadata.distributions():
        name = (package.name or "").lower().replace("jax-ops", "jax_ops")
        if name in _LIBRARIES or name.startswith("spconv"):  # Its GPU builds have a suffix.
            found.setdefault(name, package.version)
    return dict(sorted(found.items()))


def describe(freed_memory_kept: bool) -> dict[str, str]:
    on_cpu = jax.default_backend() == "cpu"
    kernels = BACKENDS.get("cpu" if on_cpu else "cuda")
    if not on_cpu and cards.obstacle():
        kernels = None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    copy, product = _rates()
    return {
        "device": "CPU" if on_cpu else jax.devices()[0].device_kind,
        "kernels": kernels.name if kernels else "none, so jax_ops runs as plain JAX",
        "processor": _processor(),
        "cores": str(cores),
        "system": f"{platform.system()} {platform.machine()}",
        "freed memory": "kept in the heap" if freed_memory_kept else "left to the allocator",
        "OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "not set"),
        "MALLOC_ARENA_MAX": os.environ.get("MALLOC_ARENA_MAX", "not set"),
        "XLA's copy": f"{copy / 1e9:.0f} GB/s",
        "XLA's float32 matmul": f"{product / 1e9:.0f} GFLOP/s",
    }


def _processor() -> str:
    info = pathlib.Path("/proc/cpuinfo")
    names = re.findall(r"^model name\s*: (.*)", info.read_text(), re.M) if info.exists() else []
    return names[0] if names else platform.processor() or "unknown"


def _rates() -> tuple[float, float]:
    """Bytes read and written, and operations of a matrix product, in a second."""
    x = jnp.ones(2**25 if jax.default_backend() == "cpu" else 2**28, jnp.float32)
    copy = Contestant("copy", Role.FLOOR, (x,), lambda x: x * 1.5)
    product = arithmetic_floor(Work("FLOP", 1, 1), x.dtype)
    (first, second), _ = measure(Workload("", [copy, product], 0), rounds=9)
    return 2 * x.nbytes / first.median, 1 / second.median
