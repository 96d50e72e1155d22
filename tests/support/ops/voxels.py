"""The tables of voxel grids. Features go through them in plain JAX, and so meet no other kernel."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops import voxels
from jax_ops._core import row_moves
from jax_ops.voxels._grid import unchecked
from tests.support import voxels as brute_force
from tests.support.arrays import f64, normal, wide
from tests.support.case import Case
from tests.support.entry import Entry
from tests.support.sharding import Layout
from tests.support.stored_inputs import four_of, values

KERNELS = "voxel_downsample", "voxel_neighbors"
# A grid may have any number of rows.
FREE_AXES = {"voxel_downsample": {(0, -2), (1, -2)}, "voxel_neighbors": {(0, -2)}}


def gather(x, table, **choice):
    """`(rows, taps, C)`."""
    return row_moves.gather(x.astype(wide(x.dtype)), table, **choice).astype(x.dtype)


def strided_table(grid, sizes, capacity, implementation):
    choice = {"implementation": implementation}
    coarse, _ = voxels.downsample(grid, *sizes, capacity=capacity, overflow="drop", **choice)
    return voxels.neighbors(grid, *sizes, onto=coarse, **choice)


def make_case(shape, clouds, rows, sizes, capacity):
    def make(rng, dtype):
        indices = brute_force.random_indices(rng, shape, clouds, rows, padding=rows // 5)
        return normal(rng, (rows, 2), dtype), indices

    def op(x, indices, *, implementation):
        table = strided_table(unchecked(indices, shape, clouds), sizes, capacity, implementation)
        return gather(x, table, implementation=implementation)

    def reference(x, indices):
        coarse = brute_force.coarse_indices(indices, shape, sizes)
        table = brute_force.table(indices, brute_force.with_capacity(coarse, capacity), sizes)

        def vjp(dy):
            dx = np.zeros((rows + 1, 2))
            np.add.at(dx, table + 1, dy)
            return (dx[1:],)

        return np.pad(f64(x), [(1, 0), (0, 0)])[table + 1], vjp

    return Case(
        op,
        make,
        reference,
        (0,),
        free_axes=FREE_AXES,
        fused_kernels=KERNELS,
        symbolic=(1,),
        repeats_a_result=True,
    )


HALVING = 3, 2, 1, 1
CASES = {"halving": make_case((5, 6, 9), 2, 12, HALVING, 40)}
EDGES = {
    "several-words-to-a-line": make_case((3, 4, 300), 2, 700, HALVING, 1200),
    "uneven": make_case((9, 7, 13), 3, 60, ((4, 1, 3), (3, 1, 2), (2, 0, 1), (1, 1, 3)), 200),
    "overflowing": make_case((5, 6, 9), 2, 30, HALVING, 7),
    "vast": make_case((2**19, 2**20, 2**21), 3, 20, HALVING, 90),
    "no-rows": make_case((4, 4, 4), 1, 0, HALVING, 5),
    "no-capacity": make_case((4, 4, 4), 1, 5, HALVING, 0),
}
LARGES = {"scan": make_case((41, 200, 176), 2, 9000, HALVING, 30_000)}


def make_stack(rng, members, _):
    samples = (CASES["halving"].make(rng, np.dtype(np.float32)) for _ in range(members))
    return tuple(map(np.stack, zip(*samples, strict=True)))


def gather_stack(*arrays, implementation):
    """By a product, since XLA gathers a scatter's operands if the mesh does not divide them."""

    def member(x, indices):
        table = strided_table(unchecked(indices, (5, 6, 9), 2), HALVING, 40, implementation)
        return jnp.matmul(jax.nn.one_hot(table, len(x), dtype=x.dtype), x, precision="highest")

    return jax.vmap(member)(*arrays)


def random_case(draw):
    sizes = [
        [draw.size(most, least) for _ in "zyx"] for least, most in ((1, 4), (1, 3), (0, 2), (1, 2))
    ]
    shape = tuple(draw.size(20, 7) for _ in "zyx")
    return make_case(shape, draw.size(3, 1), draw.size(40), sizes, draw.size(200))


def programs():
    cells = np.column_stack(np.unravel_index(np.arange(9) ** 3 % 359, (2, 5, 6, 6)))

    def there_and_back(x):
        # The indices follow x, so that the kernels are mapped and sharded with it.
        grid = voxels.Grid(np.int32(cells) * (x[:, :1] < 9), (5, 6, 6), 2)
        coarse, _ = voxels.downsample(grid, 3, 2, 1, capacity=40)
        y = gather(x, voxels.neighbors(grid, 3, 2, 1, onto=coarse))[:, ::2].sum(1)
        return gather(y, voxels.neighbors(coarse, 3, 2, 1, onto=grid, inverse=True))

    return {"voxels": four_of(there_and_back, values(9, 2))}


ENTRY = Entry(
    sources=["jax_ops/voxels", "csrc/voxels"],
    cases=CASES,
    edges=EDGES,
    layouts={"stack": Layout(gather_stack, make_stack, "i,i->i", shared_gradients=0)},
    larges=LARGES,
    plans={},
    random={"shapes": random_case},
    ptx=[],
    programs=programs,
    long_sums=lambda rng: {},
)
