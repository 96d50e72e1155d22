"""Builds for this machine's GPU, and tests and times the kernels on it, without a network."""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

ROOT = pathlib.Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "gpu"
STAGE_SECONDS = 450  # Leaves time to report within eight minutes.
OPS = sorted(
    path.stem.removeprefix("test_")
    for path in ROOT.glob("tests/test_*.py")
    if "(Contract):" in path.read_text()
)
# The twin never reaches a kernel, and compiling it would take most of the time.
KERNELS_ONLY = "not xla and not on_the_twin"


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    commands: Sequence[Sequence[str]]
    xla_flags: str = ""


@dataclasses.dataclass(frozen=True)
class Stage:
    jobs: Callable[[argparse.Namespace], list[Job]]
    parallel: bool = True


def _pytest(op: str, *selection: str) -> list[str]:
    options = "-v", "--tb=short", "-p", "no:cacheprovider", "-W", "default"
    return [sys.executable, "-m", "pytest", *options, f"tests/test_{op}.py", *selection]


def _build(options: argparse.Namespace) -> list[Job]:
    configure = ["cmake", "-S", ".", "-B", str(BUILD), "-DCMAKE_BUILD_TYPE=Release"]
    configure += [f"-DPython_EXECUTABLE={sys.executable}", "-DJAX_OPS_CUDA=ON"]
    configure += [f"-DJAX_OPS_CUDA_ARCHITECTURES={options.architecture}-real"]
    compile_ = ["cmake", "--build", str(BUILD), "--parallel", str(_cores())]
    # Beside the Python source, so that nothing is installed in the machine's environment.
    install = ["cmake", "--install", str(BUILD), "--prefix", str(ROOT)]
    return [Job("all", [configure, compile_, install, [sys.executable, "-c", _DESCRIBE]])]


_DESCRIBE = "import jax, jax_ops; jax.print_environment_info(); print(jax.devices()[0].device_kind)"


def _contract(options: argparse.Namespace) -> list[Job]:
    kinds = {
        "kernel": (KERNELS_ONLY, ""),
        # XLA would otherwise capture only longer programs in CUDA graphs.
        "graphs": ("runs_again", "--xla_gpu_graph_min_graph_size=1"),
        # XLA's own float32 division is approximate, which moves LSQ's near-ties.
        "twin": (f"not ({KERNELS_ONLY})", "--xla_backend_extra_options=-nvptx-prec-divf32=2"),
    }
    return [
        Job(f"{op}-{kind}", [_pytest(op, "-k", selection)], flags)
        for kind, (selection, flags) in kinds.items()
        for op in options.ops
    ]


def _large(options: argparse.Namespace) -> list[Job]:
    return [Job(op, [_pytest(op, "-m", "large")]) for op in options.ops]


def _sanitizer(tool: str) -> Callable[[argparse.Namespace], list[Job]]:
    # XLA probes the driver with calls that may fail, and its own kernels are not under test.
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=9"]
    command += ["--report-api-errors=no", "--launch-timeout=0", "--kernel-name", "kns=jax_ops"]
    small = "(test_every_dtype_under_jit and ffi) or test_default_precision"
    if tool == "memcheck":
        small += " or (test_edges_on_the_kernel and float32)"
    return lambda options: [Job(op, [command + _pytest(op, "-k", small)]) for op in options.ops]


def _benchmark(options: argparse.Namespace) -> list[Job]:
    command = [sys.executable, "-m", "benchmarks", "--rounds=3"]
    command += [f"--against={role}" for role in ("twin", "plain", "peer", "floor")]
    # Workloads start with their op's name, and those of the octree serve all its ops.
    chosen = sorted(
        {"octree" if "conv" in op or "octree" in op else op.replace("_", "") for op in options.ops}
    )
    return [
        Job(
            job,
            [[*command, f"--json={options.out.resolve()}/{job}.json", f"--dtype={dtype}", name]],
        )
        for dtype in ("float32", "bfloat16")
        for name in chosen
        for job in [f"{name}-{dtype}"]
    ]


