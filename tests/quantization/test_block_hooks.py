"""A residual block whose inputs are quantised runs unfused, and is still the same block."""

import jax
import numpy as np
import pytest
from flax import nnx

from jax_ops.nnx import ResBlock, calibrate, quantize_model
from tests.support.arrays import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")


class UsersBlock(ResBlock):
    pass


@pytest.mark.parametrize("time_embedding_norm", ["default", "scale_shift"])
def test_fine_grids_give_the_fused_result_and_gradient_and_coarse_ones_do_not(
    time_embedding_norm, rng
):
    block = UsersBlock(
        4,
        6,
        epsilon=1e-5,
        temb_features=3,
        num_groups=2,
        time_embedding_norm=time_embedding_norm,
        output_scale_factor=2.0,
        bias_init=nnx.initializers.normal(1),
        rngs=nnx.Rngs(0),
    )
    x, temb = normal(rng, (2, 5, 5, 4)), normal(rng, (2, 3))

    @nnx.jit
    def result_and_gradient(block):
        y, pull_back = jax.vjp(lambda temb: nnx.clone(block)(x, temb), temb)
        return y, *pull_back(y)

    def with_input_bits(bits):
        quantized = quantize_model(block, weight_bits=22, input_bits=bits)
        # An input at the end of its grid gets no gradient. SiLU is least at -1.278.
        batches = [(x, temb), (x**3, 4 * temb), (-(x**3), np.full_like(temb, -1.278))]
        calibrate(quantized, batches, call=lambda own, batch: own(*batch), method="minmax")
        quantized.eval()
        return result_and_gradient(quantized)

    expected = result_and_gradient(block)
    for found, wanted in zip(with_input_bits(22), expected, strict=True):
        assert_close(found, wanted, 1e-4)
    assert np.abs(with_input_bits(2)[0] - expected[0]).max() > 0.1


def test_a_block_with_a_call_of_its_own_cannot_have_its_inputs_quantised():
    class Bypassing(ResBlock):
        def __call__(self, x):
            return x

    block = Bypassing(4, 4, epsilon=1e-5, num_groups=2, rngs=nnx.Rngs(0))
    assert quantize_model(block, weight_bits=8).conv1.weight_bits == 8
    with pytest.raises(TypeError, match="have no input_bits, since it is not a plain ResBlock"):
        quantize_model(block, weight_bits=8, input_bits=8)
