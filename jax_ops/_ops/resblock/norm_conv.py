"""Half a residual block: GroupNorm, SiLU, dropout, a convolution, and what is added to that.

On the CPU, a 3x3 convolution and all round it are one kernel in each direction: csrc/norm_conv/.
Otherwise the norm's kernels run beside XLA's convolution. Both forms save the same arrays.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._core import ffi
from jax_ops._core.checks import allows_fast_products
from jax_ops._core.ffi import backends
from jax_ops._core.xla_tricks import computed_once, keep_whole
from jax_ops._ops.dropout.op import Dropping
from jax_ops._ops.group_norm import op as group_norm_op
from jax_ops._ops.resblock import image_conv


@dataclasses.dataclass(frozen=True)
class Options(group_norm_op.Options):
    precision: jax.lax.PrecisionLike


class Norm(NamedTuple):
    """As the group norm's `align` gives them."""

    scale: jax.Array
    bias: jax.Array
    shift: jax.Array


class Addends(NamedTuple):
    offset: jax.Array  # (1, C), in the wide dtype.
    residual: jax.Array


def plain(
    x: jax.Array,
    norm: Norm,
    kernel: jax.Array,
    addends: Addends | None,
    dropping: Dropping | None,
    options: Options,
) -> jax.Array:
    activated = group_norm_op.dropped(group_norm_op.plain(x, *norm, options), dropping)
    return add(image_conv.twin(activated, kernel, options.precision), addends)


def add(y: jax.Array, addends: Addends | None) -> jax.Array:
    if addends is None:
        return y
    offset, residual = addends
    total = y.astype(offset.dtype) + residual.astype(offset.dtype) + offset[:, None, None]
    return computed_once(total.astype(y.dtype))


def _forward(
    x: jax.Array,
    norm: Norm,
    kernel: jax.Array,
    addends: Addends | None,
    dropping: Dropping | None,
    options: Options,
) -> tuple[jax.Array, Any]:
    def fused() -> Sequence[jax.Array]:
        own = _KernelOptions.of(options, addends, dropping)
        operands = x, *norm, _as_operand(kernel, x), *(addends or ()), *(dropping or ())
        return tuple(_fused_forward(*operands, options=own, split=1))

    def in_steps() -> Sequence[jax.Array]:
        activated, statistics = group_norm_op.run_forward(x, *norm, dropping, options)
        return add(image_conv.forward(activated, kernel, options.precision), addends), statistics

    y, statistics = _choose(fused, in_steps, x, kernel, options)
    saved = group_norm_op.Saved.of(x, *norm, statistics, dropping)
    return y, (saved, kernel, None if addends is None else ())


def _backward(options: Options, residuals: Any, dy: jax.Array) -> tuple[Any, ...]:
    saved, kernel, addends = residuals

    def fused() -> Sequence[jax.Array]:
        own = _KernelOptions.of(options, None, saved.dropping)
        operands = saved.x, *saved.constants, _as_operand(kernel, dy), dy, *(saved.dropping or ())
        dx, gradients, dkernel = _fused_backward(*operands, options=own, split=1)
        return dx, gradients, dkernel[0].astype(kernel.dtype)

    def in_steps() -> Sequence[jax.Array]:
        dactivated = image_conv.input_gradient(dy, kernel, options.precision)
        activated = group_norm_op.run_again(saved, options, after=dactivated)
        dkernel = image_conv.kernel_gradient(activated, kernel, dy, options.precision)
        return *group_norm_op.run_backward(saved, dactivated, options), dkernel

    dx, gradients, dkernel = _choose(fused, in_steps, saved.x, kernel, options)
    dnorm = Norm(*group_norm_op.parameter_gradients(saved, gradients))
    daddends = None if addends is None else Addends(ffi.ordered_sum(dy, range(3))[0, 0], dy)
    return dx, dnorm, dkernel, daddends, None


native = ffi.differentiable(_forward, _backward)


@ffi.jit_op(keeps_sharding_of="the batch")
def by_itself(
    x: jax.Array, norm: Norm, kernel: jax.Array, addends: Addends | None, options: Options
) -> jax.Array:
    """The half outside a block, without dropout. The arguments are not checked."""
    return native(x, norm, kernel, addends, None, options)


