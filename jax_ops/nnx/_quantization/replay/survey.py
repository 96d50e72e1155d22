"""What the programs of all batches do with each kernel."""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ops.nnx._layers.parameters import assign
from jax_ops.nnx._layers.quantized import Quantized
from jax_ops.nnx._quantization import paths
from jax_ops.nnx._quantization.replay.program import Member, Program, Site, Slot, Value, evaluate
from jax_ops.nnx._quantization.replay.samples import whole
from jax_ops.nnx._quantization.replay.tracing import Batch, variables_of


@dataclasses.dataclass
class Kernel:
    """A kernel, with every call of the layers that hold it."""

    slot: Slot
    reads: list[Site] = dataclasses.field(default_factory=list)
    inputs: list[Site] = dataclasses.field(default_factory=list)
    outputs: list[Site] = dataclasses.field(default_factory=list)

    @property
    def members(self) -> list[Member]:
        return list(dict.fromkeys(site.member for site in self.reads))


class Survey:
    """Its `kernels` are in the order of their first use."""

    def __init__(self, marked: nnx.Module, batches: Iterable[Batch]) -> None:
        self.model = marked
        self.layers: dict[str, Any] = paths.modules(marked, Quantized)
        self.variables = variables_of(marked)
        self.programs = list(dict.fromkeys(batch.program for batch in batches))
        self._numbers = {id(variable): number for number, variable in enumerate(self.variables)}
        sites = [site for program in self.programs for site in program.sites.values()]
        kernels: dict[Slot, Kernel] = {}
        # A block reads all its kernels before it uses the first.
        with_inputs = {site.member for site in sites if site.mark.role == "input"}
        for site in sites:
            is_lookup = isinstance(self.layers[site.member.path], nnx.Embed)
            if site.mark.role == "input" or is_lookup or site.member not in with_inputs:
                slot = self.kernel_of(site.member)
                kernels.setdefault(slot, Kernel(slot))
        by_role = collections.defaultdict(list)
        for site in sites:
            by_role[self.kernel_of(site.member), site.mark.role].append(site)
        for slot, own in kernels.items():
            own.reads, own.inputs = by_role[slot, "kernel"], by_role[slot, "input"]
            own.outputs = by_role[slot, "output"]
        self.kernels = list(kernels.values())

    def values(self) -> list[Any]:
        return [variable.get_raw_value() for variable in self.variables]

    def read(self, slot: Slot) -> jax.Array:
        array = jnp.asarray(self.variables[slot.variable].get_raw_value())
        return whole(array)[slot.position] if slot.position else array

    def as_used(self, kernel: Kernel) -> jax.Array:
        """A wrapper such as `WeightNorm` rewrites the stored kernel in each call."""
        value = kernel.reads[0].array
        if value.is_of_batch or value.slot == kernel.slot:
            return whole(self.read(kernel.slot))
        return whole(evaluate(value, self.values()))

    def write(self, slot: Slot, value: jax.Array) -> None:
        """The variable keeps its dtype and its sharding."""
        variable = self.variables[slot.variable]
        old = jnp.asarray(variable.get_raw_value())
        value = whole(value).astype(old.dtype)
        assign(variable, whole(old).at[slot.position].set(value) if slot.position else value)

    def number_of(self, variable: nnx.Variable[Any]) -> int:
        return self._numbers[id(variable)]

    def slot_of(self, variable: nnx.Variable[Any], member: Member) -> Slot:
        """A member's part of a variable of its layer."""
        stack = self.layers[member.path]._stacked_axes
        index = tuple(map(int, np.unravel_index(member.number, stack))) if stack else ()
        return Slot(self.number_of(variable), index)

    def kernel_of(self, member: Member) -> Slot:
        return self.slot_of(self.layers[member.path]._weights, member)

    def bias_of(self, member: Member) -> Slot | None:
        bias = getattr(self.layers[member.path], "bias", None)
        return None if bias is None else self.slot_of(bias, member)

    def is_private(self, slot: Slot, members: Collection[Member]) -> bool:
        """Whether the model uses a variable only by calling these layers."""
        allowed = {member.path for member in members}
        return all(
            _reaches_only(program, program.variables[slot.variable], allowed)
            for program in self.programs
        )

    def unused(self) -> list[str]:
        """The layers that are never called, or of whose stack a member is not."""
        counts = collections.Counter(member.path for own in self.kernels for member in own.members)
        return [
            path for path, own in self.layers.items() if counts[path] < math.prod(own._stacked_axes)
        ]

    def addends(self) -> dict[Site, Value]:
        """For the input of each call whose result goes only into a sum, the sum's other term."""
        found = {}
        for kernel in self.kernels:
            inputs = {site.result: site for site in kernel.inputs}
            for output in kernel.outputs:
                site, addend = inputs.get(output.more[0]), _addend_of(output.result)
                if site and addend and site.mark.layout and site.mark.layout.is_plain:
                    found[site] = addend
        return found


def _reaches_only(program: Program, variable: Value, allowed: Collection[str]) -> bool:
    waiting, seen = [variable], {variable}
    while waiting:
        value = waiting.pop()
        for user in value.users:
            if site := program.sites.get(user):
                if site.member.path not in allowed or site.mark.role == "input":
                    return False
            elif any(result.is_of_batch for result in user.outputs):
                # One number, such as a penalty on the weights, is no second use of them.
                if math.prod(value.shape) > 1:
                    return False
            else:
                waiting += [result for result in user.outputs if result not in seen]
                seen.update(user.outputs)
    return True


def _addend_of(value: Value) -> Value | None:
    if value.is_result or len(value.users) != 1 or value.users[0].name != "add":
        return None
    (other,) = (own for own in value.users[0].inputs if own is not value)
    return other if other.shape == value.shape and other.is_of_batch else None
