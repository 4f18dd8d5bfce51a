"""Grey image pyramids, from which an image is resampled at any scale without aliasing."""

from dataclasses import dataclass

import cv2
import numpy as np

from devkit.arrays import Array, Floats, UInt8s
from devkit.formats.images import Size

_MAX_PIXELS = 6_000_000  # larger levels are not kept, since several pairs are in memory at once
_SMALLEST_SIDE = 64
_MAX_GAIN = 8  # an 8-bit image with less contrast holds mostly noise


@dataclass(frozen=True, eq=False)
class Pyramid:
    """A grey image or a red channel, in 8 bits with full contrast, and its halved copies."""

    size: Size
    """The width and height of the original image. All coordinates are in its pixels."""
    levels: dict[int, UInt8s]
    """Each copy, by the number of times that it was halved."""

    @classmethod
    def of(cls, image: Array) -> "Pyramid":
        """Build the pyramid of an RGB or grey image of 8 or 16 bits."""
        # A lens scales each colour a little differently, and NDVI compares NIR with red.
        grey = image if image.ndim == 2 else cv2.extractChannel(image, 0)
        level = 0
        while grey.size > _MAX_PIXELS:
            grey, level = cv2.pyrDown(grey), level + 1
        low, high = np.percentile(grey[::7, ::7], [0.1, 99.9])
        gain = min(255 / max(high - low, 1), _MAX_GAIN)
        levels = {level: cv2.addWeighted(grey, gain, grey, 0, -low * gain, dtype=cv2.CV_8U)}
        while min(levels[level].shape) > _SMALLEST_SIDE:
            levels[level + 1] = cv2.pyrDown(levels[level])
            level += 1
        return cls((image.shape[1], image.shape[0]), levels)  # type: ignore[arg-type]

    def resampled(self, target_from_image: Floats, size: Size, scale: float) -> UInt8s:
        """Warp the image by a homography that scales its lengths by about `scale`."""
        level = int(np.clip(np.floor(0.35 - np.log2(scale)), min(self.levels), max(self.levels)))
        warp = target_from_image @ scaling(2**level)
        warped = cv2.warpPerspective(
            self.levels[level], warp, size, borderMode=cv2.BORDER_REPLICATE
        )
        return np.asarray(warped, np.uint8)


def scaling(factor: float) -> Floats:
    """Return the homography that multiplies pixel coordinates by a factor."""
    return np.diag([factor, factor, 1.0])
