import json
import tarfile

import numpy as np
import pytest

import tasnir_a2d2 as ta
from devkit.drive.clips import find_clips
from tests.devkit.drive.made import SPEED, TURN_RATE, ms, signal


@pytest.fixture(scope="module")
def real_times(real_data):
    """The times of the Gaimersheim drive's front camera, whose frame numbers have no hole."""
    with tarfile.open(real_data / "a2d2-gaimersheim-camera-json.tar.xz", "r|xz") as archive:
        files = (archive.extractfile(member) for member in archive if member.isfile())
        return np.sort([json.load(file)["cam_tstamp"] for file in files])


@pytest.mark.parametrize(("rate", "step"), [(30, 1), (10, 3), (7.5, 4), (0.5, 60)])
def test_the_jitter_of_a_real_clock_loses_no_clip(real_times, rate, step):
    clips = find_clips([real_times], 8, rate)[..., 0]
    np.testing.assert_array_equal(
        clips, np.arange(15_688 - 7 * step)[:, None] + step * np.arange(8)
    )


@pytest.mark.parametrize("share", [0.001, 0.3])
def test_no_clip_spans_a_frame_that_was_dropped_from_a_real_drive(real_times, share):
    kept = np.random.default_rng(0).random(len(real_times)) > share
    kept[5000:5400] = False
    clips = np.flatnonzero(kept)[find_clips([real_times[kept]], 4, 10)[..., 0]]
    whole = [n for n in range(len(kept) - 9) if kept[n : n + 10].all()]
    assert clips.tolist() == [[n, n + 3, n + 6, n + 9] for n in whole]


def test_other_cameras_are_matched_by_time_and_have_no_gap_either():
    first = np.arange(30) * 33_333
    late = np.delete(first[5:] + 4_000, 10)  # it starts at frame 5, and drops frame 15
    clips = find_clips([first, late], 2, 10)
    assert clips[:, 0, 0].tolist() == [*range(5, 12), *range(16, 27)]
    assert (late[clips[..., 1]] - first[clips[..., 0]] == 4_000).all()


def test_a_rate_that_the_frames_cannot_give_names_those_that_they_can():
    with pytest.raises(ta.RequestError, match=r"30 Hz .* 12 Hz.* 15, 10"):
        find_clips([np.arange(30) * 33_334], 2, 12)


def test_the_future_path_of_a_circle_ends_at_a_gap(with_bus):
    times = np.r_[0:3001:10, 4000:6001:10]
    speed, turn = signal(SPEED, times, 0 * times + 36), signal(TURN_RATE, times, 0 * times + 30)
    drive = with_bus({"vehicle_speed": speed, "angular_velocity_omega_z": turn})
    path = drive.future_path(ms([500, 2500, 4500]), [1, 2])
    yaw = np.radians([30, 60])
    circle = np.column_stack([np.sin(yaw), 1 - np.cos(yaw), yaw]) * (*[10 / yaw[0]] * 2, 1)
    assert path[0] == pytest.approx(circle, abs=0.01)
    assert path[2, 0] == pytest.approx(circle[0], abs=0.01)
    assert np.isnan(path[1]).all() and np.isnan(path[2, 1]).all()
