"""A map from above."""

import numpy as np

from devkit.arrays import Floats, UInt8s
from devkit.drive import Drive
from devkit.errors import if_present
from devkit.mapping.icp import Surface
from devkit.mapping.survey import Map
from devkit.mapping.voxels import voxel_keys
from tasnir_a2d2.draw import canvas
from tasnir_a2d2.draw.birds_eye import Ground
from tasnir_a2d2.draw.colors import by_height
from tasnir_a2d2.draw.overlays import dots

_SIZE, _MOST_POINTS, _MARGIN = (1400, 1050), 2_000_000, 30.0
_TRACK, _FROM_BUS, _GPS = (255, 255, 255), (255, 69, 58), (255, 100, 255)


def map_picture(made: Map, drive: Drive) -> UInt8s:
    """The world's x points right and its y up, so with GPS north is up."""
    positions, fixes = made.trajectory.positions[:, :2], _fixes(made, drive)
    ground = Ground.around(np.vstack([positions - _MARGIN, positions + _MARGIN]), *_SIZE)
    picture = canvas.blank(*_SIZE)
    _draw_points(picture, ground, made)
    canvas.lines(picture, [path := ground.pixels(positions)], _TRACK, 2)
    dots(picture, path[made.free > 0], _FROM_BUS, 2.5)
    dots(picture, ground.pixels(fixes), _GPS, 2)
    canvas.write(picture, "start", path[0, 0] + 8, path[0, 1] + 8, 15, plate=canvas.BACKGROUND)
    _draw_scale(picture, ground)
    entries = [("lidar odometry", _TRACK), ("partly from the bus", _FROM_BUS), ("GPS", _GPS)]
    title = f"{drive.scene} from above" + ", north up" * bool(len(fixes))
    legend = canvas.legend(entries if len(fixes) else entries[:2], _SIZE[0])
    return canvas.page([canvas.heading(title, _SIZE[0]), picture, legend])


def _fixes(made: Map, drive: Drive) -> Floats:
    if (track := if_present(drive.gps)) is None:
        return np.empty((0, 2))
    return np.asarray(track.east_north()[made.trajectory.covers(track.timestamps_us)])


def _draw_points(picture: UInt8s, ground: Ground, made: Map) -> None:
    """Higher ones cover lower ones. Without the cameras' colours, they are coloured by height."""
    shown = np.flatnonzero(made.seen) if made.seen.any() else np.arange(len(made.xyz))
    shown = shown[:: len(shown) // _MOST_POINTS + 1]
    shown = shown[made.xyz[shown, 2].argsort()]
    xyz, colors = made.xyz[shown].astype(np.float64), made.rgb[shown]
    if not made.seen.any():
        colors = by_height(_above_the_road(xyz, made.trajectory.positions))
    dots(picture, ground.pixels(xyz), colors, min(0.16 * ground.pixels_per_metre, 2))


def _above_the_road(xyz: Floats, positions: Floats) -> Floats:
    """Measure each height from the nearest pose, since a hill would use up all the colours."""
    squares = np.unique_all(voxel_keys(level := xyz * (1, 1, 0), 2.0))
    nearest, _ = Surface(positions * (1, 1, 0)).nearest(level[squares.indices], 1)
    return np.asarray(xyz[:, 2] - positions[nearest[squares.inverse_indices, 0], 2])


def _draw_scale(picture: UInt8s, ground: Ground) -> None:
    metres = 10 ** int(np.log10(400 / ground.pixels_per_metre))
    left, bottom = 20, ground.height - 20
    bar = np.array([(left, bottom), (left + metres * ground.pixels_per_metre, bottom)])
    canvas.lines(picture, [bar], canvas.INK, 2)
    canvas.write(picture, f"{metres:,} m", left, bottom - 28, 15, plate=canvas.BACKGROUND)
