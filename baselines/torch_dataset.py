"""A PyTorch dataset over any `Dataset`, with random augmentation and ImageNet normalisation."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baselines.augmentation import Augmentation, AugmentationDraw
from baselines.pixels import MEAN, STD, read_pixels
from devkit.arrays import Array, Floats, Floats32, UInt8s
from devkit.core.dataset import Dataset, Names, listed
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE
from devkit.core.view import Crop
from devkit.drive.bus import CONTROLS, mirrored_signal
from devkit.geometry.warp import Warp
from devkit.geometry.window import Window

Item = dict[str, Any]
_LEVELS = np.arange(256, dtype=np.uint8).reshape(256, 1, 1)
_PADDING = {"image": 0, "label": IGNORE, "depth": 0}


def normalised(
    pixels: Array, brightness: float = 1, contrast: float = 1, nir_gain: float = 1
) -> Tensor:
    """Apply the factors of an augmentation to (H, W, C) pixels, and normalise them.

    Returns:
        A (C, H, W) float32 tensor with the channels last in memory.
    """
    channels, white = pixels.shape[2], np.iinfo(pixels.dtype).max
    grey = sum(cv2.mean(pixels)[:3]) / 3 / white if contrast != 1 else 0

    def curve(levels: Array) -> Floats32:
        if channels == 4 and nir_gain != 1:
            levels = np.minimum(levels * np.array([1, 1, 1, nir_gain], np.float32), white)
        adjusted = ((levels / np.float32(white) - grey) * contrast + grey) * brightness
        return np.asarray((adjusted.clip(0, 1) - MEAN[:channels]) / STD[:channels], np.float32)

    values = cv2.LUT(pixels, curve(_LEVELS)) if pixels.dtype == np.uint8 else curve(pixels)
    return torch.from_numpy(values).permute(2, 0, 1)


class TorchDataset(torch.utils.data.Dataset[Item]):
    """A PyTorch dataset whose items are dicts of tensors.

    Each item has the frame's `key`, a normalised (C, H, W) float32 `image`, and an (H, W) int64
    `label` with 255 for ignore. A frame without a label gives one that is all 255. Random choices
    come from torch's generator, which a `DataLoader` seeds again for each worker and epoch.

    Args:
        dataset: The frames, in the view that the items should have.
        augment: The random augmentation. Without it, frames are whole and unchanged.
        nir: Add NIR as the fourth channel of `image`.
        lidar: Add `points`, which is (N, 4) x, y, z in metres in `camera/<name>` and reflectance in
            0..1. Also add `points_uv` (N, 2) in the item's pixels, `points_visible` (N,) and
            `point_labels` (N,).
        keep_hidden: Treat the points that are hidden from the camera as visible, with the class
            of what hides them.
        boxes: Add `boxes`, which is (M, 7) centre and size in metres and yaw in radians, in
            `camera/<name>`. Also add `boxes_2d` (M, 4) in the item's pixels and `box_categories`.
        depth: Add `depth`, which is (H, W) float32 metres along the optical axis, with 0 where no
            lidar point is. Crops, zooms and flips move the points, and keep their values.
        bus: Add `bus`, a dict with the value of each of these signals, or NaN where it is unknown.
            True gives the steering, speed, yaw rate and pedals. A flip mirrors the signals too.
        cache: Decode every image and label in advance, and keep them in memory.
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
        depth: bool = False,
        bus: bool | Names = False,
        cache: bool = False,
    ) -> None:
        self.dataset, self.augment = dataset, augment
        self.nir, self.lidar, self.boxes = nir, lidar, boxes
        self.keep_hidden, self.depth, self.signals = keep_hidden, depth, signal_names(bus)
        self._cache = [(read_pixels(s, nir), _label(s)) for s in dataset] if cache else None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Item:
        # The seed includes the frame, so that processes with equal torch seeds draw differently.
        seed = int(torch.randint(1 << 62, ())), int(self.dataset.rows[index])
        return self.item(index, np.random.default_rng(seed))

    def item(self, index: int, random: np.random.Generator) -> Item:
        """Make one item with a given random generator, so that the item can be repeated.

        Args:
            index: The frame's position in the dataset.
            random: The generator that the augmentation draws from.

        Returns:
            The dict of tensors that the class describes.

        Raises:
            MissingError: The frame lacks a modality that was asked for.
            DataError: A file of the frame is damaged.
        """
        sample = self.dataset[index]
        size = self._cache[index][1].shape[::-1] if self._cache else sample.size
        draw = AugmentationDraw(Crop(0, 0, *size), size, size)
        if self.augment:
            draw = self.augment.draw(size, lambda: self.whole_label(index), random)
        width, height = draw.size
        view = sample.cropped(**draw.crop._asdict()).resized(width=width, height=height)
        pixels, label = self._cached(index, draw) or (read_pixels(view, self.nir), _label(view))
        return {
            "key": sample.key,
            **_image_fields(pixels, label, draw),
            **(_lidar_fields(view, draw.flip, self.keep_hidden) if self.lidar else {}),
            **(_box_fields(view, draw.flip) if self.boxes else {}),
            **(_depth_fields(view, draw, self.keep_hidden) if self.depth else {}),
            **(_bus_fields(sample, self.signals, draw.flip) if self.signals else {}),
        }

    def whole_label(self, index: int) -> UInt8s:
        """Read a frame's label without augmentation.

        Args:
            index: The frame's position in the dataset.

        Returns:
            (H, W) class ids, which are all 255 if the frame has no label.
        """
        return self._cache[index][1] if self._cache else _label(self.dataset[index])

    def _cached(self, index: int, draw: AugmentationDraw) -> tuple[Array, UInt8s] | None:
        if not self._cache:
            return None
        pixels, label = self._cache[index]
        warp = Warp(Window(*label.shape[::-1]).cropped(*draw.crop).resized(*draw.size))
        return warp.bilinear(pixels), warp.nearest(label, IGNORE)


