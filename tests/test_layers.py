"""Our own layers equal torch's."""

import pytest
import torch
import torch.nn.functional as F

from arealite.generation.embedded.linear import Linears
from arealite.models.lora import Gain
from arealite.training.head import Head, Loss
from arealite.training.packing import Sample, pack

DTYPES = [torch.float32, torch.bfloat16]


def assert_near(ours, exact):
    """Within a few roundings of the largest entry."""
    assert (ours - exact).abs().max() <= 8 * torch.finfo(ours.dtype).eps * exact.abs().max()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("rows", [1, 7, 200])
def test_packed_linears_give_the_plain_output_and_their_weights_back(rows, bias, dtype):
    layers = [torch.nn.Linear(6, size, bias, dtype=dtype).requires_grad_(False) for size in (10, 3)]
    x, linears = torch.randn(rows, 12, dtype=dtype)[:, ::2], Linears(torch.zeros(1, dtype=dtype), Gain(0))
    for _ in range(2):
        plain, weights = torch.cat([layer(x) for layer in layers], 1), [layer.weight.clone() for layer in layers]
        with torch.inference_mode():
            assert_near(linears(x, *layers), plain)
        linears.unpack()
        assert all(map(torch.equal, weights, (layer.weight for layer in layers)))
        layers[1].weight.add_(1)


def test_the_heads_gradient_in_slices_of_the_vocabulary():
    hidden, weight = (torch.randn(rows, 4).bfloat16().requires_grad_() for rows in (300, 5000))
    packed = pack([Sample(torch.randint(5000, [301]).tolist(), 1, 0)])
    ours = Head(4.0)(hidden, weight, packed, Loss(lambda scores, numbers: scores.values.sum()))[0]
    exact = -F.cross_entropy(hidden.double() @ weight.double().T / 4, packed.targets, reduction="sum")
    for pair in zip(*(torch.autograd.grad(total, (hidden, weight)) for total in (ours, exact)), strict=True):
        assert_near(*pair)
