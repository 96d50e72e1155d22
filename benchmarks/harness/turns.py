"""Lets several processes prepare their benchmarks at once, and time them one after another."""

import contextlib
import fcntl
import os
from collections.abc import Iterator


@contextlib.contextmanager
def take(alone: bool) -> Iterator[None]:
    """Waits for the other processes whose JAX_OPS_BENCHMARK_LOCK names the same file."""
    if not (path := os.environ.get("JAX_OPS_BENCHMARK_LOCK")):
        yield
        return
    with open(f"{path}.queue", "a") as queue, open(path, "a") as file:
        # Without the queue, new sharers would keep overtaking one that waits to be alone.
        fcntl.flock(queue, fcntl.LOCK_EX)
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        yield
