"""PrRoI pooling and RoIAlign, on one map and on a pyramid, with references in rational numbers."""

import dataclasses
import functools
import math
from fractions import Fraction

import jax
import numpy as np

from jax_ops import prroi_pool, prroi_pool_pyramid, roi_align, roi_align_pyramid
from tests.support.arrays import f64, normal, wide
from tests.support.case import Case
from tests.support.entry import Entry
from tests.support.kernels import WIDE_LOAD, WIDE_STORE
from tests.support.sharding import Layout
from tests.support.stored_inputs import values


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


def sampled_weights(low, high, bins, size, sampling_ratio, aligned):
    """The same for RoIAlign, sample by sample, by torchvision's rules."""
    low, high = (edge - Fraction(aligned, 2) for edge in (low, high))
    is_widened = not aligned and high - low < 1
    length = 1 if is_widened else high - low
    tables, count = np.zeros((3, bins, size)), sampling_ratio or math.ceil(Fraction(length) / bins)
    for p, sample in np.ndindex(bins, max(count, 0) * (size > 0)):
        place = (p + Fraction(2 * sample + 1, 2 * count)) / bins
        t, by_high = low + place * length, 0 if is_widened else place
        if 0 <= t < size - 1:
            j, part = divmod(t, 1)
            tables[0, p, j : j + 2] += float(1 - part), float(part)
            tables[1:, p, j : j + 2] += np.outer([float(1 - by_high), float(by_high)], [-1, 1])
        elif -1 <= t <= size:
            tables[0, p, 0 if t < 0 else -1] += 1
    return tables / max(count, 1)


def reference(x, rois, output_size, spatial_scale=1.0, layout="NHWC", **sampling):
    """With a `sampling_ratio` and `aligned`, it is RoIAlign's."""
    weigh = functools.partial(sampled_weights, **sampling) if sampling else exact_weights
    to_last = (lambda a: np.moveaxis(a, -3, -1)) if layout == "NCHW" else (lambda a: a)
    to_layout = (lambda a: np.moveaxis(a, -1, -3)) if layout == "NCHW" else (lambda a: a)
    images = to_last(f64(x))[None] if x.ndim == 3 else to_last(f64(x))
    boxes = {}
    for place in np.ndindex(rois.shape[:-1]):
        row = f64(rois[place])
        image = int(row[0]) if len(row) == 5 else place[0] * (rois.ndim == 3)
        x1, y1, x2, y2 = (Fraction(value) * Fraction(spatial_scale) for value in row[-4:])
        if image >= 0 and (sampling or (x2 > x1 and y2 > y1)):
            down = weigh(y1, y2, output_size[0], images.shape[1])
            boxes[place] = image, down, weigh(x1, x2, output_size[1], images.shape[2])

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


def kernels_of(prefix, maps, layout):
    """The fields of a case that name its kernels, and the sizes that no other buffer fixes."""
    plane = (-3, -2) if layout == "NHWC" else (-2, -1)
    # Each kernel's buffers: the maps or their gradients, the boxes or theirs, and the bins.
    kinds = {"forward": "x" * maps + "ry", "backward": "ry" + "x" * maps}
    kinds["box_backward"] = "x" * maps + "ryr"
    free = {
        f"{prefix}_{name}": {
            (n, axis) for n, kind in enumerate(own) if kind != "r" for axis in plane
        }
        for name, own in kinds.items()
    }
    kernels, both = tuple(free), f"{prefix}_both_backward"
    free[both] = {(maps + 1, axis) for axis in plane}
    if maps == 1:  # The number of images.
        for kernel, own in zip(kernels, kinds.values(), strict=True):
            free[kernel].add((own.index("x"), -4))
    if prefix == "prroi":  # Four columns of boxes in place of five.
        free[kernels[0]].add((1, -1))
        free[kernels[1]].add((0, -1))
    return {"kernels": kernels, "fused_kernels": (kernels[0], both), "free_axes": free}


def with_one_gradient(case, index):
    """Of the maps, or of the last argument, which is the boxes. The CPU has a kernel for each."""
    own = np.s_[:-1] if index == 0 else np.s_[-1:]

    def exact(*arrays):
        y, vjp = case.reference(*arrays)
        return y, lambda dy: vjp(dy)[own]

    kernels = case.kernels[0], case.kernels[1 + index]
    changes = {"reference": exact, "differentiable": case.differentiable[own]}
    return dataclasses.replace(case, **changes, kernels=kernels, fused_kernels=())


def make_case(form, shape, boxes, output_size=(2, 3), spatial_scale=1.0, layout="NHWC", **sampling):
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
        if sampling:  # Some are narrow, or turned round.
            rois[..., 2:] -= (rois[..., 2:] - corner) * rng.choice(
                [0, 0, 0, 0.9, 1.8], corner.shape
            )
        rois /= spatial_scale
        if form == "indexed":
            rois = np.column_stack([(np.arange(boxes) + 1) % (images + 1) - 1, rois])
        return x[0] if form == "single" else x, rois.astype(wide(dtype))

    functions = roi_align if sampling else prroi_pool, reference
    op, exact = (functools.partial(function, **options, **sampling) for function in functions)
    fields = kernels_of("roi_align" if sampling else "prroi", 1, layout)
    channels = layout.index("C") - (form == "single")
    return Case(
        op, make, exact, (0, 1), shardable=int(form == "per-image"), symbolic=(channels,), **fields
    )


