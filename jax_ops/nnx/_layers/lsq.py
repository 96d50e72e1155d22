"""LSQ as a layer."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.errors import TraceContextError
from jax.typing import ArrayLike, DTypeLike

from jax_ops._core.checks import Checks, Implementation, is_sequence
from jax_ops._core.refusal import is_known
from jax_ops._flax import quantizer
from jax_ops._flax.common import PromoteDtype
from jax_ops._flax.quantizer import Quantizer, Use, Variables
from jax_ops._ops.lsq.grid import Init, Sharing
from jax_ops._ops.lsq.op import Convention
from jax_ops._stored import layers as stored_layers
from jax_ops.nnx._layers.parameters import Metadata, read_parameters

_REMEDY = "Run `calibrate(model, batches)` first, or train after `model.train()`."


@dataclasses.dataclass(frozen=True)
class Label:
    """What errors call the values of an `LSQ`."""

    # It is not compared, so that layers which differ only in their paths can still be stacked.
    subject: str = dataclasses.field(compare=False)


@stored_layers.with_later_options
class LSQ(nnx.Module):
    """Quantises to `bits` with a learned step: `jax_ops.lsq` with its parameters.

    `calibrate`, or else the first training batch, sets the statistic `initial_scale`. The parameter
    `log_scale` starts at 0, and gives the step relative to that.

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
        deterministic: True in evaluation, where a step that is not set is an error. With None, a
            call counts as training if its gradient is taken.
        dtype: The dtype to which the input is cast. None leaves it.
        param_dtype: The dtype of the parameters.
        convention: Whose rounding and gradients: "lsq" (the papers), "megengine" or "torch".
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
        promote_dtype: Casts the input to `dtype`, as in Flax.
        rngs: Not used, since nothing starts at random.
        scale_metadata: Keywords for the step's variables, such as their sharding.
        zero_point_metadata: The same for the zero point's.

    Examples:
        >>> layer = jax_ops.nnx.LSQ(bits=2, init="minmax")
        >>> layer(jnp.array([0.1, -1.0, 0.4])).tolist(), float(layer.step)
        ([0.0, -1.0, 0.5], 0.5)
    """

    log_scale: nnx.Param[jax.Array]
    initial_scale: nnx.BatchStat[jax.Array]
    fitted: nnx.BatchStat[jax.Array]
    trained_error: nnx.BatchStat[jax.Array]  # Only that of a quantised layer's kernel has it.
    _label = Label("an LSQ")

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
        deterministic: bool | None = False,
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
        own = self._quantizer
        for name in (*own.parameter_names, *own.statistic_names):
            metadata = (zero_point_metadata if "zero_point" in name else scale_metadata) or {}
            if name in own.parameter_names:
                setattr(self, name, nnx.Param(jnp.zeros(shape, param_dtype), **metadata))
            else:
                setattr(self, name, nnx.BatchStat(jnp.zeros(shape, jnp.float32), **metadata))

    @property
    def step(self) -> jax.Array:
        """The step in use, once it is set."""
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
        mode = self.deterministic if deterministic is None else deterministic
        is_training: bool | jax.Array = not mode
        if mode is None:
            is_training = self._can_store() and _is_differentiated(x, self.log_scale[...])
        initial = self._observe(x, is_training)
        y = self._quantizer(x, initial, read_parameters(self))
        if is_training is not False:
            for name, value in self._quantizer.to_stored(initial).items():
                _store_if(is_training, getattr(self, name), value)
            if self._is_of_kernel:
                self._note_error(jnp.asarray(x), y)
        return y

    def reset(self) -> None:
        """Forgets the step, so that the next training batch sets it."""
        for _, variable in nnx.to_flat_state(nnx.state(self)):
            variable[...] = jnp.zeros_like(variable[...])

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic

    def __setattr__(self, name: str, value: Any) -> None:
        # `nnx.update` adds whatever a checkpoint has beyond the layer's variables.
        if name == "scale":
            raise ValueError(quantizer.OLD_CHECKPOINT)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        old_scale = state.get("scale")
        super().__setstate__({name: value for name, value in state.items() if name != "scale"})
        if old_scale is not None:
            stored_layers.upgrade_lsq(self, old_scale)

    def _take_kernel(self) -> None:
        """Every element of the new statistic holds one number. It is shaped as the others are."""
        self.trained_error = nnx.BatchStat(jnp.zeros_like(self.fitted[...]))

    def _can_store(self) -> bool:
        """False within a transformation that has closed over the layer."""
        try:
            self.fitted[...] = self.fitted[...]
        except TraceContextError:
            return False
        return True

    def _note_error(self, kernel: jax.Array, rounded: jax.Array) -> None:
        """Training may learn to clip a kernel. An export tells that from new weights by this."""
        shards = quantizer.axes_sharing(kernel, self.trained_error[...])
        error = quantizer.rounding_error(kernel, rounded, shards)
        _store_if(_is_differentiated(kernel, self.log_scale[...]), self.trained_error, error)

    def _observe(self, x: ArrayLike, is_training: bool | jax.Array) -> Variables:
        use = Use(is_training, self._label.subject, _REMEDY)
        return self._quantizer.observe(x, self._stored, read_parameters(self), use)

    @property
    def _is_of_kernel(self) -> bool:
        return "trained_error" in vars(self)

    @property
    def _quantizer(self) -> Quantizer:
        return Quantizer.of(self)

    @property
    def _stored(self) -> Variables:
        if "scale" in vars(self):  # As from an old checkpoint that came with its `GraphDef`.
            raise ValueError(quantizer.OLD_CHECKPOINT)
        return {name: getattr(self, name)[...] for name in self._quantizer.statistic_names}

    @property
    def _initial(self) -> Variables:
        return self._quantizer.from_stored(self._stored)


def _store_if(
    wanted: bool | jax.Array, variable: nnx.Variable[jax.Array], value: jax.Array
) -> None:
    variable[...] = jnp.where(wanted, value.astype(variable.dtype), variable[...])


def _is_differentiated(*arrays: ArrayLike) -> bool | jax.Array:
    """It may be an array, since a gradient can be taken of a function that is already traced."""
    flag = jax.lax.stop_gradient(_one_if_differentiated(*arrays)) > 0
    return bool(flag) if is_known(flag) else flag


@jax.custom_jvp
def _one_if_differentiated(*arrays: ArrayLike) -> jax.Array:
    return jnp.float32(0)


_one_if_differentiated.defjvp(lambda primals, tangents: (jnp.float32(1), jnp.float32(0)))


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
