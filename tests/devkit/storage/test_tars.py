import io
import multiprocessing
import operator
import os
import pickle
import shlex
import shutil
import subprocess
import tarfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import tasnir_a2d2 as ta
from devkit.storage import File
from devkit.storage import tar as tar_table
from devkit.storage.locations import store_at

IMAGE = "20181107133258_camera_frontcenter_{:09d}.png"


def write(path, members, mode="w", **options):
    """`members` maps names to contents, or to a link's type and target."""
    with tarfile.open(path, mode, **options) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (member.type, member.linkname), content = content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def read_all(path):
    store = store_at(path)
    return {f + name: File(store, f + name).read() for f, names in store.walk() for name in names}


@pytest.fixture
def whole(published, tmp_path):
    return write(tmp_path / "a2d2 été.tar", published)


def test_a_tar_from_the_systems_tar_gives_what_its_folder_does(data, tmp_path, contents, clean):
    subprocess.run(["tar", "-cf", tmp_path / "dot.tar", "-C", data, "."], check=True)
    dataset = ta.open(tmp_path / "dot.tar")
    assert contents(dataset) == clean
    assert ta.info(dataset)["notes"] == []


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_accents_and_macos_twins(published, tmp_path, contents, clean, format):
    top = "./" + "très long " * 20
    members = {f"{top}/{name}": content for name, content in published.items()}
    twins = {"/._".join(name.rsplit("/", 1)): b"\0\5\x16\7" for name in members}
    hidden = {f"__MACOSX/{IMAGE.format(7)}": b"", f".Trash/{IMAGE.format(8)}": b""}
    path = write(tmp_path / "A.TAR", twins | members | hidden, format=format)
    assert contents(ta.open(path)) == clean


def test_several_tars_and_a_folder_make_one_dataset(data, published, tmp_path, contents, clean):
    tars = [
        write(tmp_path / f"{root}.tar", {k: v for k, v in published.items() if f"{root}/" in k})
        for root in (path.name for path in data.glob("camera_lidar*"))
        if root != "camera_lidar_semantic_bboxes"
    ]
    assert contents(ta.open(tars, data / "camera_lidar_semantic_bboxes")) == clean


def test_a_folder_of_downloads_stands_for_its_tars(data, published, tmp_path, contents, clean):
    tar = write(tmp_path / "a.tar", {k: v for k, v in published.items() if "/" in k})
    (tmp_path / "b.tar").touch()
    shutil.copy(data / "cams_lidars.json", tmp_path)
    dataset = ta.open(tmp_path)
    assert contents(dataset) == clean
    [note] = ta.info(dataset)["notes"]
    assert "b.tar: is not a tar" in note
    assert ta.open(tar).rig == dataset.rig
    (tmp_path / IMAGE.format(1)).touch()
    assert len(ta.open(tmp_path)) == len(dataset) + 1
    (tmp_path / "a").mkdir()  # a folder of the same name does not show that it was unpacked
    assert len(ta.open(tmp_path)) == len(dataset) + 1


def test_links_and_repeated_members(tmp_path):
    members = {
        "early": (tarfile.SYMTYPE, "b/soft"),
        "./a/file": b"old",
        "b/hard": (tarfile.LNKTYPE, "./a/file"),
        "a/file": b"new",
        "b/soft": (tarfile.SYMTYPE, "../a/file"),
        "loop": (tarfile.SYMTYPE, "loop"),
        "out": (tarfile.SYMTYPE, "../secret"),
        "absolute": (tarfile.SYMTYPE, str(tmp_path / "secret")),
        "../up": b"inside",
    }
    (tmp_path / "secret").write_text("not in the tar")
    path = write(tmp_path / "links.tar", members)
    assert read_all(path) == {
        "a/file": b"new", "b/hard": b"old", "b/soft": b"new", "early": b"new", "up": b"inside",
    }  # fmt: skip
    assert store_at(path).broken_links == tuple(f"{path}/{n}" for n in ("loop", "out", "absolute"))


@pytest.mark.parametrize(
    ("size", "count"),
    [(600, 0), (1511, 0), (1512, 1), (1536, 1), (1700, 1), (2048, 1), (3072, 2), (4608, 3)],
)
def test_a_cut_off_tar_gives_its_whole_members(tmp_path, size, count):
    members = {IMAGE.format(n): bytes([n + 1]) * 1000 for n in range(3)}  # 1,536 bytes each
    os.truncate(path := write(tmp_path / "cut.tar", members), size)
    assert read_all(path) == dict(list(members.items())[:count])
    assert "is cut off" in store_at(path).damage[str(path)]


