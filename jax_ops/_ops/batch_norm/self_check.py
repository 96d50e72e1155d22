import jax
import numpy as np

from jax_ops._core.checks import Implementation
from jax_ops._core.trial import Trial
from jax_ops._ops.batch_norm import op as batch_norm_op


def _op(*arrays: jax.Array, implementation: Implementation = "auto") -> jax.Array:
    x, scale, bias, residual, mask = arrays
    # Without the ReLU, at whose corner two right results may have different gradients.
    options = batch_norm_op.Options(implementation, None, relu=False, has_residual=True)
    return batch_norm_op.batch_norm(x, mask, scale, bias, residual, None, 1e-5, options=options)[0]


def trials(rng: np.random.Generator) -> list[Trial]:
    shapes = (20_000, 32), (32,), (32,), (20_000, 32)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    return [Trial("batch_norm", _op, arrays, [np.arange(20_000) < 17_000])]
