"""Dropout as a layer."""

from collections.abc import Sequence

import jax
from flax import nnx
from jax.typing import ArrayLike

from jax_ops._core.checks import Checks, Implementation
from jax_ops._flax import common
from jax_ops._ops.dropout.op import MODES, Mode


class Dropout(nnx.Dropout):
    """Sets random elements to zero: Flax's `Dropout` on `jax_ops.dropout`.

    It uses the same keys as Flax's, draws other masks, and saves none for the gradient.

    Args:
        rate: The probability of dropping, in [0, 1].
        broadcast_dims: The axes along which the mask is constant.
        deterministic: True in evaluation, where nothing is dropped. None leaves it to the call.
        rng_collection: The name of the stream of keys.
        rngs: The keys, unless the call gives them.
        mode: "upscale_in_train" divides kept elements by `1 - rate`. "downscale_in_infer"
            leaves them, and multiplies by `1 - rate` in evaluation.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Examples:
        >>> layer = jax_ops.nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        >>> sorted(set(layer(jnp.ones(100)).tolist()))
        [0.0, 2.0]
    """

    def __init__(
        self,
        rate: float,
        *,
        broadcast_dims: Sequence[int] = (),
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        mode: Mode = "upscale_in_train",
        implementation: Implementation = "auto",
    ) -> None:
        super().__init__(
            rate,
            broadcast_dims=tuple(broadcast_dims),
            deterministic=deterministic,
            rng_collection=rng_collection,
            rngs=rngs,
        )
        self.mode: Mode = Checks("Dropout").choice("mode", mode, MODES)
        self.implementation = implementation

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | jax.Array | None = None,
    ) -> jax.Array:
        """Drops elements, in training.

        Args:
            inputs: A floating-point array of any shape.
            deterministic: Overrides the layer's.
            rngs: Keys, or one key, in place of the layer's.

        Returns:
            An array in the shape of `inputs`.
        """
        deterministic = self._is_deterministic(deterministic)
        return common.drop(self, inputs, deterministic, lambda: self._next_key(rngs))

    def _is_deterministic(self, given: bool | None) -> bool:
        deterministic = self.deterministic if given is None else given
        if deterministic is None:
            Checks("Dropout").refuse("deterministic", "be given to the layer or to the call", None)
        return deterministic

    def _next_key(self, given: nnx.Rngs | nnx.RngStream | jax.Array | None) -> jax.Array:
        source = self.rngs if given is None else given
        if source is None:
            Checks("Dropout").refuse(
                "rngs", "be given to the layer or to the call in training", None
            )
        stream = source[self.rng_collection] if isinstance(source, nnx.Rngs) else source
        return stream() if isinstance(stream, nnx.RngStream) else stream
