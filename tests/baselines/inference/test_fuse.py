from copy import deepcopy

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

from baselines.inference.fuse import BinMeans, Winograd, fused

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
def test_the_fused_network_computes_the_same(variant, device, dtype, tolerance):
    recipe, network = variant
    fast = fused(deepcopy(network).to(device), dtype)
    for size in (90, 33), (17, 40):
        images = torch.randn(1, recipe.in_channels, *size)
        expected = network.eval()(images)[0]
        error = fast(images.to(device))[0].cpu() - expected
        assert error.abs().max() < tolerance * expected.std()


@pytest.mark.parametrize(("height", "dilation"), [(1, 1), (6, 1), (41, 1), (30, 2), (29, 6)])
def test_winograd_equals_the_direct_convolution(height, dilation, monkeypatch):
    monkeypatch.setattr("baselines.inference.fuse._BAND_VALUES", 2 * 6 * 9 * 16)
    torch.manual_seed(0)
    weight, bias = torch.randn(8, 16, 3, 3), torch.randn(8)
    features, shortcut = torch.randn(1, 16, height, 9), torch.randn(1, 8, height, 9)
    direct = nn.functional.conv2d(features, weight, bias, padding=dilation, dilation=dilation)
    result = Winograd(weight, bias, dilation)(features, True, shortcut)
    torch.testing.assert_close(result, (direct + shortcut).relu(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("bins", [1, 2, 3, 6])
@pytest.mark.parametrize("size", [(2, 5), (76, 120)])
def test_bin_means_equal_adaptive_pooling(bins, size):
    features = torch.randn(2, 3, *size)
    torch.testing.assert_close(BinMeans(bins)(features), nn.AdaptiveAvgPool2d(bins)(features))
