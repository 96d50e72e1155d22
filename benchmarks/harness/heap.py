"""Controls and measures the process's memory, where the C library and the system allow it."""

import ctypes
import math
import os
import pathlib
import re
import time
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jax_ops._core.ffi import backends

_LIBC = ctypes.CDLL(None)


def keep_freed_memory() -> bool:
    """Otherwise glibc unmaps each large result, and page faults are most of a run."""
    mallopt = getattr(_LIBC, "mallopt", None)
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    settings = (trim_threshold, -1), (mmap_max, 0), (arena_max, 1)
    return mallopt is not None and all(mallopt(*setting) for setting in settings)


def sees_every_peak() -> bool:
    """glibc cannot be made to trim the end of another thread's arena, and a call reuses it unseen.

    One arena for all threads prevents that. It changes the times, so it is not the default.
    """
    return os.environ.get("MALLOC_ARENA_MAX") == "1"


def peak_bytes(run: Callable[[], Any]) -> int | None:
    """How far resident memory rises during a call, whichever library allocates it.

    That counts what other threads allocate only if `sees_every_peak()`.
    """
    # JAX holds a program's temporaries until it has run another, and `run` would reuse them.
    (jnp.ones((256, 256)) @ jnp.ones((256, 256))).block_until_ready()
    backends.BACKENDS["cpu"].module.release_idle_scratch()  # So that it counts again.
    try:
        before = _settled_resident_bytes()
    except (AttributeError, OSError):
        return None
    result = run()
    rise = _high_water_mark() - before
    del result
    return max(rise, 0)


def _settled_resident_bytes() -> int:
    """Gives freed memory back until no more comes, since another thread may still be freeing."""
    last = math.inf
    while True:
        time.sleep(0.05)
        _LIBC.malloc_trim(0)
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # Lowers the high-water mark.
        resident = _high_water_mark()
        if resident >= last:
            return resident
        last = resident


def _high_water_mark() -> int:
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
