"""ocnn's other models and its blocks, and a UNet of spconv's, against those libraries.

All but spconv run in float64: in float32, a ReLU that rounds to the other side changes gradients by
more than the tolerance.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_ops.nnx as ours
from benchmarks.harness import peers
from jax_ops import build_octree, octree
from tests.octree.with_ocnn import assert_ocnns_tree, blank, pad_rows, surfaces
from tests.support.arrays import assert_close, assert_equal, normal, refused
from tests.support.outside import peer

pytestmark = [
    pytest.mark.usefixtures("quick_compiles", "standard_promotion"),
    pytest.mark.filterwarnings("ignore:Sparse invariant checks"),
]
WIDE, RNGS = {"param_dtype": np.float64}, {"rngs": nnx.Rngs(0)}
TREE = build_octree(surfaces(), 3)


def share_weights(model, theirs, torch):
    for name, tensor in theirs.state_dict().items():
        if ("bn." in name or "gn." in name) and tensor.ndim:
            tensor += torch.rand_like(tensor) / 2
    for layer in theirs.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0
    ours.load_torch_state(model, theirs.double().state_dict())


def compare(model, theirs, expected, call, torch):
    """The lists of outputs, where ours may have padding, and the parameters' gradients."""
    cotangents = [torch.randn_like(y) for y in expected]
    torch.autograd.backward(expected, cotangents)

    def loss(model):
        found, other = call(model)
        pairs = zip(found, cotangents, strict=True)
        return sum((y * pad_rows(dy.numpy(), len(y), 1)).sum() for y, dy in pairs), (found, other)

    gradients, (found, other) = nnx.jit(nnx.grad(loss, has_aux=True))(model)
    for y, wanted in zip(found, expected, strict=True):
        assert_close(y, pad_rows(wanted.detach(), len(y), 0), 1e-4)
    theirs_by_name = {name: parameter.grad for name, parameter in theirs.named_parameters()}
    ours.load_torch_state(model, theirs.state_dict() | theirs_by_name)
    jax.tree.map(
        functools.partial(assert_close, tolerance=1e-4), gradients, nnx.state(model, nnx.Param)
    )
    return other


def padded_tree(batch, depth, full_depth=2):
    tree = build_octree(batch, depth, full_depth)
    return tree.with_capacity(octree.plan_capacity([tree], 1.2))


@pytest.mark.parametrize("nonempty", [False, True])
@pytest.mark.parametrize("name", ["LeNet", "SegNet", "HRNet"])
@pytest.mark.one_in(2)
def test_classifiers_and_segmenters(name, nonempty, ocnn, torch, x64, rng):
    options = {"dropout": 0} if name == "LeNet" else {}
    model = blank(getattr(ours, f"Octree{name}"), 3, 5, 2, nonempty=nonempty, **options, **WIDE)
    theirs, tree = getattr(ocnn.models, name)(3, 5, 2, nempty=nonempty), padded_tree(surfaces(), 4)
    share_weights(model, theirs, torch)
    if name == "SegNet":  # ocnn forgets to tell this layer, and then fails.
        theirs.bottleneck.conv.nempty = nonempty
    x = normal(rng, (tree.num_nodes(4, nonempty), 3), np.float64)
    queries = [octree.pad_points(surfaces(), 240)] * (name == "SegNet")
    their_queries = [torch.tensor(own).double() for own in queries]
    y = theirs(torch.tensor(x), peers.ocnn_octree(surfaces(), 4), 4, *their_queries)
    x = pad_rows(x, tree.num_rows(4, nonempty), np.nan)
    compare(model, theirs, [y], lambda model: ([model(x, tree, 4, *queries)], None), torch)


