import jax
import numpy as np

from jax_ops import _batch_norm
from jax_ops._checks import Implementation
from jax_ops._self_check import Trial


def _op(*arrays: jax.Array, implementation: Implementation = "auto") -> jax.Array:
    x, scale, bias, residual, mask = arrays
    # Without the ReLU, at whose corner two right results may have different gradients.
    options = _batch_norm.Options(implementation, None, relu=False, has_residual=True)
    return _batch_norm.batch_norm(x, mask, scale, bias, residual, None, 1e-5, options=options)[0]


def trial(rng: np.random.Generator) -> Trial:
    shapes = (20_000, 32), (32,), (32,), (20_000, 32)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    return Trial("batch_norm", _op, arrays, [np.arange(20_000) < 17_000])
