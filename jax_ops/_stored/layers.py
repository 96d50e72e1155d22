"""Completes layers that were pickled before they had today's attributes."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jax_ops._stored import checkpoints

Class = TypeVar("Class", bound=type)

# By class, each option that it has gained, with the value that acts as the layer did without it.
LATER_OPTIONS: dict[str, dict[str, Any]] = {
    "GroupNormSiLU": {"promote_dtype": None},
    "LSQ": {"promote_dtype": None, "block_size": None, "init_method": "lsq"},
    "OctreeBatchNorm": {"promote_dtype": None, "implementation": "auto"},
    "OctreeGroupNorm": {"promote_dtype": None},
    "PrRoIPool": {"aligned": False},
    "Quantized": {"block_size": None, "init_method": "lsq"},
    "ResBlock": {"promote_dtype": None, "time_embedding_norm": "default", "output_scale_factor": 1},
    "_Block": {"stride": 1},
    "_Convolution": {"promote_dtype": None},
}


def with_later_options(layer_class: Class) -> Class:
    """For NNX. As attributes of the class, they also serve a layer from a pickled `GraphDef`."""
    for name, value in LATER_OPTIONS[layer_class.__name__].items():
        setattr(layer_class, name, value)
    return layer_class


def upgrade_lsq(lsq: Any, old_scale: Any) -> None:
    """Gives an NNX `LSQ` of format 1, whose parameter was `scale`, the variables of format 2."""
    for name, variable in checkpoints.upgrade_variables(lsq.initial_scale, old_scale, "").items():
        setattr(lsq, name, variable)


def upgrade_kernels_lsq(lsq: Any, own_step: Callable[[], jax.Array]) -> None:
    """The rest of that for a kernel's `LSQ`. `own_step` gives the step that suits the kernel."""
    is_set, learned = lsq.fitted[...] > 0, lsq.log_scale[...]
    if (~is_set & (learned != 0)).any():
        # It was trained in evaluation, where its parameter was added to the kernel's own step.
        first = jnp.where(is_set, lsq.initial_scale[...], own_step())
        for name, value in checkpoints.upgrade_variables(first, learned, "").items():
            getattr(lsq, name).set_value(value)
    lsq.trained_error = checkpoints.unknown_error(lsq.fitted, lsq.log_scale)
