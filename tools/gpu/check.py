"""Builds for this machine's GPU, and tests and times the kernels on it, without a network.

It takes two calls, each of under ten minutes: the second has `--rest`.
"""

import argparse
import dataclasses
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable, Sequence

from tests.support import registry
from tests.support.registry import KERNELS_ONLY
from tools.gpu.job_runner import Job, Run, Stage

ROOT = pathlib.Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "gpu"
LOGS = BUILD / "logs"
WHEELS = ROOT / ".gpu-wheels"  # `make gpu-wheels` fills it.
SECONDS = 530  # Leaves time to stop and report within nine minutes.
REFUSALS_TESTS = "tests/call_layer/test_refusal.py"
# The start of the names of an op's workloads, where that is not its own without underscores.
_WORKLOADS = {"octree_conv": "octree", "octree_toolkit": "octree", "sparse_conv": "octree"}
# XLA would otherwise capture only longer programs in CUDA graphs.
_EVERY_GRAPH = "--xla_gpu_graph_min_graph_size=1"
_REFUSE_PLAIN_JAX = "import sys; from jax_ops._core.ffi import cards; sys.exit(cards.obstacle())"


@dataclasses.dataclass(frozen=True)
class Host:
    card: str
    architecture: str  # As "90".
    gigabytes: float
    rehearsal: bool = False
    has_modules: bool = False  # Whether they were built elsewhere, and lie beside the source.

    def workers(self, gigabytes_each: float) -> int:
        """How many processes the cores and the card's memory have room for."""
        return max(min(_cores(), int(self.gigabytes / gigabytes_each)), 1)

    def job(self, name: str, command: Sequence[str], xla_flags: str = "", **more: str) -> Job:
        environment = {
            # Naming the platform makes a missing GPU an error, not a quiet run on the CPU.
            "JAX_PLATFORMS": "cpu" if self.rehearsal else "cuda,cpu",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {xla_flags}".strip(),
            "PYTHONPATH": f"{BUILD / 'site'}:{os.environ.get('PYTHONPATH', '')}".rstrip(":"),
        }
        return Job(name, command, environment | more)


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # Only Linux tells which cores this process may use.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _pytest_on(tests: Sequence[str], markers: str = "not large", names: str = "") -> list[str]:
    """A `-m` replaces the one in pyproject.toml, and no worker has the 14 GB of a huge test."""
    options = "-v", "--tb=short", "-p", "no:cacheprovider", "-W", "default"
    selection = "-m", f"({markers}) and not huge", "-k", names
    return [sys.executable, "-m", "pytest", *options, *tests, *selection]


def _pytest(op: str, markers: str = "not large", names: str = "") -> list[str]:
    return _pytest_on(registry.pytest_arguments([op]), markers, names)


def _build(host: Host, _: Sequence[str]) -> Stage:
    configure = ["cmake", "-S", ".", "-B", str(BUILD), "-DCMAKE_BUILD_TYPE=Release"]
    configure += [f"-DPython_EXECUTABLE={sys.executable}", "-DJAX_OPS_INSTRUCTION_SETS=native"]
    configure += ["-DJAX_OPS_CUDA=ON", f"-DJAX_OPS_CUDA_ARCHITECTURES={host.architecture}-real"]
    jobs = [
        Job("configure", configure),
        Job("compile", ["cmake", "--build", str(BUILD), "--parallel", str(_cores())]),
        # Beside the Python source, so that nothing is installed in the machine's environment.
        Job("install", ["cmake", "--install", str(BUILD), "--prefix", str(ROOT)]),
    ]
    # Otherwise the later stages could pass on plain JAX.
    load = host.job("load", [sys.executable, "-c", _REFUSE_PLAIN_JAX])
    return Stage("build", [load] if host.has_modules else [*jobs, load])