def collate(items: Sequence[Item]) -> Item:
    """Combine items of a `TorchDataset` into a batch. Pass it to a `DataLoader` as `collate_fn`.

    Args:
        items: The N items of the batch.

    Returns:
        A dict with `image` (N, C, H, W) and `label` and `depth` (N, H, W), padded to the largest
        item with 0 or, in the label, 255. `bus` has (N,) values for each signal. Every other entry
        is a list with one value for each item.
    """
    batch: Item = {name: [item[name] for item in items] for name in items[0]}
    for name in _PADDING.keys() & batch.keys():
        height, width = np.max([tensor.shape[-2:] for tensor in batch[name]], axis=0).tolist()
        batch[name] = torch.stack([_padded(t, width, height, _PADDING[name]) for t in batch[name]])
    if "bus" in batch:
        batch["bus"] = torch.utils.data.default_collate(batch["bus"])
    return batch


def signal_names(bus: bool | Names) -> tuple[str, ...]:
    """List the bus signals that a dataset's argument `bus` asks for."""
    return CONTROLS if bus is True else () if bus is False else listed(bus)


def bus_tensor(name: str, values: float | Floats) -> Tensor:
    """Convert a signal's values to float32. GPS keeps float64, or it would move by decimetres."""
    is_gps = name in ("latitude_degree", "longitude_degree")
    return torch.tensor(values, dtype=torch.float64 if is_gps else torch.float32)


def _label(sample: Sample) -> UInt8s:
    if "label" in sample.modalities:
        return sample.label()
    return np.full(sample.size[::-1], IGNORE, np.uint8)


def _image_fields(pixels: Array, label: Array, draw: AugmentationDraw) -> Item:
    if draw.flip:
        pixels, label = cv2.flip(pixels, 1), cv2.flip(label, 1)
    fields = {
        "image": normalised(pixels, draw.brightness, draw.contrast, draw.nir_gain),
        "label": torch.from_numpy(label.astype(np.int64)),
    }
    return {name: _padded(t, *draw.padded_size, _PADDING[name]) for name, t in fields.items()}


def _lidar_fields(sample: Sample, flip: bool, keep_hidden: bool) -> Item:
    """Return the item's entries for the lidar points. A mirrored image mirrors them too."""
    cloud, camera = sample.lidar(), sample.camera
    points = np.column_stack([cloud.xyz, cloud.reflectance / 255])
    projection = camera.project(cloud)
    visible = projection.visible if keep_hidden else sample.visible()
    uv = projection.uv.copy()
    if flip:
        points[:, 1] *= -1
        uv[:, 0] = camera.width - 1 - uv[:, 0]
    labels = np.full(len(cloud), IGNORE, np.uint8)
    if "label" in sample.modalities:
        labels = sample.point_labels(keep_hidden=keep_hidden)
    return {
        "points": torch.tensor(points, dtype=torch.float32),
        "points_uv": torch.tensor(uv, dtype=torch.float32),
        "points_visible": torch.tensor(visible),
        "point_labels": torch.tensor(labels, dtype=torch.int64),
    }


def _box_fields(sample: Sample, flip: bool) -> Item:
    """Return the item's entries for the 3D boxes. A mirrored image mirrors them too."""
    boxes = sample.boxes()
    boxes_3d = np.reshape([[*box.center, *box.size, box.yaw] for box in boxes], (-1, 7))
    unseen = np.full(4, np.nan)
    boxes_2d = np.reshape([unseen if box.box2d is None else box.box2d for box in boxes], (-1, 4))
    if flip:
        boxes_3d[:, [1, 6]] *= -1
        boxes_2d[:, [0, 2]] = sample.size[0] - 1 - boxes_2d[:, [2, 0]]
    return {
        "boxes": torch.tensor(boxes_3d, dtype=torch.float32),
        "boxes_2d": torch.tensor(boxes_2d, dtype=torch.float32),
        "box_categories": [box.category for box in boxes],
    }


def _depth_fields(sample: Sample, draw: AugmentationDraw, keep_hidden: bool) -> Item:
    """Project the points into the item's pixels, since resizing a sparse map would lose some."""
    depth = torch.from_numpy(sample.depth(keep_hidden=keep_hidden))
    return {"depth": _padded(depth.flip(1) if draw.flip else depth, *draw.padded_size, 0)}


def _bus_fields(sample: Sample, names: Sequence[str], flip: bool) -> Item:
    bus, time, values = sample.drive().bus, sample.required_time_us(), {}
    for name in names:
        source, sign = mirrored_signal(name) if flip and name in bus else (name, 1)
        values[name] = bus_tensor(name, sign * bus[source].at(time))
    return {"bus": values}


def _padded(tensor: Tensor, width: int, height: int, value: int) -> Tensor:
    right, bottom = width - tensor.shape[-1], height - tensor.shape[-2]
    return functional.pad(tensor, (0, right, 0, bottom), value=value) if right or bottom else tensor
