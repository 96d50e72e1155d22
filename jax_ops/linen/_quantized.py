"""LSQ as a layer, and Flax's linear layers with it on their kernel and input."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from jax_ops._layers import common, quantizer


class LSQ(nn.Module):
    """Quantises to `bits` with a learned step. The arguments are those of `jax_ops.nnx.LSQ`.

    The step starts from the first batch that is applied with "batch_stats" mutable. `init` does not
    set it, since that often gets dummy data.
    """

    bits: int
    signed: bool = True
    axis: int | None = None
    learn_zero_point: bool = False
    example_rank: int | None = None
    axis_name: Hashable | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    convention: str = "lsq"
    implementation: str = "auto"

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        x = x if self.dtype is None else jnp.asarray(x, self.dtype)
        own = quantizer.Quantizer.of(self)
        shape, learned, stored = own.shape_for(x), {}, {}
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


class _Quantized(nn.Module, kw_only=True):  # type: ignore[call-arg]
    weight_bits: int
    input_bits: int | None = None
    per_channel: bool = True
    axis_name: Hashable | None = None
    convention: str = "lsq"
    implementation: str = "auto"

    @nn.nowrap
    def param(self, name: str, *args: Any, **kwargs: Any) -> Any:
        value = super().param(name, *args, **kwargs)
        if name != "kernel":
            return value
        return LSQ(**quantizer.for_weights(self), name="weight_quantizer")(value)

    @nn.nowrap
    def _quantize_input(self, inputs: jax.Array, example_rank: int) -> jax.Array:
        if self.input_bits is None:
            return inputs
        return LSQ(**quantizer.for_inputs(self, example_rank), name="input_quantizer")(inputs)


class QuantDense(_Quantized, nn.Dense):
    """`nn.Dense` with the further keywords of `jax_ops.nnx.QuantLinear`."""

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return super().__call__(self._quantize_input(inputs, 1))


class QuantConv(_Quantized, nn.Conv):
    """`nn.Conv` with the further keywords of `jax_ops.nnx.QuantLinear`."""

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        spatial_rank = 1 if isinstance(self.kernel_size, int) else len(self.kernel_size)
        return super().__call__(self._quantize_input(inputs, spatial_rank + 1))


# Linen names an unnamed layer after its class, and a float model's checkpoint has "Dense_0".
QuantDense.__name__, QuantConv.__name__ = "Dense", "Conv"
