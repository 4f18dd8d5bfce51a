"""What every format promises."""

import csv
import re
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from tasnir_a2d2.export import FORMATS
from tasnir_a2d2.jobs import run
from tasnir_a2d2.jobs.manifest import Ledger
from tests.support import ROOT, edit_json, file_of
from tests.tasnir_a2d2.export.outputs import contents, manifest

pytest.importorskip("psutil")
pytest.importorskip("rosbags")

from tests.tasnir_a2d2.export.small_tasks import JOBS


@pytest.fixture(scope="module", params=FORMATS)
def job(request):
    return JOBS[request.param]


@pytest.fixture(scope="module")
def short_drive(tmp_path_factory):
    folder, small = tmp_path_factory.mktemp("short"), {"scale": 0.05, "lidar_density": 0.05}
    ta.synthetic.write_drive(folder, seconds=0.3, cameras=["front_center"], **small)
    return folder


@pytest.fixture(scope="module")
def source_folder(job, request):
    """Labelled frames, or a drive for the format that needs one."""
    return request.getfixturevalue("short_drive" if job.format == "colmap" else "labelled_folder")


@pytest.fixture(scope="module")
def small_source(job, request):
    return request.getfixturevalue("short_drive" if job.format == "colmap" else "small_folder")


@pytest.fixture(scope="module")
def source(source_folder):
    return ta.open(source_folder)


@pytest.fixture(scope="module")
def finished(job, source, tmp_path_factory):
    return run(job, source, tmp_path_factory.mktemp("finished"), workers=1).out


@pytest.fixture(scope="module")
def expected(finished):
    return contents(finished)


@pytest.fixture(scope="module")
def small_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    ta.synthetic.write_labelled(folder, frames=3, scale=0.05, lidar_density=0.05)
    return folder


def without_manifest(files):
    return {n: content for n, content in files.items() if n != "manifest.json" and n[0] != "."}


def assert_unfinished(out, expected):
    """Whatever has its final name is whole, and nothing claims that all is there."""
    files = contents(out)
    assert without_manifest(files).items() <= expected.items()
    assert "manifest.json" not in files or not manifest(out)["complete"]


def test_the_manifest_names_every_frame_and_nothing_is_left_over(job, source, finished, expected):
    record = manifest(finished)
    frames = [frame for task in record["tasks"] for frame in task["frames"]]
    assert (record["format"], record["complete"]) == (job.format, True)
    assert len(record["tasks"]) > 2
    assert sorted(f["key"] for f in frames) == sorted(source.select(has=job.needs).keys())
    assert {name for task in record["tasks"] for name in task["sizes"]} < expected.keys()
    assert not list(finished.glob(".*"))


def test_the_table_of_ids_names_each_written_frame_once(finished):
    table = list(csv.DictReader((finished / "ids.csv").read_text().splitlines()))
    frames = [frame for task in manifest(finished)["tasks"] for frame in task["frames"]]
    assert [row["key"] for row in table] == [f["key"] for f in frames if "skipped" not in f]
    assert len({(row["id"], row["list"]) for row in table}) == len(table) > 2


def test_workers_give_the_same_bytes(job, source, expected, tmp_path):
    assert contents(run(job, source, tmp_path, workers=2).out) == expected


def test_shards_in_turn_add_up(job, source, expected, tmp_path):
    assert run(job, source, tmp_path, shard="2/2").awaited
    assert_unfinished(tmp_path, expected)
    assert not run(job, source, tmp_path, shard="1/2").awaited
    assert contents(tmp_path) == expected


def test_shards_at_the_same_time_add_up(job, source_folder, expected, tmp_path):
    def share(index):
        return run(job, ta.open(source_folder), tmp_path / "new", shard=(index, 4))

    with ThreadPoolExecutor(4) as pool:
        assert not all(report.awaited for report in list(pool.map(share, range(4))))
    assert contents(tmp_path / "new") == expected


def test_a_killed_run_leaves_no_worker_and_resumes(job, source_folder, expected, tmp_path):
    script = [sys.executable, "-m", "tests.tasnir_a2d2.export.small_tasks", job.format]
    command, root = [*script, source_folder, tmp_path], ROOT
    # Workers inherit the pipe, so this returns only once they have all ended.
    killed = subprocess.run(command, cwd=root, capture_output=True, timeout=120, check=False)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert len(killed.stdout.split()) >= 2
    assert_unfinished(tmp_path, expected)
    assert run(job, ta.open(source_folder), tmp_path).resumed >= 2
    assert contents(tmp_path) == expected


