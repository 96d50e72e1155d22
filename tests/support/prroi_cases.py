"""Exact references for PrRoI pooling, on one map and on a pyramid, and the cases made of them."""

import functools
import math
from fractions import Fraction

import numpy as np

from jax_ops import prroi_pool, prroi_pool_pyramid
from tests.support.contract import Case
from tests.support.helpers import f64, normal, wide

KERNELS = "prroi_forward", "prroi_backward", "prroi_box_backward"


@functools.cache
def exact_weights(low, high, bins, size):
    """Weights and their derivatives by both edges, from the tent's integral in rational numbers."""

    def tent(t):
        return max(1 - abs(t), 0)

    def integral(t):
        return Fraction(tent(t) ** 2, 2) if t < 0 else 1 - Fraction(tent(t) ** 2, 2)

    tables, width = np.zeros((3, bins, size)), (high - low) / bins
    for p in range(bins):
        u, v = low + p * width, low + (p + 1) * width
        for j in range(max(math.floor(u), 0), min(math.ceil(v) + 1, size)):
            w = (integral(v - j) - integral(u - j)) / width
            by_u, by_v = (w - tent(u - j)) / width, (tent(v - j) - w) / width
            by_high = (by_u * p + by_v * (p + 1)) / bins
            tables[:, p, j] = w, by_u + by_v - by_high, by_high
    return tables


def reference(x, rois, output_size, spatial_scale=1.0, layout="NHWC"):
    to_last = (lambda a: np.moveaxis(a, -3, -1)) if layout == "NCHW" else (lambda a: a)
    to_layout = (lambda a: np.moveaxis(a, -1, -3)) if layout == "NCHW" else (lambda a: a)
    images = to_last(f64(x))[None] if x.ndim == 3 else to_last(f64(x))
    boxes = {}
    for place in np.ndindex(rois.shape[:-1]):
        row = f64(rois[place])
        image = int(row[0]) if len(row) == 5 else place[0] * (rois.ndim == 3)
        x1, y1, x2, y2 = (Fraction(value) * Fraction(spatial_scale) for value in row[-4:])
        if image >= 0 and x2 > x1 and y2 > y1:
            down = exact_weights(y1, y2, output_size[0], images.shape[1])
            boxes[place] = image, down, exact_weights(x1, x2, output_size[1], images.shape[2])

    def pool(image, down, across):
        return np.einsum("ph,hwc,qw->pqc", down, images[image], across, optimize=True)

    y = np.zeros((*rois.shape[:-1], *output_size, images.shape[3]))
    for place, (image, down, across) in boxes.items():
        y[place] = pool(image, down[0], across[0])

    def vjp(dy):
        dy, dx, drois = to_last(dy), np.zeros_like(images), np.zeros(rois.shape)
        for place, (image, down, across) in boxes.items():
            dx[image] += np.einsum("ph,pqc,qw->hwc", down[0], dy[place], across[0], optimize=True)
            for column, (i, j) in zip(range(-4, 0), ((0, 1), (1, 0), (0, 2), (2, 0)), strict=True):
                change = pool(image, down[i], across[j])
                drois[place][column] = spatial_scale * np.vdot(change, dy[place])
        return to_layout(dx).reshape(x.shape), drois

    return to_layout(y), vjp


def make_case(form, shape, boxes, output_size=(2, 3), spatial_scale=1.0, layout="NHWC"):
    """`shape` is (N, H, W, C), whatever the layout."""
    images, height, width, _ = shape
    options = {"output_size": output_size, "spatial_scale": spatial_scale, "layout": layout}

    def make(rng, dtype):
        x = normal(rng, shape, dtype)
        x = np.moveaxis(x, -1, 1) if layout == "NCHW" else x
        lead = (images, boxes) if form == "per-image" else (boxes,)
        extent = np.array([width + 1, height + 1])
        corner = rng.uniform(-0.2, 0.7, (*lead, 2)) * extent
        rois = np.concatenate([corner, corner + rng.uniform(0.1, 0.7, (*lead, 2)) * extent], -1)
        rois /= spatial_scale
        if form == "indexed":
            rois = np.column_stack([(np.arange(boxes) + 1) % (images + 1) - 1, rois])
        return x[0] if form == "single" else x, rois.astype(wide(dtype))

    op, exact = (functools.partial(function, **options) for function in (prroi_pool, reference))

    def free(x, rois, pooled):
        """The images' number and size, the bins, and four columns of boxes in place of five."""
        plane = (-3, -2) if layout == "NHWC" else (-2, -1)
        return {(x, -4), (rois, -1), *((buffer, axis) for buffer in (x, pooled) for axis in plane)}

    free_axes = dict(zip(KERNELS, (free(0, 1, 2), free(2, 0, 1), free(0, None, 2)), strict=True))
    return Case(op, make, exact, (0, 1), KERNELS, int(form == "per-image"), free_axes=free_axes)


PYRAMID_KERNELS = tuple(f"prroi_pyramid_{name}" for name in ("forward", "backward", "box_backward"))


def levels_of(rois, finest_scale, count):
    """mmdetection's rule, as it states it."""
    sides = np.sqrt(np.prod(f64(rois[..., -2:]) - f64(rois[..., -4:-2]), -1))
    return np.clip(np.floor(np.log2(sides / finest_scale + 1e-6)), 0, count - 1).astype(int)


def pyramid_reference(maps, rois, output_size, scales, levels, aligned=False, layout="NHWC"):
    passes = []
    for level, (x, scale) in enumerate(zip(maps, scales, strict=True)):
        own = f64(rois)
        own[..., -4:] -= 0.5 * aligned / scale
        own[levels != level, -4:] = 0  # A box of no area gives zeros.
        passes.append(reference(x, own, output_size, scale, layout))

    def vjp(dy):
        dmaps, drois = zip(*(each(dy) for _, each in passes), strict=True)
        return *dmaps, sum(drois)

    return sum(y for y, _ in passes), vjp


def make_pyramid(form, shape, boxes, count=2, layout="NHWC", aligned=True):
    """The arguments are the maps and the boxes. `shape` is the finest map's (N, H, W, C)."""
    images, height, width, channels = shape
    scales = [2.0**-level for level in range(count)]
    finest_scale = 0.8 * (height * width) ** 0.5 / 2**count
    shapes = [(images, height >> level, width >> level, channels) for level in range(count)]
    options = {"aligned": aligned, "layout": layout}

    def make(rng, dtype):
        drawn = [make_case(form, own, boxes, layout=layout).make(rng, dtype) for own in shapes]
        return *(x for x, _ in drawn), drawn[0][1]

    def op(*arrays, implementation):
        chosen = options | {"finest_scale": finest_scale, "implementation": implementation}
        return prroi_pool_pyramid(arrays[:-1], arrays[-1], (2, 3), scales, **chosen)

    def exact(*arrays):
        levels = levels_of(arrays[-1], finest_scale, count)
        return pyramid_reference(arrays[:-1], arrays[-1], (2, 3), scales, levels, **options)

    # The maps' height and width, and the bins. Every buffer but the boxes has one such pair.
    plane = (-3, -2) if layout == "NHWC" else (-2, -1)
    places_of_boxes = {count}, {0}, {count, count + 2}
    free_axes = {
        kernel: {(buffer, axis) for buffer in set(range(count + 2)) - places for axis in plane}
        for kernel, places in zip(PYRAMID_KERNELS, places_of_boxes, strict=True)
    }
    moving = tuple(range(count + 1))
    return Case(
        op, make, exact, moving, PYRAMID_KERNELS, int(form == "per-image"), free_axes=free_axes
    )
