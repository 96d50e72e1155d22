"""The octree norms and networks. Tests that need ocnn are skipped without it: see `make peers`."""

import functools
import pathlib

import jax
import numpy as np
import pytest
from flax import nnx

from benchmarks.harness import peers
from jax_ops import build_octree, linen, octree
from jax_ops.nnx import (
    OctreeBatchNorm,
    OctreeConv,
    OctreeGroupNorm,
    OctreeResNet,
    OctreeUNet,
    load_torch_state,
)
from tests.octree.with_ocnn import blank, pad_rows, surfaces
from tests.support.arrays import assert_close, normal
from tests.support.data import load
from tests.support.octrees import PADDED, TREE, clouds
from tests.support.sharding import mesh_of

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")


@pytest.mark.parametrize("scan", ["kinect_bottles", "room_scan1"])
@pytest.mark.parametrize("depth", [6, 7, 8, 9])
def test_tables_equal_ocnns_on_real_scans(scan, depth, ocnn, external_data):
    points = load(pathlib.Path(external_data, "clouds", f"{scan}.npz"))["points"]
    points = octree.normalize_points(points) * np.float32(0.999)  # ocnn wraps +1 round.
    ours, theirs = build_octree(points, depth), peers.ocnn_octree([points], depth)
    for level in range(1, depth + 1):
        np.testing.assert_array_equal(ours.keys(level), theirs.keys[level])
        np.testing.assert_array_equal(ours.children(level), theirs.children[level])
        for nonempty, (size, stride) in zip(
            [False, True] * 2, [(3, 1)] * 2 + [(2, 2)] * 2, strict=True
        ):
            table = theirs.get_neigh(level, str(size) * 3, stride, nonempty)
            np.testing.assert_array_equal(ours.neighbors(level, size, stride, nonempty), table)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("network", "nonempty", "train", "padded"),
    [
        ("UNet", True, True, True),
        ("UNet", False, True, False),
        ("UNet", True, False, False),
        ("UNet", False, False, True),
        ("ResNet", True, True, False),
        ("ResNet", False, True, True),
        ("ResNet", True, False, True),
        ("ResNet", False, False, False),
    ],
)
@pytest.mark.one_in(2)
def test_networks_give_ocnns_outputs_and_gradients(
    network, nonempty, train, padded, ocnn, torch, x64, rng
):
    """In float64: in float32, a ReLU that rounds to the other side changes gradients by more."""
    options = {"nonempty": nonempty, "param_dtype": np.float64}
    if network == "UNet":
        theirs, ours = ocnn.models.UNet(3, 5, nempty=nonempty), blank(OctreeUNet, 3, 5, **options)
    else:
        theirs = ocnn.models.ResNet(3, 5, 2, 3, nempty=nonempty, dropout=0)
        ours = blank(OctreeResNet, 3, 5, 2, 3, dropout=0, **options)
    for name, tensor in theirs.state_dict().items():
        if ".bn." in name and tensor.ndim:
            tensor += torch.rand_like(tensor) / 2
    load_torch_state(ours, theirs.double().train(train).state_dict())
    ours.train() if train else ours.eval()

    exact = build_octree(surfaces(), 5)
    roomy = octree.plan_capacity([build_octree([*surfaces(), []], 5)], 1.5)  # For a cloud more.
    tree = exact.with_capacity(roomy) if padded else exact
    x = torch.tensor(normal(rng, (exact.num_rows(5, nonempty), 3), np.float64), requires_grad=True)
    queries = [octree.pad_points(surfaces(), 240 + 9 * padded)] * (network == "UNet")
    y = theirs(
        x, peers.ocnn_octree(surfaces(), 5), 5, *(torch.tensor(q[:240]).double() for q in queries)
    )
    y.backward(dy := torch.randn_like(y))

    @nnx.jit
    def run(model, x, tree):
        def loss(model, x):
            found = model(x, tree, 5, *queries)[: None if queries else 4]
            return (found * pad_rows(dy.numpy(), len(found), 1)).sum(), found

        return nnx.grad(loss, argnums=(0, 1), has_aux=True)(model, x)

    (gradients, dx), found = run(
        ours, pad_rows(x.detach(), tree.num_rows(5, nonempty), np.nan), tree
    )
    assert_close(found, pad_rows(y.detach(), len(found), 0), 1e-5)
    assert_close(dx, pad_rows(x.grad, len(dx), 0), 1e-4)
    means = nnx.state(nnx.clone(ours), nnx.PathContains("mean"))
    load_torch_state(ours, theirs.state_dict() | {k: p.grad for k, p in theirs.named_parameters()})
    jax.tree.map(
        functools.partial(assert_close, tolerance=1e-4), gradients, nnx.state(ours, nnx.Param)
    )
    jax.tree.map(assert_close, means, nnx.state(ours, nnx.PathContains("mean")))


