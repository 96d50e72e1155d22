"""The emulator's `mma` and `ldmatrix`, against the layouts in CuTe's headers."""

import ast
import importlib.metadata
import math
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.cuda.probes import probe
from tests.support.arrays import assert_equal


def cute_layout(header, traits, member):
    """From CuTe's source: the index that each (lane, value) of a layout maps to."""
    try:
        package = importlib.metadata.distribution("nvidia-cutlass")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the package nvidia-cutlass")
    folder = pathlib.Path(package.locate_file("cutlass_library/source/include/cute/atom"))
    source = (folder / header).read_text()
    parent, body = re.search(
        rf"_Traits<{traits}>\s*(?::\s*\w+<(\w+)>)?\s*{{(.*?)}};", source, re.S
    ).groups()
    if not (found := re.search(rf"using {member}\s*=\s*(.*?);", body, re.S)):
        return cute_layout(header, parent, member)
    text = found[1]
    if "<" not in text:
        text = re.search(rf"using {text}\s*=\s*(.*?);", source, re.S)[1]
    shape, stride = ast.literal_eval(re.sub(r"[A-Za-z_\s]", "", text).translate({60: "(", 62: ")"}))

    def indices(shape, stride):
        """The first mode changes fastest."""
        extents, steps = jax.tree.leaves(shape), jax.tree.leaves(stride)
        return np.dot(steps, np.unravel_index(np.arange(math.prod(extents)), extents, order="F"))

    return indices(shape[0], stride[0])[:, None] + indices(shape[1], stride[1])[None]


@pytest.mark.parametrize(
    ("choice", "traits", "dtype", "depth"),
    [
        (0, "SM80_16x8x16_F32F16F16F32_TN", np.float16, 16),
        (1, "SM80_16x8x16_F32BF16BF16F32_TN", jnp.bfloat16, 16),
        (2, "SM80_16x8x8_F32TF32TF32F32_TN", np.float32, 8),
    ],
)
def test_mma_has_cutes_fragment_layouts(choice, traits, dtype, depth, rng):
    a, b = rng.integers(-50, 50, (16, depth)), rng.integers(-50, 50, (8, depth))
    a_at, b_at, c_at = (cute_layout("mma_traits_sm80.hpp", traits, f"{x}Layout") for x in "ABC")
    fragments = a.ravel("F")[a_at], b.ravel("F")[b_at], np.zeros(b_at.shape)
    registers = np.concatenate(fragments, axis=1).astype(dtype).view(np.uint32)
    found = probe("instruction", choice, registers, (32, 4)).view(np.float32)
    assert_equal(found, (a @ b.T).ravel("F")[c_at])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("choice", "dtype", "depth"), [(0, np.float16, 16), (1, jnp.bfloat16, 16), (2, np.float32, 8)]
)
def test_mma_truncates_its_sums(choice, dtype, depth, sign):
    """The sums start at 2^23, where a float's last place is 1. Terms keep two bits beyond that."""

    def added(*terms):
        """The first four lanes hold the first row of `a`."""
        a, b = np.zeros((32, depth // 2), dtype), np.ones((32, depth // 4), dtype)
        a[: len(terms), 0] = np.multiply(sign, terms)
        start = np.full((32, 2), sign * 2**23, np.float32)
        registers = np.concatenate([each.view(np.uint32) for each in (a, b, start)], axis=1)
        return (
            sign * probe("instruction", choice, registers, (32, 4)).view(np.float32)[0, 0] - 2**23
        )

    assert added(0.75) == 0 and added(1.75) == 1
    assert added(0.25, 0.25, 0.25, 0.25) == 1
    assert added(0.375, 0.375, 0.375) == 0


@pytest.mark.parametrize(("choice", "traits"), [(3, "SM75_U32x4_LDSM_N"), (4, "SM75_U16x8_LDSM_T")])
def test_ldmatrix_has_cutes_layouts(choice, traits, rng):
    bits = rng.integers(2, size=4096, dtype=np.uint8)

    def registers(member):
        layout = cute_layout("copy_traits_sm75.hpp", traits, member)
        return np.packbits(bits[layout], axis=1, bitorder="little").view(np.uint32)

    rows = np.pad(registers("SrcLayout"), ((0, 0), (0, 4)))
    assert_equal(probe("instruction", choice, rows, (32, 4)), registers("DstLayout"))
