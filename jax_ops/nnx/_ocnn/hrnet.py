"""ocnn's HRNet, which keeps features at several depths side by side."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jax_ops._core.checks import Checks
from jax_ops.nnx._ocnn import ends
from jax_ops.nnx._ocnn.blocks import OctreeResBlocks
from jax_ops.nnx._ocnn.normed import OctreeConvBn, OctreeLinearBn
from jax_ops.nnx._ocnn.parts import Options, Parts, counted_rows
from jax_ops.octree import Octree, global_pool, upsample

_WIDTHS = 128, 256, 512, 512
_LAST_DEPTH = 2


class _Branches(nnx.Module):
    """Residual blocks for each depth."""

    _torch_names: ClassVar = {"branches": "resblocks"}

    def __init__(self, widths: Sequence[int], options: Options) -> None:
        self.branches = nnx.List(
            [OctreeResBlocks(n, n, 3, 4 if n < 256 else 8, **options) for n in widths]
        )


class _Link(nnx.Module):
    """From one branch to another. Its linear layer runs at the coarser of their depths."""

    _torch_names: ClassVar = {"linear": "conv1x1"}

    def __init__(self, first: int, last: int, options: Options) -> None:
        self.linear = nnx.data(None if first == last else OctreeLinearBn(first, last, **options))


class _Links(nnx.Module):
    """From every branch to each of those and one more, with the source varying slowest."""

    _torch_names: ClassVar = {"links": "trans_func"}

    def __init__(self, widths: Sequence[int], options: Options) -> None:
        pairs = itertools.product(widths[:-1], widths)
        self.links = nnx.List([_Link(*pair, options) for pair in pairs])


class OctreeHRNet(nnx.Module):
    """ocnn's `HRNet`, which classifies clouds.

    Each stage has one more branch, a depth coarser, and all branches exchange features between the
    stages. At the end they are pooled to depth 2 and joined.

    Args:
        in_features: The channels of the input.
        out_features: The number of classes.
        stages: From 1 to 4.
        **options: As for `OctreeConvBn`.
    """

    _torch_names: ClassVar = {
        "front": "front.conv",
        "stages": "branches",
        "hidden": "cls_header.conv1x1",
        "head": "cls_header.header.1",
    }

    def __init__(
        self, in_features: int, out_features: int, stages: int = 3, **options: Unpack[Options]
    ) -> None:
        parts = Parts.of(self, options)
        stages = Checks("OctreeHRNet").integer("stages", stages, 1, len(_WIDTHS))
        self.nonempty, self.implementation = parts.nonempty, parts.implementation
        front = itertools.pairwise([in_features, 32, _WIDTHS[0]])
        self.front = nnx.List([OctreeConvBn(*pair, **options) for pair in front])
        self.stages = nnx.List([_Branches(_WIDTHS[: n + 1], options) for n in range(stages)])
        self.transitions = nnx.List([_Links(_WIDTHS[: n + 1], options) for n in range(1, stages)])
        self.hidden = OctreeLinearBn(sum(_WIDTHS[:stages]), 1024, **options)
        self.head = parts.linear(1024, out_features)

    def __call__(self, x: ArrayLike, octree: Octree, depth: int) -> jax.Array:
        """Scores each cloud.

        Args:
            x: `(octree.num_rows(depth, nonempty), in_features)`.
            octree: From `build_octree`.
            depth: The depth of `x`, at least `stages + 2`. It is static under `jit`.

        Returns:
            `(octree.batch_size, out_features)`.
        """
        depth = Checks("OctreeHRNet").integer("depth", depth, len(self.stages) + _LAST_DEPTH)
        ends.check_pooling(self, octree, depth, depth - _LAST_DEPTH)
        y = ends.pool(self, self.front[0](x, octree, depth, relu=True), octree, depth)
        features = {depth - 1: self.front[1](y, octree, depth - 1, relu=True)}
        for stage, links in itertools.zip_longest(self.stages, self.transitions):
            pairs = zip(stage.branches, features.items(), strict=True)
            features = {level: blocks(y, octree, level) for blocks, (level, y) in pairs}
            if links is not None:
                features = self._exchange(features, links, octree)
        pooled = [self._pool(y, octree, level, _LAST_DEPTH) for level, y in features.items()]
        mask = counted_rows(octree, _LAST_DEPTH, self.nonempty)
        y = self.hidden(jnp.concatenate(pooled, 1), mask, relu=True)
        return self.head(global_pool(y, octree, _LAST_DEPTH, nonempty=self.nonempty))

    def _exchange(
        self, features: dict[int, jax.Array], links: _Links, octree: Octree
    ) -> dict[int, jax.Array]:
        sums: dict[int, Any] = dict.fromkeys([*features, min(features) - 1], 0)
        own: Any = {"nonempty": self.nonempty, "implementation": self.implementation}
        for (source, target), link in zip(
            itertools.product(features, sums), links.links, strict=True
        ):
            y, coarser = self._pool(features[source], octree, source, target), min(source, target)
            if link.linear is not None:
                y = link.linear(y, counted_rows(octree, coarser, self.nonempty), relu=True)
            for level in range(coarser, target):
                y = upsample(y, octree, level, method="nearest", **own)
            sums[target] += y
        return sums

    def _pool(self, x: jax.Array, octree: Octree, depth: int, down_to: int) -> jax.Array:
        for level in range(depth, down_to, -1):
            x = ends.pool(self, x, octree, level)
        return x
