"""The residual block's parameters, from torch's state dicts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import resblock_params_from_torch
from tests.support.arrays import assert_equal
from tests.support.data import DATA, load, state_dict


class Tensor:
    """Like a torch parameter, it converts only once it is detached and, in bfloat16, widened."""

    def __init__(self, array, detached=False):
        self.array, self.detached, self.dtype = array, detached, f"torch.{array.dtype}"

    def detach(self):
        return Tensor(self.array, True)

    def cpu(self):
        return self

    def float(self):
        return Tensor(self.array.astype(np.float32), self.detached)

    def __array__(self, dtype=None, copy=None):
        assert self.detached and self.array.dtype != jnp.bfloat16
        return self.array


@pytest.mark.parametrize("prefix", ["up.resnets.1", "up.resnets.1."])
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_loading_tensors_out_of_a_larger_model(prefix, name):
    data = load(DATA / "resblock" / "unet.npz")
    arrays = state_dict(data, prefix="up.resnets.1.") | state_dict(data, "grad", "up.resnets.10.")
    found = resblock_params_from_torch(
        {k: Tensor(v.astype(name)) for k, v in arrays.items()}, prefix
    )
    assert found["conv1"]["kernel"].dtype == name
    assert_equal(
        found["conv1"]["kernel"][2, 0], data["param:conv1.weight"][..., 2, 0].T.astype(name)
    )
    expected = jax.tree.map(lambda a: a.astype(name), resblock_params_from_torch(state_dict(data)))
    jax.tree.map(assert_equal, found, expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b.norm2.bias": None}, ValueError, "missing: b.norm2.bias$"),
        ({"b.conv_shortcut.weight": None}, ValueError, "missing: b.conv_shortcut.weight$"),
        ({"b.norm1.running_mean": 0.0}, ValueError, "left over: b.norm1.running_mean$"),
        ({"b.gamma": 0.0}, ValueError, "left over: b.gamma$"),
        ({"b.conv2.weight": np.ones((3, 3))}, ValueError, r"b.conv2.weight must .*got \(3, 3\)"),
        ({"b.conv1.bias": np.ones(1)}, ValueError, r"b.conv1.bias must have shape .*got \(1,\)"),
        ({"b.norm1.weight": np.ones(3)}, ValueError, r"beside b.norm1.weight \(3,\)"),
        ({"b.conv1.weight": np.ones((4, 16, 0, 3))}, ValueError, "b.conv1.weight must not be"),
        ({"b.norm1.weight": np.ones(3, int)}, TypeError, "b.norm1.weight must have dtype"),
    ],
)
def test_a_bad_state_dict(changes, error, message):
    entries = state_dict(load(DATA / "resblock" / "unet.npz"), prefix="b.") | changes
    with pytest.raises(error, match=f"^resblock_params_from_torch: .*{message}"):
        resblock_params_from_torch({k: v for k, v in entries.items() if v is not None}, "b")
