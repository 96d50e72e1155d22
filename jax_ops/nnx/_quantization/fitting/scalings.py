"""Finds where a feature can be made smaller by what makes it, and larger again by its readers.

The maker is a layer's output channel, or an element of a vector such as a norm's scale. Between the
two there may be only operations through which a positive factor passes.
"""

import collections
import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jax_ops.nnx._quantization.replay.layouts import Layout
from jax_ops.nnx._quantization.replay.program import Operation, Site, Slot, Value
from jax_ops.nnx._quantization.replay.survey import Kernel, Survey

_PASS_THROUGH = {"copy", "name", "neg", "sharding_constraint", "reshard", "stop_gradient"}
_RESHAPES = {"broadcast_in_dim", "convert_element_type", "reshape"}


@dataclasses.dataclass
class Scaling:
    """Dividing the maker's outputs and the vectors, and multiplying the readers' inputs, cancel."""

    maker: Kernel | None
    vectors: list[Slot]
    readers: list[Kernel]


def find(survey: Survey) -> list[Scaling]:
    """Those nearest to the model's input come first. Two may have a reader in common."""
    finder = _Finder(survey)
    found = [finder.follow(None, slot) for slot in finder.vectors]
    found += [finder.follow(kernel, None) for kernel in survey.kernels if finder.can_make(kernel)]
    places = {id(kernel): place for place, kernel in enumerate(survey.kernels)}
    return sorted(filter(None, found), key=lambda own: places[id(own.readers[0])])


def layout_of(kernel: Kernel) -> Layout:
    layout = kernel.inputs[0].mark.layout
    assert layout is not None
    return layout


class _Finder:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._sites = {key: site for own in survey.programs for key, site in own.sites.items()}
        self._kernels = {site: kernel for kernel in survey.kernels for site in kernel.inputs}
        # For each vector among the variables, every value that is it.
        self.vectors: dict[Slot, list[Value]] = collections.defaultdict(list)
        for number, variable in enumerate(survey.values()):
            values = [program.variables[number] for program in survey.programs]
            parts = [part for value in values for part in _unstacked(value)]
            is_float = jnp.issubdtype(variable.dtype, jnp.floating)
            if is_float and all(len(part.shape) == 1 for part in parts):
                for part in parts:
                    assert part.slot is not None
                    self.vectors[part.slot].append(part)

    def can_make(self, kernel: Kernel) -> bool:
        if not self._can_change(kernel) or len(kernel.outputs) != len(kernel.inputs):
            return False
        (member,), layout = kernel.members, layout_of(kernel)
        bias = self._survey.bias_of(member)
        # Under one step for the whole kernel, a smaller channel would lose its codes.
        return (
            self._survey.layers[member.path].per_channel
            and layout.is_plain
            and kernel.outputs[0].result.shape[-1:] == (layout.groups * layout.outputs,)
            and (bias is None or self._survey.is_private(bias, [member]))
        )

    def follow(self, maker: Kernel | None, vector: Slot | None) -> Scaling | None:
        vectors = [vector] if vector else []
        waiting = [site.result for site in maker.outputs] if maker else []
        waiting += [value for slot in vectors for value in self.vectors[slot]]
        scaled: set[Value] = set()
        passed: set[Operation] = set()
        inputs: dict[Site, None] = {}
        while waiting:
            if (value := waiting.pop()) in scaled:
                continue
            scaled.add(value)
            if value.is_result and value.is_of_batch:
                return None
            for user in value.users:
                if (site := self._sites.get(user)) and site.mark.role == "input":
                    inputs[site] = None
                    continue
                if not _passes_factors(user, value):
                    return None
                passed.add(user)
                waiting += user.outputs
                for slot in self._biases_of(user, value):
                    if slot not in vectors:
                        vectors.append(slot)
                        waiting += self.vectors[slot]
        readers = list({id(self._kernels[site]): self._kernels[site] for site in inputs}.values())
        is_closed = all(_is_scaled_once(operation, scaled) for operation in passed) and all(
            self._can_change(own)
            and layout_of(own).input_axes == (-1,)
            and {*own.inputs} <= {*inputs}
            for own in readers
        )
        return Scaling(maker, vectors, readers) if readers and is_closed else None

    def _can_change(self, kernel: Kernel) -> bool:
        """Whether one layer uses the kernel, as it is stored, and only in products of one form."""
        layouts = {site.mark.layout for site in kernel.inputs}
        return (
            len(kernel.members) == len(layouts) == 1
            and None not in layouts
            and len(kernel.reads) == len(kernel.inputs)
            and all(site.array.slot == kernel.slot for site in kernel.reads)
            and self._survey.is_private(kernel.slot, kernel.members)
        )

    def _biases_of(self, operation: Operation, scaled: Value) -> Iterator[Slot]:
        """A vector that is added to a scaled value has to be scaled with it."""
        for value in operation.inputs if operation.name == "add" else ():
            if value is not scaled and value.shape[-1:] == scaled.shape[-1:]:
                while value.maker and value.maker.name in _RESHAPES:
                    value = value.maker.inputs[0]
                if value.slot in self.vectors:
                    yield value.slot


def _unstacked(value: Value) -> list[Value]:
    """The members' parts, if the model uses a variable only in scans."""
    if len(value.shape) > 1 and all(user.name == "part" for user in value.users):
        return [part for user in value.users for part in _unstacked(user.outputs[0])]
    return [value]


def _passes_factors(operation: Operation, value: Value) -> bool:
    """Whether factors along the last axis of this operand end up on the result's."""
    name, params, result = operation.name, operation.params, operation.outputs[:1]
    if not result or result[0].shape[-1:] != value.shape[-1:]:
        return False
    if name == "broadcast_in_dim":
        return params["broadcast_dimensions"][-1] == len(result[0].shape) - 1
    if name == "convert_element_type":
        return jnp.issubdtype(params["new_dtype"], jnp.floating)
    if name == "reshape":
        return params["dimensions"] is None
    if name == "max":  # As in a ReLU.
        return all(own is value or _is_zero(own) for own in operation.inputs)
    return name in _PASS_THROUGH | {"add", "mul"}


def _is_zero(value: Value) -> bool:
    return value.constant is not None and not value.shape and bool(np.asarray(value.constant) == 0)


def _is_scaled_once(operation: Operation, scaled: set[Value]) -> bool:
    count = sum(value in scaled for value in operation.inputs)
    return count == (2 if operation.name == "add" else 1)
