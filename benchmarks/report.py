"""Timings as text."""

import os
from collections.abc import Sequence

import jax

from benchmarks.harness import Role, Timing, Workload, measure_rates
from jax_ops._ffi.backends import BACKENDS


def heading(freed_memory_kept: bool, dtype: str, rounds: int) -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    heap = "kept in the heap" if freed_memory_kept else "left to the system's allocator"
    device = f"{cores} cores with {BACKENDS['cpu'].name} kernels; freed memory is {heap}"
    if jax.default_backend() != "cpu":
        device = jax.devices()[0].device_kind
    copy, product = measure_rates(dtype)
    return (
        f"jax {jax.__version__} on {device}.\n"
        f"XLA copies {copy / 1e9:.0f} GB/s, and multiplies at {product / 1e9:.0f} GFLOP/s.\n"
        f"Forward pass and all gradients in {dtype}. Medians of {rounds} rounds, in ms."
    )


def table(name: str, workload: Workload, timings: Sequence[Timing]) -> str:
    ours = timings[0].median
    lines = [
        f"\n{name}: {workload.description}",
        f"  {'':<26}{'compile':>9}{'run':>10}{'range':>23}{'/ jax_ops':>11}",
    ]
    for timing in timings:
        compile_time = "" if timing.compile is None else f"{timing.compile * 1e3:.0f}"
        spread = f"{timing.fastest * 1e3:.3f} - {timing.slowest * 1e3:.3f}"
        lines.append(
            f"  {timing.contestant.name:<26}{compile_time:>9}{timing.median * 1e3:>10.3f}"
            f"{spread:>23}{timing.median / ours:>11.2f}"
        )
    plain, twin, floor = (
        min((timing.median for timing in timings if timing.contestant.role is role), default=0)
        for role in (Role.PLAIN, Role.TWIN, Role.FLOOR)
    )
    if plain:
        lines.append(
            f"  {plain / ours:.1f}x as fast as the best rival in plain JAX, {twin / ours:.1f}x as "
            f"fast as its twin, in {ours / floor:.2f}x the floor's time"
        )
    return "\n".join(lines)
