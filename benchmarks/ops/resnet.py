"""ResNet-18 through the fuse pass, beside torch and onnxruntime with the same random weights."""

import collections
import functools
import importlib.util
import io
import os
import warnings
from typing import Any

import jax
import numpy as np

from benchmarks.harness import peers
from benchmarks.harness.workload import (
    Contestant,
    Missing,
    Peers,
    Role,
    Workload,
    check_close,
    normal,
)
from benchmarks.ops import _steps


def _torch_resnet(torch: Any) -> Any:
    """With timm's names. torchvision does not load beside a torch for the CPU alone."""
    nn = torch.nn

    def convolution(first: int, last: int, size: int, stride: int) -> Any:
        return nn.Conv2d(first, last, size, stride, size // 2, bias=False)

    class Block(nn.Module):  # type: ignore[name-defined]
        def __init__(self, first: int, last: int) -> None:
            super().__init__()
            self.conv1, self.bn1 = convolution(first, last, 3, last // first), nn.BatchNorm2d(last)
            self.conv2, self.bn2 = convolution(last, last, 3, 1), nn.BatchNorm2d(last)
            shortcut = [convolution(first, last, 1, 2), nn.BatchNorm2d(last)] * (first != last)
            self.downsample = nn.Sequential(*shortcut)

        def forward(self, x: Any) -> Any:
            y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
            return y.add_(self.downsample(x)).relu_()

    layers = collections.OrderedDict(conv1=convolution(3, 64, 7, 2), bn1=nn.BatchNorm2d(64))
    layers.update(relu=nn.ReLU(inplace=True), pool=nn.MaxPool2d(3, 2, 1))
    for number, (first, last) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        layers[f"layer{number}"] = nn.Sequential(Block(first, last), Block(last, last))
    layers.update(mean=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
    return nn.Sequential(layers)


def _with_fake_quantisation(torch: Any, theirs: Any, ours: Any) -> None:
    """Gives each of torch's layers its learnable fake quantisation, on the grids of ours."""
    from flax import nnx

    from jax_ops.nnx import LSQ
    from jax_ops.nnx._layers.parameters import read_parameters

    class Quantiser(torch.nn.Module):  # type: ignore[name-defined]
        def __init__(self, lsq: Any) -> None:
            super().__init__()
            self.grid = lsq._quantizer.qmin, lsq._quantizer.qmax
            scale, zero = lsq._quantizer.grid(lsq._initial, read_parameters(lsq))
            self.scale = torch.nn.Parameter(peers.tensor(np.ravel(scale)))
            zero = np.broadcast_to(np.float32(0 if zero is None else zero), len(self.scale))
            self.register_buffer("zero", peers.tensor(zero))

        def forward(self, x: Any) -> Any:
            arrays = x, self.scale, self.zero
            # The paper's factor on the steps' gradients, which would otherwise swamp their norm.
            grid = *self.grid, (x.numel() / len(self.scale) * self.grid[1]) ** -0.5
            if len(self.scale) == 1:
                return torch._fake_quantize_learnable_per_tensor_affine(*arrays, *grid)
            return torch._fake_quantize_learnable_per_channel_affine(*arrays, 0, *grid)

    for path, lsq in nnx.iter_modules(ours):
        if not isinstance(lsq, LSQ):
            continue
        layer = theirs.get_submodule(".".join(str(key) for key in path[:-1] if key != "layers"))
        if path[-1] == "weight_quantizer":
            torch.nn.utils.parametrize.register_parametrization(layer, "weight", Quantiser(lsq))
        else:
            layer.quantise = Quantiser(lsq)
            layer.register_forward_pre_hook(lambda layer, inputs: layer.quantise(*inputs))


def _in_onnxruntime(torch: Any, model: Any, x: jax.Array) -> Contestant | Missing:
    if not importlib.util.find_spec("onnxruntime") or peers.device() != "cpu":
        return Missing(
            "onnxruntime", "not installed, or not on the CPU; it comes with the extra onnx"
        )
    import onnxruntime

    file, images = io.BytesIO(), peers.images(x, channels_last=False)
    with warnings.catch_warnings(action="ignore"):  # This exporter needs no further package.
        torch.onnx.export(model, (images,), file, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    # Its idle threads would otherwise spin on into the next contestant's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session, inputs = onnxruntime.InferenceSession(file.getvalue(), options), {"x": images.numpy()}
    return Contestant("onnxruntime", Role.PEER, (), lambda: session.run(None, inputs)[0], jit=False)


def workload(dtype: str, mode: str, batch: int = 8, side: int = 224) -> Workload:
    """`mode` is "float" or "w4a8" for a training step, or "inference"."""
    from flax import nnx  # Here, so that the other workloads run without it.

    from examples.pretrained.resnet_model import ResNet18
    from jax_ops.nnx import fuse, load_torch_state, quantize_model

    x, model = normal(0, (batch, side, side, 3), dtype), ResNet18(nnx.Rngs(0))
    theirs = _torch_resnet(torch) if (torch := peers.load("torch")) else None
    if theirs:
        load_torch_state(model, theirs.state_dict())
    options: Any = {"trains": mode != "inference"}
    if mode == "inference":
        model.eval()
    if mode == "w4a8":
        model, options["check"] = (
            quantize_model(model, weight_bits=4, input_bits=8),
            _steps.check_sizes,
        )
        nnx.jit(fuse(_steps.call))(model, x)  # The first batch sets the steps.

    def others(torch: Any) -> Peers:
        assert theirs
        if mode == "w4a8":
            _with_fake_quantisation(torch, theirs, model)
        found: list[Any] = _steps.in_torch(theirs.train(options["trains"]), [x], **options)
        return found if options["trains"] else [*found, _in_onnxruntime(torch, theirs, x)]

    about = {"float": "a training step", "w4a8": "a W4A8 training step"}.get(mode, mode)
    return Workload(
        f"ResNet-18, {about}, on x {x.shape}",
        _steps.fused_and_plain(model, [x], **options),
        x.nbytes,
        peers=lambda: peers.using("torch", others),
    )


def mobile(dtype: str, trains: bool, batch: int = 4, side: int = 128) -> Workload:
    """The first stages of MobileNetV2. XLA takes too long over the whole of it."""
    from flax import nnx

    rngs = nnx.Rngs(0)

    def normed(first: int, last: int, size: int, stride: int = 1, groups: int = 1) -> list[Any]:
        options: Any = {"feature_group_count": groups, "use_bias": False, "rngs": rngs}
        return [
            nnx.Conv(first, last, (size, size), stride, **options),
            nnx.BatchNorm(last, rngs=rngs),
        ]

    class Inverted(nnx.Module):
        def __init__(self, first: int, last: int, stride: int) -> None:
            wide = 6 * first
            layers = *normed(first, wide, 1), nnx.relu6, *normed(wide, wide, 3, stride, wide)
            self.body = nnx.Sequential(*layers, nnx.relu6, *normed(wide, last, 1))

        def __call__(self, x: jax.Array) -> jax.Array:
            y = self.body(x)
            return x + y if x.shape == y.shape else y

    blocks = (16, 24, 2), (24, 24, 1), (24, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)
    model = nnx.Sequential(*normed(3, 16, 3, 2), nnx.relu6, *(Inverted(*own) for own in blocks))
    model.train() if trains else model.eval()
    x = normal(0, (batch, side, side, 3), dtype)
    about = (
        f"six blocks of MobileNetV2, {'a training step' if trains else 'inference'}, on x {x.shape}"
    )
    return Workload(
        about, _steps.fused_and_plain(model, [x], trains=trains, check=_check_result), x.nbytes
    )


def _check_result(found: Any, expected: Any) -> None:
    """The mean square of a batch norm's result is constant, so the gradients are only noise."""
    check_close(jax.tree.leaves(found)[0], jax.tree.leaves(expected)[0])


_WORKLOADS = {
    **{
        f"resnet-{mode}": functools.partial(workload, mode=mode)
        for mode in ("w4a8", "float", "inference")
    },
    "mobilenet-step": functools.partial(mobile, trains=True),
    "mobilenet-inference": functools.partial(mobile, trains=False),
}
FUSED = _WORKLOADS if importlib.util.find_spec("flax") else {}
