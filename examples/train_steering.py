"""Train a small network to steer from camera images, and compare it with driving straight.

    pip install '.[baselines]'
    python examples/train_steering.py OUT

It writes SYNTHETIC drives round left and right corners into OUT. It trains on some, and is scored
on drives through two other towns. For real drives, pass `ta.open(path)` to `clips`.
"""

import math
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader

import tasnir_a2d2 as ta

TRAINING_TOWNS, TEST_TOWNS = (0, 1, 2, 3), (4, 5)  # the car turns left in even ones
EPOCHS = 12


def synthetic_drive(folder: Path, seed: int) -> ta.Dataset:
    small = {"scale": 0.05, "lidar_density": 0.001, "every": 6}
    ta.synthetic.write_drive(folder, seconds=6, seed=seed, cameras=["front_center"], **small)
    return ta.open(folder)


def clips(drive: ta.Dataset) -> ta.baselines.ClipDataset:
    small = drive.resized(width=48, height=30)
    return ta.baselines.ClipDataset(small, frames=2, rate=5, bus="steering_wheel_angle")


def inputs_and_angles(batch: dict) -> tuple[Tensor, Tensor]:
    """Stack a clip's frames as channels, and take the steering at its last frame."""
    return batch["images"].flatten(1, 3), batch["bus"]["steering_wheel_angle"][:, -1]


def train(data: ConcatDataset) -> nn.Module:
    model = nn.Sequential(
        *(nn.Conv2d(6, 16, 5, stride=2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 1), nn.Flatten(0)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(EPOCHS):
        for batch in DataLoader(data, 16, shuffle=True):
            images, angles = inputs_and_angles(batch)
            # A mirrored clip shows the opposite turn.
            images, angles = torch.cat([images, images.flip(-1)]), torch.cat([angles, -angles])
            optimizer.zero_grad()
            nn.functional.smooth_l1_loss(model(images), angles).backward()
            optimizer.step()
    return model.eval()


def main(out: Path) -> None:
    torch.manual_seed(0)
    training, test = (
        ConcatDataset([clips(synthetic_drive(out / f"town-{seed}", seed)) for seed in towns])
        for towns in (TRAINING_TOWNS, TEST_TOWNS)
    )
    model = train(training)
    images, angles = inputs_and_angles(next(iter(DataLoader(test, len(test)))))
    with torch.no_grad():
        error, straight = (math.degrees(e.abs().mean()) for e in (model(images) - angles, angles))
    print(f"Mean error of the steering wheel angle in {len(test)} clips of unseen towns:")
    print(f"  the network       {error:5.1f} degrees\n  driving straight  {straight:5.1f} degrees")
    if error >= straight:
        sys.exit("The network did not beat driving straight.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
