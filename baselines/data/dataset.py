"""A torch dataset over any of ours."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baselines.data.augmentation import Augmentation, Draw
from baselines.data.pixels import normalised, read_pixels
from baselines.data.spatial import box_fields, lidar_fields
from devkit.arrays import Array, UInt8s
from devkit.dataset import Dataset
from devkit.geometry.warp import Warp
from devkit.geometry.window import Window
from devkit.sample import Sample
from devkit.taxonomy import IGNORE

Item = dict[str, Any]
_PADDING = {"image": 0, "label": IGNORE}


class TorchDataset(torch.utils.data.Dataset[Item]):
    """Dicts of `key`, `image` (C, H, W) float32, normalised, and `label` (H, W) int64.

    A frame with no label gives one that is all 255. Random choices come from torch's generator,
    which a `DataLoader` seeds anew for each worker and epoch.

    Args:
        augment: What to vary at random. Without it, frames come whole and unchanged.
        nir: Add NIR as the image's fourth channel.
        lidar: Add the points of each frame; see docs/baselines.md.
        keep_hidden: Treat the points that are hidden from the camera as visible, with the class
            of what hides them.
        boxes: Add the 3D boxes of each frame.
        cache: Decode every frame now, and keep it in memory.
    """

    def __init__(
        self,
        dataset: Dataset,
        augment: Augmentation | None = None,
        *,
        nir: bool = False,
        lidar: bool = False,
        keep_hidden: bool = False,
        boxes: bool = False,
        cache: bool = False,
    ) -> None:
        self.dataset, self.augment = dataset, augment
        self.nir, self.lidar, self.boxes = nir, lidar, boxes
        self.keep_hidden = keep_hidden
        self._cache = [(read_pixels(s, nir), _label(s)) for s in dataset] if cache else None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Item:
        # With the index in it, processes that were given one seed still draw differently.
        seed = int(torch.randint(1 << 62, ())), int(self.dataset.rows[index])
        return self.item(index, np.random.default_rng(seed))

    def item(self, index: int, random: np.random.Generator) -> Item:
        """The item that this state of `random` gives, every time."""
        sample = self.dataset[index]
        size = self._cache[index][1].shape[::-1] if self._cache else sample.size
        draw = Draw.unchanged(size)
        if self.augment:
            draw = self.augment.draw(size, lambda: self.whole_label(index), random)
        view = sample.cropped(**draw.crop._asdict()).resized(
            width=draw.size[0], height=draw.size[1]
        )
        pixels, label = self._cached(index, draw) or (read_pixels(view, self.nir), _label(view))
        return {
            "key": sample.key,
            **_picture_fields(pixels, label, draw),
            **(lidar_fields(view, draw.flip, self.keep_hidden) if self.lidar else {}),
            **(box_fields(view, draw.flip) if self.boxes else {}),
        }

    def whole_label(self, index: int) -> UInt8s:
        return self._cache[index][1] if self._cache else _label(self.dataset[index])

    def _cached(self, index: int, draw: Draw) -> tuple[Array, UInt8s] | None:
        if not self._cache:
            return None
        pixels, label = self._cache[index]
        warp = Warp(Window(*label.shape[::-1]).cropped(*draw.crop).resized(*draw.size))
        return warp.blend(pixels), warp.pick(label, IGNORE)


def collate(items: Sequence[Item]) -> Item:
    """Stack images and labels, padded to the largest. All else is a list, one entry a frame."""
    batch: Item = {name: [item[name] for item in items] for name in items[0]}
    for name in _PADDING.keys() & batch.keys():
        height, width = np.max([tensor.shape[-2:] for tensor in batch[name]], axis=0).tolist()
        batch[name] = torch.stack([_padded(t, width, height, _PADDING[name]) for t in batch[name]])
    return batch


def _label(sample: Sample) -> UInt8s:
    if "label" in sample.modalities:
        return sample.label()
    return np.full(sample.size[::-1], IGNORE, np.uint8)


def _picture_fields(pixels: Array, label: Array, draw: Draw) -> Item:
    if draw.flip:
        pixels, label = cv2.flip(pixels, 1), cv2.flip(label, 1)
    fields = {
        "image": normalised(pixels, draw.brightness, draw.contrast),
        "label": torch.from_numpy(label.astype(np.int64)),
    }
    return {name: _padded(t, *draw.padded_size, _PADDING[name]) for name, t in fields.items()}


def _padded(tensor: Tensor, width: int, height: int, value: int) -> Tensor:
    right, bottom = width - tensor.shape[-1], height - tensor.shape[-2]
    return functional.pad(tensor, (0, right, 0, bottom), value=value) if right or bottom else tensor
