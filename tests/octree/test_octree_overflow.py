"""Trees that outgrow their capacity under `jit` give an error, and never lose nodes in silence."""

import pickle

import jax
import numpy as np
import pytest

from jax_ops import build_octree, export_checks, octree
from jax_ops.octree import Capacity, CapacityError
from tests.support import stored_inputs as stored
from tests.support.arrays import assert_close, assert_equal, normal, refused
from tests.support.data import DATA, load
from tests.support.octrees import assert_same_tree

pytestmark = pytest.mark.usefixtures("quick_compiles")

CAPACITY = Capacity(3, 1, 2, (2, 3, 4, 4))
FITS = [[-0.9, -0.9, -0.9, 0], [-0.4, -0.9, -0.9, 0], [0.9, 0.9, 0.9, 1], [0.4, 0.9, 0.9, 1]]
PADDING = [np.nan, 7, 0, -1]


def fails_when_compiled(function, *arguments, match):
    with refused(match):
        jax.block_until_ready(jax.jit(function)(*arguments))


def leaf_count(points):
    return octree.build_in_jit(points, CAPACITY)[0].num_nodes(3, True)


@pytest.mark.parametrize(
    ("extra", "error", "message"),
    [
        ([[-0.6, -0.9, -0.9, 0]], CapacityError, "depth 3 needs more .* capacity's 4"),
        ([[-0.9, -0.4, -0.9, 0]], CapacityError, "depth 2 needs more .* capacity's 4"),
        ([[0.9, 0, 0, 0], [-0.9, 0, 0, 0]], CapacityError, "depth 1 needs more .* capacity's 3"),
        ([[0, 0, 0, 2]], CapacityError, "some points belong to a cloud beyond the capacity's 2"),
        ([[0, 1.001, 0, 0]], ValueError, r"points must be finite and in \[-1, 1\]"),
        ([[0, 0, np.nan, 1]], ValueError, "points must be finite"),
        ([[0.9, 0.9, 0.9, -2]], ValueError, "each point's cloud must be a whole number"),
        ([[0.9, 0.9, 0.9, 1.5]], ValueError, "each point's cloud must be a whole number"),
        ([[0.9, 0.9, 0.9, np.nan]], ValueError, "each point's cloud must be a whole number"),
    ],
)
def test_building_refuses_a_point_that_it_would_lose(extra, error, message):
    points = np.float32([*FITS, *extra, PADDING, PADDING][:7])
    with pytest.raises(ValueError, match=f"^build_in_jit: {message}") as raised:
        octree.build_in_jit(points, CAPACITY)
    assert raised.type is error
    fails_when_compiled(leaf_count, points, match=f"build_in_jit: {message}")


def test_building_is_checked_under_vmap_grad_and_export():
    good, bad = (np.float32([*FITS, last]) for last in (PADDING, [-0.6, -0.9, -0.9, 0]))
    mapped, message = jax.vmap(leaf_count), "build_in_jit: depth 3 needs more"
    assert_equal(jax.jit(mapped)(np.stack([good, good])), [4, 4])
    fails_when_compiled(mapped, np.stack([good, bad]), match=message)

    def total(features, points):
        tree, _ = octree.build_in_jit(points, CAPACITY, features=features)
        return tree.input_features("F").sum()

    fails_when_compiled(jax.grad(total), np.ones((5, 1), np.float32), bad, match=message)
    program = jax.export.export(jax.jit(leaf_count), disabled_checks=export_checks())(good)
    fails_when_compiled(jax.export.deserialize(program.serialize()).call, bad, match=message)


def test_a_program_that_drops_has_no_check():
    def generate(points):
        truth, _ = octree.build_in_jit(points, CAPACITY, overflow="drop")
        tree = octree.full_octree(CAPACITY)
        for depth in (1, 2, 3):
            scores = octree.align(truth.children(depth) >= 0, truth, depth, onto=tree)
            tree, _ = octree.split(tree, depth, scores, overflow="drop")
        return tree.coords(3, nonempty=True)

    # Without `export_checks`, JAX refuses any call of ours.
    program = jax.export.export(jax.jit(generate))(np.float32(FITS))
    assert_equal(program.call(np.float32(FITS)), [[0, 0, 0], [2, 0, 0], [5, 7, 7], [7, 7, 7]])


@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_split_refuses_rows_without_room(dtype):
    def chosen(scores):
        return octree.split(octree.full_octree(CAPACITY), 1, scores)[0].coords(1, nonempty=True)

    three, four = ((np.arange(16) < count).astype(dtype) for count in (3, 4))
    assert_equal(chosen(three), [[0, 0, 0], [0, 0, 1], [0, 1, 0]])
    with pytest.raises(CapacityError, match=r"^split: depth 1 needs more .* capacity's 3"):
        chosen(four)
    fails_when_compiled(chosen, four, match="split: depth 1 needs more")


def test_a_depth_that_split_passes_over_needs_its_rows_too():
    tree, nothing = octree.full_octree(CAPACITY), np.zeros(32, bool)
    with pytest.raises(CapacityError, match=r"^split: depth 1 needs more"):
        octree.split(tree, 3, nothing)
    tree, dropped = octree.split(tree, 3, nothing, overflow="drop")
    assert dropped == 13 and tree.num_nodes(1, True) == 3


