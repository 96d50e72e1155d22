"""Reads the batches, and traces a model's call on them."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ops._core.checks import Checks
from jax_ops.nnx._quantization.calibration import check_batches
from jax_ops.nnx._quantization.replay.program import Program

Call = Callable[[Any, Any], Any]

# All batches are held at once, so an endless iterator must be stopped.
_MOST_BATCHES, _MOST_BYTES = 4096, 2**31
_NEEDS_VALUES = jax.errors.JAXTypeError, jax.errors.JAXIndexError


class Batch(NamedTuple):
    program: Program
    arrays: list[Any]


def call_on_batch(model: Any, batch: Any) -> Any:
    return model(batch)


@jax.jit
def is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()


def read_batches(check: Checks, batches: Iterable[Any]) -> list[Any]:
    check_batches(check, batches)
    held, size = [], 0
    for batch in batches:
        # A loader may fill the same buffer again.
        held.append(jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch))
        size += sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(batch))
        if len(held) > _MOST_BATCHES or size > _MOST_BYTES:
            expected = (
                f"end within {_MOST_BATCHES} batches and {_MOST_BYTES >> 30} GiB, since all are "
                "held at once (a few hundred samples are enough)"
            )
            check.refuse("batches", expected, "more")
    if not held:
        check.refuse("batches", "hold a batch", "none (an iterator may be used up)")
    return held


def variables_of(model: nnx.Module) -> list[nnx.Variable[Any]]:
    """Those that hold an array. A tied one comes once, and a clone's come in the same order."""
    found = (node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable))
    return [own for own in found if _is_array(own.get_raw_value())]


def trace(check: Checks, marked: nnx.Module, batches: list[Any], call: Call) -> list[Batch]:
    """Batches of the same structure and shapes share a program."""
    programs: list[tuple[Any, Program]] = []
    traced = []
    for batch in batches:
        leaves, structure = jax.tree.flatten(batch)
        arrays = [leaf for leaf in leaves if _is_array(leaf)]
        kind = structure, [jax.typeof(x) if _is_array(x) else _Other(x) for x in leaves]
        program = next((program for own, program in programs if own == kind), None)
        if program is None:
            try:
                program = _program(check, marked, call, batch, arrays)
                programs.append((kind, program))
            except (*_NEEDS_VALUES, TypeError, ValueError):
                # `call` may prepare a batch on the host. Any other error comes again from here.
                program, arrays = _program_of_one(check, marked, call, batch), []
        traced.append(Batch(program, [jnp.asarray(array) for array in arrays]))
    return traced


@dataclasses.dataclass(eq=False)
class _Other:
    """A leaf that is no array, and so is part of the program."""

    leaf: Any

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, _Other) or type(self.leaf) is not type(other.leaf):
            return False
        is_plain = isinstance(self.leaf, str | int | float)
        return self.leaf == other.leaf if is_plain else self.leaf is other.leaf


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.isnative and leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array)


def _program_of_one(check: Checks, marked: nnx.Module, call: Call, batch: Any) -> Program:
    try:
        return _program(check, marked, call, batch, None)
    except _NEEDS_VALUES as error:
        raise TypeError(
            f"{check.op}: the model must be one that `jit` can trace, and `call` must return its "
            "results as they are. Here Python code needs the value of an activation."
        ) from error


def _program(
    check: Checks, marked: nnx.Module, call: Call, batch: Any, arrays: list[Any] | None
) -> Program:
    """Without `arrays`, the batch is a constant of the program."""

    def run(values: list[Any], tracers: list[Any]) -> list[Any]:
        # A clone, since a module may be changed only within the trace that made it.
        model = nnx.clone(marked)
        for variable, value in zip(variables_of(model), values, strict=True):
            variable.set_raw_value(value)
        own, remaining = batch, iter(tracers)
        if arrays is not None:
            own = jax.tree.map(lambda leaf: next(remaining) if _is_array(leaf) else leaf, batch)
        results = jax.tree.leaves(call(model, own))
        # What the model stores, as in a cache, is a result too.
        given = set(map(id, values))
        results += [own for own in jax.tree.leaves(nnx.state(model)) if id(own) not in given]
        return [result for result in results if isinstance(result, jax.Array)]

    values = [variable.get_raw_value() for variable in variables_of(marked)]
    closed = jax.make_jaxpr(run)(values, arrays or [])
    return Program(check, closed, values, holds_its_batch=arrays is None)
