"""Measurements as text."""

import os
from collections.abc import Sequence

import jax

from benchmarks.harness import Measurement, Role, Workload, measure_rates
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
        f"Forward pass and all gradients in {dtype}. Medians of {rounds} rounds, in ms.\n"
        "Memory, saved for the backward pass and temporary in a step, is in units of x."
    )


def table(name: str, workload: Workload, measurements: Sequence[Measurement]) -> str:
    def cell(value: float | None, factor: float, digits: int) -> str:
        return "" if value is None else f"{value * factor:.{digits}f}"

    rows = [["", "saved", "temporary", "compile", "run", "range", "/ jax_ops"]]
    for each in measurements:
        row = [each.contestant.name, cell(each.saved, 1, 2), cell(each.temporaries, 1, 2)]
        row += [cell(each.compile, 1e3, 0)]
        if each.times:
            spread = f"{cell(min(each.times), 1e3, 3)} - {cell(max(each.times), 1e3, 3)}"
            row += [
                cell(each.median, 1e3, 3),
                spread,
                cell(each.median / measurements[0].median, 1, 2),
            ]
        rows.append(row)
    formats = "<24", ">7", ">11", ">9", ">11", ">23", ">11"
    lines = ["  " + "".join(map(format, row, formats)) for row in rows]

    def best(role: Role) -> float:
        medians = (m.median for m in measurements if m.contestant.role is role and m.times)
        return min(medians, default=0)

    ours, plain, twin, floor = map(best, (Role.OURS, Role.PLAIN, Role.TWIN, Role.FLOOR))
    if plain:
        lines.append(
            f"  {plain / ours:.2f}x as fast as the best rival in plain JAX, {twin / ours:.2f}x as "
            "fast as its twin" + (f", in {ours / floor:.2f}x the floor's time" if floor else "")
        )
    if peer := best(Role.PEER):
        lines.append(f"  {peer / ours:.2f}x as fast as the best other library")
    return "\n".join([f"\n{name}: {workload.description}", *lines])
