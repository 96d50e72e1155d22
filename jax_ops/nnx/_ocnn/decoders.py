"""ocnn's networks that predict an octree: the AutoEncoder and the OUNet."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Unpack, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jax_ops._core.checks import Checks, is_sequence
from jax_ops.nnx._ocnn import ends
from jax_ops.nnx._ocnn.blocks import OctreeResBlocks
from jax_ops.nnx._ocnn.normed import OctreeConvBn, OctreeLinearBn
from jax_ops.nnx._ocnn.parts import Options, Parts, counted_rows, has_points
from jax_ops.octree import Capacity, Octree, align, depad
from jax_ops.octree._build.grow import Overflow, full_octree_of, parse_overflow, split_for
from jax_ops.octree._tree.capacity import parse_depths
from jax_ops.octree._tree.tree import parse_octree

_WIDTHS = 512, 512, 256, 256, 128, 128, 32, 32, 16, 16


class OctreeDecoded(NamedTuple):
    """What `OctreeAutoEncoder` and `OctreeOUNet` give. Padding has zeros.

    Attributes:
        logits: For each depth from the full one, `(octree.num_rows(depth), 2)`: the scores of
            being empty and non-empty. Train them on `octree.children(depth) >= 0`.
        signal: `(rows, out_features)` in (-1, 1), for the non-empty nodes of the finest depth.
        octree: The target, or the tree that has grown. That one has `signal` as its features.
        dropped: With `overflow="drop"`, how many nodes the capacity had no room for, at all depths.
    """

    logits: dict[int, jax.Array]
    signal: jax.Array
    octree: Octree
    dropped: jax.Array


class _Predictor(nnx.Module):
    _torch_names: ClassVar = {"hidden": "0", "head": "1.linear"}

    def __init__(self, first: int, last: int, options: Options) -> None:
        self.hidden = OctreeLinearBn(first, 64, **options)
        self.head = Parts.of(self, options).linear(64, last)


class _Generator(nnx.Module):
    _torch_names: ClassVar = {"stem": "conv1", "encoder": "encoder_blks", "decoder": "decoder_blks"}
    _has_code: ClassVar[bool]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        depth: int,
        full_depth: int = 2,
        feature: str = "ND",
        *,
        widths: Sequence[int] = _WIDTHS,
        blocks: int = 2,
        **options: Unpack[Options],
    ) -> None:
        check, parts = Checks(type(self).__name__), Parts.of(self, options)
        self.depth, self.full_depth = depth, full_depth = parse_depths(check, depth, full_depth)
        self.feature = feature
        if parts.nonempty:
            check.refuse("nonempty", "be False, since the decoder scores every node", True)
        if not is_sequence(widths) or len(widths) <= depth:
            check.refuse("widths", f"have an entry for each depth from 0 to {depth}", repr(widths))
        up = widths[full_depth : depth + 1]
        down = up[::-1]
        self.stem = OctreeConvBn(in_features, down[0], **options)
        self.encoder = nnx.List([OctreeResBlocks(n, n, blocks, **options) for n in down])
        self.downsample = nnx.List(
            [OctreeConvBn(*pair, 2, 2, **options) for pair in itertools.pairwise(down)]
        )
        if self._has_code:
            self.proj = parts.linear(up[0], up[0])
        self.upsample = nnx.List(
            [
                OctreeConvBn(*pair, 2, 2, transposed=True, **options)
                for pair in itertools.pairwise(up)
            ]
        )
        self.decoder = nnx.List([OctreeResBlocks(n, n, blocks, **options) for n in up])
        self.predict = nnx.List([_Predictor(n, 2, options) for n in up])
        self.header = _Predictor(up[-1], out_features, options)

    def _check(self, name: str, tree: Any, batch_size: int | None = None) -> None:
        check = Checks(type(self).__name__)
        if not isinstance(tree, Octree | Capacity):
            check.refuse(name, "be an Octree or a Capacity", type(tree).__name__, TypeError)
        if (tree.depth, tree.full_depth) != (self.depth, self.full_depth):
            expected = f"have depth {self.depth} and full_depth {self.full_depth}"
            check.refuse(name, expected, f"{tree.depth} and {tree.full_depth}")
        if batch_size not in (None, tree.batch_size):
            check.refuse(name, f"have the other tree's batch size, {batch_size}", tree.batch_size)

    def _encode(self, octree: Octree) -> dict[int, jax.Array]:
        """The features of each depth."""
        self._check("octree", parse_octree(Checks(type(self).__name__), "octree", octree))
        y = self.stem(octree.input_features(self.feature), octree, self.depth, relu=True)
        features = {}
        for index, depth in enumerate(range(self.depth, self.full_depth - 1, -1)):
            if index:
                y = self.downsample[index - 1](y, octree, depth + 1, relu=True)
            y = features[depth] = self.encoder[index](y, octree, depth)
        return features

    def _decode(
        self,
        y: jax.Array,
        target: Octree | Capacity,
        has_shape: jax.Array,
        overflow: Overflow,
        skips: tuple[Octree, Mapping[int, jax.Array]] | None = None,
    ) -> OctreeDecoded:
        """A shape grows for each cloud that `has_shape`. `skips` is a tree, and its features."""
        check, grows = Checks(type(self).__name__), isinstance(target, Capacity)
        overflow = parse_overflow(check, overflow)
        tree = full_octree_of(has_shape, options=target) if isinstance(target, Capacity) else target
        logits, dropped = {}, jnp.int32(0)
        for index, depth in enumerate(range(self.full_depth, self.depth + 1)):
            if index:
                y = self.upsample[index - 1](y, tree, depth - 1, relu=True)
            if index and skips is not None:
                source, features = skips
                y += align(features[depth], source, depth, onto=tree)
            y, mask = self.decoder[index](y, tree, depth), counted_rows(tree, depth, False)
            own = logits[depth] = ends.scores(self.predict[index], y, mask)
            if grows:
                tree, lost = split_for(check, tree, depth, own[:, 1] - own[:, 0], overflow)
                dropped += lost
        signal = depad(jnp.tanh(ends.scores(self.header, y, mask)), tree, self.depth)
        if grows:
            leaves = tree._leaves._replace(features=signal.astype(jnp.float32))
            tree = dataclasses.replace(tree, _leaves=leaves)
        return OctreeDecoded(logits, signal, tree, dropped)


class OctreeAutoEncoder(_Generator):
    """ocnn's `AutoEncoder`, which turns a shape into a code on the full depth, and back.

    Args:
        in_features: The channels of `octree.input_features(feature)`.
        out_features: The channels of the signal that it predicts for each finest node.
        depth: Of the octrees.
        full_depth: Of the octrees.
        feature: The letters of `Octree.input_features`.
        widths: The channels at each depth, from 0. The defaults are ocnn's.
        blocks: The bottleneck blocks at each depth, on each way.
        **options: As for `OctreeConvBn`, without `nonempty`.
    """

    _has_code = True

    def encode(self, octree: Octree) -> jax.Array:
        """The code, in (-1, 1), with a row for each node of the full depth.

        Args:
            octree: From `build_octree`.
        """
        return jnp.tanh(self.proj(self._encode(octree)[self.full_depth]))

    def decode(
        self,
        code: ArrayLike,
        target: Octree | Capacity,
        *,
        source: Octree | None = None,
        overflow: Overflow = "error",
    ) -> OctreeDecoded:
        """The shape of a code.

        Args:
            code: As `encode` gives it.
            target: The true octree to train on, or the capacity of one to grow.
            source: The tree that was encoded. Its empty clouds, such as those that fill up a short
                batch, stay empty. Without it, those stay empty that have an empty cloud's code.
            overflow: As for `split`, where a shape outgrows the capacity.
        """
        self._check("target", target)
        if source is not None:
            parse_octree(Checks("OctreeAutoEncoder"), "source", source)
            self._check("source", source, target.batch_size)
        check = Checks("OctreeAutoEncoder")
        code = jnp.asarray(check.floats("code", code))
        check.shape("code", code, target.batch_size * 8**self.full_depth, self.proj.out_features)
        has_shape = ~self._is_empty_code(code) if source is None else has_points(source)
        return self._decode(code, target, has_shape, overflow)

    def _is_empty_code(self, code: jax.Array) -> jax.Array:
        """For each cloud. The encoder gives an empty one zeros, which leave only `proj`'s bias."""
        bias = cast(nnx.Param[jax.Array], self.proj.bias)[...]
        dtype = self.proj.dtype or bias.dtype
        # Two programs may round the same tanh differently.
        rounding = 4 * max(float(jnp.finfo(own).eps) for own in (dtype, code.dtype, jnp.float32))
        empty = jnp.tanh(bias.astype(dtype)).astype(jnp.float32)[None]
        matches = jnp.abs(code.astype(jnp.float32) - empty) <= rounding * jnp.abs(empty)
        return matches.all(1).reshape(-1, 8**self.full_depth).all(1)

    def __call__(
        self,
        octree: Octree,
        target: Octree | Capacity | None = None,
        *,
        overflow: Overflow = "error",
    ) -> OctreeDecoded:
        """Encodes and decodes.

        Args:
            octree: From `build_octree`.
            target: The true octree to train on, which defaults to `octree`; or the capacity of one
                to grow, which is static under `jit`.
            overflow: As for `split`, where a shape outgrows the capacity.
        """
        code, target = self.encode(octree), octree if target is None else target
        self._check("target", target, octree.batch_size)
        return self._decode(code, target, has_points(octree), overflow)


class OctreeOUNet(_Generator):
    """ocnn's `OUNet`, which completes shapes.

    It is `OctreeAutoEncoder` without a code. The decoder adds the encoder's features at each depth,
    wherever both trees have a node.

    Args:
        in_features: The channels of `octree.input_features(feature)`.
        out_features: The channels of the signal that it predicts for each finest node.
        depth: Of the octrees.
        full_depth: Of the octrees.
        feature: The letters of `Octree.input_features`.
        widths: The channels at each depth, from 0. The defaults are ocnn's.
        blocks: The bottleneck blocks at each depth, on each way.
        **options: As for `OctreeConvBn`, without `nonempty`.
    """

    _has_code = False

    def __call__(
        self, octree: Octree, target: Octree | Capacity, *, overflow: Overflow = "error"
    ) -> OctreeDecoded:
        """Predicts the whole shape from a part.

        Args:
            octree: The part, from `build_octree`.
            target: The true octree to train on; or the capacity of one to grow, which is static
                under `jit`.
            overflow: As for `split`, where a shape outgrows the capacity.
        """
        features = self._encode(octree)
        self._check("target", target, octree.batch_size)
        y, skips = features[self.full_depth], (octree, features)
        return self._decode(y, target, has_points(octree), overflow, skips)
