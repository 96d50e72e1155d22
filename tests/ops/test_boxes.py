"""The overlap of boxes, and their suppression."""

import functools

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest

from jax_ops import box_iou, nms
from tests.support.arrays import assert_close, assert_equal
from tests.support.data import DATA, load
from tests.support.sharding import mesh_of


def random_boxes(rng, *shape, side=60):
    corners = rng.uniform(0, side, (*shape, 2))
    return np.float32(np.concatenate([corners, corners + rng.uniform(2, 20, (*shape, 2))], -1))


def one_by_one(boxes, scores, threshold, count, classes=0):
    kept, classes = [], np.broadcast_to(classes, len(boxes))
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], 1, np.float64)
    for box in np.argsort(-scores, kind="stable"):
        sides = np.minimum(boxes[kept, 2:], boxes[box, 2:]) - np.maximum(
            boxes[kept, :2], boxes[box, :2]
        )
        shared = np.prod(sides.clip(0), 1, np.float64)
        overlaps = shared > threshold * (areas[kept] + areas[box] - shared)
        if scores[box] > -np.inf and not (overlaps & (classes[kept] == classes[box])).any():
            kept.append(box)
    return np.int32([*kept, *[-1] * count][:count])


@pytest.mark.parametrize("by_class", [False, True])
def test_torchvisions_recorded_indices(by_class):
    data = load(DATA / "roi_align" / "nms.npz")
    classes, kept = (data["classes"], data["kept_by_class"]) if by_class else (None, data["kept"])
    found = nms(data["boxes"], data["scores"], data["threshold"], max_output=700, classes=classes)
    assert found.tolist() == [*kept, *[-1] * (700 - len(kept))]


@pytest.mark.parametrize(
    ("count", "side", "max_output"),
    [(0, 9, 3), (5, 9, 0), (1, 9, 4), (128, 30, 200), (900, 200, 37), (1500, 300, 1500)],
)
def test_against_one_box_at_a_time_with_ties_padding_and_classes(count, side, max_output, rng):
    boxes, classes = random_boxes(rng, count, side=side), rng.integers(-1, 2, count, np.int32)
    scores = rng.choice(np.float32([-np.inf, np.nan, np.inf, -0.0, *range(-5, 40)]), count)
    found = jax.jit(functools.partial(nms, max_output=max_output))(
        boxes, scores, 0.3, classes=classes
    )
    assert_equal(found, one_by_one(boxes, scores, 0.3, max_output, classes))


def test_a_chain_in_which_each_box_decides_the_next():
    boxes = np.float32([[left, 0, left + 4, 1] for left in range(300)])
    assert nms(boxes, -np.arange(300), 0.5, max_output=150).tolist() == list(range(0, 300, 2))


def test_an_overlap_at_the_threshold_falls_as_in_torchvision():
    """In float32, three tenths are a little more than 0.3, and a half is exact."""
    boxes = [[0, 0, 10, 1], [0, 0, 3, 1], [0, 0, 5, 1]]
    assert nms(boxes[:2], [2, 1], 0.3, max_output=2).tolist() == [0, -1]
    assert nms(boxes[::2], [2, 1], 0.5, max_output=2).tolist() == [0, 1]


def test_boxes_without_area_overlap_nothing():
    boxes = np.float32([[0, 0, 4, 4], [1, 1, 1, 1], [1, 1, 1, 1], [3, 3, 0, 0], [0, np.nan, 4, 4]])
    assert nms(boxes, [5, 4, 3, 2, 1], 0, max_output=5).tolist() == [0, 1, 2, 3, 4]
    overlaps, vjp = jax.vjp(box_iou, boxes[1:4], boxes[:4])
    assert not overlaps.any() and np.isfinite(np.concatenate(vjp(overlaps + 1))).all()
    assert np.isnan(box_iou(boxes[4:], boxes)).all()


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_a_sharded_batch_of_images(kind, rng):
    boxes, scores = random_boxes(rng, 4, 200), np.float32(rng.random((4, 200)))
    expected = [one_by_one(*image, 0.4, 90) for image in zip(boxes, scores, strict=True)]
    each = jax.vmap(functools.partial(nms, threshold=0.4, max_output=90))
    with jax.set_mesh(mesh_of("Explicit" if kind == "Manual" else kind)):
        each = jax.shard_map(each, out_specs=jax.P("a")) if kind == "Manual" else each
        assert_equal(
            jax.jit(each)(*jax.device_put((boxes, scores), jax.P("a"))), np.stack(expected)
        )


def test_a_loss_may_take_the_kept_boxes():
    def loss(boxes):
        return boxes[nms(boxes, boxes[:, 2], 0.5, max_output=1)].sum()

    assert jax.grad(loss)(jnp.float32([[0, 0, 4, 4], [0, 0, 5, 4]])).sum(1).tolist() == [0, 4]


def test_the_overlap_is_that_of_the_cells_and_has_its_gradient(x64, rng):
    a, b = (np.round(random_boxes(rng, count, side=12)).astype(np.int32) for count in (5, 7))
    y, x = np.mgrid[:33, :33].reshape(2, -1)
    first, second = (
        np.array([(x1 <= x) & (x < x2) & (y1 <= y) & (y < y2) for x1, y1, x2, y2 in own])
        for own in (a, b)
    )
    assert_close(
        box_iou(a, b), (first[:, None] & second).sum(2) / (first[:, None] | second).sum(2), 1e-6
    )
    jax.test_util.check_grads(box_iou, [own + rng.random(own.shape) for own in (a, b)], 1, eps=1e-6)


def test_half_precision_areas_do_not_overflow():
    assert box_iou(*jnp.float16([[[0, 0, 800, 600]], [[0, 0, 400, 600]]])).item() == 0.5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"boxes": np.ones((2, 5))}, "boxes must .*x1, y1, x2 and y2"),
        ({"scores": [1]}, r"scores must .*for boxes \(2, 4\)"),
        ({"threshold": 50}, "threshold must be from 0 to 1"),
        ({"threshold": np.nan}, "threshold must be from 0 to 1"),
        ({"max_output": -1}, "max_output must"),
        ({"classes": [0.5, 1]}, "classes must have an integer dtype"),
        ({"classes": [1]}, "classes must have shape"),
    ],
)
def test_bad_input_is_named(changes, message):
    arguments = {"boxes": np.ones((2, 4)), "scores": [1, 2], "threshold": 0.5, "max_output": 2}
    with pytest.raises((TypeError, ValueError), match=f"^nms: {message}"):
        nms(**arguments | changes)
