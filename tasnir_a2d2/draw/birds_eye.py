"""Bird's-eye views: the points and boxes around the car, and the lidar map of a whole drive."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from devkit.arrays import Floats, UInt8s
from devkit.drive.ego_motion import WITH_GPS
from devkit.geometry.box import Box
from devkit.geometry.cloud import PointCloud
from devkit.geometry.transform import require_frame
from tasnir_a2d2.draw import canvas
from tasnir_a2d2.draw.overlays import BoxColors, by_height, dots, edge_colors

if TYPE_CHECKING:
    from devkit.core.drive import Drive
    from devkit.mapping.builder import Map

EGO = np.array([(-1, 1), (3.3, 1), (4, 0), (3.3, -1), (-1, -1), (-1, 1)], np.float64)
"""The car's outline, as (x, y) in metres in the vehicle frame."""
_RING = (52, 57, 70)
_MAP_SIZE, _MAX_MAP_POINTS, _MARGIN_M = (1400, 1050), 2_000_000, 30.0
_TRACK, _FROM_BUS, _GPS = (255, 255, 255), (255, 69, 58), (255, 100, 255)


@dataclass(frozen=True)
class GroundView:
    """A mapping from the ground plane, in metres, to pixels. x points right and y points up."""

    width: int
    height: int
    center: tuple[float, float]
    pixels_per_metre: float

    @classmethod
    def around(cls, xy: Floats, width: int, height: int) -> Self:
        """Choose the centre and scale so that (N, 2) points fit into an image of this size."""
        low, high = xy.min(axis=0), xy.max(axis=0)
        x, y = (low + high) / 2
        return cls(width, height, (x, y), float(0.92 * min((width, height) / (high - low))))

    def pixels(self, points: Floats) -> Floats:
        """Convert the x and y of points, in metres, to (..., 2) pixel coordinates."""
        offsets = (points[..., :2] - self.center) * self.pixels_per_metre
        return np.asarray(offsets * (1, -1) + (self.width / 2, self.height / 2))

    def draw_range_rings(self, image: UInt8s) -> None:
        """Draw circles around the origin in place, each with its radius in metres."""
        step = next((m for m in (2, 5, 10, 20, 50) if m * self.pixels_per_metre > 70), 100)
        angles = np.linspace(0, 2 * np.pi, 181)
        circle = np.column_stack([np.cos(angles), np.sin(angles)])
        for metres in range(step, 16 * step, step):
            canvas.lines(image, [self.pixels(circle * metres)], _RING)
            for u, _ in self.pixels(np.array([(metres, 0), (-metres, 0)])):
                if 0 < u < self.width - 45:
                    canvas.write(image, f"{metres} m", u + 3, self.height - 22, 13, canvas.FAINT)


def birds_eye(
    cloud: PointCloud | None,
    boxes: Iterable[Box] = (),
    colors: UInt8s | None = None,
    *,
    box_colors: BoxColors | None = None,
    size: tuple[int, int] = (960, 604),
    range_m: float | None = None,
) -> UInt8s:
    """Draw a point cloud and 3D boxes from above, with the car heading to the right.

    Args:
        cloud: N points in the `vehicle` frame, in metres, or None to draw only the boxes.
        boxes: Boxes in the `vehicle` frame.
        colors: (N, 3) uint8 RGB for the points. By default they are coloured by height.
        box_colors: One RGB colour for all boxes, or one for each. The default is white, with a
            yellow front.
        size: The width and height of the image, in pixels.
        range_m: How far the view reaches ahead and behind, in metres. By default it fits the data.

    Returns:
        (H, W, 3) uint8 RGB.

    Raises:
        RequestError: The cloud or a box is not in the `vehicle` frame, or the colours do not fit.
    """
    boxes = list(boxes)
    for frame in [box.frame for box in boxes] + ([] if cloud is None else [cloud.frame]):
        require_frame(frame, "vehicle")
    if range_m:
        ground = GroundView(*size, (0, 0), size[0] / 2 / range_m)
    else:
        ground = GroundView.around(_points_to_fit(cloud, boxes), *size)
    image = canvas.blank(*size)
    ground.draw_range_rings(image)
    if cloud is not None:
        order = np.argsort(cloud.xyz[:, 2], kind="stable")
        colors = by_height(cloud.xyz[:, 2]) if colors is None else colors
        dots(image, ground.pixels(cloud.xyz[order]), colors[order], float(len(cloud) < 40_000))
    for box, (color, front) in zip(boxes, edge_colors(box_colors, len(boxes)), strict=True):
        footprint = ground.pixels(box.corners[[0, 1, 2, 3, 0]])
        canvas.lines(image, [footprint], color)
        canvas.lines(image, [footprint[1:3]], front, 2 + (front == color))
    canvas.lines(image, [ground.pixels(EGO)], canvas.INK, 2)
    return image


