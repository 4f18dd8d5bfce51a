"""The moments that the window, a video or a Rerun recording steps through.

A moment is either one sample, or all sensors of a drive at one time. Both kinds give
their geometry in the vehicle frame.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from devkit.arrays import Floats, UInt8s
from devkit.core.catalog import modality_bits
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import Color
from devkit.drive.times import NO_TIME
from devkit.errors import MissingError, if_present
from devkit.geometry.box import EDGES, Box
from devkit.geometry.cloud import PointCloud
from tasnir_a2d2.draw import overlays
from tasnir_a2d2.draw.overlays import UNKNOWN, BoxColors, Legend, point_colors, point_legend
from tasnir_a2d2.draw.sheet import sheet

if TYPE_CHECKING:
    from devkit.core.drive import Drive

STEP_US = 100_000  # one revolution of the lidars
_FRAMES_PER_SECOND = 2  # of frames that are no drive


@dataclass(frozen=True, eq=False)
class Moment:
    """One sample as a step of a playback, with its geometry in the vehicle frame."""

    sample: Sample

    @property
    def title(self) -> str:
        """The sample's key."""
        return self.sample.key

    @property
    def task(self) -> str | None:
        """The task of the moment's prediction. Only a `PredictedMoment` has one."""
        return None

    @cached_property
    def samples(self) -> Mapping[str, Sample]:
        """The one sample, under its camera's name or, without a camera, under `image`."""
        return {self.sample.camera_name or "image": self.sample}

    @cached_property
    def cloud(self) -> PointCloud | None:
        """The lidar points in the vehicle frame, or None if the sample has no lidar."""
        return self.sample.lidar("vehicle") if "lidar" in self.sample.modalities else None

    @cached_property
    def boxes(self) -> list[Box]:
        """The 3D boxes in the vehicle frame. The list is empty if the sample has none."""
        return self.sample.boxes("vehicle") if "boxes" in self.sample.modalities else []

    @property
    def colorings(self) -> list[str]:
        """The names of the point colourings that the sample's modalities allow."""
        has = self.sample.modalities
        extra = ["class"] * ("label" in has) + ["image"] * ("image" in has)
        return ["depth", "reflectance", "sensor", *extra]

    def colors(self, by: str) -> UInt8s:
        """Compute (N, 3) RGB for the points of `cloud`, with one of `colorings`."""
        return point_colors(self.sample.lidar(), by, self.sample)

    @property
    def box_colors(self) -> BoxColors | None:
        """The colours of `boxes`, or None for the default."""
        return None

    @property
    def box_edges(self) -> list[tuple[Floats, Color]]:
        """The edges of the boxes, as groups of (N, 2, 3) line segments with their colour."""
        colors = overlays.edge_colors(self.box_colors, len(self.boxes))
        faces = np.delete(EDGES, overlays.FRONT_EDGES, axis=0), EDGES[overlays.FRONT_EDGES]
        return [
            (box.corners[edges], color)
            for box, pair in zip(self.boxes, colors, strict=True)
            for edges, color in zip(faces, pair, strict=True)
        ]

    @property
    def box_names(self) -> list[tuple[str, Floats, Color]]:
        """The name of each box, with the middle of its top face and its colour."""
        colors = overlays.edge_colors(self.box_colors, len(self.boxes))
        pairs = zip(self.boxes, colors, strict=True)
        return [(overlays.box_name(b), b.corners[4:].mean(axis=0), c) for b, (c, _) in pairs]

    def legend(self, by: str) -> Legend:
        """List what the colours of the points and the boxes mean."""
        entries = point_legend(self.cloud, by, self.sample) if self.cloud else []
        return entries + [("front of a box", overlays.BOX_FRONT)] * bool(self.boxes)

    def annotated(self, image: UInt8s, view: Sample, by: str) -> UInt8s:
        """Draw the boxes on the image of a resized sample and, if `by` is `class`, the label."""
        if by == "class":
            image = overlays.with_label(image, view.label(), view.taxonomy)
        if self.boxes:
            boxes = map(view.transform_into("vehicle").inverse().apply, self.boxes)
            image = overlays.with_boxes(image, view.camera, boxes, self.box_colors, names=False)
        return image

    def page(self, color: str) -> UInt8s:
        """Draw the sample's sheet."""
        return sheet(self.sample, color)