STAGES = {
    "build": Stage(_build),
    "contract": Stage(_contract),
    "large": Stage(_large, parallel=False),
    "memcheck": Stage(_sanitizer("memcheck")),
    "racecheck": Stage(_sanitizer("racecheck")),
    "benchmark": Stage(_benchmark, parallel=False),
}


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def run_job(job: Job, log: pathlib.Path, environment: dict[str, str], seconds: float) -> str:
    """Each job has its own process, since a fault on the device ruins all that follows it there."""
    deadline = time.monotonic() + seconds
    flags = f"{environment.get('XLA_FLAGS', '')} {job.xla_flags}"
    environment = environment | {"XLA_FLAGS": flags.strip()}  # XLA takes a blank for a file name.
    with log.open("w") as output:
        for command in job.commands:
            print("$", *command, file=output, flush=True)
            if not shutil.which(command[0]):
                return f"FAILED: there is no {command[0]}"
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=output, stderr=output, process_group=0
            )
            try:
                if status := process.wait(max(deadline - time.monotonic(), 0)):
                    return f"FAILED with status {status}"
            except subprocess.TimeoutExpired:
                return "FAILED: out of time"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    return "passed"


def run_stage(name: str, options: argparse.Namespace) -> bool:
    stage, deadline = STAGES[name], time.monotonic() + STAGE_SECONDS
    jobs = stage.jobs(options)
    # Naming the platform makes a missing GPU an error, not a quiet run on the CPU.
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu" if options.rehearse else "cuda,cpu",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_OPS_EXHAUSTIVE": "1",
    }
    if name == "memcheck":  # A pool would hide an overrun between its buffers.
        environment["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    logs = BUILD / "logs" / name
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True)
    workers = _cores() if stage.parallel else 1

    def run(index: int) -> str:
        # A job that hangs leaves time for those that have yet to start.
        start, waiting = time.monotonic(), (len(jobs) - 1 - index) // workers
        seconds = (deadline - start) / (1 + waiting / 3)
        verdict = run_job(jobs[index], logs / f"{jobs[index].name}.log", environment, seconds)
        line = f"{name:<10} {jobs[index].name:<22} {time.monotonic() - start:4.0f} s  {verdict}"
        print(line, flush=True)
        return line

    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        lines = list(pool.map(run, range(len(jobs))))
    where = "Rehearsal on the CPU" if options.rehearse else "On the GPU"
    heading = f"{where}, built for sm_{options.architecture}\n" + "\n".join(lines)
    texts = [f"\n\n===== {job.name}\n{(logs / f'{job.name}.log').read_text()}" for job in jobs]
    (options.out / f"{name}.txt").write_text(heading + "".join(texts))
    return all(line.endswith("passed") for line in lines)


def _card_architecture() -> str | None:
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True).split()[0].replace(".", "")
    except (OSError, subprocess.CalledProcessError, IndexError):
        return None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, required=True, help="the folder for results")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS)
    parser.add_argument(
        "--rehearse", metavar="SM", help="without a GPU: build for this one, as 90, and use the CPU"
    )
    options = parser.parse_args()
    options.architecture = options.rehearse or _card_architecture()
    if not options.architecture:
        parser.error("nvidia-smi finds no GPU. To try the check without one, pass --rehearse 90")
    if "build" not in options.stages and not any(ROOT.glob("jax_ops/_cuda.*")):
        parser.error("the kernels are not built: run the stage `build` first")
    options.out.mkdir(parents=True, exist_ok=True)
    passed = True
    for name in (name for name in STAGES if name in options.stages):
        passed &= run_stage(name, options)
        if name == "build" and not passed:
            break
    print(f"{'All passed' if passed else 'Something FAILED'}. The logs are in {options.out}.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
