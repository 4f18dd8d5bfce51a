"""Overlapping clips through a DataLoader, against careful scripts that call cv2.imread.

    python -m benchmarks.clips [--frames 48] [--workers 0]

The drive is synthetic, with a real full-size image in every frame. Each side opens the drive and
reads one epoch of clips of four frames at 10 Hz, with images, steering and speed. Ours
also gives poses and the future path. The scripts trust that no frame was dropped. One decodes the
frames of each clip. The other keeps all decoded frames in the memory of each worker.
"""

import argparse
import json
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader

import tasnir_a2d2 as ta
from baselines.pixels import MEAN, STD
from benchmarks.harness import Row, compare, real_data, report
from benchmarks.real_frames import compose_drive
from devkit.arrays import Array
from devkit.formats.images import Size

_FRAMES, _STEP, _BATCH = 4, 3, 2
_FULL, _SMALL = (1920, 1208), (480, 302)
_OUTPUTS = (_FULL, False), (_FULL, True), (_SMALL, True)  # the size, and whether it is normalised
_SIGNALS = "steering_angle_calculated", "steering_angle_calculated_sign", "vehicle_speed"


class ImreadClips(torch.utils.data.Dataset[dict[str, Any]]):
    """Clips as a careful user would read them."""

    def __init__(self, root: Path, size: Size, normalize: bool, keeps_frames: bool) -> None:
        self.normalize = normalize
        self.size, self.files = size, sorted(root.rglob("*_camera_frontcenter_*.json"))
        times = [json.loads(file.read_bytes())["cam_tstamp"] for file in self.files]
        bus = json.loads(next(root.rglob("*_bus_signals.json")).read_bytes())
        angle, sign, speed = (np.interp(times, *np.transpose(bus[n]["values"])) for n in _SIGNALS)
        self.signals = np.column_stack(
            [np.radians(angle) * np.where(sign > 0.5, -1, 1), speed / 3.6]
        )
        self.table = ((np.arange(256)[:, None, None] / 255 - MEAN[:3]) / STD[:3]).astype(np.float32)
        self.read = cache(self.decode) if keeps_frames else self.decode

    def __len__(self) -> int:
        return len(self.files) - _STEP * (_FRAMES - 1)

    def decode(self, number: int) -> Array:
        image = np.asarray(cv2.imread(str(self.files[number].with_suffix(".png"))))
        if image.shape[1] != self.size[0]:
            image = cv2.resize(image, self.size, interpolation=cv2.INTER_AREA)
        return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)

    def __getitem__(self, index: int) -> dict[str, Any]:
        numbers = index + _STEP * np.arange(_FRAMES)
        images = np.empty(
            (_FRAMES, *self.size[::-1], 3), np.float32 if self.normalize else np.uint8
        )
        for image, number in zip(images, numbers.tolist(), strict=True):
            if self.normalize:
                cv2.LUT(self.read(number), self.table, image)
            else:
                image[:] = self.read(number)
        return {
            "images": torch.from_numpy(images).permute(0, 3, 1, 2),
            "bus": self.signals[numbers],
        }


def our_clips(root: Path, size: Size, normalize: bool) -> ta.baselines.ClipDataset:
    frames = ta.open(root).resized(width=size[0], height=size[1])
    signals = "steering_wheel_angle", "vehicle_speed"
    return ta.baselines.ClipDataset(
        frames, frames=_FRAMES, bus=signals, horizons=[0.5, 1], normalize=normalize
    )


def measure(
    root: Path, size: Size, normalize: bool, keeps_frames: bool, workers: int, rounds: int
) -> Row:
    def epoch(make: Any) -> None:
        for _ in DataLoader(make(root, size, normalize), _BATCH, shuffle=True, num_workers=workers):
            pass

    peer = partial(ImreadClips, keeps_frames=keeps_frames)
    return compare(
        f"{size[0]}x{size[1]} {'float32' if normalize else 'uint8'}, "
        f"script {'keeps' if keeps_frames else 'decodes'} frames",
        partial(epoch, our_clips),
        partial(epoch, peer),
        target=2,
        rounds=rounds,
        items=len(peer(root, size, normalize)),
        warm_up=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=48)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    cv2.setNumThreads(1)  # as in a loader's worker
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        root = compose_drive(real_data(), Path(folder), options.frames + 8)
        # The eighth frame has no JSON. Both sides start after it, so they have the same clips.
        for file in sorted(root.rglob("*_camera_frontcenter_*.json"))[:7]:
            file.unlink()
        assert len(our_clips(root, _SMALL, True)) == len(ImreadClips(root, _SMALL, True, False))
        cases = [(*output, keeps) for output in _OUTPUTS for keeps in (False, True)]
        rows = (measure(root, *case, options.workers, options.rounds) for case in cases)
        report(f"Milliseconds for each shuffled clip, with {options.workers} workers", rows)


if __name__ == "__main__":
    main()
