"""The layers that a frame can show, and the drawing of a picture from them."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from devkit.arrays import UInt8s, UInt16s
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE
from devkit.datasets.a2d2.instances import has_sub_colors
from devkit.formats.images import as_8_bits, as_rgb, encode_jpeg, encode_png
from devkit.geometry.depth import interpolated
from devkit.lru import LruCache
from tasnir_a2d2.draw import overlays
from tasnir_a2d2.draw.sheet import from_above

if TYPE_CHECKING:
    from tasnir_a2d2.browser.scores import FrameScores

OPACITY = 0.5
PREDICTED = frozenset(["prediction", "errors"])
"""The layers that are drawn from the predictions."""
LARGEST_SIDE = 8192  # browsers cannot show much more
_FINE_SIDE = 1400  # in a smaller image, a zoom would show lines and points too coarsely
_SIDE_FOR_NAMES = 700  # in a smaller image, the boxes' names would cover too much
_JPEG_QUALITY = 88


@dataclass(frozen=True)
class Layer:
    """The description of a layer, as the page gets it."""

    name: str
    title: str
    thumbnail: bool = False
    """Whether the grid offers it."""
    opaque: bool = False
    """Whether it replaces the image."""
    blended: bool = False
    """Whether the opacity applies to it."""
    scale: dict[str, Any] | None = None
    """The legend of a colour scale: its `colors`, and texts for the `low` and the `high` end."""


def layers_of(data: Dataset | Sample, scores: "FrameScores | None") -> list[Layer]:
    """List the layers that a frame can show, or that at least one frame of a dataset can."""

    def has(modality: str) -> bool:
        if isinstance(data, Sample):
            return modality in data.modalities
        return bool(data.has(modality).any())

    near, far = overlays.NEAR_M, overlays.FAR_M
    distance = _scale(overlays.by_distance(np.geomspace(near, far, 9)), f"{near:g} m", f"{far:g} m")
    vegetation = _scale(overlays.by_vegetation(np.linspace(-1, 1, 9), 1), "-1", "1")
    has_instances = has("instances") or (has("label") and has_sub_colors(data.stored_taxonomy))
    offered = [
        (Layer("label", "Label", thumbnail=True, blended=True), has("label")),
        (Layer("instances", "Instances", blended=True), has_instances),
        (Layer("lidar", "Lidar", thumbnail=True, scale=distance), has("lidar")),
        (Layer("boxes", "Boxes", thumbnail=True), has("boxes")),
        (Layer("depth", "Depth", blended=True, scale=distance), has("lidar")),
        (Layer("nir", "NIR", thumbnail=True, opaque=True), has("nir")),
        (Layer("ndvi", "NDVI", True, opaque=True, scale=vegetation), has("nir") and has("image")),
        (Layer("prediction", "Prediction", True, blended=True), scores and scores.has_masks),
        (Layer("errors", "Errors", thumbnail=True), scores),
    ]
    return [layer for layer, is_present in offered if is_present]


def _scale(colors: UInt8s, low: str, high: str) -> dict[str, Any]:
    return {"colors": colors.tolist(), "low": low, "high": high}


def instance_ids(sample: Sample) -> UInt16s:
    """Read the stored instances or, if the frame has none, derive them from its label."""
    return sample.instances(derived="instances" not in sample.modalities)


@dataclass(frozen=True)
class Picture:
    """A request for one image of a frame."""

    row: int
    side: int | None
    """The longer side in pixels, for a JPEG file. None gives a PNG file with every pixel."""
    layers: frozenset[str] = frozenset()
    """The names of the layers. Those that the frame lacks are left out."""
    color: str = "depth"
    """The colouring of the lidar points."""
    opacity: float = OPACITY
    only: int | None = None
    """The one class that the label and the prediction show."""
    is_from_above: bool = False
    """Whether it shows the points and boxes from above instead of the camera's view."""


class Painter:
    """The function that turns a `Picture` into an image file. Worker processes get a copy."""

    def __init__(self, dataset: Dataset, scores: "FrameScores | None") -> None:
        self._dataset, self._scores = dataset, scores
        self._recent = LruCache[tuple[int, str], Sample](3)
        """The frames that were drawn last, so that switching a layer decodes nothing again."""

    def __reduce__(self) -> tuple[type[Self], tuple[Dataset, "FrameScores | None"]]:
        return type(self), (self._dataset, self._scores and self._scores.for_workers())

    def __call__(self, picture: Picture | None) -> bytes:
        """Draw a picture. None draws nothing, and serves to start a worker."""
        if picture is None:
            return b""
        rows = np.array([picture.row])
        key = picture.row, self._dataset.stamp(picture.row)
        sample = self._recent.get(key, lambda: self._dataset.with_rows(rows)[0].cached())
        side = picture.side or _side_for_zooming(sample, picture)
        if picture.is_from_above:
            size, errors = (side, side * 2 // 3), None
            if self._scores and "errors" in picture.layers:
                errors = self._scores.from_above(sample, size)
            return encode_png(from_above(sample, size) if errors is None else errors)
        image = self._drawn(overlays.fitted(sample, side), picture)
        return encode_jpeg(image, _JPEG_QUALITY) if picture.side else encode_png(image)

    def _drawn(self, sample: Sample, picture: Picture) -> UInt8s:
        scores = self._scores
        offered = [layer.name for layer in layers_of(sample, scores)]
        names, opacity = picture.layers.intersection(offered), picture.opacity
        if "image" not in sample.modalities:  # without layers, the picture would be blank
            names, opacity = names if names - {"errors"} else names | {*offered[:1]}, 1
        if "ndvi" in names:
            image = overlays.by_vegetation(sample.ndvi(), 1)
        elif "nir" in names:
            image = as_rgb(as_8_bits(sample.nir()))
        else:
            image = overlays.image_or_blank(sample)
        masks = {"label": Sample.label} | ({"prediction": scores.mask} if scores else {})
        for ids in (read(sample) for name, read in masks.items() if name in names):
            if picture.only is not None:
                ids = np.where(ids == picture.only, ids, np.uint8(IGNORE))
            image = overlays.with_label(image, ids, sample.taxonomy, opacity)
        if "instances" in names:
            image = overlays.with_instances(image, instance_ids(sample), opacity)
        if "depth" in names:
            image = _with_depth(image, sample, opacity)
        if "lidar" in names:
            image = overlays.with_lidar(image, sample, sample.lidar(), picture.color)
        if "boxes" in names:
            is_large = max(sample.size) >= _SIDE_FOR_NAMES
            image = overlays.with_boxes(image, sample.camera, sample.boxes(), names=is_large)
        return scores.with_errors(image, sample) if scores and "errors" in names else image


def _side_for_zooming(sample: Sample, picture: Picture) -> int:
    longer = min(max(sample.size), LARGEST_SIDE)
    has_lines = picture.layers & {"lidar", "boxes", "errors"} & {*sample.modalities, "errors"}
    # A whole factor keeps the pixels of the label square.
    return longer * math.ceil(_FINE_SIDE / longer) if has_lines else longer


def _with_depth(image: UInt8s, sample: Sample, opacity: float) -> UInt8s:
    """Blend the depth, interpolated between the lidar returns, over a copy of an image."""
    depth, result = interpolated(sample.depth(), sample.camera), image.copy()
    known = depth > 0
    result[known] = image[known] * (1 - opacity) + overlays.by_distance(depth[known]) * opacity
    return result
