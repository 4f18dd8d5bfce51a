"""From the model's name in a recipe to a network."""

import inspect
import runpy
import sys
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from torch import nn

from baselines.models.deeplab import DeepLabV3Plus
from baselines.models.network import Network
from baselines.models.pspnet import PSPNet
from baselines.recipes import Recipe
from devkit.errors import Error, RequestError, unknown
from devkit.limits import MAX_SETTINGS_BYTES
from devkit.storage.folder import file_at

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
        raise unknown("model", name, [*BUILT_IN_MODELS, *installed.names, "module:factory"])
    return installed[name].load()
