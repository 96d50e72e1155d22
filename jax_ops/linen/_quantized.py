"""LSQ as a layer, and Flax's linear layers with it on their kernel and input."""

import functools
from collections.abc import Hashable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from jax_ops._core.checks import Checks, Implementation
from jax_ops._flax import common, quantizer
from jax_ops._flax.rule import BlockSize, KernelAxes, Rule
from jax_ops._fuse.api import fuse
from jax_ops._ops.lsq.grid import Init
from jax_ops._ops.lsq.op import Convention
from jax_ops._stored import layers as stored_layers

_REMEDY = (
    'Linen has no `calibrate`: apply the model to one batch with mutable=["batch_stats"] first, '
    "and keep those statistics. `nn.WeightNorm` and `nn.SpectralNorm` let no layer store any, so "
    "leave those layers in floating point, or use NNX."
)


class _FirstSteps(nn.Module, kw_only=True):  # type: ignore[call-arg]
    """The keyword `init`. A field of that name would hide `Module.init`."""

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

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(stored_layers.LATER_OPTIONS["Quantized"] | state)


class LSQ(_FirstSteps):
    """Quantises to `bits` with a learned step: `jax_ops.lsq` with its parameters.

    The step starts from the first batch that is applied with "batch_stats" mutable. `init` does not
    set it, since that often gets dummy data. Until then, any other call is an error.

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
    block_size: int | None = None
    _is_of_kernel: ClassVar[bool] = False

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
        if self.has_variable("params", "scale"):
            raise ValueError(quantizer.OLD_CHECKPOINT)
        shape = own.sharing_for(x).steps
        learned = {
            name: self.param(name, common.zeros, shape, self.param_dtype)
            for name in own.parameter_names
        }
        is_training = self.is_mutable_collection("batch_stats")
        variables = {
            name: self.variable("batch_stats", name, jnp.zeros, shape, jnp.float32)
            for name in own.statistic_names
        }
        if self.is_initializing():
            return jnp.asarray(x)
        stored = {name: variable.value for name, variable in variables.items()}
        use = quantizer.Use(is_training, repr("/".join(self.path)), _REMEDY)
        initial = own.observe(x, stored, learned, use)
        if is_training:
            for name, value in own.to_stored(initial).items():
                variables[name].value = value.astype(stored[name].dtype)
        return own(x, initial, learned)


class _KernelLSQ(LSQ):
    _is_of_kernel: ClassVar[bool] = True


class _Quantized(_FirstSteps, kw_only=True):  # type: ignore[call-arg]
    weight_bits: int
    input_bits: int | None = None
    per_channel: bool = True
    block_size: BlockSize = "auto"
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
        options = Rule.of(self).for_weights(Checks(type(self).__qualname__), shape, axes)
        return _KernelLSQ(**options, name="weight_quantizer")(value)

    @nn.nowrap
    def _quantize_input(self, inputs: jax.Array, example_rank: int) -> jax.Array:
        if self.input_bits is None:
            return inputs
        return LSQ(**Rule.of(self).for_inputs(example_rank), name="input_quantizer")(inputs)


class QuantDense(_Quantized, nn.Dense):
    """`nn.Dense` with LSQ on its kernel and input. It takes these keywords beside Flax's.

    Attributes:
        weight_bits: The bits of the kernel's codes, which are signed.
        input_bits: The bits of the input's codes, which are unsigned, with a zero point. None
            leaves the input as it is.
        per_channel: Whether the kernel has a step for each output channel.
        block_size: For a step in each block of so many input features, in each channel. "auto" is
            64 at 4 bits or fewer without `input_bits`, and otherwise None, which gives no blocks.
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


def _convolve_natively(*args: Any, **kwargs: Any) -> jax.Array:
    return fuse(jax.lax.conv_general_dilated)(*args, **kwargs)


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

    def __post_init__(self) -> None:
        # A clone has its original's hook, but may have another implementation.
        if self.conv_general_dilated in (None, _convolve_natively):
            self.conv_general_dilated = None if self.implementation == "xla" else _convolve_natively
        super().__post_init__()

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
