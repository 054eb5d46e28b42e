import pytest
import torch
from torch import nn

from dap_training.recipes.int8_linear import Int8Linear, supports_int8

pytestmark = pytest.mark.skipif(not supports_int8(), reason="needs an x86 CPU with AVX2")


def compute_output_and_gradient(layer, x, output_gradient):
    x = x.clone().requires_grad_()
    output = layer(x)
    output.backward(output_gradient)
    return output.detach(), x.grad


@pytest.mark.parametrize("rotates_input", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_int8_linear_matches_fp32_for_tokens_of_any_magnitude(seed, rotates_input):
    torch.manual_seed(seed)
    linear, magnitudes = nn.Linear(64, 96).requires_grad_(False), torch.logspace(-12, 3, 6)[:, None]
    x, output_gradient = torch.randn(2, 6, 64) * magnitudes, torch.randn(2, 6, 96) * magnitudes
    expected, actual = (
        compute_output_and_gradient(layer, x, output_gradient)
        for layer in (linear, Int8Linear(linear, rotates_input))
    )
    for expected_values, values in zip(expected, actual, strict=True):
        assert ((values - expected_values).norm(dim=-1) < 0.04 * expected_values.norm(dim=-1)).all()


def test_int8_linear_propagates_zero_gradient():
    layer = Int8Linear(nn.Linear(64, 96).requires_grad_(False), rotates_input=False)
    _, gradient = compute_output_and_gradient(layer, torch.ones(1, 2, 64), torch.zeros(1, 2, 96))
    assert torch.equal(gradient, torch.zeros(1, 2, 64))
