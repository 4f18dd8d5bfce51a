import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

import tasnir_a2d2 as ta
from tasnir_a2d2.export.coco import CocoExport, encode_masks
from tasnir_a2d2.jobs import run
from tests.support import file_of
from tests.tasnir_a2d2.export.outputs import files_of

coco = pytest.importorskip("pycocotools.coco")
cocoeval = pytest.importorskip("pycocotools.cocoeval")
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


@pytest.fixture(scope="module")
def without_instance_files(labelled_folder, tmp_path_factory):
    folder, skipped = tmp_path_factory.mktemp("coco") / "data", shutil.ignore_patterns("*_instance")
    return ta.open(shutil.copytree(labelled_folder, folder, ignore=skipped))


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


def instance_reader(dataset, out):
    ta.convert(dataset, out, to="coco")
    (path,) = out.glob("annotations/instances_*.json")
    return coco.COCO(path)


def test_pycocotools_ignores_detections_in_crowd_regions(without_instance_files, tmp_path):
    sample = without_instance_files[0]
    reader = instance_reader(without_instance_files[:1], tmp_path)
    crowds = reader.loadAnns(reader.getAnnIds(iscrowd=True))
    derived = sample.instances(derived=True)
    in_crowd = sum(reader.annToMask(crowd) for crowd in crowds)
    assert crowds and in_crowd[(derived > 0) & (derived & 1023 == 0)].all()
    found = [
        {key: annotation[key] for key in ("image_id", "category_id", "segmentation")}
        | {"score": 0.5 + 0.4 * annotation["iscrowd"]}
        for annotation in reader.anns.values()
    ]
    evaluation = cocoeval.COCOeval(reader, reader.loadRes(found), "segm")
    evaluation.evaluate()
    judged = [result for result in evaluation.evalImgs if result and result["aRng"] == [0, 1e10]]
    assert sum(result["dtIgnore"][0].sum() for result in judged) == len(crowds)
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)


def test_a_view_leaves_no_objects_of_a_few_pixels(without_instance_files, tmp_path):
    whole = without_instance_files[:1]
    derived = whole[0].instances(derived=True)
    v, u = (int(axis[0]) for axis in np.nonzero(derived == (1 << 10) + 1))
    corner = whole.cropped(left=0, top=0, width=u + 2, height=v + 2)
    for name, view in {"crop": corner, "resize": whole.resized(width=120, height=76)}.items():
        reader, derived = instance_reader(view, tmp_path / name), view[0].instances(derived=True)
        assert np.unique(derived[derived & 1023 > 0], return_counts=True)[1].min() < 16
        annotations = reader.anns.values()
        assert all(a["iscrowd"] or a["area"] >= 16 for a in annotations)
        classes = sum(reader.annToMask(a) * a["category_id"] for a in annotations)
        assert np.array_equal(classes, derived >> 10)


def test_a_stored_index_of_0_is_an_object(labelled_folder, tmp_path):
    folder = shutil.copytree(labelled_folder, tmp_path / "data")
    path = file_of(folder, ta.open(folder)[0].key, "instance", ".png")
    stored = cv2.imread(path, -1)
    cv2.imwrite(path, stored - (stored > 0))
    reader = instance_reader(ta.open(folder)[:1], tmp_path / "out")
    assert len(reader.getAnnIds(iscrowd=False)) == len(reader.anns) == len(np.unique(stored)) - 1


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (40, 30), (1208, 1920)])
def test_run_lengths_area_and_box_are_those_of_pycocotools(shape):
    ids = np.zeros(shape, np.uint8)
    ids[-30:, -20:] = np.random.default_rng(0).integers(1, 4, ids[-30:, -20:].shape)
    ids[2:5, 3:9] = 7
    found = dict(encode_masks(ids, background=255))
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
    for ending in ".png", ".json":
        files_of(out, ending)["20181108_141609/front_center/1204"].unlink()
    with pytest.raises(ta.FramesFailedError):
        ta.convert(ta.open(folder), out, to="coco")
    assert [path.exists() for path, _ in painted(out, "stuff").values()] == [True] * 5


def test_a_scheme_file_is_found_from_a_workers_folder(labelled, tmp_path, monkeypatch):
    (tmp_path / "mine.toml").write_text("[everything]\nrest = true\n")
    monkeypatch.chdir(tmp_path)
    job = CocoExport(scheme="mine.toml")
    monkeypatch.chdir(tmp_path.parent)
    assert (
        run(job, labelled[:1], tmp_path / "a").out / "annotations/stuff_everything.json"
    ).exists()


def test_chosen_classes_become_the_categories(real_frame, tmp_path):
    ta.convert(real_frame, tmp_path, to="coco", objects=["Traffic sign", "car"])
    ((_, objects),) = painted(tmp_path, "instances").values()
    label = real_frame[0].label()
    for number, name in enumerate(["Traffic sign", "Car"], 1):
        masks = [mask for category, mask in objects if category == {"id": number, "name": name}]
        assert np.array_equal(sum(masks), label == real_frame.taxonomy.index(name))
    with pytest.raises(ta.RequestError, match=r"other settings \(objects"):
        ta.convert(real_frame, tmp_path, to="coco", objects=["Car", "Traffic sign"])


def test_3d_boxes_need_no_label(labelled_folder, tmp_path):
    skipped = shutil.ignore_patterns("label", "instance")
    dataset = ta.open(shutil.copytree(labelled_folder, tmp_path / "data", ignore=skipped))[:1]
    ta.convert(dataset, tmp_path / "out", to="coco", objects="boxes")
    (path,) = tmp_path.glob("out/annotations/*.json")
    reader = coco.COCO(path)
    assert len(reader.cats) == 14
    names = [reader.cats[a["category_id"]]["name"] for a in reader.anns.values()]
    assert names == [box.category for box in dataset[0].boxes()]


def test_polygons_cover_the_pixels_of_the_masks(real_frame, tmp_path):
    ta.convert(real_frame, tmp_path, to="coco", objects="Car,Truck,Traffic sign,Poles")
    exact, traced = (
        coco.COCO(tmp_path / f"annotations/{folder}instances_train.json")
        for folder in ("", "polygons/")
    )
    assert len(exact.anns) > 20
    for one, other in zip(exact.anns.values(), traced.anns.values(), strict=True):
        assert isinstance(other["segmentation"], dict if one["iscrowd"] else list)
        assert rle.iou([exact.annToRLE(one)], [traced.annToRLE(other)], [0]) > 0.93


def test_an_object_of_the_full_height_has_pycocotools_run_lengths(tmp_path):
    label = np.zeros((20, 12), np.uint8)
    label[:, 3:7] = label[:9, 7] = label[:, 9:] = 1
    sample = ta.Sample.from_arrays(label, label=label, taxonomy=["ground", "pole"])
    ta.convert(sample, tmp_path, to="coco", objects="pole")
    reader = coco.COCO(tmp_path / "annotations/instances_all.json")
    for annotation, side in zip(reader.anns.values(), (False, True), strict=True):
        theirs = rle.encode(np.asfortranarray(label * ((np.arange(12) > 8) == side)))
        assert annotation["segmentation"]["counts"] == theirs["counts"].decode()
