"""The backbones of the built-in models: the papers' ResNets, and any other model of timm."""

import math
from collections.abc import Collection
from contextlib import suppress
from itertools import pairwise
from typing import Any, Self

import timm
import torch
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn import functional

from baselines.models.layers import ConvUnit, resize
from baselines.models.pretrained import create_model, outline
from baselines.recipes import Recipe
from devkit.errors import RequestError, corrected, unknown

PAPER_RESNETS = "resnet18", "resnet50", "resnet101"
"""The backbones that `ResNetBackbone` builds."""
_DILATED_STRIDES = 8, 16, 32
_DETAIL_CHANNELS = 32, 64  # at strides 2 and 4
_DEPTHS = 1 / 2, 2 / 3, 5 / 6, 1  # the shares of a plain transformer's blocks that give features
_TRIAL_SIDE = 96
_NORM_EPSILON = 1e-5


class Backbone(nn.Module):
    """Base class of the modules that turn (N, C, H, W) images into feature maps, finest first.

    Attributes:
        channels: The number of channels of each feature map.
        strides: The number of input pixels for each cell of each feature map, per axis.
        size_multiple: The number that the height and the width of the input must be multiples of.
    """

    channels: list[int]
    strides: list[int]
    size_multiple: int
    _frozen_names: Collection[str] = ()  # names, since SyncBatchNorm replaces modules

    def freeze(self, stages: int) -> None:
        """Stop the stem and the first `stages - 1` stages or blocks from learning."""
        frozen = set(self._first_modules(stages) if stages else ())
        self._frozen_names = [name for name, module in self.named_modules() if module in frozen]
        for module in frozen:
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, but keep the frozen modules in evaluation mode."""
        super().train(mode)
        for name in self._frozen_names:
            self.get_submodule(name).training = False
        return self

    def _first_modules(self, stages: int) -> list[nn.Module]:
        raise NotImplementedError


def build_backbone(recipe: Recipe, finest_stride: int | None) -> Backbone:
    """Build the recipe's backbone.

    Args:
        recipe: The settings of the model.
        finest_stride: The stride of the finest features that the head's decoder can use, or None
            if the head has no decoder.

    Returns:
        The backbone, with nothing frozen.

    Raises:
        RequestError: timm has no such model, or it gives no feature maps.
        MissingError: The pretrained weights cannot be downloaded.
        DataError: The file `recipe.weights` cannot be read, or does not fit.
    """
    if recipe.backbone in PAPER_RESNETS:
        return ResNetBackbone(recipe)
    # timm would fetch the settings of a name with a source, such as hf-hub:, from that source.
    architecture = recipe.backbone.partition(".")[0]
    if (known := corrected("backbone in timm", architecture, timm.list_models())) != architecture:
        raise RequestError(f"There is no backbone {architecture!r} in timm. Write it {known!r}.")
    try:
        return TimmBackbone(recipe, finest_stride)
    except (TypeError, ValueError, RuntimeError, AssertionError, AttributeError) as error:
        raise RequestError(
            f"timm's {recipe.backbone} cannot serve as a backbone ({type(error).__name__}: {error})"
        ) from error


class ResNetBackbone(Backbone):
    """A ResNet of the papers, dilated to the recipe's output stride."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        stride = _dilated_stride(recipe)
        name = f"{recipe.backbone}.a1_in1k"
        resnet = create_model(name, recipe, output_stride=stride, num_classes=0)
        if recipe.pretrained:
            _normalise_filters(resnet)
        if recipe.nir:
            _add_nir(resnet.conv1, resnet.conv1.weight.mean(1, keepdim=True))
        self.stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool)
        stages = [resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4]
        self.stages = nn.ModuleList(stages[: recipe.stages])
        levels = resnet.feature_info[1 : recipe.stages + 1]
        self.channels = [level["num_chs"] for level in levels]
        self.strides = [level["reduction"] for level in levels]
        self.size_multiple, self._nir = stride, recipe.nir

    def forward(self, images: Tensor) -> list[Tensor]:
        """Compute each stage's features from (N, C, H, W) images. The first are at stride 4."""
        features = [self.stem(images)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:]

    def _first_modules(self, stages: int) -> list[nn.Module]:
        # The NIR filters change what every batch norm sees, so nothing is frozen with them.
        parts = [] if self._nir else [self.stem, *self.stages][:stages]
        return [module for part in parts for module in part.modules()]


