"""A detector's second stage under one `jit`: it pools, refines and suppresses boxes.

Some things are marked in the left view of a stereo photograph, and sought in the right one. Their
pooled colours stand in for a trained head.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import skimage.data
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import jax_ops
from examples import command, stereo

MARKED = {  # x1, y1, x2, y2
    "headlamp": [480, 110, 590, 200],
    "front hub": [545, 330, 655, 420],
    "engine": [320, 270, 440, 380],
    "tank": [340, 160, 470, 240],
}
STRIDES, SCALES = (2, 4, 8), (1 / 2, 1 / 4, 1 / 8)
POOLING: Any = {"aligned": True, "finest_scale": 48}
CANDIDATES = 8  # For each thing.


class Found(NamedTuple):
    candidates: jax.Array  # (things, CANDIDATES, 4)
    refined: jax.Array
    scores: jax.Array
    kept: jax.Array  # Places among all the refined boxes, by falling score, and then -1.


def pyramid(image: jax.Array) -> list[jax.Array]:
    height, width = (side // STRIDES[-1] * STRIDES[-1] for side in image.shape[:2])
    blocks = (image[:height, :width].reshape(height // n, n, width // n, n, 3) for n in STRIDES)
    return [own.mean((1, 3)) for own in blocks]


def proposals(height: int, width: int) -> np.ndarray:
    """Squares all over the image, in place of a first stage's."""
    centres = np.mgrid[0:width:16, 0:height:16].reshape(2, -1).T
    return np.vstack([np.hstack([centres - half, centres + half]) for half in (40, 56)], dtype="f4")


def refine(maps: Any, example_maps: Any, marked: jax.Array, boxes: jax.Array, bins: int) -> Any:
    """Climbs PrRoI's gradient towards the marked box's colours. Gives boxes and their errors."""
    template = jax_ops.prroi_pool_pyramid(example_maps, marked[None], bins, SCALES, **POOLING)
    optimizer = optax.adam(optax.cosine_decay_schedule(2.0, 50))

    def errors(boxes: jax.Array) -> jax.Array:
        pooled = jax_ops.prroi_pool_pyramid(maps, boxes, bins, SCALES, **POOLING)
        return ((pooled - template) ** 2).mean((1, 2, 3))

    def step(_: int, state: Any) -> Any:
        boxes, moments = state
        change, moments = optimizer.update(jax.grad(lambda at: errors(at).sum())(boxes), moments)
        return boxes + change, moments

    boxes, _ = jax.lax.fori_loop(0, 50, step, (boxes, optimizer.init(boxes)))
    return boxes, errors(boxes)


@jax.jit
def second_stage(
    image: jax.Array, boxes: jax.Array, example: jax.Array, marked: jax.Array
) -> Found:
    maps, example_maps = pyramid(image), pyramid(example)
    pooled = jax_ops.roi_align_pyramid(maps, boxes, 4, SCALES, **POOLING)
    templates = jax_ops.roi_align_pyramid(example_maps, marked, 4, SCALES, **POOLING)
    likeness = -((pooled[None] - templates[:, None]) ** 2).mean((2, 3, 4))
    refined = candidates = boxes[jax.lax.top_k(likeness, CANDIDATES)[1]]
    for bins in 4, 10:  # Coarse bins see far, and fine ones are exact.
        refined, errors = jax.vmap(refine, (None, None, 0, 0, None))(
            maps, example_maps, marked, refined, bins
        )
    scores = 1 - jnp.sqrt(errors).ravel()
    things = jnp.repeat(jnp.arange(len(marked)), CANDIDATES)
    is_near_the_best = errors < 1.5 * errors.min(1, keepdims=True)
    confident = jnp.where(is_near_the_best.ravel(), scores, -jnp.inf)
    kept = jax_ops.nms(refined.reshape(-1, 4), confident, 0.3, max_output=10, classes=things)
    return Found(candidates, refined, scores, kept)


def in_the_right_view(box: np.ndarray) -> np.ndarray:
    x1, y1, x2, y2 = box.astype(int)
    disparity = skimage.data.stereo_motorcycle()[2][y1:y2, x1:x2]
    return box - np.median(disparity[np.isfinite(disparity)]) * np.array([1, 0, 1, 0])


def draw(image: np.ndarray, found: Found, targets: np.ndarray) -> Figure:
    figure = Figure((13, 4.8), layout="constrained")
    before, after = figure.subplots(1, 2)

    def outline(axes: Any, box: Any, **style: Any) -> None:
        x1, y1, x2, y2 = map(float, box)
        axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, **style))

    for axes, title in (
        (before, "The best proposals"),
        (after, "Refined and suppressed, beside the dashed truth"),
    ):
        axes.imshow(image)
        axes.set_title(title)
    for thing, boxes in enumerate(found.candidates):
        for box in boxes:
            outline(before, box, color=f"C{thing}")
    for place in found.kept[found.kept >= 0].tolist():
        thing, box = place // CANDIDATES, found.refined.reshape(-1, 4)[place]
        outline(after, box, color=f"C{thing}", lw=2.5)
        label = f"{list(MARKED)[thing]} {found.scores[place]:.2f}"
        after.text(box[0], box[1], label, color="w", backgroundcolor=f"C{thing}", size=8)
    for box in targets:
        outline(after, box, color="w", ls="--")
    return figure


def main() -> None:
    options = command.parser(__doc__, "boxes").parse_args()
    (left, right), marked = stereo.photographs(), np.array(list(MARKED.values()), np.float32)
    boxes, targets = proposals(*right.shape[:2]), np.stack(list(map(in_the_right_view, marked)))
    found = second_stage(right, boxes, left, marked)
    kept = found.kept[found.kept >= 0]
    print(f"{len(boxes)} proposals, {found.scores.size} candidates, {len(kept)} kept")
    before = jax.vmap(jax_ops.box_iou)(found.candidates[:, :1], targets[:, None]).mean()
    after = jax_ops.box_iou(found.refined.reshape(-1, 4)[kept], targets).max(0).mean()
    print(f"Mean IoU with {len(targets)} things: {before:.2f} before, {after:.2f} after")
    command.save(draw(right, found, targets), options.out)


if __name__ == "__main__":
    main()
