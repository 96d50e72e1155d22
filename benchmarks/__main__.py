"""Times each op's forward and backward pass beside jitted plain JAX and the machine's floor."""

import argparse
import ctypes
import os
import sys


def keep_freed_memory() -> bool:
    """Otherwise glibc unmaps each large result, and page faults are most of a run."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    settings = (trim_threshold, -1), (mmap_max, 0), (arena_max, 1)
    return mallopt is not None and all(mallopt(*setting) for setting in settings)


def main() -> int:
    kept = keep_freed_memory()  # Before JAX starts its threads, which would take their own arenas.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Or torch's idle threads spin under JAX.
    from benchmarks import harness, report

    workloads = harness.find_workloads()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"workloads, or prefixes of them: {', '.join(workloads)}"
    )
    parser.add_argument("--rounds", type=int, default=9, help="timed rounds (default: 9)")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")
    for prefix in arguments.names:
        if not any(name.startswith(prefix) for name in workloads):
            parser.error(f"no workload starts with {prefix!r}; there are {', '.join(workloads)}")

    print(report.heading(kept, arguments.dtype, arguments.rounds), flush=True)
    for name, make in workloads.items():
        if name.startswith(tuple(arguments.names) or ""):
            workload = make(arguments.dtype)
            print(report.table(name, workload, harness.measure(workload, arguments.rounds)))
            sys.stdout.flush()
    return 0


if __name__ == "__main__":
    sys.exit(main())
