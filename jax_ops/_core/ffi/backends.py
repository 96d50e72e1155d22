"""Loads the native modules and registers their kernels with XLA, without starting a backend."""

import dataclasses
import functools
import importlib
import importlib.util
import os
import pathlib
import re
from types import ModuleType

import jax
import jaxlib

from jax_ops._core import unpromised

TARGET_PREFIX = "jax_ops_"
# The target that stands for any kernel until XLA has sharded it.
PLACEHOLDER = TARGET_PREFIX + "partitioned"
# The target that raises an error. It needs no kernel, so a build without CUDA has it on a card too.
REFUSAL = TARGET_PREFIX + "refuse"
# By JAX's name, XLA's name of each platform that can call it.
REFUSING_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA", "rocm": "ROCM"}
# The target that stands for a sum over all devices until XLA has sharded the program.
COLLECTIVE = TARGET_PREFIX + "collective"
ISA_VARIABLE = "JAX_OPS_CPU_ISA"
# From the lowest to the highest. "baseline" is SSE2 on x86-64 and NEON on Arm.
INSTRUCTION_SETS = ("baseline", "avx2", "avx512")


@dataclasses.dataclass(frozen=True)
class Backend:
    """A registered module of kernels."""

    name: str
    module: ModuleType
    prefix: str  # Of its targets' names.


def import_native(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"jax_ops.{name}")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"jax_ops: the native module {name} is not built. In the source folder, run "
            "`make build` or `pip install .`; after the latter, import it from another folder."
        ) from error


def _is_built(name: str) -> bool:
    return importlib.util.find_spec(f"jax_ops.{name}") is not None


def import_cuda() -> ModuleType | None:
    """None if it was not built. It needs no driver to load, so a failure is a fault to report."""
    if not _is_built("_cuda"):
        return None
    try:
        return importlib.import_module("jax_ops._cuda")
    except ImportError as error:
        raise ImportError(
            f"jax_ops: the CUDA module is built but does not load: {error}. Build it again, or "
            "build without it by setting JAX_OPS_CUDA=OFF."
        ) from error


def choose_instruction_set(available: list[str], limit: str | None) -> str:
    """The highest of the sets that are built and that the machine has, up to `limit`."""
    if limit and limit not in INSTRUCTION_SETS:
        raise ValueError(
            f"jax_ops: {ISA_VARIABLE} must be one of {', '.join(INSTRUCTION_SETS)}, got {limit!r}"
        )
    allowed = INSTRUCTION_SETS[: INSTRUCTION_SETS.index(limit) + 1] if limit else INSTRUCTION_SETS
    if not (usable := [name for name in available if name in allowed]):
        within = f" within {ISA_VARIABLE}={limit}" if limit else ""
        raise ImportError(
            f"jax_ops: this build has no kernels for this machine{within}. `pip install .` and "
            "`make build SETS=all` build them for every instruction set."
        )
    return usable[-1]


def runtime_ffi_version() -> tuple[int, ...]:
    """The FFI version of the installed jaxlib, which only its headers tell."""
    path = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    complaint = f"jax_ops: cannot tell jaxlib's FFI version from its header {path}"
    try:
        header = path.read_text("utf-8")
    except OSError as error:
        remedy = "Install jaxlib again from its wheel, and keep its include folder."
        raise ImportError(f"{complaint}: {error.strerror}. {remedy}") from error
    numbers = re.findall(r"^#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header, re.M)
    if len(numbers) != 2:
        raise ImportError(f"{complaint}: it does not define XLA_FFI_API_MAJOR and _MINOR")
    return tuple(map(int, numbers))


@functools.cache
def check_ffi_version(built: tuple[int, ...]) -> None:
    """A handler that the runtime refuses would stop the whole platform from starting."""
    running = runtime_ffi_version()
    mismatch = (
        f"jax_ops was built for XLA FFI {built[0]}.{built[1]}, but jaxlib {jaxlib.__version__} "
        f"has {running[0]}.{running[1]}"
    )
    rebuild = "rebuild jax_ops against this one with `pip install --no-build-isolation .`"
    if built > running:
        raise ImportError(f"{mismatch}. Upgrade jaxlib, or {rebuild}")
    # No header says how old a version the runtime still takes, so ask it with an idle handler.
    try:
        probe = host.version_probe(*built)
        unpromised.register_at_once(f"{TARGET_PREFIX}version_{built[0]}_{built[1]}", probe)
    except RuntimeError as error:
        raise ImportError(
            f"{mismatch} and has dropped that version. Install an earlier jaxlib, or {rebuild}"
        ) from error


def register(name: str, module: ModuleType, platform: str, prefix: str = TARGET_PREFIX) -> Backend:
    check_ffi_version(tuple(module.ffi_version))
    for kernel, handler in module.handlers.items():
        jax.ffi.register_ffi_target(prefix + kernel, handler, platform=platform)
        # Stored programs have XLA's batch partitioner slice these targets.
        jax.ffi.register_ffi_target_as_batch_partitionable(prefix + kernel)
    return Backend(name, module, prefix)


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that `jax.export.export` needs for a function that uses these ops."""
    targets = {b.prefix + kernel for b in BACKENDS.values() for kernel in b.module.handlers}
    targets |= {PLACEHOLDER, REFUSAL, COLLECTIVE}
    return list(map(jax.export.DisabledSafetyCheck.custom_call, sorted(targets)))


def _load() -> dict[str, Backend]:
    built = [name for name in host.instruction_sets() if _is_built(f"_cpu_{name}")]
    name = choose_instruction_set(built, os.environ.get(ISA_VARIABLE))
    loaded = {"cpu": register(name, import_native(f"_cpu_{name}"), "cpu")}
    if cuda := import_cuda():
        loaded["cuda"] = register("CUDA", cuda, "CUDA")
    for platform in REFUSING_PLATFORMS.values():
        jax.ffi.register_ffi_target(REFUSAL, host.refusal, platform=platform)
    return loaded


host = import_native("_host")
# By JAX's name of the platform.
BACKENDS = _load()
