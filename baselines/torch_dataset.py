"""Random crops, scales, flips and tones. Only the choices are made here; no pixel is touched.

What a network sees: RGB and perhaps NIR, normalised as for ImageNet.

Points and boxes as tensors, in `camera/<name>`. A mirrored image mirrors them too.

A torch dataset over any of ours.

Read in other processes, so that a GPU need not wait.

From samples to tensors.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing import current_process
from typing import Any, Self

import cv2
import numpy as np
import torch
from loky import cpu_count
from torch import Tensor
from torch.nn import functional

from baselines.recipes import Recipe
from devkit.arrays import Array, Floats, Floats32, UInt8s
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE
from devkit.core.view import Crop
from devkit.errors import Error, RequestError
from devkit.formats.images import Size
from devkit.geometry.warp import Warp
from devkit.geometry.window import Window

_SPECK = 0.005  # a class with less of the frame than this is favoured no further


@dataclass(frozen=True)
class Draw:
    """One outcome: `crop` is resized to `size`, perhaps mirrored, and padded to `padded_size`."""

    crop: Crop
    size: Size
    padded_size: Size
    flip: bool = False
    brightness: float = 1.0
    contrast: float = 1.0

    @classmethod
    def unchanged(cls, size: Size) -> Self:
        return cls(Crop(0, 0, *size), size, size)


@dataclass(frozen=True)
class Augmentation:
    """The ranges from which crops, scales, flips and tones are drawn."""

    crop_size: Size | None = None
    """Width and height of the result; by default the frame's."""
    scale_range: tuple[float, float] = (1.0, 1.0)
    flip: bool = True
    brightness: float = 0.25
    """Its factor is drawn from 1 - brightness to 1 + brightness, and likewise for contrast."""
    contrast: float = 0.25
    rare_crops: float = 0.0
    """The share of crops that are placed on a class of the frame, small classes most often."""

    def __post_init__(self) -> None:
        shares = self.brightness, self.contrast, self.rare_crops
        if (
            min(*self.scale_range, *(self.crop_size or ())) <= 0
            or not 0 <= min(shares) <= max(shares) <= 1
        ):
            raise RequestError(f"Sizes and scales must be positive, and the rest 0 to 1: {self}.")

    @classmethod
    def of(cls, recipe: Recipe, frame: Size) -> Self:
        """A recipe's, with crops no larger than the frames."""
        size = min(recipe.crop_size[0], frame[0]), min(recipe.crop_size[1], frame[1])
        tones = recipe.brightness, recipe.contrast
        return cls(size, recipe.scale_range, recipe.flip, *tones, recipe.rare_crops)

    def draw(self, frame: Size, label: Callable[[], UInt8s], random: np.random.Generator) -> Draw:
        """`label` gives the whole frame's, and is called only for a rare crop."""
        wanted = self.crop_size or frame
        scale = np.exp(random.uniform(*np.log(sorted(self.scale_range))))
        extent = np.round(np.divide(wanted, scale)).clip(1, frame)
        size = np.where(extent < frame, wanted, np.round(extent * scale).clip(1, wanted))
        corner = random.integers(0, (frame - extent).astype(int), endpoint=True)
        if (
            random.random() < self.rare_crops
            and (pixel := _rare_pixel(label(), random)) is not None
        ):
            corner = (pixel - random.uniform(0.15, 0.85, 2) * extent).clip(0, frame - extent)
        return Draw(
            Crop(*map(int, (*corner, *extent))),
            (int(size[0]), int(size[1])),
            wanted,
            flip=self.flip and random.random() < 0.5,
            brightness=1 + random.uniform(-self.brightness, self.brightness),
            contrast=1 + random.uniform(-self.contrast, self.contrast),
        )


def _rare_pixel(label: UInt8s, random: np.random.Generator) -> Floats | None:
    """(u, v) of a pixel of a class that is drawn by the inverse root of its area."""
    sparse = label[::2, ::2]
    shares = np.bincount(sparse.ravel(), minlength=256)[:IGNORE] / sparse.size
    if not shares.any():
        return None
    odds = (shares > 0) / np.sqrt(shares + _SPECK)
    places = np.flatnonzero(sparse == random.choice(IGNORE, p=odds / odds.sum()))
    row, column = divmod(int(random.choice(places)), sparse.shape[1])
    return np.array([2 * column, 2 * row], np.float64)


MEAN = np.array([0.485, 0.456, 0.406, 0.449], np.float32)
STD = np.array([0.229, 0.224, 0.225, 0.226], np.float32)
"""Of red, green, blue and NIR on a scale of 0..1. NIR takes the average of the others."""
_LEVELS = np.arange(256, dtype=np.uint8).reshape(256, 1, 1)


def read_pixels(sample: Sample, nir: bool) -> Array:
    """(H, W, 3), or (H, W, 4) with NIR; uint8 unless a file has 16 bits."""
    return stack(sample.image(), sample.nir()) if nir else sample.image()


