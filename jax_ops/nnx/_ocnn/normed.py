"""A convolution or a linear layer, and its norm. `_torch_names` has ocnn's names for the parts."""

from collections.abc import Sequence
from typing import Any, ClassVar, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jax_ops._core.checks import Checks
from jax_ops._flax.octree import parse_mask
from jax_ops.nnx._ocnn.parts import Options, Parts, counted_rows
from jax_ops.octree import Octree
from jax_ops.octree._ops.features import check_rows, parse_place


class OctreeConvBn(nnx.Module):
    """An `OctreeConv`, `layer`, and its `OctreeBatchNorm`, `norm`, which leaves empty clouds out.

    It is ocnn's `OctreeConvBn`, `OctreeConvBnRelu` and `OctreeDeconvBnRelu`.

    Args:
        in_features: The channels of the input.
        out_features: The channels of the result.
        kernel_size: The x, y and z extents, each 1, 2, 3, 5 or 7, or one int for all.
        stride: 1, or 2 for a result at the next depth.
        transposed: Whether it is an `OctreeDeconv`.
        **options: `rngs`, and any of `nonempty`, `momentum`, `epsilon`, `axis_name`, `dtype`,
            `param_dtype`, `precision`, `implementation` and `promote_dtype`, as for `OctreeUNet`.

    Examples:
        >>> tree = jax_ops.build_octree([[0.1, 0.2, 0.3], [0.9, 0.9, 0.9]], depth=3)
        >>> stem = jax_ops.nnx.OctreeConvBn(3, 16, 5, nonempty=True, rngs=nnx.Rngs(0))
        >>> stem(tree.input_features("L", nonempty=True), tree, 3, relu=True).shape
        (2, 16)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int] = 3,
        stride: int = 1,
        *,
        transposed: bool = False,
        **options: Unpack[Options],
    ) -> None:
        parts = Parts.of(self, options)
        self.layer = parts.conv(in_features, out_features, kernel_size, stride, transposed)
        self.norm = parts.batch_norm(out_features)

    @property
    def _torch_names(self) -> dict[str, str]:
        return {"layer": _torch_name(self.layer), "norm": "bn"}

    def __call__(
        self,
        x: ArrayLike,
        octree: Octree,
        depth: int,
        *,
        residual: ArrayLike | None = None,
        relu: bool = False,
    ) -> jax.Array:
        """Convolves and normalises.

        Args:
            x: `(octree.num_rows(depth, nonempty), in_features)`.
            octree: From `build_octree`.
            depth: The depth of `x`. It is static under `jit`.
            residual: Added after the norm.
            relu: Whether a ReLU comes last.
        """
        check = Checks("OctreeConvBn")
        place = parse_place(check, octree, depth, self.layer.nonempty)
        if depth <= octree.full_depth:  # Here the convolution would read the empty clouds' rows.
            x = check.array("x", x)
            check_rows(check, x, octree, place, "C")
            x = _zero_padding(check, x, counted_rows(octree, *place))
        y = self.layer(x, octree, depth)
        mask = counted_rows(octree, _depth_after(self.layer, depth), self.layer.nonempty)
        return self.norm(y, mask, residual=residual, relu=relu)


class OctreeLinearBn(nnx.Module):
    """A `Linear` without a bias, `layer`, and its `OctreeBatchNorm`, `norm`.

    It is ocnn's `Conv1x1Bn` and `Conv1x1BnRelu`.

    Args:
        in_features: The channels of the input.
        out_features: The channels of the result.
        **options: As for `OctreeConvBn`.
    """

    _torch_name = "conv.linear"

    def __init__(self, in_features: int, out_features: int, **options: Unpack[Options]) -> None:
        parts = Parts.of(self, options)
        self.layer = parts.linear(in_features, out_features, use_bias=False)
        self.norm = parts.batch_norm(out_features)

    @property
    def _torch_names(self) -> dict[str, str]:
        return {"layer": self._torch_name, "norm": "bn"}

    def __call__(
        self,
        x: ArrayLike,
        mask: ArrayLike,
        *,
        residual: ArrayLike | None = None,
        relu: bool = False,
    ) -> jax.Array:
        """Projects and normalises.

        Args:
            x: `(..., in_features)`, of nodes, points or clouds.
            mask: True on the real rows. The others are ignored.
            residual: Added after the norm.
            relu: Whether a ReLU comes last.
        """
        y = self.layer(_zero_padding(Checks("OctreeLinearBn"), x, mask))
        return self.norm(y, mask, residual=residual, relu=relu)


def linear_for_clouds(first: int, last: int, options: Options) -> OctreeLinearBn:
    """ocnn's `FcBnRelu`, which differs only in a name."""
    layer = OctreeLinearBn(first, last, **options)
    layer._torch_name = "fc"
    return layer


