"""The recorded data in tests/data."""

import numpy as np

from tests.support.builds import ROOT

DATA = ROOT / "tests" / "data"


def recorded(folder, pattern="*"):
    """The arguments of `pytest.mark.parametrize` for a folder of recorded vectors."""
    paths = sorted((DATA / folder).glob(f"{pattern}.npz"))
    assert paths
    return {"argnames": "path", "argvalues": paths, "ids": [path.stem for path in paths]}


def load(path):
    with np.load(path) as arrays:
        return dict(arrays)


def state_dict(data, kind="param", prefix=""):
    return {prefix + k.split(":")[1]: v for k, v in data.items() if k.startswith(f"{kind}:")}
