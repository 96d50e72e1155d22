"""The integer form of each layer that `quantize_model` knows.

Each lets Flax's own layer do the work, in a shallow copy. Where it can, it gives that copy the
packed product as a hook, and otherwise the unpacked kernel.
"""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jax_ops._core.checks import FLOAT_DTYPES
from jax_ops.nnx._layers import convolutions
from jax_ops.nnx._layers.lsq import LSQ
from jax_ops.nnx._layers.octree import OctreeConv, OctreeDeconv
from jax_ops.nnx._layers.parameters import Parameters
from jax_ops.nnx._quantization import paths
from jax_ops.nnx._quantization.integer.kernels import PackedKernel
from jax_ops.nnx._quantization.kinds import without_padding
from jax_ops.octree import Octree


def _refuse_kernel(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "An integer layer has no float kernel to read or write, and its rounded one would change "
        "the model's results. Call the layer instead, or `attend` for a tied embedding, or give "
        "the layer to `quantize_model` in skip."
    )


class _AbsentKernel:
    """It has the kernel's shape and dtype, and refuses to give or take values."""

    def __init__(self, packed: PackedKernel) -> None:
        self.shape, self.dtype = (*packed.stack, *packed.form.shape), np.dtype(packed.form.dtype)
        self.ndim = len(self.shape)

    value = T = property(_refuse_kernel, _refuse_kernel)
    get_value = set_value = astype = reshape = __getitem__ = __setitem__ = _refuse_kernel
    __array__ = __jax_array__ = __matmul__ = __rmatmul__ = _refuse_kernel


