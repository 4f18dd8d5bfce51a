import pytest

pytest.importorskip("torch")

import timm
import torch
from safetensors.torch import save_file
from timm.layers.norm_act import convert_sync_batchnorm
from torch import nn

import tasnir_a2d2 as ta
from baselines.models import build_network
from baselines.models.backbones import build_backbone
from baselines.recipes import load_recipe

NARROW = {"head_channels": 8, "decoder_channels": 8}
TILED = "levit_128s"  # takes only 224x224


def backbone_of(recipe="quick", finest_stride=4, **fields):
    return build_backbone(load_recipe(recipe, **fields), finest_stride)


def saved(model, folder):
    save_file({k: v.contiguous() for k, v in model.state_dict().items()}, folder / "w.safetensors")
    return folder / "w.safetensors"


@pytest.mark.parametrize("model", ["deeplabv3plus", "pspnet", "fpn"])
@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext", "test_efficientnet"])
def test_every_head_takes_every_kind_of_backbone_with_nir(model, backbone):
    recipe = load_recipe("quick", model=model, backbone=backbone, nir=True, **NARROW)
    network = build_network(recipe, 5, load_backbone=False)
    (logits,) = network(torch.randn(2, 4, 35, 50))
    assert logits.shape == (2, 5, 35, 50)
    logits.square().mean().backward()
    first = next(m for m in network.model.backbone.model.modules() if isinstance(m, nn.Conv2d))
    assert first.weight.grad[:, 3].any()  # the NIR filters learn although the stem is frozen


@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext"])
def test_features_are_timms_with_its_normalisation_and_nir_starts_without_effect(
    backbone, tmp_path
):
    theirs = timm.create_model(backbone, num_classes=7).eval()
    ours = backbone_of(
        backbone=backbone,
        weights=saved(theirs, tmp_path),
        nir=True,
        stages=4,
        output_stride=32 if backbone == "test_convnext" else 16,
    )
    pixels, config = torch.rand(1, 3, 160, 160), theirs.pretrained_cfg

    def normalised(mean, std):
        return (pixels - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]

    assert config["mean"] == (0.5, 0.5, 0.5)
    expected = theirs.forward_intermediates(
        normalised(config["mean"], config["std"]),
        norm=backbone == "test_vit",
        intermediates_only=True,
    )
    images = normalised((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    found = ours.eval()(torch.cat([images, torch.randn(1, 1, 160, 160)], 1))
    torch.testing.assert_close(found[-1], expected[-1], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("stride", [8, 10])
def test_a_transformers_patch_covers_the_output_stride(stride):
    backbone = backbone_of(
        backbone="test_vit", pretrained=False, output_stride=stride, finest_stride=2
    )
    sizes = [level.shape[-2:] for level in backbone(torch.randn(1, 3, 40, 80))]
    assert sizes == [(20, 40), (10, 20), *[(40 // stride, 80 // stride)] * 4]


def test_a_model_of_one_image_size_runs_on_tiles():
    backbone = backbone_of(backbone=TILED, pretrained=False, finest_stride=None).eval()
    images = torch.randn(2, 3, 448, 672)
    with torch.no_grad():
        whole, tile = backbone(images)[0], backbone(images[1:, :, 224:, 224:448])[0]
    assert whole.shape[-2:] == (28, 42)
    torch.testing.assert_close(whole[1:, :, 14:, 14:28], tile, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("backbone", "stages", "frozen"),
    [
        ("test_vit", 1, ("cls_token", "pos_embed", "patch_embed")),
        ("test_vit", 3, ("cls_token", "pos_embed", "patch_embed", "blocks.0", "blocks.1")),
        ("test_convnext", 2, ("stem", "stages_0")),
        ("test_resnet", 2, ("conv1", "bn1", "layer1")),
    ],
)
def test_the_stem_and_the_first_stages_or_blocks_freeze(backbone, stages, frozen):
    recipe = load_recipe("quick", backbone=backbone, frozen_stages=stages, **NARROW)
    model = build_network(recipe, 2, load_backbone=False).train().model.backbone.model
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad != name.startswith(frozen), name
    for name, module in model.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            assert module.training != name.startswith(frozen), name


def test_frozen_batch_norms_stay_frozen_when_several_gpus_share_them():
    network = build_network(load_recipe("quick", **NARROW), 2, load_backbone=False)
    backbone = convert_sync_batchnorm(network).train().model.backbone
    assert isinstance(backbone.stem[1], nn.SyncBatchNorm)
    assert (backbone.stem[1].training, backbone.stages[1][0].bn1.training) == (False, True)


def test_pretrained_resnets_give_timms_features_and_stay_frozen():
    try:
        backbone = build_network(load_recipe("quick"), 2).model.backbone
    except ta.MissingError as error:
        pytest.skip(str(error))
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(backbone.eval()(images)[2], theirs(images)[3], atol=1e-3, rtol=0)
    backbone.train()
    assert [stage.training for stage in backbone.stages] == [False, True, True]
    assert not any(parameter.requires_grad for parameter in backbone.stem.parameters())


def test_resnet_weights_from_a_file(tmp_path):
    theirs = timm.create_model("resnet18", zero_init_last=False).eval()
    torch.save(theirs.state_dict(), tmp_path / "r18.pth")
    ours = backbone_of(weights=tmp_path / "r18.pth").eval()
    images = torch.randn(1, 3, 32, 32)
    expected = theirs.forward_intermediates(images, intermediates_only=True)[3]
    torch.testing.assert_close(ours(images)[2], expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(ta.DataError, match=r"absent\.pth"):
        backbone_of(weights=tmp_path / "absent.pth")


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("test_convnext", {}, "lacks"),
        ("test_vit", {"depth": 5}, r"lacks 12 of .* such as blocks\.5"),
        ("test_vit", {"depth": 7}, r"unknown tensors, such as blocks\.6"),
        ("test_vit", {"mlp_ratio": 1}, "size mismatch"),
    ],
)
def test_weights_that_do_not_fit_are_an_error(tmp_path, source, options, cause):
    file = saved(timm.create_model(source, **options), tmp_path)
    with pytest.raises(ta.DataError, match=rf"(?s)w\.safetensors.*{cause}"):
        backbone_of(backbone="test_vit", weights=file)


def test_weights_may_be_a_link_as_in_hugging_faces_cache(tmp_path):
    file = saved(theirs := timm.create_model("test_vit"), tmp_path)
    file.symlink_to(file.rename(tmp_path / "blob"))
    (tmp_path / "mine.toml").write_text(f'backbone = "test_vit"\nweights = "{file.name}"')
    assert backbone_of(tmp_path / "mine.toml").model.pos_embed.equal(theirs.pos_embed)


def test_a_plug_in_does_not_pass_over_the_weights():
    with pytest.raises(ta.RequestError, match=r"would not load w\.pth"):
        build_network(load_recipe("quick", model="models:mine", weights="w.pth"), 2)


def test_a_run_is_no_backbone(run):
    with pytest.raises(ta.DataError, match="pass it as --init"):
        backbone_of(weights=run.out / "model.safetensors")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"backbone": "convnext-tiny"}, "nearest is 'convnext_tiny'"),
        ({"backbone": "hf-hub:someone/model"}, "no backbone"),
        ({"backbone": "test_vit.best"}, "tag"),
        ({"output_stride": 10}, "8, 16, 32"),
    ],
)
def test_a_bad_backbone_is_named(fields, message):
    with pytest.raises(ta.RequestError, match=message):
        backbone_of(pretrained=False, **fields)
