"""Opens the checkpoints of earlier releases."""

from typing import Any

from jax_ops._stored import checkpoints


def upgrade_state(state: Any) -> Any:
    """A checkpoint of an earlier release in today's format, with the same outputs.

    One that is in that format already stays as it is. An optimiser's state under `opt_state` is
    carried over too, but its moments of the steps start again from 0.

    Args:
        state: Nested dicts that hold "params" and "batch_stats", such as a model's variables or
            what `flax.serialization.msgpack_restore` gives for a `TrainState`.

    Returns:
        A copy of the same kind.
    """
    return checkpoints.upgraded(state, notes_errors=False)
