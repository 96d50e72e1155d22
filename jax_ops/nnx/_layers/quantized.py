"""Flax's linear layers with LSQ on their kernel and input."""

import copy
from collections.abc import Hashable
from typing import Any, ClassVar, Self

import jax
from flax import nnx

from jax_ops._core.checks import Checks, Implementation
from jax_ops._flax.quantizer import fit_kernel
from jax_ops._flax.rule import BlockSize, KernelAxes, Rule
from jax_ops._ops.lsq.grid import Init
from jax_ops._ops.lsq.op import Convention
from jax_ops._stored import layers as stored_layers
from jax_ops.nnx._layers import convolutions
from jax_ops.nnx._layers.lsq import LSQ, Label


@stored_layers.with_later_options
class Quantized(nnx.Module):
    """What the quantised layers add to the float ones, which come after it among their bases."""

    _weights_name: ClassVar[str] = "kernel"
    # It has every field of its `Rule` as an attribute, as Flax's layers have their arguments.
    weight_bits: int
    input_bits: int | None

    def __init__(
        self,
        *args: Any,
        weight_bits: int,
        input_bits: int | None = None,
        per_channel: bool = True,
        block_size: BlockSize = "auto",
        init: Init = "auto",
        axis_name: Hashable | None = None,
        convention: Convention = "lsq",
        implementation: Implementation = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        rule = Rule(
            weight_bits=weight_bits,
            input_bits=input_bits,
            per_channel=per_channel,
            block_size=block_size,
            init_method=init,
            axis_name=axis_name,
            convention=convention,
            implementation=implementation,
        )
        self._add_quantizers(rule)

    def _add_quantizers(self, rule: Rule) -> None:
        for name, value in vars(rule).items():
            setattr(self, name, value)
        shape = self._weights.shape[len(self._stacked_axes) :]
        options = rule.for_weights(Checks(type(self).__qualname__), shape, self._axes)
        if options["axis"] is not None:
            options["num_features"] = shape if options["block_size"] else shape[options["axis"]]
        self.weight_quantizer = LSQ(**options)
        self.weight_quantizer._take_kernel()
        self.input_quantizer: LSQ | None = nnx.data(
            None if rule.input_bits is None else LSQ(**rule.for_inputs(self._example_rank))
        )
        self._label_quantizers()

    def _label_quantizers(self, path: str = "") -> None:
        unnamed = f"a {type(self).__name__} of shape {self._weights.shape}"
        layer = f"the layer {path!r}" if path else unnamed
        self.weight_quantizer._label = Label(f"the kernel of {layer}")
        if self.input_quantizer is not None:
            self.input_quantizer._label = Label(f"the input of {layer}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not self.weight_quantizer._is_of_kernel:  # It was pickled in format 1.
            lsq, rank = self.weight_quantizer, self._axes.rank
            stored_layers.upgrade_kernels_lsq(
                lsq, own_step=lambda: fit_kernel(self._weights[...], lsq._quantizer, rank)["scale"]
            )
            self._label_quantizers()

    @property
    def _axes(self) -> KernelAxes:
        taps = getattr(self, "kernel_size", ())
        return KernelAxes(2 + len(taps), is_convolution=bool(taps))

    @property
    def _example_rank(self) -> int:
        return self._axes.rank - 1

    @property
    def _weights(self) -> nnx.Param[jax.Array]:
        return getattr(self, self._weights_name)

    @property
    def _stacked_axes(self) -> tuple[int, ...]:
        """The leading axes that a layer has if it was made under `nnx.vmap`."""
        return self._weights.shape[: self._weights.ndim - self._axes.rank]

    @property
    def _needs_its_input(self) -> bool:
        return self.input_quantizer is not None

    def _quantize_input(self, inputs: Any) -> Any:
        return inputs if self.input_quantizer is None else self.input_quantizer(inputs)

    def _stand_in(self) -> Self:
        """A shallow copy with the quantised kernel, to do the float layer's work.

        Flax's hooks see the kernel only after its mask or its cast, and belong to the user.
        """
        stand_in = copy.copy(self)
        vars(stand_in)[self._weights_name] = nnx.Param(self.weight_quantizer(self._weights[...]))
        return stand_in

    def __call__(self, inputs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        """Applies the float layer to the quantised input, with the quantised kernel.

        Args:
            inputs: As for the float layer, with features last.
            *args: Passed on to the float layer.
            **kwargs: Passed on to the float layer, such as `out_sharding`.
        """
        inputs = self._quantize_input(inputs)
        call = super(Quantized, self._stand_in()).__call__  # type: ignore[misc]
        return convolutions.natively(self, call)(inputs, *args, **kwargs)


class QuantLinear(Quantized, nnx.Linear):
    """`nnx.Linear` with LSQ on its kernel and input. A float layer's state loads into it.

    Args:
        *args: Those of `nnx.Linear`.
        weight_bits: The bits of the kernel's codes, which are signed.
        input_bits: The bits of the input's codes, which are unsigned, with a zero point. None
            leaves the input as it is.
        per_channel: Whether the kernel has a step for each output channel.
        block_size: For a step in each block of so many input features, in each channel. "auto" is
            64 at 4 bits or fewer without `input_bits`, and otherwise None, which gives no blocks.
        init: How the first steps are chosen, as in `LSQ`.
        axis_name: A mapped axis whose members share the input's step.
        convention: Whose rounding and gradients: "lsq" (the papers), "megengine" or "torch".
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
        **kwargs: Those of `nnx.Linear`, such as `rngs`, `promote_dtype` and `kernel_metadata`.

    Examples:
        >>> layer = jax_ops.nnx.QuantLinear(64, 1, weight_bits=2, rngs=nnx.Rngs(0))
        >>> len(set(layer(jnp.eye(64)).ravel().tolist())) <= 4
        True
    """


class QuantConv(Quantized, nnx.Conv):
    """`nnx.Conv` with LSQ on its kernel and input. A float layer's state loads into it.

    Args:
        *args: Those of `nnx.Conv`.
        weight_bits: The bits of the kernel's codes, which are signed.
        input_bits: The bits of the input's codes, which are unsigned, with a zero point. None
            leaves the input as it is.
        per_channel: Whether the kernel has a step for each output channel.
        block_size: For a step in each block of so many input features, in each channel.
        init: How the first steps are chosen, as in `LSQ`.
        axis_name: A mapped axis whose members share the input's step.
        convention: Whose rounding and gradients: "lsq" (the papers), "megengine" or "torch".
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
        **kwargs: Those of `nnx.Conv`, such as `rngs`, `promote_dtype` and `kernel_metadata`.
    """
