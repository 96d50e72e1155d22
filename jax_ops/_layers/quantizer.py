"""The LSQ layer, as a function of its variables.

Its step is `|initial_scale + scale|`. The first term is a statistic of the first training batch,
and the second is the parameter, which starts at 0. So a forward pass never writes a parameter,
which Linen forbids and `jax.grad` would lose, and the gradient is still the paper's.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._checks import Checks, Implementation
from jax_ops._layers import common
from jax_ops._lsq import CONVENTIONS, Convention, lsq
from jax_ops._lsq_grid import LEAST_STEP, METHODS, Codes, Method, Sharing, fit, papers_step
from jax_ops._unpromised import varying_axes
from jax_ops._xla_tricks import straight_through

Variables = Mapping[str, jax.Array]
Init = Literal["auto", "lsq", "minmax", "mse"]
INITS = ("auto", *METHODS)

_check = Checks("LSQ")


class LsqConfig(Protocol):
    """What an NNX or a Linen `LSQ` holds."""

    bits: int
    signed: bool
    axis: int | None
    block_size: int | None
    init_method: Init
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
    block_size: int | None
    init_method: Init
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
        _check.choice("init", self.init_method, INITS)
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

    @property
    def arguments(self) -> dict[str, Any]:
        """The keywords of `lsq` and `lsq_quantize`."""
        names = "qmin", "qmax", "axis", "block_size", "convention", "implementation"
        return {name: getattr(self, name) for name in names}

    @property
    def codes(self) -> Codes:
        return Codes(self.qmin, self.qmax, bool(self.learn_zero_point))

    @property
    def method(self) -> Method:
        """From 8 bits on, weights lose more by clipping than they gain.

        Inputs, which have a zero point, have longer tails, and gain at 8 bits too.
        """
        if self.init_method != "auto":
            return self.init_method
        return "mse" if self.bits <= (8 if self.learn_zero_point else 7) else "minmax"

    def sharing_for(self, x: ArrayLike) -> Sharing:
        return Sharing.parse(_check, jnp.shape(x), self.axis, self.block_size)

    def check_input(self, x: ArrayLike, steps: tuple[int, ...]) -> jax.Array:
        values = jnp.asarray(_check.floats("x", x))
        if steps != self.sharing_for(values).steps:
            expected = f"have {math.prod(steps)} features along axis {self.axis}"
            if self.block_size is not None:
                expected = f"make {steps} blocks of {self.block_size} along axis {self.axis}"
            _check.refuse("x", expected, f"shape {values.shape}")
        return values

    def is_set(self, initial: Variables) -> jax.Array:
        """Zeros give the least step, and so leave it unset."""
        # The margin is for a statistic that a cast to half precision has rounded up.
        return initial["scale"].astype(jnp.float32) > 1.01 * LEAST_STEP

    def observe(self, x: ArrayLike, initial: Variables) -> Variables:
        """The statistics, with those of `x` where none are set."""
        values = jax.lax.stop_gradient(self.check_input(x, initial["scale"].shape))
        initial = {
            name: jax.lax.stop_gradient(v).astype(jnp.float32) for name, v in initial.items()
        }
        shared = _axes_sharing(values, initial["scale"])
        if self.axis_name is not None and self.axis_name not in shared:
            shared += (self.axis_name,)

        def fill() -> Variables:
            keep = self.is_set(initial)
            own = self.statistics(values, shared, wanted=~keep)
            return {
                name: jnp.where(keep, v, _sharded_as(v, own[name])) for name, v in initial.items()
            }

        # Only the first batch pays for a pass over x.
        return jax.lax.cond(self.is_set(initial).all(), lambda: initial, fill)

    def statistics(
        self, x: jax.Array, shared: tuple[Any, ...] = (), wanted: ArrayLike = True
    ) -> Variables:
        """Those of `x`, together with its parts along the `shared` mapped axes."""
        sharing = self.sharing_for(x)
        if self.method != "lsq":
            return self.named(*fit(x, sharing, self.codes, self.method, shared, wanted))
        # One value that is not finite must not spoil the step for good.
        x = jnp.where(jnp.isfinite(x), x, 0)
        negative = sharing.group(x < 0).any(sharing.shared_axes).astype(jnp.float32)
        twice_mean = jax.lax.pmean(papers_step(x, sharing, qmax=1), shared)
        return self.by_the_papers_rule(twice_mean, jax.lax.pmean(negative, shared) > 0)

    def by_the_papers_rule(self, twice_mean: jax.Array, has_negative: jax.Array) -> Variables:
        if not self.learn_zero_point:
            return {"scale": twice_mean / math.sqrt(self.qmax)}
        # After a ReLU, no code is spent on negative values.
        middle = (self.qmin + self.qmax + 1) // 2
        zero = jnp.where(has_negative, middle, self.qmin).astype(jnp.float32)
        return self.named(twice_mean / jnp.sqrt(jnp.maximum(self.qmax - zero, 1)), zero)

    def named(self, step: jax.Array, zero_point: jax.Array) -> Variables:
        return dict(zip(self.names, (step, zero_point), strict=False))

    def grid(self, initial: Variables, learned: Variables) -> tuple[jax.Array, jax.Array]:
        """The positive step, and the zero point, which is a whole number within the range."""
        total = {
            name: jnp.float32(initial[name]) + jnp.float32(learned[name]) for name in self.names
        }
        size = jnp.where(total["scale"] < 0, -total["scale"], total["scale"])
        step = straight_through(jnp.maximum(size, LEAST_STEP), slope_of=size)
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
        grad_scale = 1 / math.sqrt(per_step * self.qmax)
        return lsq(x, *self.grid(initial, learned), grad_scale=grad_scale, **self.arguments)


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
    """What a quantised layer adds to the float one."""

    weight_bits: int
    input_bits: int | None
    per_channel: bool
    block_size: int | None
    init_method: Init
    axis_name: Hashable | None
    convention: Convention
    implementation: Implementation


class KernelAxes(NamedTuple):
    """What a kernel's axes are for. They count from its end, as a stack of layers has more."""

    rank: int
    inputs: tuple[int, ...] = (-2,)
    outputs: tuple[int, ...] = (-1,)
    is_convolution: bool = False


