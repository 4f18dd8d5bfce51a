import os
import shutil

import pytest

import tasnir_a2d2 as ta
from devkit.core.table.frame_table import FrameTable
from tests.support import IMAGE_KEY, edit_json, file_of


def test_only_needed_files_are_read_and_only_once(frames, reads):
    listing = sorted(frames.rglob("*"))
    table = ta.open(frames).table(["share_car", "camera"])
    assert table.columns == ["key", "share_car", "camera"] and reads["label.png"] == 6
    assert not {"camera.png", "lidar.npz", "label3D.json"} & reads.keys()
    reads.clear()
    assert ta.open(frames).table(["share_car", "camera"]).equals(table)
    assert "label.png" not in reads and sorted(frames.rglob("*")) == listing
    cached = FrameTable(ta.open(frames)).cached().columns
    assert "share_sky" in cached and "brightness" not in cached


def test_changed_files_are_read_again(frames, reads):
    data, names = ta.open(frames), ["share_car", "timestamp_us", "brightness"]
    before, (first, second, *_) = data.table(names), data.keys()
    shutil.copyfile(*(file_of(frames, key, "label", ".png") for key in (second, first)))
    for path in frames.rglob(file_of(frames, first, "camera", ".json").name):
        edit_json(path, lambda info: info.update(cam_tstamp=12345))
    reads.clear()
    assert data.select(where="timestamp_us = 12345").keys() == [first]
    after = data.table(names)
    assert reads["label.png"] == 1 and not reads["camera.png"]
    assert after.row(0)[1:3] == (before["share_car"][1], 12345) != before.row(0)[1:3]
    assert after[1:].equals(before[1:]) and ta.open(frames).table(names).equals(after)


def test_a_new_calibration_renews_undistorted_pixels(frames):
    before = ta.open(frames).undistorted().table("share_sky")

    def zoom(calibration):
        for camera in calibration["cameras"].values():
            camera["CamMatrix"][1][1] *= 2

    edit_json(frames / "cams_lidars.json", zoom)
    assert not ta.open(frames).undistorted().table("share_sky").equals(before)


def test_a_stopped_run_resumes(drive_folder, reads):
    def stop(done, total):
        if done >= 16:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        FrameTable(ta.open(drive_folder)[:24], workers=1, progress=stop).compute(["brightness"])
    reads.clear()
    assert not ta.open(drive_folder)[:24].table("brightness")["brightness"].has_nulls()
    assert reads["camera.png"] == 8


def test_workers_give_the_same(drive_folder, cache):
    alone = ta.open(drive_folder)[:20].table(workers=1)
    shutil.rmtree(cache)
    assert ta.open(drive_folder)[:20].table(workers=2).equals(alone)


def test_many_and_damaged_cache_files(drive_folder, cache, reads):
    data = ta.open(drive_folder)[:12]
    points = [data[[n]].table("points")["points"].item() for n in range(12)]
    damaged = min(cache.glob("tables/*/*"))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    for expected in 1, 0:
        reads.clear()
        assert ta.open(drive_folder)[:12].table("points")["points"].to_list() == points
        assert reads["lidar.npz"] == expected and len([*cache.glob("tables/*/*")]) == 2


def test_a_cache_that_cannot_be_written(labelled, cache):
    cache.write_text("a file")
    labelled = labelled.select(has="lidar")
    assert labelled.table("points")["points"].to_list() == [len(s.lidar()) for s in labelled]


def test_a_damaged_frame_is_reported_each_time(frames, caplog):
    whole, label = ta.open(frames).table(), file_of(frames, IMAGE_KEY, "label", ".png")
    content = label.read_bytes()
    label.write_bytes(content[:200])
    for _ in range(2):
        caplog.clear()
        table = (data := ta.open(frames)).table()
        (row,) = table.drop_nulls("error").rows(named=True)
        assert row["key"] == IMAGE_KEY and label.name in row["error"] and label.name in caplog.text
        assert row["share_car"] is None and row["brightness"] > 0
    caplog.clear()
    assert not data.select(where="share_car is null") and IMAGE_KEY in caplog.text
    os.remove(label)  # noqa: PTH107
    assert data.table("share_car")["error"].count() == 1
    label.write_bytes(content)
    assert data.table().equals(whole)


def test_a_damaged_bus_is_reported(frames, caplog):
    for path in frames.rglob("20181107133258_bus_signals.json"):
        path.write_text("{")
    data = ta.open(frames)
    assert IMAGE_KEY not in data.select(where="vehicle_speed > -99") and "bus_sig" in caplog.text
    caplog.clear()
    assert not data.select(key=IMAGE_KEY, where="vehicle_speed > -99") and "bus_sig" in caplog.text
    for path in frames.rglob("*_bus_signals.json"):
        path.write_text("{")
    with pytest.raises(ta.RequestError, match="A bus file is damaged"):
        ta.open(frames).select(where="vehicle_speed > 0")


def test_a_bucket(s3, incomplete, incomplete_folder, files_in, reads):
    s3.put("table-frames", files_in(incomplete_folder))
    names = ["share_car", "points"]
    assert ta.open("s3://table-frames").table(names).equals(incomplete.table(names))
    reads.clear()
    assert len(ta.open("s3://table-frames").select(where="share_sky > 0")) == 4
    assert not reads
