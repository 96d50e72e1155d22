"""Every op, forward and backward under jit, on a stereo photograph and its depth map.

Run it from the repository's root: python -m examples.quickstart
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from examples import stereo


def descend(loss: Callable[..., jax.Array], start: Any, rate: float, steps: int, *data: Any) -> Any:
    step = jax.jit(lambda at, *data: at - rate * jax.grad(loss)(at, *data))
    end = start
    for _ in range(steps):
        end = step(end, *data)
    print(f"  mean squared error {loss(start, *data):.5f} -> {loss(end, *data):.5f}")
    return end


def mismatch(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.mean((a - b) ** 2)


left, right = jnp.asarray(stereo.photographs())

print("PrRoI pooling: slide a box over the right view until it matches one in the left")
box = jnp.array([[480.0, 110.0, 590.0, 200.0]])  # x1, y1, x2, y2, round the headlamp
patch = jax_ops.prroi_pool(left, box, 4)
found = descend(lambda at: mismatch(jax_ops.prroi_pool(right, at, 4), patch), box, 2e3, 300)
print(f"  it moved {jnp.mean((box - found)[0, ::2]):.0f} pixels to the left")

print("LSQ: learn the step that best stores each colour channel in 3 bits")
first = jax_ops.lsq_init(left, qmin=0, qmax=7, axis=-1, method="lsq")  # The paper's rough start.
step = descend(
    lambda s: mismatch(jax_ops.lsq(left, s, qmin=0, qmax=7, axis=-1), left), first, 1, 50
)
print(f"  steps {first} -> {step}")

print("Dropout: the backward pass draws the same mask again")
key = jax.random.key(0)
gradient = jax.jit(jax.grad(lambda x: jax_ops.dropout(key, x, 0.25).sum()))(left)
same = jnp.array_equal(gradient != 0, jax_ops.dropout_mask(key, left.shape, 0.25))
print(f"  {jnp.mean(gradient == 0):.1%} dropped; the gradient follows the mask: {same}")

print("GroupNorm + SiLU: learn the scale and bias that turn a dim copy back into a crop")
crop = left[None, 100:228, 450:578]
dim = 0.2 * crop + 0.1


def exposure_error(both: jax.Array) -> jax.Array:
    return mismatch(jax_ops.group_norm_silu(dim, both[0], both[1], num_groups=3), crop)


descend(exposure_error, jnp.array([[1.0] * 3, [0.0] * 3]), 0.5, 100)

print("Residual block: learn two convolutions that take the noise off that crop")
grainy = crop + 0.2 * jax.random.normal(key, crop.shape)


def grain_error(kernels: jax.Array) -> jax.Array:
    norm = {"scale": jnp.ones(3), "bias": jnp.ones(3)}
    first, second = ({"kernel": kernel, "bias": jnp.zeros(3)} for kernel in kernels)
    params = {"norm1": norm, "conv1": first, "norm2": norm, "conv2": second}
    return mismatch(jax_ops.resblock(grainy, params, epsilon=1e-5, num_groups=1), crop)


descend(grain_error, jnp.zeros((2, 3, 3, 3, 3)).at[0, 1, 1].set(jnp.eye(3)), 0.04, 200)

print("Octree convolution: learn a 3x3x3 filter that removes noise from a point cloud's colours")
points, colours = stereo.point_cloud()
tree = jax_ops.build_octree(jax_ops.octree.normalize_points(points), depth=8, features=colours)
clean = jnp.asarray(tree.input_features("F", nonempty=True)) - 0.5
noisy = clean + 0.2 * jax.random.normal(key, clean.shape)
print(f"  {len(points)} points in {len(clean)} voxels")


def denoising_error(weight: jax.Array, tree: jax_ops.Octree) -> jax.Array:
    return mismatch(jax_ops.octree_conv(noisy, weight, tree, 8, nonempty=True), clean)


descend(denoising_error, jnp.zeros((27, 3, 3)).at[13].set(jnp.eye(3)), 1, 100, tree)
