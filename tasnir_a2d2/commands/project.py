"""Lidar and images put together: overlays, depth maps and labelled clouds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Unpack, get_args

import numpy as np

from devkit.arrays import Floats32, UInt16s
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.errors import RequestError, unknown
from devkit.formats.images import encode_png
from devkit.formats.ply import encode_ply
from devkit.geometry.cloud import PointCloud
from tasnir_a2d2.draw.overlays import COLORINGS, lidar_overlay, point_colors
from tasnir_a2d2.export.shared import SWEEP_REACH_US, DriveJob
from tasnir_a2d2.jobs import Output, Report, RunOptions, run

Kind = Literal["overlay", "depth", "points"]
_STEPS_PER_METRE = 256
_LONGEST_ACCUMULATION_S = 30


def project(
    dataset: Dataset,
    out: str | Path,
    *,
    kind: Kind = "overlay",
    color: str | None = None,
    frame: str | None = None,
    accumulate: float = 0.0,
    dense: bool = False,
    poses: str | Path | None = None,
    keep_hidden: bool = False,
    **options: Unpack[RunOptions],
) -> Report:
    """Write one file for each frame that has lidar, named after its key.

    Args:
        kind: `overlay` is the points on the image. `depth` is a 16-bit PNG of metres times 256,
            with 0 for none. `points` is a PLY with colours and, where there is a label, classes.
        color: `depth`, `reflectance`, `sensor`, `class` or `image`. By default overlays use
            depth, and points the first of image, class and depth that the frame has.
        frame: Of the `points`; by default `camera/<name>`, as stored.
        accumulate: Seconds of a drive's lidar to gather around each image.
        dense: Interpolate `depth` between the points.
        poses: A TUM file to use instead of the trajectory that the bus gives.
        keep_hidden: Project the points that are hidden from the camera too. They then take the
            class and the colour of what hides them.
    """
    job = Projections(
        poses,
        kind=kind,
        color=color,
        frame=frame,
        accumulate=float(accumulate),
        dense=dense,
        keep_hidden=keep_hidden,
    )
    return run(job, dataset, out, **options)


@dataclass(frozen=True, kw_only=True)
class Projections(DriveJob):
    format = "project"
    revision = 1

    kind: Kind
    color: str | None
    frame: str | None
    accumulate: float
    dense: bool
    keep_hidden: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kind not in get_args(Kind):
            raise RequestError(unknown("kind of projection", self.kind, get_args(Kind)))
        if self.color not in (None, *COLORINGS):
            raise RequestError(unknown("colouring", self.color, COLORINGS))
        if not 0 <= self.accumulate <= _LONGEST_ACCUMULATION_S:
            raise RequestError(f"accumulate is 0 to {_LONGEST_ACCUMULATION_S} seconds.")
        if self.accumulate and self.color == "class":
            raise RequestError("Only drives can be accumulated, and they have no classes.")
        applies = {"color": ("overlay", "points"), "frame": ("points",), "dense": ("depth",)}
        for option, kinds in applies.items():
            if getattr(self, option) and self.kind not in kinds:
                raise RequestError(f"{option} applies to {' and '.join(kinds)}, not {self.kind}.")

    @property
    def needs(self) -> tuple[str, ...]:
        return "lidar", *{"class": ["label"], "image": ["image"]}.get(self.color or "", [])

    @property
    def uses(self) -> tuple[str, ...]:
        pictures = {"overlay": ["image"], "depth": [], "points": ["image", "label"]}[self.kind]
        is_moved = self.accumulate or self.frame == "world"
        return *self.needs, *pictures, "info", *["bus"] * bool(is_moved)

    @property
    def reach_us(self) -> int:
        return int(self.accumulate * 5e5) + SWEEP_REACH_US if self.accumulate else 0

    def prepare(self, dataset: Dataset) -> Dataset:
        usable = super().prepare(dataset)
        frames = "world", *usable.rig.frames  # without the calibration, this fails at once
        if self.frame not in (None, *frames):
            raise RequestError(unknown("frame", self.frame, frames))
        return usable

    def write_frame(self, sample: Sample, index: int, output: Output) -> None:
        if self.kind == "depth":
            output.write(f"{sample.key}.png", encode_png(_quantised(self._depth(sample))))
        elif self.kind == "overlay":
            cloud, color = self._cloud(sample), self.color or "depth"
            picture = lidar_overlay(sample, color, cloud, keep_hidden=self._is_plain_projection)
            output.write(f"{sample.key}.png", encode_png(picture))
        else:
            output.write(f"{sample.key}.ply", self._points(sample))

    @property
    def _is_plain_projection(self) -> bool:
        """An accumulated cloud has lost its hidden points already, and is not tested twice."""
        return self.keep_hidden or bool(self.accumulate)

    def _cloud(self, sample: Sample) -> PointCloud:
        if self.accumulate:
            return self.drive_of(sample).visible_points(
                sample, seconds=self.accumulate, keep_hidden=self.keep_hidden
            )
        return sample.lidar()

    def _depth(self, sample: Sample) -> Floats32:
        if self.accumulate or self.dense:
            return self.drive_of(sample).depth(
                sample, seconds=self.accumulate, dense=self.dense, keep_hidden=self.keep_hidden
            )
        return sample.depth(keep_hidden=self.keep_hidden)

    def _points(self, sample: Sample) -> bytes:
        cloud, has = self._cloud(sample), sample.modalities
        labelled = "label" in has and not self.accumulate
        by = self.color or ("image" if "image" in has else "class" if labelled else "depth")
        colors = point_colors(cloud, by, sample, self._is_plain_projection)
        if self.frame == "world":
            pose = self.drive_of(sample).poses().at(sample.required_time_us())
            cloud = (pose @ sample.transform_into("vehicle")).apply(cloud)
        elif self.frame:
            cloud = sample.transform_into(self.frame).apply(cloud)
        stored, names = cloud.columns(), {"reflectance": "reflectance", "sensor": "sensor_id"}
        columns = {column: stored[name] for column, name in names.items() if name in stored}
        comments = [f"frame {cloud.frame}", *_numbered("sensor", cloud.sensor_names)]
        comments += [f"the source has no {column}" for column in names if column not in columns]
        if labelled:
            columns["label"] = sample.point_labels(keep_hidden=self.keep_hidden)
            comments += _numbered("label", sample.taxonomy.names)
        return encode_ply(cloud.xyz, colors, comments, **columns)


def _numbered(column: str, names: tuple[str, ...]) -> list[str]:
    return [f"{column} {number} {name}" for number, name in enumerate(names)]


def _quantised(depth: Floats32) -> UInt16s:
    """A depth too far for 16 bits becomes none, rather than a wrong one."""
    steps, known = np.zeros(depth.shape, np.uint16), depth > 0
    values = np.rint(depth[known] * _STEPS_PER_METRE)
    steps[known] = np.where(values <= np.iinfo(np.uint16).max, values, 0)
    return steps
