"""What takes the place of a model's modules once nothing is left for them to learn."""

from typing import Any

import jax
from flax import nnx
from jax.typing import ArrayLike

from jax_ops._flax import quantizer
from jax_ops.nnx._layers.lsq import LSQ
from jax_ops.nnx._layers.parameters import read_parameters
from jax_ops.nnx._quantization import paths


class SettledLSQ(LSQ):
    """Its steps are set. The code that would set them takes most of a model's time to compile."""

    def __call__(self, x: ArrayLike, *, deterministic: bool | None = None) -> jax.Array:
        own = self._quantizer
        x = own.check_input(quantizer.cast_input(self, x), self.fitted.shape)
        return own(x, self._initial, read_parameters(self))


def settle_if_set(lsq: LSQ) -> None:
    if type(lsq) is LSQ and lsq._quantizer.is_set(lsq._initial).all():
        paths.change_class(lsq, SettledLSQ)


class FrozenWrapper(nnx.Module):
    """A `WeightNorm` or `SpectralNorm` whose layer already holds the normalised weights."""

    layer_instance: Any

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return self.layer_instance(x, *args, **kwargs)


class FrozenSpectralNorm(FrozenWrapper):
    def __call__(self, x: Any, update_stats: bool | None = None) -> Any:  # type: ignore[override]
        return self.layer_instance(x)


_FROZEN: dict[type, type] = {nnx.WeightNorm: FrozenWrapper, nnx.SpectralNorm: FrozenSpectralNorm}


def freeze_wrappers(model: nnx.Module) -> None:
    """For a model from `with_kernels_as_used`. The wrappers' own variables are dropped."""
    for module in paths.modules(model).values():
        if type(module) in _FROZEN:
            for name in {"scales", "batch_stats"} & vars(module).keys():
                delattr(module, name)
            paths.change_class(module, _FROZEN[type(module)])
