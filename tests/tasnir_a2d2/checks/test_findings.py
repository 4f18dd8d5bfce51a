import json
import shutil
import tarfile

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.support import LIDAR_KEY, edit_json, edit_npz, file_of
from tests.tasnir_a2d2.checks.damage import KEY, only_error, repaint, undistorted

DRIVE = "20180810_150607"
FRONT = f"{DRIVE}/front_center"


def summary(folder, kind=None, **selection):
    findings = ta.check(ta.open(folder).select(**selection), workers=1).findings
    return [(f.key, f.kind, f.severity) for f in findings if kind in (None, f.kind)]


def test_clean_data(labelled, drive_folder):
    assert ta.check(labelled).findings == ()
    assert {kind for _, kind, _ in summary(drive_folder)} == {"missing"}  # two camera JSONs


@pytest.mark.parametrize(
    ("kind", "suffix"),
    [
        ("camera", ".png"),
        ("camera", ".json"),
        ("label", ".png"),
        ("instance", ".png"),
        ("lidar", ".npz"),
        ("label3D", ".json"),
    ],
)
def test_cut_off_files(frames, kind, suffix):
    path = file_of(frames, KEY, kind, suffix)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    (finding,) = ta.check(ta.open(frames)).findings
    assert (finding.key, finding.kind, finding.severity) == (KEY, "broken", "error")
    assert path.name in finding.message


