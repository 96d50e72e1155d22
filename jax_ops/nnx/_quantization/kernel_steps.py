"""Whether a layer's steps were made for the weights that it has now."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.checks import Checks
from jax_ops._flax.quantizer import PACE, Quantizer, fit_kernel, rounding_error
from jax_ops._ops.lsq.grid import METHODS, Init
from jax_ops._ops.lsq.op import lsq
from jax_ops.nnx._layers.quantized import Quantized

# Steps fit if their error is within this factor of that of new ones, or of what training explains.
_MOST_EXCESS = 1.5
# Further shares of the weights' norm. An optimiser has moved them once since training last saw
# them, and the few weights of one step vary more than a whole kernel does.
_MARGIN, _MARGIN_AFTER_TRAINING, _MARGIN_OF_ONE_STEP = 0.01, 0.1, 0.2
# The parameter of a step for which `fit_rounding` chose the codes. It is all but 0, yet counts as
# learned. So `calibrate` does not discard the step unasked, and a checkpoint without it is refused.
FITTED = -(2.0**-20)


def is_fitted(layer: Quantized) -> bool:
    """Whether the kernel holds the rounded values of `fit_rounding`, and no training followed."""
    return bool((np.asarray(layer.weight_quantizer.log_scale[...]) == FITTED).any())


def check_fit(check: Checks, name: str, layer: Quantized, step: jax.Array) -> None:
    """Refuses steps that were set for other weights, in any member of a stack."""
    kernel, rank, own = layer._weights[...], layer._axes.rank, layer.weight_quantizer._quantizer

    def new_step(method: Init) -> jax.Array:
        return fit_kernel(kernel, dataclasses.replace(own, init_method=method), rank)["scale"]

    def errors(step: jax.Array) -> np.ndarray:
        whole, by_step = jax.device_get(_relative_errors(kernel, step, own, rank))
        # Training may give up a channel, so then only the whole kernel counts.
        return whole.ravel() if explained.any() else np.append(whole, by_step)

    explained = _error_from_training(layer)
    found = errors(step)
    margins = np.full(found.shape, _MARGIN_OF_ONE_STEP)
    margins[: explained.size] = _MARGIN_AFTER_TRAINING if explained.any() else _MARGIN
    explained_each = np.pad(explained, (0, found.size - explained.size))
    if (found <= _MOST_EXCESS * explained_each + margins).all():
        return
    best = errors(new_step(own.init_method))
    excess = found - (_MOST_EXCESS * np.maximum(best, explained_each) + margins)
    # `calibrate` may have been told another method.
    if (excess <= 0).all() or any(jnp.allclose(step, new_step(m), rtol=0.1) for m in METHODS):
        return
    worst = excess.argmax()
    is_learned = layer.weight_quantizer.log_scale[...].any()
    remedy = "`calibrate` with overwrite=True" if is_learned else "`calibrate`"
    check.refuse(
        name,
        f"have steps that fit its weights (after loading weights, run {remedy})",
        f"a rounding error of {found[worst]:.1%} where new steps give {best[worst]:.1%}",
    )


def _error_from_training(layer: Quantized) -> np.ndarray:
    """For each member of a stack. Training may learn to clip, since it minimises another loss."""
    steps = layer.weight_quantizer
    within = tuple(range(len(layer._stacked_axes), steps.fitted.ndim))
    noted = steps.trained_error[...].max(within)
    if noted.any():
        return np.ravel(noted).astype(np.float32)
    # Evaluation mode notes nothing. But weights move about as far as the steps' parameters do.
    distance = float(jnp.abs(steps.log_scale[...]).max())
    if not distance:
        return np.zeros(noted.size)
    size = float(jnp.abs(layer._weights[...]).astype(jnp.float32).mean())
    return np.full(noted.size, 2 * distance * max(PACE, 1 / max(size, 1e-30)))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _relative_errors(
    kernel: jax.Array, step: jax.Array, quantizer: Quantizer, rank: int
) -> tuple[jax.Array, jax.Array]:
    """That of the whole kernel, and that of each step's weights."""
    if kernel.ndim > rank:
        return jax.vmap(lambda *member: _relative_errors(*member, quantizer, rank))(kernel, step)
    kernel, sharing = kernel.astype(jnp.float32), quantizer.sharing_for(kernel)
    rounded = lsq(kernel, step, **quantizer.arguments)
    change, total = (
        sharing.group(jnp.square(own)).sum(sharing.shared_axes)
        for own in (rounded - kernel, kernel)
    )
    return rounding_error(kernel, rounded), jnp.sqrt(change / jnp.maximum(total, 1e-30))