def levels_of(rois, finest_scale, count):
    """mmdetection's rule, as it states it."""
    sides = np.sqrt(np.prod(f64(rois[..., -2:]) - f64(rois[..., -4:-2]), -1))
    return np.clip(np.floor(np.log2(sides / finest_scale + 1e-6)), 0, count - 1).astype(int)


def pyramid_reference(
    maps, rois, output_size, scales, levels, aligned=False, layout="NHWC", **sampling
):
    passes = []
    for level, (x, scale) in enumerate(zip(maps, scales, strict=True)):
        own, rules = f64(rois), sampling and sampling | {"aligned": aligned}
        own[..., -4:] -= 0.5 * (aligned and not sampling) / scale
        own[levels != level, -4:] = -9 / scale  # A box of no area outside the map gives zeros.
        passes.append(reference(x, own, output_size, scale, layout, **rules))

    def vjp(dy):
        dmaps, drois = zip(*(each(dy) for _, each in passes), strict=True)
        return *dmaps, sum(drois)

    return sum(y for y, _ in passes), vjp


def make_pyramid(form, shape, boxes, count=2, layout="NHWC", aligned=True, **sampling):
    """The arguments are the maps and the boxes. `shape` is the finest map's (N, H, W, C)."""
    images, height, width, channels = shape
    scales = [2.0**-level for level in range(count)]
    finest_scale = 0.8 * (height * width) ** 0.5 / 2**count
    shapes = [(images, height >> level, width >> level, channels) for level in range(count)]
    options = {"aligned": aligned, "layout": layout, **sampling}
    pool = roi_align_pyramid if sampling else prroi_pool_pyramid

    def make(rng, dtype):
        drawn = [make_case(form, own, boxes, layout=layout).make(rng, dtype) for own in shapes]
        return *(x for x, _ in drawn), drawn[0][1]

    def op(*arrays, implementation):
        chosen = options | {"finest_scale": finest_scale, "implementation": implementation}
        return pool(arrays[:-1], arrays[-1], (2, 3), scales, **chosen)

    def exact(*arrays):
        levels = levels_of(arrays[-1], finest_scale, count)
        return pyramid_reference(arrays[:-1], arrays[-1], (2, 3), scales, levels, **options)

    fields = kernels_of("roi_align" if sampling else "prroi_pyramid", count, layout)
    return Case(
        op, make, exact, tuple(range(count + 1)), shardable=int(form == "per-image"), **fields
    )


PTX = [
    (r"(Pool|Spread)I\w*Lb1E", 8, [WIDE_LOAD, WIDE_STORE]),
    (r"DifferentiateRowsI\w*Lb1E", 4, [WIDE_LOAD]),
]


CASES = {
    "indexed": make_case("indexed", (2, 6, 7, 11), 5, spatial_scale=0.5),
    "per-image-nchw": make_case("per-image", (4, 5, 6, 3), 2, layout="NCHW"),
    "pyramid": make_pyramid("per-image", (4, 8, 6, 3), 5),
    "roi-align": make_case("per-image", (4, 6, 7, 5), 3, sampling_ratio=2, aligned=True),
}
FORMS = {
    "one-map": make_case("indexed", (2, 17, 9, 21), 9),
    "pyramid": make_pyramid("indexed", (2, 12, 9, 70), 9, layout="NCHW"),
    "roi-align": make_case(
        "indexed", (2, 17, 9, 21), 19, layout="NCHW", sampling_ratio=3, aligned=True
    ),
}
EDGES = {
    **{
        f"{name}-{layout}": make_case(*arguments, layout=layout)
        for layout in ("NHWC", "NCHW")
        for name, arguments in {
            "single": ("single", (1, 9, 8, 1), 3, (1, 1)),
            "every-block": ("indexed", (2, 7, 19, 253), 26, (5, 4)),
            "few-boxes": ("per-image", (2, 9, 8, 144), 2, (7, 7)),
            "large-map": ("single", (1, 53, 47, 17), 40),
            "no-boxes": ("indexed", (2, 4, 4, 3), 0),
            "no-channels": ("per-image", (2, 4, 4, 0), 2),
            "no-pixels": ("single", (1, 0, 4, 3), 2),
        }.items()
    },
    "pyramid-nchw": make_pyramid("indexed", (2, 17, 24, 19), 30, 3, "NCHW", aligned=False),
    "pyramid-of-four": make_pyramid("single", (1, 32, 24, 8), 30, 4),
    "pyramid-with-an-empty-top": make_pyramid("single", (1, 3, 24, 2), 9, 3),
    "pyramid-without-boxes": make_pyramid("indexed", (2, 4, 4, 3), 0),
    **{
        f"{name}-gradient-of-{what}": with_one_gradient(case, index)
        for name, case in FORMS.items()
        for index, what in enumerate(["maps", "boxes"])
    },
    "many-boxes-in-a-band": make_case("indexed", (5, 6, 40, 4), 1100, (1, 2)),
    "adaptive": make_case("indexed", (2, 19, 23, 19), 20, sampling_ratio=0, aligned=False),
    "adaptive-aligned": make_case("single", (1, 19, 1, 8), 20, sampling_ratio=0, aligned=True),
    "samples-of-no-pixels": make_case("single", (1, 0, 4, 3), 2, sampling_ratio=1, aligned=True),
    "roi-align-pyramid": make_pyramid("indexed", (2, 17, 24, 8), 30, 3, sampling_ratio=2),
    "no-images": make_case("per-image", (0, 4, 4, 3), 2),
    "one-pixel": make_case("single", (1, 1, 1, 5), 4),
}
LAYOUTS = {
    "per-image": Layout(
        make_case("per-image", (1, 5, 6, 4), 2).op,
        lambda rng, i, _: make_case("per-image", (i, 5, 6, 4), 2).make(rng, np.float32),
        "i,i->i",
        shared_gradients=0,
    ),
    "pyramid": Layout(
        make_pyramid("per-image", (1, 8, 6, 4), 3).op,
        lambda rng, i, _: make_pyramid("per-image", (i, 8, 6, 4), 3).make(rng, np.float32),
        "i,i,i->i",
        shared_gradients=0,
    ),
}
LARGES = {
    "tracker": make_case("per-image", (30, 36, 36, 256), 16, (5, 5)),
    "detector": make_case("indexed", (2, 50, 84, 256), 512, (7, 7), layout="NCHW"),
    "pyramid": make_pyramid("indexed", (2, 50, 84, 256), 256, 4),
}

