"""Lidar files written by hand, with other spans and clocks than the synthetic drive has."""

import json
import shutil

import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.devkit.drive.made import SCENE, START, ms

LAG_US = 36_987_654
TIMES = ms(np.arange(-300, 900))
POINTS = np.random.default_rng(0).uniform(5, 30, (len(TIMES), 3))


def write_frames(folder, span_ms):
    """A standing vehicle. Each file has a fifth of its span's returns; gives all that occur."""
    rng, written = np.random.default_rng(1), np.zeros(len(TIMES), bool)
    for number in range(18):
        time, offsets = START + number * 33_333, (TIMES - START - number * 33_333) / 1000
        has = (span_ms[0] <= offsets) & (offsets < span_ms[1]) & (rng.random(len(TIMES)) < 0.2)
        written |= has
        fields = {"timestamp": TIMES - LAG_US, "rectime": TIMES // 1327 * 1327}  # one a packet
        fields |= {"lidar_id": 0 * TIMES, "reflectance": 0 * TIMES}
        arrays = {f"pcloud_attr.{key}": values[has] for key, values in fields.items()}
        name = f"{SCENE.replace('_', '')}_%s_frontcenter_{number:09d}"
        np.savez(folder / (name % "lidar"), pcloud_points=POINTS[has], **arrays)
        (folder / f"{name % 'camera'}.json").write_text(json.dumps({"cam_tstamp": time}))
    return TIMES[written]


@pytest.mark.parametrize("span_ms", [(-124, 77), (-200, 0), (0, 200), (-250, 250)])
def test_no_return_is_lost_whatever_the_files_span(drive_folder, tmp_path, span_ms):
    shutil.copy(drive_folder / "cams_lidars.json", tmp_path)
    expected = write_frames(tmp_path, span_ms)
    standing = ta.Trajectory(TIMES[[0, -1]], np.array([np.eye(4)] * 2))
    drive = ta.open(tmp_path).drive().with_poses(standing)
    sweeps = [drive.sweep(t) for t in range(expected[0], expected[-1] + 50_000, 100_000)]
    for cloud in ta.PointCloud.concatenate(sweeps), drive.accumulate(TIMES[0], TIMES[-1]):
        np.testing.assert_array_equal(np.sort(cloud.lidar_clock_us) + LAG_US, expected)
