import shutil
from pathlib import PurePosixPath

import pytest

import tasnir_a2d2 as ta
from devkit.storage.s3 import MIRROR, Bucket, ObjectInfo
from tasnir_a2d2 import fetching
from tasnir_a2d2.commands import download

DRIVE = ta.synthetic.DRIVE_SCENE
FRAME = {"scene": DRIVE, "camera": "side_left", "modality": "image", "limit": 1}
ESSENTIALS = {"cams_lidars.json", "LICENSE.txt"}


@pytest.fixture
def image(published):
    """The key of the image in `FRAME`."""
    return min(k for k in published if f"{DRIVE}/camera/cam_side_left" in k and ".png" in k)


def test_the_default_is_all_labelled_frames_once(mirror, mirror_folder, tmp_path, contents, a2d2):
    result = a2d2("download", "-o", tmp_path)
    labelled = ta.open(mirror_folder).select(scene=set(ta.open(mirror_folder).scenes) - {DRIVE})
    assert contents(ta.open(tmp_path)) == contents(labelled)
    assert "to fetch" in result.stderr
    assert result.stdout.startswith(f"{len(labelled)} frames")
    names = [path.name for path in tmp_path.rglob("*.png")]
    assert len(names) == len(set(names))
    assert "class_list.json" in {path.name for path in tmp_path.rglob("*")}


@pytest.mark.parametrize(
    ("options", "selection"),
    [
        ({"subset": "boxes"}, {"has": "boxes"}),
        ({"split": "val"}, {"split": "val"}),
        ({"subset": "drives", "camera": "side_left"}, {"scene": DRIVE, "camera": "side_left"}),
        ({"modality": "label", "scene": None}, {"has": "label"}),
    ],
)
def test_a_selection_means_what_it_does_in_select(
    mirror, mirror_folder, tmp_path, options, selection
):
    done = ta.download(tmp_path, limit=3, **options)
    assert ta.open(tmp_path).keys() == ta.open(mirror_folder).select(**selection)[:3].keys()
    assert done.frames == len(ta.open(tmp_path))


def test_only_what_is_asked_for_is_listed_and_fetched(mirror, s3, tmp_path, files_in, image):
    done = ta.download(tmp_path, **FRAME)
    files = files_in(tmp_path)
    assert {k for k in files if "class_list" not in k} == {
        *ESSENTIALS, image, image.replace(".png", ".json"),
    }  # fmt: skip
    assert done.total_bytes == sum(map(len, files.values()))
    assert not any("/lidar/" in prefix or "/label" in prefix for prefix in s3.listed)
    assert not s3.signed


def test_a_dry_run_shows_the_size_and_writes_nothing(mirror, s3, tmp_path, a2d2, published):
    result = a2d2("download", "-o", tmp_path / "out", "--subset", "drives", "--dry-run")
    size = sum(len(v) for k, v in published.items() if DRIVE in k or k in ESSENTIALS)
    assert f"{size / 1e6:.1f} MB to fetch" in result.stdout
    assert (s3.fetched, list(tmp_path.iterdir())) == ([], [])


def test_the_sample_has_complete_frames_of_each_split_and_a_drive(
    mirror, tmp_path, a2d2, mirror_folder
):
    a2d2("download", "--sample", "-o", tmp_path)
    dataset = ta.open(tmp_path)
    assert (set(dataset.splits()), dataset.drives) == ({"train", "val", "test"}, (DRIVE,))
    assert all(
        frame.modalities == ta.open(mirror_folder)[frame.key].modalities for frame in dataset
    )
    assert all(frame.timestamp_us for frame in dataset)
    assert len(dataset.select(has=["image", "label", "instances", "lidar", "boxes", "bus"]))