PLANS = {
    "indexed": make_case("indexed", (2, 20, 24, 64), 90, (7, 7)),
    "pyramid": make_pyramid("indexed", (2, 48, 40, 64), 40),
}


def random_case(draw):
    sampling = {"sampling_ratio": draw.size(4), "aligned": draw.flag()} if draw.flag() else {}
    return make_case(
        form=draw.one_of("indexed", "per-image", "single"),
        shape=(draw.size(3, 1), draw.size(14), draw.size(14), draw.size(90)),
        boxes=draw.size(6),
        output_size=(draw.size(5, 1), draw.size(5, 1)),
        spatial_scale=draw.one_of(1.0, 0.0625, 0.3, 2.5),
        layout=draw.one_of("NHWC", "NCHW"),
        **sampling,
    )


def programs():
    boxes = 3 * values(4, 2, 4) + np.float32([2, 2, 6, 6])
    image = values(4, 5, 6, 3)

    def every_gradient(x, boxes):
        """Both, and each by itself, since the CPU has three kernels for them."""
        fixed_x, fixed_boxes = jax.lax.stop_gradient((x, boxes))
        return (
            roi_align(x, boxes, (2, 3), 0.5)
            + roi_align(x, fixed_boxes, (2, 3), 0.4, sampling_ratio=2, aligned=True)
            + roi_align(fixed_x, boxes, (2, 3), 0.3, sampling_ratio=1)
            + prroi_pool(x, boxes, (2, 3), 0.5)
            + prroi_pool(x, boxes, (2, 3), 0.5, aligned=True)
        )

    return {
        "roi_align": (every_gradient, image, boxes),
        "prroi_pool": (
            lambda x, boxes: prroi_pool(x, boxes, (2, 3), 0.5),
            values(4, 5, 6, 3),
            boxes,
        ),
        "prroi_pool_indexed": (
            lambda x, boxes: prroi_pool(x, boxes, 2, layout="NCHW"),
            values(4, 3, 5, 6),
            np.column_stack([np.float32([3, 0, 1, 0]), boxes[:, 0]]),
        ),
        "prroi_pool_pyramid": (
            lambda fine, coarse, boxes: prroi_pool_pyramid(
                [fine, coarse], boxes, 2, (0.5, 0.25), finest_scale=2, aligned=True
            ),
            values(4, 5, 6, 3),
            values(4, 3, 3, 3, seed=2),
            boxes,
        ),
    }


def long_sums(rng):
    """The gradient of a map that many sets of boxes share."""
    sets = np.abs(normal(rng, (256, 2, 4))) + np.float32([0, 0, 4, 4])

    def pool(x):
        return jax.vmap(lambda boxes: prroi_pool(x, boxes, 2))(sets)

    return {"boxes": (pool, normal(rng, (8, 8, 8)))}


ENTRY = Entry(
    sources=["jax_ops/_ops/prroi", "jax_ops/_ops/boxes.py", "csrc/prroi"],
    cases=CASES,
    edges=EDGES,
    layouts=LAYOUTS,
    larges=LARGES,
    plans=PLANS,
    random={"shapes": random_case},
    ptx=PTX,
    programs=programs,
    long_sums=long_sums,
)
