"""One frame, whatever it is stored in."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from devkit.a2d2.instances import derive_instances
from devkit.arrays import Array, Bools, Floats32, UInt8s, UInt16s
from devkit.catalog import modality_names
from devkit.errors import MissingError
from devkit.geometry.box import Box, all_seen_by
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.depth import depth_map
from devkit.geometry.transform import Transform
from devkit.geometry.visibility import hidden_points, project_visible
from devkit.geometry.warp import Warp
from devkit.geometry.window import Window
from devkit.images import Size, as_rgb
from devkit.source import NO_TIME
from devkit.taxonomy import IGNORE
from devkit.view import Viewable
from devkit.visnir import indices

if TYPE_CHECKING:
    from devkit.drive import Drive


@dataclass(frozen=True, eq=False, repr=False)
class Sample(Viewable):
    """A cheap handle: each method reads on demand, and returns arrays that are yours to change.

    Image, NIR, label, instances, depth, 2D boxes and `camera` all describe the same pixels.
    """

    row: int

    def __repr__(self) -> str:
        return f"<Sample {self.key}: {', '.join(self.modalities)}>"

    @property
    def key(self) -> str:
        """`scene/camera/frame` in A2D2, `split/id` in image folders."""
        return self.source.catalog.key(self.row)

    @property
    def scene(self) -> str | None:
        return self.source.catalog.group(self.row).scene

    @property
    def camera_name(self) -> str | None:
        """Known even without the calibration, which `camera` needs."""
        return self.source.catalog.group(self.row).camera

    @property
    def frame_number(self) -> int | None:
        return int(self.source.catalog.ids[self.row]) if self.scene else None

    @property
    def timestamp_us(self) -> int | None:
        time = int(self.source.timestamps_us(np.array([self.row]))[0])
        return None if time == NO_TIME else time

    def required_time_us(self) -> int:
        """`timestamp_us`, for what cannot do without it."""
        if (time := self.timestamp_us) is None:
            raise MissingError(f"{self.key} has no time, since its camera JSON is absent.")
        return time

    @property
    def modalities(self) -> tuple[str, ...]:
        """Which of image, nir, label, instances, lidar, boxes and bus this frame has."""
        return modality_names(int(self.source.catalog.modalities[self.row]))

    @property
    def size(self) -> Size:
        """Width and height."""
        window = self._window()
        return window.width, window.height

    @property
    def camera(self) -> Camera:
        stored = self.source.camera(self.row)
        return (stored.undistorted() if self.view.undistort else stored).through(self._window())

    def image(self) -> Array:
        """(H, W, 3) RGB; uint8, or uint16 where the file has 16 bits."""
        band, warp = self._warp().band()
        return as_rgb(warp.blend(self._stored("image", band)))

    def nir(self) -> Array:
        """(H, W) near infrared in the image's pixels; uint8 or uint16, and 0 outside `nir_mask`."""
        stored = self._stored("nir")
        full_size = Window(*stored.shape[::-1]).resized(*self.source.size(self.row))
        return self._warp().blend(Warp(full_size).blend(stored))

    def nir_mask(self) -> Bools:
        """(H, W) where NIR has a pixel."""
        self._require("nir")
        if (mask := self.source.nir_mask(self.row)) is None:
            return np.ones(self.size[::-1], bool)
        # A pixel that is blended with any from outside is darker than it should be.
        return np.asarray(self._warp().blend(mask * np.uint8(255)) == 255)

    def ndvi(self) -> Floats32:
        """(H, W) in -1..1, NaN where NIR has no pixel."""
        return indices.ndvi(self.image(), self.nir(), self.nir_mask())

    def evi(self) -> Floats32:
        """(H, W) in -1/3..2, as the TAS-NIR paper defines it; NaN where NIR has no pixel."""
        return indices.evi(self.image(), self.nir(), self.nir_mask())

    def label(self) -> UInt8s:
        """(H, W) ids into `taxonomy.names`; 255 is ignore."""
        band, warp = self._warp().band()
        return self.view.relabel(warp.pick(self._stored("label", band), IGNORE))

    def instances(self, *, derived: bool = False) -> UInt16s:
        """(H, W) `class << 10 | index`, and 0 for none.

        With `derived`, they come from the label's sub-colours, and need no instance file.
        """
        if not derived:
            stored = self._stored("instances")
        elif (kept := self.source.derived_instances(self.row)) is not None:
            stored = kept
        else:
            stored = derive_instances(self._stored("label"), self.stored_taxonomy)
        return self._warp().pick(stored, 0)

    def lidar(self, frame: str | None = None) -> PointCloud:
        """The returns in this camera's view; by default in `camera/<name>`, as stored."""
        self._require("lidar")
        cloud = self.source.lidar(self.row)
        return (
            cloud.transformed(self.transform_into(frame))
            if frame and frame != cloud.frame
            else cloud
        )

    def visible(self) -> Bools:
        """Find the points of `lidar()` that the camera really sees.

        Returns:
            An (N,) mask of the points that lie in this sample's pixels and that nothing hides.
        """
        return project_visible(self.camera, self.lidar(), self.source.rig).visible

    def point_labels(self, *, keep_hidden: bool = False) -> UInt8s:
        """Give each point of `lidar()` the class of its pixel in the stored label.

        Args:
            keep_hidden: Give a hidden point the class of what hides it, as a plain projection does.

        Returns:
            (N,) class ids. A point that is hidden, or lies outside the stored label, has 255.
        """
        self._require("label", "lidar")
        cloud = self.lidar()
        if (ids := self.source.point_labels(self.row)) is None:
            projection = self.source.camera(self.row).project(cloud)
            ids = np.full(len(cloud), IGNORE, np.uint8)
            ids[projection.visible] = self._stored("label")[projection.pixels()]
        if not keep_hidden:
            ids[hidden_points(cloud, self.source.rig)] = IGNORE
        return self.view.relabel(ids)

    def depth(self, *, keep_hidden: bool = False) -> Floats32:
        """Project the visible points into a depth map.

        Args:
            keep_hidden: Project the hidden points too.

        Returns:
            (H, W) metres along the optical axis. The nearest return in a pixel wins; 0 is none.
        """
        camera, cloud = self.camera, self.lidar()
        return depth_map(camera, project_visible(camera, cloud, self.source.rig, keep_hidden))

    def boxes(self, frame: str | None = None) -> list[Box]:
        """The 3D boxes; by default in `camera/<name>`, as stored."""
        self._require("boxes")
        camera = self.camera
        boxes = all_seen_by(self.source.boxes(self.row), camera)
        if frame and frame != camera.frame:
            return list(map(self.transform_into(frame).apply, boxes))
        return boxes

    def bus(self) -> dict[str, float]:
        """Each signal at the image's time, signed and in SI units; NaN where it is unknown."""
        self._require("bus")
        return self.drive().bus.at(self.required_time_us())

    def transform_into(self, frame: str) -> Transform:
        """From this sample's `camera/<name>` into a frame of the rig, or a drive's `world`."""
        if frame == "world":
            return self.drive().poses().at(self.required_time_us()) @ self.transform_into("vehicle")
        return self.source.rig.transform(target=frame, source=f"camera/{self.camera_name}")

    def drive(self) -> "Drive":
        """All of this frame's scene, in this view, whatever was selected."""
        from devkit.dataset import Dataset
        from devkit.drive import Drive

        if (scene := self.scene) is None:
            raise MissingError(f"{self.key} is no frame of an A2D2 scene.")
        return Drive(Dataset(self.source, self.view, self.source.catalog.rows_of(scene)))

    def encoded(self, modality: str = "image") -> bytes | None:
        """An image file of `image` or `nir`, if the view leaves the stored pixels as they are."""
        self._require(modality)
        return self.source.encoded(self.row, modality) if self.is_as_stored else None

    @property
    def is_as_stored(self) -> bool:
        """Whether the view leaves the pixels as they are."""
        return self._warp() == Warp(Window(*self.source.size(self.row)))

    def _window(self) -> Window:
        return self.view.window(*self.source.size(self.row))

    def _warp(self) -> Warp:
        camera = self.source.camera(self.row) if self.view.undistort else None
        return Warp(self._window(), camera if camera and camera.model != "pinhole" else None)

    def _stored(self, modality: str, band: slice = slice(None)) -> Array:
        self._require(modality)
        return self.source.pixels(self.row, modality, band)

    def _require(self, *modalities: str) -> None:
        for modality in modalities:
            if modality not in self.modalities:
                hint = " instances(derived=True) uses the label." * (modality == "instances")
                raise MissingError(
                    f"{self.key} has no {modality}, only: {', '.join(self.modalities) or 'a time'}."
                    f" ds.select(has={modality!r}) keeps the frames that do.{hint}"
                )
