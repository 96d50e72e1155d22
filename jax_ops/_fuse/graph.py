"""A traced function as one flat graph, in which a layer can be followed across calls of `jit`."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.unpromised import (
    Literal,
    ShapedArray,
    Tracer,
    is_offloaded,
    jaxprs_in_params,
    open_jaxpr,
)

# These give their operand's elements in the same order.
KEEP_ORDER = frozenset({"reshape", "squeeze", "copy", "pvary", "convert_element_type"})
MOVES = KEEP_ORDER | {"transpose", "broadcast_in_dim"}
ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg", "square", "integer_pow"})
ROOTS = frozenset({"rsqrt", "sqrt", "pow"})
# A layer has at least one of these, and otherwise consists of the others.
ANCHORS = frozenset({"conv_general_dilated", "reduce_window_max", "reduce_sum"})
_PARTS = MOVES | ARITHMETIC | ROOTS | {"logistic", "select_n", "max", "jit", "custom_jvp_call"}

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "gt": operator.gt,
}


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    node: "Node | None" = None  # None for an argument or a constant.
    number: float | None = None  # What all its elements are known to be.
    users: list["Node"] = dataclasses.field(default_factory=list)  # Once for each use.
    is_result: bool = False
    serial: int = dataclasses.field(default_factory=itertools.count().__next__)  # To sort by.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> np.dtype:
        return self.aval.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_symbolic(self) -> bool:
        return any(map(jax.export.is_symbolic_dim, self.shape))

    @property
    def only_user(self) -> "Node | None":
        return self.users[0] if len(self.users) == 1 and not self.is_result else None

    def is_from(self, *names: str) -> bool:
        return self.node is not None and self.node.name in names

    @property
    def distinct_size(self) -> int:
        """Its size before it was broadcast."""
        value = self
        while value.node and value.node.name in MOVES:
            value = value.node.inputs[0]
        return 1 if self.number is not None else value.size


@dataclasses.dataclass(eq=False)
class Node:
    equation: Any
    calls: tuple[Any, ...]  # The equations of the calls that it was taken out of, innermost first.
    inputs: list[Value]
    position: int
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def only_rearranges(self) -> bool:
        """Whether it has each element of its operand once, and in the same dtype."""
        if self.name not in MOVES or (self.name == "reshape" and self.params["dimensions"]):
            return False
        source = self.inputs[0]
        return (source.size, source.dtype) == (self.output.size, self.output.dtype)


class Graph:
    def __init__(self, jaxpr: Any) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[Value, Any] = {}
        self.arguments = [Value(variable.aval) for variable in open_jaxpr(jaxpr)[0].invars]
        self.results = self._add(jaxpr, self.arguments, calls=())
        for result in self.results:
            result.is_result = True
        self._drop_what_is_unused()

    def named(self, name: str) -> Iterator[Node]:
        return (node for node in self.nodes if node.name == name)

    def _add(self, closed: Any, arguments: list[Value], calls: tuple[Any, ...]) -> list[Value]:
        jaxpr, constants = open_jaxpr(closed)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = self._constant(variable.aval, constant)

        def read(atom: Any) -> Value:
            return (
                self._constant(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]
            )

        for equation in jaxpr.eqns:
            inputs = [read(atom) for atom in equation.invars]
            if _is_worth_opening(equation):
                outputs = self._add(equation.params["jaxpr"], inputs, (equation, *calls))
            elif _sums_a_mapped_axis(equation):
                outputs = self._add(_as_plain_sums(equation), inputs, (equation, *calls))
            else:
                node = Node(equation, calls, inputs, len(self.nodes))
                outputs = node.outputs = [Value(each.aval, node) for each in equation.outvars]
                if len(outputs) == 1:
                    node.output.number = _fold(node)
                self.nodes.append(node)
            values.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, aval: Any, constant: Any) -> Value:
        value = Value(aval)
        is_scalar = isinstance(aval, ShapedArray) and aval.shape == ()
        if is_scalar and _is_real(aval.dtype) and not isinstance(constant, Tracer):
            value.number = float(np.asarray(constant))
        self.constants[value] = constant
        return value

    def _drop_what_is_unused(self) -> None:
        """An unused node would otherwise count as a user, and keep a layer from being fused."""
        kept = []
        for node in reversed(self.nodes):
            if node.equation.effects or any(own.users or own.is_result for own in node.outputs):
                kept.append(node)
                for value in node.inputs:
                    value.users.append(node)
        self.nodes = kept[::-1]


def _is_real(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)


def _fold(node: Node) -> float | None:
    """Counts and epsilons often reach a norm through a few steps on constants."""
    numbers = [value.number for value in node.inputs]
    if None in numbers or (node.name not in MOVES and node.name not in _ON_NUMBERS):
        return None
    is_float = jnp.issubdtype(node.output.dtype, jnp.floating)
    if not is_float and node.name in ARITHMETIC | {"convert_element_type"}:
        return None
    with np.errstate(all="ignore"):
        arrays = [np.float64(number) for number in numbers]
        result = arrays[0] if node.name in MOVES else _ON_NUMBERS[node.name](*arrays)
        return float(np.asarray(result).astype(node.output.dtype))


def _sums_a_mapped_axis(equation: Any) -> bool:
    """`vmap` turns a `psum` over its named axis into one over an axis of the array."""
    if equation.primitive.name != "psum" or equation.params["axis_index_groups"]:
        return False
    return all(isinstance(axis, int) for axis in equation.params["axes"])


def _as_plain_sums(equation: Any) -> Any:
    def sums(*arrays: jax.Array) -> list[jax.Array]:
        return [jax.lax.reduce_sum(array, equation.params["axes"]) for array in arrays]

    with equation.ctx.manager:
        return jax.make_jaxpr(sums)(*(variable.aval for variable in equation.invars))


def _is_worth_opening(equation: Any) -> bool:
    """Other calls stay whole, so that JAX can reuse what it has worked out about them."""
    if equation.primitive.name != "jit":
        return False
    params = equation.params
    shardings = *params["in_shardings"], *params["out_shardings"]
    layouts = *params["in_layouts"], *params["out_layouts"]
    if any(isinstance(own, jax.sharding.Sharding) for own in shardings) or any(layouts):
        return False
    if params["compiler_options_kvs"] or is_offloaded(equation):
        return False
    jaxpr = open_jaxpr(params["jaxpr"])[0]
    return holds(equation, ANCHORS) or all(own.primitive.name in _PARTS for own in jaxpr.eqns)


def holds(equation: Any, names: Collection[str]) -> bool:
    """Whether such a primitive is anywhere in the equation's bodies."""
    inner = (own for jaxpr in jaxprs_in_params(equation.params) for own in jaxpr.eqns)
    return any(own.primitive.name in names or holds(own, names) for own in inner)
