"""Checks on arguments. Each error names the op, the argument, the expectation and the value."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_ops._core.unpromised import Tracer

# Host values stay in NumPy until the jitted op takes them, which is the cheapest way in.
AnyArray = jax.Array | np.ndarray
# A small argument may also be a list.
ArrayOrList = ArrayLike | Sequence[Any]
Choice = TypeVar("Choice", bound=str)

FLOAT_DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))
# No processor has more bits of address. XLA aborts on some larger arrays, instead of failing.
_ADDRESS_BITS = 57
Implementation = Literal["auto", "ffi", "xla"]


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which kernels compute on data of `dtype`."""
    return np.dtype(np.float64 if np.dtype(dtype) == np.float64 else np.float32)


@dataclasses.dataclass(frozen=True)
class Checks:
    """The checks of one op. Those that return a value give it in its canonical form."""

    op: str

    def refuse(
        self, name: str, expected: str, got: object, error: type[Exception] = ValueError
    ) -> NoReturn:
        raise error(f"{self.op}: {name} must {expected}, got {got}") from None

    def array(self, name: str, value: Any) -> AnyArray:
        if isinstance(value, jax.Array):
            return value
        try:
            plain = jax.tree.map(from_tensor, value)
            traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(plain))
            array = jnp.asarray(plain) if traced else np.asarray(plain)
        except (TypeError, ValueError):
            self.refuse(name, "be an array", f"a ragged {type(value).__name__}", TypeError)
        if array.dtype.kind in "OSU":
            self.refuse(name, "be an array of numbers", repr(value)[:80], TypeError)
        # Binary files may give big-endian arrays, which JAX does not take.
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))

    def floats(self, name: str, value: Any) -> AnyArray:
        array = self.array(name, value)
        if array.dtype not in FLOAT_DTYPES:
            expected = "have dtype float32, bfloat16, float16 or float64"
            self.refuse(name, expected, array.dtype, TypeError)
        return array

    def reals(self, name: str, value: Any) -> AnyArray:
        """Floats or integers."""
        array = self.array(name, value)
        if jnp.issubdtype(array.dtype, jnp.integer):
            # Without x64, JAX would wrap a large int64 on its way in.
            return array.astype(np.float64) if isinstance(array, np.ndarray) else array
        if array.dtype not in FLOAT_DTYPES:
            self.refuse(name, "have a floating-point or integer dtype", array.dtype, TypeError)
        return array

    def scalar(self, name: str, value: Any) -> AnyArray:
        array = self.reals(name, value)
        if array.ndim:
            self.refuse(name, "be a scalar", f"shape {array.shape}")
        return array

    def shape(self, name: str, array: AnyArray, *extents: int | str, why: str = "") -> None:
        """A named extent matches any size."""
        if array.ndim != len(extents) or any(
            not isinstance(wanted, str) and wanted != found
            for wanted, found in zip(extents, array.shape, strict=True)
        ):
            expected = f"{extents[0]}," if len(extents) == 1 else ", ".join(map(str, extents))
            self.refuse(name, f"have shape ({expected}) {why}".strip(), array.shape)

    def static(self, name: str, shape: Sequence[Any]) -> None:
        if any(map(jax.export.is_symbolic_dim, shape)):
            raise ValueError(f"{self.op}: {name} needs static shapes, got {tuple(shape)}")

    def addressable(self, name: str, shape: Sequence[Any], dtype: DTypeLike) -> None:
        """An empty axis counts as 1, since strides are still taken over the others."""
        extents = (max(extent, 1) for extent in shape if not jax.export.is_symbolic_dim(extent))
        if math.prod(extents) * np.dtype(dtype).itemsize >= 2**_ADDRESS_BITS:
            expected = f"be small enough to address, under 2^{_ADDRESS_BITS} bytes"
            self.refuse(name, expected, f"shape {tuple(shape)}")

    def integer(self, name: str, value: Any, low: int, high: int | None = None) -> int:
        try:
            number = None if isinstance(value, bool) else operator.index(value)
        except TypeError:
            number = None
        if number is None:
            self.refuse(name, "be a static int", repr(value), TypeError)
        if number < low or (high is not None and number > high):
            expected = f"be at least {low}" if high is None else f"be from {low} to {high}"
            self.refuse(name, expected, number)
        return number

    def integers(
        self, name: str, value: Any, count: int, low: int, high: int | None = None
    ) -> tuple[int, ...]:
        """One int for all of `count` places, or one for each."""
        values = value if is_sequence(value) else [value] * count
        if len(values) != count:
            self.refuse(name, f"be an int or {count} ints", repr(value))
        return tuple(self.integer(name, item, low, high) for item in values)

    def positive(self, name: str, value: Any) -> float:
        if isinstance(value, Tracer):
            self.refuse(name, "be a static number", repr(value), TypeError)
        number = float(self.scalar(name, value))
        if not 0 < number < np.inf:
            self.refuse(name, "be positive and finite", number)
        return number

    def axis(self, name: str, value: Any, shape: tuple[int, ...]) -> int:
        axis = self.integer(name, value, -(2**31))
        if not -len(shape) <= axis < len(shape):
            self.refuse(name, f"be an axis of shape {shape}", axis)
        return axis % len(shape)

    def flag(self, name: str, value: Any) -> bool:
        if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
            self.refuse(name, "be a static bool", repr(value), TypeError)
        return bool(value)

    def choice(self, name: str, value: Any, choices: Sequence[Choice]) -> Choice:
        if not isinstance(value, str) or value not in choices:
            self.refuse(name, f"be one of {', '.join(map(repr, choices))}", repr(value))
        return choices[choices.index(value)]

    def implementation(self, value: Any) -> Implementation:
        return self.choice("implementation", value, get_args(Implementation))

    def precision(self, value: Any) -> jax.lax.PrecisionLike:
        """Whatever `jax.lax.dot` takes. None stands for `jax.default_matmul_precision`."""
        if value is None:
            return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        value = tuple(value) if isinstance(value, list) else value
        matrix = jax.ShapeDtypeStruct((1, 1), np.float32)
        try:
            jax.eval_shape(lambda a: jax.lax.dot(a, a, precision=value), matrix)
        except (TypeError, ValueError):
            self.refuse("precision", "be None or a precision of jax.lax.dot", repr(value))
        return value


def allows_fast_products(precision: Any) -> bool:
    """Whether a precision leaves room for TF32, or for Winograd's rounding errors."""
    if isinstance(precision, tuple) and not isinstance(precision, jax.lax.DotAlgorithm):
        return all(map(allows_fast_products, precision))
    name = getattr(precision, "name", precision)
    if name in (None, "DEFAULT", "HIGH", "TF32_TF32_F32", "BF16_BF16_F32", "F16_F16_F32"):
        return True
    return name in ("default", "fastest", "bfloat16", "high", "bfloat16_3x", "tensorfloat32")


def is_sequence(value: Any) -> bool:
    if hasattr(value, "ndim"):  # An array or a tensor, of any library.
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str)


def from_tensor(value: Any) -> Any:
    """NumPy refuses a torch tensor that needs a gradient, is on a GPU, or is bfloat16."""
    if not hasattr(value, "detach"):
        return value
    value = value.detach().cpu()
    if "bfloat16" in str(value.dtype):
        return np.asarray(value.float()).astype(jnp.bfloat16)
    return np.asarray(value)