def test_a_module_of_ones_own_loads_and_matches_ocnn(ocnn, torch, rng):
    class Ours(nnx.Module):
        def __init__(self):
            self.conv = OctreeConv(3, 8, nonempty=True, rngs=nnx.Rngs(0))
            self.gn = OctreeGroupNorm(8, 2, nonempty=True)

    theirs, ours = ocnn.modules.OctreeConvGn(3, 8, 2, nempty=True), Ours()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    load_torch_state(ours, theirs.state_dict())
    tree = build_octree(surfaces(), 4)
    x = normal(rng, (tree.num_rows(4, True), 3))
    expected = theirs(torch.tensor(x), peers.ocnn_octree(surfaces(), 4), 4).detach()
    assert_close(ours.gn(ours.conv(x, tree, 4), tree, 4), expected)


def test_batch_norm_is_flaxs_on_the_real_rows_of_all_devices(rng):
    x, mask = normal(rng, (4, 9, 3)) + 2, np.arange(9) < np.array([[9], [0], [1], [5]])
    x[~mask] = np.nan
    ours, flax = (
        OctreeBatchNorm(3, momentum=0.5, axis_name="a"),
        nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0)),
    )
    specs = {"in_specs": (jax.P(), jax.P("a"), jax.P("a")), "out_specs": jax.P("a")}
    run = nnx.jit(nnx.shard_map(OctreeBatchNorm.__call__, mesh=mesh_of("Auto"), **specs))
    y = np.asarray(run(ours, x, mask))
    assert_close(y[mask], flax(x[mask]))
    assert not y[~mask].any() and not run(ours, x, mask & False).any()
    jax.tree.map(assert_close, nnx.state(ours), nnx.state(flax))
    ours, flax = (nnx.view(layer, use_running_average=True) for layer in (ours, flax))
    assert_close(ours(x[3], mask[3])[:5], flax(x[3, :5]))


def test_a_lone_batch_norm_follows_the_data_as_fast_as_ocnns(ocnn, torch, rng):
    x, mask = 3 + normal(rng, (50, 4)), np.ones(50, bool)
    theirs, ours = ocnn.nn.OctreeBatchNorm(4), OctreeBatchNorm(4)
    theirs(torch.tensor(x)), ours(x, mask)
    assert_close(ours.mean[...], theirs.running_mean)
    layer = linen.OctreeBatchNorm(use_running_average=False)
    _, state = layer.apply(layer.init(jax.random.key(0), x, mask), x, mask, mutable="batch_stats")
    assert_close(state["batch_stats"]["mean"], theirs.running_mean)


def test_batch_norm_takes_a_traced_epsilon_and_a_list_of_axes(rng):
    x, mask = normal(rng, (2, 9, 3)), np.ones((2, 9), bool)

    def total(kind, epsilon):
        def member(x, mask):
            if kind is OctreeBatchNorm:
                return kind(3, epsilon=epsilon, axis_name=["a"])(x, mask)
            return kind(3, epsilon=epsilon, axis_name="a", rngs=nnx.Rngs(0))(x)

        return (jax.vmap(member, axis_name="a")(x, mask) * x).sum()

    run = jax.jit(jax.value_and_grad(total, 1), static_argnums=0)
    jax.tree.map(assert_close, run(OctreeBatchNorm, 0.5), run(nnx.BatchNorm, 0.5))


def small_unet():
    sizes = {"encoder_features": (4, 8), "decoder_features": (4,), "head_features": 4}
    return OctreeUNet(
        3, 2, nonempty=True, **sizes, encoder_blocks=1, decoder_blocks=1, rngs=nnx.Rngs(0)
    )


