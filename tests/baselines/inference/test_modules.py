from copy import deepcopy

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

from baselines.hardware import autocast
from baselines.inference.modules import bin_means, prepared

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-4),
        ("cpu", torch.bfloat16, 0.1),
        pytest.param("cuda", torch.float32, 0.02, marks=NEEDS_GPU),  # cuDNN rounds to TF32
        pytest.param("cuda", torch.float16, 0.02, marks=NEEDS_GPU),
        pytest.param("cuda", torch.bfloat16, 0.1, marks=NEEDS_GPU),
    ],
    ids=str,
)
@torch.no_grad()
def test_the_prepared_network_computes_the_same(variant, device, dtype, tolerance):
    recipe, network = variant
    fast = prepared(deepcopy(network).to(device), dtype)
    images = torch.randn(1, recipe.in_channels, 90, 33)
    expected = network.eval()(images)[0]
    with autocast(torch.device(device), dtype):
        error = fast(images.to(device))[0].cpu() - expected
    assert error.abs().max() < tolerance * expected.std()


@pytest.mark.parametrize("bins", [1, 2, 3, 6, (4, None)])
@pytest.mark.parametrize("size", [(2, 5), (76, 120)])
def test_bin_means_equal_adaptive_pooling(bins, size):
    features = torch.randn(2, 3, *size)
    torch.testing.assert_close(bin_means(features, bins), nn.AdaptiveAvgPool2d(bins)(features))