def for_weights(layer: QuantizedConfig, shape: tuple[int, ...], axes: KernelAxes) -> dict[str, Any]:
    """The arguments of the `LSQ` for a quantised layer's kernel, which has this shape."""
    axis, block_size = _steps_of_kernel(layer, shape, axes)
    # In ResNet-18, clipping the kernels costs more than it gains, down to 4 bits.
    has_enough_bits = isinstance(layer.weight_bits, int) and layer.weight_bits >= 4
    keeps_its_largest = layer.init_method == "auto" and axes.is_convolution and has_enough_bits
    return {
        "bits": layer.weight_bits,
        "axis": axis,
        "block_size": block_size,
        "init": "minmax" if keeps_its_largest else layer.init_method,
        "convention": layer.convention,
        "implementation": layer.implementation,
    }


def _steps_of_kernel(
    layer: QuantizedConfig, shape: tuple[int, ...], axes: KernelAxes
) -> tuple[int | None, int | None]:
    """The axis and the block size."""
    check = Checks(type(layer).__qualname__)
    per_channel = check.flag("per_channel", layer.per_channel)
    if layer.block_size is not None:
        block_size = check.integer("block_size", layer.block_size, 1)
        if not per_channel:
            check.refuse("per_channel", "be True with a block_size", False)
        longest = max(reversed(axes.inputs), key=lambda axis: shape[axis], default=-1)
        # Blocks would give a stem or a depthwise convolution a step for every few weights.
        if not (axes.is_convolution and shape[longest] < block_size):
            return longest, block_size
    if not per_channel or not axes.outputs:
        return None, None
    if len(axes.outputs) > 1 and len(axes.inputs) == 1:
        # As in attention's (features, heads, depth): one block holds all of a channel's weights.
        return axes.inputs[0], shape[axes.inputs[0]]
    return axes.outputs[-1], None


def for_inputs(layer: QuantizedConfig, example_rank: int) -> dict[str, Any]:
    """Likewise for its input. The zero point fits the grid to inputs of one sign or of both."""
    return {
        "bits": layer.input_bits,
        "signed": False,
        "learn_zero_point": True,
        "init": layer.init_method,
        "example_rank": example_rank,
        "axis_name": layer.axis_name,
        "convention": layer.convention,
        "implementation": layer.implementation,
    }