def test_a_full_disk_leaves_nothing_half_written(job, source, expected, tmp_path):
    room = max(map(len, without_manifest(expected).values())) - 1
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(ta.Error, match="cannot be written"):
            run(job, source, tmp_path, workers=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_unfinished(tmp_path, expected)
    assert contents(run(job, source, tmp_path).out) == expected


def test_a_bad_frame_costs_only_itself_until_its_repair(job, source_folder, expected, tmp_path):
    folder, out = shutil.copytree(source_folder, tmp_path / "data"), tmp_path / "out"
    key = ta.open(folder).select(has=["image", "lidar"]).keys()[1]
    path = file_of(folder, key, "camera", ".json" if job.format == "csv" else ".png")
    path.write_bytes((whole := path.read_bytes())[: len(whole) // 2])
    with pytest.raises(ta.FramesFailedError, match=path.name) as caught:
        run(job, ta.open(folder), out)
    assert list(caught.value.report.failed) == list(manifest(out)["failed"]) == [key]
    assert not manifest(out)["complete"]
    frames = [frame for task in manifest(out)["tasks"] for frame in task["frames"]]
    assert [frame.get("files") for frame in frames if frame["key"] == key] == [None]
    assert contents(out).keys() <= expected.keys()
    path.write_bytes(whole)
    assert run(job, ta.open(folder), out).resumed > 0
    assert without_manifest(contents(out)) == without_manifest(expected)


SOURCE_FILES = {
    "image": "*_camera_*_000001204.png",
    "camera JSON": "*_camera_*_000001204.json",
    "label": "*_label_*_000001204.png",
    "instances": "*_instance_*_000001204.png",
    "lidar": "*_lidar_*_000001204.npz",
    "boxes": "*_label3D_*_000001204.json",
    "bus": "20181108141609_bus_signals.json",
}
DRIVE_FILES = {"image": "*.png", "camera JSON": "*_camera_*.json", "lidar": "*.npz"}


def assert_reruns_lose_nothing(rerun, out, spoil, restore):
    """A rerun succeeds only if a new folder would get the same files, and it never changes any."""
    before = without_manifest(contents(rerun(out).out))
    spoil()
    try:
        is_unaffected = without_manifest(contents(rerun(out.with_name("new")).out)) == before
    except ta.Error:
        is_unaffected = False
    for _ in range(2):
        try:
            rerun(out)
            assert is_unaffected
        except ta.Error as error:
            assert re.search("earlier output is kept|written from other frames", str(error))
        assert without_manifest(contents(out)) == before
    restore()
    assert manifest(rerun(out).out)["complete"]
    assert without_manifest(contents(out)) == before


@pytest.mark.parametrize("fate", ["deleted", "emptied"])
@pytest.mark.parametrize("part", SOURCE_FILES)
def test_a_rerun_never_replaces_output_with_less(job, small_source, part, fate, tmp_path):
    folder = shutil.copytree(small_source, tmp_path / "data")
    paths = list(folder.rglob(SOURCE_FILES[part]))
    if job.format == "colmap":  # a drive has no annotations, so it loses another frame's lidar
        place = list(SOURCE_FILES).index(part)
        paths = [sorted(folder.rglob(DRIVE_FILES.get(part, "*.npz")))[place]]
    files = {path: path.read_bytes() for path in paths}
    assert files
    assert_reruns_lose_nothing(
        lambda out: run(job, ta.open(folder), out),
        tmp_path / "out",
        lambda: [path.unlink() if fate == "deleted" else path.write_bytes(b"") for path in files],
        lambda: [path.write_bytes(content) for path, content in files.items()],
    )


@pytest.mark.parametrize("gone", ["lidar/cam_front_left", "camera/cam_front_left", "bus"])
@pytest.mark.parametrize("to", ["semantic-kitti", "mcap"])
def test_a_drives_sweeps_outlive_the_files_that_they_drew_on(to, gone, drive_folder, tmp_path):
    folder = shutil.copytree(drive_folder, tmp_path / "data")
    path, elsewhere = next(folder.rglob(gone)), tmp_path / "elsewhere"
    assert_reruns_lose_nothing(
        lambda out: run(JOBS[to], ta.open(folder).select(camera="front_center"), out, limit=2),
        tmp_path / "out",
        lambda: path.rename(elsewhere),
        lambda: elsewhere.rename(path),
    )


def test_sweeps_outlive_some_of_another_cameras_times(drive_folder, tmp_path):
    folder = shutil.copytree(drive_folder, tmp_path / "data")
    paths = sorted(folder.rglob("camera/cam_front_left/*.json"))[:2]
    assert_reruns_lose_nothing(
        lambda out: ta.convert(ta.open(folder), out, to="semantic-kitti", limit=2),
        tmp_path / "out",
        lambda: [path.rename(path.with_suffix(".log")) for path in paths],
        lambda: [path.with_suffix(".log").rename(path) for path in paths],
    )


def test_a_pack_that_was_killed_before_its_end_keeps_what_it_holds(small_folder, tmp_path):
    folder, out = shutil.copytree(small_folder, tmp_path / "data"), tmp_path / "out"
    with patch.object(Ledger, "record", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        ta.convert(ta.open(folder), out, to="hdf5")
    for path in folder.rglob("*.npz"):
        path.unlink()
    with pytest.raises(ta.FramesFailedError, match="from its lidar, which the source lacks"):
        ta.convert(ta.open(folder), out, to="hdf5")
    np.testing.assert_array_equal(ta.open(out)[0].lidar().xyz, ta.open(small_folder)[0].lidar().xyz)


def test_files_that_a_job_does_not_use_may_go(small_folder, tmp_path):
    folder = shutil.copytree(small_folder, tmp_path / "data")
    ta.convert(ta.open(folder), tmp_path / "out", to="coco")
    for path in folder.rglob("*.npz"):
        path.unlink()
    assert manifest(ta.convert(ta.open(folder), tmp_path / "out", to="coco").out)["complete"]


def test_a_rerun_repairs_a_flipped_bit(job, source, finished, expected, tmp_path):
    out = shutil.copytree(finished, tmp_path / "out")
    for name, content in without_manifest(expected).items():
        if content:
            (out / name).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert contents(run(job, source, out).out) == expected


def test_a_damaged_record_in_the_manifest_does_not_spread(labelled, tmp_path):
    expected = contents(ta.convert(labelled, tmp_path, to="csv").out)
    edit_json(tmp_path / "manifest.json", lambda m: m["tasks"][0]["frames"][0].update(record=1))
    assert contents(ta.convert(labelled, tmp_path, to="csv").out) == expected


@pytest.mark.parametrize("to", ["hdf5", "csv", "mcap"])
@pytest.mark.parametrize("signals", [0, 1])
def test_output_outlives_a_bus_file_that_holds_less(to, signals, small_folder, tmp_path):
    def keep_few(frames):
        frames[0]["flexray"] = dict(list(frames[0]["flexray"].items())[:signals])

    folder = shutil.copytree(small_folder, tmp_path / "data")
    whole = (path := next(folder.rglob(SOURCE_FILES["bus"]))).read_bytes()
    assert_reruns_lose_nothing(
        lambda out: ta.convert(ta.open(folder), out, to=to),
        tmp_path / "out",
        lambda: edit_json(path, keep_few),
        lambda: path.write_bytes(whole),
    )


def test_a_cut_off_tar_gives_no_complete_output(job, small_source, tmp_path):
    tar = Path(shutil.make_archive(tmp_path / "data", "tar", small_source))
    tar.write_bytes(tar.read_bytes().rstrip(b"\0")[:-100])
    with pytest.raises(ta.FramesFailedError, match=r"data\.tar: is cut off"):
        run(job, ta.open(tar, calibration=small_source), tmp_path / "out")
    assert not manifest(tmp_path / "out")["complete"]


def test_a_repaired_frame_is_no_longer_called_broken(labelled_folder, tmp_path):
    folder = shutil.copytree(labelled_folder, tmp_path / "data")
    keys = ta.open(folder).select(has="image").keys()[:2]
    for key in keys:
        whole = (path := file_of(folder, key, "camera", ".png")).read_bytes()
        path.write_bytes(b"")
        with pytest.raises(ta.FramesFailedError) as caught:
            ta.convert(ta.open(folder).select(key=keys), tmp_path / "pack", to="hdf5")
        path.write_bytes(whole)
    assert caught.value.report.failed[keys[0]].startswith(f"was not written, because {keys[1]}")
    assert "is empty" in caught.value.report.failed[keys[1]]


def test_other_settings_and_foreign_files_are_refused(job, source, finished, expected, tmp_path):
    with pytest.raises(ta.RequestError, match=r"other settings \(view"):
        run(job, source.resized(width=64, height=40), finished)
    assert contents(finished) == expected
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(ta.RequestError, match=r"thesis\.tex"):
        run(job, source, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_pack_gives_what_its_source_does(job, source, finished, expected, tmp_path):
    pack = ta.open(ta.convert(source, tmp_path / "pack", to="hdf5").out)
    files = without_manifest(contents(run(job, pack, tmp_path / "out").out))
    assert files.keys() == without_manifest(expected).keys()
    holds_images = (".png", ".mcap", ".h5")  # a pack has the pixels, but not the files
    different = [name for name in files if files[name] != expected[name]]
    assert all(name.endswith(holds_images) for name in different), different
    for name in (name for name in different if name.endswith(".png")):
        pixels = (cv2.imread(out / name, -1) for out in (tmp_path / "out", finished))
        np.testing.assert_array_equal(*pixels, err_msg=name)


@pytest.mark.parametrize("to", ["semantic-kitti", "mcap"])
def test_a_drives_sweeps_depend_on_its_files_alone(to, drive_folder, tmp_path):
    """Not on which run makes them, nor on what was there when an earlier run did."""
    folder = shutil.copytree(drive_folder, tmp_path / "drive")

    def export(name, **options):
        dataset = ta.open(folder).select(camera="front_center")
        return contents(run(JOBS[to], dataset, tmp_path / name, limit=4, **options).out)

    expected = export("whole")
    (later := next(folder.rglob("lidar/cam_front_left"))).rename(tmp_path / "not yet")
    assert without_manifest(export("grown")) != without_manifest(expected)
    (tmp_path / "not yet").rename(later)
    export("grown", shard="1/2")
    assert export("grown", shard="0/2") == expected


@pytest.mark.parametrize("to", ["semantic-kitti", "mcap"])
def test_a_replaced_lidar_file_redoes_the_sweeps_that_drew_on_it(to, drive_folder, tmp_path):
    folder = shutil.copytree(drive_folder, tmp_path / "drive")

    def export(name):
        dataset = ta.open(folder).select(camera="front_center")
        return run(JOBS[to], dataset, tmp_path / name, workers=1)

    before = without_manifest(contents(export("out").out))
    path = sorted(folder.rglob("lidar/cam_front_left/*.npz"))[6]
    arrays = dict(np.load(path))
    np.savez(path, **{name: a // 2 if "reflectance" in name else a for name, a in arrays.items()})
    report = export("out")
    assert 0 < report.resumed < report.written
    assert before != without_manifest(contents(report.out))
    assert contents(report.out) == contents(export("fresh").out)


@pytest.mark.parametrize("to", ["coco", "yolo", "cityscapes", "semantic-kitti"])
def test_an_export_says_when_it_derives_instances(to, small_folder, tmp_path, caplog):
    ta.convert(ta.open(small_folder), tmp_path / "stored", to=to)
    assert "derived" not in caplog.text + str(manifest(tmp_path / "stored"))
    ta.convert(ta.open(small_folder / "camera_lidar_semantic"), tmp_path / "derived", to=to)
    assert manifest(tmp_path / "derived")["notes"][-1] == caplog.messages[-1]
    assert "instances of 3 of 3 labelled frames are derived" in caplog.text


@pytest.mark.parametrize("to", ["kitti", "semantic-kitti", "cityscapes", "coco", "yolo", "xmuda"])
def test_a_subset_does_not_leave_the_training_list_empty_in_silence(to, labelled, tmp_path, caplog):
    ta.convert(labelled, tmp_path / "all", to=to)
    assert "cannot be trained on" not in caplog.text
    (scheme := tmp_path / "subset.toml").write_text('[mine]\nscenes = ["20180807_145028"]')
    ta.convert(labelled.select(split=f"{scheme}/mine"), tmp_path / "subset", to=to)
    assert re.search("no frame is in train.*: there are 1 in mine", caplog.text)
