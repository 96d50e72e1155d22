"""ocnn's ResNet, for classifying clouds, and its UNet, for labelling their points."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_ops._core.checks import Checks, Implementation, is_sequence
from jax_ops._flax.common import PromoteDtype
from jax_ops.nnx._layers.dropout import Dropout
from jax_ops.nnx._ocnn import ends
from jax_ops.nnx._ocnn.blocks import OctreeResBlock2, OctreeResBlocks
from jax_ops.nnx._ocnn.normed import OctreeConvBn, OctreeLinearBn, linear_for_clouds
from jax_ops.nnx._ocnn.parts import Options, Parts, has_points
from jax_ops.octree import Octree, global_pool
from jax_ops.octree._ops.features import parse_place
from jax_ops.octree._ops.interpolate import METHODS, Method


class OctreeResNet(nnx.Module):
    """ocnn's `ResNet`, which classifies clouds.

    A convolution and stages of bottleneck blocks each end by max pooling to the next depth. The
    mean over each cloud then goes through two linear layers.

    Args:
        in_features: The channels of the input.
        out_features: The number of classes.
        resblock_num: The blocks in each stage after the first.
        stages: The number of stages, the first convolution included.
        nonempty: Whether features have rows for the non-empty nodes only.
        dropout: The rate before the last layer.
        momentum: Of the batch norms. The default is torch's 0.1, in Flax's terms.
        epsilon: Of the batch norms. A state dict does not hold it: ocnn used 1e-3 up to version
            2.2.1, and 1e-5 since.
        axis_name: The mapped axis over which the batch norms take their statistics.
        dtype: The dtype of the computation. By default, that of the input and the parameters
            together.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax.dot`. On a GPU, float32 uses TF32 by default.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
        promote_dtype: Passed to every layer, as in Flax.
        rngs: The keys for the initialisers.
    """

    _torch_names: ClassVar = {
        "stem": "conv1",
        "stages": "resblocks",
        "hidden": "header.0",
        "head": "header.2",
    }

    def __init__(
        self,
        in_features: int,
        out_features: int,
        resblock_num: int,
        stages: int,
        *,
        nonempty: bool = False,
        dropout: float = 0.5,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        axis_name: Hashable | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        implementation: Implementation = "auto",
        promote_dtype: PromoteDtype | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check = Checks("OctreeResNet")
        count = check.integer("resblock_num", resblock_num, 1)
        widths = ends.doubling_widths(check, stages, 256)
        options = Options(
            nonempty=nonempty,
            momentum=momentum,
            epsilon=epsilon,
            axis_name=axis_name,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            implementation=implementation,
            promote_dtype=promote_dtype,
            rngs=rngs,
        )
        parts = Parts.of(self, options)
        self.nonempty, self.implementation = nonempty, implementation
        self.stem = OctreeConvBn(in_features, widths[0], **options)
        self.stages = nnx.List(
            [OctreeResBlocks(*pair, count, **options) for pair in itertools.pairwise(widths)]
        )
        self.hidden = linear_for_clouds(widths[-1], 512, options)
        self.dropout = Dropout(dropout, implementation=implementation, rngs=rngs)
        self.head = parts.linear(512, out_features)

    def __call__(self, x: ArrayLike, octree: Octree, depth: int) -> jax.Array:
        """Scores each cloud.

        Args:
            x: `(octree.num_rows(depth, nonempty), in_features)`.
            octree: From `build_octree`.
            depth: The depth of `x`. It is static under `jit`.

        Returns:
            `(octree.batch_size, out_features)`.
        """
        pools = len(self.stages) + 1
        ends.check_pooling(self, octree, depth, pools)
        y = ends.pool(self, self.stem(x, octree, depth, relu=True), octree, depth)
        for level, stage in zip(itertools.count(depth - 1, -1), self.stages):
            y = ends.pool(self, stage(y, octree, level), octree, level)
        y = global_pool(y, octree, depth - pools, nonempty=self.nonempty)
        return self.head(self.dropout(self.hidden(y, has_points(octree), relu=True)))


class OctreeUNet(nnx.Module):
    """ocnn's `UNet`, which labels nodes or points. The defaults are its sizes.

    Stages of residual blocks go down through the depths and up again, joined at each depth.

    Args:
        in_features: The channels of the input.
        out_features: The number of classes.
        interp: The `method` with which `interpolate` carries features to the points.
        nonempty: Whether features have rows for the non-empty nodes only.
        encoder_features: The first convolution's width, and then each stage's.
        decoder_features: Each stage's width, from the coarsest.
        encoder_blocks: The residual blocks in each stage on the way down.
        decoder_blocks: The same on the way up.
        head_features: The width of the hidden layer before the scores.
        momentum: Of the batch norms. The default is torch's 0.1, in Flax's terms.
        epsilon: Of the batch norms. A state dict does not hold it: ocnn used 1e-3 up to version
            2.2.1, and 1e-5 since.
        axis_name: The mapped axis over which the batch norms take their statistics.
        dtype: The dtype of the computation. By default, that of the input and the parameters
            together.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax.dot`. On a GPU, float32 uses TF32 by default.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
        promote_dtype: Passed to every layer, as in Flax.
        rngs: The keys for the initialisers.
    """

    _torch_names: ClassVar = {"stem": "conv1", "hidden": "header.0", "head": "header.1.linear"}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        interp: Method = "linear",
        nonempty: bool = False,
        encoder_features: Sequence[int] = (32, 32, 64, 128, 256),
        decoder_features: Sequence[int] = (256, 128, 96, 96),
        encoder_blocks: int | Sequence[int] = (2, 3, 4, 6),
        decoder_blocks: int | Sequence[int] = 2,
        head_features: int = 64,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        axis_name: Hashable | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        implementation: Implementation = "auto",
        promote_dtype: PromoteDtype | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check = Checks("OctreeUNet")
        if not is_sequence(encoder_features) or len(encoder_features) < 2:
            check.refuse("encoder_features", "be two or more ints", repr(encoder_features))
        stages = len(encoder_features) - 1
        down = check.integers("encoder_features", encoder_features, stages + 1, 1)
        up = down[-1], *check.integers("decoder_features", decoder_features, stages, 1)
        down_blocks = check.integers("encoder_blocks", encoder_blocks, stages, 1)
        up_blocks = check.integers("decoder_blocks", decoder_blocks, stages, 1)
        options = Options(
            nonempty=nonempty,
            momentum=momentum,
            epsilon=epsilon,
            axis_name=axis_name,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            implementation=implementation,
            promote_dtype=promote_dtype,
            rngs=rngs,
        )
        parts = Parts.of(self, options)
        self.interp, self.nonempty = check.choice("interp", interp, METHODS), nonempty
        self.implementation = implementation
        stage = functools.partial(OctreeResBlocks, bottleneck=1, block=OctreeResBlock2, **options)
        strided = functools.partial(OctreeConvBn, kernel_size=2, stride=2, **options)
        self.stem = OctreeConvBn(in_features, down[0], **options)
        self.downsample = nnx.List([strided(*pair) for pair in itertools.pairwise(down)])
        self.encoder = nnx.List(
            [stage(n, n, count) for n, count in zip(down[1:], down_blocks, strict=True)]
        )
        self.upsample = nnx.List(
            [strided(*pair, transposed=True) for pair in itertools.pairwise(up)]
        )
        self.decoder = nnx.List(
            [
                stage(skip + width, width, count)
                for skip, width, count in zip(down[-2::-1], up[1:], up_blocks, strict=True)
            ]
        )
        self.hidden = OctreeLinearBn(up[-1], head_features, **options)
        self.head = parts.linear(head_features, out_features)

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
        parse_place(Checks("OctreeUNet"), octree, depth, self.nonempty, -len(self.encoder))
        y, skips = self.stem(x, octree, depth, relu=True), []
        for down, stage in zip(self.downsample, self.encoder, strict=True):
            skips.append(y)
            y = stage(down(y, octree, depth, relu=True), octree, depth - 1)
            depth -= 1
        for up, stage in zip(self.upsample, self.decoder, strict=True):
            y = jnp.concatenate([skips.pop(), up(y, octree, depth, relu=True)], 1)
            depth += 1
            y = stage(y, octree, depth)
        return ends.label(self, y, octree, depth, points)
