"""Recipes, which hold the settings of a training run. The TOML files here are built in."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

from devkit.errors import MAX_SETTINGS_BYTES, DataError, RequestError, reading, unknown
from devkit.formats.text import parse_toml
from devkit.storage.folder import file_at, names_a_file

Count = Annotated[int, Meta(ge=1)]
NonNegative = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Decay = Annotated[float, Meta(ge=0, lt=1)]
Weight = Annotated[float, Meta(ge=0, le=100)]
Zoom = Annotated[float, Meta(ge=0.05, le=20)]
Side = Annotated[int, Meta(ge=32, le=8192)]
Width = Annotated[int, Meta(ge=1, le=4096)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
_BUILT_IN = Path(__file__).parent


class Recipe(Struct, frozen=True, kw_only=True):
    """The settings of a training run. The defaults are the published networks' usual settings.

    `load_recipe` checks the values, and the constructor does not.
    """

    # Network
    model: str = "deeplabv3plus"
    """`deeplabv3plus`, `pspnet`, `fpn`, an entry point, `module:function` or `file.py:function`."""
    model_options: dict[str, Any] = {}
    """Keyword arguments for the function of a plug-in model."""
    backbone: str = "resnet50"
    """The backbone of a built-in model, by its name in timm, with or without the weights' tag."""
    output_stride: Annotated[int, Meta(ge=4, le=32)] = 16
    """The number of input pixels for each cell of the backbone's last feature map, per axis.

    A convolutional backbone is dilated to 8 or 16 if timm can do that, and otherwise keeps its own
    stride. For a plain vision transformer, the image is resized so that a patch covers this many.
    """
    stages: Literal[3, 4] = 4
    """The number of stages to use. 3 leaves out the last one, except in a plain transformer."""
    pretrained: bool = True
    """Whether the backbone starts from pretrained weights."""
    weights: str | None = None
    """A file with the backbone's pretrained weights. By default they are downloaded."""
    nir: bool = False
    """Whether NIR is a fourth input channel."""
    head_channels: Width | None = None
    """The width of the ASPP or of the FPN's top (256 by default), or of PSPNet's head (512)."""
    decoder_channels: Width = 256
    """The width of the decoder of DeepLabV3+ and of the FPN, at stride 4."""
    atrous_rates: tuple[Count, ...] = (6, 12, 18)
    """The dilations of the ASPP at stride 16. They double at stride 8."""
    separable: bool = False
    """Whether the head uses depthwise-separable convolutions."""
    dropout: Decay = 0.1
    """The dropout probability in the head."""

    # Data
    taxonomy: str | None = None
    """The classes to learn, as a built-in name or a TOML file, unless the view has chosen some."""
    background: bool = False
    """Whether ignored pixels are learnt as one more class, which is never predicted or scored."""
    region: tuple[Side, Side] | None = None
    """The width and height of the frames' centre to train on, unless the view crops or resizes."""
    max_side: NonNegative = 0
    """The longest side that larger frames shrink to, unless the view resizes. 0 sets no limit."""
    crop_size: tuple[Side, Side] = (512, 512)
    """The width and height of the random crops in pixels, at most those of the frames."""
    scale_range: tuple[Zoom, Zoom] = (0.5, 2.0)
    """The smallest and the largest random zoom factor."""
    flip: bool = True
    """Whether half of the crops are mirrored horizontally."""
    brightness: Share = 0.25
    """The largest difference between 1 and the random brightness factor."""
    contrast: Share = 0.25
    """The largest difference between 1 and the random contrast factor."""
    nir_gain_range: tuple[Zoom, Zoom] = (0.35, 2.0)
    """The smallest and the largest random factor on NIR alone, as from its own auto-exposure."""
    rare_crops: Share = 0.0
    """The share of crops that are placed on a class of the frame, small classes most often."""

    # Loss
    class_balance: Share = 0.0
    """The exponent in a class's loss weight `share ** -class_balance`, by its share of pixels."""
    dice_weight: Weight = 0.0
    """The weight of the Dice loss, which is added to the cross-entropy."""
    auxiliary_weight: Weight = 0.4
    """The weight of the loss of auxiliary heads, such as PSPNet's."""

    # Optimisation
    steps: Count = 30_000
    """The number of optimiser steps."""
    max_steps_per_frame: Count | None = None
    """A limit that shortens runs on few training frames. Setting `steps` alone removes it."""
    batch_size: Count = 16
    """The number of crops in a step, over all processes together."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    """The optimiser."""
    learning_rate: Annotated[float, Meta(gt=0, le=100)] = 0.01
    """The peak learning rate of the head."""
    backbone_lr_ratio: Weight = 1.0
    """The learning rate of a pretrained backbone, relative to that of the head."""
    momentum: Decay = 0.9
    """The momentum of SGD, or the first beta of AdamW."""
    weight_decay: Weight = 1e-4
    """The weight decay. It does not apply to biases and normalisation layers."""
    warmup: Share = 0.0
    """The share of the steps over which the learning rate rises linearly."""
    decay_power: Weight = 0.9
    """The power of the learning rate's polynomial decay."""
    ema_decay: Decay = 0.0
    """The decay of the moving average of the weights, which is then the result. 0 turns it off."""
    frozen_stages: Annotated[int, Meta(ge=0, le=100)] = 0
    """The number of frozen parts of a pretrained backbone: the stem, then its stages or blocks."""
    precision: Precision = "auto"
    """The precision of training. `auto` takes 16 bits if the hardware supports them."""
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    """The seed of the initial weights, the batches and the dropout."""

    # Inference, validation and saving
    window: tuple[Side, Side] | None = None
    """The width and height of inference's sliding windows. By default, most frames run whole."""
    validate_every: NonNegative = 5000
    """The number of steps between validations. 0 turns validation off."""
    validation_frames: Count = 500
    """The largest number of frames that a validation scores."""
    save_every: Count = 1000
    """The number of steps between saves."""

    @property
    def in_channels(self) -> int:
        """The number of input channels: 3, or 4 with NIR."""
        return 4 if self.nir else 3

    def for_frames(self, count: int) -> Self:
        """Shorten the run to at most `max_steps_per_frame` steps for each training frame.

        Args:
            count: The number of training frames.

        Returns:
            The recipe with the number of steps that the run takes.
        """
        if self.max_steps_per_frame is None:
            return self
        steps = min(self.steps, self.max_steps_per_frame * count)
        return msgspec.structs.replace(self, steps=steps)


