"""`ta.project`, which writes lidar overlays, depth maps, labelled clouds or vegetation indices."""

from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Literal, Unpack, get_args

import numpy as np
from typing_extensions import override

from devkit.arrays import Floats32, UInt16s
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.errors import RequestError, unknown
from devkit.formats.images import encode_png
from devkit.formats.ply import encode_ply
from devkit.geometry.cloud import PointCloud
from tasnir_a2d2.draw.overlays import COLORINGS, lidar_overlay, point_colors
from tasnir_a2d2.export.shared import SWEEP_REACH_US, DriveJob
from tasnir_a2d2.jobs import Job, Output, Report, RunOptions, run

Kind = Literal["overlay", "depth", "points", "ndvi", "evi"]
_INDEX_BANDS = {"ndvi": [0], "evi": [0, 2]}  # the colour bands that each index uses beside NIR
_GDAL_NODATA = 42113
_STEPS_PER_METRE = 256
_MAX_ACCUMULATION_S = 30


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
    """Write a lidar projection or a vegetation index of each frame, in a file named after its key.

    The same call resumes a run that was stopped. Frames without lidar, or for an index without
    NIR, are skipped.

    Args:
        dataset: The frames, in the view whose pixels the output should have.
        out: A new or empty folder outside the data set, or the folder of a run to resume.
        kind: `overlay` is a PNG of the points on the image. `depth` is an (H, W) 16-bit PNG of
            metres times 256, with 0 for no depth. `points` is a PLY cloud in metres, with colours
            and, if the frame has a label, classes. `ndvi` and `evi` are (H, W) float32 TIFFs, with
            NaN where NIR is absent or all bands of the index are black. They take none of the
            options from `color` to `keep_hidden`.
        color: What colours the points: `depth`, `reflectance`, `sensor`, `class` or `image`. By
            default overlays use `depth`, and clouds the first of `image`, `class` and `depth` that
            the frame has.
        frame: The coordinate frame of the `points`: one of the rig, or `world`. The default is
            `camera/<name>`.
        accumulate: The seconds of a drive's lidar to gather around each image, from 0 to 30.
        dense: Interpolate the `depth` map between the points.
        poses: A TUM file to use instead of the trajectory that the bus gives.
        keep_hidden: Project the points that are hidden from the camera too. They then take the
            class and the colour of what hides them.
        **options: `limit`, `workers`, `scheduler` and `shard`, as in `convert`.

    Returns:
        The numbers of frames that were written and skipped.

    Raises:
        RequestError: An option is invalid or does not apply to `kind`, or the folder holds other
            output.
        MissingError: There is no calibration, or no frame has the modalities that are needed.
        FramesFailedError: Some frames are damaged. All others are finished first.
    """
    if kind in _INDEX_BANDS:
        of_lidar = {"color": color, "frame": frame, "accumulate": accumulate, "dense": dense}
        for option, value in {**of_lidar, "poses": poses, "keep_hidden": keep_hidden}.items():
            if value:
                raise RequestError(f"{option} applies to lidar, not to {kind}.")
        return run(VegetationIndexJob(kind), dataset, out, **options)
    job = ProjectionJob(
        poses,
        kind=kind,
        color=color,
        frame=frame,
        accumulate=float(accumulate),
        dense=dense,
        keep_hidden=keep_hidden,
    )
    return run(job, dataset, out, **options)


@dataclass(frozen=True)
class VegetationIndexJob(Job):
    """The job that writes the NDVI or the EVI of each frame as a raster."""

    format = "project"
    needs = uses = "image", "nir"
    losses = ("The rasters are in the image's pixels, and have no georeference.",)

    kind: Kind

    @override
    def write_frame(self, sample: Sample, index: int, output: Output) -> None:
        import tifffile

        sample = sample.cached()
        values = sample.ndvi() if self.kind == "ndvi" else sample.evi()
        # The index is 0 / 0 in black pixels, such as the border that undistortion leaves.
        is_black, image = sample.nir() == 0, sample.image()
        for band in _INDEX_BANDS[self.kind]:
            is_black &= image[..., band] == 0
        values[is_black] = np.nan
        content, no_data = BytesIO(), (_GDAL_NODATA, "s", 0, "nan", True)
        tifffile.imwrite(
            content, values, description=self.kind.upper(), metadata=None, extratags=[no_data]
        )
        output.write(f"{sample.key}.tif", content.getvalue())


@dataclass(frozen=True, kw_only=True)
class ProjectionJob(DriveJob):
    """The job that projects lidar for `project`, whose docstring describes the fields."""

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
        if not 0 <= self.accumulate <= _MAX_ACCUMULATION_S:
            raise RequestError(f"accumulate must be 0 to {_MAX_ACCUMULATION_S} seconds.")
        if self.accumulate and self.color == "class":
            raise RequestError("Only drives can be accumulated, and they have no classes.")
        applies = {"color": ("overlay", "points"), "frame": ("points",), "dense": ("depth",)}
        for option, kinds in applies.items():
            if getattr(self, option) and self.kind not in kinds:
                raise RequestError(f"{option} applies to {' and '.join(kinds)}, not {self.kind}.")

    @property
    @override
    def needs(self) -> tuple[str, ...]:
        return "lidar", *{"class": ["label"], "image": ["image"]}.get(self.color or "", [])

    @property
    @override
    def uses(self) -> tuple[str, ...]:
        images = {"overlay": ["image"], "depth": [], "points": ["image", "label"]}[self.kind]
        needs_poses = self.accumulate or self.frame == "world"
        return *self.needs, *images, "info", *["bus"] * bool(needs_poses)

    @property
    @override
    def reach_us(self) -> int:
        return int(self.accumulate * 5e5) + SWEEP_REACH_US if self.accumulate else 0

    @override
    def prepare(self, dataset: Dataset) -> Dataset:
        usable = super().prepare(dataset)
        frames = "world", *usable.rig.frames  # without the calibration, this fails at once
        if self.frame not in (None, *frames):
            raise RequestError(unknown("frame", self.frame, frames))
        return usable

    @override
    def write_frame(self, sample: Sample, index: int, output: Output) -> None:
        if self.kind == "depth":
            output.write(f"{sample.key}.png", encode_png(_quantised_depth(self._depth(sample))))
        elif self.kind == "overlay":
            cloud, color = self._cloud(sample) if self.accumulate else None, self.color or "depth"
            image = lidar_overlay(sample, color, cloud, keep_hidden=self._skips_hidden_test)
            output.write(f"{sample.key}.png", encode_png(image))
        else:
            output.write(f"{sample.key}.ply", self._points(sample))

    @property
    def _skips_hidden_test(self) -> bool:
        """Whether to draw every point. An accumulated cloud has had its hidden ones removed."""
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
        """Encode a frame's coloured and labelled cloud as a PLY file."""
        cloud, has = self._cloud(sample), sample.modalities
        labelled = "label" in has and not self.accumulate
        by = self.color or ("image" if "image" in has else "class" if labelled else "depth")
        colors = point_colors(cloud, by, sample, self._skips_hidden_test)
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
    """Return PLY comments that say what each id of a column means."""
    return [f"{column} {number} {name}" for number, name in enumerate(names)]


def _quantised_depth(depth: Floats32) -> UInt16s:
    """Convert metres to 16-bit steps. A depth that is too large becomes 0, which means unknown."""
    steps, known = np.zeros(depth.shape, np.uint16), depth > 0
    values = np.rint(depth[known] * _STEPS_PER_METRE)
    steps[known] = np.where(values <= np.iinfo(np.uint16).max, values, 0)
    return steps
