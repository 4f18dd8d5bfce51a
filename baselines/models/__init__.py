"""The segmentation networks, and the way in for a user's own.

One calling convention around any segmentation model.

From the model's name in a recipe to a network.
"""

import inspect
import runpy
import sys
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from baselines.models.deeplab import DeepLabV3Plus
from baselines.models.layers import resize, resize_by_matrices
from baselines.models.pspnet import PSPNet
from baselines.recipes import Recipe
from devkit.errors import MAX_SETTINGS_BYTES, Error, RequestError, unknown
from devkit.storage.folder import file_at


class Network(nn.Module):
    """Takes images of any size, and gives float32 logits at that size.

    The input is padded to a multiple of the model's stride, so that its coarse grid stays aligned
    with the pixels.
    """

    def __init__(self, model: nn.Module, classes: int, stride: int) -> None:
        super().__init__()
        self.model = model
        self.classes = classes
        self.stride = stride

    def forward(self, images: Tensor) -> list[Tensor]:
        """(N, C, H, W) to (N, K, H, W) logits, then those of any auxiliary heads."""
        height, width = images.shape[-2:]
        if height % self.stride or width % self.stride:
            images = functional.pad(images, (0, -width % self.stride, 0, -height % self.stride))
        heads = self._heads(self.model(images))
        enlarge = resize_by_matrices if self.training and images.is_cuda else resize
        return [enlarge(head.float(), images.shape[-2:])[..., :height, :width] for head in heads]

    def _heads(self, output: Any) -> list[Tensor]:
        if isinstance(output, Mapping):
            output = [output[name] for name in ("out", "logits", "aux") if name in output]
        heads = list(output) if isinstance(output, list | tuple) else [output]
        shapes = [tuple(getattr(head, "shape", ())) for head in heads]
        if not shapes or any(len(shape) != 4 or shape[1] != self.classes for shape in shapes):
            raise RequestError(
                f"The model gave the shapes {shapes}. It must return (N, {self.classes}, h, w) "
                "logits: alone, before those of auxiliary heads, or in a dict under 'out'."
            )
        return heads


BUILT_IN_MODELS = {"deeplabv3plus": DeepLabV3Plus, "pspnet": PSPNet}
ENTRY_POINT_GROUP = "tasnir_a2d2.models"
_PLUG_IN_STRIDE = 32  # what most encoders need


def build_network(recipe: Recipe, classes: int) -> Network:
    """The recipe's model for `classes` classes, with one more output if it learns background.

    A name that is not built in runs a user's code.
    """
    outputs = classes + recipe.background
    if model := BUILT_IN_MODELS.get(recipe.model):
        return Network(model(recipe, outputs), outputs, recipe.output_stride)
    return Network(_plug_in(recipe, outputs), outputs, _PLUG_IN_STRIDE)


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
        raise RequestError(f"{recipe.model!r} returned {type(model).__name__}, no torch.nn.Module.")
    return model


def _factory(name: str) -> Any:
    source, _, function = name.rpartition(":")
    if source.endswith(".py"):
        file_at(source).check_size(MAX_SETTINGS_BYTES)
        return runpy.run_path(source)[function]
    if source:
        if str(Path.cwd()) not in sys.path:  # a console script does not look there by itself
            sys.path.append(str(Path.cwd()))
        return resolve_name(name)
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        raise RequestError(
            unknown("model", name, [*BUILT_IN_MODELS, *installed.names, "module:factory"])
        )
    return installed[name].load()
