import functools

import numpy as np

from jax_ops import build_octree, octree_conv
from jax_ops._self_check import Trial


def trial(rng: np.random.Generator) -> Trial:
    """Takes the widest tiles through the tensor cores, which exact float32 never uses."""
    octree = build_octree(rng.uniform(-1, 1, (2000, 3)), depth=4)
    shapes = (octree.num_rows(4, nonempty=True), 128), (27, 128, 128)
    parameters = [rng.standard_normal(shape).astype(np.float16) for shape in shapes]
    op = functools.partial(octree_conv, depth=4, nonempty=True)
    # Each side rounds its results to float16 once.
    return Trial("octree_conv_f16", op, parameters, (octree,), tolerance=2**-9)
