"""The self-check: runs each op on every platform here, and compares it with plain JAX."""

import functools
import importlib
import pathlib
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_ops._core.checks import Implementation
from jax_ops._core.ffi import cards
from jax_ops._core.ffi.backends import BACKENDS
from jax_ops._core.trial import Trial

_ROW = "{:<17}{:<10}{:<18}{:>9}{:>10}{:>11}{:>10}  {}"


def trials() -> list[Trial]:
    """Those of every `self_check.py` in the package."""
    package = pathlib.Path(__file__).parent
    found = []
    for path in sorted(package.rglob("self_check.py")):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        found += importlib.import_module(name).trials(np.random.default_rng(0))
    return found


def main() -> int:
    """Prints the table, and returns the exit status."""
    print(f"jax_ops on jax {jax.__version__}: forward and backward, in float32 unless named\n")
    if lines := cards.describe():
        print(*lines, sep="\n", end="\n\n")
    print(
        _ROW.format("op", "platform", "kernel", "error", "time", "plain JAX", "speed-up", "check")
    )
    passed = [_report(trial, *place) for place in _devices().items() for trial in trials()]
    print("\nEvery op matches plain JAX." if all(passed) else "\nAn op differs from plain JAX.")
    return int(not all(passed))


def _devices() -> dict[str, jax.Device]:
    found = {}
    for platform in ("cpu", "cuda", "rocm", "tpu"):
        try:
            found[platform] = jax.local_devices(backend=platform)[0]
        except RuntimeError:
            continue
    # Another platform, or a default one that cannot start and will say why.
    return found or {jax.default_backend(): jax.local_devices()[0]}


def _report(trial: Trial, platform: str, device: jax.Device) -> bool:
    runs = [prepare(trial, implementation, device) for implementation in ("auto", "xla")]
    found, expected = ([np.asarray(array, np.float32) for array in run()] for run in runs)
    # In turn, so that both meet the allocator in the same state.
    ours, plain = np.median([[_time(run) for run in runs] for _ in range(15)], axis=0)
    pairs = zip(found, expected, strict=True)
    error = np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs])
    passed = bool(error <= trial.tolerance)
    is_native = platform in BACKENDS and not (platform == "cuda" and cards.obstacle())
    kernel = f"native, {BACKENDS[platform].name}" if is_native else "plain JAX"
    figures = (
        f"{error:.1e}",
        f"{ours * 1e3:.2f} ms",
        f"{plain * 1e3:.2f} ms",
        f"{plain / ours:.1f}x",
    )
    verdict = "ok" if passed else "MISMATCH"
    print(_ROW.format(trial.name, platform, kernel, *figures, verdict), flush=True)
    return passed


def prepare(
    trial: Trial, implementation: Implementation, device: jax.Device
) -> Callable[[], list[jax.Array]]:
    """A compiled function that gives the result and the gradients."""
    op = functools.partial(trial.op, implementation=implementation)
    y = jax.eval_shape(op, *trial.parameters, *trial.constants)
    dy = np.random.default_rng(1).standard_normal(y.shape, np.float32).astype(y.dtype)
    arguments = jax.device_put((dy, trial.parameters, trial.constants), device)

    def step(dy: jax.Array, parameters: Any, constants: Any) -> list[jax.Array]:
        y, vjp = jax.vjp(lambda *moving: op(*moving, *constants), *parameters)
        return [y, *vjp(dy)]

    # A GPU's default is TF32. The CPU keeps its own, which chooses the fused residual block.
    with jax.default_matmul_precision(None if device.platform == "cpu" else "highest"):
        return functools.partial(jax.jit(step).lower(*arguments).compile(), *arguments)


def _time(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start
