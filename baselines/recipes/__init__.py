"""Recipes: every setting of a training run, from a built-in name or a TOML file.

The fields of a recipe. The defaults are the published networks and their usual schedule.
"""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from devkit.errors import MAX_SETTINGS_BYTES, DataError, RequestError, reading, unknown
from devkit.formats.text import parse_toml
from devkit.storage.folder import file_at, names_a_file

Count = Annotated[int, Meta(ge=1)]
Whole = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Decay = Annotated[float, Meta(ge=0, lt=1)]
Weight = Annotated[float, Meta(ge=0, le=100)]
Zoom = Annotated[float, Meta(ge=0.05, le=20)]
Side = Annotated[int, Meta(ge=32, le=8192)]
Width = Annotated[int, Meta(ge=1, le=4096)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


class Recipe(Struct, frozen=True, kw_only=True):
    """Every setting that decides what a training run learns. docs/baselines.md explains each."""

    # Network
    model: str = "deeplabv3plus"
    model_options: dict[str, Any] = {}
    backbone: Literal["resnet18", "resnet50", "resnet101"] = "resnet50"
    output_stride: Literal[8, 16] = 16
    stages: Literal[3, 4] = 4
    pretrained: bool = True
    weights: str | None = None
    nir: bool = False
    head_channels: Width | None = None
    decoder_channels: Width = 256
    atrous_rates: tuple[Count, ...] = (6, 12, 18)
    separable: bool = False
    dropout: Decay = 0.1

    # Data
    taxonomy: str | None = None
    background: bool = False
    region: tuple[Side, Side] | None = None
    crop_size: tuple[Side, Side] = (512, 512)
    scale_range: tuple[Zoom, Zoom] = (0.5, 2.0)
    flip: bool = True
    brightness: Share = 0.25
    contrast: Share = 0.25
    rare_crops: Share = 0.0

    # Loss
    class_balance: Share = 0.0
    dice_weight: Weight = 0.0
    auxiliary_weight: Weight = 0.4

    # Optimisation
    steps: Count = 30_000
    batch_size: Count = 16
    optimizer: Literal["sgd", "adamw"] = "sgd"
    learning_rate: Annotated[float, Meta(gt=0, le=100)] = 0.01
    backbone_lr_ratio: Weight = 1.0
    momentum: Decay = 0.9
    weight_decay: Weight = 1e-4
    warmup: Share = 0.0
    decay_power: Weight = 0.9
    ema_decay: Decay = 0.0
    frozen_stages: Annotated[int, Meta(ge=0, le=5)] = 0
    precision: Precision = "auto"
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0

    # Bookkeeping
    validate_every: Whole = 5000
    validation_frames: Count = 500
    save_every: Count = 1000

    @property
    def in_channels(self) -> int:
        return 4 if self.nir else 3


RecipeLike = Recipe | str | PathLike[str]
_BUILT_IN = Path(__file__).parent


def built_in_recipes() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load_recipe(which: RecipeLike = "quick", **overrides: Any) -> Recipe:
    """A built-in recipe by name, or a user's from its file, with some fields replaced.

    A file may start from a built-in recipe with `base = "NAME"`.
    """
    recipe = which if isinstance(which, Recipe) else _read(which)
    return _updated(recipe, overrides)


def _read(which: str | PathLike[str]) -> Recipe:
    built_in = which in built_in_recipes()
    path = _BUILT_IN / f"{which}.toml" if built_in else Path(which).expanduser()
    if not names_a_file(path):
        raise RequestError(
            unknown("recipe", str(which), [*built_in_recipes(), "the path of a TOML file"])
        )
    with reading(path, "a recipe"):
        fields = parse_toml(file_at(path).read(MAX_SETTINGS_BYTES), dict[str, Any])
        if not fields:
            raise DataError(path, 'sets no field. Start it with a line such as: base = "quick"')
        base = fields.pop("base", None)
        if base is not None and base not in built_in_recipes():
            raise RequestError(unknown("base recipe", base, built_in_recipes()))
        return _updated(_read(base) if base else Recipe(), _beside(path, fields))


def _beside(recipe_file: Path, fields: dict[str, Any]) -> dict[str, Any]:
    """Files that a recipe names are looked for beside it first."""
    for name in {"weights", "taxonomy"} & fields.keys():
        if (file := recipe_file.parent / str(fields[name])).is_file():
            fields = {**fields, name: str(file.resolve())}
    return fields


def _updated(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    for name in changes:
        if name not in Recipe.__struct_fields__:
            raise RequestError(unknown("recipe field", name, Recipe.__struct_fields__))
    fields = msgspec.to_builtins({**msgspec.structs.asdict(recipe), **changes}, enc_hook=str)
    for field in msgspec.inspect.type_info(Recipe).fields:  # type: ignore[attr-defined]
        choices = getattr(field.type, "values", None)
        if choices and str(fields[field.name]) not in map(str, choices):
            raise RequestError(unknown(field.name, fields[field.name], choices))
    try:
        return msgspec.convert(fields, Recipe, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"The recipe is invalid: {error}".replace("$.", "")) from None
