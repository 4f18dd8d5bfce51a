"""All that one frame has, on one page.

A sample for drawings that show the same file in several ways.

Samples and datasets in Jupyter.
"""

from collections.abc import Iterator

import numpy as np

from devkit.arrays import UInt8s
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE
from devkit.errors import MissingError, if_present
from devkit.formats.images import as_8_bits, as_rgb
from tasnir_a2d2.draw import canvas
from tasnir_a2d2.draw.birds_eye import birds_eye
from tasnir_a2d2.draw.overlays import (
    FAR_M,
    NEAR_M,
    backdrop,
    by_vegetation,
    on_scale,
    point_colors,
    with_boxes,
    with_label,
    with_lidar,
)

_SCALES = {"depth": f"depth, {NEAR_M:g} m (red) to {FAR_M:g} m (blue)"}


def sheet(sample: Sample, color: str = "depth", panel_width: int = 960) -> UInt8s:
    """Image, NIR with its indices, labels with a legend, lidar, boxes and a bird's-eye view."""
    has = set(sample.modalities)
    if not has & {"image", "nir", "label", "instances", "lidar", "boxes"}:
        raise MissingError(f"{sample.key} has nothing to draw.")
    sample = sample.cached()
    width, height = sample.size
    scale = panel_width / max(width, height)
    small = sample.resized(width=max(1, round(width * scale)), height=max(1, round(height * scale)))
    image, label = backdrop(small), small.label() if "label" in has else None
    panels = [*_pixel_panels(small, image, label)]
    # Without a calibration the pictures are still worth showing, if there are any.
    is_calibrated = if_present(lambda: sample.camera) is not None
    if has & {"lidar", "boxes"} and (is_calibrated or not panels):
        panels += _geometry_panels(small, image, color)
    body = canvas.grid(
        [canvas.titled(p, title) for title, p in panels], 3 if len(panels) > 4 else 2
    )
    parts = [canvas.heading(sample.key, body.shape[1]), body]
    return canvas.page(parts if label is None else [*parts, _legend(sample, label, body.shape[1])])


def _pixel_panels(
    sample: Sample, image: UInt8s, label: UInt8s | None
) -> Iterator[tuple[str, UInt8s]]:
    has = set(sample.modalities)
    if "image" in has:
        yield "VIS" if "nir" in has else "image", image
    if "nir" in has:
        yield "NIR", as_rgb(as_8_bits(sample.nir()))
    if {"image", "nir"} <= has:
        yield "NDVI, -1 (brown) to 1 (green)", by_vegetation(sample.ndvi(), 1)
        # Nearly all of the EVI lies within a third of 0, though it can reach 2.
        yield "EVI, -1/3 (brown) to 1/3 (green)", by_vegetation(sample.evi(), 1 / 3)
    if label is not None:
        opacity = 0.65 if "image" in has else 1
        yield f"labels ({sample.taxonomy.name})", with_label(image, label, sample.taxonomy, opacity)
    elif "instances" in has:
        ids = sample.instances()
        colors = on_scale(ids * 0.618034 % 1, 0, 1)
        yield "instances", np.where(ids[..., None] > 0, colors, image)


def _geometry_panels(sample: Sample, image: UInt8s, color: str) -> Iterator[tuple[str, UInt8s]]:
    has, titles, cloud, colors = set(sample.modalities), [], None, None
    camera, boxes = sample.camera, sample.boxes() if "boxes" in has else []
    vehicle_from_camera = sample.transform_into("vehicle")
    if "lidar" in has:
        cloud = sample.lidar()
        image = with_lidar(image, sample, cloud, color)
        titles.append(f"lidar by {_SCALES.get(color, color)}")
        colors = point_colors(cloud, "class", sample) if "label" in has else None
        cloud = vehicle_from_camera.apply(cloud)
    if "boxes" in has:
        image = with_boxes(image, camera, boxes)
        titles.append(f"{len(boxes)} boxes")
    yield "; ".join(titles), image
    above = birds_eye(cloud, map(vehicle_from_camera.apply, boxes), colors, size=camera.size)
    by = "" if cloud is None else ", by height" if colors is None else ", by class"
    yield f"from above{by}", above


def _legend(sample: Sample, label: UInt8s, width: int) -> UInt8s:
    counts = np.bincount(label.ravel(), minlength=256)
    taxonomy = sample.taxonomy
    present = [i for i in np.argsort(-counts, kind="stable") if counts[i] and i != IGNORE]
    entries = [(taxonomy.names[i], taxonomy.colors[i]) for i in present]
    return canvas.legend(entries + [("ignored", (0, 0, 0))] * bool(counts[IGNORE]), width)
