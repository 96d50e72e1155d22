"""The layers on voxel grids, against spconv and under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_ops.linen
import jax_ops.nnx as ours
from examples.backbone import in_spconv, scans
from jax_ops import voxels
from tests.support import spconv_cases
from tests.support import voxels as brute_force
from tests.support.arrays import assert_close, normal
from tests.support.data import load, recorded, state_dict
from tests.support.outside import peer
from tests.support.sharding import collectives, mesh_of

SHAPE, HALVING = (6, 7, 8), [(size,) * 3 for size in (3, 2, 1, 1)]


class UNet(nnx.Module):
    def __init__(self, sizes=HALVING, capacity=None, **options):
        options |= {"rngs": nnx.Rngs(0), "precision": "highest", "bias_init": nnx.initializers.ones}
        self.same = ours.SubMConv3d(3, 5, spconv_cases.odd(sizes[0]), sizes[3], **options)
        self.down = ours.SparseConv3d(5, 4, *sizes, capacity=capacity, **options)
        self.up = ours.SparseInverseConv3d(4, 2, *sizes, **options)

    def __call__(self, x, grid):
        z, coarse = self.down(self.same(x, grid), grid)
        return self.up(z, coarse, grid), voxels.to_dense(z, coarse)


def sample(rng, rows=30, padding=5):
    indices = brute_force.random_indices(rng, SHAPE, 2, rows, padding)
    return normal(rng, (rows, 3)), voxels.Grid(indices, SHAPE, 2)


def energy(model, x, grid):
    return (model(x, grid)[0] ** 2).sum()


def assert_matches(case, shape=spconv_cases.SHAPE):
    sizes = case["sizes"].tolist()
    model, gradients = UNet(sizes), UNet(sizes)
    ours.load_torch_state(model, state_dict(case))
    ours.load_torch_state(gradients, state_dict(case, "grad"))
    grid = voxels.Grid(case["indices"], shape, spconv_cases.CLOUDS)
    ours.plan_capacity(model, [(case["x"], grid)])

    @jax.jit
    def run(model, x, grid):
        y, vjp, coarse = jax.vjp(lambda model, x: model(x, grid), model, x, has_aux=True)
        return y, coarse, vjp(case["dy"])

    expected = case["y"], case["coarse"], gradients, case["dx"]
    for pair in zip(*map(jax.tree.leaves, (run(model, case["x"], grid), expected)), strict=True):
        assert_close(*pair)


@pytest.mark.numerics
@pytest.mark.parametrize(**recorded("spconv"))
def test_spconvs_recorded_values_and_gradients(path):
    assert_matches(load(path))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("seed", range(spconv_cases.RECORDED, 10))
def test_spconvs_values_and_gradients_at_random_sizes(seed):
    assert_matches(spconv_cases.run_in_spconv(seed))


@pytest.mark.one_in(2)
@pytest.mark.parametrize("scan", ["clouds/room_scan1", "terrain/samp24"])
def test_spconvs_values_and_gradients_on_a_real_scan(scan, external_data):
    points = load(f"{external_data}/{scan}.npz")["points"]
    _, grid = scans.voxelize(points, *scans.space_round(points, 128))
    assert_matches(spconv_cases.run_in_spconv(0, HALVING, grid), grid.shape)


@pytest.mark.parametrize(
    ("name", "sizes"), [("SubMConv3d", ()), ("SparseConv3d", (1,)), ("SparseConv3d", (2,))]
)
def test_spconvs_kernels_of_one_cell(name, sizes, rng):
    theirs, (x, grid) = getattr(peer("spconv"), name)(3, 5, 1, *sizes), sample(rng)
    layer = getattr(ours, name)(3, 5, 1, *sizes, precision="highest", rngs=nnx.Rngs(0))
    ours.load_torch_state(layer, theirs.state_dict())
    with in_spconv.one_thread():
        expected = in_spconv.dense(theirs(in_spconv.tensor_of(x, grid)))
    found = layer(x, grid) if sizes else (layer(x, grid), grid)
    assert_close(voxels.to_dense(*found), expected.detach().numpy())


@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_padding_gets_zeros_and_its_nan_goes_nowhere(implementation, rng):
    (x, grid), model = sample(rng), UNet(capacity=99, implementation=implementation)
    exact = voxels.Grid(grid.indices[grid.mask], SHAPE, 2)
    x[~grid.mask] = np.nan
    step = jax.jit(jax.value_and_grad(energy))
    jax.tree.map(assert_close, step(model, x, grid), step(model, x[grid.mask], exact))
    assert not jax.jit(UNet.__call__)(model, x, grid)[0][~grid.mask].any()


@pytest.mark.parametrize("rows", [0, 4])
def test_an_empty_cloud_gives_zeros(rows, rng):
    x, grid = sample(rng, rows, padding=rows)
    value, gradients = jax.value_and_grad(energy)(UNet(), x, grid)
    assert value == 0 and not any(own.any() for own in jax.tree.leaves(gradients))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_step_on_a_sharded_stack_exchanges_only_sums(kind, rng):
    mesh, model, samples = mesh_of(kind), UNet(capacity=99), [sample(rng) for _ in range(4)]
    stack = jax.tree.map(lambda *arrays: np.stack(arrays), *samples)
    step = jax.jit(
        jax.grad(lambda model, *stack: jax.vmap(energy, (None, 0, 0))(model, *stack).sum())
    )
    each = [jax.jit(jax.grad(energy))(model, *own) for own in samples]
    with jax.set_mesh(mesh):
        arguments = jax.device_put(model, jax.P()), *jax.device_put(stack, jax.P("a"))
        compiled = step.lower(*arguments).compile()
        found = compiled(*arguments)
    assert set(collectives(compiled)) == {"all-reduce"}
    jax.tree.map(lambda total, *own: assert_close(total, sum(own)), found, *each)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_rows_give_the_same_result(kind, rng):
    model, (x, grid), step = UNet(capacity=99), sample(rng, 32), jax.jit(jax.grad(energy))
    expected = step(model, x, grid)
    with jax.set_mesh(mesh_of(kind)):
        found = step(jax.device_put(model, jax.P()), *jax.device_put((x, grid), jax.P("a")))
    jax.tree.map(assert_close, found, expected)


def test_layers_on_one_grid_share_their_tables(rng):
    model, (x, grid) = UNet(capacity=99), sample(rng)

    def searches(loss):
        """The CPU's kernels, or the loops of plain JAX."""
        text = jax.jit(jax.grad(loss)).lower(model, x, grid).compile().as_text()
        return text.count('"jax_ops_voxel_') + text.count(" while(")

    def twice(model, x, grid):
        return energy(model, x, grid) + energy(model, jnp.sin(x), grid)

    assert searches(twice) == searches(energy) >= 4
    grid = jax.device_put(grid)
    assert voxels.neighbors(grid, 3) is voxels.neighbors(grid, 3)


