"""What a stretch of arithmetic computes, as a polynomial.

However a norm is spelt, multiplying it out gives the same terms. Equal polynomials have equal
derivatives too, since nothing but arithmetic and moves is ever followed.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._fuse.graph import Value
from jax_ops._fuse.index import Index, Unknown, axes_of, into_frame

# Constants reach a program rounded to float32.
_TOLERANCE = 3e-7
_MOST_TERMS = 64
_LARGEST = 1e37  # A product of constants must stay within the range of float32.


@dataclasses.dataclass(frozen=True)
class Element:
    """Of the array that is normalised."""

    index: Index


@dataclasses.dataclass(frozen=True)
class Moment:
    """The mean of a power of that array, over all the digits that the index lacks."""

    power: int
    index: Index


@dataclasses.dataclass(frozen=True)
class Operand:
    """An element of an array that comes from elsewhere, such as a parameter."""

    value: Value
    index: Index


@dataclasses.dataclass(frozen=True)
class Base:
    """A polynomial under a root, or as a divisor."""

    polynomial: "Polynomial"


Atom = Element | Moment | Operand | Base
Monomial = frozenset[tuple[Atom, float]]  # Each atom with its exponent.


@dataclasses.dataclass(frozen=True)
class Polynomial:
    terms: frozenset[tuple[Monomial, float]] = frozenset()  # Each with its coefficient.

    @classmethod
    def of_number(cls, number: float) -> "Polynomial":
        if not math.isfinite(number):
            raise Unknown("it has a constant that is not finite")
        return cls(frozenset({(frozenset(), number)} if number else ()))

    @classmethod
    def of_atom(cls, atom: Atom, exponent: float = 1) -> "Polynomial":
        return cls(frozenset({(frozenset({(atom, exponent)}), 1.0)}))

    @classmethod
    def total(cls, terms: Sequence[tuple[Monomial, float]]) -> "Polynomial":
        sums: dict[Monomial, float] = {}
        for monomial, coefficient in terms:
            sums[monomial] = sums.get(monomial, 0) + coefficient
            # Adding a large number and taking it away again is a way to round.
            if abs(sums[monomial]) <= _TOLERANCE * abs(coefficient):
                raise Unknown("two of its terms cancel")
            if not 1 / _LARGEST < abs(sums[monomial]) < _LARGEST:
                raise Unknown("its constants are too large or too small")
        if len(sums) > _MOST_TERMS:
            raise Unknown("it has too many terms")
        return cls(frozenset(sums.items()))

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return self.total([*self.terms, *other.terms])

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + other * self.of_number(-1)

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        return self.total(
            [
                (_product(a, b), first * second)
                for a, first in self.terms
                for b, second in other.terms
            ]
        )

    def __pow__(self, exponent: float) -> "Polynomial":
        if exponent in (1, 2):
            return self if exponent == 1 else self * self
        if exponent == -1 and len(self.terms) == 1:
            ((monomial, coefficient),) = self.terms
            inverse = frozenset((atom, -power) for atom, power in monomial)
            return Polynomial(frozenset({(inverse, 1 / coefficient)}))
        if exponent not in (-1, 0.5, -0.5) or not self.terms:
            raise Unknown(f"it takes a power of {exponent:g}")
        return self.of_atom(Base(self), exponent)

    def __bool__(self) -> bool:
        return bool(self.terms)

    def is_close(self, other: "Polynomial") -> bool:
        ours, theirs = dict(self.terms), dict(other.terms)
        return ours.keys() == theirs.keys() and all(
            math.isclose(ours[key], theirs[key], rel_tol=_TOLERANCE) for key in ours
        )

    @property
    def constant(self) -> float:
        return dict(self.terms).get(frozenset(), 0)

    def atoms(self) -> Iterator[Atom]:
        """Those under its roots too."""
        for monomial, _ in self.terms:
            for atom, _ in monomial:
                yield atom
                if isinstance(atom, Base):
                    yield from atom.polynomial.atoms()

    def axes(self) -> set[int]:
        """Of the frame, those along which it varies."""
        indices = (atom.index for atom in self.atoms() if not isinstance(atom, Base))
        return set().union(*map(axes_of, indices))

    def operands(self) -> list[Value]:
        return [atom.value for atom in self.atoms() if isinstance(atom, Operand)]

    def by_powers(self, chosen: Callable[[Atom], bool]) -> dict[Monomial, "Polynomial"]:
        """For each product of the chosen atoms, what it is multiplied by."""
        factors: dict[Monomial, list[tuple[Monomial, float]]] = {}
        for monomial, coefficient in self.terms:
            own = frozenset(pair for pair in monomial if chosen(pair[0]))
            factors.setdefault(own, []).append((monomial - own, coefficient))
        return {own: Polynomial(frozenset(terms)) for own, terms in factors.items()}

    def evaluate(self, arrays: Mapping[Value, Any], frame: Sequence[int], dtype: Any) -> jax.Array:
        """One that has only operands, with the frame's axes."""
        terms = []
        # Sets have no fixed order, and the same function must always give the same program.
        for monomial, coefficient in sorted(self.terms, key=lambda term: _rank(term[0])):
            factors = [
                _evaluate(atom, arrays, frame, dtype) ** (int(power) if power % 1 == 0 else power)
                for atom, power in sorted(monomial, key=lambda pair: _rank(frozenset({pair})))
            ]
            if coefficient != 1 or not factors:
                factors.append(jnp.full((1,) * len(frame), coefficient, dtype))
            terms.append(functools.reduce(jnp.multiply, factors))
        return functools.reduce(jnp.add, terms or [jnp.zeros((1,) * len(frame), dtype)])


ZERO, ONE = Polynomial(), Polynomial.of_number(1)


def variance(index: Index) -> Polynomial:
    return Polynomial.of_atom(Moment(2, index)) - Polynomial.of_atom(Moment(1, index), 2)


def _product(first: Monomial, second: Monomial) -> Monomial:
    powers = dict(first)
    for atom, power in second:
        powers[atom] = powers.get(atom, 0) + power
    if 0 in powers.values():
        raise Unknown("two of its factors cancel")
    return frozenset(powers.items())


def _rank(monomial: Monomial) -> list[Any]:
    def of_atom(atom: Any) -> list[Any]:
        if isinstance(atom, Operand):
            return [0, atom.value.serial, atom.index]
        return [1, sorted((_rank(own), number) for own, number in atom.polynomial.terms)]

    return sorted([of_atom(atom), power] for atom, power in monomial)


def _evaluate(atom: Any, arrays: Mapping[Value, Any], frame: Sequence[int], dtype: Any) -> Any:
    if isinstance(atom, Base):
        return atom.polynomial.evaluate(arrays, frame, dtype)
    return into_frame(jnp.asarray(arrays[atom.value]).astype(dtype), atom.index, frame)
