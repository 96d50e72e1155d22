"""The residual block."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops import dropout_mask, resblock
from tests.support import stored_inputs as stored
from tests.support.arrays import f64, normal, wide
from tests.support.case import Case
from tests.support.entry import Entry
from tests.support.ops.group_norm import reference as group_norm
from tests.support.sharding import Layout
from tests.support.stored_inputs import values

PASSES = "forward", "recompute", "backward"
NORM, NORM_WITH_DROPOUT = (
    [f"group_norm_{infix}{name}" for name in PASSES] for infix in ("", "dropout_")
)
FUSED = ("norm_conv_forward", "norm_conv_backward") * 2


def convolution(x, layer):
    kernel, (_, height, width, _) = layer["kernel"], x.shape
    top, left = ((n - 1) // 2 for n in kernel.shape[:2])
    padded = np.pad(x, ((0, 0), (top, kernel.shape[0]), (left, kernel.shape[1]), (0, 0)))
    taps = {
        (i, j): np.s_[:, i : i + height, j : j + width] for i, j in np.ndindex(kernel.shape[:2])
    }

    def vjp(dy):
        dpadded, dkernel = np.zeros_like(padded), np.zeros_like(kernel)
        for tap, window in taps.items():
            dpadded[window] += dy @ kernel[tap].T
            dkernel[tap] = np.einsum("nhwi,nhwo->io", padded[window], dy)
        return dpadded[taps[top, left]], {"kernel": dkernel, "bias": dy.sum((0, 1, 2))}

    return sum(padded[window] @ kernel[tap] for tap, window in taps.items()) + layer["bias"], vjp


def reference(x, params, temb, num_groups, kept=1.0):
    """`kept` is dropout's mask, times its factor."""
    x, params, temb = jax.tree.map(f64, (x, params, temb))
    a1, back_norm1 = group_norm(x, **params["norm1"], num_groups=num_groups)
    hidden, back_conv1 = convolution(a1, params["conv1"])
    if temb is not None:
        sigmoid = 1 / (1 + np.exp(-temb))
        projection = params["time_emb_proj"]
        hidden += ((temb * sigmoid) @ projection["kernel"] + projection["bias"])[:, None, None]
    a2, back_norm2 = group_norm(hidden, **params["norm2"], num_groups=num_groups)
    y, back_conv2 = convolution(a2 * kept, params["conv2"])
    skip, back_skip = x, None
    if "conv_shortcut" in params:
        skip, back_skip = convolution(x, params["conv_shortcut"])

    def vjp(dy):
        grads, dskip, dtemb = {}, dy, None
        da2, grads["conv2"] = back_conv2(dy)
        dhidden, *norm2 = back_norm2(da2 * kept)
        da1, grads["conv1"] = back_conv1(dhidden)
        dx, *norm1 = back_norm1(da1)
        for name, (dscale, dbias) in (("norm1", norm1), ("norm2", norm2)):
            grads[name] = {"scale": dscale, "bias": dbias}
        if back_skip:
            dskip, grads["conv_shortcut"] = back_skip(dy)
        if temb is not None:
            dshift = dhidden.sum((1, 2))
            grads["time_emb_proj"] = {"kernel": (temb * sigmoid).T @ dshift, "bias": dshift.sum(0)}
            dtemb = dshift @ projection["kernel"].T * sigmoid * (1 + temb * (1 - sigmoid))
        return dx + dskip, grads, dtemb

    return y + skip, vjp


def param_shapes(first, last, features=None, side=3):
    weights = {"norm1": (first,), "norm2": (last,)}
    weights |= {"conv1": (side, side, first, last), "conv2": (side, side, last, last)}
    weights |= {"conv_shortcut": (1, 1, first, last)} if first != last else {}
    weights |= {"time_emb_proj": (features, last)} if features else {}
    typed = functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)
    return {
        layer: {"scale" if len(shape) == 1 else "kernel": typed(shape), "bias": typed(shape[-1:])}
        for layer, shape in weights.items()
    }


