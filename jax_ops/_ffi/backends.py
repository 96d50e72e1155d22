"""Loads the native modules and registers their kernels with XLA, without starting a backend."""

import dataclasses
import importlib
import importlib.util
import os
import pathlib
import re
from types import ModuleType

import jax
import jaxlib

TARGET_PREFIX = "jax_ops_"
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


def import_cuda() -> ModuleType | None:
    """None if it was not built. It needs no driver to load, so a failure is a fault to report."""
    if importlib.util.find_spec("jax_ops._cuda") is None:
        return None
    try:
        return importlib.import_module("jax_ops._cuda")
    except ImportError as error:
        raise ImportError(
            f"jax_ops: the CUDA module is built but does not load: {error}. Build it again, or "
            "build without it by setting JAX_OPS_CUDA=OFF."
        ) from error


def choose_instruction_set(available: list[str], limit: str | None) -> str:
    """The highest set that the machine has, up to `limit`."""
    if not limit:
        return available[-1]
    if limit not in INSTRUCTION_SETS:
        raise ValueError(
            f"jax_ops: {ISA_VARIABLE} must be one of {', '.join(INSTRUCTION_SETS)}, got {limit!r}"
        )
    allowed = INSTRUCTION_SETS[: INSTRUCTION_SETS.index(limit) + 1]
    return [name for name in available if name in allowed][-1]


def runtime_ffi_version() -> tuple[int, ...]:
    """The FFI version of the installed jaxlib, which only its headers tell."""
    header = (pathlib.Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text("utf-8")
    return tuple(map(int, re.findall(r"^#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header, re.M)))


def register(name: str, module: ModuleType, platform: str, prefix: str = TARGET_PREFIX) -> Backend:
    # Registering a handler that is newer than the runtime stops the whole platform from starting.
    built, running = tuple(module.ffi_version), runtime_ffi_version()
    if built[0] != running[0] or built > running:
        raise ImportError(
            f"jax_ops was built for XLA FFI {built[0]}.{built[1]}, but jaxlib {jaxlib.__version__} "
            f"has {running[0]}.{running[1]}. Upgrade jaxlib, or rebuild jax_ops against this one "
            "with `pip install --no-build-isolation .`"
        )
    for kernel, handler in module.handlers.items():
        jax.ffi.register_ffi_target(prefix + kernel, handler, platform=platform)
        jax.ffi.register_ffi_target_as_batch_partitionable(prefix + kernel)
    return Backend(name, module, prefix)


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that `jax.export.export` needs for a function that uses these ops."""
    targets = {b.prefix + kernel for b in BACKENDS.values() for kernel in b.module.handlers}
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in sorted(targets)]


def _load() -> dict[str, Backend]:
    name = choose_instruction_set(host.instruction_sets(), os.environ.get(ISA_VARIABLE))
    loaded = {"cpu": register(name, import_native(f"_cpu_{name}"), "cpu")}
    if cuda := import_cuda():
        loaded["cuda"] = register("CUDA", cuda, "CUDA")
    return loaded


host = import_native("_host")
# By JAX's name of the platform.
BACKENDS = _load()
