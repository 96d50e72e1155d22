"""ocnn's residual blocks. `_torch_names` has its names for the parts."""

from collections.abc import Callable
from typing import Any, ClassVar, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jax_ops._core.checks import Checks
from jax_ops._stored import layers as stored_layers
from jax_ops.nnx._layers.octree import OctreeConv
from jax_ops.nnx._ocnn.ends import pool
from jax_ops.nnx._ocnn.normed import OctreeConvBn, OctreeConvGn, OctreeLinearBn, OctreeLinearGn
from jax_ops.nnx._ocnn.parts import Options, check_options, counted_rows
from jax_ops.octree import Octree
from jax_ops.octree._ops.features import parse_features


@stored_layers.with_later_options
class _Block(nnx.Module):
    """What the blocks share: the checks of their arguments, and the pooling of stride 2."""

    def __init__(self, out_features: int, stride: int, bottleneck: int, options: Options) -> None:
        check = Checks(type(self).__name__)
        check_options(self, options)
        self.stride = check.integer("stride", stride, 1, 2)
        check.integer("bottleneck", bottleneck, 1, check.integer("out_features", out_features, 1))

    def __call__(self, x: ArrayLike, octree: Octree, depth: int) -> jax.Array:
        """Applies the block.

        Args:
            x: `(octree.num_rows(depth, nonempty), in_features)`.
            octree: From `build_octree`.
            depth: The depth of `x`. It is static under `jit`.

        Returns:
            `(rows, out_features)` at `depth`, or with stride 2 at `depth - 1`.
        """
        check, nonempty = Checks(type(self).__name__), self._convolution.nonempty
        change_of_depth = -1 if self.stride == 2 else 0
        x, _ = parse_features(check, x, octree, depth, nonempty, change_of_depth)
        if self.stride == 2:
            x = pool(self._convolution, jnp.asarray(x), octree, depth)
        return self._run(jnp.asarray(x), octree, depth + change_of_depth)

    @property
    def _convolution(self) -> OctreeConv:
        """One of its convolutions, whose `nonempty` and `implementation` are the whole block's."""
        raise NotImplementedError

    def _run(self, x: jax.Array, octree: Octree, depth: int) -> jax.Array:
        raise NotImplementedError


