"""What 255 and black mean, classes with several values, and labels that are stored as shapes."""

import base64
import json
import pickle

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

import tasnir_a2d2 as ta

TWO = ["soil", "plant"]


def write_masks(folder, *masks):
    for number, mask in enumerate(masks):
        folder.write(f"images/{number}.png", folder.rgb)
        folder.write(f"masks/{number}.png", mask)


def first_label(dataset):
    return dataset[0].label()


def with_palette(mask):
    (image := Image.fromarray(mask // 255)).putpalette([0, 0, 0, 255, 255, 255])
    return image


@pytest.mark.parametrize(
    "save", [np.asarray, with_palette, lambda m: np.dstack([m] * 3), lambda m: m.astype(np.uint16)]
)
def test_masks_of_0_and_255_keep_their_foreground(folder, save):
    plant = (folder.ids > 0).astype(np.uint8)
    write_masks(folder, *[save(plant * 0)] * 70, save(plant * 255))  # the foreground is rare
    dataset = folder.open(classes=TWO)
    assert not dataset[0].label().any()
    assert np.array_equal(dataset[-1].label(), plant)
    assert np.array_equal(folder.follow(folder.error())[-1].label(), plant)


def test_255_beside_both_ids_is_ignored(folder):
    masks = [np.uint8(values)[folder.ids] for values in ([0, 0, 255], [0, 1, 255])]
    write_masks(folder, *masks)
    for sample, mask in zip(folder.open(classes=TWO), masks, strict=True):
        assert np.array_equal(sample.label(), mask)


@pytest.mark.parametrize(
    ("classes", "other"), [(TWO, [0, 1, 1]), (["a"], [0, 0, 0]), ([*"abc"], [0, 255, 0])]
)
def test_255_that_could_be_either_is_asked_about(folder, classes, other):
    write_masks(folder, (mask := np.uint8([0, 255, 255])[folder.ids]), np.uint8(other)[folder.ids])
    message = folder.error(first_label, classes=classes)
    assert "ignore = 255" in message
    assert 255 not in folder.follow(message)[0].label()
    folder.write("dataset.toml", "ignore = 255")
    assert np.array_equal(folder.open(classes=classes)[0].label(), mask)


def test_black_is_ignored_only_where_it_is_no_background(folder):
    colors = np.uint8([[0, 0, 0], [255, 0, 0], [0, 255, 0]])
    folder.write("dataset.toml", 'classes = { crop = "#ff0000", weed = "#00ff00" }')
    write_masks(folder, colors[folder.ids])
    assert np.array_equal(folder.open()[0].label(), np.uint8([255, 0, 1])[folder.ids])
    sparse = np.where(np.arange(32) < 8, folder.ids, 0)
    write_masks(folder, colors[sparse])
    assert np.array_equal(folder.follow(folder.error(first_label))[0].label(), sparse)


@pytest.mark.parametrize(
    ("classes", "values"),
    [
        ("{ a = 0, b = [7, 9] }", [0, 7, 9]),
        ('{ a = "#000000", b = ["#ff0000", "#00ff00"] }', [[0, 0, 0], [255, 0, 0], [0, 255, 0]]),
    ],
)
def test_a_class_can_have_several_values(folder, classes, values):
    write_masks(folder, np.uint8(values)[folder.ids])
    folder.write("dataset.toml", f"classes = {classes}")
    assert np.array_equal(folder.open()[0].label(), folder.ids > 0)


@pytest.mark.parametrize("values", [[0, 128, 255], [[0, 0, 0], [0, 0, 200], [90, 0, 0]]])
def test_the_suggestion_for_unknown_values_reads_them(folder, values):
    write_masks(folder, np.uint8(values)[folder.ids])
    described = folder.follow(folder.error(first_label, classes=[*"abc"]))
    assert described.taxonomy.names == ("a", "b", "c")
    assert np.array_equal(described[0].label(), folder.ids)


def test_palettes_that_were_numbered_anew_are_refused(folder):
    plant = (folder.ids > 0).astype(np.uint8)
    masks = [Image.fromarray(plant), Image.fromarray(1 - plant)]
    masks[0].putpalette([0, 0, 0, 255, 0, 0])
    masks[1].putpalette([255, 0, 0, 0, 0, 0])
    write_masks(folder, *masks)
    assert "indices and colours disagree" in folder.error(first_label, classes=TWO)


def coco(name, *segmentations):
    """Roboflow's categories: the first is only the parent of the others."""
    names = ["things", "crop", "weed"]
    parents = ["none", "things", "things"]
    return json.dumps(
        {
            "images": [{"id": 5, "file_name": name, "width": 32, "height": 24}],
            "categories": [
                {"id": i, "name": n, "supercategory": parents[i]} for i, n in enumerate(names)
            ],
            "annotations": [
                {"image_id": 5, "category_id": category, "segmentation": shape}
                for category, shape in segmentations
            ],
        }
    )


def square(left, top, side):
    return [[left, top, left + side, top, left + side, top + side, left, top + side]]


@pytest.fixture
def nested():
    """A small weed in front of a large crop."""
    label = np.zeros((24, 32), np.uint8)
    label[2:18, 2:18], label[4:8, 4:8] = 1, 2
    return label


@pytest.mark.parametrize("form", ["polygon", "compressed", "counts"])
def test_coco(folder, nested, form, tmp_path):
    weed = rle.encode(np.asfortranarray(nested == 2))
    shape = {
        "polygon": square(4, 4, 4),
        "compressed": weed | {"counts": weed["counts"].decode()},
        "counts": {"size": [24, 32], "counts": [100, *[4, 20] * 3, 4, 592]},
    }[form]
    for split in "train", "valid":
        folder.write(f"{split}/1.jpg", folder.rgb)
    folder.write("train/_annotations.coco.json", coco("1.jpg", (2, shape), (1, square(2, 2, 16))))
    folder.write("valid/_annotations.coco.json", coco("1.jpg", (1, square(0, 0, 32))))
    dataset = pickle.loads(pickle.dumps(folder.open()))
    assert (dataset.taxonomy.names, dataset.unread) == (("background", "crop", "weed"), ())
    assert np.array_equal(dataset["train/1"].label(), nested)
    assert (dataset["val/1"].label() == 1).all()
    pack = ta.open(ta.convert(dataset, tmp_path / "pack", to="hdf5").out)
    assert np.array_equal(pack["train/1"].label(), nested)


def test_coco_files_name_their_splits_and_may_not_overlap(folder):
    folder.frames("images/{id}.jpg", ids="123")
    folder.write("annotations/instances_train.json", coco("1.jpg", (1, square(2, 2, 9))))
    folder.write("annotations/instances_val.json", coco("images\\2.jpg", (1, square(2, 2, 9))))
    folder.write("annotations/boxes.json", coco("3.jpg", (1, [])))
    assert folder.open().keys() == ["other/3", "train/1", "val/2"]
    assert folder.unread() == {"annotations/boxes.json": 1}
    folder.write("annotations/more.json", coco("1.jpg", (2, square(2, 2, 9))))
    assert "both label images/1.jpg" in folder.error()


def test_a_coco_box_without_a_mask_is_not_painted_as_background(folder):
    folder.frames("{id}.jpg", ids="1")
    folder.write("result.json", coco("1.jpg", (1, square(2, 2, 9)), (2, [])))
    assert "a weed of 1.jpg has a box, but no mask" in folder.error(first_label)


def labelme(*shapes):
    entries = [
        dict(zip(["label", "shape_type", "points", "mask"], s, strict=False)) for s in shapes
    ]
    return json.dumps({"shapes": entries, "imageWidth": 32, "imageHeight": 24, "imageData": None})


def test_labelme(folder, nested):
    patch = base64.b64encode(cv2.imencode(".png", np.ones((4, 4), np.uint8))[1]).decode()
    crop = "crop", "polygon", [[2, 2], [17, 2], [17, 17], [2, 17]]
    folder.frames("{id}.jpg", ids="123")
    folder.write("1.json", labelme(crop, ("weed", "rectangle", [[7, 7], [4, 4]])))
    folder.write("2.json", labelme(crop, ("weed", "mask", [[4, 4], [7, 7]], patch)))
    for classes in None, ["soil", "Crop", "Weed"]:
        dataset = folder.open(classes=classes)
        assert [len(sample.modalities) for sample in dataset] == [2, 2, 1]
        assert all(np.array_equal(sample.label(), nested) for sample in dataset[:2])
    folder.write("labels.txt", "car\ncrop\nweed")  # no car is drawn, but it is no background
    assert folder.open().taxonomy.names == ("background", "car", "crop", "weed")
    (folder.root / "labels.txt").unlink()
    assert "no class for the pixels" in folder.error(classes=["crop", "weed"])
    assert "'weed', which is none" in folder.error(first_label, classes=["soil", "crop"])
    folder.write("1.json", labelme(crop)[:-9])
    assert "1.json: cannot be read" in folder.error(first_label)
    assert np.array_equal(folder.open()[1].label(), nested)


def test_predictions_of_0_and_255_follow_the_order_of_the_classes(folder, tmp_path):
    write_masks(folder, np.uint8([0, 255, 255])[folder.ids])
    folder.write("dataset.toml", "classes = { plant = 255, soil = 0 }")
    result = ta.evaluate(folder.open(), predictions=folder.root / "masks", split="all")
    assert result.miou == 100
