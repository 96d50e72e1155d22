"""LSQ as a layer, and Flax's linear layers with it on their kernel and input."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from jax_ops._checks import Implementation
from jax_ops._layers import common, quantizer
from jax_ops._layers.quantizer import Init, KernelAxes
from jax_ops._lsq import Convention


class _FirstSteps(nn.Module, kw_only=True):  # type: ignore[call-arg]
    """The keywords `block_size` and `init`. A field called `init` would hide `Module.init`."""

    block_size: int | None = None
    init_method: Init = "auto"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        set_fields = cls.__init__

        @functools.wraps(set_fields)
        def construct(self: Any, *args: Any, **fields: Any) -> None:
            if "init" in fields and "init" not in cls.__dataclass_fields__:
                fields["init_method"] = fields.pop("init")
            set_fields(self, *args, **fields)

        cls.__init__ = construct  # type: ignore[method-assign]


class LSQ(_FirstSteps):
    """Quantises to `bits` with a learned step: `jax_ops.lsq` with its parameters.

    The step starts from the first batch that is applied with "batch_stats" mutable. `init` does not
    set it, since that often gets dummy data.

    Attributes:
        bits: At most 24.
        signed: Whether the codes are centred on 0, or start there.
        axis: For a step in each channel along it. None gives one step.
        block_size: For a step in each block of so many elements along `axis`.
        init: How the first step and zero point are chosen: "minmax" clips nothing, "mse" has the
            least squared error, and "lsq" is the paper's rule. "auto" chooses by the bits.
        init_method: The field that holds `init`, since a module has a method of that name.
        learn_zero_point: Also learns the code of zero, which is always a whole number.
        example_rank: How many last axes make one example. The step's gradient is scaled by the
            number of its elements in one; with None, by that in the whole array.
        axis_name: A mapped axis whose members share the step.
        dtype: The dtype to which the input is cast. None leaves it.
        param_dtype: The dtype of the parameters.
        convention: Whose rounding and gradients: "lsq" (the papers), "megengine" or "torch".
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
        promote_dtype: Casts the input to `dtype`, as in Flax.
    """

    bits: int
    signed: bool = True
    axis: int | None = None
    learn_zero_point: bool = False
    example_rank: int | None = None
    axis_name: Hashable | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    convention: Convention = "lsq"
    implementation: Implementation = "auto"
    promote_dtype: common.PromoteDtype | None = None

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        """Rounds `x` to the grid.

        Args:
            x: A floating-point array.

        Returns:
            An array in the shape of `x`.
        """
        x = quantizer.cast_input(self, x)
        own = quantizer.Quantizer.of(self)
        shape, learned, stored = own.sharing_for(x).steps, {}, {}
        for name in own.names:
            learned[name] = self.param(name, common.zeros, shape, self.param_dtype)
            stored[name] = self.variable("batch_stats", f"initial_{name}", jnp.zeros, shape, "f4")
        if self.is_initializing():
            return jnp.asarray(x)
        initial = own.observe(x, {name: variable.value for name, variable in stored.items()})
        if self.is_mutable_collection("batch_stats"):
            for name, variable in stored.items():
                variable.value = initial[name].astype(variable.value.dtype)
        return own(x, initial, learned)


class _Quantized(_FirstSteps, kw_only=True):  # type: ignore[call-arg]
    weight_bits: int
    input_bits: int | None = None
    per_channel: bool = True
    axis_name: Hashable | None = None
    convention: Convention = "lsq"
    implementation: Implementation = "auto"

    @nn.nowrap
    def param(self, name: str, *args: Any, **kwargs: Any) -> Any:
        value = super().param(name, *args, **kwargs)
        if name != "kernel":
            return value
        shape = jnp.shape(value)
        axes = KernelAxes(len(shape), is_convolution=len(shape) > 2)
        return LSQ(**quantizer.for_weights(self, shape, axes), name="weight_quantizer")(value)

    @nn.nowrap
    def _quantize_input(self, inputs: jax.Array, example_rank: int) -> jax.Array:
        if self.input_bits is None:
            return inputs
        return LSQ(**quantizer.for_inputs(self, example_rank), name="input_quantizer")(inputs)


class QuantDense(_Quantized, nn.Dense):
    """`nn.Dense` with LSQ on its kernel and input. It takes these keywords beside Flax's.

    Attributes:
        weight_bits: The bits of the kernel's codes, which are signed.
        input_bits: The bits of the input's codes, which are unsigned, with a zero point. None
            leaves the input as it is.
        per_channel: Whether the kernel has a step for each output channel.
        block_size: For a step in each block of so many input features, in each channel.
        init: How the first steps are chosen, as in `LSQ`.
        init_method: The field that holds `init`, since a module has a method of that name.
        axis_name: A mapped axis whose members share the input's step.
        convention: Whose rounding and gradients: "lsq" (the papers), "megengine" or "torch".
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
    """

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Applies the float layer to the quantised input, with the quantised kernel.

        Args:
            inputs: As for the float layer, with features last.
        """
        return super().__call__(self._quantize_input(inputs, 1))


class QuantConv(_Quantized, nn.Conv):
    """`nn.Conv` with LSQ on its kernel and input. It takes these keywords beside Flax's.

    Attributes:
        weight_bits: The bits of the kernel's codes, which are signed.
        input_bits: The bits of the input's codes, which are unsigned, with a zero point. None
            leaves the input as it is.
        per_channel: Whether the kernel has a step for each output channel.
        block_size: For a step in each block of so many input features, in each channel.
        init: How the first steps are chosen, as in `LSQ`.
        init_method: The field that holds `init`, since a module has a method of that name.
        axis_name: A mapped axis whose members share the input's step.
        convention: Whose rounding and gradients: "lsq" (the papers), "megengine" or "torch".
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
    """

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Applies the float layer to the quantised input, with the quantised kernel.

        Args:
            inputs: As for the float layer, with features last.
        """
        spatial_rank = 1 if isinstance(self.kernel_size, int) else len(self.kernel_size)
        return super().__call__(self._quantize_input(inputs, spatial_rank + 1))


# Linen names an unnamed layer after its class, and a float model's checkpoint has "Dense_0".
QuantDense.__name__, QuantConv.__name__ = "Dense", "Conv"