class OctreeResBlock(_Block):
    """ocnn's bottleneck block: a linear layer, a 3x3x3 convolution and a linear layer.

    Each has a batch norm. The input is added, through a linear layer if the widths differ.

    Args:
        in_features: The channels of the input.
        out_features: The channels of the result.
        stride: 1, or 2 to max-pool first.
        bottleneck: The convolution has `out_features // bottleneck` channels.
        **options: As for `OctreeConvBn`.
    """

    _torch_names: ClassVar = {
        "narrow": "conv1x1a",
        "conv": "conv3x3",
        "widen": "conv1x1b",
        "shortcut": "conv1x1c",
    }

    def __init__(
        self,
        in_features: int,
        out_features: int,
        stride: int = 1,
        bottleneck: int = 4,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(out_features, stride, bottleneck, options)
        inner = out_features // bottleneck
        self.narrow = OctreeLinearBn(in_features, inner, **options)
        self.conv = OctreeConvBn(inner, inner, **options)
        self.widen = OctreeLinearBn(inner, out_features, **options)
        self.shortcut = _shortcut(OctreeLinearBn, in_features, out_features, **options)

    @property
    def _convolution(self) -> OctreeConv:
        return self.conv.layer

    def _run(self, x: jax.Array, octree: Octree, depth: int) -> jax.Array:
        mask = counted_rows(octree, depth, self._convolution.nonempty)
        y = self.conv(self.narrow(x, mask, relu=True), octree, depth, relu=True)
        residual = x if self.shortcut is None else self.shortcut(x, mask)
        return self.widen(y, mask, residual=residual, relu=True)


class _TwoConvolutions(_Block):
    _torch_names: ClassVar = {"first": "conv3x3a", "second": "conv3x3b", "shortcut": "conv1x1"}
    first: Any

    @property
    def _convolution(self) -> OctreeConv:
        return self.first.layer


class OctreeResBlock2(_TwoConvolutions):
    """ocnn's basic block: two 3x3x3 convolutions, each with a batch norm.

    The input is added, through a linear layer if the widths differ.

    Args:
        in_features: The channels of the input.
        out_features: The channels of the result.
        stride: 1, or 2 to max-pool first.
        bottleneck: The first convolution gives `out_features // bottleneck` channels.
        **options: As for `OctreeConvBn`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        stride: int = 1,
        bottleneck: int = 1,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(out_features, stride, bottleneck, options)
        inner = out_features // bottleneck
        self.first = OctreeConvBn(in_features, inner, **options)
        self.second = OctreeConvBn(inner, out_features, **options)
        self.shortcut = _shortcut(OctreeLinearBn, in_features, out_features, **options)

    def _run(self, x: jax.Array, octree: Octree, depth: int) -> jax.Array:
        y = self.first(x, octree, depth, relu=True)
        if self.shortcut is not None:
            x = self.shortcut(x, counted_rows(octree, depth, self._convolution.nonempty))
        return self.second(y, octree, depth, residual=x, relu=True)


class OctreeResBlockGn(_TwoConvolutions):
    """`OctreeResBlock2` with group norms, as in ocnn.

    Args:
        in_features: The channels of the input.
        out_features: The channels of the result.
        stride: 1, or 2 to max-pool first.
        bottleneck: The first convolution gives `out_features // bottleneck` channels.
        num_groups: As in ocnn, it is lowered until each group has four channels.
        **options: As for `OctreeConvBn`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        stride: int = 1,
        bottleneck: int = 4,
        *,
        num_groups: int = 32,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(out_features, stride, bottleneck, options)
        inner = out_features // bottleneck
        self.first = OctreeConvGn(in_features, inner, num_groups, **options)
        self.second = OctreeConvGn(inner, out_features, num_groups, **options)
        self.shortcut = _shortcut(OctreeLinearGn, in_features, out_features, num_groups, **options)

    def _run(self, x: jax.Array, octree: Octree, depth: int) -> jax.Array:
        y = self.second(self.first(x, octree, depth, relu=True), octree, depth)
        residual = x if self.shortcut is None else self.shortcut(x, octree, depth)
        mask = octree.mask(depth, self._convolution.nonempty)
        return jnp.where(mask[:, None], nnx.relu(y + residual), 0)


def _shortcut(layer: Callable[..., Any], first: int, last: int, *rest: Any, **options: Any) -> Any:
    return nnx.data(None if first == last else layer(first, last, *rest, **options))


class OctreeResBlocks(nnx.Module):
    """Residual blocks at one depth, in the list `blocks`.

    Args:
        in_features: The channels of the input.
        out_features: The channels of each block's result.
        count: The number of blocks.
        bottleneck: Of each block. As in ocnn, it is 4 for every kind of block unless given.
        block: `OctreeResBlock`, `OctreeResBlock2` or `OctreeResBlockGn`.
        **options: As for `OctreeConvBn`.
    """

    _torch_names: ClassVar = {"blocks": "resblks"}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        count: int,
        bottleneck: int = 4,
        *,
        block: Callable[..., nnx.Module] = OctreeResBlock,
        **options: Unpack[Options],
    ) -> None:
        count = Checks("OctreeResBlocks").integer("count", count, 1)
        widths = [in_features] + [out_features] * (count - 1)
        self.blocks: Any = nnx.List(
            [block(width, out_features, 1, bottleneck, **options) for width in widths]
        )

    def __call__(self, x: ArrayLike, octree: Octree, depth: int) -> jax.Array:
        """Applies the blocks in turn.

        Args:
            x: `(octree.num_rows(depth, nonempty), in_features)`.
            octree: From `build_octree`.
            depth: The depth of `x`. It is static under `jit`.
        """
        for block in self.blocks:
            x = block(x, octree, depth)
        return jnp.asarray(x)
