"""Whether this build's CUDA kernels can run on this process's cards and, if not, what to do."""

import functools
import warnings
from typing import Any

import jax

from jax_ops._core.ffi import backends

_OLDEST_CAPABILITY = 75
_LEAST_DRIVERS = {12: 525, 13: 580}  # By CUDA's major version.
_NOT_BUILT = (
    "This build of jax_ops has no CUDA kernels. To get them, put nvcc on the PATH and run "
    "`JAX_OPS_CUDA=ON pip install .` in its source folder."
)


def local_cards() -> list[Any]:
    try:
        return list(jax.local_devices(backend="cuda"))
    except RuntimeError:
        return []


def obstacle(for_export: bool = False) -> str | None:
    """The cause and the remedy, or None if the kernels are to be used.

    An exported program runs elsewhere, so this machine's cards have no say in it.
    """
    if "cuda" not in backends.BACKENDS:
        return _NOT_BUILT
    return None if for_export else _ask_the_driver()


@functools.cache
def warn_of_plain_jax(reason: str) -> None:
    warnings.warn(f"{reason} Its ops run as plain JAX on the GPU.", stacklevel=1)


def describe() -> list[str]:
    """The lines that the self-check prints about CUDA."""
    cards, lines = local_cards(), []
    for card in cards:
        lines.append(f"Card {card.id}: {card.device_kind}, sm_{_capability(card)}")
    if backend := backends.BACKENDS.get("cuda"):
        module = backend.module
        driver = module.driver_version()
        lines.append(f"Driver: for CUDA {_dotted(driver)}" if driver else "Driver: none")
        lines.append(f"Runtime: CUDA {_dotted(module.runtime_version())}")
        lines.append(f"Built for: {module.architectures}")
        if not cards:
            remedy = ' Install it for one, as with `pip install "jax[cuda13]"`.' if driver else ""
            lines.append(f"The CUDA kernels are not used, since JAX finds no card.{remedy}")
    if cards and (reason := obstacle()):
        lines.append(f"The CUDA kernels are not used. {reason}")
    return lines


@functools.cache
def _ask_the_driver() -> str | None:
    """A program is lowered before its card is known, so every card must take the kernels."""
    module = backends.BACKENDS["cuda"].module
    for card in local_cards():
        outcome, description = module.try_card(card.local_hardware_id)
        if outcome != "cudaSuccess":
            cause = _explain(module, _capability(card), outcome) or f"CUDA says: {description}."
            return f"The CUDA kernels of jax_ops cannot run on {card.device_kind}. {cause}"
    return None


def _explain(module: Any, capability: int, outcome: str) -> str | None:
    if capability < _OLDEST_CAPABILITY:
        return f"It is an sm_{capability} card, and they need sm_{_OLDEST_CAPABILITY} or later."
    driver, runtime = module.driver_version(), module.runtime_version()
    versions = f"the driver supports CUDA {_dotted(driver)}, and this build uses {_dotted(runtime)}"
    rebuild = f"`JAX_OPS_CUDA_ARCHITECTURES={capability} pip install .` in the source folder"
    if outcome == "cudaErrorInsufficientDriver":
        least = _LEAST_DRIVERS.get(runtime // 1000)
        upgrade = f"Upgrade it to {least} or later" if least else "Upgrade it"
        return (
            f"Its driver is too old: {versions}. {upgrade}, "
            f"or install jax_ops again with the nvcc of CUDA {max(driver // 1000, 12)}."
        )
    if outcome in ("cudaErrorNoKernelImageForDevice", "cudaErrorInvalidDeviceFunction"):
        return (
            f"It needs sm_{capability}, and this build has {module.architectures}. Run {rebuild}."
        )
    if outcome == "cudaErrorUnsupportedPtxVersion":
        return (
            f"This build has only PTX for sm_{capability}, which the driver cannot compile: "
            f"{versions}. Upgrade the driver, or run {rebuild}."
        )
    return None


def _capability(card: Any) -> int:
    return int(card.compute_capability.replace(".", ""))


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
