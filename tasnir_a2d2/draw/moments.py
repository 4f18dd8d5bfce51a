"""What a viewer steps through: a sample, or a drive at one time."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from devkit.arrays import UInt8s
from devkit.catalog import modality_bits
from devkit.dataset import Dataset
from devkit.errors import MissingError, if_present
from devkit.geometry.box import Box
from devkit.geometry.cloud import PointCloud
from devkit.sample import Sample
from devkit.source import NO_TIME
from tasnir_a2d2.draw.colors import UNKNOWN, point_colors

if TYPE_CHECKING:
    from devkit.drive import Drive

STEP_US = 100_000  # one turn of the lidars


@dataclass(frozen=True, eq=False)
class Moment:
    """One sample. Its geometry is in the vehicle frame."""

    sample: Sample

    @property
    def title(self) -> str:
        return self.sample.key

    @cached_property
    def samples(self) -> Mapping[str, Sample]:
        return {self.sample.camera_name or "image": self.sample}

    @cached_property
    def cloud(self) -> PointCloud | None:
        return self.sample.lidar("vehicle") if "lidar" in self.sample.modalities else None

    @cached_property
    def boxes(self) -> list[Box]:
        return self.sample.boxes("vehicle") if "boxes" in self.sample.modalities else []

    @property
    def colorings(self) -> list[str]:
        has = self.sample.modalities
        extra = ["class"] * ("label" in has) + ["image"] * ("image" in has)
        return ["depth", "reflectance", "sensor", *extra]

    def colors(self, by: str) -> UInt8s:
        return point_colors(self.sample.lidar(), by, self.sample)


@dataclass(frozen=True, eq=False)
class DriveMoment:
    """All cameras and the fused sweep at one time, in the vehicle frame."""

    drive: "Drive"
    time_us: int

    @property
    def title(self) -> str:
        return f"{self.drive.scene} at {(self.time_us - self.drive.start_us) / 1e6:.1f} s"

    @cached_property
    def samples(self) -> Mapping[str, Sample]:
        return self.drive.surround(self.time_us)

    @cached_property
    def cloud(self) -> PointCloud | None:
        return if_present(lambda: self.drive.sweep(self.time_us))

    @property
    def boxes(self) -> list[Box]:
        return []

    @property
    def colorings(self) -> list[str]:
        return ["depth", "reflectance", "sensor", "image"]

    def colors(self, by: str) -> UInt8s:
        if self.cloud is None:
            raise MissingError(f"{self.title} has no lidar.")
        if by != "image":
            return point_colors(self.cloud, by)
        rgb, seen = self.drive.colors(self.cloud, self.time_us)
        return np.where(seen[:, None], rgb, np.array(UNKNOWN, np.uint8))


@dataclass(frozen=True)
class Timeline:
    """The moments of a selection: its frames, or a drive at every turn of the lidars."""

    dataset: Dataset
    drive: "Drive | None" = None
    times_us: range = range(0)

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        is_stretch = len(dataset) > 1 and len(dataset.scenes) == 1 and dataset.drives
        return cls.of_drive(dataset) if is_stretch else cls(dataset)

    @classmethod
    def of_drive(cls, dataset: Dataset) -> Self:
        selected = dataset.drive().dataset
        times = selected.source.timestamps_us(selected.rows, lenient=True)
        if not len(times := times[times != NO_TIME]):
            raise MissingError(f"{selected.scenes[0]} has no camera JSON, and so no times.")
        # Files from just outside the selected time complete its first and last moment.
        drive = selected[0].drive()
        if len(selected) > 1:
            drive = drive.dataset.select(camera=selected.cameras).drive()
        return cls(selected, drive, range(times.min(), times.max() + 1, STEP_US))

    @classmethod
    def in_space(cls, dataset: Dataset) -> Self:
        """Only moments with something to show in 3D."""
        bits = dataset.source.catalog.modalities[dataset.rows]
        if not (spatial := dataset[bits & modality_bits(["lidar", "boxes"]) > 0]):
            raise MissingError("No frame has lidar or boxes. Draw a picture instead: -o x.png")
        return cls.of(spatial)

    def __len__(self) -> int:
        return len(self.times_us or self.dataset)

    def __getitem__(self, index: int) -> Moment | DriveMoment:
        if self.drive is None:
            return Moment(self.dataset[index])
        return DriveMoment(self.drive, self.times_us[index])

    def span_us(self) -> tuple[int, int]:
        return self.times_us.start, self.times_us.stop

    def fullest(self) -> int:
        """The first moment with the most to see."""
        if self.drive is None:
            bits = self.dataset.source.catalog.modalities[self.dataset.rows]
            if if_present(lambda: self.dataset.rig) is None:
                bits = bits & np.uint8(modality_bits(["image", "nir", "label", "instances"]))
            return int((2 * np.bitwise_count(bits) + (bits & modality_bits(["image"]))).argmax())
        early = self.times_us[:20]  # cameras start up to 1.1 s apart
        return int(np.argmax([len(self.drive.surround(time)) for time in early]))
