"""ocnn, if it is installed. The tests use it as an oracle too."""

import importlib
import importlib.util
import sys
import types
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np


def import_ocnn() -> Any:
    """The module, or None."""
    if not (importlib.util.find_spec("ocnn") and importlib.util.find_spec("torch")):
        return None
    # One of its models wants torchvision, which does not load beside a torch for the CPU alone.
    if "ocnn" not in sys.modules:
        stand_in: Any = types.ModuleType("torchvision.models")
        stand_in.resnet18 = None
        sys.modules.update({"torchvision": stand_in, "torchvision.models": stand_in})
    with warnings.catch_warnings(action="ignore"):
        return importlib.import_module("ocnn")


def ocnn_octree(clouds: Sequence[np.ndarray], depth: int, full_depth: int = 2) -> Any:
    """With all its neighbour tables."""
    import torch

    ocnn = import_ocnn()
    trees = [ocnn.octree.Octree(depth, full_depth) for _ in clouds]
    for tree, cloud in zip(trees, clouds, strict=True):
        tree.build_octree(ocnn.octree.Points(torch.tensor(cloud, dtype=torch.float32)))
    merged = ocnn.octree.merge_octrees(trees) if len(trees) > 1 else trees[0]
    merged.construct_all_neigh()
    return merged
