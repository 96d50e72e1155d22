"""A traced call of a marked model, as one flat list of operations.

Every `jit`, `remat`, `scan` and `cond` that holds a mark is written out, so that a run can stop
before any layer, and go on from there.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._core.checks import Checks
from jax_ops._core.unpromised import Literal, jaxprs_in_params, open_jaxpr, run_equation, subjaxprs
from jax_ops.nnx._quantization.replay.marks import Mark, mark_p

# These primitives only call a jaxpr, on their own operands.
_CALLS = {"jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call"}
# A call as short as a ReLU's gains nothing from being compiled as a whole.
_LONGEST_CALL_TO_WRITE_OUT = 2


class Slot(NamedTuple):
    """One of the model's variables, or the part of it that is a member's of a stack."""

    variable: int
    position: tuple[int, ...] = ()


class Member(NamedTuple):
    """A layer, or one of a stack of layers."""

    path: str
    number: int


@dataclasses.dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    # The other values depend on the variables alone, and are made again where they are needed.
    is_of_batch: bool = False
    maker: "Operation | None" = None
    users: "list[Operation]" = dataclasses.field(default_factory=list)
    slot: Slot | None = None
    constant: Any = None
    is_result: bool = False


@dataclasses.dataclass(eq=False)
class Operation:
    name: str
    run: Callable[..., Sequence[Any]]
    inputs: list[Value]
    place: int
    params: dict[str, Any]
    outputs: list[Value] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Site:
    """A mark in the program. Its operation only passes the array through."""

    mark: Mark
    member: Member
    operation: Operation
    more: list[Value]  # The mark's third operand, if it has one.
    # For each `cond` around it, the value that chooses a branch, and the number of its own.
    branches: tuple[tuple[Value, int], ...]

    @property
    def array(self) -> Value:
        return self.operation.inputs[0]

    @property
    def result(self) -> Value:
        return self.operation.outputs[0]


class Program:
    """The jaxpr takes the model's variables first, and then the arrays of a batch."""

    def __init__(
        self, check: Checks, closed: Any, variables: Sequence[Any], holds_its_batch: bool
    ) -> None:
        """With `holds_its_batch`, the batch is among the jaxpr's constants."""
        self._check, self._variables = check, variables
        self._holds_its_batch = holds_its_batch
        self._branches: tuple[tuple[Value, int], ...] = ()
        self._length = 0
        self.sites: dict[Operation, Site] = {}
        shapes = [own.aval.shape for own in open_jaxpr(closed)[0].invars]
        self.variables = [Value(shapes[n], slot=Slot(n)) for n in range(len(variables))]
        self.inputs = [Value(shape, is_of_batch=True) for shape in shapes[len(variables) :]]
        for result in self._write_out(closed, self.variables + self.inputs):
            result.is_result = True

    def _add(
        self,
        name: str,
        run: Callable[..., Sequence[Any]],
        inputs: Sequence[Value],
        shapes: Iterable[tuple[int, ...]],
        params: dict[str, Any] | None = None,
    ) -> Operation:
        operation = Operation(name, run, list(inputs), self._length, params or {})
        self._length += 1
        is_of_batch = any(value.is_of_batch for value in inputs)
        operation.outputs = [Value(shape, is_of_batch, operation) for shape in shapes]
        for value in inputs:
            value.users.append(operation)
        return operation

    def _write_out(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr, constants = open_jaxpr(closed)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for name, constant in zip(jaxpr.constvars, constants, strict=True):
            values[name] = Value(name.aval.shape, self._holds_its_batch, constant=constant)

        def read(name: Any) -> Value:
            if isinstance(name, Literal):
                return Value(jnp.shape(name.val), constant=name.val)
            return values[name]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(name) for name in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(name) for name in jaxpr.outvars]

    def _equation(self, equation: Any, inputs: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        shapes = [getattr(result.aval, "shape", ()) for result in equation.outvars]
        if equation.primitive is mark_p:
            return [self._site(params["mark"], *inputs)]
        mark = next(_marks_in(params), None)
        if name in _CALLS:
            inner = params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]
            if mark or _is_short(open_jaxpr(inner)[0]):
                return self._write_out(inner, inputs)
        if mark is None:
            run = functools.partial(run_equation, equation)
            return self._add(name, run, inputs, shapes, params).outputs
        if name == "scan":
            return self._scan(params, inputs, shapes)
        if name == "cond":
            return self._cond(params["branches"], inputs[0], inputs[1:])
        expected = f"run the layer {mark.path!r} outside a `{name}`, or within a `scan` instead"
        self._check.refuse("call", expected, "one that does not")

    def _site(self, mark: Mark, member: Value, array: Value, *more: Value) -> Value:
        if member.is_of_batch or member.shape:
            expected = f"take the members of the stack {mark.path!r} one by one, as `nnx.scan` does"
            self._check.refuse("call", expected, "one that chooses them by the data, or takes all")
        operation = self._add("mark", lambda x: [x], [array], [array.shape])
        (result,) = operation.outputs
        result.is_of_batch |= mark.role == "input"
        own = Member(mark.path, int(self._evaluate(member)))
        self.sites[operation] = Site(mark, own, operation, list(more), self._branches)
        return result

    def _evaluate(self, value: Value) -> Any:
        return evaluate(value, self._variables)

    def _scan(
        self, params: dict[str, Any], inputs: list[Value], shapes: list[tuple[int, ...]]
    ) -> list[Value]:
        """What is sliced or stacked has one more axis outside the body than within it."""
        body, length = open_jaxpr(params["jaxpr"])[0], params["length"]
        sliced = sum(
            len(outer.shape) > len(inner.aval.shape)
            for outer, inner in zip(inputs, body.invars, strict=True)
        )
        carried = sum(
            len(outer) == len(inner.aval.shape)
            for outer, inner in zip(shapes, body.outvars, strict=True)
        )
        fixed = len(inputs) - sliced - carried
        carry, by_turn = inputs[fixed : fixed + carried], {}
        for turn in reversed(range(length)) if params["reverse"] else range(length):
            parts = [self._part(value, turn) for value in inputs[fixed + carried :]]
            results = self._write_out(params["jaxpr"], inputs[:fixed] + carry + parts)
            carry, by_turn[turn] = results[:carried], results[carried:]
        columns = zip(*(by_turn[turn] for turn in range(length)), strict=True)
        return carry + [self._stack(column) for column in columns]

    def _part(self, value: Value, turn: int) -> Value:
        if value.maker and value.maker.name == "turns":
            return value.maker.inputs[turn]
        run = functools.partial(_part, turn)
        (part,) = self._add("part", run, [value], [value.shape[1:]], {"turn": turn}).outputs
        if value.slot:
            part.slot = Slot(value.slot.variable, (*value.slot.position, turn))
        return part

    def _stack(self, parts: Sequence[Value]) -> Value:
        """NNX hands a stack's variables back from a scan, most of them as they came."""
        origins = [_origin_of(part) for part in parts]
        source = origins[0][0]
        if source and origins == [(source, turn) for turn in range(source.shape[0])]:
            return source
        shape = len(parts), *parts[0].shape
        return self._add("turns", lambda *arrays: [jnp.stack(arrays)], parts, [shape]).outputs[0]

    def _cond(self, branches: Sequence[Any], choice: Value, inputs: list[Value]) -> list[Value]:
        """Every branch runs, and a mark counts only where its own is chosen."""
        outer, results = self._branches, []
        for number, branch in enumerate(branches):
            self._branches = *outer, (choice, number)
            results.append(self._write_out(branch, inputs))
        self._branches = outer
        return [
            self._add("choice", _choose, [choice, *options], [options[0].shape]).outputs[0]
            for options in zip(*results, strict=True)
        ]