def _self_check(host: Host, _: Sequence[str]) -> Stage:
    jobs = [host.job("all", [sys.executable, "-m", "jax_ops"])]
    return Stage("self-check", jobs, share=2, quoted=True)


def _values(host: Host, ops: Sequence[str]) -> Stage:
    # Two jobs for each op, so that the op with the most tests does not leave cores idle.
    halves = {"edges": "on_the_kernel", "cases": "not on_the_kernel"}
    jobs = [
        host.job(
            f"{op}-{half}", _pytest(op, "numerics and not large", f"{KERNELS_ONLY} and {names}")
        )
        for half, names in halves.items()
        for op in ops
    ]
    jobs.append(host.job(registry.SHARED_KERNEL, _pytest_on([registry.SHARED_KERNELS_TESTS])))
    return Stage("values", jobs, host.workers(3), share=6)


def _graphs(host: Host, ops: Sequence[str]) -> Stage:
    jobs = [host.job(op, _pytest(op, names="runs_again"), _EVERY_GRAPH) for op in ops]
    # An error must come out of a compiled program, whatever is captured around it.
    jobs.append(host.job("refusal", _pytest_on([REFUSALS_TESTS])))
    jobs.append(host.job("refusal-among-graphs", _pytest_on([REFUSALS_TESTS]), _EVERY_GRAPH))
    return Stage("graphs", jobs, host.workers(3), share=2)


def _large(host: Host, ops: Sequence[str]) -> Stage:
    jobs = [host.job(op, _pytest(op, "large")) for op in ops]
    return Stage("large", jobs, host.workers(8), share=4)


def has_benchmark(op: str) -> bool:
    return op in _WORKLOADS or (ROOT / "benchmarks" / "ops" / f"{op}.py").exists()


def _benchmark(title: str, *roles: str) -> Callable[[Host, Sequence[str]], Stage]:
    command = [sys.executable, "-m", "benchmarks", "--suite=gpu", "--rounds=3"]
    command += [f"--against={role}" for role in roles]

    def stage(host: Host, ops: Sequence[str]) -> Stage:
        names = {_WORKLOADS.get(op, op.replace("_", "")) for op in ops if has_benchmark(op)}
        jobs = [
            host.job(
                f"{name}-{dtype}",
                [*command, f"--json={LOGS}/{title}-{name}-{dtype}.json", f"--dtype={dtype}", name],
                JAX_OPS_BENCHMARK_LOCK=str(BUILD / "benchmark.lock"),
            )
            for dtype in ("bfloat16", "float32")
            for name in sorted(names)
        ]
        return Stage(title, jobs, host.workers(10), share=4, quoted=True)

    return stage


def _contract(host: Host, ops: Sequence[str]) -> Stage:
    halves = {"transformations": "transformation", "others": "not transformation"}
    jobs = [
        host.job(
            f"{op}-{half}", _pytest(op, f"{markers} and not numerics and not large", KERNELS_ONLY)
        )
        for half, markers in halves.items()
        for op in ops
    ]
    return Stage("contract", jobs, host.workers(3), share=8)


def _twins(host: Host, ops: Sequence[str]) -> Stage:
    # XLA's own float32 division is approximate, which moves LSQ's near-ties.
    flags = "--xla_backend_extra_options=-nvptx-prec-divf32=2"
    jobs = [host.job(op, _pytest(op, names=f"not ({KERNELS_ONLY})"), flags) for op in ops]
    return Stage("twins", jobs, host.workers(3), share=4)


def _sanitizer(tool: str) -> Callable[[Host, Sequence[str]], Stage]:
    # XLA probes the driver with calls that may fail, and its own kernels are not under test.
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=9"]
    command += ["--report-api-errors=no", "--launch-timeout=0", "--kernel-name", "kns=jax_ops"]
    small = "(test_every_dtype_under_jit and ffi) or test_default_precision"
    if tool == "memcheck":
        small += " or (test_edges_on_the_kernel and float32)"

    def stage(host: Host, ops: Sequence[str]) -> Stage:
        start = command + ["--require-cuda-init=no"] * host.rehearsal
        # A pool of memory would hide an overrun between its buffers.
        jobs = [
            host.job(op, start + _pytest(op, names=small), XLA_PYTHON_CLIENT_ALLOCATOR="platform")
            for op in ops
        ]
        return Stage(tool, jobs, host.workers(3), share=3)

    return stage


