"""The text on a frame's page: its classes, boxes and bus values, and the values of one pixel."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from devkit.arrays import Array
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE
from devkit.errors import Error, RequestError
from tasnir_a2d2.browser.layers import instance_ids, layers_of
from tasnir_a2d2.draw.moments import Moment
from tasnir_a2d2.draw.plots import BUS_PLOTS

if TYPE_CHECKING:
    from tasnir_a2d2.browser.scores import FrameScores

T = TypeVar("T")
MAIN_SIGNALS = [(title, *next(iter(signals.items()))) for title, signals in BUS_PLOTS.items()]
"""The title, the name and the factor from SI units of each signal that the page shows first."""
_SIZE_IF_DAMAGED = 640, 400
_NEARBY = 0.006  # a return counts for the pointer within this share of the image's width
_INSTANCE_INDEX = 1023  # the bits of an instance id below its class


def describe(sample: Sample, scores: "FrameScores | None") -> dict[str, Any]:
    """Describe a frame. A part that cannot be read is left out, and its error is in `problems`."""
    has, problems = sample.modalities, list[str]()

    def attempt(read: Callable[[], T]) -> T | None:
        try:
            return read()
        except Error as error:
            problems.append(str(error))
            return None

    size = attempt(lambda: sample.size)
    layers = [layer.name for layer in layers_of(sample, scores)]
    is_spatial = bool({"lidar", "boxes"}.intersection(has))
    if is_spatial and attempt(lambda: sample.camera) is None:
        layers, is_spatial = [n for n in layers if n not in ("lidar", "boxes", "depth")], False
    signals: dict[str, float] = (attempt(sample.bus) if "bus" in has else None) or {}
    facts: dict[str, Any] = {
        "size": size and f"{size[0]} \N{MULTIPLICATION SIGN} {size[1]}",
        "lidar points": attempt(lambda: len(sample.lidar())) if "lidar" in has else None,
    }
    if scores:
        facts = {
            f"score ({scores.figure.title})": attempt(lambda: scores.of(sample)),
            **facts,
        }
    return {
        "key": sample.key,
        "size": size or _SIZE_IF_DAMAGED,
        "layers": layers,
        "colorings": Moment(sample).colorings,
        "from_above": is_spatial,
        "drive": sample.scene if sample.in_drive else None,
        "facts": [(name, value) for name, value in facts.items() if value is not None],
        "classes": ("label" in has and attempt(lambda: _classes(sample))) or [],
        "boxes": ("boxes" in has and attempt(lambda: _boxes(sample))) or [],
        "bus": {
            "main": [(title, signals[n] * by) for title, n, by in MAIN_SIGNALS if n in signals],
            "all": [(name, _signal_text(value)) for name, value in signals.items()],
        },
        "problems": [*dict.fromkeys(problems)],
    }


def _classes(sample: Sample) -> list[dict[str, Any]]:
    """List the classes of a label, the largest first, with their shares as the table has them."""
    counts = np.bincount(sample.label().ravel(), minlength=256)[:IGNORE]
    present = [i for i in np.argsort(-counts, kind="stable").tolist() if counts[i]]
    shares, names, colors = (
        counts / max(counts.sum(), 1),
        sample.taxonomy.names,
        sample.taxonomy.colors,
    )
    return [
        {"id": i, "name": names[i], "color": colors[i], "share": shares.item(i)} for i in present
    ]


def _boxes(sample: Sample) -> list[tuple[str, float]]:
    boxes = [(box.category, math.hypot(*box.center[:2])) for box in sample.stored_boxes()]
    return sorted(boxes, key=lambda box: box[1])


def _signal_text(value: float) -> str:
    return "unknown" if math.isnan(value) else f"{value:.{7 if abs(value) > 1 else 4}g}"


class PixelValues:
    """The decoded images of one frame, from which the values under the pointer are read."""

    def __init__(self, sample: Sample, scores: "FrameScores | None") -> None:
        self._sample, self._scores = sample.cached(), scores

    def at(self, u: int, v: int) -> dict[str, Any]:
        """Return the class of a pixel as `name` and `color`, and a list of its other `values`."""
        width, height = self._sample.size
        if not (0 <= u < width and 0 <= v < height):
            raise RequestError(f"The pixel ({u}, {v}) lies outside {width}x{height}.")
        pixel = {name: image[v, u].tolist() for name, image in self._images.items()}
        values: dict[str, Any] = {name: pixel.get(name) for name in ("NIR", "NDVI")}
        if "RGB" in pixel:
            values = {"RGB": ", ".join(map(str, pixel["RGB"])), **values}
        if "prediction" in pixel:
            values = {"predicted": self._name(pixel["prediction"]), **values}
        if instance := pixel.get("instances"):
            values["instance"] = instance & _INSTANCE_INDEX or "crowd"
        if "depth" in pixel:
            values["depth (m)"] = _nearest_return(self._images["depth"], u, v)
        result: dict[str, Any] = {"values": [(n, x) for n, x in values.items() if x is not None]}
        if (class_id := pixel.get("label")) is not None:
            result["name"] = self._name(class_id)
            result["color"] = self._sample.taxonomy.palette[class_id].tolist()
        return result

    def _name(self, class_id: int) -> str:
        return "no class" if class_id == IGNORE else self._sample.taxonomy.names[class_id]

    @cached_property
    def _images(self) -> dict[str, Array]:
        sample, images = self._sample, {}
        readers: dict[str, Callable[[], Array]] = {
            "RGB": sample.image,
            "label": sample.label,
            "instances": lambda: instance_ids(sample),
            "NIR": sample.nir,
            "NDVI": sample.ndvi,
            "depth": sample.depth,
        }
        if self._scores and self._scores.has_masks:
            readers["prediction"] = partial(self._scores.mask, sample)
        for name, read in readers.items():
            with suppress(Error):  # the frame lacks it, or the page already shows the damage
                images[name] = read()
        return images


def _nearest_return(depth: Array, u: int, v: int) -> float | None:
    """Return the depth of the lidar return that is closest to a pixel, if one is close."""
    reach = max(2, round(_NEARBY * depth.shape[1]))
    top, left = max(v - reach, 0), max(u - reach, 0)
    rows, columns = np.nonzero(window := depth[top : v + reach + 1, left : u + reach + 1])
    if not len(rows):
        return None
    nearest = np.hypot(rows + top - v, columns + left - u).argmin()
    return float(window[rows[nearest], columns[nearest]])