RecipeLike = Recipe | str | PathLike[str]


def load_recipe(which: RecipeLike = "quick", **overrides: Any) -> Recipe:
    """Load a recipe and check its values.

    Args:
        which: A built-in name, a TOML file or a `Recipe`. A file may start from a built-in recipe
            with `base = "NAME"`.
        **overrides: Fields to replace, such as `steps=200`.

    Returns:
        The recipe with the overrides applied.

    Raises:
        RequestError: The recipe or an override is unknown, or an override has an invalid value.
        DataError: The file is not a valid recipe.
    """
    recipe = which if isinstance(which, Recipe) else _read(which)
    return _updated(recipe, overrides)


def _read(which: str | PathLike[str]) -> Recipe:
    built_in = sorted(path.stem for path in _BUILT_IN.glob("*.toml"))
    path = _BUILT_IN / f"{which}.toml" if which in built_in else Path(which).expanduser()
    if not names_a_file(path):
        raise RequestError(unknown("recipe", str(which), [*built_in, "the path of a TOML file"]))
    with reading(path, "a recipe"):
        fields = parse_toml(file_at(path).read(MAX_SETTINGS_BYTES), dict[str, Any])
        if not fields:
            raise DataError(path, 'sets no field. Start it with a line such as: base = "quick"')
        base = fields.pop("base", None)
        if base is not None and base not in built_in:
            raise RequestError(unknown("base recipe", base, built_in))
        # Files that a recipe names are looked for beside it first.
        for name in {"weights", "taxonomy"} & fields.keys():
            if (file := path.parent / str(fields[name])).is_file():
                target = file.resolve()  # in Hugging Face's cache, it has no suffix
                fields[name] = str(target if target.suffix == file.suffix else file.absolute())
        return _updated(_read(base) if base else Recipe(), fields)


def _updated(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """Replace fields of a recipe, and check all its values."""
    for name in changes:
        if name not in Recipe.__struct_fields__:
            raise RequestError(unknown("recipe field", name, Recipe.__struct_fields__))
    if "steps" in changes:
        changes = {"max_steps_per_frame": None, **changes}
    fields = msgspec.to_builtins({**msgspec.structs.asdict(recipe), **changes}, enc_hook=str)
    for field in msgspec.inspect.type_info(Recipe).fields:  # type: ignore[attr-defined]
        choices = getattr(field.type, "values", None)
        if choices and str(fields[field.name]) not in map(str, choices):
            raise RequestError(unknown(field.name, fields[field.name], choices))
    try:
        return msgspec.convert(fields, Recipe, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"The recipe is invalid: {error}".replace("$.", "")) from None
