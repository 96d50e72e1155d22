"""Max pooling of images, with the values and the gradient of `lax.reduce_window`."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_ops._core import ffi
from jax_ops._core.checks import Checks
from jax_ops._ops.conv.window import Window


@dataclasses.dataclass(frozen=True)
class Options(ffi.Options):
    window: Window

    def attributes(self) -> dict[str, int | float]:
        return self.window.attributes()


@ffi.jit_op(keeps_sharding_of="the batch")
def max_pool(x: jax.Array, options: Options) -> jax.Array:
    """Of NHWC images. The arguments are not checked."""
    Checks("max_pool").static("x, apart from its batch,", x.shape[1:])
    return _plain(x, options)[0] if options.implementation == "xla" else _native(x, options)


def _plain(x: jax.Array, options: Options) -> tuple[jax.Array]:
    window = options.window
    taps, strides = ((1, *sides, 1) for sides in (window.taps, window.strides))
    padding = (0, 0), *window.padding, (0, 0)
    return (
        jax.lax.reduce_window(x, np.array(-np.inf, x.dtype), jax.lax.max, taps, strides, padding),
    )


def _plain_backward(x: jax.Array, dy: jax.Array, options: Options) -> tuple[jax.Array]:
    return jax.vjp(lambda x: _plain(x, options)[0], x)[1](dy)


def _pooled_type(x: Any, options: Options) -> list[tuple[tuple[int, ...], Any]]:
    return [((x.shape[0], *options.window.output_size(x.shape[1:3]), x.shape[3]), x.dtype)]


_forward = ffi.Kernel.on_the_cpu("window_max_forward", _plain, _pooled_type)
_backward = ffi.Kernel.on_the_cpu(
    "window_max_backward", _plain_backward, lambda x, *_: [(x.shape, x.dtype)]
)

_native = ffi.differentiable(
    lambda x, options: (_forward(x, options=options, split=1)[0], x),
    lambda options, x, dy: tuple(_backward(x, dy, options=options, split=1)),
)
