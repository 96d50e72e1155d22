"""Times each op beside jitted plain JAX, other libraries and the machine's floor."""

import argparse
import datetime
import functools
import importlib.util
import os
import pathlib
import sys

import jax

from benchmarks import suites
from benchmarks.harness import heap, machine, results, turns
from benchmarks.harness.measure import DIFFERS, measure
from benchmarks.harness.workload import Role
from benchmarks.reporting import compare, report

DTYPES = "float32", "bfloat16", "float16"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, path = parser.add_argument, pathlib.Path
    add("names", nargs="*", help="ops or workloads, by the start of their names (default: all)")
    add("--suite", choices=suites.ROLES, default="standard")
    add("--dtype", choices=DTYPES, action="append", help="may be repeated (default: float32)")
    add("--device", choices=["cpu", "gpu"], help="(default: JAX's choice)")
    add("--against", choices=list(map(str, Role))[1:], action="append", help="may be repeated")
    add("--rounds", type=int, default=9, help="timed rounds (default: 9)")
    add("--retuned-allocator", action="store_true", help="keep freed memory in the heap")
    add("--json", type=path, metavar="FILE", help="write the results")
    add("--chart", type=path, metavar="FILE", help="draw them, as PNG, SVG or PDF")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--list", action="store_true", help="name the suite's workloads")
    instead("--show", type=path, metavar="FILE", help="report stored results")
    instead("--compare", type=path, nargs=2, metavar=("OLD", "NEW"), help="compare stored results")
    return parser


def check_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Before the run, so that a mistake does not cost its results."""
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    if (options.show or options.compare) and (options.names or options.suite != "standard"):
        parser.error("--show and --compare take no names or --suite")
    for flag in ("dtype", "device", "against", "rounds", "retuned_allocator", "json"):
        given = getattr(options, flag) != parser.get_default(flag)
        if given and (options.show or options.compare or options.list):
            parser.error(f"--{flag.replace('_', '-')} goes only with a run")
    if options.chart and (options.compare or options.list):
        parser.error("--chart goes with a run or with --show")
    if options.chart and options.chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error(f"--chart must end in .png, .svg or .pdf, got {options.chart}")
    if options.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib")
    for path in filter(None, (options.json, options.chart)):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            parser.error(f"cannot write {path}: it must be a file in a folder that exists")


def choose(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[suites.Entry]:
    entries = suites.entries(options.suite)
    for prefix in options.names:
        if not any(entry.name.startswith(prefix) for entry in entries):
            names = ", ".join(dict.fromkeys(entry.name for entry in entries))
            parser.error(f"no workload starts with {prefix!r}; the suite has {names}")
    return [entry for entry in entries if entry.name.startswith(tuple(options.names) or "")]


def start(
    parser: argparse.ArgumentParser, device: str | None, retuned_allocator: bool
) -> results.Run:
    # Before JAX starts threads, which would take their own arenas.
    kept = retuned_allocator and heap.keep_freed_memory()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs the GPU too.
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if device and jax.default_backend() != device:
        parser.error(f"JAX finds no {device}; it has {jax.default_backend()}")
    today = datetime.date.today().isoformat()
    return results.Run(today, machine.describe(kept), machine.libraries(), [])


def show_progress(*parts: str) -> None:
    if sys.stderr.isatty():
        print("\r\x1b[K" + ": ".join(parts), end="", file=sys.stderr, flush=True)


def run_all(run: results.Run, entries: list[suites.Entry], options: argparse.Namespace) -> bool:
    """Whether all contestants agreed."""
    roles = set(map(Role, options.against or suites.ROLES[options.suite]))
    jobs = [(entry, dtype) for entry in entries for dtype in options.dtype or DTYPES[:1]]
    agreed = True
    for number, (entry, dtype) in enumerate(jobs, 1):
        progress = functools.partial(show_progress, f"[{number}/{len(jobs)}] {entry.name}")
        progress()
        with turns.take(alone=False):
            workload = entry.make(dtype)
        found = measure(workload, options.rounds, roles, progress)
        agreed &= not any(reason.startswith(DIFFERS) for reason in found[1].values())
        about = workload.description, workload.input_bytes, workload.work
        run.results.append(results.Result(entry.name, dtype, *about, *found, entry.size))
        run.pending = [later.name for later, _ in jobs[number:]]
        show_progress()
        print(report.table(run.results[-1]), flush=True)
        if options.json:  # Each time, so that an interrupted run keeps what it has.
            results.save(run, options.json)
    return agreed


def load(path: pathlib.Path) -> results.Run:
    run = results.load(path)
    if run.interruption:
        print(f"{path} is a run that was {run.interruption}.")
    return run


def main(arguments: list[str] | None = None) -> int:
    parser = make_parser()
    options, agreed = parser.parse_intermixed_args(arguments), True
    check_options(parser, options)
    if options.list:
        print(*dict.fromkeys(entry.name for entry in choose(parser, options)), sep="\n")
        return 0
    try:
        if options.compare:
            print(compare.compare(*map(load, options.compare)))
            return 0
        run = load(options.show) if options.show else None
    except results.UnreadableFile as error:
        parser.error(str(error))
    if run:
        print(report.heading(run), *map(report.table, run.results), sep="\n")
    else:
        entries, run = (
            choose(parser, options),
            start(parser, options.device, options.retuned_allocator),
        )
        print(report.heading(run), flush=True)
        agreed = run_all(run, entries, options)
    print(report.summary(run.results) + report.growth(run.results))
    if options.chart:
        from benchmarks.reporting import chart  # Here, since only it needs matplotlib.

        try:
            chart.draw(run, options.chart)
        except ValueError as error:
            parser.error(f"cannot draw {options.chart}: {error}")
    if not agreed:
        print("\nFAILED: a contestant differs from jax_ops, and was not timed.", file=sys.stderr)
    return int(not agreed)


if __name__ == "__main__":
    sys.exit(main())
