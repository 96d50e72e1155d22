"""ocnn's networks without residual blocks: LeNet and SegNet."""

import itertools
from typing import ClassVar, Unpack

import jax
from flax import nnx
from jax.typing import ArrayLike

from jax_ops._core.checks import Checks
from jax_ops.nnx._layers.dropout import Dropout
from jax_ops.nnx._ocnn import ends
from jax_ops.nnx._ocnn.normed import OctreeConvBn, OctreeLinearBn, linear_for_clouds
from jax_ops.nnx._ocnn.parts import Options, Parts, has_points
from jax_ops.octree import Octree, max_unpool, to_voxels
from jax_ops.octree._ops.interpolate import METHODS, Method

_LENET_LAST_DEPTH = 2


def _convolutions(widths: list[int], options: Options) -> nnx.List[OctreeConvBn]:
    return nnx.List([OctreeConvBn(*pair, **options) for pair in itertools.pairwise(widths)])


class OctreeLeNet(nnx.Module):
    """ocnn's `LeNet`, which classifies clouds.

    Each stage is a convolution and max pooling. Two linear layers take the 4x4x4 grid of depth 2.

    Args:
        in_features: The channels of the input.
        out_features: The number of classes.
        stages: The input's depth, less 2.
        dropout: The rate before each linear layer.
        **options: As for `OctreeConvBn`.
    """

    _torch_names: ClassVar = {"hidden": "header.1", "head": "header.3"}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        stages: int,
        *,
        dropout: float = 0.5,
        **options: Unpack[Options],
    ) -> None:
        parts = Parts.of(self, options)
        widths = ends.doubling_widths(Checks("OctreeLeNet"), stages, 64)
        self.nonempty, self.implementation = parts.nonempty, parts.implementation
        self.convs = _convolutions([in_features, *widths], options)
        self.hidden = linear_for_clouds(8**_LENET_LAST_DEPTH * widths[-1], 128, options)
        self.dropout = Dropout(dropout, implementation=parts.implementation, rngs=parts.rngs)
        self.head = parts.linear(128, out_features)

    def __call__(self, x: ArrayLike, octree: Octree, depth: int) -> jax.Array:
        """Scores each cloud.

        Args:
            x: `(octree.num_rows(depth, nonempty), in_features)`.
            octree: From `build_octree`.
            depth: The depth of `x`, which is `stages + 2`. It is static under `jit`.

        Returns:
            `(octree.batch_size, out_features)`.
        """
        ends.check_pooling(self, octree, depth, len(self.convs))
        if depth != (wanted := len(self.convs) + _LENET_LAST_DEPTH):
            Checks("OctreeLeNet").refuse("depth", f"be stages + 2 = {wanted}", depth)
        for level, conv in zip(itertools.count(depth, -1), self.convs):
            x = ends.pool(self, conv(x, octree, level, relu=True), octree, level)
        grid = to_voxels(x, octree, _LENET_LAST_DEPTH, nonempty=self.nonempty)
        y = self.hidden(self.dropout(jax.lax.collapse(grid, 1)), has_points(octree), relu=True)
        return self.head(self.dropout(y))


class OctreeSegNet(nnx.Module):
    """ocnn's `SegNet`, which labels nodes or points.

    Convolutions and max pooling go down through the depths. On the way up, each value returns to
    the child that it came from.

    Args:
        in_features: The channels of the input.
        out_features: The number of classes.
        stages: How often it pools.
        interp: The `method` with which `interpolate` carries features to the points.
        **options: As for `OctreeConvBn`.
    """

    _torch_names: ClassVar = {"hidden": "header.0", "head": "header.1.linear"}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        stages: int,
        *,
        interp: Method = "linear",
        **options: Unpack[Options],
    ) -> None:
        check, parts = Checks("OctreeSegNet"), Parts.of(self, options)
        widths = ends.doubling_widths(check, stages, 128)
        self.nonempty, self.implementation = parts.nonempty, parts.implementation
        self.interp = check.choice("interp", interp, METHODS)
        self.convs = _convolutions([in_features, *widths], options)
        self.bottleneck = OctreeConvBn(widths[-1], widths[-1], **options)
        self.deconvs = _convolutions([*reversed(widths), widths[0]], options)
        self.hidden = OctreeLinearBn(widths[0], 64, **options)
        self.head = parts.linear(64, out_features)

    def __call__(
        self, x: ArrayLike, octree: Octree, depth: int, points: ArrayLike | None = None
    ) -> jax.Array:
        """Scores each node, or each point.

        Args:
            x: `(octree.num_rows(depth, nonempty), in_features)`.
            octree: From `build_octree`.
            depth: The depth of `x`. It is static under `jit`.
            points: `(Q, 4)` queries, as for `interpolate`.

        Returns:
            `(rows, out_features)`, or `(Q, out_features)` with `points`. Padding gets zeros.
        """
        ends.check_pooling(self, octree, depth, len(self.convs))
        octants = []
        for conv in self.convs:
            y = conv(x, octree, depth, relu=True)
            x, chosen = ends.pool(self, y, octree, depth, return_indices=True)
            octants.append(chosen)
            depth -= 1
        y = self.bottleneck(x, octree, depth, relu=True)
        for conv in self.deconvs:
            y = max_unpool(y, octree, depth, indices=octants.pop(), nonempty=self.nonempty)
            depth += 1
            y = conv(y, octree, depth, relu=True)
        return ends.label(self, y, octree, depth, points)