class OctreeConvGn(nnx.Module):
    """An `OctreeConv`, `layer`, and its `OctreeGroupNorm`, `norm`.

    It is ocnn's `OctreeConvGn`, `OctreeConvGnRelu` and `OctreeDeconvGnRelu`.

    Args:
        in_features: The channels of the input.
        out_features: The channels of the result.
        num_groups: As in ocnn, it is lowered until each group has four channels.
        kernel_size: The x, y and z extents, each 1, 2, 3, 5 or 7, or one int for all.
        stride: 1, or 2 for a result at the next depth.
        transposed: Whether it is an `OctreeDeconv`.
        **options: As for `OctreeConvBn`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_groups: int,
        kernel_size: int | Sequence[int] = 3,
        stride: int = 1,
        *,
        transposed: bool = False,
        **options: Unpack[Options],
    ) -> None:
        parts = Parts.of(self, options)
        self.layer = parts.conv(in_features, out_features, kernel_size, stride, transposed)
        self.norm = parts.group_norm(out_features, num_groups)

    @property
    def _torch_names(self) -> dict[str, str]:
        return {"layer": _torch_name(self.layer), "norm": "gn"}

    def __call__(
        self, x: ArrayLike, octree: Octree, depth: int, *, relu: bool = False
    ) -> jax.Array:
        """Convolves and normalises.

        Args:
            x: `(octree.num_rows(depth, nonempty), in_features)`.
            octree: From `build_octree`.
            depth: The depth of `x`. It is static under `jit`.
            relu: Whether a ReLU comes last.
        """
        y = self.norm(self.layer(x, octree, depth), octree, _depth_after(self.layer, depth))
        return nnx.relu(y) if relu else y


class OctreeLinearGn(nnx.Module):
    """A `Linear` without a bias, `layer`, and its `OctreeGroupNorm`, `norm`.

    It is ocnn's `Conv1x1Gn` and `Conv1x1GnRelu`.

    Args:
        in_features: The channels of the input.
        out_features: The channels of the result.
        num_groups: As in ocnn, it is lowered until each group has four channels.
        **options: As for `OctreeConvBn`.
    """

    _torch_names: ClassVar = {"layer": "conv.linear", "norm": "gn"}

    def __init__(
        self, in_features: int, out_features: int, num_groups: int, **options: Unpack[Options]
    ) -> None:
        parts = Parts.of(self, options)
        self.layer = parts.linear(in_features, out_features, use_bias=False)
        self.norm = parts.group_norm(out_features, num_groups)

    def __call__(
        self, x: ArrayLike, octree: Octree, depth: int, *, relu: bool = False
    ) -> jax.Array:
        """Projects and normalises.

        Args:
            x: `(octree.num_rows(depth, nonempty), in_features)`.
            octree: From `build_octree`.
            depth: The depth of `x`. It is static under `jit`.
            relu: Whether a ReLU comes last.
        """
        check = Checks("OctreeLinearGn")
        x, place = check.array("x", x), parse_place(check, octree, depth, self.norm.nonempty)
        check_rows(check, x, octree, place, "C")
        y = self.norm(self.layer(_zero_padding(check, x, octree.mask(*place))), octree, depth)
        return nnx.relu(y) if relu else y


def _zero_padding(check: Checks, x: ArrayLike, mask: ArrayLike) -> jax.Array:
    """A norm ignores padding, but the gradient of the kernel before it would take 0 times NaN."""
    x = check.array("x", x)
    return jnp.where(parse_mask(check, mask, x)[..., None], x, jnp.zeros((), x.dtype))


def _torch_name(convolution: Any) -> str:
    return "deconv" if convolution._transposed else "conv"


def _depth_after(convolution: Any, depth: int) -> int:
    step = convolution.stride - 1
    return depth + step if convolution._transposed else depth - step