def half_grown(chosen, capacity=CAPACITY):
    """Its newest nodes are at the finest depth, eight for each chosen one."""
    tree, _ = octree.split(octree.full_octree(capacity), 1, np.arange(16) < 1)
    return octree.split(tree, 2, np.arange(24) < chosen)[0]


def ones(tree, depth, nonempty=True):
    return np.ones((tree.num_rows(depth, nonempty), 1), np.float32)


def convolve(op, tree, depth, extent, stride, nonempty=True):
    weight = np.ones((extent**3, 1, 1), np.float32)
    options = {"kernel_size": extent, "stride": stride, "nonempty": nonempty}
    return op(ones(tree, depth, nonempty), weight, tree, depth, **options)


ORIGIN, ROWS = np.zeros((1, 4), np.int32), {"nonempty": True}
USES_OF_NONEMPTY_ROWS = {
    "mask": lambda t: t.mask(3, True),
    "coords": lambda t: t.coords(3, True),
    "neighbors": lambda t: t.neighbors(3, 2, 2, True),
    "input_features": lambda t: t.input_features("L", True),
    "pad": lambda t: octree.pad(ones(t, 3), t, 3),
    "depad": lambda t: octree.depad(ones(t, 3, False), t, 3),
    "conv": lambda t: convolve(octree.octree_conv, t, 3, 3, 1),
    "deconv": lambda t: convolve(octree.octree_deconv, t, 2, 2, 2),
    "max_pool": lambda t: octree.max_pool(ones(t, 3), t, 3, **ROWS),
    "max_unpool": lambda t: octree.max_unpool(ones(t, 2), t, 2, indices=ORIGIN.T, **ROWS),
    "global_pool": lambda t: octree.global_pool(ones(t, 3), t, 3, **ROWS),
    "upsample": lambda t: octree.upsample(ones(t, 2), t, 2, **ROWS),
    "interpolate": lambda t: octree.interpolate(ones(t, 3), t, 3, points=ORIGIN, **ROWS),
    "search": lambda t: octree.search(t, 3, ORIGIN, **ROWS),
}


@pytest.mark.parametrize("name", USES_OF_NONEMPTY_ROWS)
def test_new_children_have_all_their_nonempty_rows_or_give_an_error(name):
    capacity, use = Capacity(3, 1, 2, (2, 3, 4, 10)), USES_OF_NONEMPTY_ROWS[name]
    roomy, overfull = half_grown(1, capacity), half_grown(2, capacity)
    # The same tree, once all its children have been chosen.
    finished, _ = octree.split(roomy, 3, roomy.mask(3))
    compiled, message = jax.jit(use), "new nodes of depth 3 .* outnumber the capacity's 10"
    assert_close(np.float32(compiled(roomy)), use(finished))
    with pytest.raises(CapacityError, match=message):
        use(overfull)
    with refused(message):
        compiled(overfull).block_until_ready()


def test_all_else_is_right_where_new_children_outnumber_their_rows():
    def results(tree):
        yield from (tree.num_nodes(3, True), tree.children(3), tree.input_features("LP"))
        yield convolve(octree.octree_deconv, tree, 2, 2, 2, nonempty=False)
        yield tree.lighten().neighbors(3, 5)

    tight, roomy = half_grown(2), half_grown(2, Capacity(3, 1, 2, (2, 3, 4, 32)))
    assert tight.num_nodes(3, True) == 16 and not CAPACITY.fits(tight)
    jax.tree.map(assert_equal, *(jax.jit(lambda t: [*results(t)])(own) for own in (tight, roomy)))


def test_a_half_grown_tree_keeps_its_check_on_the_host():
    tree = jax.device_get(half_grown(2))
    assert_same_tree(copy := pickle.loads(pickle.dumps(tree)), tree)
    for use in (lambda: copy.keys(3, True), lambda: octree.merge([copy])):
        with pytest.raises(CapacityError, match="new nodes of depth 3"):
            use()
    fails_when_compiled(
        jax.vmap(lambda own: own.mask(3, True)), octree.stack([tree, tree]), match="new nodes"
    )


def test_an_earlier_releases_pickle_of_a_half_grown_tree_gains_the_check():
    tree = pickle.loads((DATA / "octree_half_grown.pickle").read_bytes())
    assert_same_tree(tree, octree.split(octree.full_octree(CAPACITY), 1, np.arange(16) < 2)[0])


def test_a_stored_program_takes_a_half_grown_tree():
    tree, _ = octree.split(stored.TREE, 2, stored.TREE.children(2) == 0)
    arrays = load(DATA / "stored" / "2" / "trees" / "octree_argument.npz")
    program = jax.export.deserialize(bytearray(arrays["program"]))
    assert_close(program.call(tree), tree.input_features("LP"))


def test_a_planned_capacity_grows_its_own_sample_without_an_error(rng):
    points = normal(rng, (100, 3))
    truth = build_octree(0.8 * points / np.linalg.norm(points, axis=1, keepdims=True), 3)
    tree = octree.full_octree(octree.plan_capacity([truth], headroom=1))
    for depth in (2, 3):
        assert tree.num_nodes(depth, True) == truth.num_nodes(depth) > tree.num_rows(depth, True)
        tree, _ = octree.split(tree, depth, truth.children(depth) >= 0)
    assert jax.tree.structure(tree) == jax.tree.structure(truth)
    assert_equal(tree.keys(3, nonempty=True), truth.keys(3, nonempty=True))
