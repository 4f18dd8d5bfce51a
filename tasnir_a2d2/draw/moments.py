"""What a viewer steps through: a sample, or a drive at one time.

A drive at one time: the six cameras, their panorama, and the sweep from above.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Self

import cv2
import numpy as np

from devkit.arrays import Array, Floats, UInt8s
from devkit.core.catalog import modality_bits
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.drive.times import NO_TIME
from devkit.errors import MissingError, if_present
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.depth import hidden_points
from devkit.geometry.rig import ROAD_Z, Rig
from tasnir_a2d2.draw import canvas
from tasnir_a2d2.draw.birds_eye import birds_eye
from tasnir_a2d2.draw.overlays import UNKNOWN, backdrop, dots, point_colors, with_points

if TYPE_CHECKING:
    from devkit.core.drive import Drive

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
class Playback:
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
        times = selected.readable_timestamps_us()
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
        if not (spatial := dataset[dataset.has("lidar", "boxes")]):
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
            bits = self.dataset.modality_bits
            if if_present(lambda: self.dataset.rig) is None:
                bits = bits & np.uint8(modality_bits(["image", "nir", "label", "instances"]))
            return int((2 * np.bitwise_count(bits) + (bits & modality_bits(["image"]))).argmax())
        early = self.times_us[:20]  # cameras start up to 1.1 s apart
        return int(np.argmax([len(self.drive.surround(time)) for time in early]))


_MOSAIC = ("front_left", "front_center", "front_right", "side_left", "rear_center", "side_right")
_TILE_WIDTH = 640
_WIDTH = 3 * _TILE_WIDTH + 2 * canvas.GAP
_TOP, _BOTTOM = np.radians(23), np.radians(-26)
_HEIGHT = round(_WIDTH * (_TOP - _BOTTOM) / (2 * np.pi))
_EYE = np.array([0.65, 0, 0.94])  # amid the cameras
_STITCH_M = 15.0  # the cameras sit apart, so seams close at one distance only
_FEATHER = 0.08
Tiles = Mapping[str, tuple[Sample, UInt8s]]


def surround_page(moment: DriveMoment, color: str = "depth", show: str = "surround") -> UInt8s:
    """`show` is `mosaic`, `panorama`, or `surround` for both and the view from above."""
    tiles = {n: tile for n, s in moment.samples.items() if (tile := if_present(partial(_tile, s)))}
    rig = if_present(lambda: moment.drive.dataset.rig)
    cloud = moment.cloud if rig else None
    colors = moment.colors(color) if cloud else None
    parts = [canvas.heading(_caption(moment), _WIDTH)]
    if show in ("surround", "mosaic"):  # alone, it also carries the lidar
        parts.append(_mosaic(tiles, cloud if show == "mosaic" else None, colors))
    if show == "panorama" or (show == "surround" and rig):
        panorama = _panorama(tiles, moment.drive.dataset.rig, cloud, colors)
        parts.append(
            canvas.titled(panorama, f"panorama; lidar by {color}" if cloud else "panorama")
        )
    if show == "surround" and cloud:
        above = birds_eye(cloud, size=(_WIDTH, 520), range_m=70)
        parts.append(
            canvas.titled(above, f"one sweep from above, by height: {len(cloud):,} points")
        )
    return canvas.page(parts)


def _caption(moment: DriveMoment) -> str:
    signals = if_present(lambda: moment.drive.bus.at(moment.time_us)) or {}
    speed, steering = (signals.get(n, np.nan) for n in ("vehicle_speed", "steering_wheel_angle"))
    facts = [f"{speed * 3.6:.0f} km/h"] * bool(np.isfinite(speed))
    facts += [f"steering wheel {np.degrees(steering):+.0f} deg"] * bool(np.isfinite(steering))
    return "     ".join([moment.title, *facts])


def _tile(sample: Sample) -> tuple[Sample, UInt8s]:
    width, height = sample.size
    small = sample.resized(width=_TILE_WIDTH, height=max(1, round(height * _TILE_WIDTH / width)))
    return small, backdrop(small)


def _mosaic(tiles: Tiles, cloud: PointCloud | None, colors: UInt8s | None) -> UInt8s:
    height = max((picture.shape[0] for _, picture in tiles.values()), default=403)
    panels = []
    for name in _MOSAIC:
        if name not in tiles:
            panels.append(canvas.titled(canvas.blank(_TILE_WIDTH, height), f"{name}: no frame"))
            continue
        sample, picture = tiles[name]
        if cloud and colors is not None:
            seen = sample.transform_into("vehicle").inverse().apply(cloud)
            shown = ~hidden_points(seen, sample.rig)
            picture = with_points(picture, sample.camera, seen[shown], colors[shown])
        panels.append(canvas.titled(picture, name))
    return canvas.grid(panels, 3)


def _panorama(tiles: Tiles, rig: Rig, cloud: PointCloud | None, colors: UInt8s | None) -> UInt8s:
    """All around, with straight ahead in the middle."""
    total = np.full((_HEIGHT, _WIDTH, 3), canvas.PANEL, np.float32) * 1e-4
    weights = np.full((_HEIGHT, _WIDTH, 1), 1e-4, np.float32)
    for sample, picture in tiles.values():
        if "image" in sample.modalities:
            mount = rig.transform(target=sample.camera.frame, source="vehicle").matrix.tobytes()
            uv, weight = _stitching(sample.camera, mount)
            total += (
                cv2.remap(picture, uv, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE) * weight
            )
            weights += weight
    panorama = (total / weights).astype(np.uint8)
    if cloud and colors is not None:
        panorama = np.asarray(
            cv2.convertScaleAbs(panorama, alpha=0.7), np.uint8
        )  # under the points
        order = np.argsort(-np.linalg.norm(cloud.xyz - _EYE, axis=1), kind="stable")
        dots(panorama, _panorama_pixels(cloud.xyz[order] - _EYE), colors[order], 0)
    return panorama


def _panorama_pixels(rays: Floats) -> Floats:
    x, y, z = rays.T
    across = 0.5 - np.arctan2(y, x) / (2 * np.pi)
    down = (_TOP - np.arctan2(z, np.hypot(x, y))) / (_TOP - _BOTTOM)
    return np.column_stack([across * _WIDTH - 0.5, down * _HEIGHT - 0.5])


@lru_cache(maxsize=6)
def _stitching(camera: Camera, camera_from_vehicle: bytes) -> tuple[Array, Array]:
    """Where each pixel of the panorama lies in a camera's image, and how much that counts."""
    down, across = (np.mgrid[:_HEIGHT, :_WIDTH] + 0.5) / np.reshape([_HEIGHT, _WIDTH], (2, 1, 1))
    azimuth, elevation = (0.5 - across) * 2 * np.pi, _TOP - down * (_TOP - _BOTTOM)
    rays = np.dstack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)])
    # Below the horizon, what a ray meets first is most likely the road.
    reach = np.minimum(_STITCH_M, (_EYE[2] - ROAD_Z) / np.maximum(-rays[..., 2:], 1e-6))
    matrix = np.frombuffer(camera_from_vehicle).reshape(4, 4)
    uv = camera.project((_EYE + rays * reach) @ matrix[:3, :3].T + matrix[:3, 3]).uv
    uv = np.nan_to_num(uv, nan=-1).reshape(_HEIGHT, _WIDTH, 2).astype(np.float32)
    margin = np.minimum(uv / camera.size, 1 - uv / camera.size).min(axis=2, keepdims=True)
    # The sharpest camera prevails, and each fades towards its edges.
    weight = (margin / _FEATHER).clip(0, 1) ** 2 * (margin + 0.5) ** 8 * camera.matrix[0, 0] ** 4
    return uv, (weight / camera.width**4 * 1e3).astype(np.float32)