# Each call's stages go by worth, since the last ones get only the time that is left.
FIRST_CALL = {
    "self-check": _self_check,
    "values": _values,
    "graphs": _graphs,
    "memcheck": _sanitizer("memcheck"),
    "large": _large,
    "benchmark": _benchmark("benchmark", "twin", "plain", "floor"),
}
SECOND_CALL = {
    "contract": _contract,
    "racecheck": _sanitizer("racecheck"),
    # Apart, since one slow compilation keeps all the jobs of its stage from being timed.
    "peers": _benchmark("peers", "peer", "compiled"),
    "twins": _twins,
}
STAGES = {"build": _build, **FIRST_CALL, **SECOND_CALL}


def _find_host() -> Host | None:
    query = "--query-gpu=name,compute_cap,memory.total", "--format=csv,noheader,nounits"
    try:
        answer = subprocess.check_output(["nvidia-smi", *query], text=True, timeout=30)
        card, capability, megabytes = answer.partition("\n")[0].split(", ")
    except (OSError, subprocess.SubprocessError, ValueError):
        return None
    # A card that shares the host's memory reports none of its own.
    gigabytes = int(megabytes) / 1000 if megabytes.isdigit() else 16
    return Host(card, capability.replace(".", ""), gigabytes)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu.check", description=__doc__)
    add = parser.add_argument
    add("--out", type=pathlib.Path, required=True, help="the folder for results")
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("--rest", action="store_true", help="the second call's stages, with results in OUT/rest")
    choice("--stages", nargs="+", choices=STAGES, help="only these; `build` always runs")
    add("--ops", nargs="+", choices=registry.NAMES, default=registry.NAMES)
    add("--built", action="store_true", help="use the modules in jax_ops/, and compile nothing")
    add("--seconds", type=float, default=SECONDS, help=f"for all stages (default: {SECONDS})")
    add(
        "--rehearse", metavar="SM", help="without a GPU: build for this one, as 90, and use the CPU"
    )
    return parser


def main(arguments: list[str] | None = None) -> int:
    started, parser = time.monotonic(), _parser()
    options = parser.parse_args(arguments)
    host = _find_host()
    if options.rehearse:
        host = Host("Rehearsal on the CPU", options.rehearse, gigabytes=80, rehearsal=True)
    if not host:
        parser.error("nvidia-smi finds no GPU. To try the check without one, pass --rehearse 90")
    host = dataclasses.replace(host, has_modules=options.built)
    shutil.rmtree(LOGS, ignore_errors=True)
    LOGS.mkdir(parents=True)
    out = options.out / "rest" if options.rest else options.out
    out.mkdir(parents=True, exist_ok=True)
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(BUILD / "site")
    # A build that is up to date takes a few seconds, and a stale one would test the wrong code.
    chosen = {"build", *(options.stages or (SECOND_CALL if options.rest else FIRST_CALL))}
    stages = [make(host, options.ops) for name, make in STAGES.items() if name in chosen]
    run = Run(f"{host.card}, built for sm_{host.architecture}", stages, ROOT, LOGS, out)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the jobs are stopped too.
    passed = run.execute(started + options.seconds)
    verdict = "All passed" if passed else "Something FAILED or did not finish"
    print(f"{verdict}, in {time.monotonic() - started:.0f} s. See {out / 'summary.txt'}.")
    if not options.rest and not options.stages:
        print(f'Run it again with ARGS="--rest" for {", ".join(SECOND_CALL)}.')
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
