import json
import multiprocessing
import operator
import pickle

import numpy as np
import pytest

import tasnir_a2d2 as ta
from devkit.storage import File
from devkit.storage.locations import store_at

DRIVE = ta.synthetic.DRIVE_SCENE


def test_a_bucket_gives_what_its_folder_does_anonymously(mirror, s3, data, contents, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "unused")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "unused")
    remote, local = ta.open(mirror), ta.open(data)
    assert remote.keys() == local.keys()
    assert contents(remote[-5:]) == contents(local[-5:])
    assert not s3.signed


def test_opening_lists_nothing(mirror, s3):
    dataset = pickle.loads(pickle.dumps(ta.open(mirror)))
    assert isinstance(dataset, ta.Dataset)
    assert "not listed" in repr(dataset)
    assert (s3.listed, s3.fetched) == ([""], [])
    assert s3.keys_listed <= 1


def test_a_selection_lists_only_its_scene(mirror, s3, data, a2d2):
    local = ta.open(data)
    selected = ta.open(mirror).select(scene=iter([DRIVE]), camera="side_left")
    assert selected.keys() == local.select(scene=DRIVE, camera="side_left").keys()
    assert selected[0].drive().dataset.keys() == local.select(scene=DRIVE).keys()
    summary = json.loads(a2d2("info", mirror, "--scene", DRIVE, "--json").stdout)
    assert summary["frames"] == len(local.select(scene=DRIVE))
    assert ta.open(mirror)[selected[0].key].timestamp_us == local[selected[0].key].timestamp_us
    assert ta.open(mirror).drive(DRIVE).bus["vehicle_speed"].at(selected[0].timestamp_us) > 0
    assert not any(scene in p for p in s3.listed for scene in set(local.scenes) - {DRIVE})


def test_a_prefix_lists_only_itself_and_finds_the_calibration_above(mirror, s3, data):
    dataset = ta.open(f"{mirror}/camera_lidar/{DRIVE}/")
    assert (dataset.scenes, dataset.rig) == ((DRIVE,), ta.open(data).rig)
    outside = {prefix for prefix in s3.listed if DRIVE not in prefix}
    assert outside == {"cams_lidars.json", "camera_lidar/cams_lidars.json"}


def test_a_url_beside_a_folder_and_as_the_calibration(mirror, data, a2d2):
    mixed = ta.open(data / "camera_lidar_semantic", f"{mirror}/camera_lidar")
    scene = ta.open(data / "camera_lidar_semantic").scenes[0]
    assert mixed.select(scene=scene).scenes == (scene,)
    assert mixed.keys() == ta.open(data).keys()
    a2d2("info", data, "--calibration", f"{mirror}/cams_lidars.json")


def test_more_keys_than_a_page_holds_with_odd_names(s3):
    folder = "données 1+1 & 100%/"
    names = [f"{folder}20181107133258_camera_frontcenter_{n:09d}.png" for n in range(1100)]
    url = s3.put("many", dict.fromkeys([folder, f"{folder}._twin", *names], b"x"))
    assert [sample.frame_number for sample in ta.open(url)] == list(range(1100))
    assert s3.listed.count(folder) == 2
    assert File(store_at(f"{url}/{folder}"), names[-1].removeprefix(folder)).read() == b"x"


def test_dropped_connections_and_a_busy_server_are_retried(mirror, s3, data, contents):
    tries = {}
    s3.fault = lambda path, _: next(tries.setdefault(path, iter(["drop", "busy", "drop"])), None)
    key = ta.open(data).keys()[-1]
    assert contents(ta.open(mirror).select(key=key)) == contents(ta.open(data).select(key=key))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_read_a_bucket(mirror, data):
    remote, local = (ta.open(where).select(scene=DRIVE)[:4] for where in (mirror, data))
    remote[0].image()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        images = pool.map(operator.methodcaller("image"), remote)
    assert np.array_equal(images, [sample.image() for sample in local])


def test_a_pack_in_a_bucket(s3, data, tmp_path, contents, files_in):
    ta.convert(ta.open(data)[-2:], tmp_path / "pack", to="hdf5", workers=1)
    url = s3.put("packs", files_in(tmp_path)) + "/pack"
    assert contents(ta.open(url)) == contents(ta.open(tmp_path / "pack"))


def test_wrong_requests_are_explained(mirror, s3):
    private = s3.put("private", {"a/file": b"x"}, acl="private")
    cases = {
        f"s3://nowhere: does not exist .*{s3.endpoint}": lambda: ta.open("s3://nowhere"),
        "camera_lidr does not exist": lambda: ta.open(f"{mirror}/camera_lidr"),
        "not of the form": lambda: ta.open("s3://"),
        "Download it": lambda: ta.open(f"{mirror}/a2d2-preview.tar"),
        "only s3://": lambda: ta.open(s3.endpoint),
        "is not public": lambda: File(store_at(private), "a/file").read(),
        f"Available: .*{DRIVE}": lambda: ta.open(mirror).select(scene="20200101_000000"),
        "Available: front_center": lambda: ta.open(mirror).select(scene=DRIVE, camera="front"),
    }
    for message, call in cases.items():
        with pytest.raises(ta.Error, match=message):
            call()
    with pytest.raises(KeyError):
        ta.open(mirror)["20200101_000000/front_center/1"]


def test_a_server_that_never_answers_is_named(mirror, s3):
    s3.fault = lambda path, start: "drop"
    with pytest.raises(ta.DataError, match=f"{s3.endpoint} does not answer"):
        ta.open(mirror)
    assert len(s3.listed) == 7


def test_a_url_can_be_checked_before_it_is_listed(mirror):
    report = ta.check(ta.open(f"{mirror}/camera_lidar_semantic_bboxes"), workers=1)
    assert report.frames and not report.error_keys
