"""The same backbone in spconv, to compare with."""

import contextlib
import importlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_ops import voxels


def backbone(in_features: int) -> Any:
    """It has random weights, and takes a `SparseConvTensor`."""
    torch, spconv = map(importlib.import_module, ("torch", "spconv.pytorch"))

    def normed(first: int, last: int, key: str, size: Any = 3, **strided: Any) -> Any:
        kind = spconv.SparseConv3d if strided else spconv.SubMConv3d
        convolution = kind(first, last, size, **strided, bias=False, indice_key=key)
        norm = torch.nn.BatchNorm1d(last, eps=1e-3, momentum=0.01)
        return spconv.SparseSequential(convolution, norm, torch.nn.ReLU(inplace=True))

    def stage(first: int, last: int, key: str, padding: Any) -> Any:
        halving = normed(first, last, f"{key} halving", stride=2, padding=padding)
        return spconv.SparseSequential(halving, normed(last, last, key), normed(last, last, key))

    return spconv.SparseSequential(
        conv_input=normed(in_features, 16, "first"),
        conv1=spconv.SparseSequential(normed(16, 16, "first")),
        conv2=stage(16, 32, "second", padding=1),
        conv3=stage(32, 64, "third", padding=1),
        conv4=stage(64, 64, "fourth", padding=(0, 1, 1)),
        conv_out=normed(64, 128, "last", (3, 1, 1), stride=(2, 1, 1)),
    )


def tensor_of(x: Any, grid: voxels.Grid, device: str = "cpu") -> Any:
    torch, spconv = map(importlib.import_module, ("torch", "spconv.pytorch"))
    real = np.asarray(grid.mask)
    arrays = (torch.tensor(np.asarray(own)[real], device=device) for own in (x, grid.indices))
    return spconv.SparseConvTensor(*arrays, list(grid.shape), grid.batch_size)


def dense(tensor: Any) -> Any:
    """With the channels last, and without torch's complaint about how spconv indexes."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return tensor.dense(channels_first=False)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """On several CPU threads, a few of spconv's rows come out wrong."""
    torch = importlib.import_module("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
