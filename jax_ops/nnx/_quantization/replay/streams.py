"""Takes all batches through the float and the quantised model side by side.

Only the activations that later layers still need are held. So memory does not grow with the depth,
and each operation runs once for each batch and model.
"""

import collections
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops.nnx._quantization.replay.program import (
    Member,
    Operation,
    Program,
    Site,
    Value,
    ancestors,
)
from jax_ops.nnx._quantization.replay.tracing import Batch

# Up to so many elements, what depends on the variables alone is made once for all batches.
_MOST_TO_SHARE = 2**26


class Pair(NamedTuple):
    """A value in both models. Where they do not differ, it holds one array twice."""

    exact: Any
    rounded: Any


class Sighting(NamedTuple):
    batch: int
    site: Site
    values: list[Pair]


class _Step(NamedTuple):
    action: Operation | Site
    spent: list[Value]  # What is not needed after it.


class Streams:
    """`wanted` gives the values to show at each site. Each site is visited once.

    Attributes:
        variables: The model's, which the caller changes as it fits them.
        roundings: What the quantised model does at the marks of each role and layer.
        unfitted: The layers that are still to change. What depends on them is never kept.
    """

    def __init__(
        self,
        batches: Sequence[Batch],
        variables: Sequence[Any],
        wanted: Mapping[Site, Sequence[Value]],
    ) -> None:
        self.variables = [Pair(value, value) for value in variables]
        self.roundings: dict[tuple[str, Member], Callable[[jax.Array], jax.Array]] = {}
        self.unfitted: set[Member] = set()
        self._wanted = wanted
        self._held: dict[Program, dict[int, dict[Value, Pair]]] = collections.defaultdict(dict)
        for number, (program, arrays) in enumerate(batches):
            pairs = (Pair(array, array) for array in arrays)
            self._held[program][number] = dict(zip(program.inputs, pairs, strict=True))
        self._readers: dict[Value, set[Operation | Site]] = collections.defaultdict(set)
        needed = ancestors(value for values in wanted.values() for value in values)
        readers: list[Operation | Site] = [*needed, *wanted]
        for reader in readers:
            for value in self._inputs_of(reader):
                self._readers[value].add(reader)

    def visit(self, sites: Collection[Site]) -> Iterator[Sighting]:
        """Runs on to these sites. To reach the later calls of a shared layer, it runs ahead."""
        for program, by_batch in self._held.items():
            own = [site for site in sites if site.operation in program.sites]
            steps, kept = self._plan(program, own, known=next(iter(by_batch.values())))
            shared, steps = self._share_among_batches(program, steps)
            for number, held in by_batch.items():
                held.update(shared)
                for action, spent in steps:
                    if isinstance(action, Site):
                        yield Sighting(number, action, self._read(action, held))
                    else:
                        self._run(program, action, held)
                    for value in spent:
                        held.pop(value, None)
                for value in held.keys() - kept:
                    del held[value]
                # Otherwise the work of all batches would be queued, with all its memory.
                jax.block_until_ready(list(held.values()))

    def _inputs_of(self, action: Operation | Site) -> Sequence[Value]:
        return self._wanted[action] if isinstance(action, Site) else action.inputs

    def _plan(
        self, program: Program, sites: list[Site], known: Collection[Value]
    ) -> tuple[list[_Step], set[Value]]:
        """The steps of a visit, and the values to hold after it."""
        targets = [value for site in sites for value in self._wanted[site]]
        operations = ancestors(targets, lambda value: value in known)
        provisional: set[Value] = set()
        done: list[Operation | Site] = [*sites]
        for operation in operations:
            site = program.sites.get(operation)
            if (site and site.member in self.unfitted) or provisional & {*operation.inputs}:
                provisional.update(operation.outputs)
            else:
                done.append(operation)
        for action in done:
            for value in self._inputs_of(action):
                self._readers[value].discard(action)
        made = {value for operation in operations for value in operation.outputs}
        kept = {
            own for own in {*known, *made} - provisional if own.is_of_batch and self._readers[own]
        }

        def place(action: Operation | Site) -> float:
            if isinstance(action, Operation):
                return action.place
            makers = (value.maker for value in self._wanted[action])
            return max((maker.place for maker in makers if maker), default=0) + 0.5

        actions: list[Operation | Site] = [*operations, *sites]
        actions.sort(key=place)
        last_reader = {value: action for action in actions for value in self._inputs_of(action)}
        spent = collections.defaultdict(list)
        for value in last_reader.keys() - kept:
            spent[last_reader[value]].append(value)
        return [_Step(action, spent[action]) for action in actions], kept

    def _share_among_batches(
        self, program: Program, steps: list[_Step]
    ) -> tuple[dict[Value, Pair], list[_Step]]:
        """The values that do not depend on the batch, and the steps that are then left."""
        common = {
            action: None
            for action, _ in steps
            if isinstance(action, Operation) and not any(v.is_of_batch for v in action.outputs)
        }
        if sum(math.prod(v.shape) for action in common for v in action.outputs) > _MOST_TO_SHARE:
            return {}, steps
        shared: dict[Value, Pair] = {}
        for operation in common:
            self._run(program, operation, shared)
        return shared, [step for step in steps if step.action not in common]

    def _read(self, action: Operation | Site, held: Mapping[Value, Pair]) -> list[Pair]:
        def pair_of(value: Value) -> Pair:
            if value in held:
                return held[value]
            if value.slot:
                return self.variables[value.slot.variable]
            return Pair(value.constant, value.constant)

        return [pair_of(value) for value in self._inputs_of(action)]

    def _run(self, program: Program, operation: Operation, held: dict[Value, Pair]) -> None:
        inputs = self._read(operation, held)
        exact = rounded = operation.run(*(pair.exact for pair in inputs))
        site = program.sites.get(operation)
        if site and (rounding := self.roundings.get((site.mark.role, site.member))):
            rounded = [rounding(inputs[0].rounded)]
        elif any(pair.exact is not pair.rounded for pair in inputs):
            rounded = operation.run(*(pair.rounded for pair in inputs))
        for value, own, other in zip(operation.outputs, exact, rounded, strict=True):
            # Integers are choices, as of an expert or of the cells of a tree. The quantised model
            # takes the float one's, since otherwise their rows could not be compared.
            is_choice = jnp.issubdtype(jnp.result_type(own), jnp.integer)
            held[value] = Pair(own, own if is_choice else other)