@dataclass(frozen=True, eq=False)
class DriveMoment:
    """All cameras and the fused lidar sweep of a drive at one time, in the vehicle frame."""

    drive: "Drive"
    time_us: int

    @property
    def title(self) -> str:
        """The scene's name, and the seconds since the start of the drive."""
        return f"{self.drive.scene} at {(self.time_us - self.drive.start_us) / 1e6:.1f} s"

    @cached_property
    def samples(self) -> Mapping[str, Sample]:
        """The frame of each camera that has one near this time, by camera name."""
        return self.drive.surround(self.time_us)

    @cached_property
    def cloud(self) -> PointCloud | None:
        """The sweep of all lidars in the vehicle frame, or None if there is none at this time."""
        return if_present(lambda: self.drive.sweep(self.time_us))

    @property
    def colorings(self) -> list[str]:
        """The names of the point colourings that a drive allows."""
        return ["depth", "reflectance", "sensor", "image"]

    def colors(self, by: str) -> UInt8s:
        """Compute (N, 3) RGB for the points of `cloud`, with one of `colorings`."""
        if self.cloud is None:
            raise MissingError(f"{self.title} has no lidar.")
        if by != "image":
            return point_colors(self.cloud, by)
        rgb, seen = self.drive.colors(self.cloud, self.time_us)
        return np.where(seen[:, None], rgb, np.array(UNKNOWN, np.uint8))

    def legend(self, by: str) -> Legend:
        """List what the colours of the points mean."""
        return point_legend(self.cloud, by) if self.cloud else []


def coloring_of(moment: Moment | DriveMoment, wanted: str | None) -> str:
    """Return the wanted colouring if the moment allows it, and else the moment's first."""
    return wanted if wanted and wanted in moment.colorings else moment.colorings[0]


@dataclass(frozen=True)
class Playback:
    """A sequence of moments: the frames of a dataset, or a drive at each lidar revolution."""

    dataset: Dataset
    drive: "Drive | None" = None
    times_us: range = range(0)
    moment_of: Callable[[Sample], Moment] = Moment

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        """Play several frames of one drive as that drive, and any other dataset frame by frame."""
        is_one_drive = len(dataset) > 1 and len(dataset.scenes) == 1 and dataset.drives
        return cls.of_drive(dataset) if is_one_drive else cls(dataset)

    @classmethod
    def of_drive(cls, dataset: Dataset) -> Self:
        """Play the one drive of a dataset, from the time of its first frame to that of its last."""
        selected = dataset.drive().dataset
        times = selected.readable_timestamps_us()
        if not len(times := times[times != NO_TIME]):
            raise MissingError(
                f"{selected.scenes[0]} has no {selected.conventions.time_file}s, and so no times."
            )
        # The first and last moment also need files from just outside the selected time.
        drive = selected[0].drive()
        if len(selected) > 1:
            drive = drive.dataset.select(camera=selected.cameras).drive()
        return cls(selected, drive, range(times.min(), times.max() + 1, STEP_US))

    @classmethod
    def of_3d_frames(cls, dataset: Dataset, moment_of: Callable[[Sample], Moment] = Moment) -> Self:
        """Play only the frames of a dataset that have lidar or boxes."""
        if not (spatial := dataset[dataset.has("lidar", "boxes")]):
            raise MissingError("No frame has lidar or boxes. Draw an image instead: -o x.png")
        return cls.of(spatial) if moment_of is Moment else cls(spatial, moment_of=moment_of)

    def __len__(self) -> int:
        return len(self.times_us or self.dataset)

    def __getitem__(self, index: int) -> Moment | DriveMoment:
        if self.drive is None:
            return self.moment_of(self.dataset[index])
        return DriveMoment(self.drive, self.times_us[index])

    @property
    def rate(self) -> int:
        """The moments per second in a video or the window. A drive plays in real time."""
        return 1_000_000 // STEP_US if self.drive else _FRAMES_PER_SECOND

    def span_us(self) -> tuple[int, int]:
        """Return the start and the end of a drive's playback, in microseconds."""
        return self.times_us.start, self.times_us.stop

    def most_complete(self) -> int:
        """Find the index of the first moment with the most modalities or, in a drive, cameras."""
        if self.drive is None:
            bits = self.dataset.modality_bits
            if if_present(lambda: self.dataset.rig) is None:
                bits = bits & np.uint8(modality_bits(["image", "nir", "label", "instances"]))
            return int((2 * np.bitwise_count(bits) + (bits & modality_bits(["image"]))).argmax())
        early = self.times_us[:20]  # cameras start up to 1.1 s apart
        return int(np.argmax([len(self.drive.surround(time)) for time in early]))
