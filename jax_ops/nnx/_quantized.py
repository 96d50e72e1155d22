"""LSQ as a layer, and Flax's linear layers with it on their kernel and input."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_ops._checks import Checks
from jax_ops._layers import quantizer
from jax_ops._layers.quantizer import Quantizer, Variables
from jax_ops.nnx._parameters import read_parameters


class LSQ(nnx.Module):
    """Quantises to `bits` with a learned step, which starts from the first training batch.

    Args:
        bits: At most 24.
        signed: Whether the codes are centred on 0, or start there.
        axis: For a step in each of the `num_features` channels along it.
        learn_zero_point: Also learns the code of zero, which is always a whole number.
        example_rank: How many last axes make one example. The step's gradient is scaled by the
            number of its elements in one; with None, by that in the whole array.
        axis_name: A mapped axis whose members share the step.
        deterministic: True in evaluation, where a step that is not set yet is not stored.
    """

    def __init__(
        self,
        bits: int,
        *,
        signed: bool = True,
        axis: int | None = None,
        num_features: int | None = None,
        learn_zero_point: bool = False,
        example_rank: int | None = None,
        axis_name: Hashable | None = None,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        convention: str = "lsq",
        implementation: str = "auto",
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check = Checks("LSQ")
        if (axis is None) != (num_features is None):
            check.refuse(
                "num_features", f"be given exactly when axis is, here {axis}", num_features
            )
        shape = () if axis is None else (check.integer("num_features", num_features, 1),)
        self.bits, self.signed, self.axis = bits, signed, axis
        self.learn_zero_point, self.example_rank = learn_zero_point, example_rank
        self.axis_name, self.deterministic, self.dtype = axis_name, deterministic, dtype
        self.convention, self.implementation = convention, implementation
        for name in self._quantizer.names:
            setattr(self, name, nnx.Param(jnp.zeros(shape, param_dtype)))
            setattr(self, f"initial_{name}", nnx.BatchStat(jnp.zeros(shape, jnp.float32)))

    @property
    def step(self) -> jax.Array:
        """The step in use, once a training batch has set it."""
        return self._quantizer.grid(self._initial, read_parameters(self))[0]

    def __call__(self, x: ArrayLike, *, deterministic: bool | None = None) -> jax.Array:
        x = x if self.dtype is None else jnp.asarray(x, self.dtype)
        initial = self._quantizer.observe(x, self._initial)
        if not (self.deterministic if deterministic is None else deterministic):
            for name, value in initial.items():
                variable = getattr(self, f"initial_{name}")
                variable[...] = value.astype(variable.dtype)
        return self._quantizer(x, initial, read_parameters(self))

    def reset(self) -> None:
        """Forgets the step, so that the next training batch sets it."""
        for _, variable in nnx.to_flat_state(nnx.state(self)):
            variable[...] = jnp.zeros_like(variable[...])

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic

    @property
    def _quantizer(self) -> Quantizer:
        return Quantizer.of(self)

    @property
    def _initial(self) -> Variables:
        return {name: getattr(self, f"initial_{name}")[...] for name in self._quantizer.names}


class _WithKernel:
    """A layer as its base class sees it, but for the kernel."""

    def __init__(self, layer: nnx.Module, kernel: jax.Array) -> None:
        self._layer, self.kernel = layer, kernel

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


class Quantized(nnx.Module):
    """What the quantised layers add to `_float_class`."""

    _float_class: Any
    kernel: nnx.Param[jax.Array]

    def __init__(
        self,
        *args: Any,
        weight_bits: int,
        input_bits: int | None = None,
        per_channel: bool = True,
        axis_name: Hashable | None = None,
        convention: str = "lsq",
        implementation: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._quantize(weight_bits, input_bits, per_channel, axis_name, convention, implementation)

    def _quantize(self, weight_bits: int, input_bits: int | None, *options: Any) -> None:
        self.weight_bits, self.input_bits = weight_bits, input_bits
        self.per_channel, self.axis_name, self.convention, self.implementation = options
        channels = self.kernel.shape[-1] if self.per_channel else None
        self.weight_quantizer = LSQ(**quantizer.for_weights(self), num_features=channels)
        self.input_quantizer: LSQ | None = nnx.data(
            None if input_bits is None else LSQ(**quantizer.for_inputs(self, self._example_rank))
        )

    @property
    def _example_rank(self) -> int:
        return 1 + len(getattr(self, "kernel_size", ()))

    def __call__(self, inputs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        inputs = inputs if self.input_quantizer is None else self.input_quantizer(inputs)
        layer = _WithKernel(self, self.weight_quantizer(self.kernel[...]))
        return self._float_class.__call__(layer, inputs, *args, **kwargs)


class QuantLinear(Quantized, nnx.Linear):
    """`nnx.Linear` with LSQ on its kernel and input. A float layer's state loads into it.

    Args:
        weight_bits: The kernel's codes are signed.
        input_bits: The input's codes are unsigned, with a zero point. None leaves it as it is.
        per_channel: Whether the kernel has a step for each output channel.

    `axis_name`, `convention` and `implementation` are those of `LSQ`, and the rest are Flax's.
    """

    _float_class = nnx.Linear


class QuantConv(Quantized, nnx.Conv):
    """`nnx.Conv` with the further arguments of `QuantLinear`."""

    _float_class = nnx.Conv
