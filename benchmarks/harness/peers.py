"""torch, ocnn and spconv as contestants, if they are installed. The tests use ocnn as an oracle."""

import functools
import importlib
import importlib.util
import logging
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks.harness.workload import Contestant, Missing, Peers, Role, check_close


def load(name: str) -> Any:
    """A peer's module, or None if it is not installed."""
    if not (importlib.util.find_spec(name) and importlib.util.find_spec("torch")):
        return None
    # One of ocnn's models wants torchvision, which does not load beside a torch for the CPU alone.
    stand_ins = {"torchvision", "torchvision.models"} - sys.modules.keys() if name == "ocnn" else ()
    stand_in: Any = types.ModuleType("torchvision.models")
    stand_in.resnet18 = None
    sys.modules.update(dict.fromkeys(stand_ins, stand_in))
    try:
        with warnings.catch_warnings(action="ignore"):
            module = importlib.import_module("spconv.pytorch" if name == "spconv" else name)
    finally:
        for own in stand_ins:  # diffusers would take them for the real one.
            del sys.modules[own]
    if name == "spconv":  # Each process would log that it calls a function with a vague name.
        logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)
    if name == "spconv" and device() == "cpu":  # Its backward pass asks for a CUDA stream.
        module.ops.get_current_stream = lambda: 0
    if name == "spconv" and device() == "cuda":  # TF32, as JAX and our kernels use by default.
        module.ops.constants.SPCONV_ALLOW_TF32 = True
    return module


def using(name: str, make: Callable[[Any], Peers]) -> Peers:
    """`make(module)`, or the reason why that library takes no part."""
    try:
        if (module := load(name)) is None:
            return [Missing(name, "not installed; see `make peers`")]
        if device() == "cuda" and not load("torch").cuda.is_available():
            return [Missing(name, "the installed torch cannot use the GPU")]
        if device() == "cuda":
            load("torch").set_float32_matmul_precision("high")  # TF32, as in JAX.
        return make(module)
    except Exception as error:
        return [Missing(name, describe_failure(error))]


def describe_failure(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"it fails with {type(error).__name__}: {first_line:.100}"


@functools.cache
def device() -> str:
    return "cpu" if jax.default_backend() == "cpu" else "cuda"


def synchronize() -> None:
    if device() == "cuda" and (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def tensor(array: Any) -> Any:
    """A copy, on the device in use."""
    torch = load("torch")
    if array.dtype == jax.numpy.bfloat16:  # torch does not know NumPy's.
        return tensor(np.asarray(array, np.float32)).to(torch.bfloat16)
    return torch.tensor(np.ascontiguousarray(array).reshape(array.shape), device=device())


def to_numpy(value: Any) -> np.ndarray:
    return value.detach().float().cpu().numpy()


def torch_step(
    name: str,
    function: Callable[..., Any],
    dy: Any,
    parameters: Sequence[Any],
    in_our_layout: Callable[..., Sequence[np.ndarray]] = lambda *arrays: arrays,
    check: Callable[[Any, Any], None] = check_close,
    compiled: bool = False,
) -> Contestant:
    """`function(*parameters)` on tensors. `in_our_layout` takes its result and the gradients."""
    torch = load("torch")
    parameters = [parameter.requires_grad_() for parameter in parameters]
    if compiled:
        torch.compiler.reset()  # It would stop compiling a function after a few shapes.
        function = torch.compile(function, dynamic=False, fullgraph=True)

    def forward() -> Any:
        with torch.no_grad():
            return function(*parameters)

    def step() -> Any:
        y = function(*parameters)
        return y.detach(), *torch.autograd.grad(y, parameters, dy)

    def saved_bytes() -> int:
        storages = {}

        def keep(saved: Any) -> Any:
            for part in (saved._indices(), saved._values()) if saved.is_sparse else (saved,):
                storages[part.untyped_storage().data_ptr()] = part.untyped_storage()
            return saved.detach()

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda saved: saved):
            function(*parameters)
        return sum(storage.nbytes() for storage in storages.values())

    return Contestant(
        name,
        Role.COMPILED if compiled else Role.PEER,
        (),
        forward,
        step,
        saved_bytes,
        lambda found, expected: check(in_our_layout(*map(to_numpy, found)), expected),
        jit=False,
    )


def images(array: Any, channels_last: bool) -> Any:
    """An NHWC array as torch's NCHW tensor, in either order in memory."""
    moved = tensor(array).movedim(-1, 1)
    return moved if channels_last else moved.contiguous()


def ocnn_octree(clouds: Sequence[Any], depth: int, full_depth: int = 2, on: str = "cpu") -> Any:
    """With all its neighbour tables."""
    torch, ocnn = load("torch"), load("ocnn")
    trees = [ocnn.octree.Octree(depth, full_depth, device=on) for _ in clouds]
    for tree, cloud in zip(trees, clouds, strict=True):
        tree.build_octree(ocnn.octree.Points(torch.tensor(cloud, dtype=torch.float32, device=on)))
    merged = ocnn.octree.merge_octrees(trees) if len(trees) > 1 else trees[0]
    merged.construct_all_neigh()
    return merged
