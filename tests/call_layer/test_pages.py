"""A kernel readies the pages of its own large results, and leaves the rest of the process alone."""

import pathlib
import re

import jax
import numpy as np
import pytest

import jax_ops
from tests.support.processes import run_function

pytestmark = pytest.mark.skipif(
    not pathlib.Path("/sys/kernel/mm/transparent_hugepage").exists()
    or jax.default_backend() != "cpu",
    reason="needs Linux with transparent huge pages",
)


def is_advised(array):
    """Whether the system may back the middle of the array with huge pages."""
    middle = array.unsafe_buffer_pointer() + array.nbytes // 2
    pattern = r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$"
    maps = re.findall(pattern, pathlib.Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = (flags for start, end, flags in maps if int(start, 16) <= middle < int(end, 16))
    return "hg" in flags.split()


def print_which_results_are_advised():
    x = jax.numpy.ones(2**24 + 5, np.float32)  # glibc maps so large an array anew each time.
    ours, xlas = jax.block_until_ready((jax_ops.lsq(x, 0.5, qmin=0, qmax=1), x * 2))
    print(is_advised(ours), is_advised(xlas), (np.asarray(ours) == 0.5).all())


def test_only_a_kernels_result_gets_huge_pages():
    assert run_function(print_which_results_are_advised).split() == ["True", "False", "True"]
