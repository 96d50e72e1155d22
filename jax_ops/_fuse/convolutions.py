"""Finds convolutions and max pooling."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_ops._fuse import index as indices
from jax_ops._fuse.algebra import ONE
from jax_ops._fuse.graph import Graph, Node, Value
from jax_ops._fuse.index import Index, Unknown
from jax_ops._fuse.matches import Arrays, Findings, Match, NearMiss, require_plain_floats
from jax_ops._fuse.tails import Tail, longer_tails
from jax_ops._ops.conv import kernels, max_pool
from jax_ops._ops.conv.window import Window


class Convolution:
    """A node of two-dimensional convolution, seen as one of NHWC images by an HWIO kernel."""

    def __init__(self, node: Node) -> None:
        params, (x, kernel), y = node.params, node.inputs, node.output
        if len(x.shape) != 4:
            raise Unknown(f"it has {len(x.shape) - 2} spatial axes, not 2")
        require_plain_floats(x, kernel, y)
        if y.dtype != x.dtype:
            raise Unknown(f"it gives {y.dtype} from {x.dtype}")
        if params["batch_group_count"] != 1:
            raise Unknown("it has groups along the batch")
        self.node, self.x, self.kernel = node, x, kernel
        self.spread, self.groups = params["lhs_dilation"], params["feature_group_count"]
        self.is_transposed = max(self.spread) > 1
        if self.is_transposed and max(params["window_strides"]) > 1:
            raise Unknown("it is both strided and transposed")
        of_x, of_kernel, of_y = params["dimension_numbers"]
        self.x_order = of_x[0], *of_x[2:], of_x[1]
        self.kernel_order = *of_kernel[2:], of_kernel[1], of_kernel[0]
        self.y_order = of_y[0], *of_y[2:], of_y[1]
        self.kernel_shape = tuple(kernel.shape[axis] for axis in self.kernel_order)
        padding = tuple((int(before), int(after)) for before, after in params["padding"])
        self.window = Window(
            self.kernel_shape[:2], params["window_strides"], params["rhs_dilation"], padding
        )

    @property
    def x_shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape[axis] for axis in self.x_order)

    @property
    def x_index(self) -> Index:
        return indices.of_axes(self.x.shape, map(self.x_order.index, range(4)))

    @property
    def empty_tail(self) -> Tail:
        y = self.node.output
        index = indices.of_axes(y.shape, map(self.y_order.index, range(4)))
        return Tail(y, index, [y.shape[axis] for axis in self.y_order])

    def kernel_array(self, arrays: Arrays) -> jax.Array:
        return jnp.transpose(arrays[self.kernel], self.kernel_order)

    def describe(self) -> str:
        extras = {"strides": self.window.strides, "dilation": self.window.dilation}
        extras["transposed by"] = self.spread
        parts = [f"{name} {tuple(values)}" for name, values in extras.items() if max(values) > 1]
        parts += [f"{self.groups} groups"] * (self.groups > 1)
        return ", ".join([f"{self.x_shape} by {self.kernel_shape}", *parts])


def _as_transpose(conv: Convolution, kernel: jax.Array) -> tuple[jax.Array, Window]:
    """The strided convolution whose transpose is one over images with zeros between the pixels."""
    height, width, inputs, features = kernel.shape
    in_groups = kernel[::-1, ::-1].reshape(height, width, inputs, conv.groups, -1)
    swapped = in_groups.swapaxes(2, 4).reshape(height, width, features // conv.groups, -1)
    sides = zip(conv.window.spans, conv.window.padding, strict=True)
    padding = tuple((span - 1 - before, span - 1 - after) for span, (before, after) in sides)
    return swapped, conv.window._replace(strides=conv.spread, padding=padding)


def _convolve(conv: Convolution, tail: Tail, arrays: Arrays) -> list[jax.Array]:
    kernel, window, size = conv.kernel_array(arrays), conv.window, None
    if conv.is_transposed:
        (kernel, window), size = _as_transpose(conv, kernel), tuple(tail.frame[1:3])
    epilogue = kernels.Epilogue(
        None if tail.scale == ONE else tail.vector(tail.scale, arrays),
        tail.vector(tail.offset, arrays) if tail.offset else None,
        tail.residual_array(arrays),
    )
    precision = conv.node.params["precision"]
    options = kernels.Options("auto", window, conv.groups, precision, size, tail.relu)
    x = jnp.transpose(arrays[conv.x], conv.x_order)
    return [tail.finish(kernels.convolve(x, kernel, epilogue, options=options))]


def _match_convolution(node: Node, findings: Findings) -> Match:
    conv = Convolution(node)
    *_, tail = conv.empty_tail, *longer_tails(conv.empty_tail, findings.claimed)
    return Match(
        "conv",
        node,
        conv.describe() + tail.describe(),
        nodes=[node, *tail.nodes],
        inputs=[*node.inputs, *tail.inputs],
        outputs=[tail.end],
        run=functools.partial(_convolve, conv, tail),
    )


def _pool(
    x: Value, y: Value, order: Sequence[int], window: Window, arrays: Arrays
) -> list[jax.Array]:
    """`order` has the axes of the batch, then the window's two, and then the channels."""
    images = jnp.transpose(arrays[x], order)
    images = images.reshape(math.prod(images.shape[:-3]), *images.shape[-3:])
    pooled = max_pool.max_pool(images, options=max_pool.Options("auto", window))
    pooled = pooled.reshape([y.shape[axis] for axis in order])
    return [pooled.transpose([*map(order.index, range(len(order)))])]


def _match_pooling(node: Node, _: Findings) -> Match:
    params, x = node.params, node.inputs[0]
    require_plain_floats(x, node.output)
    if max(*params["base_dilation"], *params["window_dilation"], 1) > 1:
        raise Unknown("it is dilated")
    taps, strides, padding = (
        params["window_dimensions"],
        params["window_strides"],
        params["padding"],
    )
    axes = range(len(x.shape))
    sliding = [a for a in axes if (taps[a], strides[a], *padding[a]) != (1, 1, 0, 0)]
    if len(sliding) == 1 and sliding[0] > 0 and len(axes) == 4:  # As a window of 2x1 does.
        sliding = [2, 3] if sliding == [3] else [1, 2]
    others = [axis for axis in axes if axis not in sliding]
    if len(sliding) != 2 or not others:
        raise Unknown(f"its window slides along {len(sliding)} of {len(axes)} axes")
    height, width = sliding
    window = Window(
        taps=(taps[height], taps[width]),
        strides=(strides[height], strides[width]),
        dilation=(1, 1),
        padding=tuple((int(padding[axis][0]), int(padding[axis][1])) for axis in sliding),
    )
    order = [*others[:-1], *sliding, others[-1]]
    description = f"{x.shape} by {window.taps}, strides {window.strides}"
    run = functools.partial(_pool, x, node.output, order, window)
    return Match("max_pool", node, description, [node], [x], [node.output], run)


MATCHERS: dict[str, tuple[str, Callable[[Node, Findings], Match]]] = {
    "conv_general_dilated": ("conv", _match_convolution),
    "reduce_window_max": ("max_pool", _match_pooling),
}


def find(graph: Graph, findings: Findings) -> None:
    # From the end, so that a sum of two convolutions joins the later one.
    for node in reversed(graph.nodes):
        if node.name in MATCHERS and node not in findings.claimed:
            kind, match = MATCHERS[node.name]
            try:
                findings.add(match(node, findings))
            except Unknown as error:
                findings.near_misses.append(NearMiss(kind, node, str(error)))
