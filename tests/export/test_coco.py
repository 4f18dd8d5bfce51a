import shutil

import numpy as np
import pytest
from PIL import Image

import tasnir_a2d2 as ta
from tasnir_a2d2.export.coco import Coco
from tasnir_a2d2.export.rle import masks
from tasnir_a2d2.jobs import run

coco = pytest.importorskip("pycocotools.coco")
rle = pytest.importorskip("pycocotools.mask")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


def painted(out, kind):
    """By key: the image's file, and its annotations' categories and masks."""
    found = {}
    for path in out.glob(f"annotations/{kind}_*.json"):
        reader = coco.COCO(path)
        assert list(reader.anns) == list(range(1, len(reader.dataset["annotations"]) + 1))
        for image in reader.imgs.values():
            annotations = reader.imgToAnns[image["id"]]
            pairs = [(reader.cats[a["category_id"]], reader.annToMask(a)) for a in annotations]
            found[image["key"]] = out / "images" / image["file_name"], pairs
    return found


def label_from(classes, sample):
    label = np.full(sample.size[::-1], ta.IGNORE)
    for category, mask in classes:
        assert (label[mask > 0] == ta.IGNORE).all()
        label[mask > 0] = sample.taxonomy.index(category["name"])
    return label


@pytest.mark.parametrize("source", ["labelled", "real"])
def test_masks_come_back_equal(source, request, tmp_path):
    dataset = request.getfixturevalue(source).select(has=["image", "label"]).relabeled("a2d2-18")
    ta.convert(dataset, tmp_path, to="coco")
    stuff, things = painted(tmp_path, "stuff"), painted(tmp_path, "instances")
    assert sorted(stuff) == sorted(things) == sorted(dataset.keys())
    for sample in dataset:
        path, classes = stuff[sample.key]
        assert path.read_bytes() == sample.encoded()
        assert np.array_equal(label_from(classes, sample), sample.label())
        instances = sample.instances(derived=source == "real")
        values = np.unique(instances[instances > 0])
        for value, (category, mask) in zip(values, things[sample.key][1], strict=True):
            assert category["id"] == value >> 10 and np.array_equal(mask, instances == value)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (40, 30), (1208, 1920)])
def test_run_lengths_area_and_box_are_those_of_pycocotools(shape):
    ids = np.zeros(shape, np.uint8)
    ids[-30:, -20:] = np.random.default_rng(0).integers(1, 4, ids[-30:, -20:].shape)
    ids[2:5, 3:9] = 7
    found = dict(masks(ids, background=255))
    assert list(found) == np.unique(ids).tolist()
    for value, ours in found.items():
        theirs = rle.encode(np.asfortranarray(ids == value, np.uint8))
        assert ours["segmentation"]["counts"] == theirs["counts"].decode()
        assert (ours["area"], ours["bbox"]) == (rle.area(theirs), rle.toBbox(theirs).tolist())


def test_a_view_changes_images_and_masks_together(labelled, tmp_path):
    dataset = labelled[:1].undistorted().resized(width=100, height=60)
    ta.convert(dataset, tmp_path, to="coco")
    ((path, classes),) = painted(tmp_path, "stuff").values()
    with Image.open(path) as image:
        assert np.array_equal(image, dataset[0].image())
    assert classes
    assert all(np.array_equal(m, dataset[0].label() == c["id"] - 1) for c, m in classes)


def test_an_image_folder_gives_its_own_classes_and_splits(real_data, tmp_path):
    dataset = ta.open(real_data / "camvid").select(split="val")[:2]
    ta.convert(dataset, tmp_path, to="coco")
    assert [path.name for path in tmp_path.glob("annotations/*.json")] == ["stuff_val.json"]
    stuff = painted(tmp_path, "stuff")
    for sample in dataset:
        path, classes = stuff[sample.key]
        assert path.read_bytes() == sample.encoded()
        assert np.array_equal(label_from(classes, sample), sample.label())


def test_no_annotations_outlive_their_images(labelled_folder, tmp_path):
    folder, out = shutil.copytree(labelled_folder, tmp_path / "data"), tmp_path / "out"
    ta.convert(ta.open(folder), out, to="coco")
    assert (out / "annotations/stuff_val.json").exists()
    for path in folder.rglob("20181108141609_camera_*.png"):
        path.write_bytes(b"damaged")
    for path in out.glob("images/**/*"):
        if "141609" in str(path) and path.is_file():
            path.unlink()
    with pytest.raises(ta.FramesFailedError):
        ta.convert(ta.open(folder), out, to="coco")
    assert [path.exists() for path, _ in painted(out, "stuff").values()] == [True] * 5


def test_a_scheme_file_is_found_from_a_workers_folder(labelled, tmp_path, monkeypatch):
    (tmp_path / "mine.toml").write_text("[everything]\nrest = true\n")
    monkeypatch.chdir(tmp_path)
    job = Coco(scheme="mine.toml")
    monkeypatch.chdir(tmp_path.parent)
    assert (
        run(job, labelled[:1], tmp_path / "a").out / "annotations/stuff_everything.json"
    ).exists()
