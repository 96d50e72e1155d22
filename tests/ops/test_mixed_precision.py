"""A float32 parameter beside half-precision data gets a gradient that is summed in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_ops
import jax_ops.linen
import jax_ops.nnx
from tests.support import registry
from tests.support.arrays import assert_close, assert_equal, f64, normal
from tests.support.ops.resblock import param_shapes, reference

pytestmark = pytest.mark.usefixtures("quick_compiles")

OPTIONS = {"epsilon": 1e-5, "num_groups": 2}


def assert_not_rounded(gradients, dtype):
    """Of sums of random terms, next to none is a number of the narrow dtype."""
    for path, gradient in jax.tree.leaves_with_path(gradients):
        values = np.asarray(gradient)[np.isfinite(gradient) & (gradient != 0)]
        with np.errstate(over="ignore"):
            is_narrow = values.astype(dtype).astype(np.float32) == values
        assert gradient.dtype == np.float32 and is_narrow.mean() < 0.5, jax.tree_util.keystr(path)


@pytest.fixture(params=["fused", "direct", "gpu", "gpu under vmap", "xla"])
def block(request, monkeypatch):
    """`resblock` of an image and its time embedding, by each route that a convolution can take."""
    route = request.param
    if route.startswith("gpu"):
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    op = functools.partial(
        jax_ops.resblock,
        # Each route has its own epsilon, so that nothing traced for one is reused for another.
        epsilon=1e-5 + 1e-12 * len(route),
        num_groups=2,
        precision=None if route == "fused" else "highest",
        implementation="xla" if route == "xla" else "auto",
    )
    if route == "gpu under vmap":
        return lambda x, params, temb: jax.vmap(op, (0, None, None))(x[None], params, temb)[0]
    return op


@pytest.mark.parametrize(("dtype", "side"), [(jnp.float16, 3), (jnp.bfloat16, 2)])
def test_every_parameter_of_a_block_by_every_route(block, dtype, side, rng):
    """The sums pass float16's largest number, though none of their terms does."""
    params = jax.tree.map(lambda p: normal(rng, p.shape) / 3, param_shapes(4, 6, 3, side))
    x, temb = 1 + normal(rng, (1, 32, 32, 4), dtype), normal(rng, (1, 3), dtype)
    dy = (300 + 50 * normal(rng, (1, 32, 32, 6))).astype(dtype)
    (found,) = jax.jit(lambda p: jax.vjp(lambda p: block(x, p, temb), p)[1](dy))(params)
    _, expected, _ = reference(x, params, temb, 2)[1](f64(dy))
    assert np.abs(expected["conv_shortcut"]["kernel"]).max() > 65504
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(found))
    # The last biases' gradients are sums of dy alone, which may well be round numbers.
    assert_not_rounded({name: own.get("kernel", own) for name, own in found.items()}, dtype)
    # The shortcut reads x and dy themselves, so nothing on its way is rounded.
    jax.tree.map(assert_close, found["conv_shortcut"], expected["conv_shortcut"])
    assert_close(found["conv2"]["bias"], expected["conv2"]["bias"])
    assert_close(found["conv2"]["kernel"], expected["conv2"]["kernel"], jnp.finfo(dtype).eps * 2)


def test_a_kernels_gradient_beyond_the_range_of_float16(block, rng):
    """Every activation is silu(20) = 20, and the centre tap sees all 256 pixels."""
    norm = {"scale": jnp.zeros(2), "bias": jnp.full(2, 20.0)}
    conv, x = {"kernel": jnp.zeros((3, 3, 2, 2))}, normal(rng, (1, 16, 16, 2), np.float16)

    def loss(last):
        params = {"norm1": norm, "conv1": conv, "norm2": norm, "conv2": last}
        return 16 * block(x, params, None).astype(jnp.float32).sum()

    assert_close(jax.jit(jax.grad(loss))(conv)["kernel"][1, 1], np.full((2, 2), 16 * 20 * 256))


def test_a_second_derivative_by_a_kernel(rng):
    """As in a gradient penalty, where the kernel's gradient comes through that of x."""
    params = jax.tree.map(lambda p: normal(rng, p.shape) / 3, param_shapes(4, 6))
    x = normal(rng, (1, 4, 4, 4), np.float16)

    def penalty(params):
        dy = jnp.cos(jnp.arange(96.0)).reshape(1, 4, 4, 6).astype(x.dtype)
        op = functools.partial(jax_ops.resblock, params=params, **OPTIONS, precision="highest")
        return jnp.square(jax.vjp(op, x)[1](dy)[0].astype(jnp.float32)).sum()

    found = jax.jit(jax.grad(penalty))(params)
    assert_not_rounded([found[name]["kernel"] for name in ("conv2", "conv_shortcut")], x.dtype)