def _points_to_fit(cloud: PointCloud | None, boxes: list[Box]) -> Floats:
    """List the (x, y) that must be in view: the car, all boxes and the cloud without outliers."""
    points = [EGO * 2, *(box.corners[:, :2] for box in boxes)]
    if cloud:
        points.append(np.quantile(cloud.xyz[:, :2], [0.02, 0.98], axis=0))
    return np.vstack(points)


def map_image(result: "Map", drive: "Drive") -> UInt8s:
    """Draw a lidar map with its trajectory from above. The world's x points right and its y up."""
    positions, fixes = result.trajectory.positions[:, :2], _gps_fixes(result, drive)
    ground = GroundView.around(
        np.vstack([positions - _MARGIN_M, positions + _MARGIN_M]), *_MAP_SIZE
    )
    image = canvas.blank(*_MAP_SIZE)
    _draw_map_points(image, ground, result)
    canvas.lines(image, [path := ground.pixels(positions)], _TRACK, 2)
    dots(image, path[result.free > 0], _FROM_BUS, 2.5)
    dots(image, ground.pixels(fixes), _GPS, 2)
    canvas.write(image, "start", path[0, 0] + 8, path[0, 1] + 8, 15, background=canvas.BACKGROUND)
    _draw_scale_bar(image, ground)
    entries = [("lidar odometry", _TRACK), ("partly from the bus", _FROM_BUS), ("GPS", _GPS)]
    title = f"{drive.scene} from above" + ", north up" * bool(len(fixes))
    legend = canvas.legend(entries if len(fixes) else entries[:2], _MAP_SIZE[0])
    return canvas.page([canvas.heading(title, _MAP_SIZE[0]), image, legend])


def _gps_fixes(result: "Map", drive: "Drive") -> Floats:
    """Return the (N, 2) east and north, in metres, of the GPS fixes during the trajectory."""
    if drive.poses().method != WITH_GPS:  # the map's axes are then not east and north
        return np.empty((0, 2))
    track = drive.gps()
    return np.asarray(track.east_north()[result.trajectory.covers(track.timestamps_us)])


def _draw_map_points(image: UInt8s, ground: GroundView, result: "Map") -> None:
    """Draw a map's points in place, in the cameras' colours or, without those, by height."""
    shown = np.flatnonzero(result.seen) if result.seen.any() else np.arange(len(result.xyz))
    shown = shown[:: len(shown) // _MAX_MAP_POINTS + 1]
    shown = shown[result.xyz[shown, 2].argsort()]
    xyz, colors = result.xyz[shown].astype(np.float64), result.rgb[shown]
    if not result.seen.any():
        colors = by_height(_heights_above_road(xyz, result.trajectory.positions))
    dots(image, ground.pixels(xyz), colors, min(0.16 * ground.pixels_per_metre, 2))


def _heights_above_road(xyz: Floats, positions: Floats) -> Floats:
    """Measure each height from the nearest pose, since a hill would use up all the colours."""
    # Importing `ta.draw` must not load the mapping code and its extra.
    from devkit.mapping.icp import Surface
    from devkit.mapping.voxels import voxel_keys

    squares = np.unique_all(voxel_keys(level := xyz * (1, 1, 0), 2.0))
    nearest, _ = Surface(positions * (1, 1, 0)).nearest(level[squares.indices], 1)
    return np.asarray(xyz[:, 2] - positions[nearest[squares.inverse_indices, 0], 2])


def _draw_scale_bar(image: UInt8s, ground: GroundView) -> None:
    metres = 10 ** int(np.log10(400 / ground.pixels_per_metre))
    left, bottom = 20, ground.height - 20
    bar = np.array([(left, bottom), (left + metres * ground.pixels_per_metre, bottom)])
    canvas.lines(image, [bar], canvas.INK, 2)
    canvas.write(image, f"{metres:,} m", left, bottom - 28, 15, background=canvas.BACKGROUND)
