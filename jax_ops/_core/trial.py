"""What an op gives to `python -m jax_ops`, from the `self_check.py` in its folder."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Trial:
    name: str
    op: Callable[..., jax.Array]  # op(*parameters, *constants, implementation=...)
    parameters: Sequence[np.ndarray]
    constants: Sequence[Any] = ()
    # Of the largest value. Plain JAX's own float32 sums are the larger part of the difference.
    tolerance: float = 1e-4
