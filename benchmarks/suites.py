"""Finds the workloads of `benchmarks.ops`."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable
from types import ModuleType

import jax

from benchmarks import ops
from benchmarks.harness.workload import Role, Workload

SIZES = {"sweep": (1e-4, 1e-3, 1e-2, 0.1, 1, 10), "odd": (1, 10)}
# The contestants that each suite has unless others are asked for.
ROLES = {
    "standard": set(Role),
    "neighbours": set(Role) - {Role.COMPILED},
    "sweep": {Role.OURS, Role.TWIN, Role.FLOOR},
    "odd": {Role.OURS, Role.TWIN},
    "packed": set(Role),
    "fused": set(Role),
    "voxels": set(Role),
    "gpu": set(Role),
}
_REHEARSAL_SIZE = 1 / 256


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    make: Callable[[str], Workload]  # Takes the dtype.
    size: float | None = None


def op_modules() -> list[ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(ops.__path__)]
    public = [name for name in names if not name.startswith("_")]
    return [importlib.import_module(f"{ops.__name__}.{name}") for name in public]


def entries(suite: str) -> list[Entry]:
    tables = (getattr(module, suite.upper(), {}) for module in op_modules())
    found = [item for table in tables for item in table.items()]
    if suite == "gpu":
        return [Entry(name, functools.partial(_for_this_device, make)) for name, make in found]
    if suite not in SIZES:
        return [Entry(name, make) for name, make in found]
    return [
        Entry(name, functools.partial(make, size=size), size)
        for name, make in found
        for size in SIZES[suite]
    ]


def _for_this_device(make: Callable[..., Workload], dtype: str) -> Workload:
    """A CPU only rehearses the GPU's suite."""
    return make(dtype, size=_REHEARSAL_SIZE if jax.default_backend() == "cpu" else 1)
