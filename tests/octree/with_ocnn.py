"""What the comparisons with ocnn share."""

import numpy as np
from flax import nnx

from tests.support.arrays import assert_equal


def assert_ocnns_tree(ours, theirs):
    for depth in range(1, ours.depth + 1):
        count = int(ours.num_nodes(depth))
        assert ours.keys(depth).tolist() == theirs.keys[depth].tolist()
        assert_equal(ours.children(depth)[:count], theirs.children[depth])
        assert_equal(ours.neighbors(depth)[:count], theirs.neighs[depth])


def surfaces():
    directions = np.random.default_rng(0).standard_normal((4, 60, 3))
    radii = np.array([[0.8, 0.3, 0.2], [0.4, 0.4, 0.4], [0.1, 0.7, 0.5], [0.2, 0.2, 0.9]])
    return list(
        np.float32(directions / np.linalg.norm(directions, axis=2, keepdims=True) * radii[:, None])
    )


def pad_rows(array, rows, fill):
    return np.pad(array, ((0, rows - len(array)), (0, 0)), constant_values=fill)


def blank(network, *args, **options):
    """Without drawing its weights."""
    model = nnx.eval_shape(lambda: network(*args, **options, rngs=nnx.Rngs(0)))
    nnx.reseed(model, default=0)
    return model
