"""Opens the checkpoints of earlier releases."""

from typing import Any

from jax_ops._stored import checkpoints


def upgrade_state(state: Any) -> Any:
    """A checkpoint of an earlier release in today's format, with the same outputs.

    One that is in that format already stays as it is. An optimiser's state under `opt_state` is
    carried over too, but its moments of the steps start again from 0.

    Args:
        state: An `nnx.State`, or nested dicts such as Orbax restores without a target. It must hold
            the batch statistics beside the parameters.

    Returns:
        A copy of the same kind.

    Examples:
        >>> old = {"initial_scale": jnp.float32(0.5), "scale": jnp.float32(-0.25)}
        >>> layer = jax_ops.nnx.LSQ(bits=4)
        >>> nnx.update(layer, jax_ops.nnx.upgrade_state(old))
        >>> float(layer.step)
        0.25
    """
    return checkpoints.upgraded(state, notes_errors=True)
