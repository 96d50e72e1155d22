"""Convolution of images, with what the fuse pass joins to it, and max pooling."""

import functools
import math

import jax
import numpy as np

from jax_ops import conv
from jax_ops._ops.conv import kernels, max_pool
from jax_ops._ops.conv.window import Window
from tests.support.arrays import f64, normal, wide
from tests.support.case import Case
from tests.support.entry import Entry
from tests.support.sharding import Layout
from tests.support.stored_inputs import values

KERNELS = "conv_forward", "conv_transposed", "conv_kernel_gradient"
POOLING = "window_max_forward", "window_max_backward"
# Whatever lies outside an image is padding, so a kernel takes any height and width.
_PLANES = {(buffer, axis) for buffer in range(6) for axis in (-3, -2)}


def window_of(taps, strides=1, padding=0, dilation=1):
    taps, strides, dilation = (
        tuple(np.broadcast_to(own, 2).tolist()) for own in (taps, strides, dilation)
    )
    return Window(
        taps, strides, dilation, tuple(map(tuple, np.broadcast_to(padding, (2, 2)).tolist()))
    )


def places(window, size):
    """For each tap, the outputs for which it lies within the image, and the inputs there."""
    for tap in np.ndindex(*window.taps):
        sides = []
        for side in (0, 1):
            span = (window.taps[side] - 1) * window.dilation[side] + 1
            starts = np.arange(
                -window.padding[side][0],
                size[side] + window.padding[side][1] - span + 1,
                window.strides[side],
            )
            inputs = starts + tap[side] * window.dilation[side]
            (outputs,) = np.nonzero((inputs >= 0) & (inputs < size[side]))
            sides.append((outputs, inputs[outputs], len(starts)))
        outputs, inputs, counts = zip(*sides, strict=True)
        yield tap, (slice(None), *np.ix_(*outputs)), (slice(None), *np.ix_(*inputs)), counts


