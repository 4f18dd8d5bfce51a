import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import tasnir_a2d2 as ta
from tests.tasnir_a2d2.export.outputs import contents, files_of

# KittiDB counts corners from the front, top left; we count from the rear, bottom left.
THEIR_CORNER_ORDER = [5, 6, 2, 1, 4, 7, 3, 0]


@pytest.fixture(scope="module")
def export(labelled, tmp_path_factory):
    return ta.convert(labelled, tmp_path_factory.mktemp("kitti"), to="kitti").out


def rows(path):
    return [line.split() for line in path.read_text().splitlines()]


@pytest.mark.parametrize("source", ["labelled", "real_frame"])
def test_nuscenes_finds_the_same_points_and_corners(source, request, old_numpy_reader, tmp_path):
    dataset = request.getfixturevalue(source).select(has="boxes").resized(width=400, height=300)
    ta.convert(dataset, tmp_path, to="kitti", a2d2_names=True)
    (frames,) = old_numpy_reader("export/readers/read_kitti.py", tmp_path)
    points = 0
    for sample, theirs in zip(dataset.undistorted(), frames, strict=True):
        xyz = sample.lidar().xyz
        for box, their in zip(sample.boxes(), theirs, strict=True):
            if box.rotation[2, 2] < 1 - 1e-9:
                continue  # the format has no pitch or roll
            # Synthetic points lie on the boxes' faces, where rounding decides.
            margin = (np.abs((xyz - box.center) @ box.rotation) - box.size / 2).max(axis=1)
            inside = np.isin(np.arange(len(xyz)), their["points"])
            assert inside[margin < -1e-4].all() and not inside[margin > 1e-4].any()
            assert their["name"] == box.category
            pixels = sample.camera.project(box.corners[THEIR_CORNER_ORDER])
            seen = pixels.depth > 1
            assert np.array(their["pixels"])[seen] == pytest.approx(pixels.uv[seen], abs=0.01)
            points += inside.sum()
    assert points > 30


def test_torchvision_reads_images_and_boxes(export, labelled, tmp_path):
    datasets = pytest.importorskip("torchvision.datasets")
    shutil.copytree(export, tmp_path / "Kitti" / "raw")
    theirs = datasets.Kitti(tmp_path)
    theirs.images.sort()
    theirs.targets.sort()
    ours = labelled.select(has="boxes").undistorted()
    for sample, (image, targets) in zip(ours, theirs, strict=True):
        assert np.array_equal(image, sample.image())
        sizes = [target["dimensions"][::-1] for target in targets]
        assert np.allclose(sizes, [box.size for box in sample.boxes()])


@pytest.mark.parametrize(
    ("center", "yaw", "alpha", "rotation_y"),
    [
        ((20, 0, 0), 0, -90, -90),  # ahead, driving away
        ((20, -20, 0), -45, -90, -45),  # to the right, and seen from behind just the same
        ((20, 0, 0), -90, 0, 0),  # crossing to the right
        ((20, 20, 0), 100, -145, 170),  # wraps
    ],
)
def test_angles(center, yaw, alpha, rotation_y, labelled_folder, tmp_path):
    box = {"class": "VanSUV", "center": center, "size": [4, 2, 1.5], "axis": [0, 0, -1]}
    out = export_with({"box_0": {**box, "rot_angle": -np.radians(yaw)}}, labelled_folder, tmp_path)
    ((name, *numbers),) = rows(out)
    assert name == "Car"
    assert np.degrees([float(numbers[2]), float(numbers[13])]) == pytest.approx(
        [alpha, rotation_y], abs=1e-3
    )
    assert [*map(float, numbers[10:13])] == [-center[1], 0.75, 20]


def test_a_frame_without_objects_has_one_dontcare_row(labelled_folder, tmp_path):
    ((name, *numbers),) = rows(export_with({}, labelled_folder, tmp_path))
    assert (name, len(numbers)) == ("DontCare", 14)


def export_with(boxes, labelled_folder, tmp_path):
    folder = shutil.copytree(labelled_folder, tmp_path / "data")
    for path in folder.rglob("*_label3D_*.json"):
        path.write_text(json.dumps(boxes))
    ta.convert(ta.open(folder).select(has="boxes"), tmp_path / "out", to="kitti", limit=1)
    return tmp_path / "out/training/label_2/000000.txt"


