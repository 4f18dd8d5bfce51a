"""What a network sees: RGB and perhaps NIR, normalised as for ImageNet."""

import cv2
import numpy as np
import torch
from torch import Tensor

from devkit.arrays import Array, Floats32
from devkit.sample import Sample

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
