import csv
import shutil

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.support import edit_json
from tests.tasnir_a2d2.export.outputs import files_of, manifest

yaml = pytest.importorskip("yaml")


def rows(path):
    return [np.array(line.split(), float) for line in path.read_text().splitlines()]


def corners(row, size):
    center, extent = row[-4:].reshape(2, 2) * size
    return np.concatenate([center - extent / 2, center + extent / 2])


@pytest.fixture(scope="module")
def trained(labelled, ultralytics_reader, tmp_path_factory):
    root = tmp_path_factory.mktemp("yolo")
    ta.convert(labelled, root / "detect", to="yolo", objects="Car,Traffic sign,Pedestrian")
    ta.convert(labelled, root / "segment", to="yolo", segment=True)
    ta.convert(labelled, root / "coco", to="coco")
    return root, ultralytics_reader(root)


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_ultralytics_trains_an_epoch_and_rejects_no_label(task, trained):
    root, found = trained
    table = csv.DictReader((root / task / "ids.csv").read_text().splitlines())
    labels = {
        row["id"]: len(rows(root / task / f"labels/{row['list']}/{row['id']}.txt"))
        for row in table
        if row["list"] != "test"
    }
    assert {stem: len(boxes) for stem, boxes in found[task].items()} == labels
    assert sum(labels.values()) > 10 and (root / f"{task}-run/weights/last.pt").exists()


@pytest.mark.parametrize("saved", ["labels", "predictions.json"])
@pytest.mark.parametrize(("export", "task"), [("detect", "boxes2d"), ("segment", "instances")])
def test_what_ultralytics_saves_comes_back(export, task, saved, trained, labelled):
    root, _ = trained
    predictions = root / f"{export}-predictions" / saved
    result = ta.evaluate(labelled, predictions=predictions, export=root / export, task=task)
    assert result.map_50 > (99 if task == "boxes2d" else 90)


def test_ultralytics_converts_the_coco_export_to_the_same_polygons(trained):
    root, _ = trained
    converted = sorted(root.glob("converted/labels/*/*.txt"))
    assert {path.parent.name for path in converted} == {"train", "val", "test"}
    for path in converted:
        ours = root / "segment/labels" / path.parent.name / path.name.partition("-")[2]
        for one, other in zip(rows(path), rows(ours), strict=True):
            assert one == pytest.approx(other, abs=1e-5)


def test_boxes_and_polygons_are_those_of_the_instances(real_frame, tmp_path):
    sample = real_frame[0]
    boxes, polygons = (
        rows(files_of(out, ".txt")[sample.key])
        for segment in (False, True)
        for out in [ta.convert(real_frame, tmp_path / str(segment), to="yolo", segment=segment).out]
    )
    instances = sample.instances()
    for value, box, polygon in zip(np.unique(instances)[1:], boxes, polygons, strict=True):
        mask = (instances == value).astype(np.uint8)
        x, y, width, height = cv2.boundingRect(mask)
        assert box[0] == polygon[0] == (value >> 10) - 1
        assert corners(box, sample.size) == pytest.approx([x, y, x + width, y + height], abs=0.01)
        pixels = (polygon[1:].reshape(-1, 2) * sample.size).astype(np.int32)
        drawn = cv2.fillPoly(np.zeros_like(mask), [pixels], 1)
        assert (drawn & mask).sum() / (drawn | mask).sum() > 0.98


def test_3d_boxes_are_clipped_to_the_image(labelled_folder, tmp_path):
    def replace_boxes(boxes):
        boxes.clear()
        car = {"class": "VanSUV", "size": [4, 2, 1.5], "axis": [0, 0, 1], "rot_angle": 0}
        for number, center in enumerate([(3, 2, -1), (-9, 0, 0), (10, 30, 0)]):
            boxes[f"box_{number}"] = car | {"center": center}

    folder = shutil.copytree(labelled_folder, tmp_path / "data")
    for path in folder.rglob("*_label3D_*.json"):
        edit_json(path, replace_boxes)
    sample = ta.open(folder).undistorted()[0]
    out = ta.convert(sample, tmp_path / "out", to="yolo", objects="boxes").out
    (row,) = rows(files_of(out, ".txt")[sample.key])
    (fx, _, cx), (_, fy, cy), _ = sample.camera.matrix
    expected = [0, cy + fy * 0.25 / 5 + 0.5, cx - fx * 1 / 5 + 0.5, sample.size[1]]
    assert corners(row, sample.size) == pytest.approx(expected, abs=0.01)
    assert yaml.safe_load((out / "data.yaml").read_text())["names"][row[0]] == "VanSUV"


def test_a_folder_of_images_needs_its_classes_named(a2d2, real_data, tmp_path):
    command = "convert", real_data / "camvid", "--to", "yolo", "--limit", 1, "-o"
    assert "name their classes with --objects" in a2d2(*command, tmp_path / "a", status=1).output
    name = ta.open(real_data / "camvid").taxonomy.names[1]
    a2d2(*command, tmp_path / "b", "--objects", f" {name.upper()},", "--segment")
    assert manifest(tmp_path / "b")["settings"]["objects"] == [name]
    assert rows(next(tmp_path.glob("b/labels/*/*.txt")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objects": "Trafic sign"}, "nearest is 'Traffic sign'"),
        ({"objects": ["Car", "car"]}, "once each"),
        ({"objects": ""}, "once each"),
        ({"objects": "boxes", "segment": True}, "no masks"),
    ],
)
def test_a_wrong_choice_is_refused_before_anything_is_written(options, message, labelled, tmp_path):
    with pytest.raises(ta.RequestError, match=message):
        ta.convert(labelled, tmp_path / "out", to="yolo", **options)
    assert not (tmp_path / "out").exists()


@pytest.fixture
def warehouse(tmp_path):
    label, folder = np.arange(3, dtype=np.uint8).repeat(200).reshape(30, 20), tmp_path / "data"
    for split in "train", "valid":
        (folder / split).mkdir(parents=True)
        for kind in "image", "label":
            cv2.imwrite(folder / split / f"a_{kind}.png", label)
    (folder / "dataset.toml").write_text(
        'classes = ["floor", "boxes", "shelf"]\n'
        'image = "{split}/{id}_image.png"\nlabel = "{split}/{id}_label.png"'
    )
    return folder


@pytest.mark.parametrize("names", [["boxes"], ["shelf", "floor"]])
def test_a_folders_own_classes_and_validation_split(names, warehouse, a2d2, tmp_path):
    options = [word for name in names for word in ("--objects", name)]
    a2d2("convert", warehouse, "--to", "yolo", "-o", tmp_path / "out", *options)
    assert [*yaml.safe_load((tmp_path / "out/data.yaml").read_text())["names"].values()] == names
    assert len(rows(tmp_path / "out/labels/val/valid-a.txt")) == len(names)


def test_odd_file_names_can_be_saved_as_keys_and_are_refused_if_not_utf_8(warehouse, tmp_path):
    for split, stem in ("train", "a "), ("valid", "caf\udce9"):
        for kind in "image", "label":
            (warehouse / split / f"a_{kind}.png").rename(warehouse / split / f"{stem}_{kind}.png")
    ta.table(dataset := ta.open(warehouse), tmp_path / "keys.txt")
    assert dataset.select(keys=tmp_path / "keys.txt").keys() == ["train/a ", "valid/caf\udce9"]
    with pytest.raises(ta.DataError, match=r"caf.* is not valid UTF-8"):
        ta.convert(dataset, tmp_path / "out", to="yolo", objects="shelf")
