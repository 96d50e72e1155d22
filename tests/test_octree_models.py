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
from test_octree_growth import assert_ocnns_tree
from test_octree_networks import blank, ocnn, pad_rows, surfaces, torch

import jax_ops.nnx as ours
from benchmarks import peers
from jax_ops import build_octree, octree
from jax_ops._layers import initializers
from support import assert_close, normal, peer

__all__ = ["ocnn", "torch"]  # Fixtures.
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


def test_a_code_decodes_to_the_same_shape_and_overflow_is_counted():
    model = ours.OctreeAutoEncoder(3, 1, 2, 1, "L", widths=[8] * 3, blocks=1, rngs=nnx.Rngs(0))
    model.proj.bias[...] += 1  # So that the empty cloud has a code too.
    tree = build_octree([*surfaces()[:3], []], 2, 1)
    roomy, tight = (octree.Capacity(2, 1, 4, (4, 32, rows)) for rows in (256, 2))

    @nnx.jit
    def run(model):
        decoded = model.decode(model.encode(tree), roomy, source=tree)
        return model(tree, roomy), decoded, model(tree, tight)

    whole, decoded, cut = run(model)
    assert_close(decoded.signal, whole.signal)
    assert cut.dropped == whole.octree.num_nodes(2, True) - 2 > 0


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
    tree = octree.build_from_voxels(indices[:, 1:], 5, 0, features=x, batch_id=indices[:, 0])
    rows = octree.search(tree, 5, np.roll(indices, -1, 1), nonempty=True)
    compare(model, theirs, [expected.features], lambda model: ([model(tree)[rows]], None), torch)


@pytest.mark.parametrize("shape", [(27, 5, 7), (8, 256, 96), (300, 20)], ids=str)
def test_the_quick_initialisers_give_jaxs_weights(shape):
    key = jax.random.key(3)
    for quick, axes in (
        (initializers.lecun_normal, (-2, -1)),
        (initializers.lecun_normal_transposed, (-1, -2)),
    ):
        expected = jax.nn.initializers.lecun_normal(*axes)(key, shape, jnp.float32)
        np.testing.assert_array_equal(quick(key, shape), expected)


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