def _origin_of(value: Value) -> tuple[Value | None, int]:
    """What a scan has sliced it from, and in which turn."""
    maker = value.maker
    return (maker.inputs[0], maker.params["turn"]) if maker and maker.name == "part" else (None, 0)


def _part(turn: int, array: jax.Array) -> list[jax.Array]:
    return [jax.lax.dynamic_index_in_dim(array, turn, keepdims=False)]


def _choose(choice: jax.Array, *options: jax.Array) -> list[jax.Array]:
    return [options[int(choice)]]


def _marks_in(params: dict[str, Any]) -> Any:
    for inner in jaxprs_in_params(params):
        for equation in open_jaxpr(inner)[0].eqns:
            if equation.primitive is mark_p:
                yield equation.params["mark"]
            yield from _marks_in(equation.params)


def _is_short(jaxpr: Any) -> bool:
    return len(jaxpr.eqns) <= _LONGEST_CALL_TO_WRITE_OUT and all(map(_is_short, subjaxprs(jaxpr)))


def ancestors(
    values: Iterable[Value], is_known: Callable[[Value], bool] = lambda value: False
) -> list[Operation]:
    """The operations that make these values from those that are known, in their order."""
    found: set[Operation] = set()
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if value.maker and value.maker not in found and not is_known(value):
            found.add(value.maker)
            waiting += value.maker.inputs
    return sorted(found, key=lambda operation: operation.place)


def evaluate(value: Value, variables: Sequence[Any]) -> Any:
    """A value that does not depend on the batch, with nothing rounded."""
    arrays: dict[Value, Any] = {}

    def read(own: Value) -> Any:
        if own.maker:
            return arrays[own]
        return variables[own.slot.variable] if own.slot else own.constant

    for operation in ancestors([value]):
        results = operation.run(*map(read, operation.inputs))
        arrays.update(zip(operation.outputs, results, strict=True))
    return read(value)
