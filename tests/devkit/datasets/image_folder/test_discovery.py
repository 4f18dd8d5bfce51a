import pickle

import numpy as np
import pytest
from PIL import Image

import tasnir_a2d2 as ta

CLASSES = ["a", "b", "c"]
TAS500_COLORS = np.uint8([[192, 192, 192], [105, 105, 105], [160, 82, 45]])
STAMP = "1564661234567890123"


@pytest.mark.parametrize(
    "patterns",
    [
        "{split}/vis/{id}.png {split}/nir/{id}.png {split}/labels/{id}.png",
        "{split}_vis/{id}.png {split}_nir/{id}.png {split}_labels_ids/{id}.png",
        "{split}/{id}.png {split}_nir/{id}.png {split}_labels_ids/{id}.png",
        "TAS-NIR/{split}/{id}_rgb.PNG TAS-NIR/{split}/{id}_NIR.tif TAS-NIR/{split}/{id}_gt.png",
        "rgb_nir/RGB/{split}/{id}.tiff rgb_nir/NIR/{split}/{id}.png GT/{split}/{id}.png",
        "images/{split}/vis_{id}.png images/{split}/nir_{id}.png labels/{split}/{id}.png",
        "{split}_{id}_vis.png {split}_{id}_nir.png {split}_{id}_labelIds.png",
        "{split}/{id}/color.png {split}/{id}/nir.png {split}/{id}/label.png",
        "{split}/{id}vis.png {split}/{id}nir.png {split}/{id}label.png",
        "{split}/visImages/{id}.png {split}/NIRImages/{id}.png gtFine/{split}/{id}_labelIds.png",
        "{split}/RGB/{id}.png {split}/IR/{id}.png {split}/semantic_segmentation/{id}.png",
        "{split}/vis/{id}.png {split}/near_infrared/{id}_aligned.png {split}/gt/{id}.png",
    ],
)
def test_pairs_are_found_by_the_words_in_their_paths(folder, patterns):
    folder.frames(*patterns.split(), splits=["val", "test"], ids=["10", "9"])
    dataset = pickle.loads(pickle.dumps(folder.open(classes=CLASSES)))
    assert dataset.keys() == ["test/9", "test/10", "val/9", "val/10"]
    for sample in dataset:
        assert np.array_equal(sample.image(), folder.rgb)
        assert np.array_equal(sample.nir(), folder.nir)
        assert np.array_equal(sample.label(), folder.ids)
    # Ids prove nothing, but the dataset.toml in the error gives the same frames.
    message = folder.error()
    assert "nothing says what their values mean" in message
    described = folder.follow(message)
    assert described.keys() == dataset.keys()
    assert np.array_equal(described[0].label(), folder.ids)


def test_other_spellings_of_splits_get_the_usual_names(folder):
    folder.frames("{split}/{id}_vis.png", "{split}/{id}_nir.png", splits=["Training", "validation"])
    assert list(folder.open().splits()) == ["train", "val"]


@pytest.mark.parametrize(
    ("patterns", "keys"),
    [
        ("{split}/rgb/{id}.png {split}/nir/{id}.png", ["all/forêt/1", "all/old town/1"]),
        ("{split}/{id}_rgb.png {split}/{id}_nir.png", ["all/forêt/1", "all/old town/1"]),
        (
            "rgb/{split}/img_{id}.png nir/{split}/img_{id}.png",
            ["all/forêt/1", "all/old town/1"],
        ),
    ],
)
def test_scene_folders_are_part_of_the_id(folder, patterns, keys):
    folder.frames(*patterns.split(), splits=["old town", "fore\u0302t"], ids=["1"])
    assert folder.open().select(has="nir").keys() == keys


def test_a_word_in_every_name_stays_in_the_id(folder):
    folder.frames("rgb/image_{id}.png", "nir/image_{id}.png")
    assert folder.open().keys() == ["all/image_1", "all/image_2"]


def test_tas500_colours_name_their_classes_whatever_the_ids(folder):
    folder.frames("{split}/vis/{id}.png", "{split}/nir/{id}.png")
    for name in "12":
        folder.write(f"val/labels_ids/{name}.png", folder.ids + 1)
        folder.write(f"val/labels_color/{name}.png", TAS500_COLORS[folder.ids])
    dataset = folder.open()
    assert dataset.taxonomy.name == "tas500"
    assert np.array_equal(dataset[0].label(), folder.ids)


def test_other_colours_are_listed_for_naming(folder):
    folder.frames("vis/{id}.png", ids=["1"])
    folder.write("labels/1.png", np.uint8([[0, 0, 9], [0, 128, 0], [7, 0, 0]])[folder.ids])
    assert np.array_equal(folder.follow(folder.error())[0].label(), folder.ids)


def test_tas500(folder):
    labelled = {"splits": ["train", "val"], "ids": [STAMP]}
    folder.frames("v1.1/{split}/{id}.png", None, "v1.1/{split}_labels_ids/{id}.png", **labelled)
    folder.write(f"v1.1/test/{STAMP}.png", folder.rgb)
    folder.write(f"v1.1/val_labels/{STAMP}.png", TAS500_COLORS[folder.ids])
    dataset = folder.open()
    assert dataset.keys() == [f"{split}/{STAMP}" for split in ("test", "train", "val")]
    assert [len(sample.modalities) for sample in dataset] == [1, 2, 2]
    assert dataset.taxonomy.names[9] == "tree crown"
    assert np.array_equal(dataset[2].label(), folder.ids)


