import numpy as np

from jax_ops import pack_weight, quantized_matmul
from jax_ops._core.trial import Trial


def trials(rng: np.random.Generator) -> list[Trial]:
    codes, steps = rng.integers(-8, 8, (1024, 2048)), rng.uniform(0.5, 1, (16, 2048))
    weight = pack_weight(codes, steps, bits=4, block_size=64)
    x = rng.standard_normal((4, 1024), np.float32)
    return [Trial("quantized_matmul", quantized_matmul, (x,), (weight,))]
