"""Every Flax layer, with the calls of ops that it must equal."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util

import jax_ops
from jax_ops import linen as our_linen
from jax_ops import nnx as our_nnx
from jax_ops.octree import Capacity

SHAPE = 4, 3, 5, 8
BOXES = np.float32([[[0.5, 0.2, 3.5, 2], [1, 1, 2, 1.7]]])
KEY = jax.random.key(3)


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str
    arguments: tuple  # Those of NNX.
    linen_arguments: tuple
    options: dict
    expected: Callable  # From the variables by path, x and the call's other arguments.
    variables: dict  # Their paths and shapes. These are a stored format: never change one.
    more: Callable = lambda x: ()  # The call's other arguments.
    nnx_options: dict = dataclasses.field(default_factory=dict)
    has_dtype: bool = True
    on_tree: bool = False  # Then x is an octree's rows, which are gathered if they are sharded.

    def nnx(self, seed=0, **options):
        rngs = {"rngs": nnx.Rngs(seed)} if self.has_dtype else {}
        chosen = self.options | self.nnx_options | rngs | options
        return getattr(our_nnx, self.name)(*self.arguments, **chosen)

    def linen(self, lift=lambda cls: cls, **options):
        cls = getattr(our_linen, self.name.replace("Linear", "Dense"))
        return lift(cls)(*self.linen_arguments, **self.options | options)


def under(prefix, variables):
    return {path.removeprefix(prefix): v for path, v in variables.items() if prefix in path}


def quantized(v, x, qmin, qmax, axis=None, count=None, is_kernel=False):
    step = v["initial_scale"] * jnp.exp(8 * v["log_scale"])
    if is_kernel:
        growth = v["log_scale"] - jax.lax.stop_gradient(jnp.minimum(v["log_scale"], 0))
        step += jnp.maximum(1 / qmax - 8 * v["initial_scale"], 0) * growth
    zero = v.get("initial_zero_point", 0) + v.get("zero_point", 0.0)
    zero += jax.lax.stop_gradient(jnp.round(zero) - zero)
    grad_scale = ((count or x.size // step.size) * qmax) ** -0.5
    return jax_ops.lsq(x, step, zero, qmin=qmin, qmax=qmax, axis=axis, grad_scale=grad_scale)


def quantized_product(product, count, v, x):
    x = quantized(under("input_quantizer/", v), x, 0, 31, count=count)
    kernel = quantized(under("weight_quantizer/", v), v["kernel"], -8, 7, axis=-1, is_kernel=True)
    return product(x, kernel) + v["bias"]


def convolve(x, kernel):
    axes = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=axes)


def normalized(v, x, parts, axis):
    y = 0
    for part in parts:
        chosen = {"axis": axis, "where": part & np.ones(x.shape, bool), "keepdims": True}
        own = (x - x.mean(**chosen)) / jnp.sqrt(x.var(**chosen) + 1e-5)
        y += part * (own * v["scale"] + v["bias"])
    return y


CLOUDS = [np.random.default_rng(seed).uniform(-1, 1, (9, 3)) ** 3 for seed in (0, 1)]
TREE = jax_ops.build_octree(CLOUDS, 3, 1, capacity=Capacity(3, 1, 2, (2, 16, 20, 20)))
CLOUD_GROUPS = [
    np.outer(TREE.batch_id(3, True) == cloud, np.arange(8) // 4 == group)
    for cloud, group in np.ndindex(2, 2)
]
QUANTIZERS = {
    "bias": (6,),
    "weight_quantizer/log_scale": (6,),
    "weight_quantizer/fitted": (6,),
    "weight_quantizer/initial_scale": (6,),
    "input_quantizer/log_scale": (),
    "input_quantizer/fitted": (),
    "input_quantizer/zero_point": (),
    "input_quantizer/initial_scale": (),
    "input_quantizer/initial_zero_point": (),
}
BITS = {"weight_bits": 4, "input_bits": 5}
LAYERS = [
    Layer(
        "PrRoIPool", (2, 0.5), (2, 0.5), {},
        lambda v, x, boxes: jax_ops.prroi_pool(x, boxes, 2, 0.5), {},
        lambda x: (BOXES + 0 * x[:, :2, 0, :4].astype("f4"),), has_dtype=False,
    ),
    Layer(
        "RoIAlign", (2, 0.5), (2, 0.5), {"sampling_ratio": 3, "aligned": True},
        lambda v, x, boxes: jax_ops.roi_align(x, boxes, 2, 0.5, sampling_ratio=3, aligned=True), {},
        lambda x: (BOXES + 0 * x[:, :2, 0, :4].astype("f4"),), has_dtype=False,
    ),
    Layer(
        "LSQ", (3,), (3,), {"axis": -1},
        lambda v, x: quantized(v, x, -4, 3, axis=-1),
        dict.fromkeys(["log_scale", "initial_scale", "fitted"], (8,)),
        nnx_options={"num_features": 8},
    ),
    Layer(
        "QuantLinear", (8, 6), (6,), BITS,
        functools.partial(quantized_product, jnp.matmul, 8), {"kernel": (8, 6), **QUANTIZERS},
    ),
    Layer(
        "QuantConv", (8, 6, (3, 2)), (6, (3, 2)), BITS,
        functools.partial(quantized_product, convolve, 120), {"kernel": (3, 2, 8, 6), **QUANTIZERS},
    ),
    Layer(
        "Dropout", (0.25,), (0.25,), {"deterministic": True, "mode": "downscale_in_infer"},
        lambda v, x: x * 0.75, {}, has_dtype=False,
    ),
    Layer(
        "GroupNormSiLU", (8, 2), (2,), {},
        lambda v, x, shift: jax_ops.group_norm_silu(x, **v, num_groups=2, shift=shift),
        {"scale": (8,), "bias": (8,)}, lambda x: (x[:, 0, 0],),
    ),
    Layer(
        "ResBlock", (8, 6), (6,), {"epsilon": 0.1, "num_groups": 2},
        lambda v, x, temb: jax_ops.resblock(
            x, traverse_util.unflatten_dict(v, "/"), temb, epsilon=0.1, num_groups=2
        ),
        {
            "norm1/scale": (8,), "norm1/bias": (8,), "norm2/scale": (6,), "norm2/bias": (6,),
            "conv1/kernel": (3, 3, 8, 6), "conv1/bias": (6,),
            "conv2/kernel": (3, 3, 6, 6), "conv2/bias": (6,),
            "conv_shortcut/kernel": (1, 1, 8, 6), "conv_shortcut/bias": (6,),
            "time_emb_proj/kernel": (5, 6), "time_emb_proj/bias": (6,),
        },
        lambda x: (x[:, 0, :, 0],), {"temb_features": 5},
    ),
    Layer(
        "OctreeConv", (8, 6, 2, 2), (6, 2, 2), {"nonempty": True, "use_bias": True, "groups": 2},
        lambda v, x, *place: jax_ops.octree_conv(
            x, v["kernel"], *place, kernel_size=2, stride=2, nonempty=True, bias=v["bias"], groups=2
        ),
        {"kernel": (8, 4, 6), "bias": (6,)}, lambda x: (TREE, 3), on_tree=True,
    ),
    Layer(
        "OctreeDeconv", (8, 6), (6,), {"nonempty": True},
        lambda v, x, *place: jax_ops.octree_deconv(x, v["kernel"], *place, nonempty=True),
        {"kernel": (27, 6, 8)}, lambda x: (TREE, 3), on_tree=True,
    ),
    Layer(
        "OctreeBatchNorm", (8,), (), {"use_running_average": False},
        lambda v, x, mask: normalized(v, x, [mask[:, None]], 0),
        dict.fromkeys(["scale", "bias", "mean", "var"], (8,)),
        lambda x: (TREE.mask(3, True),), on_tree=True,
    ),
    Layer(
        "OctreeGroupNorm", (8, 2), (2,), {"nonempty": True},
        lambda v, x, *_: normalized(v, x, CLOUD_GROUPS, None),
        {"scale": (8,), "bias": (8,)}, lambda x: (TREE, 3), on_tree=True,
    ),
]  # fmt: skip
