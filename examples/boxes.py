"""Refines displaced boxes by climbing PrRoI pooling's coordinate gradient, as trackers do.

The target is marked in the left view of a stereo photograph, and sought in the right one.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import skimage.data
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from examples import command, stereo
from jax_ops.nnx import PrRoIPool

MARKED = np.array([480, 110, 590, 200], np.float32)  # x1, y1, x2, y2, round the headlamp.


def corners(shapes: jax.Array) -> jax.Array:
    """From the centre, in the marked box's sides, and the logarithm of the size."""
    side = (MARKED[2:] - MARKED[:2])[None]
    centre, half = shapes[:, :2] * side, jnp.exp(shapes[:, 2:]) * side / 2
    return jnp.concatenate([centre - half, centre + half], 1)


def iou(boxes: np.ndarray, target: np.ndarray) -> np.ndarray:
    sides = np.minimum(boxes[:, 2:], target[2:]) - np.maximum(boxes[:, :2], target[:2])
    shared = sides.clip(0).prod(1)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1) + (target[2:] - target[:2]).prod()
    return shared / (areas - shared)


def climb(left: jax.Array, right: jax.Array, shapes: jax.Array, bins: int) -> jax.Array:
    """The path of the boxes towards the best match of their pooled colours."""
    pool, optimizer = PrRoIPool(bins), optax.adam(optax.cosine_decay_schedule(0.02, 60))
    template = pool(left, MARKED[None])

    def step(state: tuple[jax.Array, optax.OptState], _: None) -> tuple[object, jax.Array]:
        at, moments = state
        slope = jax.grad(lambda at: ((pool(right, corners(at)) - template) ** 2).sum())(at)
        change, moments = optimizer.update(slope, moments)
        return (at + change, moments), at

    return jax.lax.scan(step, (shapes, optimizer.init(shapes)), length=60)[1]  # type: ignore[arg-type]


def main() -> None:
    options = command.parser(__doc__, "boxes").parse_args()
    left, right = stereo.photographs()
    x1, y1, x2, y2 = MARKED.astype(int)
    disparity = skimage.data.stereo_motorcycle()[2][y1:y2, x1:x2]
    target = MARKED - np.median(disparity[np.isfinite(disparity)]) * np.array([1, 0, 1, 0])

    angles = np.arange(8) * np.pi / 4
    centre = (target[:2] + target[2:]) / 2 / (MARKED[2:] - MARKED[:2])
    sizes = np.random.default_rng(0).uniform(-0.2, 0.2, (8, 2))
    offsets = 0.3 * np.column_stack([np.cos(angles), np.sin(angles)])
    paths = [jnp.float32(np.hstack([centre + offsets, sizes]))[None]]
    for bins in (3, 6, 12):  # Coarse bins see far, and fine ones are exact.
        paths.append(climb(jnp.asarray(left), jnp.asarray(right), paths[-1][-1], bins))
    boxes = np.asarray(jax.vmap(corners)(jnp.concatenate(paths)))
    before, after = iou(boxes[0], target).mean(), iou(boxes[-1], target).mean()
    print(f"Mean IoU of {len(angles)} boxes: {before:.2f} before, {after:.2f} after")

    figure = Figure((10, 4.4), layout="constrained")
    for axes, shown, title in zip(
        figure.subplots(1, 2),
        boxes[[0, -1]],
        (f"IoU {before:.2f}", f"IoU {after:.2f}"),
        strict=True,
    ):
        axes.imshow(right)
        for index, box in enumerate([*shown, target]):
            style = {"color": f"C{index}"} if index < len(shown) else {"color": "w", "ls": "--"}
            axes.add_patch(Rectangle(box[:2], *(box[2:] - box[:2]), fill=False, lw=2, **style))  # type: ignore[arg-type]
        axes.set(xlim=(target[0] - 70, target[2] + 70), ylim=(y2 + 60, y1 - 60), title=title)
    axes.plot(*((boxes[..., :2] + boxes[..., 2:]) / 2).transpose(2, 0, 1), lw=2)
    figure.suptitle("Displaced boxes, and the paths of their centres to the dashed target")
    command.save(figure, options.out)


if __name__ == "__main__":
    main()
