"""Training crops from a lossless full-size pack, against a dataset that calls cv2.imread.

    python -m benchmarks.training_crops [--crop 512 768]

Both give a normalised, randomly flipped crop and its class ids, in one process, from the page
cache. The peer crops before it turns the label's colours into ids, through one table.
"""

import argparse
import tempfile
from pathlib import Path

import cv2
import numpy as np
import torch

import tasnir_a2d2 as ta
from baselines.pixels import MEAN, STD
from benchmarks.export_peers import class_ids
from benchmarks.harness import Row, compare, real_data, report


class ImreadDataset(torch.utils.data.Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """A dataset of random, randomly mirrored crops, or of whole frames if `side` is None."""

    def __init__(self, pairs: list[tuple[Path, Path]], taxonomy: ta.Taxonomy, side: int | None):
        self.pairs, self.side, self.random = pairs, side, np.random.default_rng(0)
        self.taxonomy = taxonomy.name

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image, colors = (np.asarray(cv2.imread(str(file))) for file in self.pairs[index])
        if self.side:
            top, left = self.random.integers(0, np.subtract(image.shape[:2], self.side))
            window = slice(top, top + self.side), slice(left, left + self.side)
            image, colors = image[window], colors[window]
        label = class_ids(colors, self.taxonomy)
        if self.side and self.random.random() < 0.5:
            image, label = cv2.flip(image, 1), label[:, ::-1]
        rgb = (cv2.cvtColor(image, cv2.COLOR_BGR2RGB) / np.float32(255) - MEAN[:3]) / STD[:3]
        return torch.from_numpy(rgb).permute(2, 0, 1), torch.from_numpy(label.astype(np.int64))


def png_pairs(root: Path) -> list[tuple[Path, Path]]:
    labels = {file.name: file for file in root.rglob("*_label_*.png")}
    images = {f.name.replace("_camera_", "_label_"): f for f in root.rglob("*_camera_*.png")}
    return [(images[name], labels[name]) for name in sorted(images.keys() & labels.keys())]


def measure(pack: ta.Dataset, pairs: list[tuple[Path, Path]], side: int, rounds: int) -> Row:
    ours = ta.baselines.TorchDataset(pack, ta.baselines.Augmentation((side, side)))
    peer = ImreadDataset(pairs, pack.stored_taxonomy, side)
    return compare(
        f"{side}x{side} crop",
        lambda: [ours[index] for index in range(len(pairs))],
        lambda: [peer[index] for index in range(len(pairs))],
        target=8,
        rounds=rounds,
        items=len(pairs),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crop", type=int, nargs="+", default=[512, 768])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    cv2.setNumThreads(1)  # as in a loader's worker
    torch.set_num_threads(1)
    root = real_data() / "a2d2"
    frames, pairs = ta.open(root).select(has=["image", "label"]), png_pairs(root)
    with tempfile.TemporaryDirectory() as folder:
        pack = ta.open(ta.convert(frames, folder, to="hdf5").out)
        rows = (measure(pack, pairs, side, options.rounds) for side in options.crop)
        report(f"{len(pairs)} real A2D2 frames of 1920x1208, against cv2.imread", rows)


if __name__ == "__main__":
    main()
