"""LSQ as a layer, and Flax's linear layers with it on their kernel and input."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_ops._checks import Checks, Implementation, is_sequence
from jax_ops._layers import quantizer
from jax_ops._layers.common import PromoteDtype
from jax_ops._layers.quantizer import Init, KernelAxes, Quantizer, Variables
from jax_ops._lsq import Convention
from jax_ops._lsq_grid import Sharing
from jax_ops.nnx._parameters import Metadata, read_parameters


class LSQ(nnx.Module):
    """Quantises to `bits` with a learned step: `jax_ops.lsq` with its parameters.

    The step is `|initial_scale + scale|`. The first training batch sets the statistic
    `initial_scale`, and the parameter `scale` starts at 0.

    Args:
        bits: At most 24.
        signed: Whether the codes are centred on 0, or start there.
        axis: For a step in each channel along it. None gives one step.
        num_features: The channels along `axis`. With `block_size`, the whole shape of the input.
        block_size: For a step in each block of so many elements along `axis`.
        init: How the first step and zero point are chosen: "minmax" clips nothing, "mse" has the
            least squared error, and "lsq" is the paper's rule. "auto" chooses by the bits.
        learn_zero_point: Also learns the code of zero, which is always a whole number.
        example_rank: How many last axes make one example. The step's gradient is scaled by the
            number of its elements in one; with None, by that in the whole array.
        axis_name: A mapped axis whose members share the step.
        deterministic: True in evaluation, where a step that is not set yet is not stored.
        dtype: The dtype to which the input is cast. None leaves it.
        param_dtype: The dtype of the parameters.
        convention: Whose rounding and gradients: "lsq" (the papers), "megengine" or "torch".
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
        promote_dtype: Casts the input to `dtype`, as in Flax.
        rngs: Not used, since nothing starts at random.
        scale_metadata: Keywords for the step's two variables, such as their sharding.
        zero_point_metadata: The same for the zero point's.

    Examples:
        >>> layer = jax_ops.nnx.LSQ(bits=2, init="minmax")
        >>> layer(jnp.array([0.1, -1.0, 0.4])).tolist(), float(layer.step)
        ([0.0, -1.0, 0.5], 0.5)
    """

    # For a layer that was pickled without these.
    promote_dtype: PromoteDtype | None = None
    block_size: int | None = None
    init_method: Init = "lsq"

    def __init__(
        self,
        bits: int,
        *,
        signed: bool = True,
        axis: int | None = None,
        num_features: int | Sequence[int] | None = None,
        block_size: int | None = None,
        init: Init = "auto",
        learn_zero_point: bool = False,
        example_rank: int | None = None,
        axis_name: Hashable | None = None,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        convention: Convention = "lsq",
        implementation: Implementation = "auto",
        promote_dtype: PromoteDtype | None = None,
        rngs: nnx.Rngs | None = None,
        scale_metadata: Metadata = None,
        zero_point_metadata: Metadata = None,
    ) -> None:
        check = Checks("LSQ")
        if (axis is None) != (num_features is None):
            check.refuse(
                "num_features", f"be given exactly when axis is, here {axis}", num_features
            )
        shape = _shape_of_steps(check, axis, num_features, block_size)
        self.bits, self.signed, self.axis = bits, signed, axis
        self.block_size, self.init_method = block_size, init
        self.learn_zero_point, self.example_rank = learn_zero_point, example_rank
        self.axis_name, self.deterministic, self.dtype = axis_name, deterministic, dtype
        self.convention, self.implementation = convention, implementation
        self.promote_dtype = promote_dtype
        for name in self._quantizer.names:
            metadata = (scale_metadata if name == "scale" else zero_point_metadata) or {}
            setattr(self, name, nnx.Param(jnp.zeros(shape, param_dtype), **metadata))
            statistic = nnx.BatchStat(jnp.zeros(shape, jnp.float32), **metadata)
            setattr(self, f"initial_{name}", statistic)

    @property
    def step(self) -> jax.Array:
        """The step in use, once a training batch has set it."""
        return self._quantizer.grid(self._initial, read_parameters(self))[0]

    def __call__(self, x: ArrayLike, *, deterministic: bool | None = None) -> jax.Array:
        """Rounds `x` to the grid.

        Args:
            x: A floating-point array.
            deterministic: Overrides the layer's.

        Returns:
            An array in the shape of `x`.
        """
        x = quantizer.cast_input(self, x)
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


def _shape_of_steps(
    check: Checks, axis: int | None, num_features: Any, block_size: int | None
) -> tuple[int, ...]:
    if block_size is None:
        return () if axis is None else (check.integer("num_features", num_features, 1),)
    if axis is not None and not is_sequence(num_features):
        check.refuse("num_features", "be the input's shape when block_size is given", num_features)
    shape = (
        () if axis is None else check.integers("num_features", num_features, len(num_features), 1)
    )
    return Sharing.parse(check, shape, axis, block_size).steps


class Quantized(nnx.Module):
    """What the quantised layers add to the float ones, which come after it among their bases."""

    _weights_name: ClassVar[str] = "kernel"
    # For a layer that was pickled without these.
    block_size: int | None = None
    init_method: Init = "lsq"

    def __init__(
        self,
        *args: Any,
        weight_bits: int,
        input_bits: int | None = None,
        per_channel: bool = True,
        block_size: int | None = None,
        init: Init = "auto",
        axis_name: Hashable | None = None,
        convention: Convention = "lsq",
        implementation: Implementation = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._quantize(
            weight_bits,
            input_bits,
            per_channel,
            block_size,
            init,
            axis_name,
            convention,
            implementation,
        )

    def _quantize(
        self,
        weight_bits: int,
        input_bits: int | None,
        per_channel: bool,
        block_size: int | None,
        init: Init,
        axis_name: Hashable | None,
        convention: Convention,
        implementation: Implementation,
    ) -> None:
        self.weight_bits, self.input_bits, self.per_channel = weight_bits, input_bits, per_channel
        self.block_size, self.init_method = block_size, init
        self.axis_name, self.convention, self.implementation = axis_name, convention, implementation
        shape = self._weights.shape[len(self._stacked_axes) :]
        options = quantizer.for_weights(self, shape, self._axes)
        if options["axis"] is not None:
            options["num_features"] = shape if options["block_size"] else shape[options["axis"]]
        self.weight_quantizer = LSQ(**options)
        self.input_quantizer: LSQ | None = nnx.data(
            None if input_bits is None else LSQ(**quantizer.for_inputs(self, self._example_rank))
        )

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
        return super(Quantized, self._stand_in()).__call__(inputs, *args, **kwargs)  # type: ignore[misc]


class QuantLinear(Quantized, nnx.Linear):
    """`nnx.Linear` with LSQ on its kernel and input. A float layer's state loads into it.

    Args:
        *args: Those of `nnx.Linear`.
        weight_bits: The bits of the kernel's codes, which are signed.
        input_bits: The bits of the input's codes, which are unsigned, with a zero point. None
            leaves the input as it is.
        per_channel: Whether the kernel has a step for each output channel.
        block_size: For a step in each block of so many input features, in each channel.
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
