"""Every file under an opened source is read, is known to be no data, or is reported."""

import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import tasnir_a2d2 as ta
from tests.support import IMAGE_KEY, file_of, touch_frame

DRIVE = ta.synthetic.DRIVE_SCENE
STAMP = DRIVE.replace("_", "")
DOCUMENTS = "README-SemSeg.txt", "LICENSE", "tutorial.ipynb", "CHECKSUMS.txt", "x/Thumbs.db"


@pytest.fixture
def copy(data, tmp_path):
    return shutil.copytree(data, tmp_path / "a2d2 [1]")


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def unread(*sources):
    return {files.example: files.count for files in ta.open(*sources).unread}


def gnu_tar(path, folder, *names):
    subprocess.run(["tar", "-cf", path, "-C", folder, *names], check=True)
    return path


def test_clean_data_gives_no_warning(copy, mirror, tmp_path, caplog):
    touch(copy, *DOCUMENTS, "20181204191844_bus_signals.json")  # its frames were not downloaded
    ta.convert(ta.open(copy)[-2:], tmp_path / "pack", to="hdf5", workers=1)
    ta.download(tmp_path / "fetched", limit=2)
    touch(tmp_path / "fetched", "camera_lidar_semantic/.0123456789abcdef.part")
    tar = gnu_tar(tmp_path / "all.tar", copy, ".")
    for source in copy, tar, mirror, tmp_path / "pack", tmp_path / "fetched":
        assert len(ta.open(source))
    assert not [record for record in caplog.records if record.name == "tasnir_a2d2"]


def test_the_real_folder_gives_no_warning(real_data):
    assert not unread(real_data / "a2d2")


def test_one_warning_counts_each_kind(copy, a2d2, caplog):
    ta.convert(ta.open(copy)[:1], pack := copy.with_name("pack"), to="hdf5", workers=1)
    count = len(list(pack.rename(copy / "pack").glob("[!.]*")))
    touch(copy, "photos/a.png", "photos/b_000000001.png", "photos/b_000000002.png")
    touch(copy, "more.zip", "old/camera_lidar_semantic.tar", "cams_lidars (1).json")
    dataset = ta.open(copy)
    [warning] = caplog.messages
    near, archives, others = warning.splitlines()
    assert f"2 files in an archive format, such as {copy}/more.zip." in archives
    assert f"1 file with a name that is nearly A2D2's, such as {copy}/cams_lidars (1)" in near
    assert f"{count + 3} files not belonging to A2D2, such as {copy}/pack/" in others
    assert others.endswith(f"list them in {copy}/.a2d2ignore.")
    assert warning in a2d2("info", copy).stdout
    findings = ta.check(dataset[:1]).findings
    assert sorted(f.message for f in findings if f.kind == "unread") == sorted(warning.splitlines())


@pytest.mark.parametrize(
    "name",
    [
        "20181107133258_camera_frontcenter_000000250 (1).png",
        "20181107133258_camera_frontcenter_000000250 - Copy.png",
        "20181107133258_camera_frontcenter_000000250.png.crdownload",
        "20181107133258_lidar_front_left_000000250.npz",
        "20181107_133258_label_frontcenter_000000250.png",
        "20181107133258_label_frontcenter_000000250.jpg",
        "20181107133258_label_frontcenter_250.png",
        "20181107133258_label_frontcenter_0000000250.png",
        "20181107133258_bus_signals(2).json",
        "20181107133285_bus_signals.json",
    ],
)
def test_a_near_miss_is_named(tmp_path, caplog, name):
    touch_frame(tmp_path, "20181107_133258", 1)
    touch(tmp_path, name)
    assert len(ta.open(tmp_path)) == 1
    assert f"nearly A2D2's, such as {tmp_path}/{name}." in caplog.text


@pytest.mark.parametrize("others", [[], ["cams_lidars.json"]])
def test_a_near_miss_is_named_when_nothing_else_is_there(tmp_path, others):
    touch(tmp_path, name := "20181107133258_lidar_front_left_000000250.npz", *others)
    with pytest.raises(ta.MissingError, match=name):
        ta.open(tmp_path)


@pytest.mark.parametrize(
    "line", ["out", "out/", "/extra/out", "./extra", r"extra\out", "*.NPY", "{}/extra/out/a[1].npy"]
)
def test_an_ignore_file_as_users_type_it(copy, line):
    touch(copy, "extra/out/a[1].npy", "layout.bin")
    text = f"# mine\n\n{line.format(copy)} \n"
    (copy / ".a2d2ignore").write_text(text, "utf-8-sig", newline="\r\n")
    assert unread(copy) == {f"{copy}/layout.bin": 1}
    assert "an ignore file lists: 1." in ta.info(ta.open(copy))["notes"][0]


def test_an_ignore_file_hides_single_frames_too(tmp_path):
    for number in range(8, 12):
        touch_frame(tmp_path / "labels", "20181107_133258", number)
    (tmp_path / ".a2d2ignore").write_text("*_00000001?.png\n/20181107133258*")
    assert [sample.frame_number for sample in ta.open(tmp_path)] == [8, 9]


