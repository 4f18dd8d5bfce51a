"""Draw predictions over their ground truth, in the image and from above."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from devkit.arrays import Array, UInt8s
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE, Color
from tasnir_a2d2.draw import canvas, overlays
from tasnir_a2d2.draw.birds_eye import birds_eye
from tasnir_a2d2.scoring.depth import DepthOutcome
from tasnir_a2d2.scoring.detection import Detection, decoded_mask
from tasnir_a2d2.scoring.segmentation import ClassOutcome
from tasnir_a2d2.scoring.task import DetectionOutcome

Outcome = ClassOutcome | DepthOutcome | DetectionOutcome[Any]
# Readers who cannot tell red from green can tell these apart.
HIT: Color = (0, 210, 160)
MISS: Color = (255, 200, 0)
FALSE_ALARM: Color = (255, 60, 120)
TRUTH: Color = (255, 255, 255)
IGNORED: Color = (130, 135, 150)
TOO_FAR: Color = (70, 150, 255)
_DIM_POINTS: Color = (95, 105, 130)
_GOOD_DEPTH_RATIO = 1.25
_NAMES_FROM_WIDTH = 480


def legend(outcome: Outcome) -> list[tuple[str, Color]]:
    """List the names and colours that `with_errors` and `errors_from_above` use."""
    if isinstance(outcome, DetectionOutcome):
        kinds = ("hit", HIT), ("its true object", TRUTH), ("miss", MISS)
        return [*kinds, ("false alarm", FALSE_ALARM), ("not scored", IGNORED)]
    if isinstance(outcome, DepthOutcome):
        return [("within 25%", HIT), ("too near", FALSE_ALARM), ("too far", TOO_FAR)]
    scored = [("right", HIT), ("not scored", IGNORED)] if outcome.truth.ndim == 1 else []
    return [("wrong", FALSE_ALARM), *scored]


def colored_objects(outcome: DetectionOutcome[Any]) -> list[tuple[Any, Color]]:
    """Pair each box or detection with its colour, in the order in which they are drawn."""
    kinds = (outcome.ignored, IGNORED), (outcome.found, TRUTH), (outcome.hits, HIT)
    errors = (outcome.misses, MISS), (outcome.false_alarms, FALSE_ALARM)
    return [(item, color) for items, color in (*kinds, *errors) for item in items]


def point_errors(outcome: ClassOutcome) -> UInt8s:
    """Return the (N, 3) colours that show which of a frame's points have the right class."""
    kinds = np.where(outcome.truth == IGNORE, 2, outcome.truth != outcome.predicted)
    return np.asarray(np.array([HIT, FALSE_ALARM, IGNORED], np.uint8)[kinds])


def with_errors(image: UInt8s, outcome: Outcome) -> UInt8s:
    """Draw a prediction's errors on a copy of `outcome.sample`'s RGB image, at any scale."""
    sample = _resized(outcome.sample, image.shape[1::-1])
    if isinstance(outcome, DepthOutcome):
        return _with_depth_errors(image, outcome)
    if isinstance(outcome, DetectionOutcome):
        objects = colored_objects(outcome)
        if not outcome.in_3d:
            return _with_detections(image, objects, outcome.sample)
        result = _dimmed(image, 0.8)
        # Each pass is sorted by depth. The errors come last, and only they get names.
        for kinds in (IGNORED, TRUTH), (HIT,), (MISS, FALSE_ALARM):
            if shown := [(box, color) for box, color in objects if color in kinds]:
                named = MISS in kinds and image.shape[1] >= _NAMES_FROM_WIDTH
                boxes, colors = zip(*shown, strict=True)
                result = overlays.with_boxes(result, sample.camera, boxes, colors, names=named)
        return result
    if outcome.truth.ndim == 1:
        cloud, scored = sample.lidar(), outcome.truth != IGNORE
        colors = point_errors(outcome)[scored]
        return overlays.with_points(_dimmed(image), sample.camera, cloud[scored], colors)
    wrong = _nearest((outcome.truth != outcome.predicted) & (outcome.truth != IGNORE), image)
    return _tinted(_dimmed(image), wrong, FALSE_ALARM, 0.8)


