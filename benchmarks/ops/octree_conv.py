"""Octree convolution on a real depth scan."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from benchmarks.harness import peers
from benchmarks.harness.results import Work
from benchmarks.harness.workload import (
    Contestant,
    Missing,
    Peers,
    Role,
    Workload,
    arithmetic_floor,
    memory_bound,
    normal,
    training_steps,
)
from benchmarks.ops import _scans
from benchmarks.ops._scans import DEPTH


def _ours(x: jax.Array, weight: jax.Array, tree: jax_ops.Octree, **options: Any) -> jax.Array:
    return jax_ops.octree_conv(x, weight, tree, DEPTH, nonempty=True, **options)


def _ours_with_bias(
    x: jax.Array, weight: jax.Array, bias: jax.Array, tree: jax_ops.Octree, **options: Any
) -> jax.Array:
    return _ours(x, weight, tree, bias=bias, **options)


def _table(tree: jax_ops.Octree, stride: int = 1) -> Any:
    return tree.neighbors(DEPTH, stride=stride, nonempty=True)


def _im2col(x: jax.Array, weight: jax.Array, tree: jax_ops.Octree, stride: int) -> jax.Array:
    columns = jnp.pad(x, ((0, 1), (0, 0)))[_table(tree, stride)]
    return columns.reshape(len(columns), -1) @ weight.reshape(-1, weight.shape[2])


def _tap_by_tap(x: jax.Array, weight: jax.Array, tree: jax_ops.Octree, stride: int) -> jax.Array:
    padded, table = jnp.pad(x, ((0, 1), (0, 0))), _table(tree, stride)
    return sum(
        (padded[table[:, k]] @ weight[k] for k in range(len(weight))), jnp.zeros((), x.dtype)
    )


def _with_bias(convolve: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda x, weight, bias, tree: convolve(x, weight, tree) + bias


def _in_ocnn(ocnn: Any, ours: Contestant, clouds: list[np.ndarray], stride: int) -> Peers:
    dy, (x, weight, *bias), _ = ours.arguments
    tree = peers.ocnn_octree(clouds, DEPTH, on=peers.device())

    def contestant(method: str) -> Contestant:
        options = {"nempty": True, "method": method, "use_bias": bool(bias)}
        layer = ocnn.nn.OctreeConv(*weight.shape[1:], [3], stride, **options)
        for parameter, values in zip(layer.parameters(), (weight, *bias), strict=True):
            parameter.data = peers.tensor(values)
        tensors = peers.tensor(dy), [peers.tensor(x), *layer.parameters()]
        return peers.torch_step(f"ocnn, {method}", lambda x, *_: layer(x, tree, DEPTH), *tensors)

    on_gpu = ["triton"] if peers.device() == "cuda" and stride == 1 else []
    return [contestant(method) for method in ("block_gemm", "explicit_gemm", *on_gpu)]


def _in_spconv(spconv: Any, ours: Contestant, tree: jax_ops.Octree) -> Peers:
    dy, (x, weight, *bias), _ = ours.arguments
    layer = spconv.SubMConv3d(*weight.shape[1:], 3, bias=bool(bias), indice_key="table")
    if bias:
        layer.bias.data = peers.tensor(*bias)
    layer.weight.data = peers.tensor(np.moveaxis(weight, 2, 0).reshape(layer.weight.shape))
    cells = np.column_stack([tree.batch_id(DEPTH, True), tree.coords(DEPTH, True)])
    grid = peers.tensor(cells.astype(np.int32)), [2**DEPTH] * 3, int(cells[:, 0].max()) + 1
    # The result carries the table, so the timed calls do not build it again.
    tabled = layer(spconv.SparseConvTensor(peers.tensor(x), *grid))
    timed: Any = peers.torch_step(
        "spconv",
        lambda x, *_: layer(tabled.replace_feature(x)).features,
        peers.tensor(dy),
        [peers.tensor(x), *layer.parameters()],
        lambda y, dx, dw, *db: (y, dx, np.moveaxis(dw, 0, -1).reshape(weight.shape), *db),
    )

    def check_on_one_thread(_: Any, expected: Any) -> None:
        """On several CPU threads, which is how it is timed, a few of its rows come out wrong."""
        torch = peers.load("torch")
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            timed.check(timed.step(), expected)
        finally:
            torch.set_num_threads(threads)

    return [dataclasses.replace(timed, check=check_on_one_thread)]


def convolution(
    dtype: str,
    channels: int,
    stride: int = 1,
    scan: str = "kinect_bottles",
    size: float = 1,
    with_bias: bool = False,
) -> Workload:
    name, points = _scans.load(scan)
    clouds = _scans.resized(points, size)
    tree = jax_ops.build_octree(clouds, DEPTH)
    rows, pairs = tree.num_rows(DEPTH, True), int((_table(tree, stride) >= 0).sum())
    x, weight = normal(0, (rows, channels), dtype), normal(1, (27, channels, channels), dtype)
    plain: dict[str, Callable[..., jax.Array]] = {
        "im2col": functools.partial(_im2col, stride=stride),
        "tap by tap": functools.partial(_tap_by_tap, stride=stride),
    }
    ours, parameters = functools.partial(_ours, stride=stride), [x, weight]
    if with_bias:
        plain = {name: _with_bias(convolve) for name, convolve in plain.items()}
        ours = functools.partial(_ours_with_bias, stride=stride)
        parameters.append(normal(2, (channels,), dtype))
    steps = training_steps(ours, plain, parameters, (jax.device_put(tree),))

    def others() -> Peers:
        found = peers.using("ocnn", lambda ocnn: _in_ocnn(ocnn, steps[0], clouds, stride))
        if stride != 1:
            return [*found, Missing("spconv", "its strided convolution gives other rows")]
        return [*found, *peers.using("spconv", lambda spconv: _in_spconv(spconv, steps[0], tree))]

    work = Work("FLOP", 2 * pairs * channels**2, 6 * pairs * channels**2)
    about = f"{name}, depth {DEPTH}, {rows} non-empty rows, {pairs} neighbours, {channels} channels"
    about += ", stride 2" * (stride == 2) + ", with a bias" * with_bias
    return Workload(about, [*steps, arithmetic_floor(work, dtype)], x.nbytes, work, others)


def padding(dtype: str, channels: int) -> Workload:
    name, points = _scans.load()
    exact = jax_ops.build_octree(points, DEPTH)
    weight = normal(1, (27, channels, channels), dtype)

    def step(tree: jax_ops.Octree) -> Contestant:
        x = normal(0, (tree.num_rows(DEPTH, True), channels), dtype)
        return training_steps(_ours, {}, (x, weight), (jax.device_put(tree),))[0]

    ours = step(exact)
    padded = step(exact.with_capacity(jax_ops.octree.plan_capacity([exact], headroom=2)))
    padded = dataclasses.replace(padded, name="twice the rows", role=Role.VARIANT, check=None)
    about = f"{name}, depth {DEPTH}, {channels} channels, with and without padding"
    return Workload(about, [ours, padded], ours.arguments[0].nbytes)


def grouped(dtype: str, channels: int, groups: int) -> Workload:
    name, points = _scans.load()
    tree, width = jax_ops.build_octree(points, DEPTH), channels // groups

    def tap_by_tap(x: jax.Array, weight: jax.Array, tree: jax_ops.Octree) -> jax.Array:
        padded = jnp.pad(x, ((0, 1), (0, 0))).reshape(-1, groups, width)
        table, weight = _table(tree), weight.reshape(27, width, groups, width)
        parts = [jnp.einsum("rgi,igo->rgo", padded[table[:, k]], weight[k]) for k in range(27)]
        return sum(parts[1:], parts[0]).reshape(x.shape)

    shapes = (tree.num_rows(DEPTH, True), channels), (27, width, channels)
    steps = training_steps(
        functools.partial(_ours, groups=groups),
        {"tap by tap": tap_by_tap},
        [normal(seed, shape, dtype) for seed, shape in enumerate(shapes)],
        (jax.device_put(tree),),
    )

    def in_ocnn(ocnn: Any) -> Peers:
        dy, (x, weight), _ = steps[0].arguments
        theirs = peers.ocnn_octree([points], DEPTH, on=peers.device())
        if width == 1:
            layer = ocnn.nn.OctreeDWConv(channels, nempty=True)
        else:
            layer = ocnn.nn.OctreeGroupConv(channels, channels, nempty=True, group=groups)
        parts = list(layer.parameters())
        for part, values in zip(parts, np.split(np.asarray(weight), len(parts), 2), strict=True):
            part.data = peers.tensor(values)
        return [
            peers.torch_step(
                "ocnn",
                lambda x, *_: layer(x, theirs, DEPTH),
                peers.tensor(dy),
                [peers.tensor(x), *parts],
                lambda y, dx, *dw: (y, dx, np.concatenate(dw, 2)),
            )
        ]

    about = f"{name}, depth {DEPTH}, {channels} channels in {groups} groups"
    return memory_bound(about, steps, lambda: peers.using("ocnn", in_ocnn))


STANDARD = {
    "octree-32": lambda dtype: convolution(dtype, 32),
    "octree-128": lambda dtype: convolution(dtype, 128),
}
NEIGHBOURS = {
    "octree-channels-3": lambda dtype: convolution(dtype, 3),
    "octree-channels-48": lambda dtype: convolution(dtype, 48),
    "octree-channels-96": lambda dtype: convolution(dtype, 96),
    "octree-stride-2": lambda dtype: convolution(dtype, 32, stride=2),
    "octree-room-32": lambda dtype: convolution(dtype, 32, scan="room_scan1"),
    "octree-room-128": lambda dtype: convolution(dtype, 128, scan="room_scan1"),
    "octree-padding-32": lambda dtype: padding(dtype, 32),
    "octree-padding-128": lambda dtype: padding(dtype, 128),
    "octree-depthwise": lambda dtype: grouped(dtype, 64, 64),
    "octree-groups": lambda dtype: grouped(dtype, 64, 8),
}
SWEEP = {"octree-conv": lambda dtype, size: convolution(dtype, 32, size=size)}
GPU = {
    "octree-32": lambda dtype, size: convolution(dtype, 32, size=32 * size, with_bias=True),
    "octree-128": lambda dtype, size: convolution(dtype, 128, size=8 * size, with_bias=True),
}