def test_tars_and_buckets_report_and_ignore_alike(s3, tmp_path, monkeypatch, caplog):
    touch_frame(folder := tmp_path / "data", "20181107_133258", 1)
    touch(folder, "notes/plan.txt")
    url = s3.put("strays", {str(p.relative_to(folder)): b"" for p in folder.rglob("*.*")})
    tar = gnu_tar(tmp_path / "data.tar", folder, ".")
    assert unread(tar) == {f"{tar}/notes/plan.txt": 1}
    assert unread(url) == {f"{url}/notes/plan.txt": 1}
    assert "A2D2_IGNORE" in caplog.text
    (tmp_path / ".a2d2ignore").write_text("notes\n*.tar")
    assert (len(ta.open(tar)), unread(tar)) == (1, {})
    monkeypatch.setenv("A2D2_IGNORE", str(tmp_path / ".a2d2ignore"))
    assert not unread(url)


def test_a_pack_reports_files_that_it_does_not_list(data, tmp_path):
    ta.convert(ta.open(data)[:1], pack := tmp_path / "pack", to="hdf5", workers=1)
    touch(pack, "README.md", "shard-00007.h5", "sub/a.png")
    assert unread(pack) == {f"{pack}/shard-00007.h5": 2}


def test_a_source_inside_another_is_accounted_for_once(data, copy):
    ta.convert(ta.open(data).select(scene=DRIVE)[:1], copy / "pack", to="hdf5", workers=1)
    shutil.rmtree(copy / "camera_lidar")
    assert unread(copy)
    assert not unread(copy, copy / "pack")


@pytest.mark.parametrize("own_folder", [False, True])
def test_an_unpacked_drive_tar_does_not_hide_its_siblings(data, tmp_path, contents, own_folder):
    shutil.copy(data / "cams_lidars.json", tmp_path)
    scene = data / "camera_lidar" / DRIVE
    for part in [*scene.glob("*/cam_*"), scene / "bus"]:
        name = "_".join(part.relative_to(scene).parts).replace("cam_", "")
        gnu_tar(tmp_path / f"camera_lidar-{STAMP}_{name}.tar", data, part.relative_to(data))
    tar = tmp_path / f"camera_lidar-{STAMP}_camera_front_center.tar"
    shutil.unpack_archive(tar, tar.with_suffix("") if own_folder else tmp_path, filter="data")
    assert contents(ta.open(tmp_path)) == contents(ta.open(data).select(scene=DRIVE))
    assert unread(tmp_path) == {str(tar): 1}
    assert not unread(tmp_path, tar)


@pytest.mark.parametrize("options", [[], ["--format=posix"], ["-b1"], ["-b2048"]])
def test_gnu_tars_that_were_joined_with_cat(data, tmp_path, contents, clean, options):
    parts = [gnu_tar(tmp_path / p.name, data, *options, p.name) for p in sorted(data.iterdir())]
    with (tmp_path / "joined.tar").open("wb") as joined:
        subprocess.run(["cat", *parts], stdout=joined, check=True)
    assert contents(ta.open(joined.name)) == clean
    assert not unread(joined.name)


def test_the_previews_name_of_the_bus_file(s3, copy, tmp_path, files_in, contents, clean):
    for path in list(copy.rglob("*_bus_signals.json")):
        path.rename(path.parents[1] / f"bus_signals_{path.name[:14]}.json")
    url = s3.put("preview", files_in(copy))
    for subset in "labelled", "drives":
        ta.download(tmp_path / "fetched", source=url, subset=subset, split="all")
    for source in copy, gnu_tar(tmp_path / "a.tar", copy, "."), tmp_path / "fetched":
        assert contents(ta.open(source)) == clean


@pytest.mark.parametrize("suffix", [".jpg", ".JPEG"])
def test_jpeg_images_are_read_exported_and_packed(copy, tmp_path, suffix):
    shutil.rmtree(copy / "camera_lidar_semantic_bboxes/20181107_133258/camera")
    png = file_of(copy, IMAGE_KEY, "camera", ".png")
    Image.open(png).save(jpeg := png.with_suffix(suffix), quality=95)
    png.unlink()
    dataset = ta.open(copy).select(key=IMAGE_KEY)
    np.testing.assert_allclose(image := dataset[0].image(), Image.open(jpeg), atol=2)
    assert not ta.check(dataset).findings
    for to in "hdf5", "coco", "cityscapes", "kitti", "semantic-kitti", "mcap":
        assert ta.convert(dataset, tmp_path / to, to=to).written == 1
        for path in (tmp_path / to).rglob("*.png"):
            assert Image.open(path).format == "PNG"
    np.testing.assert_array_equal(ta.open(tmp_path / "hdf5")[0].image(), image)
    [exported] = (tmp_path / "coco").rglob("*.jpg")
    assert exported.read_bytes() == jpeg.read_bytes()
    jpeg.write_bytes(jpeg.read_bytes()[:-2000])
    with pytest.raises(ta.DataError, match=jpeg.name):
        dataset[0].image()


def test_classes_need_a_label_in_one_of_the_sources(tmp_path):
    for name in "new/test/images/a.png", "old/train/images/b.png", "old/train/labels/b.png":
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("L" if "labels" in name else "RGB", (8, 6)).save(tmp_path / name)
    assert len(ta.open(tmp_path / "new", tmp_path / "old", classes=["a", "b"])) == 2
    with pytest.raises(ta.MissingError, match=f"no label was found in {tmp_path}/new"):
        ta.open(tmp_path / "new", classes=["a", "b"])