@pytest.mark.parametrize(
    ("name", "their_name", "arguments", "options"),
    [
        ("OctreeResBlock", None, (8, 16, 2), {}),
        ("OctreeResBlock2", None, (8, 12, 1, 2), {}),
        ("OctreeResBlockGn", None, (8, 32), {}),  # ocnn's cannot be made with stride 2.
        ("OctreeResBlocks", None, (8, 8, 2), {}),
        ("OctreeConvBn", "OctreeDeconvBnRelu", (8, 4, [2] * 3, 2), {"transposed": True}),
        ("OctreeConvGn", "OctreeConvGnRelu", (8, 8, 4, [2] * 3, 2), {}),
    ],
)
def test_blocks(name, their_name, arguments, options, ocnn, torch, x64, rng):
    model = blank(getattr(ours, name), *arguments, nonempty=True, **options, **WIDE)
    theirs = getattr(ocnn.modules, their_name or name)(*arguments, nempty=True)
    share_weights(model, theirs, torch)
    if name == "OctreeResBlockGn":  # ocnn forgets to tell this layer, and then fails.
        theirs.conv1x1.gn.nempty = True
    tree, relu = padded_tree(surfaces(), 5), {"relu": True} if their_name else {}
    x = normal(rng, (tree.num_nodes(4, True), 8), np.float64)
    y = theirs(torch.tensor(x), peers.ocnn_octree(surfaces(), 5), 4)
    x = pad_rows(x, tree.num_rows(4, True), 7)
    compare(model, theirs, [y], lambda model: ([model(x, tree, 4, **relu)], None), torch)


@pytest.mark.parametrize("grows", [False, True])
@pytest.mark.parametrize("name", ["AutoEncoder", "OUNet"])
@pytest.mark.one_in(2)
def test_decoders(name, grows, ocnn, torch, x64, request):
    whole, parts = surfaces()[:2], [cloud[:30] for cloud in surfaces()[:2]]
    theirs = getattr(ocnn.models, name)(3, 4, 3, 1 + (name == "OUNet"), "L")
    model = blank(getattr(ours, f"Octree{name}"), 3, 4, 3, theirs.full_depth, "L", **WIDE)
    share_weights(model, theirs, torch)
    depths = 3, theirs.full_depth
    their_input, their_target = (peers.ocnn_octree(batch, *depths) for batch in (parts, whole))
    # The means of the points are float32, and both must start from the same roundings.
    x = build_octree(parts, *depths).input_features("L")
    assert_close(x, their_input.get_input_feature("L"))
    their_input.get_input_feature = lambda *_, **__: torch.tensor(x).double()
    torch.set_default_dtype(torch.float64)  # For the zeros of its `octree_align`.
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    if name == "OUNet":
        expected = theirs(their_input, None if grows else their_target)
    else:
        expected, whole = theirs(their_input, grows), parts
    target = (
        octree.Capacity(*depths, 2, (2, 16, 128, 900)) if grows else padded_tree(whole, *depths)
    )

    def call(model):
        result = model(padded_tree(parts, *depths), target)
        return [*result.logits.values(), result.signal], result

    outputs = [*expected["logits"].values(), expected["signal"]]
    result = jax.device_get(compare(model, theirs, outputs, call, torch))
    assert result.dropped == 0 and result.octree.num_nodes(3, True) > 9
    assert_ocnns_tree(result.octree, expected["octree_out"])
    if grows:
        assert_close(result.octree.input_features("F", nonempty=True), result.signal)


def test_a_code_decodes_to_the_same_shape_and_overflow_is_refused_or_counted(rng):
    model = ours.OctreeAutoEncoder(3, 1, 2, 1, "L", widths=[8] * 3, blocks=1, rngs=nnx.Rngs(0))
    model.proj.bias[...] += normal(rng, 8)  # So that the empty cloud has a code too.
    for predictor in model.predict:  # So that every cloud would grow a shape.
        predictor.head.bias[...] = jnp.array([0.0, 1.0])
    tree = build_octree([*surfaces()[:3], []], 2, 1)
    roomy, tight = (octree.Capacity(2, 1, 4, (4, 32, rows)) for rows in (256, 2))

    @nnx.jit
    def run(model):
        decoded = [model.decode(model.encode(tree), roomy, source=own) for own in (tree, None)]
        return model(tree, roomy), decoded, model(tree, tight, overflow="drop")

    whole, decoded, cut = run(model)
    assert set(whole.octree.batch_id(2, True).tolist()) == {0, 1, 2, -1}
    for own in decoded:
        assert_close(own.signal, whole.signal)
    assert cut.dropped == whole.octree.num_nodes(2, True) - 2 > 0
    with refused("OctreeAutoEncoder: depth 2 needs more"):
        nnx.jit(lambda model: model(tree, tight).signal)(model).block_until_ready()


