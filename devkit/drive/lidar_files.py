"""A drive's lidar files, read side by side and kept for the next sweep."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from devkit.geometry.cloud import PointCloud
from devkit.source import Source

_KEPT_FILES_A_CAMERA = 13  # a little more than one sweep draws on; 130 MB for all six
_THREADS = min(os.cpu_count() or 1, 8)
_UNNAMED = "unknown_"


def read_clouds(source: Source, rows: Sequence[int]) -> list[PointCloud]:
    """Shared arrays: do not change them."""
    kept: dict[int, PointCloud] = source.remember(("clouds", threading.get_ident()), dict)
    clouds = {row: kept.pop(row) for row in rows if row in kept}
    if unread := [row for row in rows if row not in clouds]:
        with ThreadPoolExecutor(_THREADS) as pool:  # inflating releases the interpreter's lock
            clouds.update(zip(unread, pool.map(source.lidar, unread), strict=True))
    for cloud in clouds.values():  # these tell the returns of overlapping files apart
        cloud.require("timestamp_us", "lidar_clock_us", "sensor_id", purpose="joining lidar files")
    kept.update(clouds)
    room = _KEPT_FILES_A_CAMERA * len({cloud.frame for cloud in kept.values()})
    for row in list(kept)[: -max(room, len(rows))]:
        del kept[row]
    return _all_named([clouds[row] for row in rows])


def _all_named(clouds: list[PointCloud]) -> list[PointCloud]:
    """A file without its JSON numbers the lidars as the other files of its camera do."""
    named = [not cloud.sensor_names[0].startswith(_UNNAMED) for cloud in clouds]
    names = {c.frame: c.sensor_names for c, known in zip(clouds, named, strict=True) if known}
    if not names or all(named):
        return clouds
    return [c if known else _renamed(c, names) for c, known in zip(clouds, named, strict=True)]


def _renamed(cloud: PointCloud, names: dict[str, tuple[str, ...]]) -> PointCloud:
    if len(names.get(cloud.frame, ())) != len(cloud.sensor_names):
        return cloud[:0]  # its returns could not be told from those of the other files
    return cloud.replaced(sensor_names=names[cloud.frame])
