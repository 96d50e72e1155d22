"""The octree layers, as functions of their variables."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._core import ffi
from jax_ops._core.checks import AnyArray, Checks, Implementation, wide_dtype
from jax_ops._core.row_moves import gather
from jax_ops._flax import common
from jax_ops._ops.batch_norm import op as batch_norm_op
from jax_ops._ops.group_norm.op import parse_groups
from jax_ops.octree import Octree
from jax_ops.octree._ops import conv
from jax_ops.octree._ops.features import Place, parse_features
from jax_ops.octree._ops.pool import cloud_means
from jax_ops.octree._tree.tables import parse_kernel

Variables = Mapping[str, jax.Array]

# A deconvolution's kernel has its input channels last.
lecun_normal_transposed = jax.nn.initializers.lecun_normal(in_axis=-1, out_axis=-2)


class ConvConfig(common.Promoting, Protocol):
    _transposed: ClassVar[bool]
    out_features: int
    stride: int
    nonempty: bool
    use_bias: bool
    groups: int
    precision: jax.lax.PrecisionLike
    implementation: Implementation

    @property
    def kernel_size(self) -> int | Sequence[int]: ...


class BatchNormConfig(common.Promoting, Protocol):
    momentum: float
    epsilon: float
    axis_name: Hashable | None
    implementation: Implementation


class GroupNormConfig(common.Promoting, Protocol):
    num_groups: int
    nonempty: bool
    epsilon: float


def conv_shapes(layer: ConvConfig, in_features: int) -> common.Shapes:
    check = Checks(type(layer).__name__)
    first = check.integer("in_features", in_features, 1)
    last = check.integer("out_features", layer.out_features, 1)
    groups = check.integer("groups", layer.groups, 1)
    if first % groups or last % groups:
        check.refuse("groups", f"divide the {first} input and {last} output features", groups)
    taps = math.prod(parse_kernel(check, layer.kernel_size, layer.stride)[0])
    kernel = (taps, last // groups, first) if layer._transposed else (taps, first // groups, last)
    return {"kernel": kernel, "bias": (last,)} if layer.use_bias else {"kernel": kernel}


def convolve(
    layer: ConvConfig, x: ArrayLike, params: Variables, octree: Octree, depth: int
) -> jax.Array:
    x, params = common.promote(layer, x, params)
    return conv.convolve(
        layer._transposed,
        x,
        params["kernel"],
        octree,
        depth,
        kernel_size=layer.kernel_size,
        stride=layer.stride,
        nonempty=layer.nonempty,
        bias=params.get("bias"),
        groups=layer.groups,
        precision=layer.precision,
        implementation=layer.implementation,
        rounds_weight=True,
    )


def parse_mask(check: Checks, mask: ArrayLike, x: AnyArray) -> AnyArray:
    mask = check.array("mask", mask)
    check.shape("mask", mask, *x.shape[:-1], why=f"for x {x.shape}")
    if mask.dtype != bool:
        check.refuse("mask", "have dtype bool", mask.dtype, TypeError)
    return mask


def batch_norm(
    layer: BatchNormConfig,
    x: ArrayLike,
    mask: ArrayLike,
    params: Variables,
    running: Variables,
    train: bool,
    residual: ArrayLike | None,
    relu: bool,
) -> tuple[jax.Array, Variables]:
    """The result, and the running statistics after this call."""
    check = Checks("OctreeBatchNorm")
    x, params = common.promote(layer, check.floats("x", x), params)
    check.shape("x", x, *(x.shape[:-1] or ["rows"]), len(params["scale"]))
    mask = parse_mask(check, mask, x)
    if residual is not None:
        residual = check.floats("residual", residual).astype(x.dtype)
        check.shape("residual", residual, *x.shape, why="like x")
    options = batch_norm_op.Options(
        check.implementation(layer.implementation),
        tuple(layer.axis_name) if isinstance(layer.axis_name, list) else layer.axis_name,
        relu=check.flag("relu", relu),
        has_residual=residual is not None,
    )
    given = None if train else batch_norm_op.Statistics(running["mean"], running["var"])
    y, (mean, variance), count = batch_norm_op.batch_norm(
        x, mask, params["scale"], params["bias"], residual, given, layer.epsilon, options=options
    )
    if train:
        running = _update_running(running, {"mean": mean, "var": variance}, count, layer.momentum)
    return y, running


@jax.jit
def _update_running(running: Variables, batch: Variables, count: Any, momentum: float) -> Variables:
    """A batch without real rows tells nothing, and nor does a channel that is not finite in it."""
    batch = {name: batch[name].astype(old.dtype) for name, old in running.items()}
    usable = (count > 0) & jnp.isfinite(batch["mean"]) & jnp.isfinite(batch["var"])
    return {
        name: old + (1 - momentum) * (jnp.where(usable, batch[name], old) - old)
        for name, old in running.items()
    }


def group_norm(
    layer: GroupNormConfig, x: ArrayLike, params: Variables, octree: Octree, depth: int
) -> jax.Array:
    check = Checks("OctreeGroupNorm")
    x, place = parse_features(check, x, octree, depth, layer.nonempty)
    check.shape("x", x, "rows", len(params["scale"]))
    groups = parse_groups(check, layer.num_groups, x.shape[1])
    options = place, groups, check.positive("epsilon", layer.epsilon)
    return _group_norm(*common.promote(layer, x, dict(params)), octree, options=options)


@ffi.jit_op(keeps_sharding_of="no axes")
def _group_norm(
    x: jax.Array, params: Variables, octree: Octree, options: tuple[Place, int, float]
) -> jax.Array:
    place, groups, epsilon = options
    ids, wide = jnp.asarray(octree.batch_id(*place)), wide_dtype(x.dtype)
    real, width = ids[:, None] >= 0, x.shape[1] // groups

    def group_means(values: jax.Array) -> jax.Array:
        means = cloud_means(values, ids, octree.batch_size).reshape(-1, groups, width)
        return means.mean(2).repeat(width, 1)

    centred = jnp.where(real, x, 0).astype(wide)
    centred -= gather(group_means(centred), ids)
    gain = params["scale"].astype(wide)[None] * jax.lax.rsqrt(group_means(centred**2) + epsilon)
    y = centred * gather(gain, ids) + params["bias"].astype(wide)[None]
    return jnp.where(real, y, 0).astype(x.dtype)
