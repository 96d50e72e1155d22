"""The options that all layers of an octree network share, and the rows that its norms count."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Required, TypedDict

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import PrecisionLike
from jax.typing import DTypeLike

from jax_ops._core.checks import Checks, Implementation
from jax_ops._core.row_moves import gather
from jax_ops._flax.common import PromoteDtype
from jax_ops.nnx._layers.octree import OctreeBatchNorm, OctreeConv, OctreeDeconv, OctreeGroupNorm
from jax_ops.octree import Octree


class Options(TypedDict, total=False):
    """`OctreeConvBn` describes them."""

    nonempty: bool
    momentum: float
    epsilon: float
    axis_name: Hashable | None
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    precision: PrecisionLike
    implementation: Implementation
    promote_dtype: PromoteDtype | None
    rngs: Required[nnx.Rngs]


def check_options(owner: nnx.Module, options: Options) -> None:
    """An error names the class of `owner`, which is the one that the user has called."""
    check = Checks(type(owner).__name__)
    if unknown := options.keys() - Options.__annotations__.keys():
        known = ", ".join(Options.__annotations__)
        check.refuse("options", f"be among {known}", ", ".join(sorted(unknown)), TypeError)
    if "rngs" not in options:
        check.refuse("rngs", "be given", None, TypeError)
    if "epsilon" in options:
        check.positive("epsilon", options["epsilon"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parts:
    """Makes single layers with those options."""

    nonempty: bool = False
    momentum: float = 0.9
    epsilon: float = 1e-5
    axis_name: Hashable | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None
    implementation: Implementation = "auto"
    promote_dtype: PromoteDtype | None = None
    rngs: nnx.Rngs

    @classmethod
    def of(cls, owner: nnx.Module, options: Options) -> "Parts":
        check_options(owner, options)
        return cls(**options)

    def conv(self, first: int, last: int, size: Any, stride: int, transposed: bool) -> Any:
        return (OctreeDeconv if transposed else OctreeConv)(
            first,
            last,
            size,
            stride,
            nonempty=self.nonempty,
            precision=self.precision,
            implementation=self.implementation,
            **self._of_every_layer,
        )

    def linear(self, first: int, last: int, use_bias: bool = True) -> nnx.Linear:
        own: Any = {"use_bias": use_bias, "precision": self.precision}
        return nnx.Linear(first, last, **own, **self._of_every_layer)

    def batch_norm(self, width: int) -> OctreeBatchNorm:
        return OctreeBatchNorm(
            width,
            momentum=self.momentum,
            epsilon=self.epsilon,
            axis_name=self.axis_name,
            implementation=self.implementation,
            **self._of_every_layer,
        )

    def group_norm(self, width: int, most_groups: int) -> OctreeGroupNorm:
        """As in ocnn, each group keeps four channels."""
        most_groups = Checks("OctreeGroupNorm").integer("num_groups", most_groups, 1)
        groups = max(min(most_groups, width // 4), 1)
        return OctreeGroupNorm(
            width, groups, nonempty=self.nonempty, epsilon=self.epsilon, **self._of_every_layer
        )

    @property
    def _of_every_layer(self) -> dict[str, Any]:
        options = {"dtype": self.dtype, "param_dtype": self.param_dtype, "rngs": self.rngs}
        # Flax's layers and ours have different defaults for it.
        return options | ({"promote_dtype": self.promote_dtype} if self.promote_dtype else {})


def has_points(octree: Octree) -> jax.Array:
    """For each cloud, whether it has any point. Before its first `split`, every one has."""
    full = octree.full_depth
    children = jnp.asarray(octree.children(full))
    return (children.reshape(octree.batch_size, 8**full) >= 0).any(1)


def counted_rows(octree: Octree, depth: int, nonempty: bool) -> Any:
    """The real rows, but for the nodes of the empty clouds that fill a short batch."""
    if depth > octree.full_depth:
        return octree.mask(depth, nonempty)
    return gather(has_points(octree), octree.batch_id(depth, nonempty))
