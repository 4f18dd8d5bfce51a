"""Folders in the layouts of data sets and labelling tools, with their class files and lists."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import devkit
import tasnir_a2d2 as ta

CLASSES = ["background", "a", "b"]
COLORS = np.uint8([[0, 0, 0], [250, 50, 83], [61, 245, 61]])


def assert_labelled(folder, keys, **options):
    dataset = folder.open(**options)
    assert dataset.keys() == keys
    for sample in dataset:
        assert np.array_equal(sample.label(), folder.ids)
    assert not dataset.unread
    return dataset


def write_lists(folder, place=""):
    folder.write(f"{place}train.txt", "1\n")
    folder.write(f"{place}val.txt", "2\n")
    folder.write(f"{place}trainval.txt", "1\n2\n")


@pytest.mark.parametrize("top", ["", "data/my set/"])
@pytest.mark.parametrize(
    "patterns",
    [
        "{split}/{id}.png {split}annot/{id}.png",
        "img_dir/{split}/{id}.jpg ann_dir/{split}/{id}.png",
        "images/{split}/{id}.jpg annotations/{split}/{id}.png",
        "{split}/inputs/{id}.png {split}/targets/{id}.png",
        "{split}/{id}.png {split}_truth/{id}_L.png",
        "{split}/{id}_sat.jpg {split}/{id}_m.png",
        "{split}/{id}.jpg {split}/{id}.png",
        "{split}/{id}.png {split}_labels/{id}_L.png",
        "{split}/{split}-org-img/{id}.jpg {split}/{split}-label-img/{id}_lab.png",
        "{split}/image_2/{id}.png {split}/semantic/{id}.png",
        "{split}/JPEGImages/{id}.jpg {split}/SegmentationClass/{id}.png",
        "JPEGImages/{split}/{id}.jpg SegmentationClass/{split}/{id}.png",
        "semantic_set/{split}/original/{id}.jpg semantic_set/{split}/label_images/{id}.png",
    ],
)
def test_masks_are_found_by_a_layout_or_by_their_content(folder, top, patterns):
    image, label = (top + pattern for pattern in patterns.split())
    folder.frames(image, None, label, splits=["train", "valid"], ids=["1"])
    assert_labelled(folder, ["train/1", "val/1"], classes=CLASSES)
    assert np.array_equal(folder.follow(folder.error())[0].label(), folder.ids)


def test_a_second_folder_of_photographs_is_no_label(folder):
    folder.frames("left/{id}.png")
    folder.frames("targets/{id}.png")
    assert {sample.modalities for sample in folder.open()} == {("image",)}


@pytest.mark.parametrize("masks", ["targets/other_{id}9.png", "2/x{id}0.png"])
def test_masks_that_fit_no_image_are_not_taken_for_photographs(folder, masks):
    folder.frames("1/{id}.png", None, masks)
    assert "look like NIR or labels" in folder.error()


def test_pascal_voc(folder):
    folder.frames("VOC2012/JPEGImages/{id}.jpg", ids="123")
    for name in "12":
        (mask := Image.fromarray(folder.ids)).putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
        for kind in "Class", "Object":
            folder.write(f"VOC2012/Segmentation{kind}/{name}.png", mask)
    folder.write("VOC2012/Annotations/1.xml", "<annotation/>")
    folder.write("VOC2012/ImageSets/Main/train.txt", "2\n3\n")
    write_lists(folder, "VOC2012/ImageSets/Segmentation/")
    dataset = folder.open(classes=CLASSES)
    assert (dataset.keys(), dataset.unread) == (["other/3", "train/1", "val/2"], ())
    assert np.array_equal(dataset[1].label(), folder.ids)
    assert folder.follow(folder.error()).keys() == dataset.keys()


def test_cvat(folder):
    folder.frames("JPEGImages/{id}.PNG")
    for name in "12":
        folder.write(f"SegmentationClass/{name}.png", COLORS[folder.ids])
    lines = [f"{name}:{r},{g},{b}::" for name, (r, g, b) in zip(CLASSES, COLORS, strict=True)]
    folder.write("labelmap.txt", "\n".join(["# label:color_rgb:parts:actions", *lines]))
    folder.write("ImageSets/Segmentation/default.txt", "1\n2\n")
    assert assert_labelled(folder, ["all/1", "all/2"]).taxonomy.names == tuple(CLASSES)
    assert assert_labelled(folder, ["all/1", "all/2"], classes=[*"xyz"]).taxonomy.names[0] == "x"


def test_roboflow(folder):
    ids = ["depth_ir_jpg.rf.0a1b2c", "test-7_png.rf.ff3e"]
    folder.frames("{split}/{id}.jpg", None, "{split}/{id}_mask.png", ["train", "valid"], ids)
    for split in "train", "valid":
        folder.write(f"{split}/_classes.csv", "Pixel Value, Class\n0, background\n1, a\n2, b")
    folder.write("README.roboflow.txt", "")
    keys = [f"{split}/{id_}" for split in ("train", "val") for id_ in ids]
    assert assert_labelled(folder, keys).taxonomy.names == tuple(CLASSES)
    folder.write("valid/_classes.csv", "Pixel Value, Class\n0, background\n1, b\n2, a")
    assert "list different classes" in folder.error()


def test_two_exports_with_the_same_names_keep_all_frames(folder):
    folder.frames(
        "{split}/JPEGImages/{id}.jpg", None, "{split}/SegmentationClass/{id}.png", "ab", "1"
    )
    assert_labelled(folder, ["all/a/1", "all/b/1"], classes=CLASSES)


@pytest.mark.parametrize("top", ["{split}2017/", "{split}Data/", "{split}"])
def test_a_split_may_be_joined_to_other_text(folder, top):
    folder.frames(top + "images/{id}.jpg", None, top + "masks/{id}.png", ["train", "val"])
    assert list(folder.open(classes=CLASSES).splits()) == ["train", "val"]


def test_tas500s_layout_with_nir_keeps_it_and_a_stray_file_changes_nothing(folder):
    ids = ["1564661234567890123"]
    folder.frames("val/{id}.png", "nir_example.png", "val_labels_ids/{id}.png", ids=ids)
    assert (folder.open().taxonomy.name, folder.unread()) == ("tas500", {"nir_example.png": 1})
    folder.frames(None, "val_nir/{id}.png", ids=ids)
    assert "nir" in folder.open(classes="tas500")[0].modalities


def test_other_classes_replace_the_ids_of_cityscapes(folder):
    folder.frames(
        "leftImg8bit/val/{id}_leftImg8bit.png", None, "gtFine/val/{id}_gtFine_labelIds.png"
    )
    assert_labelled(folder, ["val/1", "val/2"], classes=CLASSES)


def test_a_second_folder_of_other_masks_is_reported(folder):
    folder.frames("images/{id}.jpg", None, "labels_ids/{id}.png")
    for name in "12":
        folder.write(f"masks/{name}.png", np.eye(24, 32, dtype=np.uint8))
    assert folder.unread(classes=CLASSES) == {"masks/1.png": 2}


def test_a_list_names_no_frame_of_another_folder_and_the_rest_is_for_training(folder):
    folder.frames("{split}/{id}.jpg", splits="ab", ids="1")
    folder.write("a/2.jpg", folder.rgb)
    folder.write("val.txt", "b/1.jpg\nc/2.jpg")
    assert folder.open().keys() == ["train/a/1", "train/a/2", "val/b/1"]


def test_goose_with_goose_ex(folder):
    for number, camera in enumerate(["windshield_vis", "front", "camera_left", "realsense"]):
        image, label = f"images/val/s/{{id}}_{camera}.png", "labels/val/s/{id}_labelids.png"
        folder.frames(image, None, label, ids=[number])
    folder.write("goose_label_mapping.csv", "")
    assert_labelled(folder, [f"val/s/{number}" for number in range(4)])


def test_the_test_split_of_goose_needs_no_labels(folder):
    folder.frames("images/test/s/{id}_windshield_vis.png")
    assert folder.open().keys() == ["test/s/1", "test/s/2"]


def test_freiburg_forest(folder):
    colors = np.uint8([[170, 170, 170], [0, 60, 0], [102, 102, 51]])
    for id_, ending in ("b1-1", "_Clipped"), ("b2-2", "_mask"):
        folder.write(f"train/rgb/{id_}_Clipped.jpg", folder.rgb)
        folder.write(f"train/GT_color/{id_}{ending}.png", colors[folder.ids])
        for name in "nir_gray", "nir", "nir_color", "depth_gray", "evi_gray", "nrg":
            folder.write(f"train/{name}/{id_}.png", folder.nir)
    dataset = folder.open()
    assert (dataset.keys(), dataset.unread) == (["train/b1-1", "train/b2-2"], ())
    for sample in dataset:
        assert np.array_equal(sample.nir(), folder.nir)
        assert np.array_equal(sample.label(), np.where(folder.ids, 2, 0))
    assert dataset.taxonomy.names[2] == "vegetation"


def test_a_known_layout_is_a_dataset_toml(folder):
    folder.frames("JPEGImages/{id}.jpg", None, "SegmentationClass/{id}.png")
    shutil.copy(
        Path(devkit.__file__).parent / "datasets/image_folder/layouts/pascal-voc.toml",
        folder.root / "dataset.toml",
    )
    assert_labelled(folder, ["all/1", "all/2"], classes=CLASSES)


def test_other_numbers_than_tas500s_do_not_get_its_classes(folder):
    folder.frames("val/{id}.png", None, "val_labels_ids/{id}.png")
    assert "nothing says what their values mean" in folder.error()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "background\r\na\r\nb\r\n\r\n"),
        ("labels.txt", "__ignore__\nbackground\na\nb"),
        ("classes.json", '["background", "a", "b"]'),
        ("classes.txt", "0 background\n1 a\n2 b"),
        ("labelmap.txt", "background: 0\na: 1\nb: 2"),
        ("classes.csv", '\ufeff"id";"name"\n0;"background"\n1;"a"\n2;"b"\n;\n'),
        ("class_dict.csv", "name,r,g,b\nbackground, 0, 0, 0\na, 250, 50, 83\nb, 61, 245, 61"),
        ("classes.csv", "B,G,R,name,id\n0,0,0,background,0.0\n83,50,250,a,1\n61,245,61,b,2"),
        ("classes.csv", "id,category,name\n0,void,background\n1,flat,a\n2,air,b\n255,void,ignore"),
        ("classes.csv", "name\nbackground\na\nb"),
        ("classes.txt", "background 0\na 1\nb 2"),
        ("label_colors.txt", "0 0 0 background\n250 50 83\ta\n61 245 61 b"),
        ("classes.csv", "0,background,#000000\n1,a,#fa3253\n2,b,#3DF53D"),
    ],
)
def test_class_files(folder, name, text):
    folder.frames("images/{id}.png", None, "masks/{id}.png")
    folder.write(name, text)
    if "250" in text or "#" in text:
        folder.write("masks/2.png", COLORS[folder.ids])
    assert assert_labelled(folder, ["all/1", "all/2"]).taxonomy.names == tuple(CLASSES)


def test_names_in_a_class_file_may_end_in_a_number(folder):
    folder.frames("images/{id}.png", None, "masks/{id}.png")
    folder.write("classes.txt", "Car 1\nCar 2\nbus")
    assert folder.open().taxonomy.names == ("Car 1", "Car 2", "bus")


@pytest.mark.parametrize(
    ("name", "text"), [("classes.txt", "a\nb"), ("dataset.toml", 'classes = ["a", "b"]')]
)
def test_classes_without_a_label_are_an_error(folder, name, text):
    folder.frames("images/{id}.jpg")
    folder.write("labels/1.txt", "0 0.5 0.5 0.1 0.1")
    folder.write(name, text)
    assert "no frame has a label" in folder.error()


@pytest.mark.parametrize(
    "line",
    [
        "{}",
        "{}.jpg",
        "\ufeffimages/{}.jpg masks/{}.png\r\n",
        "C:\\set\\images\\{}.jpg",
        "/x/images/{}.jpg,1",
    ],
)
def test_split_lists(folder, line):
    folder.frames("images/{id}.jpg", None, "masks/{id}.png", ids=["a1", "a.2"])
    folder.write("splits/train.txt", line.replace("{}", "a1"))
    folder.write("splits/Validation.txt", line.replace("{}", "a.2"))
    assert_labelled(folder, ["train/a1", "val/a.2"], classes=CLASSES)


def test_lists_that_overlap_are_an_error_and_absent_frames_a_warning(folder, caplog):
    folder.frames("{id}.jpg")
    write_lists(folder)
    folder.write("test.txt", "2\n7\n")
    assert "puts 2.jpg in val, but test.txt puts it in test" in folder.error()
    assert "1 absent or ambiguous frames, such as '7'" in caplog.text


def test_a_list_does_not_overrule_a_split_folder_unasked(folder):
    folder.frames("train/{id}.jpg")
    write_lists(folder)
    assert "but its path puts it in train" in folder.error()
    folder.write("dataset.toml", 'split_lists = ["train.txt", "val.txt"]')
    assert (folder.open().keys(), folder.unread()) == (["train/1", "val/2"], {})
    folder.write("dataset.toml", 'image = "{split}/{id}.jpg"')
    assert (folder.open().keys(), folder.unread()) == (["train/1", "train/2"], {"val.txt": 1})


def test_every_other_file_is_reported_until_it_is_excluded(folder, a2d2, caplog):
    folder.frames("val/{id}.png", None, "valannot/{id}.png")
    for name in "results/1.png", "valannot/3.png":
        folder.write(name, folder.ids)
    for name in "README.md", "LICENSE", "val/Thumbs.db", "scans/1.bin", "scans/2.bin":
        folder.write(name, "")
    expected = {"valannot/3.png": 1, "results/1.png": 1, "scans/1.bin": 2}
    assert folder.unread(classes=CLASSES) == expected
    assert len(caplog.records) == 1
    findings = ta.check(folder.open(classes=CLASSES)).findings
    assert sum(finding.kind == "unread" for finding in findings) == 3
    folder.write("dataset.toml", 'exclude = ["results/", "*.bin", "valannot/3.png"]')
    assert folder.unread(classes=CLASSES) == {}
    (folder.root / "dataset.toml").unlink()
    folder.write(".a2d2ignore", "results/\n*.bin\n3.png")
    assert folder.unread(classes=CLASSES) == {}


def test_depth_maps_are_neither_pictures_nor_passed_over(folder):
    folder.frames("rgb/{id}.png", "depth/{id}.png")
    assert (folder.open().keys(), folder.unread()) == (["all/1", "all/2"], {"depth/1.png": 2})


def test_our_cityscapes_export_reads_back(labelled, tmp_path):
    ta.convert(labelled[:2], tmp_path, to="cityscapes")
    dataset, expected = ta.open(tmp_path), labelled[:2].relabeled("cityscapes")
    assert (dataset.taxonomy.names, dataset.unread) == (expected.taxonomy.names, ())
    assert {s.label().tobytes() for s in dataset} == {s.label().tobytes() for s in expected}


@pytest.mark.parametrize("to", ["kitti", "coco", "semantic-kitti"])
def test_our_other_exports_are_refused_or_reported(folder, labelled, to):
    ta.convert(labelled[:1], folder.root / "out", to=to)
    assert f"output of a2d2's {to} job" in folder.error()
    folder.frames("mine/{id}.jpg")
    assert (folder.open().keys(), len(folder.unread())) == (["all/1", "all/2"], 1)


def test_the_real_folders_need_no_description(real_data, tmp_path):
    for name in "camvid", "cwfid":
        described = ta.open(real_data / name)
        copy = shutil.copytree(
            real_data / name,
            tmp_path / name,
            copy_function=os.symlink,
            ignore=shutil.ignore_patterns("*.toml"),
        )
        found = ta.open(copy, classes=[*described.taxonomy.names, "void"])
        assert (found.keys(), found[0].modalities) == (described.keys(), described[0].modalities)
        assert not found.unread + described.unread