class TimmBackbone(Backbone):
    """Any model of timm that gives feature maps.

    A model with stages gives the output of each. A plain transformer, whose blocks all have the
    stride of its patches, gives the tokens of four depths. If the model has no features at stride
    4, a small convolutional `detail` branch adds them. A model that takes only one image size, such
    as Swin, runs on tiles of that size.
    """

    gain: Tensor
    offset: Tensor

    def __init__(self, recipe: Recipe, finest_stride: int | None) -> None:
        super().__init__()
        structure = outline(recipe.backbone, features_only=True)
        config, levels = structure.pretrained_cfg, structure.feature_info
        resizable = any(hasattr(module, "dynamic_img_size") for module in structure.modules())
        fixed = config.get("fixed_input_size") and not resizable
        options: dict[str, Any] = {"dynamic_img_size": True} if resizable else {}
        self._tile: tuple[int, int] | None = config["input_size"][1:] if fixed else None
        self._patch = levels.reduction()[0] if len(set(levels.reduction())) == 1 else None
        if self._patch:
            self.model = create_model(recipe.backbone, recipe, num_classes=0, **options)
            self._blocks = sorted({round(len(levels) * depth) - 1 for depth in _DEPTHS})
            self.strides = [recipe.output_stride] * len(self._blocks)
            sides = [side // self._patch * recipe.output_stride for side in self._tile or ()]
        else:
            options |= _stage_options(recipe, levels, finest_stride or 4)
            self.model = create_model(recipe.backbone, recipe, features_only=True, **options)
            self.strides = self.model.feature_info.reduction()
            sides = [*(self._tile or ()), levels.reduction()[-1]]
        self._stage_names = [level["module"] for level in levels.info if level["reduction"] >= 4]
        for conv in _convolutions_of(self.model, 3) if recipe.nir else ():
            _add_nir(conv, torch.zeros_like(conv.weight[:, :1]))  # zeros keep the features
        self._register_normalisation(config, recipe.in_channels)
        self.detail = nn.ModuleList()
        if finest_stride and self.strides[0] > 4:
            self.detail.extend(_detail_stages(recipe.in_channels))
            self.strides = [stride for stride in (2, 4) if stride >= finest_stride] + self.strides
        self.size_multiple = math.lcm(*self.strides, *sides)
        self.channels = self._count_channels(recipe.in_channels)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Compute the feature maps from (N, C, H, W) images that are normalised for ImageNet."""
        details = [images]
        for stage in self.detail:
            details.append(stage(details[-1]))
        if self._patch:
            cells = [side // self.strides[-1] for side in images.shape[-2:]]
            images = resize(images, [count * self._patch for count in cells])
        images = images * self.gain + self.offset
        features = self._tiled(images, *self._tile) if self._tile else self._features(images)
        return [*details, *features][-len(self.strides) :]

    def _features(self, images: Tensor) -> list[Tensor]:
        if self._patch:
            features = self.model.forward_intermediates(
                images, indices=self._blocks, norm=True, intermediates_only=True
            )
        else:
            features = self.model(images)
            if getattr(self.model, "output_fmt", None) == "NHWC":
                features = [level.permute(0, 3, 1, 2) for level in features]
        return [level.contiguous(memory_format=torch.channels_last) for level in features]

    def _tiled(self, images: Tensor, height: int, width: int) -> list[Tensor]:
        """Run the model on tiles that do not overlap, and join their features."""
        _, channels, bottom, right = images.shape
        rows, columns = bottom // height, right // width
        tiles = images.reshape(-1, channels, rows, height, columns, width).permute(0, 2, 4, 1, 3, 5)
        return [
            torch.unflatten(level, 0, (-1, rows, columns))
            .permute(0, 3, 1, 4, 2, 5)
            .flatten(4)
            .flatten(2, 3)
            for level in self._features(tiles.flatten(0, 2))
        ]

    @torch.no_grad()
    def _count_channels(self, inputs: int) -> list[int]:
        """Run a small image, which also shows early whether the model can serve as a backbone."""
        side = math.ceil(_TRIAL_SIDE / self.size_multiple) * self.size_multiple
        features = self.eval()(torch.zeros(1, inputs, side, side))
        self.train()
        return [level.shape[1] for level in features]

    def _register_normalisation(self, config: dict[str, Any], channels: int) -> None:
        """Store the map from ImageNet's normalisation to that of the pretrained weights."""
        mean, deviation = torch.tensor([config["mean"], config["std"]])
        gain = torch.tensor(IMAGENET_DEFAULT_STD) / deviation
        offset = (torch.tensor(IMAGENET_DEFAULT_MEAN) - mean) / deviation
        for name, values, nir in ("gain", gain, 1.0), ("offset", offset, 0.0):
            padded = functional.pad(values, (0, channels - 3), value=nir)
            self.register_buffer(name, padded[:, None, None])

    def _first_modules(self, stages: int) -> list[nn.Module]:
        names, modules = zip(*self.model.named_modules(), strict=True)
        stage = self._stage_names[min(max(stages - 2, 0), len(self._stage_names) - 1)]
        inside = [n for n, name in enumerate(names) if _path(name).startswith(_path(stage))]
        # A stage that `stages = 3` left out lies behind all modules.
        end = len(modules) if not inside else inside[0] if stages == 1 else inside[-1] + 1
        with_nir = _convolutions_of(self.model, 4)[:1] if len(self.gain) == 4 else []
        return [module for module in modules[:end] if module not in with_nir]


def _path(name: str) -> str:
    """Undo the renaming of `stages.0` to `stages_0` or `model.stages.0` by timm's wrappers."""
    return f"{name}.".replace("_", ".").removeprefix("model.").removeprefix("body.")


def _detail_stages(inputs: int) -> list[nn.Module]:
    return [
        nn.Sequential(ConvUnit(before, after, 3, stride=2), ConvUnit(after, after, 3))
        for before, after in pairwise([inputs, *_DETAIL_CHANNELS])
    ]


def _dilated_stride(recipe: Recipe) -> int:
    if recipe.output_stride not in _DILATED_STRIDES:
        what = f"output_stride of {recipe.backbone}"
        raise RequestError(unknown(what, recipe.output_stride, _DILATED_STRIDES))
    return recipe.output_stride


def _stage_options(recipe: Recipe, levels: Any, finest_stride: int) -> dict[str, Any]:
    """Choose the stages that give features, and dilate the last ones if timm can."""
    indices = [n for n in range(len(levels)) if levels.reduction(n) >= finest_stride]
    if recipe.stages == 3 and len(indices) > 2:
        indices.pop()
    # A recipe for a transformer may have any stride. The nearest that dilation gives is taken.
    stride = min(_DILATED_STRIDES, key=lambda choice: abs(math.log(choice / recipe.output_stride)))
    with suppress(TypeError, ValueError, AssertionError):  # timm refuses it in all these ways
        outline(recipe.backbone, features_only=True, output_stride=stride)
        return {"out_indices": indices, "output_stride": stride}
    return {"out_indices": indices}


def _convolutions_of(model: nn.Module, channels: int) -> list[nn.Conv2d]:
    """List the convolutions that take this number of channels."""
    return [m for m in model.modules() if isinstance(m, nn.Conv2d) and m.in_channels == channels]


def _add_nir(conv: nn.Conv2d, filters: Tensor) -> None:
    """Give a convolution of RGB a fourth input channel with these (N, 1, h, w) filters."""
    conv.in_channels = 4
    conv.weight = nn.Parameter(torch.cat([conv.weight, filters], 1).detach())


@torch.no_grad()
def _normalise_filters(resnet: nn.Module) -> None:
    """Scale each layer's filters to a mean length of one, without changing the output.

    timm's filters are over ten times as long. Batch norm hides that from the output but not from
    the optimiser, so the backbone would hardly learn at the usual learning rates.
    """
    for conv, norm in pairwise(resnet.modules()):
        if isinstance(conv, nn.Conv2d):
            length = conv.weight.flatten(1).square().sum(1).mean().sqrt()
            mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
            conv.weight /= length
            mean /= length
            variance.copy_(((variance + _NORM_EPSILON) / length**2 - _NORM_EPSILON).clamp(min=0))
