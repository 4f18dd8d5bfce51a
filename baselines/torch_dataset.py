"""A PyTorch dataset over any `Dataset`, with random augmentation and ImageNet normalisation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baselines.recipes import Recipe
from devkit.arrays import Array, Floats, Floats32, UInt8s
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE
from devkit.core.view import Crop
from devkit.errors import RequestError
from devkit.formats.images import Size
from devkit.geometry.warp import Warp
from devkit.geometry.window import Window

Item = dict[str, Any]
# These are ImageNet's values for red, green and blue in 0..1. NIR takes the average of the three.
MEAN = np.array([0.485, 0.456, 0.406, 0.449], np.float32)
STD = np.array([0.229, 0.224, 0.225, 0.226], np.float32)
_LEVELS = np.arange(256, dtype=np.uint8).reshape(256, 1, 1)
_PADDING = {"image": 0, "label": IGNORE}
_SMALLEST_SHARE = 0.005  # rare crops do not favour a class further below this share of the frame


@dataclass(frozen=True)
class AugmentationDraw:
    """The random choices for one training image.

    The region `crop` is resized to `size`, mirrored if `flip` is set, and padded to `padded_size`.
    Sizes are a width and a height in pixels. `brightness` and `contrast` are factors.
    """

    crop: Crop
    size: Size
    padded_size: Size
    flip: bool = False
    brightness: float = 1.0
    contrast: float = 1.0


@dataclass(frozen=True)
class Augmentation:
    """The ranges from which random crops, scales, flips, brightness and contrast are drawn.

    Raises:
        RequestError: A size or a scale is not positive, or another value lies outside 0..1.
    """

    crop_size: Size | None = None
    """The width and height of the result in pixels. The default is the frame's size."""
    scale_range: tuple[float, float] = (1.0, 1.0)
    """The smallest and the largest zoom factor. The factor is drawn log-uniformly."""
    flip: bool = True
    """Whether half of the images are mirrored horizontally."""
    brightness: float = 0.25
    """The brightness factor is drawn from `1 - brightness` to `1 + brightness`."""
    contrast: float = 0.25
    """The contrast factor is drawn from `1 - contrast` to `1 + contrast`."""
    rare_crops: float = 0.0
    """The share of crops that are placed on a class of the frame, small classes most often."""

    def __post_init__(self) -> None:
        shares = self.brightness, self.contrast, self.rare_crops
        positive = min(*self.scale_range, *(self.crop_size or ())) > 0
        if not (positive and 0 <= min(shares) <= max(shares) <= 1):
            raise RequestError(f"Sizes and scales must be positive, other values in 0..1: {self}.")

    @classmethod
    def of(cls, recipe: Recipe, frame: Size) -> Self:
        """Make the augmentation that a recipe describes.

        Args:
            recipe: The training settings.
            frame: The width and height of the frames, in pixels.

        Returns:
            The recipe's augmentation, with crops that are no larger than the frames.
        """
        size = min(recipe.crop_size[0], frame[0]), min(recipe.crop_size[1], frame[1])
        jitter = recipe.brightness, recipe.contrast
        return cls(size, recipe.scale_range, recipe.flip, *jitter, recipe.rare_crops)

    def draw(
        self, frame: Size, label: Callable[[], UInt8s], random: np.random.Generator
    ) -> AugmentationDraw:
        """Make the random choices for one image, without reading or changing its pixels.

        Args:
            frame: The width and height of the frame, in pixels.
            label: A function that returns the frame's (H, W) label. Only a rare crop calls it.
            random: The random number generator.

        Returns:
            The `crop` in the frame's pixels, its `size` after resizing, the `padded_size`, `flip`,
            and the factors `brightness` and `contrast`.
        """
        wanted = self.crop_size or frame
        scale = np.exp(random.uniform(*np.log(sorted(self.scale_range))))
        extent = np.round(np.divide(wanted, scale)).clip(1, frame)
        size = np.where(extent < frame, wanted, np.round(extent * scale).clip(1, wanted))
        corner = random.integers(0, (frame - extent).astype(int), endpoint=True)
        pixel = _rare_pixel(label(), random) if random.random() < self.rare_crops else None
        if pixel is not None:
            corner = (pixel - random.uniform(0.15, 0.85, 2) * extent).clip(0, frame - extent)
        return AugmentationDraw(
            Crop(*map(int, (*corner, *extent))),
            (int(size[0]), int(size[1])),
            wanted,
            flip=self.flip and random.random() < 0.5,
            brightness=1 + random.uniform(-self.brightness, self.brightness),
            contrast=1 + random.uniform(-self.contrast, self.contrast),
        )