def test_the_sample_keeps_to_its_size(mirror, tmp_path, monkeypatch):
    whole = ta.download(tmp_path, sample=True, dry_run=True)
    frames = [e for e in whole.files if f"{DRIVE}/" in e.name and "bus" not in e.name]
    monkeypatch.setattr(fetching, "_DRIVE_BYTES", budget := sum(e.size for e in frames) // 3)
    monkeypatch.setattr(fetching, "_BUS_BYTES", 0)
    small = ta.download(tmp_path, sample=True, dry_run=True)
    assert sum(e.size for e in small.files if DRIVE in e.name) == pytest.approx(budget, rel=0.3)
    assert any(f"--scene {DRIVE} --modality bus" in note for note in small.notes)
    added = ta.download(tmp_path, scene=DRIVE, modality="bus", dry_run=True)
    assert [PurePosixPath(e.name).parent.name for e in added.files if DRIVE in e.name] == ["bus"]


def test_dropped_and_spoilt_answers_are_fetched_again(mirror, s3, tmp_path, files_in, published):
    tries = {}
    s3.fault = lambda path, _: next(
        tries.setdefault(path, iter(["drop", "busy", "flip" if "." in path else None])), None
    )
    done = ta.download(tmp_path, **FRAME)
    assert files_in(tmp_path) == {entry.name: published[entry.name] for entry in done.files}


def test_a_stopped_file_resumes_where_it_was(mirror, s3, tmp_path, image, published, monkeypatch):
    monkeypatch.setattr(download, "_CHUNK_BYTES", piece := len(published[image]) // 2 + 1)
    s3.fault = lambda path, start: start and path.endswith(".png") and "drop"
    with pytest.raises(ta.Error, match=r"1 of \d+ files failed"):
        ta.download(tmp_path, **FRAME)
    assert not (tmp_path / image).exists()
    s3.reset()
    assert ta.download(tmp_path, **FRAME).missing_bytes == len(published[image])
    assert [start for _, start in s3.fetched] == [piece]
    assert (tmp_path / image).read_bytes() == published[image]
    assert not list(tmp_path.rglob(".*"))


def test_a_file_with_the_wrong_md5_never_gets_its_name(mirror, s3, tmp_path, image):
    s3.fault = lambda path, _: path.endswith(".png") and "flip"
    with pytest.raises(ta.Error, match=f"{image}: was fetched twice, but its MD5 differs"):
        ta.download(tmp_path, **FRAME)
    assert [path.suffix for path in (tmp_path / image).parent.iterdir()] == [".json"]


def test_a_users_own_file_is_replaced_only_on_request(mirror, tmp_path, a2d2, published):
    own = tmp_path / "cams_lidars.json"
    own.write_bytes(edited := published[own.name].replace(b"1", b"2"))
    arguments = "download", "-o", tmp_path, "--scene", DRIVE, "--limit", 1
    assert f"{own}: differs" in a2d2(*arguments, status=1).stderr
    assert (own.read_bytes(), len(ta.open(tmp_path))) == (edited, 1)
    a2d2(*arguments, "--overwrite")
    assert own.read_bytes() == published[own.name]


def test_a_multipart_etag_is_not_taken_for_an_md5(s3, tmp_path, image, files_in):
    url = s3.put("parts", {f"copy/{image}": b"pixels"}, etag="0" * 32 + "-2")
    done = ta.download(tmp_path, source=f"{url}/copy", **FRAME)
    assert files_in(tmp_path) == {image: b"pixels"}
    assert "size alone: 1" in done.notes[-1]


def test_no_key_writes_outside_the_target(s3, tmp_path, image, files_in):
    name = PurePosixPath(image).name.replace("sideleft", "{}")
    keys = {
        image,
        f"../{name.format('frontleft')}",
        f"{tmp_path}/{name.format('frontright')}",
        f"a\\..\\..\\b/{name.format('sideright')}",
    }
    with pytest.raises(ta.Error, match="could lead outside"):
        ta.download(tmp_path / "out", source=s3.put("odd", dict.fromkeys(keys, b"x")), scene=DRIVE)
    assert set(files_in(tmp_path)) == {f"out/{image}"}


@pytest.mark.parametrize("name", ["../a", "a/../../b", "/a", "C:a", "a\\b", "a/.. /b", ""])
def test_a_name_that_leads_outside_is_refused_even_if_it_is_listed(mirror, tmp_path, name):
    with pytest.raises(ta.DataError, match="could lead outside"):
        download._fetch_file(
            Bucket.at(mirror), ObjectInfo(name, 0, ""), tmp_path / "a" / "b", True, print
        )
    assert list(tmp_path.iterdir()) == []


def test_a_lost_connection_ends_the_run_early(mirror, s3, tmp_path):
    s3.fault = lambda path, _: "." in path and "busy"
    with pytest.raises(ta.Error, match="same command again to resume"):
        ta.download(tmp_path, subset="drives", workers=1)
    assert len(set(s3.fetched)) == 16


def test_a_full_disk_is_noticed_first(mirror, s3, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(ta.Error, match="Select less"):
        ta.download(tmp_path, **FRAME)
    assert s3.fetched == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--scene", "20200101_000000"], DRIVE),
        (["--camera", "front"], "front_center"),
        (["--split", "dev"], "train"),
        (["--sample", "--limit", "1"], "leave out"),
        (["--source", f"s3://{MIRROR}/typo"], "typo does not exist"),
        (["-o", "s3://mine/a2d2", "--dry-run"], "not a folder on this machine"),
    ],
)
def test_a_wrong_selection_lists_the_choices(mirror, tmp_path, a2d2, arguments, message):
    assert message in a2d2("download", "-o", tmp_path, *arguments, status=2).stderr


def test_a_file_that_appears_during_the_download_is_kept(mirror, s3, tmp_path):
    def save_own_calibration(path, start):
        if path.endswith("cams_lidars.json"):
            (tmp_path / "cams_lidars.json").write_text("refined")

    s3.fault = save_own_calibration
    with pytest.raises(ta.Error, match=r"cams_lidars\.json: differs from the source and is kept"):
        ta.download(tmp_path, limit=1)
    assert (tmp_path / "cams_lidars.json").read_text() == "refined"
