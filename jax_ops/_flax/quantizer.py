"""The LSQ layer, as a function of its variables.

Its step is `initial_scale * exp(PACE * log_scale)`. The first factor is a statistic, of calibration
or of the first training batch, and the parameter `log_scale` starts at 0. So a forward pass never
writes a parameter, which Linen forbids and `jax.grad` would lose.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._core.checks import Checks, Implementation
from jax_ops._core.refusal import is_known, on_every_device, refuse_if
from jax_ops._core.unpromised import varying_axes
from jax_ops._core.xla_tricks import straight_through
from jax_ops._flax import common
from jax_ops._ops.lsq.grid import INITS, LEAST_STEP, Codes, Init, Method, Sharing, fit, papers_step
from jax_ops._ops.lsq.op import CONVENTIONS, Convention, lsq

Variables = Mapping[str, jax.Array]

# Adam moves every parameter about equally far. Weights are about an eighth in size, so with this
# factor a step changes by the same share of itself as they do. It is part of the stored format.
PACE = 8
# It keeps a step finite, whatever the learning rate.
_LARGEST_EXPONENT = 30

OLD_CHECKPOINT = (
    "LSQ: this checkpoint has format 1, in which a step has the parameter `scale`. Pass it through "
    "`upgrade_state` before you load it."
)

_check = Checks("LSQ")


@dataclasses.dataclass(frozen=True)
class Use:
    """What one call may do about a step that is not set."""

    is_training: bool | jax.Array
    subject: str  # What an error calls the values.
    remedy: str


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """The settings of an NNX or a Linen `LSQ`, and all that it computes from them."""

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
    # A kernel is the same in every batch, so it may take its own step in evaluation too.
    is_of_kernel: bool

    @classmethod
    def of(cls, layer: Any) -> "Quantizer":
        names = (field.name for field in dataclasses.fields(cls) if field.name != "is_of_kernel")
        settings = {name: getattr(layer, name) for name in names}
        return cls(**settings, is_of_kernel=layer._is_of_kernel)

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
    def parameter_names(self) -> tuple[str, ...]:
        return ("log_scale", "zero_point") if self.learn_zero_point else ("log_scale",)

    @property
    def names(self) -> tuple[str, ...]:
        """Those of the first values."""
        return ("scale", "zero_point") if self.learn_zero_point else ("scale",)

    @property
    def statistic_names(self) -> tuple[str, ...]:
        return *(f"initial_{name}" for name in self.names), "fitted"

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
        return self.codes.method_for(self.init_method)

    def sharing_for(self, x: ArrayLike) -> Sharing:
        return Sharing.parse(_check, jnp.shape(x), self.axis, self.block_size)

    def check_input(self, x: ArrayLike, steps: tuple[int, ...]) -> jax.Array:
        values = jnp.asarray(_check.floats("x", x))
        if steps != self.sharing_for(values).steps:
            expected = f"have {math.prod(steps)} features along axis {self.axis}"
            if self.block_size is not None:
                expected = f"make {steps} blocks of {self.block_size} along axis {self.axis}"
                if self.is_of_kernel and len(steps) == 1:
                    expected += (
                        " (for a checkpoint with a step in each channel, give block_size=None)"
                    )
            _check.refuse("x", expected, f"shape {values.shape}")
        return values

    def is_set(self, initial: Variables) -> jax.Array:
        """Zeros give the least step, and so leave it unset."""
        # The margin is for a statistic that a cast to half precision has rounded up.
        return initial["scale"].astype(jnp.float32) > 1.01 * LEAST_STEP

    def from_stored(self, stored: Variables) -> Variables:
        """The first values, from the layer's statistics.

        `fitted` is 1 where they are set, and all are 0 elsewhere. So a moving average of a model
        that began before they were set still gives them in full.
        """
        share = stored["fitted"].astype(jnp.float32)
        share = jnp.where(share > 0, share, jnp.inf)
        return {name: stored[f"initial_{name}"].astype(jnp.float32) / share for name in self.names}

    def to_stored(self, initial: Variables) -> Variables:
        is_set = self.is_set(initial)
        stored = {f"initial_{name}": jnp.where(is_set, v, 0) for name, v in initial.items()}
        return stored | {"fitted": is_set.astype(jnp.float32)}

    def observe(self, x: ArrayLike, stored: Variables, learned: Variables, use: Use) -> Variables:
        """The first values, with those of `x` where none are set and `use` allows it."""
        values = jax.lax.stop_gradient(self.check_input(x, stored["fitted"].shape))
        initial = jax.lax.stop_gradient(self.from_stored(stored))
        if is_known(stored["fitted"]) and np.asarray(stored["fitted"]).all():
            return initial
        shared = axes_sharing(values, initial["scale"])
        if self.axis_name is not None and self.axis_name not in shared:
            shared += (self.axis_name,)

        def fill() -> Variables:
            keep, filled = self.is_set(initial), initial
            if use.is_training is not False or self.is_of_kernel:
                own = self.statistics(values, shared, wanted=~keep)
                filled = {n: jnp.where(keep, v, _sharded_as(v, own[n])) for n, v in initial.items()}
            if use.is_training is True:
                return filled
            faults = self._faults(
                values, ~keep & ~jnp.asarray(use.is_training), learned, use, shared
            )
            # A partial restore of format 1 leaves this, and has dropped the learned steps.
            is_old = (stored["fitted"] == 0) & self.is_set({"scale": stored["initial_scale"]})
            return refuse_if({OLD_CHECKPOINT: is_old, **faults}, filled)

        # Only a layer with a step that is not set pays for a pass over x.
        all_are_set = self.is_set(initial).all()
        if use.is_training is not True:  # The shards must all reach the check, or none.
            all_are_set = ~on_every_device(~all_are_set)
        if is_known(all_are_set):
            return initial if all_are_set else fill()
        return jax.lax.cond(all_are_set, lambda: initial, fill)

    def _faults(
        self, x: jax.Array, is_missing: jax.Array, learned: Variables, use: Use, shared: Any
    ) -> dict[str, jax.Array]:
        """Values that are too small to set a step come out the same without one."""
        sharing = self.sharing_for(x)
        is_sizeable = jnp.abs(x).astype(jnp.float32) > LEAST_STEP * 2**self.bits
        is_used = sharing.group(is_sizeable).any(sharing.shared_axes)
        if shared:
            is_used = jax.lax.pmax(is_used.astype(jnp.int32), shared) > 0
        is_missing &= _sharded_as(is_missing, is_used)
        is_trained = is_missing & (learned["log_scale"] != 0)
        faults = {
            f"LSQ: {use.subject} has a trained step without its first value. If a checkpoint of "
            "the parameters alone was restored, restore the batch statistics too. If it was "
            "trained where no step can be stored, as in evaluation, start again. "
            f"{use.remedy}": is_trained
        }
        if not self.is_of_kernel:
            faults[
                f"LSQ: {use.subject} has no step yet, or has seen only zeros, and evaluation "
                f"cannot set one. {use.remedy}"
            ] = is_missing
        return faults

    def statistics(
        self, x: jax.Array, shared: tuple[Any, ...] = (), wanted: ArrayLike = True
    ) -> Variables:
        """Those of `x`, together with its parts along the `shared` mapped axes."""
        sharing = self.sharing_for(x)
        if self.method != "lsq":
            return self.named(*fit(x, sharing, self.codes, self.method, shared, wanted))
        is_negative = jnp.isfinite(x) & (x < 0)
        negative = sharing.group(is_negative).any(sharing.shared_axes).astype(jnp.float32)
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
        log_scale = jnp.float32(learned["log_scale"])
        exponent = PACE * log_scale
        bounded = jnp.clip(exponent, -_LARGEST_EXPONENT, _LARGEST_EXPONENT)
        size = initial["scale"] * jnp.exp(straight_through(bounded, slope_of=exponent))
        if self.is_of_kernel:
            # A kernel that starts at or near zero soon outgrows any multiple of its first range. So
            # the range can always grow as fast as a weight does.
            shortfall = jnp.maximum(1 / self.qmax - PACE * initial["scale"], 0)
            size += shortfall * straight_through(jnp.maximum(log_scale, 0), slope_of=log_scale)
        step = straight_through(jnp.maximum(size, LEAST_STEP), slope_of=size)
        if not self.learn_zero_point:
            return step, jnp.zeros_like(step)
        zero = initial["zero_point"] + jnp.float32(learned["zero_point"])
        code = jnp.clip(jnp.round(zero), self.qmin, self.qmax)
        return step, straight_through(code, slope_of=zero)

    def __call__(self, x: ArrayLike, initial: Variables, learned: Variables) -> jax.Array:
        shape = jnp.shape(x)
        if self.example_rank is None:
            shards = axes_sharing(x, initial["scale"])
            count = math.prod(shape) * math.prod(map(jax.lax.axis_size, shards))
        else:
            count = math.prod(shape[max(len(shape) - self.example_rank, 0) :])
        per_step = max(count // max(initial["scale"].size, 1), 1)
        grad_scale = 1 / math.sqrt(per_step * self.qmax)
        return lsq(x, *self.grid(initial, learned), grad_scale=grad_scale, **self.arguments)


@functools.partial(jax.jit, static_argnums=(1, 2))
def fit_kernel(kernel: jax.Array, quantizer: Quantizer, rank: int) -> Variables:
    """The statistics of a kernel of this rank, or of each in a stack."""
    fit_one: Callable[[jax.Array], Variables] = quantizer.statistics
    for _ in range(kernel.ndim - rank):
        fit_one = jax.vmap(fit_one)
    return fit_one(kernel)


def squared_norms(x: jax.Array, rounded: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Those of the change that rounding makes, and of `x`, in float32."""
    x, rounded = jax.lax.stop_gradient((x.astype(jnp.float32), rounded.astype(jnp.float32)))
    return jnp.square(rounded - x).sum(), jnp.square(x).sum()


def rounding_error(x: jax.Array, rounded: jax.Array, shared: tuple[Any, ...] = ()) -> jax.Array:
    """The norm of the change over that of `x`, together with their parts along mapped axes."""
    change, total = jax.lax.psum(squared_norms(x, rounded), shared)
    return jnp.sqrt(change / jnp.maximum(total, 1e-30))


def _sharded_as(model: jax.Array, value: jax.Array) -> jax.Array:
    sharding = jax.typeof(value).sharding
    if not sharding.mesh.explicit_axes:
        return value
    return jax.reshard(value, sharding.update(spec=jax.typeof(model).sharding.spec))


def axes_sharing(x: ArrayLike, variable: jax.Array) -> tuple[Any, ...]:
    """Under `shard_map`, the mesh axes along which different shards of `x` have one variable."""
    of_x, of_variable = (varying_axes(array) for array in (x, variable))
    return tuple(sorted(of_x - of_variable, key=str))


def cast_input(layer: common.Promoting, x: ArrayLike) -> ArrayLike:
    """The steps stay in float32, so only the input is cast, and only if the layer says so."""
    if layer.dtype is None and layer.promote_dtype is None:
        return x
    return common.promote(layer, x, ())[0]