def make_case(shape, last, features=None, num_groups=2, side=3, rate=0.0, exact=False):
    """The parameters travel as one vector, so that vmap's subsets stay few. A key comes last."""
    leaves, structure = jax.tree.flatten(param_shapes(shape[3], last, features, side))
    ends = np.cumsum([leaf.size for leaf in leaves])

    def unpack(vector):
        parts = zip(leaves, ends, strict=True)
        return structure.unflatten(vector[end - p.size : end].reshape(p.shape) for p, end in parts)

    def split(gradient):
        return np.split(gradient, ends[:-1], axis=-1)

    def make(rng, dtype):
        parts = [normal(rng, p.size, wide(dtype)) / math.sqrt(p.size / p.shape[-1]) for p in leaves]
        temb = [normal(rng, (shape[0], features), dtype)] if features else []
        key = [rng.integers(2**32, size=2, dtype=np.uint32)] if rate else []
        return normal(rng, shape, dtype), np.concatenate(parts), *temb, *key

    def op(x, vector, *rest, implementation):
        # By default a GPU would use TF32, and the CPU uses Winograd's algorithm.
        precision = "highest" if exact or jax.default_backend() == "gpu" else None
        options = {"epsilon": 1e-5, "num_groups": num_groups, "precision": precision}
        options |= {"dropout_rate": rate, "key": rest[-1]} if rate else {}
        temb = rest[0] if features else None
        return resblock(x, unpack(vector), temb, **options, implementation=implementation)

    def in_float64(x, vector, *rest):
        kept = 1.0
        if rate:
            mask = dropout_mask(rest[-1], (*shape[:3], last), rate, implementation="xla")
            kept = f64(mask) / (1 - rate)
        y, vjp = reference(x, unpack(vector), rest[0] if features else None, num_groups, kept)

        def packed(dy):
            dx, grads, dtemb = vjp(dy)
            dvector = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(grads)])
            return (dx, dvector, dtemb)[: 2 + bool(features)]

        return y, packed

    # That operand only delays the call, and is not read.
    delay = {(4, change) for change in (-3, -2, -1, "rank", "dtype")}
    free = {"group_norm_recompute": delay, "group_norm_dropout_recompute": delay}
    kernels = *NORM, *(NORM_WITH_DROPOUT if rate else NORM)
    fused = FUSED if side == 3 and not exact else ()
    differentiable = (0, 1, 2)[: 2 + bool(features)]
    # In half precision, each way, four activations and two kernels are rounded.
    return Case(
        op,
        make,
        in_float64,
        differentiable,
        kernels,
        shardable=1,
        roundings=12,
        free_axes=free,
        unpack={1: split},
        fused_kernels=fused,
        symbolic=() if rate else (0, 1, 2),
    )


def make_block(rng, batch, _):
    params = jax.tree.map(lambda p: normal(rng, p.shape) / 3, param_shapes(6, 10, 4))
    return normal(rng, (batch, 4, 5, 6)), params, normal(rng, (batch, 4))


def block_with_dropout(x, params, temb, implementation, precision=None):
    options = {"epsilon": 1e-5, "num_groups": 2, "dropout_rate": 0.3, "key": np.uint32([1, 2])}
    precision = "highest" if jax.default_backend() == "gpu" else precision
    return resblock(x, params, temb, **options, precision=precision, implementation=implementation)


CASES = {
    "unet": make_case((4, 4, 5, 6), 10, features=3),
    "dropout": make_case((4, 3, 5, 6), 6, rate=0.25),
}
EDGES = {
    "vae": make_case((1, 9, 7, 34), 34),
    "highest": make_case((2, 4, 5, 6), 10, features=3, exact=True),
    # Wider than a slice of channels, with a short last slice, and longer than a strip.
    "slices": make_case((2, 5, 37, 70), 134, rate=0.5),
    "many-tiles": make_case((3, 42, 41, 4), 6, rate=0.1),
    "highest-dropout": make_case((3, 7, 9, 4), 22, rate=0.4, exact=True),
    "highest-dropout-aligned": make_case((2, 30, 40, 4), 32, rate=0.4, exact=True),
    "no-rows": make_case((2, 0, 4, 6), 6),
    "even-kernel": make_case((2, 4, 4, 6), 4, side=2),
    "one-pixel": make_case((2, 1, 1, 24), 24, features=5),
    "no-samples": make_case((0, 4, 4, 6), 6, features=5),
}
LAYOUTS = {
    "batch": Layout(block_with_dropout, make_block, "i,,i->i", shared_gradients=12, local=True),
    "highest": Layout(
        functools.partial(block_with_dropout, precision="highest"),
        make_block,
        "i,,i->i",
        shared_gradients=12,
        local=True,
    ),
}
LARGES = {
    "unet": make_case((2, 32, 32, 320), 640, features=1280, num_groups=32),
    "dropout": make_case((16, 32, 32, 128), 128, num_groups=32, rate=0.1),
}


