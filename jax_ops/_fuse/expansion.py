"""Multiplies out a value of the graph, back to the array that a layer takes and to its operands."""

import itertools
import math
from collections.abc import Collection

import jax.numpy as jnp

from jax_ops._fuse import index as indices
from jax_ops._fuse.algebra import (
    ZERO,
    Atom,
    Base,
    Element,
    Moment,
    Monomial,
    Operand,
    Polynomial,
    variance,
)
from jax_ops._fuse.graph import ARITHMETIC, MOVES, ROOTS, Node, Value
from jax_ops._fuse.index import Digit, Index, Unknown

EXPANDABLE = MOVES | ARITHMETIC | ROOTS | {"reduce_sum", "select_n", "max"}
_EXPONENTS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}


def is_narrower(first: Value, second: Value) -> bool:
    """Whether the first's dtype loses digits or range against the second's."""
    ours, theirs = jnp.finfo(first.dtype), jnp.finfo(second.dtype)
    return ours.nmant < theirs.nmant or ours.nexp < theirs.nexp


def is_float(value: Value) -> bool:
    return hasattr(value.aval, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)


class Expansion:
    """The `inside` values are followed back to `x`. Any other is an operand, or a constant."""

    def __init__(self, x: Value | None = None, inside: Collection[Value] = ()) -> None:
        self._x, self._inside = x, inside
        self.found: dict[tuple[Value, Index], Polynomial] = {}
        # A sum's own axes are numbered downwards, apart from the frame's.
        self._summed_axes = itertools.count(-1, -1)

    def __call__(self, value: Value, index: Index) -> Polynomial:
        if (value, index) not in self.found:
            self.found[value, index] = self._expand(value, index)
        return self.found[value, index]

    def input(self, node: Node, which: int, index: Index) -> Polynomial:
        """`index` is that of the node's output."""
        return self(node.inputs[which], indices.of_input(node, which, index))

    def _expand(self, value: Value, index: Index) -> Polynomial:
        node = value.node
        if value is self._x:
            return Polynomial.of_atom(Element(index))
        if value.number is not None:
            return Polynomial.of_number(value.number)
        if node and value in self._inside:
            return self._apply(node, index)
        # An operand keeps its own casts, since they may round it on purpose.
        if node and node.name in MOVES and not _rounds(node):
            return self.input(node, 0, index)
        return Polynomial.of_atom(Operand(value, index))

    def _apply(self, node: Node, index: Index) -> Polynomial:
        name = node.name
        if name == "reduce_sum":
            return self._sum(node, index)
        if name == "select_n":
            if node.inputs[0].number is None:
                raise Unknown("it has a mask")
            return self.input(node, 1 + int(node.inputs[0].number), index)
        first = self.input(node, 0, index)
        if name in MOVES:
            return first
        if name == "neg":
            return ZERO - first
        if len(node.inputs) == 1:
            return first ** (node.params["y"] if name == "integer_pow" else _EXPONENTS[name])
        second = self.input(node, 1, index)
        if name == "max":
            return _floored_variance(first, second)
        if name == "pow":
            if node.inputs[1].number is None:
                raise Unknown("it takes a power that is not a constant")
            return first ** node.inputs[1].number
        if name in ("mul", "div"):
            return first * second ** (1 if name == "mul" else -1)
        return first + second if name == "add" else first - second

    def _sum(self, node: Node, index: Index) -> Polynomial:
        source, kept = node.inputs[0], iter(indices.by_axis(index, node.output.shape))
        summed = {axis: next(self._summed_axes) for axis in node.params["axes"]}
        axes = [
            [Digit(summed[axis], 1, extent, 1)] if axis in summed else next(kept)
            for axis, extent in enumerate(source.shape)
        ]
        terms = self(source, indices.assemble(axes, source.shape))
        own_axes = set(summed.values())

        def varies(atom: Atom) -> bool:
            return bool(Polynomial.of_atom(atom).axes() & own_axes)

        total: list[tuple[Monomial, float]] = []
        for monomial, factor in terms.by_powers(varies).items():
            if len(monomial) > 1:
                raise Unknown("its sums have weights or a mask")
            for atom, power in monomial:
                factor *= Polynomial.of_atom(_mean_over(own_axes, atom, power))
            total += factor.terms
        count = math.prod(source.shape[axis] for axis in summed)
        return Polynomial.total(total) * Polynomial.of_number(count)


def _rounds(node: Node) -> bool:
    if node.name != "convert_element_type":
        return False
    return not is_float(node.inputs[0]) or is_narrower(node.output, node.inputs[0])


def _mean_over(axes: set[int], atom: Atom, power: float) -> Moment:
    if isinstance(atom, Base | Operand) or power not in (1, 2):
        raise Unknown("it sums something else than the values and their squares")
    if isinstance(atom, Moment) and power != 1:
        raise Unknown("it sums the squares of means")
    rest = tuple(digit for digit in atom.index if digit.axis not in axes)
    return Moment(atom.power if isinstance(atom, Moment) else int(power), rest)


def _floored_variance(first: Polynomial, second: Polynomial) -> Polynomial:
    """Only rounding makes a variance negative, so a floor of zero changes nothing else."""
    floored = first or second
    moment = next((atom for atom in floored.atoms() if isinstance(atom, Moment)), None)
    if (first and second) or not moment or not floored.is_close(variance(moment.index)):
        raise Unknown("it is clipped")
    return floored