def test_goose_leaves_its_colour_and_instance_files(folder):
    image, label = "images/val/s/{id}_windshield_", "labels/val/s/{id}_"
    folder.frames(image + "vis.png", image + "nir.png", label + "labelids.png")
    folder.frames(label + "color.png", label + "instanceids.png")
    dataset = folder.open()
    assert dataset.keys() == ["val/s/1", "val/s/2"]
    assert dataset.taxonomy.name == "goose"
    assert not folder.unread()


def test_plain_pictures_keep_their_names(folder):
    names = ["face_mask.jpg", "image_2.JPG", "image_10.jpeg", "test drive.png", "été/train {a}.tif"]
    for name in names:
        folder.write(name, folder.rgb)
    folder.write("._image_2.JPG", b"\0")
    dataset = folder.open()
    assert dataset.keys() == [f"all/{name.rpartition('.')[0]}" for name in names]
    assert {sample.modalities for sample in dataset} == {("image",)}


def test_plain_pictures_in_splits(folder):
    folder.frames("photos/{split}/{id}.jpg", splits=["train", "Valid"], ids=["1"])
    assert folder.open().keys() == ["train/1", "val/1"]


def test_info_shows_patterns_and_unpaired_files(folder, a2d2):
    folder.frames("vis/{id}.png", ids="123")
    folder.frames(None, "nir/{id}.png", ids="234")
    output = a2d2("info", folder.root).output
    assert 'nir = "nir/{id}.png"' in output
    assert "images with no nir: 1 (vis/1.png)" in output
    assert "1 file with NIR or a label but no image" in output


def test_nir_that_pairs_with_nothing_is_not_taken_for_pictures(folder):
    folder.frames("vis/{id}.png", ids="12")
    folder.frames(None, "nir/{id}.png", ids="34")
    assert folder.follow(folder.error()).keys() == ["all/vis/1", "all/vis/2"]


@pytest.mark.parametrize("second", ["vis/{id}.jpg", "rgb/{id}.png"])
def test_two_pictures_for_a_frame_are_ambiguous(folder, second):
    folder.frames("vis/{id}.png", "nir/{id}.png")
    folder.frames(second)
    message = folder.error()
    assert "would be the image of one frame" in message
    assert "dataset.toml" in message


def test_a_folder_without_images_says_what_can_be_read(folder):
    folder.write("notes.txt", "")
    with pytest.raises(ta.MissingError, match=r"A2D2.*pack.*PNG, JPEG or TIFF"):
        folder.open()


def test_stray_files_and_words_change_nothing(folder):
    scenes = {"splits": ["train_station", "forest"], "ids": "123"}
    folder.frames("{split}/{id}_color.png", "{split}/{id}_nir.png", **scenes)
    folder.write("overview.png", folder.rgb)
    dataset = folder.open()
    assert dataset.keys()[2:4] == ["all/forest/3", "all/train_station/1"]
    assert folder.unread() == {"overview.png": 1}


def test_a_palette_of_tas500_colours_names_its_classes(folder):
    folder.frames("vis/{id}.png", "nir/{id}.png", ids=["1"])
    label = Image.fromarray(folder.ids)
    label.putpalette(ta.taxonomy("tas500").palette.tobytes())
    folder.write("labels/1.png", label)
    assert folder.open().taxonomy.name == "tas500"
    assert np.array_equal(folder.open()[0].label(), folder.ids)


@pytest.mark.parametrize(
    ("patterns", "options"),
    [
        (["vis/{id}.png", "nir/{id}.tif", "gt/{id}.png"], ["--classes", "a,b,c"]),
        (["val/{id}.png", None, "val_labels_ids/{id}.png"], []),
        (["été 1/{id}.jpg"], []),
    ],
)
def test_found_frames_survive_a_pack(folder, a2d2, tmp_path, patterns, options):
    folder.frames(*patterns, ids=["9", STAMP])
    a2d2("info", folder.root, *options)
    a2d2("convert", folder.root, "--to", "hdf5", "-o", tmp_path / "pack", *options)
    dataset, pack = folder.open(classes=CLASSES if options else None), ta.open(tmp_path / "pack")
    assert pack.keys() == dataset.keys()
    assert len(pack) == 2
    for one, other in zip(dataset, pack, strict=True):
        for modality in one.modalities:
            assert np.array_equal(getattr(one, modality)(), getattr(other, modality)())


def test_other_picture_formats_are_reported(folder):
    folder.frames("rgb/{id}.png", "nir/{id}.png", "labels/{id}.bmp")
    assert folder.unread() == {"labels/1.bmp": 2}


@pytest.mark.parametrize("first_label", [0, 1])
def test_a_folder_is_paired_whether_or_not_its_first_files_are(folder, first_label):
    folder.frames("rgb/{id}.png", ids=range(4))
    folder.frames(None, label="labels/{id}.png", ids=range(first_label, 4))
    assert len(folder.open(classes=["a", "b", "c"]).select(has="label")) == 4 - first_label
