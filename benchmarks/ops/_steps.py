"""Whole models as contestants: in NNX with and without the fuse pass, and in torch."""

import copy
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import peers
from benchmarks.harness.workload import Contestant, Disagreement, Role, check_close, gradient_norm

Check = Callable[[Any, Any], None]


def check_sizes(found: Any, expected: Any) -> None:
    """Where masks or ties fall otherwise, single values differ, but their norms do not."""
    for theirs, ours in zip(found, expected, strict=True):
        their_size, size = np.linalg.norm(np.ravel(theirs)), np.linalg.norm(np.ravel(ours))
        if not abs(their_size - size) <= 0.02 * size:
            raise Disagreement(f"a result has the norm {their_size:.3g}, not {size:.3g}")


def call(model: Any, *inputs: Any) -> Any:
    return model(*inputs)


def in_nnx(
    name: str,
    role: Role,
    model: Any,
    inputs: Sequence[Any],
    apply: Callable[..., Any] = call,
    trains: bool = True,
    check: Check = check_close,
) -> Contestant:
    """A step gives the result, and the norm of the gradients of the result's mean square."""
    from flax import nnx  # Here, so that the other workloads run without it.

    def step(model: Any, *inputs: Any) -> Any:
        def loss(model: Any) -> tuple[jax.Array, jax.Array]:
            y = apply(model, *inputs).astype(np.float32)
            return jnp.mean(y**2), y

        gradients, y = nnx.grad(loss, has_aux=True)(model)
        return y, gradient_norm(gradients)

    run = step if trains else apply
    return Contestant(name, role, (model, *inputs), run, check=check, is_whole_model=True)


def fused_and_plain(
    model: Any, inputs: Sequence[Any], apply: Callable[..., Any] = call, **options: Any
) -> list[Contestant]:
    from jax_ops.nnx import fuse

    return [
        in_nnx("jax_ops", Role.OURS, model, inputs, fuse(apply), **options),
        in_nnx("without the pass", Role.PLAIN, model, inputs, apply, **options),
    ]


def in_torch(
    model: Any,
    inputs: Sequence[Any],
    apply: Callable[..., Any] = call,
    trains: bool = True,
    check: Check = check_close,
) -> list[Contestant]:
    """In both layouts, and compiled. Inputs and results with four axes are NHWC images."""
    torch = peers.load("torch")

    def as_ours(y: Any) -> np.ndarray:
        return np.moveaxis(peers.to_numpy(y), 1, -1) if y.ndim == 4 else peers.to_numpy(y)

    def infer(apply: Callable[..., Any], model: Any, *inputs: Any) -> np.ndarray:
        # Freezing lets the compiler fold the norms and pack the weights beforehand.
        with (
            torch.no_grad(),
            importlib.import_module("torch._inductor.config").patch(freezing=True),
        ):
            return as_ours(apply(model, *inputs))

    def step(apply: Callable[..., Any], model: Any, *inputs: Any) -> Any:
        y = apply(model, *inputs)
        gradients = torch.autograd.grad(y.square().mean(), list(model.parameters()))
        return as_ours(y), peers.to_numpy(torch.nn.utils.get_total_norm(gradients))

    def contestant(name: str, role: Role, function: Callable[..., Any], last: bool) -> Contestant:
        layout = torch.channels_last if last else torch.contiguous_format
        own = copy.deepcopy(model).to(peers.device(), memory_format=layout)
        tensors = [peers.images(x, last) if x.ndim == 4 else peers.tensor(x) for x in inputs]
        run = step if trains else infer
        return Contestant(name, role, (function, own, *tensors), run, check=check, jit=False)

    torch.compiler.reset()  # It would stop compiling a function after a few models.
    return [
        contestant("torch, NCHW", Role.PEER, apply, last=False),
        contestant("torch, channels last", Role.PEER, apply, last=True),
        # On a CPU it moves every convolution to this layout in any case.
        contestant("torch.compile", Role.COMPILED, torch.compile(apply, dynamic=False), last=True),
    ]