def test_capacities_are_planned_for_each_layer_and_nothing_else_changes(rng):
    class Twice(nnx.Module):
        def __init__(self):
            self.last, self.first, self.unused = (
                ours.SparseConv3d(3, 3, 3, 2, 1, capacity=1, rngs=nnx.Rngs(0)) for _ in range(3)
            )
            self.norm = ours.OctreeBatchNorm(3)

        def __call__(self, x, grid):
            assert len(voxels.downsample(grid, 2, 2, capacity=33)[0].indices) == 33
            return nnx.remat(lambda layer, *inputs: layer(*inputs))(
                self.last, *self.first(self.norm(x, grid.mask), grid)
            )

    model, samples, rows = Twice(), [sample(rng, rows) for rows in (9, 20, 7)], []
    for _, grid in samples:
        first = brute_force.coarse_indices(grid.indices, SHAPE, HALVING)
        rows.append([len(first), len(brute_force.coarse_indices(first, (3, 4, 4), HALVING))])
    first, last = 2 * np.max(rows, 0)
    assert ours.plan_capacity(model, samples, headroom=2) == {"first": first, "last": last}
    assert (model.first.capacity, model.last.capacity, model.unused.capacity) == (first, last, 1)
    assert not model.norm.mean[...].any()


class InLinen(linen.Module):
    capacity: int | None = None

    @linen.compact
    def __call__(self, x, grid):
        layers, options = jax_ops.linen, {"precision": "highest"}
        x = layers.SubMConv3d(5, 3, name="same", **options)(x, grid)
        down = layers.SparseConv3d(4, 3, 2, 1, capacity=self.capacity, name="down", **options)
        return layers.SparseInverseConv3d(2, 3, 2, 1, name="up", **options)(*down(x, grid), grid)


def test_linens_layers_have_the_same_parameters_and_results(rng):
    model, (x, grid), key = UNet(), sample(rng), jax.random.key(0)
    (capacity,) = voxels.plan_capacity(lambda *args: InLinen().init(key, *args), [(x, grid)])
    variables = {"params": nnx.to_pure_dict(nnx.state(model))}
    shapes = jax.eval_shape(InLinen(capacity).init, key, x, grid)
    assert jax.tree.map(np.shape, shapes) == jax.tree.map(np.shape, variables)
    assert "Total Parameters" in InLinen(capacity).tabulate(key, x, grid)
    assert_close(jax.jit(InLinen(capacity).apply)(variables, x, grid), model(x, grid)[0])


def test_half_precision_keeps_float32_gradients(rng):
    x, grid = sample(rng)
    step = jax.jit(jax.value_and_grad(energy))
    (value, found), (_, expected) = (
        step(UNet(capacity=99, dtype=dtype), x, grid) for dtype in (jnp.bfloat16, np.float32)
    )
    assert value.dtype == jnp.bfloat16
    for wide, exact in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert wide.dtype == np.float32
        assert_close(wide, exact, 2e-2)


def test_bad_input_is_named(rng):
    (x, grid), model, rngs = sample(rng), UNet(), nnx.Rngs(0)
    calls = {
        "SubMConv3d: kernel_size must be odd": lambda: ours.SubMConv3d(3, 3, 2, rngs=rngs),
        "SparseConv3d: stride must": lambda: ours.SparseConv3d(3, 3, 2, 0, rngs=rngs),
        "SubMConv3d: options must .*got bias": lambda: ours.SubMConv3d(3, 3, 3, bias=0, rngs=rngs),
        "SubMConv3d: x must": lambda: model.same(x[1:], grid),
        "SparseConv3d: capacity must be given": lambda: jax.jit(energy)(model, x, grid),
        "SparseConv3d: the grid of shape": lambda: UNet(capacity=2)(x, grid),
        "SparseInverseConv3d: grid must be what": lambda: model.up(x[:, [0] * 4], grid, grid),
        "load_torch_state: weight must .*as in spconv": lambda: ours.load_torch_state(
            model.same, {"weight": np.ones((3, 3, 3, 3, 5)), "bias": np.ones(5)}
        ),
    }
    for message, call in calls.items():
        with pytest.raises((ValueError, TypeError), match=f"^{message}"):
            call()
