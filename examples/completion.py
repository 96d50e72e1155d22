"""Completes shapes that are seen from one side, with `OctreeOUNet`.

The shapes range from ellipsoids to cylinders and boxes. Each training step goes from raw points to
new weights in one compiled program, and so does the growing of an answer.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from tqdm import trange

from examples import command
from jax_ops import octree
from jax_ops.nnx import OctreeOUNet

FULL_DEPTH, SHAPES, POINTS = 2, 4, 10_000
HELD_OUT_BATCHES = 16


class Batch(NamedTuple):
    whole: np.ndarray  # Rows of x, y, z and the shape.
    seen: np.ndarray  # The same, with the shape -1 on the far side.
    normals: np.ndarray


def make_batch(rng: np.random.Generator) -> Batch:
    """Points on superellipsoids, whose two exponents make the plan and the profile square."""
    across, upward = rng.choice([2.0, 4.0, 12.0], (2, SHAPES, 1, 1)).astype(np.float32)
    radii = rng.uniform(0.3, 0.75, (SHAPES, 1, 3)).astype(np.float32)
    rays = rng.standard_normal((SHAPES, POINTS, 3), np.float32)
    sizes = np.abs(rays) + 1e-3
    plan = (sizes[..., :2] ** across).sum(2, keepdims=True) ** (1 / across)
    length = (plan**upward + sizes[..., 2:] ** upward) ** (1 / upward)
    sideways = (plan / length) ** (upward - 1) * (sizes[..., :2] / plan) ** (across - 1)
    normals = np.concatenate([sideways, (sizes[..., 2:] / length) ** (upward - 1)], 2)
    normals *= np.sign(rays) / radii
    normals /= np.linalg.norm(normals, axis=2, keepdims=True)
    points = rays / length * radii

    camera = rng.standard_normal((SHAPES, 1, 3))
    faces_camera = (normals * camera).sum(2) > 0.1 * np.linalg.norm(camera, axis=2)
    whole = octree.pad_points(list(points), SHAPES * POINTS)
    seen = np.where(faces_camera.reshape(-1, 1), whole, -1)
    return Batch(whole, seen, normals.reshape(-1, 3))


def plan(rng: np.random.Generator, depth: int) -> tuple[octree.Capacity, octree.Capacity]:
    """For the parts that are seen, and for whole shapes."""

    def tree(points: np.ndarray) -> octree.Octree:
        real = points[points[:, 3] >= 0]
        return octree.build_octree(real[:, :3], depth, FULL_DEPTH, batch_id=real[:, 3].astype(int))

    samples = [make_batch(rng) for _ in range(40)]
    return (
        octree.plan_capacity((tree(batch.seen) for batch in samples), headroom=1.15),
        octree.plan_capacity((tree(batch.whole) for batch in samples), headroom=1.15),
    )


def build(
    points: np.ndarray, capacity: octree.Capacity, normals: np.ndarray | None = None
) -> tuple[octree.Octree, jax.Array]:
    """A rare large batch loses some points, which are counted, and does not end the run."""
    return octree.build_in_jit(points, capacity, normals=normals, overflow="drop")


def train(
    model: OctreeOUNet,
    capacities: tuple[octree.Capacity, ...],
    steps: int,
    rng: np.random.Generator,
) -> None:
    schedule = optax.warmup_cosine_decay_schedule(0, 6e-3, steps // 20, steps)
    optimizer = nnx.Optimizer(model, optax.adamw(schedule), wrt=nnx.Param)
    graph, state = nnx.split((model, optimizer))

    @jax.jit
    def step(state: nnx.State, batch: Batch) -> tuple[nnx.State, jax.Array, jax.Array]:
        model, optimizer = nnx.merge(graph, state)
        part, lost_of_part = build(batch.seen, capacities[0], batch.normals)
        whole, lost = build(batch.whole, capacities[1], batch.normals)

        def loss(model: OctreeOUNet) -> jax.Array:
            result = model(part, whole)
            error = (result.signal - whole.input_features("N", nonempty=True)) ** 2
            total = error.sum(1).mean(where=whole.mask(whole.depth, nonempty=True))
            for depth, logits in result.logits.items():
                labels = (whole.children(depth) >= 0).astype(jnp.int32)
                each = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
                total += jnp.mean(each, where=whole.mask(depth))
            return total

        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer)), value, lost + lost_of_part

    overflows, batch = 0, make_batch(rng)
    for _ in (progress := trange(steps, desc="training")):
        state, value, dropped = step(state, batch)
        batch = make_batch(rng)  # While the step runs.
        overflows += int(dropped) > 0
        progress.set_postfix_str(f"loss {float(value):.3f}", refresh=False)
    nnx.update((model, optimizer), state)
    print(f"{overflows} of {steps} batches lost some points to the capacity")


@nnx.jit(static_argnums=1)
def complete(
    model: OctreeOUNet, capacities: tuple[octree.Capacity, ...], batch: Batch
) -> tuple[jax.Array, jax.Array]:
    """The cells of the part, of the answer and of the truth, as grids; and how much overflowed."""
    part, lost_of_part = build(batch.seen, capacities[0], batch.normals)
    whole, lost = build(batch.whole, capacities[1])
    # A model that has hardly trained may grow any number of nodes.
    result, depth = model(part, capacities[1], overflow="drop"), part.depth
    grids = [
        octree.to_voxels(jnp.ones((tree.num_rows(depth, True), 1)), tree, depth, nonempty=True)
        for tree in (part, result.octree, whole)
    ]
    return jnp.stack(grids)[..., 0] > 0, lost_of_part + lost + result.dropped


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first & second).sum((1, 2, 3)) / (first | second).sum((1, 2, 3))


def draw(parts: np.ndarray, answers: np.ndarray, truths: np.ndarray) -> Figure:
    figure, side = Figure((12, 6.6), layout="constrained"), parts.shape[-1]
    panels = figure.subplots(3, 6, subplot_kw={"projection": "3d"})
    rows = {"seen": parts, "completed": answers, "true": truths}
    for row, (name, grids) in zip(panels, rows.items(), strict=True):
        for axes, grid, part, score in zip(row, grids, parts, iou(grids, truths), strict=False):
            colours = np.where(part[grid], "C0", "C1")
            axes.scatter(
                *np.nonzero(grid), c=colours, marker="s", s=(110 / side) ** 2, linewidths=0
            )
            # From beside the camera, so that both what it saw and what it missed show.
            x, y, _ = np.argwhere(part).mean(0) - (side - 1) / 2
            axes.view_init(20, np.degrees(np.arctan2(y, x)) + 110)
            limits = side / 8, 7 * side / 8
            axes.set(xlim=limits, ylim=limits, zlim=limits, box_aspect=(1, 1, 1))
            axes.set_title(name if name == "true" else f"{name}, IoU {score:.2f}")
            axes.set_axis_off()
    figure.suptitle("Held-out shapes: blue cells were seen, and orange ones were not")
    return figure


def main() -> None:
    parser = command.parser(__doc__, "completion")
    parser.add_argument("--steps", type=command.count, default=2000, help="default: 2000")
    parser.add_argument("--small", action="store_true", help="a coarser grid and fewer layers")
    options = parser.parse_args()
    depth, blocks = (4, 1) if options.small else (5, 2)
    for_training, for_testing = np.random.default_rng(0).spawn(2)
    capacities, widths = plan(for_training, depth), (0, 0, 128, 64, 32, 16)
    model = OctreeOUNet(
        7, 3, depth, FULL_DEPTH, "NDP", widths=widths, blocks=blocks, rngs=nnx.Rngs(0)
    )
    train(model, capacities, options.steps, for_training)

    model.eval()
    batches = (make_batch(for_testing) for _ in range(HELD_OUT_BATCHES))
    grids, dropped = zip(*(complete(model, capacities, batch) for batch in batches), strict=True)
    parts, answers, truths = np.concatenate(grids, 1)
    before, after = iou(parts, truths).mean(), iou(answers, truths).mean()
    print(f"Mean IoU of {len(truths)} held-out shapes: {before:.2f} seen, {after:.2f} completed")
    print(f"The capacity had no room for {sum(dropped)} of their points and nodes")
    command.save(draw(parts, answers, truths), options.out)


if __name__ == "__main__":
    main()
