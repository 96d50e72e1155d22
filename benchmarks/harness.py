"""Finds workloads, checks that their contestants agree, and times them in turn."""

import dataclasses
import enum
import functools
import importlib
import pkgutil
import statistics
import time
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from benchmarks import ops


class Role(enum.Enum):
    OURS = enum.auto()
    TWIN = enum.auto()  # The op's own plain-JAX definition.
    PLAIN = enum.auto()  # What a careful user would write.
    PEER = enum.auto()  # Another library.
    VARIANT = enum.auto()  # Ours, on other input.
    FLOOR = enum.auto()


@dataclasses.dataclass(frozen=True)
class Contestant:
    name: str
    role: Role
    run: Callable[..., Any]
    arguments: Sequence[Any]
    same_result: bool = True  # False for a floor, or for dropout with another random stream.
    time_factor: float = 1.0  # For a floor that is a rate: the workload's size over its own.
    jit: bool = True
    residuals: Callable[..., Any] | None = None  # What the forward pass saves, given `arguments`.


@dataclasses.dataclass(frozen=True)
class Workload:
    description: str
    contestants: Sequence[Contestant]  # Ours comes first.
    timed: bool = True  # False to compile it, for its memory, and not run it.


@dataclasses.dataclass
class Measurement:
    """Times are in seconds, and memory in units of the size of x."""

    contestant: Contestant
    compile: float | None = None
    saved: float | None = None
    temporaries: float | None = None
    times: list[float] = dataclasses.field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.times)


def op_modules() -> list[ModuleType]:
    names = (f"{ops.__name__}.{module.name}" for module in pkgutil.iter_modules(ops.__path__))
    return list(map(importlib.import_module, names))


def find_workloads() -> dict[str, Callable[[str], Workload]]:
    return {name: make for module in op_modules() for name, make in module.WORKLOADS.items()}


def normal(seed: int, shape: Sequence[int], dtype: DTypeLike) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)


def training_steps(
    op: Callable[..., jax.Array],
    plain: dict[str, Callable[..., jax.Array]],
    parameters: Sequence[Any],
    constants: Sequence[Any] = (),
    same_result: bool = True,
) -> list[Contestant]:
    """`op(*parameters, *constants)`, its twin and its rivals, each with all its gradients."""

    def forward(function: Callable[..., jax.Array], parameters: Any, constants: Any) -> Any:
        return jax.vjp(lambda *moving: function(*moving, *constants), *parameters)

    def step(function: Callable[..., jax.Array], dy: Any, *inputs: Any) -> Any:
        y, vjp = forward(function, *inputs)
        return y, vjp(dy)

    def residuals(function: Callable[..., jax.Array], dy: Any, *inputs: Any) -> Any:
        return forward(function, *inputs)[1]

    arguments = (
        normal(99, jax.eval_shape(op, *parameters, *constants).shape, parameters[0].dtype),
        parameters,
        constants,
    )
    twin = functools.partial(op, implementation="xla")
    entries: list[tuple[str, Role, Callable[..., jax.Array], bool]]
    entries = [("jax_ops", Role.OURS, op, True), ('implementation="xla"', Role.TWIN, twin, True)]
    entries += [(name, Role.PLAIN, function, same_result) for name, function in plain.items()]
    return [
        Contestant(
            name,
            role,
            functools.partial(step, function),
            arguments,
            same,
            residuals=functools.partial(residuals, function),
        )
        for name, role, function, same in entries
    ]


def memory_floor(ours: Contestant) -> Contestant:
    """XLA reading x and the cotangent, and writing arrays of both sizes, with one multiply each."""
    dy, (x, *_), _ = ours.arguments
    return Contestant("floor: memory", Role.FLOOR, lambda a, b: (a * 1.5, b * 1.5), (x, dy), False)


def arithmetic_floor(operations: float, dtype: DTypeLike) -> Contestant:
    """The workload's useful operations at XLA's rate for a large matrix product."""
    side = 1024 if jax.default_backend() == "cpu" else 8192
    matrices = [normal(seed, (side, side), dtype) for seed in (1, 2)]
    factor = operations / (2 * side**3)
    return Contestant("floor: arithmetic", Role.FLOOR, jnp.matmul, matrices, False, factor)


def measure_rates(dtype: DTypeLike) -> tuple[float, float]:
    """Bytes read and written, and operations of a matrix product, in a second."""
    x = jnp.ones(2**25 if jax.default_backend() == "cpu" else 2**28, dtype)
    copy = Contestant("copy", Role.FLOOR, lambda x: x * 1.5, (x,), False, 1 / (2 * x.nbytes))
    first, second = measure(Workload("", [copy, arithmetic_floor(1, dtype)]), rounds=3)
    return 1 / first.median, 1 / second.median


def measure(workload: Workload, rounds: int) -> list[Measurement]:
    runs, measurements = zip(*map(_prepare, workload.contestants), strict=True)
    if workload.timed:
        expected = jax.block_until_ready(runs[0]())
        for contestant, run in zip(workload.contestants[1:], runs[1:], strict=True):
            result = jax.block_until_ready(run())
            if contestant.same_result:
                _check_agreement(contestant.name, result, expected)
        # In turn, so that a slow spell of the machine falls on all alike.
        for _ in range(rounds):
            for run, measurement in zip(runs, measurements, strict=True):
                measurement.times.append(_time(run) * measurement.contestant.time_factor)
    return list(measurements)


def _prepare(contestant: Contestant) -> tuple[Callable[[], Any], Measurement]:
    arguments, measurement = contestant.arguments, Measurement(contestant)
    if not contestant.jit:
        return functools.partial(contestant.run, *arguments), measurement
    start = time.perf_counter()
    compiled = jax.jit(contestant.run).lower(*arguments).compile()
    measurement.compile = time.perf_counter() - start
    if contestant.residuals:
        _, (x, *_), _ = arguments
        saved = jax.tree.leaves(jax.eval_shape(contestant.residuals, *arguments))
        measurement.saved = sum(leaf.size * leaf.dtype.itemsize for leaf in saved) / x.nbytes
        if analysis := compiled.memory_analysis():
            measurement.temporaries = analysis.temp_size_in_bytes / x.nbytes
    return functools.partial(compiled, *arguments), measurement


def _time(run: Callable[[], Any]) -> float:
    """The median of as many runs as fit in a tenth of a second, and at least one."""
    # Waiting for a GPU takes as long as a short kernel, so calls queue up between waits.
    queued = 1 if jax.default_backend() == "cpu" else 20
    times: list[float] = []
    while sum(times) < 0.1:
        start = time.perf_counter()
        for _ in range(queued):
            result = run()
        jax.block_until_ready(result)
        times.append(time.perf_counter() - start)
        del result  # So that the next run reuses its memory.
    return statistics.median(times) / queued


def _check_agreement(name: str, found: Any, expected: Any) -> None:
    # Loose enough for TF32 or a rival's bfloat16 sums, and a few near-ties rounded otherwise.
    bound = 5e-3 if jax.tree.leaves(expected)[0].dtype == np.float32 else 2e-2
    for theirs, ours in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        theirs, ours = jnp.asarray(theirs, np.float32), ours.astype(np.float32)
        error = float(jnp.linalg.norm((theirs - ours).ravel()) / jnp.linalg.norm(ours.ravel()))
        if not error < bound:
            raise AssertionError(f"{name} differs from jax_ops: the relative error is {error:.1e}")
