"""The LSQ layer, as a function of its variables.

Its step is `|initial_scale + scale|`. The first term is a statistic of the first training batch,
and the second is the parameter, which starts at 0. So a forward pass never writes a parameter,
which Linen forbids and `jax.grad` would lose, and the gradient is still the paper's.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._checks import Checks, Implementation
from jax_ops._layers import common
from jax_ops._lsq import CONVENTIONS, Convention, lsq, lsq_init
from jax_ops._unpromised import varying_axes
from jax_ops._xla_tricks import straight_through

Variables = Mapping[str, jax.Array]

# What `lsq_init` gives for zeros. A statistic that is no larger has not been set.
_LEAST_STEP = 1e-8
_check = Checks("LSQ")


class LsqConfig(Protocol):
    """What an NNX or a Linen `LSQ` holds."""

    bits: int
    signed: bool
    axis: int | None
    learn_zero_point: bool
    example_rank: int | None
    axis_name: Hashable | None
    convention: Convention
    implementation: Implementation


@dataclasses.dataclass(frozen=True)
class Quantizer:
    bits: int
    signed: bool
    axis: int | None
    learn_zero_point: bool
    example_rank: int | None
    axis_name: Hashable | None
    convention: Convention
    implementation: Implementation

    @classmethod
    def of(cls, layer: LsqConfig) -> "Quantizer":
        return cls(**{field.name: getattr(layer, field.name) for field in dataclasses.fields(cls)})

    def __post_init__(self) -> None:
        _check.integer("bits", self.bits, 2 if _check.flag("signed", self.signed) else 1, 24)
        _check.flag("learn_zero_point", self.learn_zero_point)
        _check.choice("convention", self.convention, CONVENTIONS)
        _check.implementation(self.implementation)
        if self.example_rank is not None:
            _check.integer("example_rank", self.example_rank, 0)

    @property
    def qmin(self) -> int:
        return -(2 ** (self.bits - 1)) if self.signed else 0

    @property
    def qmax(self) -> int:
        return self.qmin + 2**self.bits - 1

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters' names. Each has a statistic, with "initial_" in front."""
        return ("scale", "zero_point") if self.learn_zero_point else ("scale",)

    def shape_for(self, x: ArrayLike) -> tuple[int, ...]:
        """The shape of each variable, for this input."""
        shape = jnp.shape(x)
        return () if self.axis is None else (shape[_check.axis("axis", self.axis, shape)],)

    def is_set(self, initial: Variables) -> jax.Array:
        # The margin is for a statistic that a cast to half precision has rounded up.
        return initial["scale"].astype(jnp.float32) > 1.01 * _LEAST_STEP

    def observe(self, x: ArrayLike, initial: Variables) -> Variables:
        """The statistics, with those of `x` where none are set."""
        values = jax.lax.stop_gradient(jnp.asarray(_check.floats("x", x)))
        if (shape := initial["scale"].shape) != self.shape_for(values):
            expected = f"have {math.prod(shape)} features along axis {self.axis}"
            _check.refuse("x", expected, f"shape {values.shape}")
        initial = {
            name: jax.lax.stop_gradient(v).astype(jnp.float32) for name, v in initial.items()
        }
        shared = _axes_sharing(values, initial["scale"])
        if self.axis_name is not None and self.axis_name not in shared:
            shared += (self.axis_name,)

        def fill() -> Variables:
            own = self._statistics(values, shared)
            keep = self.is_set(initial)
            return {
                name: jnp.where(keep, v, _sharded_as(v, own[name])) for name, v in initial.items()
            }

        # Only the first batch pays for a pass over x.
        return jax.lax.cond(self.is_set(initial).all(), lambda: initial, fill)

    def _statistics(self, x: jax.Array, shared: tuple[Any, ...]) -> Variables:
        # One value that is not finite must not spoil the step for good.
        x = jnp.where(jnp.isfinite(x), x, 0)
        twice_mean = jax.lax.pmean(lsq_init(x, qmin=0, qmax=1, axis=self.axis), shared)
        if not self.learn_zero_point:
            return {"scale": twice_mean / math.sqrt(self.qmax)}
        others = [axis for axis in range(x.ndim) if self.axis not in (axis, axis - x.ndim)]
        negative = jax.lax.pmean((x < 0).any(others).astype(jnp.float32), shared) > 0
        # After a ReLU, no code is spent on negative values.
        zero = jnp.where(negative, (self.qmin + self.qmax + 1) // 2, self.qmin).astype(jnp.float32)
        return {
            "scale": twice_mean / jnp.sqrt(jnp.maximum(self.qmax - zero, 1)),
            "zero_point": zero,
        }

    def grid(self, initial: Variables, learned: Variables) -> tuple[jax.Array, jax.Array]:
        """The positive step, and the zero point, which is a whole number within the range."""
        total = {
            name: jnp.float32(initial[name]) + jnp.float32(learned[name]) for name in self.names
        }
        size = jnp.where(total["scale"] < 0, -total["scale"], total["scale"])
        step = straight_through(jnp.maximum(size, _LEAST_STEP), slope_of=size)
        if not self.learn_zero_point:
            return step, jnp.zeros_like(step)
        zero = total["zero_point"]
        code = jnp.clip(jnp.round(zero), self.qmin, self.qmax)
        return step, straight_through(code, slope_of=zero)

    def __call__(self, x: ArrayLike, initial: Variables, learned: Variables) -> jax.Array:
        shape = jnp.shape(x)
        if self.example_rank is None:
            shards = _axes_sharing(x, initial["scale"])
            count = math.prod(shape) * math.prod(map(jax.lax.axis_size, shards))
        else:
            count = math.prod(shape[max(len(shape) - self.example_rank, 0) :])
        per_step = max(count // max(initial["scale"].size, 1), 1)
        return lsq(
            x,
            *self.grid(initial, learned),
            qmin=self.qmin,
            qmax=self.qmax,
            axis=self.axis,
            grad_scale=1 / math.sqrt(per_step * self.qmax),
            convention=self.convention,
            implementation=self.implementation,
        )


def _sharded_as(model: jax.Array, value: jax.Array) -> jax.Array:
    sharding = jax.typeof(value).sharding
    if not sharding.mesh.explicit_axes:
        return value
    return jax.reshard(value, sharding.update(spec=jax.typeof(model).sharding.spec))


def _axes_sharing(x: ArrayLike, variable: jax.Array) -> tuple[Any, ...]:
    """Under `shard_map`, the mesh axes along which different shards of `x` have one variable."""
    of_x, of_variable = (varying_axes(array) for array in (x, variable))
    return tuple(sorted(of_x - of_variable, key=str))


def cast_input(layer: common.Promoting, x: ArrayLike) -> ArrayLike:
    """The steps stay in float32, so only the input is cast, and only if the layer says so."""
    if layer.dtype is None and layer.promote_dtype is None:
        return x
    return common.promote(layer, x, ())[0]


class QuantizedConfig(Protocol):
    """What a quantised linear layer or convolution adds to Flax's."""

    weight_bits: int
    input_bits: int | None
    per_channel: bool
    axis_name: Hashable | None
    convention: Convention
    implementation: Implementation


def for_weights(layer: QuantizedConfig) -> dict[str, Any]:
    """The arguments of the `LSQ` for a quantised layer's kernel."""
    per_channel = Checks(type(layer).__qualname__).flag("per_channel", layer.per_channel)
    return {
        "bits": layer.weight_bits,
        "axis": -1 if per_channel else None,
        "convention": layer.convention,
        "implementation": layer.implementation,
    }


def for_inputs(layer: QuantizedConfig, example_rank: int) -> dict[str, Any]:
    """Likewise for its input. The zero point fits the grid to inputs of one sign or of both."""
    return {
        "bits": layer.input_bits,
        "signed": False,
        "learn_zero_point": True,
        "example_rank": example_rank,
        "axis_name": layer.axis_name,
        "convention": layer.convention,
        "implementation": layer.implementation,
    }