@pytest.mark.parametrize("library", ["nnx", "linen"])
@pytest.mark.usefixtures("standard_promotion")
def test_the_layers_of_a_block(library, rng):
    x, temb = normal(rng, (2, 8, 8, 4)), normal(rng, (2, 3))
    options = OPTIONS | {"dtype": jnp.bfloat16, "precision": "highest"}
    if library == "nnx":
        layer = jax_ops.nnx.ResBlock(4, 6, temb_features=3, **options, rngs=nnx.Rngs(0))
        graph, params = nnx.split(layer)
        call = lambda params: nnx.merge(graph, params)(x, temb)  # noqa: E731
    else:
        layer = jax_ops.linen.ResBlock(6, **options)
        params = layer.init(jax.random.key(0), x, temb)
        call = lambda params: layer.apply(params, x, temb)  # noqa: E731
    loss = lambda params: jnp.sin(call(params).astype(jnp.float32)).sum()  # noqa: E731
    assert_not_rounded(jax.jit(jax.grad(loss))(params), jnp.bfloat16)


@pytest.mark.usefixtures("standard_promotion")
def test_a_block_whose_inputs_are_quantised(rng):
    x, temb = normal(rng, (2, 8, 8, 4)), normal(rng, (2, 3), jnp.bfloat16)
    options = OPTIONS | {"dtype": jnp.bfloat16, "temb_features": 3, "rngs": nnx.Rngs(0)}
    block = jax_ops.nnx.ResBlock(4, 6, **options)
    block = jax_ops.nnx.quantize_model(block, weight_bits=8, input_bits=8, kinds="all")
    loss = lambda block: jnp.sin(block(x, temb).astype(jnp.float32)).sum()  # noqa: E731
    found = nnx.jit(nnx.grad(loss))(block)
    layers = "conv1", "conv2", "conv_shortcut", "time_emb_proj"
    assert_not_rounded([found[n][p] for n in layers for p in ("kernel", "bias")], jnp.bfloat16)


@pytest.mark.parametrize(("name", "groups"), [("OctreeConv", 1), ("OctreeDeconv", 8)])
@pytest.mark.usefixtures("standard_promotion")
def test_the_octrees_layers(name, groups, implementation, rng):
    tree = jax_ops.build_octree(rng.uniform(-1, 1, (200, 3)), 3)
    options = {"groups": groups, "implementation": implementation}
    layer = getattr(jax_ops.nnx, name)(8, 8, **options, dtype=jnp.float16, rngs=nnx.Rngs(0))
    op = jax_ops.octree_conv if name == "OctreeConv" else jax_ops.octree.octree_deconv
    x, kernel = 300 + normal(rng, (tree.num_rows(3), 8), np.float16), layer.kernel[...]
    assert_equal(layer(x, tree, 3), op(x, kernel.astype(x.dtype), tree, 3, **options))
    found = nnx.grad(lambda layer: layer(x, tree, 3).astype(jnp.float32).sum())(layer)
    expected = jax.grad(lambda w: op(np.float32(x), w, tree, 3, **options).sum())(kernel)
    assert expected.max() > 65504
    assert_close(found["kernel"][...], expected)


def with_float32_parameters(case, rng):
    data, *rest = case.make(rng, np.dtype(jnp.bfloat16))

    def widened(arg):
        """Further maps and a residual are data too, and like it in rank and channels."""
        is_data = arg.ndim == data.ndim and arg.shape[-1] == data.shape[-1]
        return arg.astype(np.float32) if arg.dtype == data.dtype and not is_data else arg

    return data, *map(widened, rest)


def has_a_parameter_and_rounds_once(case):
    args = with_float32_parameters(case, np.random.default_rng(0))
    return case.roundings == 1 and any(args[i].dtype == np.float32 for i in case.differentiable)


CASES = {
    k: case for k, case in registry.table("cases").items() if has_a_parameter_and_rounds_once(case)
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_other_ops_meet_the_tolerance_of_float32(case, implementation, rng):
    args = with_float32_parameters(case, rng)
    inputs, (_, *expected) = case.sample(rng, args[0].dtype, args)
    _, *found = jax.jit(case.with_gradients(case.function(implementation)))(*inputs)
    assert np.float32 in [gradient.dtype for gradient in found]
    for gradient, right in zip(found, expected, strict=True):
        if gradient.dtype == np.float32:
            assert_close(gradient, right)