def test_a_crop_through_a_box_truncates_it(labelled, tmp_path):
    dataset = labelled[:1].undistorted()
    left, top, right, bottom = dataset[0].boxes()[1].box2d
    width = int(left + right) // 2
    ta.convert(dataset.cropped(left=0, top=0, width=width, height=302), tmp_path, to="kitti")
    row = [*map(float, rows(tmp_path / "training/label_2/000000.txt")[1][1:])]
    assert row[0] == pytest.approx(0.5, abs=0.02)
    assert row[3:7] == pytest.approx([left, top, width - 1, bottom])


def test_the_plane_is_the_road(export, labelled, labelled_truth):
    for key, path in files_of(export, ".txt").items():
        if "boxes" in labelled[key].modalities:
            plane = np.array(rows(path.parents[1] / "planes" / path.name)[3], float)
            up, height = np.split(labelled_truth.world_from_camera(key)[2], [3])
            assert plane[:3] == pytest.approx([-up[1], -up[2], up[0]], abs=0.003)
            assert plane[3] == pytest.approx(height[0], abs=0.04)


def test_the_plane_runs_through_real_points(real_frame, tmp_path):
    ta.convert(real_frame, tmp_path, to="kitti")
    plane = np.array(rows(tmp_path / "training/planes/000000.txt")[3], float)
    x, y, z = real_frame[0].lidar().xyz.T
    lane = (x < 18) & (np.abs(y) < 1.5)
    heights = np.column_stack([-y, -z, x])[lane] @ plane[:3] + plane[3]
    assert lane.sum() > 100 and np.median(np.abs(heights)) < 0.03


def test_lists_and_the_table_of_ids(export, labelled):
    table = list(csv.DictReader((export / "ids.csv").read_text().splitlines()))
    assert [row["key"] for row in table] == labelled.select(has="lidar").keys()
    for row in table:
        assert [row["id"]] in rows(export / f"ImageSets/{row['list']}.txt")
        folder = "testing" if row["list"] == "test" else "training"
        scan = np.fromfile(export / f"{folder}/velodyne/{row['id']}.bin", "<f4").reshape(-1, 4)
        cloud = labelled[row["key"]].lidar()
        assert np.allclose(scan, np.column_stack([cloud.xyz, cloud.reflectance / 255]))
        with Image.open(export / f"{folder}/image_2/{row['id']}.png") as image:
            assert np.array_equal(image, labelled.undistorted()[row["key"]].image())


def test_labelled_test_frames_follow_the_scheme_of_the_split(a2d2, labelled_folder, tmp_path):
    a2d2("convert", labelled_folder, "--to", "kitti", "--split", "xmuda/test", "-o", tmp_path)
    lists = {path.stem: path.read_text() for path in (tmp_path / "ImageSets").iterdir()}
    assert lists == {"train": "", "val": "", "test": "000000\n", "test_labelled": "000000\n"}
    assert (tmp_path / "training/label_2/000000.txt").exists()
    testing = contents(tmp_path / "testing")
    assert len(testing) == 3 and testing.items() < contents(tmp_path / "training").items()


def test_the_test_list_is_not_empty_without_a_test_split(labelled, tmp_path, caplog):
    dataset = labelled.select(has="boxes")[:2]
    scheme = f'[train]\nrest = true\n[val]\nkeys = ["{dataset[1].key}"]'
    (tmp_path / "two.toml").write_text(scheme)
    out = ta.convert(dataset, tmp_path / "out", to="kitti", scheme=tmp_path / "two.toml").out
    assert rows(out / "ImageSets/test.txt") == rows(out / "ImageSets/val.txt") == [["000001"]]
    assert len(contents(out / "testing")) == 3 and "repeats one frame of val" in caplog.text


def test_frames_are_listed_by_the_scheme_that_selected_them(labelled, tmp_path):
    ta.convert(labelled.select(split="xmuda/test"), tmp_path, to="kitti")
    assert not (tmp_path / "ImageSets/train.txt").read_text()
    assert (tmp_path / "ImageSets/test_labelled.txt").read_text()


def test_a_split_that_is_named_like_a_formula_stays_text(labelled, tmp_path):
    (scheme := tmp_path / "splits.toml").write_text('["=SUM(1,2)"]\nrest = true')
    ta.convert(labelled.select(has="boxes")[:1], tmp_path / "out", to="kitti", scheme=scheme)
    with (tmp_path / "out/ids.csv").open(newline="") as file:
        assert [row["list"] for row in csv.DictReader(file)] == ["'=SUM(1,2)"]