def stack_of_blocks(x, blocks):
    for params in blocks:
        x = resblock(x, params, epsilon=1e-6)
    return jnp.square(x).sum()


PLANS = {"dropout": make_case((1, 73, 65, 64), 64, side=1, rate=0.1)}


def random_case(draw):
    groups = draw.size(3, 1)
    first, last = (groups * draw.size(9, 4) for _ in range(2))
    shape = draw.size(3), draw.size(6, 1), draw.size(6, 1), first
    features = draw.size(5, 1) if draw.flag() else None
    side, rate = draw.one_of(3, 3, 2, 1), draw.one_of(0.0, 0.3)
    return make_case(shape, last, features, groups, side, rate, exact=draw.flag())


def programs():
    def block(x, temb, vector, kernel, shortcut, precision="highest", **options):
        norm1 = {"scale": vector[:4], "bias": vector[4:]}
        params = {"norm1": norm1, "norm2": {"scale": vector, "bias": -vector}}
        params["conv1"] = {"kernel": kernel[:, :, :4], "bias": vector}
        params["conv2"] = {"kernel": kernel, "bias": vector}
        params["conv_shortcut"] = {"kernel": shortcut, "bias": vector}
        params["time_emb_proj"] = {"kernel": kernel[0, 0, :3], "bias": vector}
        return resblock(x, params, temb, epsilon=1e-5, num_groups=2, precision=precision, **options)

    dropping = {"dropout_rate": 0.3, "key": stored.KEY}
    kernel, shortcut = values(3, 3, 8, 8) / 4, values(1, 1, 4, 8)
    arguments = values(4, 3, 4, 4), values(4, 3), values(8), kernel, shortcut
    return {
        "resblock": (block, *arguments),
        "resblock_fused": (functools.partial(block, precision=None, **dropping), *arguments),
        "resblock_with_dropout": (functools.partial(block, **dropping), *arguments),
    }


def long_sums(rng):
    array = functools.partial(normal, rng)
    block = functools.partial(resblock, epsilon=1e-5, num_groups=2)

    def params(*sizes, members=()):
        return jax.tree.map(lambda p: array((*members, *p.shape)) / 9, param_shapes(*sizes))

    return {
        "shortcut": (block, array((64, 8, 8, 64)), params(64, 96, 512), array((64, 512))),
        # The CPU cuts these in other ways for other numbers of threads.
        "slices": (block, array((3, 9, 9, 200)), params(200, 200)),
        "shares": (block, array((2, 80, 80, 72)), params(72, 72)),
        "vmap": (jax.vmap(block, (0, None)), array((64, 2, 4, 4, 16)), params(16, 32)),
        "ensemble": (jax.vmap(block), array((2, 1, 2, 2, 1024)), params(1024, 16, members=[2])),
    }


ENTRY = Entry(
    sources=[
        "jax_ops/_ops/resblock",
        "jax_ops/_ops/group_norm",
        "jax_ops/_ops/dropout",
        "jax_ops/_ops/conv/dtypes.py",
        "csrc/norm_conv",
        "csrc/conv",
        "csrc/winograd",
        "csrc/group_norm",
        "csrc/dropout",
        "tests/support/ops/group_norm.py",
    ],
    cases=CASES,
    edges=EDGES,
    layouts=LAYOUTS,
    larges=LARGES,
    plans=PLANS,
    random={"shapes": random_case},
    ptx=[],
    programs=programs,
    long_sums=long_sums,
)