def test_a_cut_off_tar_says_so_each_time(whole, a2d2, caplog):
    os.truncate(whole, whole.stat().st_size // 2)
    assert "is cut off" in a2d2("info", whole).output
    caplog.clear()
    ta.open(whole)
    assert f"{whole}. It is cut off" in caplog.text


def test_a_download_that_reserved_its_space_is_not_taken_for_whole(tmp_path):
    path = write(tmp_path / "a.tar", {"a": b"a" * 1000, "b": b"b" * 1000})
    os.truncate(path, 2500)
    os.truncate(path, 8 << 20)
    assert read_all(path) == {"a": b"a" * 1000}
    assert "is cut off" in store_at(path).damage[str(path)]


@pytest.mark.parametrize("kind", ["gz", "xz"])
def test_a_compressed_tar_is_refused_with_a_command_that_works(tmp_path, a2d2, kind):
    path = write(tmp_path / "it's packed.tar", {"inside": b"x"}, f"w:{kind}")
    command = a2d2("info", path, status=2).output.partition("Unpack it: ")[2]
    subprocess.run(shlex.split(command), cwd=tmp_path, check=True)
    assert (tmp_path / "inside").read_bytes() == b"x"


@pytest.mark.parametrize("content", [b"", b"<Error>AccessDenied</Error>" * 40])
def test_what_is_no_tar_is_named(tmp_path, content):
    (tmp_path / "a.tar").write_bytes(content)
    with pytest.raises(ta.DataError, match=r"a\.tar: is not a tar"):
        ta.open(tmp_path / "a.tar")


def test_the_index_is_built_once_with_a_bar_and_survives_a_bad_cache(whole, tmp_path, monkeypatch):
    monkeypatch.setenv("A2D2_CACHE", str(tmp_path / "cache"))
    bars = []

    @contextmanager
    def draw(title, total):
        steps = []
        yield steps.append
        bars.append(sum(steps) == total > 0)

    monkeypatch.setattr("devkit.storage.tar.progress_bar", draw)
    keys = ta.open(whole).keys()
    assert (ta.open(whole).keys(), bars) == (keys, [True])
    (cached,) = (tmp_path / "cache" / "tars").iterdir()
    cached.write_bytes(cached.read_bytes().replace(b"frontcenter", b"frontcentre"))
    assert (ta.open(whole).keys(), bars) == (keys, [True, True])


def test_a_tar_that_is_replaced_is_never_read_by_its_old_index(tmp_path):
    file = File(store_at(path := write(tmp_path / "a.tar", {"a": b"1", "b": b"2"})), "a")
    assert file.read() == b"1"
    os.utime(write(path, {"b": b"2", "a": b"3"}), (0, 0))
    with pytest.raises(ta.DataError, match="has changed"):
        file.read()
    assert read_all(path)["a"] == b"3"


def test_a_stream_stays_within_its_member(tmp_path):
    with store_at(write(tmp_path / "a.tar", {"a": b"0123456789", "b": b"x"})).open("a") as stream:
        assert (stream.read(2), stream.seek(-3, os.SEEK_END)) == (b"01", 7)
        assert (stream.read(9999), stream.seek(600), stream.read()) == (b"789", 600, b"")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_read_what_the_parent_does(whole, data, method):
    dataset = ta.open(whole).select(has="image")
    dataset[0].image()
    with multiprocessing.get_context(method).Pool(2) as pool:
        images = pool.map(operator.methodcaller("image"), dataset)
    assert all(map(np.array_equal, images, (s.image() for s in ta.open(data).select(has="image"))))


def test_the_table_stays_out_of_pickles(tmp_path, monkeypatch):
    store = store_at(write(tmp_path / "a.tar", {IMAGE.format(n): b"x" for n in range(200)}))
    assert store.has(IMAGE.format(199))
    monkeypatch.delattr(tar_table, "_scan")
    assert len(content := pickle.dumps(store)) < 500
    assert File(pickle.loads(content), IMAGE.format(5)).read() == b"x"


def test_a_pack_in_a_tar(data, tmp_path, contents, files_in):
    ta.convert(ta.open(data)[-3:], tmp_path / "pack", to="hdf5", workers=1)
    members = {f"pack/{name}": content for name, content in files_in(tmp_path / "pack").items()}
    in_tar = ta.open(write(tmp_path / "pack.tar", members))
    assert contents(in_tar) == contents(ta.open(tmp_path / "pack"))


@pytest.mark.parametrize("name", ["a2d2", "cwfid"])
def test_real_files_in_a_tar(real_data, tmp_path, name):
    subprocess.run(["tar", "-chf", tmp_path / "real.tar", "-C", real_data, name], check=True)
    in_tar, in_folder = (ta.open(p) for p in (tmp_path / "real.tar", real_data / name))
    assert in_tar.keys() == in_folder.keys()
    key = in_folder.select(has=["image", "label"])[0].key
    assert np.array_equal(in_tar[key].image(), in_folder[key].image())
    assert np.array_equal(in_tar[key].label(), in_folder[key].label())


def test_check_finds_a_cut_off_tar(a2d2, incomplete_folder, tmp_path):
    tar = Path(shutil.make_archive(tmp_path / "data", "tar", incomplete_folder))
    a2d2("check", tar, "-o", tmp_path / "whole.json")
    tar.write_bytes(tar.read_bytes().rstrip(b"\0")[:-100])
    for source in tar, tmp_path:
        (error,) = ta.check(ta.open(source, calibration=incomplete_folder)).errors
        assert (error.key, error.kind) == (str(tar), "broken")


def test_tars_that_were_joined_with_cat_are_read_whole(incomplete, incomplete_folder, tmp_path):
    roots = sorted(path for path in incomplete_folder.iterdir() if path.is_dir())
    parts = [Path(shutil.make_archive(tmp_path / root.name, "tar", root)) for root in roots]
    (joined := tmp_path / "joined.tar").write_bytes(b"".join(map(Path.read_bytes, parts)))
    dataset = ta.open(joined)
    assert (dataset.keys(), ta.info(dataset)["notes"]) == (incomplete.keys(), [])