@pytest.mark.parametrize("spoiler", [np.inf, np.nan, 3e38])
def test_batch_norms_statistics_skip_a_channel_that_is_not_finite(spoiler, rng):
    norm, x = OctreeBatchNorm(2, momentum=0.5), normal(rng, (8, 2))
    x[3, 1] = spoiler
    norm(x, np.ones(8, bool))
    assert_close(norm.mean[...], [x[:, 0].mean() / 2, 0])
    assert_close(norm.var[...], [(x[:, 0].var() + 1) / 2, 1])


@pytest.mark.parametrize(
    "network", [lambda **k: OctreeResNet(4, 3, 1, 2, **k), lambda **k: OctreeUNet(4, 3, **k)]
)
def test_a_networks_epsilon_reaches_every_norm(network):
    model = nnx.eval_shape(lambda: network(epsilon=1e-3, rngs=nnx.Rngs(0)))
    norms = [layer for _, layer in nnx.iter_modules(model) if isinstance(layer, OctreeBatchNorm)]
    assert {norm.epsilon for norm in norms} == {1e-3}
    with pytest.raises(ValueError, match=r"^Octree\w+: epsilon must be positive"):
        network(epsilon=0, rngs=nnx.Rngs(0))


def test_training_on_a_new_batch_each_step_compiles_once(caplog):
    @nnx.jit
    def train_step(model, tree, points):
        def loss(model):
            return (model(tree.input_features("L", True), tree, 3, points) ** 2).sum()

        value, gradients = nnx.value_and_grad(loss)(model)
        nnx.update(
            model, jax.tree.map(lambda p, g: p - g / 999, nnx.state(model, nnx.Param), gradients)
        )
        return value

    model = small_unet()
    with jax.log_compiles():
        losses = [
            train_step(
                model,
                build_octree(clouds(seed), 3, 1, capacity=PADDED),
                octree.pad_points(clouds(seed), 40),
            )
            for seed in [0, 1, 2, 3] * 3
        ]
    assert caplog.text.count("Finished XLA compilation") == 1 and losses[-4] < losses[0]


def test_the_networks_paths_are_a_stored_format():
    def paths(model):
        return {
            "/".join(map(str, path[:-1]))
            for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))
        }

    def normed(*names):
        return {"head"} | {
            f"{name}/{part}" for name in ("stem", "hidden", *names) for part in ("layer", "norm")
        }

    blocks = [
        f"{side}/0/blocks/0/{name}"
        for side in ("encoder", "decoder")
        for name in ("first", "second")
    ]
    assert paths(nnx.eval_shape(small_unet)) == normed(
        "downsample/0", "upsample/0", "decoder/0/blocks/0/shortcut", *blocks
    )
    resnet = nnx.eval_shape(lambda: OctreeResNet(3, 2, 1, 2, rngs=nnx.Rngs(0)))
    assert paths(resnet) == normed(
        *(f"stages/0/blocks/0/{name}" for name in ("narrow", "conv", "widen", "shortcut"))
    )


def test_without_points_the_unet_labels_rows():
    y = nnx.jit(lambda model, tree: model(tree.input_features("L", True), tree, 3))(
        small_unet(), TREE
    )
    assert not y[~TREE.mask(3, True)].any()
    assert y.shape == (TREE.num_rows(3, True), 2) and y.any()


X, RNGS = np.ones((TREE.num_rows(3), 4), np.float32), nnx.Rngs(0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: OctreeConv(4, 6, groups=4, rngs=RNGS), "OctreeConv: groups must divide the 4"),
        (lambda: OctreeBatchNorm(4)(X, TREE.mask(2)), "OctreeBatchNorm: mask must have shape"),
        (lambda: OctreeBatchNorm(4)(X, TREE.children(3)), "OctreeBatchNorm: mask must have dtype"),
        (lambda: OctreeBatchNorm(1)(X, TREE.mask(3)), "OctreeBatchNorm: x must have shape"),
        (lambda: OctreeGroupNorm(2, 2)(X, TREE, 3), "OctreeGroupNorm: x must have shape"),
        (lambda: OctreeUNet(4, 2, decoder_features=[8], rngs=RNGS), "OctreeUNet: decoder_features"),
        (lambda: small_unet()(X, TREE, 0), "OctreeUNet: depth must be from 1 to 3, got 0"),
        (lambda: blank(OctreeResNet, 4, 2, 1, 3, nonempty=True)(X, TREE, 3),
         r"OctreeResNet: depth must be at least stages \+ full_depth = 4"),
    ],
)  # fmt: skip
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=f"^{message}"):
        call()
