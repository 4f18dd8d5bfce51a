"""The fields of a recipe. The defaults are the published networks and their usual schedule."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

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
