import pytest

pytest.importorskip("torch")

import torch
from torch import nn

from baselines.models import build_network
from baselines.models.layers import resize_by_matrices
from baselines.recipes import load_recipe


def test_one_image_of_an_odd_size_trains_every_parameter(variant):
    recipe, network = variant
    heads = network.train()(torch.randn(1, recipe.in_channels, 35, 50))
    assert [head.shape for head in heads] == [(1, 5, 35, 50)] * (1 + (recipe.model == "pspnet"))
    sum(head.square().mean() for head in heads).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_resizing_by_matrices_is_bilinear_and_stays_in_fp32():
    features = torch.randn(2, 3, 3, 5)
    with torch.autocast("cpu", torch.bfloat16):
        resized = resize_by_matrices(features, (48, 37))
    torch.testing.assert_close(resized, nn.Upsample((48, 37), mode="bilinear")(features))


@pytest.mark.parametrize("stride", [8, 16])
def test_the_published_shapes(stride):
    settings = {"pretrained": False, "output_stride": stride}
    with torch.device("meta"):
        psp = build_network(load_recipe("a2d2-pspnet-r101", **settings), 18).model
        deeplab = build_network(load_recipe("tas-nir-deeplabv3plus", **settings), 23).model
    assert [level[0].output_size for level in psp.pyramid] == [1, 2, 3, 6]
    assert psp.head[0].conv.weight.shape == (512, 4096, 3, 3)
    assert psp.auxiliary[0].conv.in_channels == 1024
    assert psp.head[-1].out_channels == 19
    rates = [branch.conv.dilation[0] for branch in deeplab.pyramid.branches[1:4]]
    assert rates == {16: [6, 12, 18], 8: [12, 24, 36]}[stride]
    assert deeplab.decoder[0].conv.weight.shape == (256, 256 + 48, 3, 3)
