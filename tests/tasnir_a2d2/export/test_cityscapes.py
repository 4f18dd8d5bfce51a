import shutil

import numpy as np
import pytest
from PIL import Image

import tasnir_a2d2 as ta
from tests.tasnir_a2d2.export.outputs import files_of

CLASSES = ta.taxonomy("cityscapes")


def read(path):
    with Image.open(path) as image:
        return np.array(image)


@pytest.fixture(scope="module")
def export(labelled, tmp_path_factory):
    return ta.convert(labelled, tmp_path_factory.mktemp("cityscapes"), to="cityscapes").out


@pytest.mark.parametrize("source", ["labelled", "real"])
def test_their_iou_is_ours(source, request, old_numpy_reader, tmp_path):
    dataset = request.getfixturevalue(source).select(has=["image", "label"])
    out = ta.convert(dataset, tmp_path / "out", to="cityscapes").out
    (tmp_path / "guesses").mkdir()
    confusion = np.zeros((256, 256))
    for key, path in files_of(out, "labelIds.png").items():
        Image.fromarray(np.roll(read(path), 9, axis=1)).save(tmp_path / "guesses" / path.name)
        label = dataset.relabeled(CLASSES)[key].label()
        np.add.at(confusion, (label, np.roll(label, 9, axis=1)), 1)
    theirs = old_numpy_reader("export/readers/score_cityscapes.py", out, tmp_path / "guesses")
    confusion[ta.IGNORE] = 0
    union = confusion.sum(axis=0) + confusion.sum(axis=1) - confusion.diagonal()
    ours = {name: confusion[i, i] / union[i] for i, name in enumerate(CLASSES.names) if union[i]}
    assert len(ours) > 5 and min(ours.values()) < 0.9
    assert {n: s for n, s in theirs["classScores"].items() if s == s} == pytest.approx(ours)
    assert 0 < theirs["classInstScores"]["car"] < 1
    train_ids = np.array([theirs["trainIds"][str(label_id)] for label_id in range(34)])
    for key, path in files_of(out, "labelIds.png").items():
        assert np.array_equal(read(files_of(out, "labelTrainIds.png")[key]), train_ids[read(path)])


def test_instances_keep_their_pixels_and_take_the_label_id(export, labelled):
    seen = 0
    for key, path in files_of(export, "instanceIds.png").items():
        ids, label = read(path), read(files_of(export, "labelIds.png")[key])
        stored = labelled[key].instances()
        assert np.array_equal(np.where(ids >= 1000, ids // 1000, ids), label)
        for value in np.unique(stored[(stored > 0) & (label >= 24)]):
            assert np.array_equal(ids == ids[stored == value][0], stored == value)
            seen += 1
    assert seen > 10


def test_derived_crowd_regions_have_the_bare_label_id(labelled_folder, tmp_path):
    shutil.copytree(labelled_folder, tmp_path / "data", ignore=shutil.ignore_patterns("*_instance"))
    dataset = ta.open(tmp_path / "data")[:1]
    out = ta.convert(dataset, tmp_path / "out", to="cityscapes").out
    ids, label = (read(*files_of(out, f"{k}Ids.png").values()) for k in ("instance", "label"))
    derived = dataset[0].instances(derived=True)
    crowd = (derived > 0) & (derived & 1023 == 0)
    assert crowd.any() and np.array_equal(ids[crowd], label[crowd]) and label[crowd].min() >= 24
    car = derived == (1 << 10) + 1
    assert ids[car][0] // 1000 == 26 and np.array_equal(ids == ids[car][0], car)


def test_images_are_the_stored_files_under_names_that_tell_cameras_apart(export, labelled_truth):
    images = files_of(export, "leftImg8bit.png")
    for key, frame in labelled_truth.frames.items():
        stored = labelled_truth.folder / frame.path("camera_lidar_semantic", "camera", ".png")
        assert images[key].read_bytes() == stored.read_bytes()
    city = "20181108-141609-front-center"
    expected = export / f"leftImg8bit/val/{city}/{city}_000000_001204_leftImg8bit.png"
    assert images["20181108_141609/front_center/1204"] == expected


def test_other_classes_are_refused_not_ignored(labelled, tmp_path):
    with pytest.raises(ta.RequestError, match="a2d2-18 is not made of"):
        ta.convert(labelled.relabeled("a2d2-18"), tmp_path, to="cityscapes")


def test_foreign_classes_are_told_how_to_map(tmp_path):
    ta.synthetic.write_offroad(tmp_path / "data", size=(48, 32))
    with pytest.raises(ta.RequestError, match=r"asphalt, gravel.*--taxonomy"):
        ta.convert(ta.open(tmp_path / "data"), tmp_path / "out", to="cityscapes")


@pytest.mark.parametrize("source", ["labelled", "real_frame"])
def test_cityscapes_draws_the_labels_from_the_polygons(source, request, old_numpy_reader, tmp_path):
    """MMSegmentation's preparation does this, and overwrites the train ids with the result."""
    ta.convert(request.getfixturevalue(source)[:2], tmp_path, to="cityscapes")
    frames = old_numpy_reader("export/readers/draw_polygons.py", tmp_path)
    assert frames and all(frame["same_pixels"] > 0.998 for frame in frames)
    assert all(frame["polygons"] == frame["instances"] > 0 for frame in frames)