def stack(image: Array, nir: Array) -> Array:
    if image.dtype != nir.dtype:
        image, nir = (a * np.uint16(257) if a.dtype == np.uint8 else a for a in (image, nir))
    return np.dstack([image, nir])


def normalised(pixels: Array, brightness: float = 1, contrast: float = 1) -> Tensor:
    """(C, H, W) float32 with the channels last in memory. The two factors change it first."""
    channels, white = pixels.shape[2], np.iinfo(pixels.dtype).max
    grey = sum(cv2.mean(pixels)[:3]) / 3 / white if contrast != 1 else 0

    def curve(levels: Array) -> Floats32:
        toned = ((levels / np.float32(white) - grey) * contrast + grey) * brightness
        return np.asarray((toned.clip(0, 1) - MEAN[:channels]) / STD[:channels], np.float32)

    values = cv2.LUT(pixels, curve(_LEVELS)) if pixels.dtype == np.uint8 else curve(pixels)
    return torch.from_numpy(values).permute(2, 0, 1)


def normalised_on(device: torch.device, pixels: Array) -> Tensor:
    """As `normalised`. A GPU is sent the pixels themselves, which are a quarter of the bytes."""
    if device.type == "cpu":
        return normalised(pixels)
    levels = torch.tensor(np.ascontiguousarray(pixels), device=device).float()
    scales = np.stack([MEAN, STD])[:, : pixels.shape[2]] * np.iinfo(pixels.dtype).max
    mean, deviation = torch.tensor(scales, device=device)
    return levels.sub_(mean).div_(deviation).permute(2, 0, 1)


def lidar_fields(sample: Sample, flip: bool, keep_hidden: bool) -> dict[str, Any]:
    """`points` (N, 4), `points_uv` (N, 2), `points_visible` (N,) and `point_labels` (N,)."""
    cloud, camera = sample.lidar(), sample.camera
    points = np.column_stack([cloud.xyz, cloud.reflectance / 255])
    projection = camera.project(cloud)
    visible = projection.visible if keep_hidden else sample.visible()
    uv = projection.uv.copy()
    if flip:
        points[:, 1] *= -1
        uv[:, 0] = camera.width - 1 - uv[:, 0]
    labelled = "label" in sample.modalities
    labels = (
        sample.point_labels(keep_hidden=keep_hidden) if labelled else np.full(len(cloud), IGNORE)
    )
    return {
        "points": torch.tensor(points, dtype=torch.float32),
        "points_uv": torch.tensor(uv, dtype=torch.float32),
        "points_visible": torch.tensor(visible),
        "point_labels": torch.tensor(labels, dtype=torch.int64),
    }


def box_fields(sample: Sample, flip: bool) -> dict[str, Any]:
    """`boxes` (M, 7) of centre, size and yaw, `boxes_2d` (M, 4) and M `box_categories`."""
    boxes = sample.boxes()
    solid = np.reshape([[*box.center, *box.size, box.yaw] for box in boxes], (-1, 7))
    unseen = np.full(4, np.nan)
    flat = np.reshape([unseen if box.box2d is None else box.box2d for box in boxes], (-1, 4))
    if flip:
        solid[:, [1, 6]] *= -1
        flat[:, [0, 2]] = sample.size[0] - 1 - flat[:, [2, 0]]
    return {
        "boxes": torch.tensor(solid, dtype=torch.float32),
        "boxes_2d": torch.tensor(flat, dtype=torch.float32),
        "box_categories": [box.category for box in boxes],
    }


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
        return warp.bilinear(pixels), warp.nearest(label, IGNORE)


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


_MOST_WORKERS = 16


def default_workers(device: torch.device) -> int:
    """None on a CPU, where the network needs every core; else this GPU's share of the cores."""
    if device.type == "cpu":
        return 0
    cores = int(cpu_count()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(_MOST_WORKERS, max(1, cores - 1))


def read_ahead(
    read: Callable[[int], Any], numbers: range, device: torch.device, workers: int
) -> Iterator[Any]:
    """What `read` gives for each number, in order, with its arrays as tensors."""
    if workers < 0:
        raise RequestError(f"workers must be 0 or more, not {workers}.")
    if current_process().daemon:  # such a process may not start others
        workers = 0
    for item in torch.utils.data.DataLoader(
        _Items(read), None, sampler=numbers, num_workers=workers, pin_memory=device.type == "cuda"
    ):
        if isinstance(item, Error):
            raise item
        yield item


class _Items(torch.utils.data.Dataset[Any]):
    def __init__(self, read: Callable[[int], Any]) -> None:
        self._read = read

    def __getitem__(self, number: int) -> Any:
        """An error is returned: raised in a worker, it would arrive as a traceback."""
        try:
            return self._read(number)
        except Error as error:
            return error
