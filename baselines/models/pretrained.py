"""Create timm's models with their pretrained weights, downloaded or from a file that must fit."""

import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import timm
import torch

from baselines.recipes import Recipe
from devkit.errors import MAX_WEIGHTS_BYTES, DataError, MissingError, reading
from devkit.storage.folder import file_at

_HEAD_PREFIXES = "head.", "fc_norm."  # no backbone uses these, so a file may have or lack them


def create_model(name: str, recipe: Recipe, **options: Any) -> Any:
    """Create a timm model, with pretrained weights if the recipe asks for them.

    Args:
        name: The model's name in timm.
        recipe: The settings, of which `pretrained` and `weights` are used.
        **options: Further arguments of `timm.create_model`.

    Returns:
        The model.

    Raises:
        MissingError: The weights cannot be downloaded.
        DataError: The file `recipe.weights` cannot be read, or does not fit the model.
    """
    if not recipe.pretrained:
        return timm.create_model(name, **options)
    if recipe.weights:
        file_at(recipe.weights).check_size(MAX_WEIGHTS_BYTES)
        with reading(recipe.weights, f"{recipe.backbone}'s weights"):
            # timm tells the format by the suffix, which the target of a link may lack.
            file = str(Path(recipe.weights).expanduser().absolute())
            _require_fit(name, file)
            source = {"file": file, "custom_load": False}
            return timm.create_model(name, True, pretrained_cfg_overlay=source, **options)
    try:
        return timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # the hub's client raises many types of error
        raise MissingError(
            f"The pretrained weights timm/{name} could not be downloaded ({error}). Fetch them "
            "elsewhere and pass --set weights=FILE, or train without them: --no-pretrained."
        ) from error


def outline(name: str, **options: Any) -> Any:
    """Create a timm model without memory for its weights, to look at its structure."""
    with torch.device("meta"):
        return timm.create_model(name, **options)


def describe_misfit(wanted: Collection[str], found: Collection[str]) -> str:
    """Describe how the tensor names of a file differ from a model's. It is empty if they do not."""
    missing, extra = set(wanted).difference(found), set(found).difference(wanted)
    parts = []
    if missing:
        parts.append(
            f"lacks {len(missing):,} of the {len(wanted):,} tensors, such as {min(missing)}"
        )
    if extra:
        parts.append(f"has {len(extra):,} unknown tensors, such as {min(extra)}")
    return "it " + ", and ".join(parts) if parts else ""


def _require_fit(name: str, file: str) -> None:
    """Refuse a file with other tensors than the model's. timm would load what it can, silently."""
    model = outline(name)
    tensors = timm.models.load_state_dict(file)
    if any(key.startswith("backbone.") for key in tensors):
        raise DataError(
            file,
            f"holds a whole segmentation network, not the weights of {name}. "
            "To fine-tune a run of `a2d2 train`, pass it as --init",
        )
    # timm renames the tensors of the authors' own files with this function.
    if convert := getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None):
        tensors = convert(tensors, model)
    classifiers = model.pretrained_cfg.get("classifier") or ()
    names = [classifiers] if isinstance(classifiers, str) else classifiers
    unused = (*_HEAD_PREFIXES, *(f"{name}." for name in names))
    wanted, found = (
        [key for key in state if not (key.startswith(unused) or key.endswith("batches_tracked"))]
        for state in (model.state_dict(), tensors)
    )
    if misfit := describe_misfit(wanted, found):
        raise DataError(file, f"does not fit {name}: {misfit}")
