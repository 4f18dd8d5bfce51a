"""The registry of built-in and plug-in segmentation models, and their calling convention."""

import inspect
import runpy
import sys
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import msgspec
from torch import Tensor, nn
from torch.nn import functional

from baselines.models.deeplab import DeepLabV3Plus
from baselines.models.fpn import FPN
from baselines.models.layers import resize, resize_by_matrices
from baselines.models.pspnet import PSPNet
from baselines.recipes import Recipe
from devkit.errors import MAX_SETTINGS_BYTES, Error, RequestError, unknown
from devkit.storage.folder import file_at

BUILT_IN_MODELS: dict[str, type[DeepLabV3Plus | PSPNet | FPN]] = {
    "deeplabv3plus": DeepLabV3Plus,
    "pspnet": PSPNet,
    "fpn": FPN,
}
"""The model classes by name. Each takes a recipe and the number of outputs."""
_ENTRY_POINT_GROUP = "tasnir_a2d2.models"
_PLUG_IN_STRIDE = 32  # most encoders need sizes that are multiples of this


class Network(nn.Module):
    """A wrapper that lets any model take images of any size and return float32 logits of that size.

    The input is padded to a multiple of the model's stride, so that the model's coarse grid stays
    aligned with the pixels.
    """

    def __init__(self, model: nn.Module, classes: int, stride: int) -> None:
        super().__init__()
        self.model = model
        self.classes = classes
        self.stride = stride

    def forward(self, images: Tensor) -> list[Tensor]:
        """Compute each head's (N, K, H, W) logits from (N, C, H, W) images, the main head first."""
        height, width = images.shape[-2:]
        bottom, right = (
            (side + self.stride - 1) // self.stride * self.stride for side in (height, width)
        )
        images = functional.pad(images, (0, right - width, 0, bottom - height))
        heads = self._heads(self.model(images))
        enlarge = resize_by_matrices if self.training and images.is_cuda else resize
        return [
            enlarge(head.float(), (bottom, right)).narrow(2, 0, height).narrow(3, 0, width)
            for head in heads
        ]

    def _heads(self, output: Any) -> list[Tensor]:
        if isinstance(output, Mapping):
            output = [output[name] for name in ("out", "logits", "aux") if name in output]
        heads = list(output) if isinstance(output, list | tuple) else [output]
        shapes = [tuple(getattr(head, "shape", ())) for head in heads]
        if not shapes or any(len(shape) != 4 or shape[1] != self.classes for shape in shapes):
            raise RequestError(
                f"The model returned the shapes {shapes}. It must return (N, {self.classes}, h, w) "
                "logits: alone, before those of auxiliary heads, or in a dict under 'out'."
            )
        return heads


def build_network(recipe: Recipe, classes: int, *, load_backbone: bool = True) -> Network:
    """Build the network that a recipe describes. A plug-in model runs the code that it names.

    Args:
        recipe: The settings of the model.
        classes: The number of classes. `recipe.background` adds one more output.
        load_backbone: Whether a built-in model loads the pretrained weights that the recipe asks
            for. Pass False if you replace all weights anyway.

    Returns:
        A module that maps normalised (N, C, H, W) images to a list of (N, K, H, W) float32 logits:
        those of the main head, then those of any auxiliary heads. Its `model` is the bare model.

    Raises:
        RequestError: The model or the backbone is unknown, or cannot be built.
        MissingError: The pretrained weights cannot be downloaded.
        DataError: The file `recipe.weights` cannot be read, or does not fit the backbone.
    """
    outputs = classes + recipe.background
    if recipe.model not in BUILT_IN_MODELS:
        if recipe.weights and recipe.pretrained and load_backbone:
            raise RequestError(
                f"{recipe.model!r} is a plug-in model, which would not load {recipe.weights}. "
                "Name that file in its model_options, or fine-tune a run with --init."
            )
        return Network(_plug_in(recipe, outputs), outputs, _PLUG_IN_STRIDE)
    settings = recipe if load_backbone else msgspec.structs.replace(recipe, pretrained=False)
    model = BUILT_IN_MODELS[recipe.model](settings, outputs)
    if recipe.pretrained:  # random weights must not be frozen
        model.backbone.freeze(recipe.frozen_stages)
    return Network(model, outputs, model.backbone.size_multiple)


def _plug_in(recipe: Recipe, outputs: int) -> nn.Module:
    options = {"num_classes": outputs, "in_channels": recipe.in_channels, **recipe.model_options}
    try:
        factory = _factory(recipe.model)
        if "pretrained" in inspect.signature(factory).parameters:
            options["pretrained"] = recipe.pretrained
        model = factory(**options)
    except Error:
        raise
    except Exception as error:
        raise RequestError(
            f"The model {recipe.model!r} could not be built ({type(error).__name__}: {error}). "
            "It must name a function that takes num_classes and in_channels."
        ) from error
    if not isinstance(model, nn.Module):
        raise RequestError(f"{recipe.model!r} returned {type(model).__name__}, not an nn.Module.")
    return model


def _factory(name: str) -> Any:
    """Find the function that `file.py:function`, `module:function` or an entry point names."""
    source, _, function = name.rpartition(":")
    if source.endswith(".py"):
        file_at(source).check_size(MAX_SETTINGS_BYTES)
        return runpy.run_path(source)[function]
    if source:
        if str(Path.cwd()) not in sys.path:  # a console script does not look there by itself
            sys.path.append(str(Path.cwd()))
        return resolve_name(name)
    installed = entry_points(group=_ENTRY_POINT_GROUP)
    if name not in installed.names:
        raise RequestError(
            unknown("model", name, [*BUILT_IN_MODELS, *installed.names, "module:factory"])
        )
    return installed[name].load()