@pytest.mark.parametrize(("kind", "suffix"), [("camera", ".png"), ("lidar", ".npz")])
def test_one_flipped_bit(frames, kind, suffix):
    content = bytearray((path := file_of(frames, KEY, kind, suffix)).read_bytes())
    content[len(content) // 8] ^= 1
    path.write_bytes(content)
    assert only_error(frames).kind == "broken"


def test_unknown_colours_and_ids(frames, pairs):
    repaint(file_of(frames, KEY, "label", ".png"), lambda label: undistorted(label, frames))
    assert only_error(frames).kind == "unknown-class"
    repaint(pairs / "train/000000_label.png", lambda ids: cv2.circle(ids, (9, 9), 2, 99))
    assert only_error(pairs, "train/000000").kind == "unknown-class"


def test_broken_shared_files_are_reported_once(frames):
    next(frames.rglob("20181107133258_bus_signals.json")).write_text("[{")
    assert summary(frames) == [("20181107_133258/bus", "broken", "error")]
    (frames / "cams_lidars.json").write_text("{")
    assert summary(frames) == [("calibration", "broken", "error")]


@pytest.mark.parametrize("kind", ["camera", "label", "instance", "lidar"])
def test_missing_partner_is_a_warning(frames, kind):
    file_of(frames, KEY, kind, ".npz" if kind == "lidar" else ".png").unlink()
    assert summary(frames) == [(KEY, "missing", "warning")]


def test_many_missing_files_give_one_warning(drive):
    shutil.rmtree(next(drive.rglob("lidar/cam_front_left")))
    (finding,) = ta.check(ta.open(drive).select(camera="front_left"), workers=1).findings
    count = len(list(drive.rglob("*_camera_frontleft_*.png")))
    assert finding.severity == "warning" and f"no lidar, like {count - 1} more" in finding.message


def test_real_points_against_another_calibration(real_copy):
    def nudge(rig):
        rig["cameras"]["front_center"]["CamMatrix"][0][2] += 5

    edit_json(real_copy / "cams_lidars.json", nudge)
    points, *boxes = ta.check(ta.open(real_copy).select(has="lidar")).errors
    assert points.kind == "calibration" and "8,196 of 8,196 points project 5.0 px" in points.message
    assert len(boxes) == 4 and all("2d_bbox 5." in box.message for box in boxes)


def test_points_of_a_drive_in_the_wrong_frame(drive):
    def move(arrays):
        arrays["pcloud_points"] += [1.7, 0, 0.9]

    edit_npz(file_of(drive, f"{FRONT}/61", "lidar", ".npz"), move)
    assert only_error(drive, f"{FRONT}/61").kind == "calibration"


def test_known_defects_of_clouds_are_no_errors(frames):
    path = file_of(frames, KEY, "lidar", ".npz")
    edit_npz(path, lambda arrays: arrays.pop("row"))
    assert summary(frames) == []
    edit_npz(path, lambda arrays: arrays.update({name: a[:0] for name, a in arrays.items()}))
    assert summary(frames) == [(KEY, "empty", "warning")]


@pytest.mark.parametrize(
    "change",
    [{"axis": [0, 0, 1]}, {"size": [7.46, 3.2, 3.06]}, {"2d_bbox": [638, 1028, 737, 1119]}],
)
def test_real_box_against_its_corners(real_copy, change):
    path = file_of(real_copy, LIDAR_KEY, "label3D", ".json")
    edit_json(path, lambda boxes: boxes["box_0"].update(change))
    error = only_error(real_copy, LIDAR_KEY)
    assert error.kind == "box" and "box_0 (Truck)" in error.message


def test_dropped_frames_are_a_gap_but_unselected_ones_are_not(drive):
    gone = [f"{FRONT}/{number}" for number in (70, 71, 72)]
    assert summary(drive, "clock", camera="front_center", exclude=gone) == []
    for path in drive.rglob("*_frontcenter_00000007[012].*"):
        path.unlink()
    assert summary(drive, "clock", camera="front_center") == [(f"{FRONT}/73", "clock", "warning")]


@pytest.mark.parametrize("jump", [-50_000, -9_000_000, 9_000_000])
def test_time_out_of_order(drive, jump):
    path = file_of(drive, f"{FRONT}/75", "camera", ".json")
    edit_json(path, lambda info: info.update(cam_tstamp=info["cam_tstamp"] + jump))
    assert ta.check(ta.open(drive).select(camera="front_center")).error_keys == [f"{FRONT}/75"]


def test_lidar_on_another_clock(frames):
    path = file_of(frames, KEY, "lidar", ".npz")
    edit_npz(path, lambda arrays: arrays.update(timestamp=arrays["timestamp"] - 37_000_000))
    (finding,) = ta.check(ta.open(frames)).findings
    assert finding.kind == "clock" and "-37.0 s" in finding.message


def test_bus_gaps_and_coverage(drive):
    path, key = next(drive.rglob("*_bus_signals.json")), f"{FRONT}/61"
    bus = json.loads(path.read_text())
    speed = bus["vehicle_speed"]["values"]
    speed.append([speed[-1][0] + 3_000_000, 0])
    path.write_text(json.dumps(bus))
    assert summary(drive, key=key) == [(f"{DRIVE}/bus", "clock", "warning")]
    path.write_text(json.dumps({"vehicle_speed": bus["vehicle_speed"] | {"values": speed[-1:]}}))
    assert summary(drive, key=key) == [(key, "clock", "warning")]


def test_real_drive_has_no_gap(real_data, tmp_path):
    with tarfile.open(real_data / "a2d2-gaimersheim-camera-json.tar.xz") as archive:
        members = sorted(filter(tarfile.TarInfo.isfile, archive), key=lambda member: member.name)
        archive.extractall(tmp_path, sorted(members[:1500], key=lambda m: m.offset), filter="data")
    assert np.ptp(ta.open(tmp_path).timestamps_us) > 45e6
    assert summary(tmp_path, "clock") == []


def test_messages_about_another_data_set_name_no_file_of_a2d2(tmp_path, monkeypatch):
    monkeypatch.setattr("devkit.datasets._registered", [])

    @ta.register
    class Dashcam(ta.FileSource):
        @classmethod
        def open(cls, store, request):
            return cls(store, {"trip/front/0": {"image": "0.png"}})

    cv2.imwrite(tmp_path / "0.png", np.zeros((8, 8, 3), np.uint8))
    assert [finding.message for finding in ta.check(ta.open(tmp_path), workers=1).findings] == [
        "The data has no calibration, so the checks that need one were skipped.",
        "This frame has no metadata file, and so no time.",
    ]