class Reference:
    """The three products, in float64, for images of one size."""

    def __init__(self, window, groups, size):
        self.taps, self.groups, self.size = list(places(window, size)), groups, size
        self.output_size = self.taps[0][3]

    def _grouped(self, array):
        return array.reshape(*array.shape[:-1], self.groups, array.shape[-1] // self.groups)

    def forward(self, x, kernel):
        y = np.zeros((len(x), *self.output_size, kernel.shape[3]))
        for tap, outputs, inputs, _ in self.taps:
            operands = self._grouped(x[inputs]), self._grouped(kernel[tap])
            y[outputs] += np.einsum("nhwgi,igo->nhwgo", *operands).reshape(y[outputs].shape)
        return y

    def transposed(self, y, kernel):
        x = np.zeros((len(y), *self.size, kernel.shape[2] * self.groups))
        for tap, outputs, inputs, _ in self.taps:
            operands = self._grouped(y[outputs]), self._grouped(kernel[tap])
            x[inputs] += np.einsum("nhwgo,igo->nhwgi", *operands).reshape(x[inputs].shape)
        return x

    def kernel_gradient(self, x, y, shape):
        gradient = np.zeros(shape)
        for tap, outputs, inputs, _ in self.taps:
            operands = self._grouped(x[inputs]), self._grouped(y[outputs])
            gradient[tap] = np.einsum("nhwgi,nhwgo->igo", *operands).reshape(shape[2:])
        return gradient


def _precision(exact):
    """By default a GPU would use TF32, and the CPU uses Winograd's algorithm."""
    return "highest" if exact or jax.default_backend() == "gpu" else None


def make_case(shape, features, window, groups=1, exact=False):
    kernel_shape = *window.taps, shape[3] // groups, features
    products = Reference(window, groups, shape[1:3])

    def make(rng, dtype):
        kernel = normal(rng, kernel_shape) / math.sqrt(max(math.prod(kernel_shape[:3]), 1))
        return normal(rng, shape, dtype), kernel.astype(dtype), normal(rng, features, wide(dtype))

    def reference(x, kernel, bias):
        x, kernel, bias = map(f64, (x, kernel, bias))

        def vjp(dy):
            dkernel = products.kernel_gradient(x, dy, kernel_shape)
            return products.transposed(dy, kernel), dkernel, dy.sum((0, 1, 2))

        return products.forward(x, kernel) + bias, vjp

    options = {name: getattr(window, name) for name in ("strides", "padding", "dilation")}
    return Case(
        lambda *args, implementation: conv(
            *args,
            **options,
            groups=groups,
            precision=_precision(exact),
            implementation=implementation,
        ),
        make,
        reference,
        (0, 1, 2),
        shardable=1,
        roundings=2,  # XLA's sums are rounded before the bias is added.
        free_axes=dict.fromkeys(KERNELS, _PLANES),
        fused_kernels=KERNELS,
        symbolic=(0,),
    )


def make_joined(shape, features, window, groups=1, transposed=False, relu=True):
    """With a scale, an offset and a residual. `shape` is that of the larger images, as in x."""
    products = Reference(window, groups, shape[1:3])
    kernel_shape = *window.taps, shape[3] // groups, features
    source, result = shape, (shape[0], *products.output_size, features)
    apply, pull_back = products.forward, products.transposed
    if transposed:
        source, result, apply, pull_back = result, source, pull_back, apply

    def make(rng, dtype):
        kernel = normal(rng, kernel_shape) / math.sqrt(max(math.prod(kernel_shape[:3]), 1))
        images, kernel = normal(rng, source, dtype), kernel.astype(dtype)
        vectors = normal(rng, (2, result[3]), wide(dtype))
        # Far from the ReLU's corner, where two right results may have different gradients.
        residual = normal(rng, result) + 12 * relu * rng.choice([-1, 1], result)
        return images, kernel, vectors.clip(-1, 1), residual.astype(dtype)

    def op(images, kernel, vectors, residual, *, implementation):
        size = tuple(shape[1:3]) if transposed else None
        options = kernels.Options(implementation, window, groups, _precision(False), size, relu)
        epilogue = kernels.Epilogue(vectors[0], vectors[1], residual)
        return kernels.convolve(images, kernel, epilogue, options=options)

    def reference(*arrays):
        images, kernel, (scale, offset), residual = map(f64, arrays)
        sums = apply(images, kernel)
        z = sums * scale + offset + residual
        passes = z > 0 if relu else True

        def vjp(dy):
            dz = dy * passes
            both = (dz * scale, images) if transposed else (images, dz * scale)
            dvectors = np.stack([(dz * sums).sum((0, 1, 2)), dz.sum((0, 1, 2))])
            dkernel = products.kernel_gradient(*both, kernel_shape)
            return pull_back(dz * scale, kernel), dkernel, dvectors, dz

        return z * passes, vjp

    free = dict.fromkeys(KERNELS, _PLANES)
    return Case(
        op, make, reference, (0, 1, 2, 3), (), 1, 4, free, fused_kernels=KERNELS, symbolic=(0,)
    )


def make_pooling(shape, window):
    taps = list(places(window, shape[1:3]))

    def reference(x):
        x = f64(x)
        y = np.full((len(x), *taps[0][3], shape[3]), -np.inf)
        winners = np.full(y.shape, -1)
        for number, (_, outputs, inputs, _) in enumerate(taps):
            winners[outputs] = np.where(x[inputs] > y[outputs], number, winners[outputs])
            y[outputs] = np.maximum(y[outputs], x[inputs])

        def vjp(dy):
            dx = np.zeros(x.shape)
            for number, (_, outputs, inputs, _) in enumerate(taps):
                dx[inputs] += dy[outputs] * (winners[outputs] == number)
            return (dx,)

        return y, vjp

    def op(x, *, implementation):
        return max_pool.max_pool(x, options=max_pool.Options(implementation, window))

    # Few distinct values, so that many windows have a tie.
    make = lambda rng, dtype: (rng.integers(-3, 4, shape).astype(dtype),)  # noqa: E731
    free = dict.fromkeys(POOLING, _PLANES)
    return Case(op, make, reference, (0,), (), 1, 2, free, fused_kernels=POOLING, symbolic=(0,))


SAME, HALVING = window_of(3, padding=1), window_of(3, 2, 1)
CASES = {
    "strided": make_case((4, 5, 6, 6), 7, HALVING),
    "joined": make_joined((4, 10, 13, 3), 7, window_of(2, 2), transposed=True),
    "pooling": make_pooling((4, 5, 6, 5), HALVING),
}
EDGES = {
    "winograd": make_case((2, 9, 37, 70), 134, SAME),
    "winograd-uneven-padding": make_case(
        (3, 21, 10, 17), 18, window_of(3, padding=[[0, 7], [-1, 2]])
    ),
    "winograd-joined": make_joined((2, 7, 8, 16), 20, SAME),
    "highest": make_case((2, 7, 6, 70), 133, SAME, exact=True),
    "stem": make_case((2, 30, 23, 3), 37, window_of(7, 2, 3)),
    "stem-transposed-joined": make_joined((2, 9, 12, 2), 9, window_of(4, 2, 1), transposed=True),
    "pointwise": make_case((3, 20, 19, 300), 21, window_of(1)),
    "pointwise-strided": make_joined((2, 7, 8, 12), 24, window_of(1, 2), relu=False),
    "dilated": make_case((2, 13, 14, 9), 10, window_of((2, 3), (3, 2), [[4, 0], [1, 5]], (3, 2))),
    "cropping": make_case((2, 9, 9, 10), 5, window_of(2, 1, -2)),
    "groups": make_case((2, 6, 7, 12), 18, HALVING, groups=3),
    "groups-transposed": make_joined((4, 4, 5, 4), 6, window_of(2, 2), 2, transposed=True),
    "depthwise": make_case((3, 11, 9, 75), 75, window_of(5, 2, 2), groups=75),
    "depthwise-joined": make_joined((2, 6, 7, 9), 9, window_of(3, 1, 2, 2), groups=9),
    "depthwise-multiplier": make_case((2, 5, 5, 4), 8, SAME, groups=4),
    "only-padding": make_case((2, 0, 3, 5), 4, window_of(1, 1, 1)),
    "no-outputs": make_case((2, 2, 5, 3), 4, window_of(3)),
    "no-samples": make_case((0, 4, 4, 3), 4, SAME),
    "no-channels": make_case((2, 4, 4, 0), 4, SAME),
    "no-features": make_case((2, 4, 4, 3), 0, SAME),
    "pooling-in-bands": make_pooling((2, 41, 9, 37), HALVING),
    "pooling-with-gaps": make_pooling((2, 10, 11, 3), window_of((2, 1), (3, 2))),
    "pooling-overlapping": make_pooling((1, 40, 6, 8), window_of(5, 1, 2)),
}
LAYOUTS = {
    "batch": Layout(
        CASES["strided"].op,
        lambda rng, i, _: make_case((i, 5, 6, 6), 7, HALVING).make(rng, np.dtype(np.float32)),
        "i,,->i",
        shared_gradients=2,
    )
}
LARGES = {"resnet": make_case((8, 56, 56, 64), 128, HALVING)}


def random_case(draw):
    def pair(most, least=1):
        return draw.size(most, least), draw.size(most, least)

    is_plain = draw.flag()
    padding = [pair(3, 0), pair(3, 0)]
    window = window_of(3, 1, padding) if is_plain else window_of(pair(4), pair(3), padding, pair(2))
    groups = 1 if is_plain else draw.one_of(1, 1, 2, 9)
    inputs, features = (1, 1) if groups == 9 else (draw.size(40, 1), draw.size(40, 1))
    shape = draw.size(3, 1), *pair(14, 7), groups * inputs
    if draw.flag():
        return make_case(shape, groups * features, window, groups)
    return make_joined(shape, groups * features, window, groups, transposed=draw.flag())


def programs():
    pool = functools.partial(max_pool.max_pool, options=max_pool.Options("auto", HALVING))

    def joined(x, kernel, vector):
        options = kernels.Options("auto", SAME, 1, "highest", relu=True)
        return pool(
            kernels.convolve(x, kernel, kernels.Epilogue(vector, vector, x), options=options)
        )

    strided = functools.partial(conv, strides=2, groups=2, precision="highest")
    return {
        "conv": (strided, values(4, 5, 6, 4), values(3, 2, 2, 6), values(6)),
        "conv_joined": (joined, values(4, 5, 6, 3), values(3, 3, 3, 3, seed=2), values(3)),
    }


def long_sums(rng):
    array = functools.partial(normal, rng)
    return {
        "direct": (
            functools.partial(conv, strides=2),
            array((8, 40, 40, 40)),
            array((3, 3, 40, 150)),
            array(150),
        ),
        "winograd": (conv, array((8, 40, 40, 32)), array((3, 3, 32, 32))),
        "depthwise": (
            functools.partial(conv, groups=64),
            array((8, 40, 40, 64)),
            array((3, 3, 1, 64)),
        ),
    }


ENTRY = Entry(
    sources=["jax_ops/_ops/conv", "csrc/conv", "csrc/winograd", "csrc/window_max"],
    cases=CASES,
    edges=EDGES,
    layouts=LAYOUTS,
    larges=LARGES,
    plans={},
    random={"shapes": random_case},
    ptx=[],
    programs=programs,
    long_sums=long_sums,
)
