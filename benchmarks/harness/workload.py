"""What a benchmark is made of: contestants that do the same work."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from benchmarks.harness.results import Work


class Role(enum.StrEnum):
    OURS = "ours"
    TWIN = "twin"  # The op's own plain-JAX definition.
    PLAIN = "plain"  # What a careful user would write.
    PEER = "peer"  # Another library.
    COMPILED = "compiled"  # A peer under torch.compile.
    VARIANT = "variant"  # Ours, on other input.
    FLOOR = "floor"


class Disagreement(Exception):
    """A contestant computes something else, so its time would mean nothing."""


def check_close(found: Any, expected: Any) -> None:
    # Loose enough for TF32 or a rival's bfloat16 sums, and a few near-ties rounded otherwise.
    bound = 5e-3 if jax.tree.leaves(expected)[0].dtype.itemsize > 2 else 2e-2
    for theirs, ours in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        theirs, ours = np.asarray(theirs, np.float32), np.asarray(ours, np.float32)
        if theirs.shape != ours.shape:
            raise Disagreement(f"a result has the shape {theirs.shape}, not {ours.shape}")
        error, size = np.linalg.norm((theirs - ours).ravel()), np.linalg.norm(ours.ravel())
        if not error <= bound * size:
            raise Disagreement(f"a result of norm {size:.1e} is off by {error:.1e}")


@dataclasses.dataclass(frozen=True)
class Contestant:
    """Its functions all take `arguments`."""

    name: str
    role: Role
    arguments: Sequence[Any]
    forward: Callable[..., Any]
    step: Callable[..., Any] | None = None  # The forward pass with all gradients.
    saved_bytes: Callable[..., int] | None = None  # What the step keeps between its two passes.
    check: Callable[[Any, Any], None] | None = check_close  # Takes its result and ours.
    jit: bool = True
    is_whole_model: bool = False  # If so, its temporaries are counted even without `saved_bytes`.
    time_factors: tuple[float, float] = (1, 1)  # Of forward and step, for a floor that is a rate.


@dataclasses.dataclass(frozen=True)
class Missing:
    name: str
    reason: str


Peers = Sequence[Contestant | Missing]


@dataclasses.dataclass(frozen=True)
class Workload:
    description: str
    contestants: Sequence[Contestant]  # Ours comes first.
    input_bytes: int  # The unit of memory.
    work: Work | None = None
    peers: Callable[[], Peers] = list  # Made only when they are wanted.
    timed: bool = True  # False to compile it, for its memory, and not run it.


def normal(seed: int, shape: Sequence[int], dtype: DTypeLike) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)


def scaled(count: int, size: float) -> int:
    return max(round(count * size), 1)


def gradient_norm(gradients: Any) -> jax.Array:
    """One number that depends on every gradient of a model, so that XLA must compute them all."""
    return jnp.sqrt(sum((gradient**2).sum() for gradient in jax.tree.leaves(gradients)))


def training_steps(
    op: Callable[..., jax.Array],
    plain: dict[str, Callable[..., jax.Array]],
    parameters: Sequence[Any],
    constants: Sequence[Any] = (),
    check_plain: Callable[[Any, Any], None] = check_close,
) -> list[Contestant]:
    """`op(*parameters, *constants)`, its twin and its rivals. They take `dy` and those two."""
    dy = normal(99, jax.eval_shape(op, *parameters, *constants).shape, parameters[0].dtype)

    def contestant(name: str, role: Role, function: Callable[..., jax.Array]) -> Contestant:
        def forward(dy: Any, parameters: Any, constants: Any) -> jax.Array:
            return function(*parameters, *constants)

        def linearise(parameters: Any, constants: Any) -> Any:
            return jax.vjp(lambda *moving: function(*moving, *constants), *parameters)

        def step(dy: Any, *inputs: Any) -> Any:
            y, vjp = linearise(*inputs)
            return y, *vjp(dy)

        def saved_bytes(dy: Any, *inputs: Any) -> int:
            residuals = jax.tree.leaves(jax.eval_shape(linearise, *inputs)[1])
            return sum(leaf.size * leaf.dtype.itemsize for leaf in residuals)

        check = check_plain if role is Role.PLAIN else check_close
        return Contestant(
            name, role, (dy, parameters, constants), forward, step, saved_bytes, check
        )

    return [
        contestant("jax_ops", Role.OURS, op),
        contestant('implementation="xla"', Role.TWIN, functools.partial(op, implementation="xla")),
        *(contestant(name, Role.PLAIN, function) for name, function in plain.items()),
    ]


def memory_bound(
    description: str, steps: Sequence[Contestant], peers: Callable[[], Peers] = list
) -> Workload:
    """Its floor is XLA reading x and dy, and writing arrays of both sizes, with a multiply each."""
    dy, (x, *_), _ = steps[0].arguments
    # A forward pass reads one of these sizes and writes the other.
    half = jnp.zeros((x.size + dy.size) // 2, x.dtype)
    floor = Contestant(
        "floor: memory",
        Role.FLOOR,
        (x, dy, half),
        lambda x, dy, half: half * 1.5,
        lambda x, dy, half: (x * 1.5, dy * 1.5),
        check=None,
    )
    work = Work("B", x.nbytes + dy.nbytes, 2 * (x.nbytes + dy.nbytes))
    return Workload(description, [*steps, floor], x.nbytes, work, peers)


def counting_passes(
    workload: Workload, forward: tuple[int, int], step: tuple[int, int]
) -> Workload:
    """For a `memory_bound` workload whose arrays no cache holds from one pass to the next.

    Each pair says how often the op must move an array of the size of x, and one of the size of y.
    """
    *steps, floor = workload.contestants
    x, dy, _ = floor.arguments
    forward_bytes, step_bytes = (xs * x.nbytes + ys * dy.nbytes for xs, ys in (forward, step))
    once = x.nbytes + dy.nbytes
    floor = dataclasses.replace(floor, time_factors=(forward_bytes / once, step_bytes / once / 2))
    work = Work("B", forward_bytes, step_bytes)
    return dataclasses.replace(workload, contestants=[*steps, floor], work=work)


def arithmetic_floor(work: Work, dtype: DTypeLike) -> Contestant:
    """The useful operations at XLA's rate for a large matrix product."""
    side = 1024 if jax.default_backend() == "cpu" else 8192
    matrices = [normal(seed, (side, side), dtype) for seed in (1, 2)]
    factors = work.forward / (2 * side**3), work.step / (2 * side**3)
    return Contestant(
        "floor: arithmetic",
        Role.FLOOR,
        matrices,
        jnp.matmul,
        jnp.matmul,
        check=None,
        time_factors=factors,
    )