def errors_from_above(outcome: Outcome, size: tuple[int, int]) -> UInt8s | None:
    """Draw a prediction's errors from above, or return None for a task in the image alone."""
    sample = outcome.sample
    if isinstance(outcome, DepthOutcome):
        return None
    if isinstance(outcome, ClassOutcome):
        if outcome.truth.ndim != 1:
            return None
        return birds_eye(sample.lidar("vehicle"), (), point_errors(outcome), size=size)
    if not outcome.in_3d:
        return None
    cloud = sample.lidar("vehicle") if "lidar" in sample.modalities else None
    colors = None if cloud is None else np.full((len(cloud), 3), _DIM_POINTS, np.uint8)
    # A stray prediction that is not scored must not shrink the view.
    objects = [(b, c) for b, c in colored_objects(outcome) if c != IGNORED or b.score is None]
    boxes = [box.transformed(sample.transform_into("vehicle")) for box, _ in objects]
    return birds_eye(cloud, boxes, colors, box_colors=[c for _, c in objects] or None, size=size)


def panels(outcome: Outcome, width: int) -> list[tuple[str, UInt8s]]:
    """Draw the pictures that explain a frame's score, each with a title and of this width."""
    full = outcome.sample.size
    sample = _resized(outcome.sample, size := (width, max(1, round(full[1] * width / full[0]))))
    image, others = overlays.image_or_blank(sample), []
    if isinstance(outcome, DepthOutcome):
        others = [("predicted depth", overlays.by_distance(_nearest(outcome.depth_map, image)))]
    elif isinstance(outcome, ClassOutcome):
        for title, ids in ("label", outcome.truth), ("prediction", outcome.predicted):
            if ids.ndim == 2:
                picture = overlays.with_label(image, _nearest(ids, image), sample.taxonomy)
            else:
                cloud, colors = sample.lidar(), sample.taxonomy.palette[ids]
                shown = outcome.truth != IGNORE
                picture = overlays.with_points(
                    _dimmed(image), sample.camera, cloud[shown], colors[shown]
                )
            others.append((title, picture))
    result = [*others, ("errors", with_errors(image, outcome))]
    above = errors_from_above(outcome, size)
    return result if above is None else [*result, ("errors from above", above)]


def _resized(sample: Sample, size: Sequence[int]) -> Sample:
    return sample if (*size,) == sample.size else sample.resized(width=size[0], height=size[1])


def _nearest(values: Array, image: UInt8s) -> Array:
    """Resize an (H, W) array of any type to the size of an image."""
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(np.intp)
        for old, new in zip(values.shape, image.shape, strict=False)
    )
    return np.ascontiguousarray(values[rows][:, columns])


def _dimmed(image: UInt8s, brightness: float = 0.55) -> UInt8s:
    return np.asarray(cv2.convertScaleAbs(image, alpha=brightness), np.uint8)


def _tinted(image: UInt8s, where: Array, color: Color, opacity: float) -> UInt8s:
    image[where] = image[where] * (1 - opacity) + np.multiply(color, opacity)
    return image


def _with_depth_errors(image: UInt8s, outcome: DepthOutcome) -> UInt8s:
    size, result = outcome.sample.size, _dimmed(image)
    uv = (np.column_stack(np.divmod(outcome.pixels, size[0])[::-1]) + 0.5) / size
    ratio = outcome.predicted / outcome.truth
    kinds = (ratio <= 1 / _GOOD_DEPTH_RATIO) + 2 * (ratio >= _GOOD_DEPTH_RATIO)
    colors = np.array([HIT, FALSE_ALARM, TOO_FAR], np.uint8)[kinds]
    overlays.dots(result, uv * image.shape[1::-1] - 0.5, colors, max(1, image.shape[1] / 600))
    return result


def _with_detections(
    image: UInt8s, objects: list[tuple[Detection, Color]], sample: Sample
) -> UInt8s:
    result, scale = _dimmed(image, 0.8), np.divide(image.shape[1::-1], sample.size)
    width, names = max(1, round(image.shape[1] / 500)), []
    for found, color in objects:
        if found.mask is not None and color != TRUTH:
            _tinted(result, _nearest(decoded_mask(found), image), color, 0.45)
        (left, top), (right, bottom) = np.asarray(found.box).reshape(2, 2) * scale - 0.5
        corners = np.array(
            [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
        )
        canvas.lines(result, [corners], color, 1 if color in (TRUTH, IGNORED) else width)
        if color in (MISS, FALSE_ALARM) and image.shape[1] >= _NAMES_FROM_WIDTH:
            name = f"{found.category}" + ("" if found.score is None else f" {found.score:.2f}")
            names.append((bottom - top, name, left, top, color))
    free = np.ones(image.shape[:2], bool)
    for _, name, left, top, color in sorted(names, reverse=True):  # the largest object first
        u, v = int(max(left, 0)), int(max(top - 18, 0))
        if (area := free[v : v + 17, u : u + 7 * len(name) + 6]).all():
            area[:] = False
            canvas.write(result, name, u, v, 12, color, canvas.BACKGROUND)
    return result
