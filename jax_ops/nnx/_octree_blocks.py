"""The parts of ocnn's networks. `_torch_names` maps our attributes to its names."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_ops._checks import Implementation
from jax_ops._layers.common import PromoteDtype
from jax_ops._row_moves import gather
from jax_ops.nnx._octree import OctreeBatchNorm, OctreeConv, OctreeDeconv
from jax_ops.octree import Octree


def has_points(octree: Octree) -> jax.Array:
    """For each cloud, whether it has any point."""
    children = jnp.asarray(octree.children(octree.full_depth))
    return (children.reshape(octree.batch_size, 8**octree.full_depth) >= 0).any(1)


def counted_rows(octree: Octree, depth: int, nonempty: bool) -> Any:
    """The real rows, but for the nodes of the empty clouds that fill a short batch."""
    if depth > octree.full_depth:
        return octree.mask(depth, nonempty)
    return gather(has_points(octree), octree.batch_id(depth, nonempty))


class Normed(nnx.Module):
    """A convolution and its batch norm."""

    def __init__(self, layer: Any, norm: OctreeBatchNorm, torch_name: str) -> None:
        self.layer, self.norm, self._torch_name = layer, norm, torch_name

    @property
    def _torch_names(self) -> dict[str, str]:
        return {"layer": self._torch_name, "norm": "bn"}

    def __call__(self, x: ArrayLike, octree: Octree, depth: int) -> jax.Array:
        layer = self.layer
        step = 1 if layer.stride == 2 else 0
        after = depth + step if layer._transposed else depth - step
        return self.norm(layer(x, octree, depth), counted_rows(octree, after, layer.nonempty))


class NormedLinear(Normed):
    def __call__(self, x: ArrayLike, mask: ArrayLike) -> jax.Array:  # type: ignore[override]
        return self.norm(self.layer(x), mask)


@dataclasses.dataclass(frozen=True)
class Parts:
    """Makes layers with the options that a whole network shares."""

    nonempty: bool
    momentum: float
    epsilon: float
    axis_name: Hashable | None
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    precision: PrecisionLike
    implementation: Implementation
    promote_dtype: PromoteDtype | None
    rngs: nnx.Rngs

    def conv(
        self, first: int, last: int, size: int = 3, stride: int = 1, transposed: bool = False
    ) -> Normed:
        layer = (OctreeDeconv if transposed else OctreeConv)(
            first,
            last,
            size,
            stride,
            nonempty=self.nonempty,
            precision=self.precision,
            implementation=self.implementation,
            **self._of_every_layer,
        )
        return Normed(layer, self._norm(last), "deconv" if transposed else "conv")

    def linear(self, first: int, last: int, use_bias: bool = True) -> nnx.Linear:
        return nnx.Linear(
            first, last, use_bias=use_bias, precision=self.precision, **self._of_every_layer
        )

    def normed_linear(self, first: int, last: int, torch_name: str = "conv.linear") -> NormedLinear:
        return NormedLinear(self.linear(first, last, False), self._norm(last), torch_name)

    def _norm(self, width: int) -> OctreeBatchNorm:
        return OctreeBatchNorm(
            width,
            momentum=self.momentum,
            epsilon=self.epsilon,
            axis_name=self.axis_name,
            **self._of_every_layer,
        )

    @property
    def _of_every_layer(self) -> dict[str, Any]:
        options = {"dtype": self.dtype, "param_dtype": self.param_dtype, "rngs": self.rngs}
        # Flax's layers and ours have different defaults for it.
        return options | ({"promote_dtype": self.promote_dtype} if self.promote_dtype else {})


class BasicBlock(nnx.Module):
    _torch_names: ClassVar = {"first": "conv3x3a", "second": "conv3x3b", "shortcut": "conv1x1"}

    def __init__(self, first: int, last: int, parts: Parts) -> None:
        self.first, self.second = parts.conv(first, last), parts.conv(last, last)
        self.shortcut = nnx.data(parts.normed_linear(first, last) if first != last else None)

    def __call__(self, x: jax.Array, mask: ArrayLike, octree: Octree, depth: int) -> jax.Array:
        y = self.second(nnx.relu(self.first(x, octree, depth)), octree, depth)
        return nnx.relu(y + (x if self.shortcut is None else self.shortcut(x, mask)))


class Bottleneck(nnx.Module):
    _torch_names: ClassVar = {
        "narrow": "conv1x1a",
        "conv": "conv3x3",
        "widen": "conv1x1b",
        "shortcut": "conv1x1c",
    }

    def __init__(self, first: int, last: int, parts: Parts) -> None:
        self.narrow = parts.normed_linear(first, last // 4)
        self.conv = parts.conv(last // 4, last // 4)
        self.widen = parts.normed_linear(last // 4, last)
        self.shortcut = nnx.data(parts.normed_linear(first, last) if first != last else None)

    def __call__(self, x: jax.Array, mask: ArrayLike, octree: Octree, depth: int) -> jax.Array:
        y = self.widen(nnx.relu(self.conv(nnx.relu(self.narrow(x, mask)), octree, depth)), mask)
        return nnx.relu(y + (x if self.shortcut is None else self.shortcut(x, mask)))


class Stage(nnx.Module):
    """Residual blocks at one depth."""

    _torch_names: ClassVar = {"blocks": "resblks"}

    def __init__(self, block: Any, first: int, last: int, count: int, parts: Parts) -> None:
        widths: Sequence[int] = [first] + [last] * (count - 1)
        self.blocks = nnx.List([block(width, last, parts) for width in widths])
        self.nonempty = parts.nonempty

    def __call__(self, x: jax.Array, octree: Octree, depth: int) -> jax.Array:
        for block in self.blocks:
            x = block(x, counted_rows(octree, depth, self.nonempty), octree, depth)
        return x