@pytest.mark.parametrize(
    ("name", "arguments", "nonempty"),
    [
        ("OctreeLinearBn", (4, 8), True),
        ("OctreeLinearGn", (4, 8, 2), False),
        ("OctreeConvBn", (4, 8), False),
        ("OctreeConvGn", (4, 8, 2), True),
        ("OctreeResBlock", (4, 8), True),
        ("OctreeResBlock", (4, 4, 2), False),
        ("OctreeResBlock2", (4, 8), False),
        ("OctreeResBlockGn", (4, 8), True),
    ],
)
def test_nan_on_padding_reaches_no_value_and_no_gradient(name, arguments, nonempty, rng):
    layer = getattr(ours, name)(*arguments, nonempty=nonempty, rngs=nnx.Rngs(0))
    tree = padded_tree(surfaces(), 3)
    real = tree.mask(3, nonempty)
    assert not real.all()
    place = (real,) if name == "OctreeLinearBn" else (tree, 3)
    assert_rows_are_ignored(layer, normal(rng, (len(real), 4)), real, *place)


def test_nan_on_the_clouds_that_fill_a_short_batch_reaches_nothing(rng):
    tree, block = build_octree([surfaces()[0], []], 3), ours.OctreeResBlock2(4, 8, **RNGS)
    assert_rows_are_ignored(block, normal(rng, (128, 4)), tree.batch_id(2) == 0, tree, 2)


def assert_rows_are_ignored(layer, x, real, *place):
    run = nnx.jit(nnx.value_and_grad(lambda own, x: (own(x, *place) ** 3).sum(), argnums=(0, 1)))
    clean, spoilt = (run(layer, np.where(real[:, None], x, fill)) for fill in (0, np.nan))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(spoilt))
    jax.tree.map(assert_equal, spoilt, clean)


def test_a_node_without_children_spoils_no_block():
    tree, _ = octree.split(TREE, 3, np.arange(TREE.num_rows(3)) < 20)
    block = ours.OctreeResBlock(4, 8, 2, nonempty=True, rngs=nnx.Rngs(0))
    x = normal(np.random.default_rng(0), (tree.num_rows(3, True), 4))
    y = nnx.jit(lambda block: block(x, tree, 3))(block)
    assert np.isfinite(y).all() and y.any()


def test_the_weights_start_on_their_keys_device():
    device = jax.devices()[-1]
    layer = ours.OctreeConv(2, 2, rngs=nnx.Rngs(jax.device_put(jax.random.key(0), device)))
    assert layer.kernel[...].devices() == {device}


def test_a_unet_of_spconvs_loads_and_matches(torch, rng):
    spconv = peer("spconv")

    class Theirs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = spconv.SubMConv3d(3, 8, 5)
            self.down = spconv.SparseConv3d(8, 12, 2, 2, bias=False, indice_key="down")
            self.middle = spconv.SubMConv3d(12, 12, (3, 1, 3), bias=False)
            self.up = spconv.SparseInverseConv3d(12, 8, 2, bias=False, indice_key="down")
            self.head = spconv.SubMConv3d(8, 5, 1, bias=False)

        def forward(self, x):
            return self.head(self.up(self.middle(self.down(skip := self.stem(x)))) + skip)

    class Ours(nnx.Module):
        def __init__(self, **options):
            self.stem = ours.OctreeConv(3, 8, 5, use_bias=True, **options)
            self.down = ours.OctreeConv(8, 12, 2, 2, **options)
            self.middle = ours.OctreeConv(12, 12, (3, 1, 3), **options)
            self.up = ours.OctreeDeconv(12, 8, 2, 2, **options)
            self.head = ours.OctreeConv(8, 5, 1, **options)

        def __call__(self, tree):
            skip = self.stem(tree.input_features("F", nonempty=True), tree, 5)
            y = self.up(self.middle(self.down(skip, tree, 5), tree, 4), tree, 4)
            return self.head(y + skip, tree, 5)

    grid = 20, 6, 12
    indices = np.int32(rng.permutation(np.argwhere(rng.random((2, *grid)) < 0.15)))
    x, theirs = normal(rng, (len(indices), 3)), Theirs()
    model = Ours(nonempty=True, precision="highest", rngs=nnx.Rngs(0))
    ours.load_torch_state(model, theirs.state_dict())
    expected = theirs(spconv.SparseConvTensor(torch.tensor(x), torch.tensor(indices), grid, 2))
    tree = octree.build_from_voxels(indices[:, 1:], features=x, batch_id=indices[:, 0])
    rows = octree.search(tree, 5, np.roll(indices, -1, 1), nonempty=True)
    compare(model, theirs, [expected.features], lambda model: ([model(tree)[rows]], None), torch)


