"""Train and score a model of your own: here a U-Net from segmentation_models.pytorch.

    pip install '.[baselines]' segmentation-models-pytorch
    python examples/plug_in_model.py DATA RUN [STEPS]

It trains for 200 steps by default, which is enough for a first try. The full recipe has 2,400.

The commands accept the same model:

    a2d2 train DATA -o RUN --model examples/plug_in_model.py:unet
    a2d2 evaluate DATA --checkpoint RUN --trust-model
    a2d2 benchmark DATA --checkpoint RUN --trust-model -o RUN/benchmark
"""

import sys

import segmentation_models_pytorch as smp  # type: ignore[import-untyped]
from torch import nn

import tasnir_a2d2 as ta


def unet(
    num_classes: int, in_channels: int, pretrained: bool, encoder: str = "resnet18"
) -> nn.Module:
    """Build the U-Net. The recipe's `model_options` can set `encoder`."""
    weights = pretrained or None
    model: nn.Module = smp.Unet(
        f"tu-{encoder}",
        encoder_weights=weights,
        in_channels=in_channels,
        classes=num_classes,
    )
    return model


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    data, out, steps = [*sys.argv[1:], "200"][:3]
    dataset = ta.open(data)
    run = ta.train(dataset, out, recipe="quick", model=f"{__file__}:unet", steps=int(steps))
    print(ta.evaluate(dataset, run, trust_model=True))
    print(ta.benchmark(dataset, run.out / "benchmark", checkpoint=run, trust_model=True))
