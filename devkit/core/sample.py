"""One frame of any data set, and everything that is derived from its files."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from devkit.arrays import Array, Bools, Floats32, UInt8s, UInt16s
from devkit.core import vegetation
from devkit.core.catalog import modality_names
from devkit.core.simple_sources import ArraySource
from devkit.core.source import ALL_ROWS, Discrepancy
from devkit.core.taxonomy import IGNORE, Classes
from devkit.core.view import View, Viewable
from devkit.drive.times import NO_TIME
from devkit.errors import MissingError, RequestError, reading
from devkit.formats.images import Size, as_rgb
from devkit.geometry.box import Box, all_seen_by
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.depth import depth_map, hidden_points, project_visible
from devkit.geometry.transform import Transform, require_frame
from devkit.geometry.warp import Warp
from devkit.geometry.window import Window

if TYPE_CHECKING:
    from devkit.core.drive import Drive


@dataclass(frozen=True, eq=False, repr=False)
class Sample(Viewable):
    """One frame. Each method reads its files on demand, and returns arrays that you may change.

    The image, NIR, label, instances, depth, 2D boxes and `camera` all describe the same pixels.
    Every method that reads a file raises `DataError` if that file is damaged.
    """

    row: int
    _find_drive: "Callable[[Sample], Drive] | None" = None
    """The dataset supplies this, since a drive is made of a dataset."""
    _decoded: dict[str, Any] | None = field(default=None, kw_only=True)

    @classmethod
    def from_arrays(
        cls,
        image: ArrayLike,
        nir: ArrayLike | None = None,
        label: ArrayLike | None = None,
        taxonomy: Classes | None = None,
    ) -> Self:
        """Make a sample from arrays in memory, which are copied.

        Args:
            image: (H, W, 3) RGB or (H, W) grey, as uint8 or uint16 at full scale.
            nir: Near infrared with the same field of view, as uint8 or uint16. It may have another
                resolution than (H, W).
            label: (H, W) integer class ids, with 255 for ignore.
            taxonomy: The label's classes: their names in id order, a built-in name, a TOML file
                or a `Taxonomy`.

        Returns:
            A sample with the key `all/0`. It has no camera.

        Raises:
            RequestError: An array has a wrong shape or type, or the label has an unknown id or no
                taxonomy.
        """
        return cls(ArraySource(image, nir, label, taxonomy), View(), 0)

    def __repr__(self) -> str:
        return f"<Sample {self.key}: {', '.join(self.modalities)}>"

    @property
    def key(self) -> str:
        """The frame's name: `scene/camera/number`, or `split/id` in a folder of images."""
        return self.source.catalog.key(self.row)

    @property
    def scene(self) -> str | None:
        """The name of the scene, or None in a folder of images."""
        return self.source.catalog.group(self.row).scene

    @property
    def camera_name(self) -> str | None:
        """The name of the camera. Unlike `camera`, it needs no calibration."""
        return self.source.catalog.group(self.row).camera

    @property
    def frame_number(self) -> int | None:
        """The number at the end of the key, or None in a folder of images."""
        return int(self.source.catalog.ids[self.row]) if self.scene else None

    @property
    def timestamp_us(self) -> int | None:
        """The time of the image in microseconds, or None if the data does not give it."""
        time = int(self.source.timestamps_us(np.array([self.row]))[0])
        return None if time == NO_TIME else time

    def required_time_us(self) -> int:
        """Get `timestamp_us`, for code that cannot work without it.

        Returns:
            The time of the image in microseconds.

        Raises:
            MissingError: The frame has no time.
        """
        if (time := self.timestamp_us) is None:
            file = self.source.conventions.time_file
            raise MissingError(f"{self.key} has no time, since its {file} is absent.")
        return time

    @property
    def modalities(self) -> tuple[str, ...]:
        """Those of `image`, `nir`, `label`, `instances`, `lidar`, `boxes` and `bus` that exist."""
        return modality_names(int(self.source.catalog.modalities[self.row]))

    @property
    def in_drive(self) -> bool:
        """Whether the frame is part of a continuous recording."""
        return (scene := self.scene) is not None and self.source.is_drive(scene)

    @property
    def size(self) -> Size:
        """The width and height of the sample's images, in pixels."""
        window = self._window()
        return window.width, window.height

    @property
    def stored_size(self) -> Size:
        """The width and height before any crop or resize, in pixels."""
        return self.source.size(self.row)

    @property
    def camera(self) -> Camera:
        """The camera of the sample's pixels. It raises `MissingError` without a calibration."""
        stored = self.source.camera(self.row)
        return (stored.undistorted() if self.view.undistort else stored).through(self._window())

    def image(self) -> Array:
        """Read the colour image.

        Returns:
            (H, W, 3) RGB, as uint8, or as uint16 if the file has more than 8 bits.

        Raises:
            MissingError: The frame has no image.
        """
        band, warp = self._warp().band()
        return as_rgb(warp.bilinear(self._stored("image", band)))

    def nir(self) -> Array:
        """Read the near-infrared image, in the pixels of the colour image.

        Returns:
            (H, W) uint8 or uint16, with 0 outside `nir_mask()`.

        Raises:
            MissingError: The frame has no NIR.
        """
        stored = self._stored("nir")
        full_size = Window(*stored.shape[::-1]).resized(*self.stored_size)
        return self._warp().bilinear(Warp(full_size).bilinear(stored))

    def nir_mask(self) -> Bools:
        """Find the pixels that the NIR camera covers.

        Returns:
            An (H, W) mask of the pixels that have a NIR value.

        Raises:
            MissingError: The frame has no NIR.
        """
        self._require("nir")
        if (mask := self.source.nir_mask(self.row)) is None:
            return np.ones(self.size[::-1], bool)
        # A pixel that is interpolated with one from outside is darker than it should be.
        return np.asarray(self._warp().bilinear(mask * np.uint8(255)) == 255)

    def ndvi(self) -> Floats32:
        """Compute the normalised difference vegetation index.

        Returns:
            (H, W) values in -1..1, with NaN outside `nir_mask()`.

        Raises:
            MissingError: The frame has no image or no NIR.
        """
        return vegetation.ndvi(self.image(), self.nir(), self.nir_mask())

    def evi(self) -> Floats32:
        """Compute the enhanced vegetation index, as the TAS-NIR paper defines it.

        Returns:
            (H, W) values in -1/3..2, with NaN outside `nir_mask()`.

        Raises:
            MissingError: The frame has no image or no NIR.
        """
        return vegetation.evi(self.image(), self.nir(), self.nir_mask())

    def label(self) -> UInt8s:
        """Read the semantic label.

        Returns:
            (H, W) indices into `taxonomy.names`, with 255 for ignore.

        Raises:
            MissingError: The frame has no label.
        """
        band, warp = self._warp().band()
        return self.view.relabel(warp.nearest(self._stored("label", band), IGNORE))

    def instances(self, *, derived: bool = False) -> UInt16s:
        """Read the instance mask.

        Args:
            derived: Derive the instances from the label's sub-colours, which needs no instance
                file. The index 0 then marks a crowd region of its class.

        Returns:
            (H, W) `class << 10 | index` in the pixels of objects, and 0 elsewhere.

        Raises:
            MissingError: The frame has no instance file or, with `derived`, no suitable label.
        """
        if not derived:
            stored = self._stored("instances")
        elif (kept := self.source.derived_instances(self.row)) is not None:
            stored = kept
        elif derive := self.source.derive_instances:
            stored = derive(self._stored("label"), self.stored_taxonomy)
        else:
            raise MissingError(f"Instances cannot be derived from the labels of {self.roots[0]}.")
        return self._warp().nearest(stored, 0)

    def lidar(self, frame: str | None = None) -> PointCloud:
        """Read the lidar points that belong to this image.

        Args:
            frame: A coordinate frame of the rig, or `world`. The default is `camera/<name>`.

        Returns:
            The points, in metres. Crops and resizes do not change them.

        Raises:
            MissingError: The frame has no lidar, or lacks what `transform_into` needs.
            RequestError: The coordinate frame is unknown.
        """
        self._require("lidar")
        kept = {} if self._decoded is None else self._decoded
        with reading(f"The lidar of {self.key}"):  # a reader from outside may raise anything
            if "lidar" not in kept:
                kept["lidar"] = self.source.lidar(self.row)
            cloud: PointCloud = kept["lidar"]
            require_frame(cloud.frame, f"camera/{self.camera_name}")
            if "reflectance" not in cloud.missing and cloud.reflectance.dtype != np.uint8:
                raise RequestError(f"its reflectance is {cloud.reflectance.dtype}, not uint8")
        if frame and frame != cloud.frame:
            return cloud.transformed(self.transform_into(frame))
        return cloud

    def visible(self) -> Bools:
        """Find the points of `lidar()` that the camera really sees.

        Returns:
            An (N,) mask of the points that lie in this sample's pixels and that nothing hides.

        Raises:
            MissingError: The frame has no lidar or no calibration.
        """
        return project_visible(self.camera, self.lidar(), self.rig).visible

    def point_labels(self, *, keep_hidden: bool = False) -> UInt8s:
        """Give each point of `lidar()` the class of its pixel in the stored label.

        Args:
            keep_hidden: Give a hidden point the class of what hides it, as a plain projection does.

        Returns:
            (N,) class ids. A point that is hidden, or lies outside the stored label, has 255.

        Raises:
            MissingError: The frame has no label, no lidar or no calibration.
        """
        self._require("label", "lidar")
        cloud = self.lidar()
        if (ids := self.source.point_labels(self.row)) is None:
            projection = self.source.camera(self.row).project(cloud)
            ids = np.full(len(cloud), IGNORE, np.uint8)
            ids[projection.visible] = self._stored("label")[projection.pixels()]
        if not keep_hidden:
            ids[hidden_points(cloud, self.rig)] = IGNORE
        return self.view.relabel(ids)

    def depth(self, *, keep_hidden: bool = False) -> Floats32:
        """Project the visible points into a sparse depth map.

        Args:
            keep_hidden: Project the hidden points too.

        Returns:
            (H, W) metres along the optical axis, of the nearest point in each pixel. 0 means none.

        Raises:
            MissingError: The frame has no lidar or no calibration.
        """
        camera, cloud = self.camera, self.lidar()
        return depth_map(camera, project_visible(camera, cloud, self.rig, keep_hidden))

    def boxes(self, frame: str | None = None) -> list[Box]:
        """Read the 3D boxes.

        Args:
            frame: A coordinate frame of the rig, or `world`. The default is `camera/<name>`.

        Returns:
            The boxes, in metres, each with its `box2d` in this sample's pixels.

        Raises:
            MissingError: The frame has no boxes or no calibration.
            RequestError: The coordinate frame is unknown.
        """
        boxes = all_seen_by(self.stored_boxes(), camera := self.camera)
        if frame and frame != camera.frame:
            return list(map(self.transform_into(frame).apply, boxes))
        return boxes

    def stored_boxes(self) -> list[Box]:
        """Read the 3D boxes without projecting them, which needs no calibration.

        Returns:
            The boxes in `camera/<name>`, in metres. Their `box2d` does not follow the view.

        Raises:
            MissingError: The frame has no boxes.
        """
        self._require("boxes")
        with reading(f"The boxes of {self.key}"):
            return self.source.boxes(self.row)

    def bus(self) -> dict[str, float]:
        """Interpolate the vehicle's signals at the time of the image.

        Returns:
            Each signal's value, signed and in SI units, or NaN where it is unknown.

        Raises:
            MissingError: The frame has no bus file or no time.
        """
        self._require("bus")
        return self.drive().bus.at(self.required_time_us())

    def transform_into(self, frame: str) -> Transform:
        """Find the transform from this sample's `camera/<name>` into another coordinate frame.

        Args:
            frame: A frame of the rig, or `world` for that of the drive's poses.

        Returns:
            The transform, at the time of the image.

        Raises:
            MissingError: The calibration is absent or, for `world`, the pose is unknown.
            RequestError: The coordinate frame is unknown.
        """
        if frame == "world":
            return self.drive().poses().at(self.required_time_us()) @ self.transform_into("vehicle")
        return self.rig.transform(target=frame, source=f"camera/{self.camera_name}")

    def drive(self) -> "Drive":
        """Open the scene that this frame belongs to.

        Returns:
            The whole scene in this sample's view, including the frames that were not selected.

        Raises:
            MissingError: The frame belongs to no scene.
        """
        if self.scene is None or self._find_drive is None:
            raise MissingError(f"{self.key} does not belong to a scene.")
        return self._find_drive(self)

    def encoded(self, modality: str = "image") -> bytes | None:
        """Get an image as a file, without decoding it.

        Args:
            modality: `image` or `nir`.

        Returns:
            The bytes of an image file, or None if the view changes the pixels or there is no file.

        Raises:
            MissingError: The frame lacks this modality.
        """
        self._require(modality)
        return self.source.encoded(self.row, modality) if self.is_as_stored else None

    @property
    def is_as_stored(self) -> bool:
        """Whether the view leaves the pixels as they are."""
        return self._warp() == Warp(Window(*self.stored_size))

    @property
    def is_packed(self) -> bool:
        """Whether the frame is read from a pack."""
        return self.source.is_packed(self.row)

    @property
    def parts(self) -> tuple[str, ...]:
        """The `modalities`, and `info` if the frame has the metadata that gives its time."""
        return self.source.parts(self.row)

    def cached(self) -> Self:
        """Keep the decoded images and points in memory, for code that reads them several times.

        Returns:
            The same sample. The arrays that it gives may share memory, so do not change them.
        """
        return replace(self, _decoded={})

    def audit(self, cloud: PointCloud | None, boxes: list[Box]) -> list[Discrepancy]:
        """Compare the points and boxes with the redundant values in their files, as `check` does.

        Args:
            cloud: The result of `lidar()`, or None to leave the points out.
            boxes: The result of `stored_boxes()`.

        Returns:
            The contradictions, each with a `kind` and a `message`.
        """
        return self.source.audit(self.row, cloud, boxes)

    def _window(self) -> Window:
        return self.view.window(*self.stored_size)

    def _warp(self) -> Warp:
        camera = self.source.camera(self.row) if self.view.undistort else None
        return Warp(self._window(), camera if camera and camera.model != "pinhole" else None)

    def _stored(self, modality: str, band: slice = ALL_ROWS) -> Array:
        self._require(modality)
        if self._decoded is None:
            return self.source.pixels(self.row, modality, band)
        if modality not in self._decoded:  # all rows, since point labels reach beyond a crop
            self._decoded[modality] = self.source.pixels(self.row, modality)
        pixels: Array = self._decoded[modality]
        return pixels[band]

    def _require(self, *modalities: str) -> None:
        for modality in modalities:
            if modality not in self.modalities:
                hint = " instances(derived=True) uses the label." * (modality == "instances")
                raise MissingError(
                    f"{self.key} has no {modality}, only: {', '.join(self.modalities) or 'a time'}."
                    f" ds.select(has={modality!r}) keeps the frames that do.{hint}"
                )