def _choose(
    fused: Callable[[], Any],
    in_steps: Callable[[], Any],
    x: jax.Array,
    kernel: jax.Array,
    options: Options,
) -> Any:
    """`fused` on a CPU that can use it, and `in_steps` elsewhere."""
    if not _suits_the_fused_kernels(x, kernel, options):
        return in_steps()
    # The platform is known only when the program is lowered, so both are traced.
    return jax.lax.platform_dependent(cpu=fused, default=in_steps)


def _suits_the_fused_kernels(x: jax.Array, kernel: jax.Array, options: Options) -> bool:
    """They use Winograd's algorithm, for 3x3 kernels, and round more than a direct sum does."""
    if kernel.shape[:2] != (3, 3):
        return False
    if x.dtype == jnp.float64 or not allows_fast_products(options.precision):
        return False
    # When the tests emulate CUDA, the CPU's back end holds the CUDA kernels, which lack these.
    return _fused_forward.name in backends.BACKENDS["cpu"].module.handlers


def _as_operand(kernel: jax.Array, images: jax.Array) -> jax.Array:
    return keep_whole(kernel.astype(jnp.float32), range(4), beside=images)[None]


# The fused kernels, and the plain JAX that defines them. The batch may be sharded.


@dataclasses.dataclass(frozen=True)
class _KernelOptions(Options):
    adds: bool
    drops: bool

    @classmethod
    def of(cls, options: Options, addends: Any, dropping: Any) -> "_KernelOptions":
        return cls(**vars(options), adds=addends is not None, drops=dropping is not None)

    def attributes(self) -> dict[str, int | float]:
        return super().attributes() | {"adds": self.adds, "drops": self.drops}


def _forward_twin(
    x: jax.Array, scale: jax.Array, bias: jax.Array, shift: jax.Array, kernel: jax.Array, *rest: Any
) -> tuple[jax.Array, jax.Array]:
    *optional, options = rest
    addends = Addends(*optional[:2]) if options.adds else None
    dropping = Dropping(*optional[-2:]) if options.drops else None
    activated, statistics = group_norm_op.plain_forward(
        group_norm_op.flatten(x), scale, bias, shift, options
    )
    activated = group_norm_op.dropped(activated.reshape(x.shape), dropping)
    return add(image_conv.twin(activated, kernel[0], options.precision), addends), statistics


def _backward_twin(x: jax.Array, *rest: Any) -> tuple[jax.Array, ...]:
    scale, bias, statistics, kernel, dy, *optional, options = rest
    dropping = Dropping(*optional) if options.drops else None

    def convolve(activated: jax.Array, kernel: jax.Array) -> jax.Array:
        activated = group_norm_op.dropped(activated.reshape(x.shape), dropping)
        return image_conv.twin(activated, kernel[0], options.precision)

    operands = group_norm_op.flatten(x), scale, bias, statistics
    dactivated, dkernel = jax.vjp(convolve, group_norm_op.output(*operands), kernel)[1](dy)
    dx, gradients = group_norm_op.plain_backward(*operands, dactivated, options)
    return dx.reshape(x.shape), gradients, dkernel


def _forward_types(x: Any, scale: Any, bias: Any, shift: Any, kernel: Any, *_: Any) -> Any:
    statistics = (x.shape[0], 4, x.shape[3]), scale.dtype
    return ((*x.shape[:3], kernel.shape[-1]), x.dtype), statistics


def _backward_types(x: Any, scale: Any, bias: Any, statistics: Any, kernel: Any, *_: Any) -> Any:
    gradients = (x.shape[0], 3, x.shape[3]), scale.dtype
    return (x.shape, x.dtype), gradients, (kernel.shape, kernel.dtype)


# An export for several platforms lowers the CPU's branch for CUDA too, where it never runs.
_fused_forward = ffi.Kernel(
    "norm_conv_forward", twin=_forward_twin, results=_forward_types, indexed=True, platforms=["cpu"]
)
_fused_backward = ffi.Kernel(
    "norm_conv_backward",
    twin=_backward_twin,
    results=_backward_types,
    indexed=True,
    platforms=["cpu"],
)
