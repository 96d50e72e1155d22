import functools

import numpy as np

import jax_ops
from jax_ops._core.trial import Trial


def trials(rng: np.random.Generator) -> list[Trial]:
    shapes = (4, 28, 28, 32), (3, 3, 32, 64), (64,)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    return [Trial("conv", functools.partial(jax_ops.conv, strides=2), arrays)]
