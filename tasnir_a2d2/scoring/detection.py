"""One predicted object in an image, and the forms in which its box and its mask may come."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from hotcoco import mask as rle
from numpy.typing import ArrayLike

from devkit.arrays import Bools
from devkit.core.sample import Sample
from devkit.errors import RequestError
from devkit.formats.images import Size
from devkit.geometry.box import Box
from devkit.metrics.objects import Rle
from tasnir_a2d2.export.objects import ImageObject
from tasnir_a2d2.scoring.task import as_array, finite

_YOLO_BOX_COLUMNS = 6
_YOLO_MARGIN = 0.5  # coordinates lie in 0..1, but not every tool clips them


@dataclass(frozen=True, eq=False)
class Detection:
    """One predicted object in an image, for the tasks `boxes2d` and `instances`."""

    category: str | int
    """The name of its class, or the index of that class from 0."""
    score: float | None
    """The confidence, where higher is surer."""
    box: ArrayLike | None = None
    """Left, top, right and bottom in pixels. The image's corners are (0, 0) and (W, H)."""
    mask: Any = None
    """An (H, W) boolean array, COCO's run-length encoding, or a list of COCO's polygons."""

    @classmethod
    def from_coco(cls, entry: Mapping[str, Any]) -> "Detection":
        """Convert one entry of COCO's results.

        Args:
            entry: A dict with `score`, with `category_id` from 1 or a `category` name, and with
                `bbox` (left, top, width and height) or `segmentation`.

        Returns:
            The detection.

        Raises:
            RequestError: The entry has no class.
        """
        if "category" not in entry and "category_id" not in entry:
            raise RequestError("has a detection without a category_id")
        category = entry["category"] if "category" in entry else _index(entry["category_id"]) - 1
        box = entry.get("box")
        if (sides := entry.get("bbox")) is not None and len(sides):
            left, top, width, height = finite(as_array(sides), "a box")
            box = left, top, left + width, top + height
        return cls(category, entry.get("score"), box, entry.get("segmentation", entry.get("mask")))


def as_detection(value: object) -> Detection:
    """Convert a COCO entry, or a `Box` with its `box2d`, and make a class index an `int`."""
    if isinstance(value, Mapping):
        value = Detection.from_coco(value)
    if isinstance(value, Detection):
        is_plain = isinstance(value.category, str | int)
        return value if is_plain else replace(value, category=_index(value.category))
    if isinstance(value, Box) and value.box2d is not None:  # its pixels have their centres at 0
        return Detection(value.category, value.score, value.box2d + 0.5)
    raise RequestError(f"holds {value!r:.40}, which is no ta.Detection")


def _index(category: Any) -> int:
    """Convert a class index. Models give it as a tensor or a NumPy scalar, and often as a float."""
    if not (number := float(as_array(category).item())).is_integer():
        raise RequestError(f"has the class {number:g}, which is no whole number")
    return int(number)


def yolo_detection(row: list[str], line: int, size: Size) -> Detection:
    """Parse a class, then a box's centre and size or a polygon in 0..1, and then a score."""
    if len(row) % 2 or len(row) < _YOLO_BOX_COLUMNS:
        cause = "has no score" if len(row) % 2 and len(row) > 3 else f"has {len(row)} columns"
        raise RequestError(f"{cause} in line {line}. Ultralytics writes it with save_conf=True")
    try:
        category, *numbers, score = map(float, row)
    except ValueError as error:
        raise RequestError(f"has a value that is no number in line {line}: {error}") from None
    if not category.is_integer():
        raise RequestError(f"has the class {row[0]} in line {line}, which is no whole number")
    if max(numbers) > 1 + _YOLO_MARGIN:
        raise RequestError(f"has coordinates far outside 0..1 in line {line}")
    if len(row) > _YOLO_BOX_COLUMNS:
        # Ultralytics' corners are the indices of a mask's border pixels, printed with six digits.
        corners = finite(numbers, "a polygon").reshape(-1, 2) * size + 0.05
        corners = corners.clip(0, np.subtract(size, 1)).astype(np.int32)
        left, top, width, height = cv2.boundingRect(corners)
        patch = np.zeros((height, width), np.uint8)
        cv2.fillPoly(patch, [corners], (1,), offset=(-left, -top))
        found = ImageObject(int(category), (left, top, left + width, top + height), patch > 0)
        return Detection(found.class_index, score, found.box, encoded_patch(found, size))
    (x, y, w, h), (width, height) = numbers, size
    box = (x - w / 2) * width, (y - h / 2) * height, (x + w / 2) * width, (y + h / 2) * height
    return Detection(int(category), score, box)


def box_sides(detection: Detection, sample: Sample) -> Any:
    """Return a detection's left, top, width and height. Without a box, its mask gives them."""
    if detection.box is None:
        if detection.mask is None:
            raise RequestError("has a detection with neither a box nor a mask")
        return rle.to_bbox(encoded_mask(detection.mask, sample.size))
    left, top, right, bottom = as_array(detection.box).ravel().tolist()
    return left, top, right - left, bottom - top


def encoded_mask(mask: Any, size: Size) -> Rle:
    """Convert any form of `Detection.mask` to COCO's compressed run lengths."""
    if mask is None:
        raise RequestError("has a detection without a mask. Boxes alone are --task boxes2d")
    width, height = size
    if isinstance(mask, list):
        polygons = [finite(polygon, "a polygon").clip(-1e5, 1e5).tolist() for polygon in mask]
        parts = [rle.fr_poly(polygon, height, width) for polygon in polygons if len(polygon) > 4]
        return rle.merge(parts) if parts else _from_counts([width * height], size)
    shape = tuple(mask["size"] if isinstance(mask, Mapping) else (pixels := as_array(mask)).shape)
    if shape not in ((height, width), (1, height, width)):
        raise RequestError(
            f"has a mask of the shape {shape}, but the image has {(height, width)}. Was it "
            "predicted for another export?"
        )
    if isinstance(mask, Mapping):
        counts = mask["counts"]
        return _from_counts(counts, size) if isinstance(counts, list) else dict(mask)
    if pixels.dtype.kind == "f" and (pixels != np.rint(pixels)).any():
        raise RequestError("has a mask with NaN or fractions. Apply a threshold first")
    return dict(rle.encode(np.asfortranarray(pixels.reshape(height, width) != 0)))


def decoded_mask(detection: Detection) -> Bools:
    """Decode the (H, W) mask of a detection in a `DetectionOutcome`."""
    return np.asarray(rle.decode(detection.mask) > 0)


def encoded_patch(found: ImageObject, size: Size) -> Rle:
    """Encode an object from its own rectangle, without an array of the whole image."""
    left, top, right, bottom = map(int, found.box)
    columns = np.zeros((right - left, bottom - top + 2), bool)
    columns[:, 1:-1] = np.asarray(found.patch).T
    column, row = np.nonzero(columns[:, 1:] != columns[:, :-1])
    edges = (column + left) * size[1] + row + top
    return _from_counts(np.diff(edges, prepend=0, append=size[0] * size[1]).tolist(), size)


def _from_counts(counts: list[int], size: Size) -> Rle:
    return rle.frPyObjects({"size": [*size[::-1]], "counts": counts}, size[1], size[0])
