"""The steps that suit a kernel, and whether a layer's own do."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._checks import Checks
from jax_ops._layers.quantizer import Quantizer, Variables, rounding_error
from jax_ops._lsq import lsq
from jax_ops._lsq_grid import METHODS, Init
from jax_ops.nnx._quantized import Quantized

# Steps fit if their error is within this factor of that of new ones, or of their own in training.
_MOST_EXCESS = 1.5
# Further shares of the kernel's norm. An optimiser has moved it once since training last saw it.
_MARGIN, _MARGIN_AFTER_TRAINING = 0.01, 0.1


@functools.partial(jax.jit, static_argnums=(1, 2))
def fit_kernel(kernel: jax.Array, quantizer: Quantizer, rank: int) -> Variables:
    fit: Callable[[jax.Array], Variables] = quantizer.statistics
    for _ in range(kernel.ndim - rank):
        fit = jax.vmap(fit)
    return fit(kernel)


def check_fit(check: Checks, name: str, layer: Quantized, step: jax.Array) -> None:
    """Refuses steps that were set for other weights, in any member of a stack."""
    kernel, rank, steps = layer._weights[...], layer._axes.rank, layer.weight_quantizer
    own, noted = steps._quantizer, steps.trained_error[...].astype(jnp.float32)
    trained_error = np.asarray(noted.max(tuple(range(kernel.ndim - rank, noted.ndim))))
    is_learned = bool(steps.log_scale[...].any())
    if is_learned and not trained_error.any():
        return  # It was trained in evaluation mode or in format 1, and may have learned to clip.

    def new_step(method: Init) -> jax.Array:
        return fit_kernel(kernel, dataclasses.replace(own, init_method=method), rank)["scale"]

    error = np.asarray(_relative_error(kernel, step, own, rank))
    margin = _MARGIN_AFTER_TRAINING if trained_error.any() else _MARGIN
    if (error <= _MOST_EXCESS * trained_error + margin).all():
        return
    best = np.asarray(_relative_error(kernel, new_step(own.init_method), own, rank))
    excess = error - (_MOST_EXCESS * np.maximum(best, trained_error) + margin)
    # `calibrate` may have been told another method.
    if (excess <= 0).all() or any(jnp.allclose(step, new_step(m), rtol=0.1) for m in METHODS):
        return
    worst = np.unravel_index(excess.argmax(), excess.shape)
    remedy = "`calibrate` with overwrite=True" if is_learned else "`calibrate`"
    check.refuse(
        name,
        f"have steps that fit its weights (after loading weights, run {remedy})",
        f"a rounding error of {error[worst]:.1%} where new steps give {best[worst]:.1%}",
    )


@functools.partial(jax.jit, static_argnums=(2, 3))
def _relative_error(
    kernel: jax.Array, step: jax.Array, quantizer: Quantizer, rank: int
) -> jax.Array:
    if kernel.ndim > rank:
        return jax.vmap(lambda *member: _relative_error(*member, quantizer, rank))(kernel, step)
    return rounding_error(kernel, lsq(kernel, step, **quantizer.arguments))
