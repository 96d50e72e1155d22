"""Recognises `(x - mean) / sqrt(variance + epsilon) * scale + bias`, however it is spelt."""

import dataclasses
import functools
import heapq
import math
from collections.abc import Collection, Sequence

import numpy as np

from jax_ops._core.checks import wide_dtype
from jax_ops._fuse import index as indices
from jax_ops._fuse.algebra import ZERO, Atom, Base, Element, Moment, Operand, Polynomial, variance
from jax_ops._fuse.expansion import EXPANDABLE, Expansion, is_float, is_narrower
from jax_ops._fuse.graph import MOVES, ROOTS, Node, Value
from jax_ops._fuse.index import Index, Unknown
from jax_ops._fuse.matches import require_plain_floats

# A norm has about 40. The limit keeps the pass's time in proportion to the model's size.
_MOST_NODES = 160


@dataclasses.dataclass(frozen=True)
class Norm:
    """Its frame is the axes of `y`, in some order."""

    x: Value
    y: Value
    frame: Sequence[int]
    x_index: Index
    y_index: Index
    kept: Index  # The digits of x by which the statistics differ.
    epsilon: float
    scale: Polynomial
    bias: Polynomial
    polynomials: dict[tuple[Value, Index], Polynomial]  # Of all the values on the way.
    nodes: frozenset[Node]

    @property
    def common_dtype(self) -> np.dtype:
        """One that holds both the input and the result."""
        first, second = self.x.dtype, self.y.dtype
        return first if first == second else max(wide_dtype(first), wide_dtype(second))


class Region:
    """The arithmetic that an array goes through, beside operands that are smaller than itself."""

    def __init__(self, x: Value, claimed: Collection[Node]) -> None:
        self.x = x
        self.nodes: list[Node] = []
        self.values: set[Value] = {x}
        self._after_a_root: set[Value] = set()
        waiting = [(node.position, node) for node in set(x.users)]
        seen = set(x.users)
        heapq.heapify(waiting)
        while waiting and len(self.nodes) < _MOST_NODES:
            _, node = heapq.heappop(waiting)
            if self._starts_the_next_norm(node):
                break
            if node in claimed or not self._takes(node):
                continue
            self.nodes.append(node)
            self.values.add(node.output)
            if node.name in ROOTS or not self._after_a_root.isdisjoint(node.inputs):
                self._after_a_root.add(node.output)
            for user in set(node.output.users) - seen:
                seen.add(user)
                heapq.heappush(waiting, (user.position, user))

    def _starts_the_next_norm(self, node: Node) -> bool:
        source = node.inputs[0]
        is_normalised = source in self._after_a_root and source.size == self.x.size
        return node.name == "reduce_sum" and is_normalised

    def _takes(self, node: Node) -> bool:
        if node.name not in EXPANDABLE or not is_float(node.output):
            return False
        if any(value.is_symbolic for value in (*node.inputs, node.output)):
            return False
        # A maximum of the statistics is a floor on the variance. One of the values is a ReLU.
        if node.name == "max" and node.output.size >= self.x.size:
            return False
        others = (value for value in node.inputs if value not in self.values)
        return all(value.distinct_size < self.x.size for value in others)

    @functools.cached_property
    def _after_a_sum(self) -> set[Value]:
        found: set[Value] = set()
        for node in self.nodes:
            if node.name == "reduce_sum" or not found.isdisjoint(node.inputs):
                found.add(node.output)
        return found

    def candidates(self) -> list[Value]:
        """The values that may be the norm's result, the latest first."""
        normalised = self._after_a_root & self._after_a_sum
        values = (node.output for node in reversed(self.nodes))
        return [y for y in values if y in normalised and y.size == self.x.size]

    def read_as_norm(self, y: Value, order: Sequence[int]) -> Norm:
        """`order` has the axes of `y` in the order of the frame."""
        require_plain_floats(self.x, y)
        y_index = indices.of_axes(y.shape, map(order.index, range(len(order))))
        expansion = Expansion(self.x, self.values)
        element, kept, epsilon, scale, bias = _take_apart(expansion(y, y_index))
        if indices.extent_of(element.index) != y.size:
            raise Unknown("it repeats its input")
        way = {value for value, _ in expansion.found if value in self.values} - {self.x}
        nodes = frozenset(value.node for value in way if value.node)
        if any(is_narrower(value, self.x) and is_narrower(value, y) for value in way):
            raise Unknown("it rounds to a narrower dtype on the way")
        for value in (way & self._after_a_sum) - {y}:
            is_used_outside = value.is_result or not nodes.issuperset(value.users)
            if is_used_outside and value.distinct_size >= self.x.size:
                raise Unknown("a value on the way is also used elsewhere")
        frame = [y.shape[axis] for axis in order]
        parts = kept, epsilon, scale, bias, expansion.found, nodes
        return Norm(self.x, y, frame, element.index, y_index, *parts)


def source_of(value: Value) -> Value:
    """The array before it was rearranged or widened."""
    while (node := value.node) and node.name in MOVES:
        source = node.inputs[0]
        if source.size != value.size or not is_float(source) or is_narrower(value, source):
            break
        value = source
    return value


def _depends_on_x(atom: Atom) -> bool:
    return any(isinstance(own, Element | Moment) for own in Polynomial.of_atom(atom).atoms())


def _take_apart(y: Polynomial) -> tuple[Element, Index, float, Polynomial, Polynomial]:
    """The element of x, the index of its statistics, epsilon, the scale and the bias."""
    factors = y.by_powers(_depends_on_x)
    bias = factors.pop(frozenset(), ZERO)
    atoms = {atom for monomial in factors for atom, _ in monomial}
    by_kind = [
        [atom for atom in atoms if isinstance(atom, kind)] for kind in (Element, Moment, Base)
    ]
    if any(len(own) != 1 for own in by_kind):
        raise Unknown("it is not (x - mean) / sqrt(variance + epsilon)")
    element, mean, root = (own[0] for own in by_kind)
    assert isinstance(element, Element) and isinstance(mean, Moment) and isinstance(root, Base)
    scale, of_mean = (factors.get(frozenset({(own, 1), (root, -0.5)})) for own in (element, mean))
    if len(factors) != 2 or not scale or not of_mean or not of_mean.is_close(ZERO - scale):
        raise Unknown("it is not (x - mean) / sqrt(variance + epsilon)")
    if mean.power != 1 or not _is_part_of(mean.index, element.index):
        raise Unknown("it subtracts another mean than its own")
    epsilon = root.polynomial.constant
    if any(isinstance(atom, Operand) for atom in root.polynomial.atoms()):
        raise Unknown("its epsilon or its variance is not known while tracing")
    if not root.polynomial.is_close(variance(mean.index) + Polynomial.of_number(epsilon)):
        raise Unknown("it does not divide by the biased variance about that mean")
    if not 0 < epsilon < math.inf:
        raise Unknown("it has no positive epsilon")
    return element, mean.index, epsilon, scale, bias


def _is_part_of(part: Index, whole: Index) -> bool:
    """Whether each digit of the part means in the array what it does in the whole."""

    def lies_in(digit: indices.Digit, outer: indices.Digit) -> bool:
        steps, rest = divmod(digit.unit, outer.unit)
        is_within = not rest and steps > 0 and outer.extent % (steps * digit.extent) == 0
        return digit.axis == outer.axis and is_within and digit.stride == steps * outer.stride

    return all(any(lies_in(digit, outer) for outer in whole) for digit in part)