def run_in_spconv(layers, cells, x, torch):
    """Each layer's voxels, as cells for `search`, and their features."""
    indices = torch.tensor(np.pad(cells, ((0, 0), (1, 0)))).contiguous()
    tensor = peer("spconv").SparseConvTensor(torch.tensor(x), indices, [16] * 3, 1)
    for layer in layers:
        with torch.no_grad():
            tensor = layer(tensor)
        yield np.roll(tensor.indices.numpy(), -1, 1), tensor.features.numpy()


def test_voxels_give_spconvs_results_down_to_the_root(torch, rng):
    spconv, cells = peer("spconv"), np.int32(np.argwhere(rng.random((16, 16, 3)) < 0.1))
    x, kinds = normal(rng, (len(cells), 2)), [(2, 2), (3, 1), (3, 1)] * 4
    theirs = [
        spconv.SparseConv3d(2, 2, 2, 2) if stride == 2 else spconv.SubMConv3d(2, 2, 3)
        for _, stride in kinds
    ]
    tree = octree.build_from_voxels(cells, features=x)
    y, depth = tree.input_features("F", nonempty=True), tree.depth
    results = run_in_spconv(theirs, cells, x, torch)
    for kind, source, (voxels, expected) in zip(kinds, theirs, results, strict=True):
        options = {"nonempty": True, "use_bias": True, "precision": "highest"}
        layer = blank(ours.OctreeConv, 2, 2, *kind, **options)
        ours.load_torch_state(layer, source.state_dict())
        y, depth = layer(y, tree, depth), depth + 1 - kind[1]
        assert len(y) == len(voxels)
        assert_close(y[octree.search(tree, depth, voxels, nonempty=True)], expected)


@pytest.mark.parametrize(
    ("name", "extents", "stride", "nonempty"),
    [
        ("OctreeConv", (3, 3, 3), 1, False),
        ("OctreeConv", (2, 2, 2), 2, False),
        ("OctreeConv", (3, 3, 3), 2, True),
        ("OctreeConv", (1, 1, 1), 2, True),
        ("OctreeConv", (2, 2, 1), 2, True),
        ("OctreeConv", (3, 2, 3), 1, True),
        ("OctreeDeconv", (3, 3, 3), 2, True),
        ("OctreeDeconv", (3, 3, 3), 1, True),
    ],
)
def test_spconvs_weight_is_refused_where_it_means_something_else(name, extents, stride, nonempty):
    layer = blank(getattr(ours, name), 4, 4, extents, stride, nonempty=nonempty)
    cause = f"extents .* and stride {stride}" if nonempty else "nonempty=False"
    with pytest.raises(ValueError, match=f"^load_torch_state: weight must .*{cause}$"):
        ours.load_torch_state(layer, {"weight": np.ones((4, *extents, 4), np.float32)})


def test_spconvs_weight_is_refused_at_a_depth_where_empty_cells_have_rows():
    layer = blank(ours.OctreeConv, 1, 1, 2, 2, nonempty=True)

    def run(depth):
        return layer(np.ones((TREE.num_rows(depth, True), 1), np.float32), TREE, depth)

    ours.load_torch_state(layer, {"weight": np.ones((1, 2, 2, 2, 1), np.float32)})
    assert run(3).sum() == TREE.num_nodes(3, True)
    with pytest.raises(ValueError, match=r"^OctreeConv: .*at depth 1.*full_depth=0"):
        run(2)
    ours.load_torch_state(layer, {"weights": np.ones((8, 1, 1), np.float32)})  # As in ocnn.
    assert run(2).sum() == TREE.num_nodes(2, True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ours.OctreeConvBn(3, 4, nempty=True, **RNGS), "OctreeConvBn: options must be"),
        (lambda: ours.OctreeLeNet(3, 4, 2), "OctreeLeNet: rngs must be given"),
        (lambda: ours.OctreeHRNet(3, 4, 5, **RNGS), "OctreeHRNet: stages must be from 1 to 4"),
        (lambda: ours.OctreeResBlock(4, 2, **RNGS), "OctreeResBlock: bottleneck must be from 1"),
        (lambda: ours.OctreeOUNet(3, 4, 10, **RNGS), "OctreeOUNet: widths must have an entry"),
        (lambda: blank(ours.OctreeOUNet, 3, 4, 4)(TREE, TREE), "OctreeOUNet: octree must have"),
        (lambda: blank(ours.OctreeLeNet, 3, 4, 2)(0, TREE, 3), "OctreeLeNet: depth must be stages"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=f"^{message}"):
        call()