class Integer(nnx.Module):
    """What the integer layers add to the float ones, which come after it among their bases."""

    _weights_name: ClassVar[str] = "kernel"
    # The layer's hooks with their defaults. A user's own hook expects the whole kernel.
    _usual_hooks: ClassVar[dict[str, Any]] = {}
    packed: PackedKernel
    input_quantizer: LSQ | None

    def __getattr__(self, name: str) -> Any:
        if name != self._weights_name:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return _AbsentKernel(self.packed)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == self._weights_name:
            _refuse_kernel()
        super().__setattr__(name, value)

    @property
    def _runs_packed(self) -> bool:
        usual = (getattr(self, name) is hook for name, hook in self._usual_hooks.items())
        return self.packed.runs_packed and all(usual)

    def _quantize_input(self, inputs: Any) -> Any:
        return inputs if self.input_quantizer is None else self.input_quantizer(inputs)

    def _float_layer(self, kernel: Any, **hooks: Any) -> Any:
        layer = copy.copy(self)
        paths.change_class(layer, type(self).__bases__[-1])
        vars(layer).update({self._weights_name: nnx.Param(kernel), **hooks})
        return layer

    def _with_hook(self, name: str, hook: Callable[..., jax.Array]) -> Any:
        """The hook gets a kernel of one element, which tells it only the promoted dtype."""
        if not self._runs_packed:
            return self._float_layer(self.packed.unpack())
        form = self.packed.form
        return self._float_layer(np.zeros((1,) * len(form.shape), form.dtype), **{name: hook})

    def _stand_in(self) -> Any:
        return self._float_layer(self.packed.unpack())

    def _multiply(self, x: jax.Array, options: dict[str, Any]) -> jax.Array:
        """`options` are those that `jnp.dot` takes."""
        dtype = options.get("preferred_element_type") or x.dtype
        wider = x.dtype if np.dtype(dtype).itemsize <= x.dtype.itemsize else dtype
        return self.packed.multiply(x.astype(wider)).astype(dtype)

    def _suits(self, x: jax.Array) -> bool:
        return x.dtype in FLOAT_DTYPES and self.packed.form.takes(x)

    def __call__(self, inputs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        call = convolutions.natively(self, self._stand_in())
        return call(self._quantize_input(inputs), *args, **kwargs)


def _placed(y: jax.Array, sharding: Any) -> jax.Array:
    return y if sharding is None else jax.reshard(y, sharding)


class _Dense(Integer):
    _usual_hooks: ClassVar = {"dot_general": jax.lax.dot_general, "promote_dtype": promote_dtype}

    def _stand_in(self) -> Any:
        return self._with_hook("dot_general", self._dot_general)

    def _dot_general(self, x: jax.Array, kernel: Any, axes: Any, **options: Any) -> jax.Array:
        (of_x, of_kernel), (batch, _) = axes
        inputs = self.packed.form.inputs
        if not batch and sorted(of_kernel) == sorted(inputs):
            sources = [of_x[of_kernel.index(axis)] for axis in inputs]
            if self._suits(moved := jnp.moveaxis(x, sources, range(-len(inputs), 0))):
                return _placed(self._multiply(moved, options), options.get("out_sharding"))
        return jax.lax.dot_general(x, self.packed.unpack().astype(kernel.dtype), axes, **options)


class IntegerLinear(_Dense, nnx.Linear):
    pass


class IntegerLinearGeneral(_Dense, nnx.LinearGeneral):
    _usual_hooks: ClassVar = {
        "dot_general": None,
        "dot_general_cls": None,
        "promote_dtype": promote_dtype,
    }


class IntegerEinsum(Integer, nnx.Einsum):
    _usual_hooks: ClassVar = {"einsum_op": jnp.einsum, "promote_dtype": promote_dtype}

    def _stand_in(self) -> Any:
        return self._with_hook("einsum_op", self._einsum)

    def _einsum(self, equation: str, x: jax.Array, kernel: Any, **options: Any) -> jax.Array:
        (of_x, of_kernel, result), form = equation.replace("->", ",").split(","), self.packed.form
        if len(set(of_kernel) - {"."}) == len(of_kernel) == len(form.shape):
            inputs, outputs = (
                "".join(of_kernel[a] for a in own) for own in (form.inputs, form.outputs)
            )
            sums_inputs = all(name in of_x and name not in result for name in inputs)
            if sums_inputs and all(name in result and name not in of_x for name in outputs):
                rows = "".join(name for name in result if name not in outputs)
                if self._suits(moved := jnp.einsum(f"{of_x}->{rows}{inputs}", x)):
                    y = jnp.einsum(f"{rows}{outputs}->{result}", self._multiply(moved, options))
                    return _placed(y, options.get("out_sharding"))
        return jnp.einsum(equation, x, self.packed.unpack().astype(kernel.dtype), **options)


class IntegerEmbed(Integer, nnx.Embed):
    _weights_name: ClassVar[str] = "embedding"
    _usual_hooks: ClassVar = {"promote_dtype": promote_dtype}

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:  # type: ignore[override]
        has_indices = jnp.issubdtype(inputs.dtype, jnp.integer) and self.num_embeddings > 1
        if not (self._runs_packed and has_indices):
            return _placed(self._stand_in()(inputs), out_sharding)
        (rows,) = promote_dtype((self.packed.take_columns(inputs),), dtype=self.dtype)
        return _placed(rows, out_sharding)

    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        query, like_kernel = self._quantize_input(query), np.zeros((), self.packed.form.dtype)
        promoted, _ = promote_dtype((query, like_kernel), dtype=self.dtype)
        if not (self._runs_packed and self._suits(promoted)):
            return self._stand_in().attend(query, out_sharding=out_sharding)
        return _placed(self.packed.multiply(promoted), out_sharding)


class IntegerConv(Integer, nnx.Conv):
    pass


class IntegerConvTranspose(Integer, nnx.ConvTranspose):
    pass


class _OnOctree(Integer):
    def __call__(self, x: Any, octree: Octree, depth: int) -> jax.Array:  # type: ignore[override]
        if self.input_quantizer is not None:
            x = without_padding(self, x, octree, depth)
        return super().__call__(x, octree, depth)


class IntegerOctreeConv(_OnOctree, OctreeConv):
    pass


class IntegerOctreeDeconv(_OnOctree, OctreeDeconv):
    pass


class IntegerBlockLayer(Integer, Parameters):
    def read(self) -> dict[str, jax.Array]:
        return self._stand_in().read()

    @property
    def input_hook(self) -> Callable[[jax.Array], jax.Array] | None:
        return self.input_quantizer


_CLASSES: list[type[Integer]] = [
    IntegerLinear,
    IntegerLinearGeneral,
    IntegerEinsum,
    IntegerEmbed,
    IntegerConv,
    IntegerConvTranspose,
    IntegerOctreeConv,
    IntegerOctreeDeconv,
    IntegerBlockLayer,
]
# By the float layer's class.
INTEGER_FORMS = {integer.__bases__[-1]: integer for integer in _CLASSES}