def _rare_pixel(label: UInt8s, random: np.random.Generator) -> Floats | None:
    """Draw a class by the inverse square root of its area, and return (u, v) of a pixel of it."""
    sparse = label[::2, ::2]
    shares = np.bincount(sparse.ravel(), minlength=256)[:IGNORE] / sparse.size
    if not shares.any():
        return None
    weights = (shares > 0) / np.sqrt(shares + _SMALLEST_SHARE)
    places = np.flatnonzero(sparse == random.choice(IGNORE, p=weights / weights.sum()))
    row, column = divmod(int(random.choice(places)), sparse.shape[1])
    return np.array([2 * column, 2 * row], np.float64)


def read_pixels(sample: Sample, nir: bool) -> Array:
    """Read (H, W, 3) RGB, or (H, W, 4) with NIR, as uint8 or, if a file needs it, uint16."""
    if not nir:
        return sample.image()
    bands = [sample.image(), sample.nir()]
    if bands[0].dtype != bands[1].dtype:
        bands = [band * np.uint16(257) if band.dtype == np.uint8 else band for band in bands]
    return np.dstack(bands)


def normalised(pixels: Array, brightness: float = 1, contrast: float = 1) -> Tensor:
    """Apply brightness and contrast factors to (H, W, C) pixels, and normalise them.

    Returns:
        A (C, H, W) float32 tensor with the channels last in memory.
    """
    channels, white = pixels.shape[2], np.iinfo(pixels.dtype).max
    grey = sum(cv2.mean(pixels)[:3]) / 3 / white if contrast != 1 else 0

    def curve(levels: Array) -> Floats32:
        adjusted = ((levels / np.float32(white) - grey) * contrast + grey) * brightness
        return np.asarray((adjusted.clip(0, 1) - MEAN[:channels]) / STD[:channels], np.float32)

    values = cv2.LUT(pixels, curve(_LEVELS)) if pixels.dtype == np.uint8 else curve(pixels)
    return torch.from_numpy(values).permute(2, 0, 1)


def normalised_on(device: torch.device, pixels: Array) -> Tensor:
    """Normalise (H, W, C) pixels on a device, into a (C, H, W) float32 tensor."""
    if device.type == "cpu":
        return normalised(pixels)
    # A GPU is sent the integer pixels, which take a quarter of the bytes.
    levels = torch.tensor(np.ascontiguousarray(pixels), device=device).float()
    scales = np.stack([MEAN, STD])[:, : pixels.shape[2]] * np.iinfo(pixels.dtype).max
    mean, deviation = torch.tensor(scales, device=device)
    return levels.sub_(mean).div_(deviation).permute(2, 0, 1)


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
        cache: bool = False,
    ) -> None:
        self.dataset, self.augment = dataset, augment
        self.nir, self.lidar, self.boxes = nir, lidar, boxes
        self.keep_hidden = keep_hidden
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
        A dict with `image` (N, C, H, W) and `label` (N, H, W), padded to the largest item with 0
        and 255. Every other entry is a list with one value for each item.
    """
    batch: Item = {name: [item[name] for item in items] for name in items[0]}
    for name in _PADDING.keys() & batch.keys():
        height, width = np.max([tensor.shape[-2:] for tensor in batch[name]], axis=0).tolist()
        batch[name] = torch.stack([_padded(t, width, height, _PADDING[name]) for t in batch[name]])
    return batch


def _label(sample: Sample) -> UInt8s:
    if "label" in sample.modalities:
        return sample.label()
    return np.full(sample.size[::-1], IGNORE, np.uint8)


def _image_fields(pixels: Array, label: Array, draw: AugmentationDraw) -> Item:
    if draw.flip:
        pixels, label = cv2.flip(pixels, 1), cv2.flip(label, 1)
    fields = {
        "image": normalised(pixels, draw.brightness, draw.contrast),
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


def _padded(tensor: Tensor, width: int, height: int, value: int) -> Tensor:
    right, bottom = width - tensor.shape[-1], height - tensor.shape[-2]
    return functional.pad(tensor, (0, right, 0, bottom), value=value) if right or bottom else tensor
