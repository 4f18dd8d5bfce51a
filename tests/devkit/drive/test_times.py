import json
import pickle
import tarfile

import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.support import edit_json, file_of


def test_surround_matches_by_time(any_drive, truth):
    timed = [frame for frame in truth.frames.values() if frame.has_json]
    for time in range(any_drive.start_us - 30_000, any_drive.end_us + 30_000, 9_973):
        ordered = sorted(timed, key=lambda frame: -abs(frame.timestamp_us - time))
        expected = {f.camera: f.key for f in ordered if abs(f.timestamp_us - time) <= 20_000}
        assert {name: s.key for name, s in any_drive.surround(time).items()} == expected


def test_frames_follow_their_times_not_their_numbers(copy_without, drive):
    folder, (first, second, third) = copy_without("*.npz", "*.png"), drive.frames("front_right")[:3]
    late = drive.end_us + 500_000
    edit_json(file_of(folder, first.key, "camera", ".json"), lambda j: j.update(cam_tstamp=late))
    file_of(folder, second.key, "camera", ".json").write_text("{")
    changed = ta.open(folder).drive()
    keys = changed.frames("front_right").keys()
    assert (keys[0], keys[-1], changed.end_us) == (third.key, first.key, late)
    assert "front_right" not in changed.surround(second.timestamp_us)
    assert "a readable JSON for 1 of 30 frames of front_right" in changed.missing


def test_a_drive_keeps_the_selection_and_the_view(drive):
    part = drive.dataset.resized(width=60, height=40).select(camera="side_left", start=0.5).drive()
    part = pickle.loads(pickle.dumps(part))
    assert part.cameras == ("side_left",)
    assert part.start_us >= drive.start_us + 500_000
    assert part.surround(part.end_us)["side_left"].size == (60, 40)
    with pytest.raises(ta.RequestError, match="Available: side_left"):
        part.frames("front_left")


def test_the_bus_needs_no_other_frames_time(drive_folder, monkeypatch):
    dataset, asked = ta.open(drive_folder), []
    read = dataset.source.timestamp_us
    monkeypatch.setattr(dataset.source, "timestamp_us", lambda row: asked.append(row) or read(row))
    dataset[0].bus(), dataset.drive().poses()
    assert asked == [0]


def test_look_ups_on_a_real_drive(real_data, tmp_path):
    with tarfile.open(real_data / "a2d2-gaimersheim-camera-json.tar.xz", "r|xz") as archive:
        files = {
            m.name.rpartition("/")[2]: archive.extractfile(m).read() for m in archive if m.isfile()
        }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    numbers = np.array([int(name[-14:-5]) for name in files])
    times = np.array([json.loads(content)["cam_tstamp"] for content in files.values()])
    drive = ta.open(tmp_path).drive()
    assert (len(times), drive.start_us, drive.end_us) == (15_688, times.min(), times.max())
    for number, time in zip(numbers, times, strict=True):
        assert drive.surround(time + 16_000 * (-1) ** number)["front_center"].frame_number == number
    assert drive.surround(times.max() + 20_001) == drive.surround(times[0] + 2, tolerance=0) == {}
    assert {"bus signals", "the calibration"} <= set(drive.missing)
