import numpy as np
import pytest

import tasnir_a2d2 as ta
from devkit.metrics.masks import Scores, confusion, scored_classes

ABC = ta.Taxonomy("abc", ("a", "b", "c"))


def scores(label, predicted, which=None):
    return Scores(confusion(np.array(label), np.array(predicted), 3), ABC, which)


def test_iou_equals_scikit_learns():
    metrics = pytest.importorskip("sklearn.metrics")
    random = np.random.default_rng(0)
    label = random.choice([0, 1, 2, 255], (4, 30, 40), p=[0.6, 0.25, 0.05, 0.1])
    predicted = np.where(
        random.random(label.shape) < 0.7, label, random.integers(0, 3, label.shape)
    )
    ours = Scores(sum(confusion(*pair, 3) for pair in zip(label, predicted, strict=True)), ABC)
    counted = label != 255
    theirs = metrics.jaccard_score(label[counted], predicted[counted], average=None)
    assert ours.class_iou == pytest.approx(100 * theirs)
    assert ours.miou == pytest.approx(100 * theirs.mean())


def test_ignored_pixels_do_not_count_but_predicting_ignore_is_a_miss():
    assert scores([0, 0, 255, 1], [0, 255, 1, 1]).iou == {"a": 50, "b": 100, "c": None}


def test_an_absent_class_stays_out_of_the_mean_even_if_predicted():
    result = scores([0, 0, 1, 1], [0, 2, 1, 1])
    assert (result.iou["c"], result.miou, result.pixel_accuracy) == (None, 75, 75)


def test_classes_that_are_not_scored_still_cause_errors():
    assert scores([0, 1, 2, 2], [0, 1, 0, 2], " a, b").iou == {"a": 50, "b": 100}


def test_the_preset_is_table_two():
    tas500 = ta.taxonomy("tas500")
    ids = [tas500.index(name) for name in scored_classes(tas500, "tas-nir-9")]
    assert ids == [0, 1, 2, 6, 7, 4, 9, 10, 5]


@pytest.mark.parametrize(
    ("label", "predicted", "message"),
    [([0], [3], "id 3"), ([0], [256], "id 256"), ([0], [0, 0], "shape"), ([255], [0], "No pixel")],
)
def test_bad_input(label, predicted, message):
    with pytest.raises(ta.Error, match=message):
        _ = scores(label, predicted).miou


def test_bytes_are_checked_like_other_ids():
    with pytest.raises(ta.Error, match="id 7"):
        confusion(np.uint8([0, 255]), np.uint8([0, 7]), 3)


def test_counts_stay_exact_beyond_what_float32_holds():
    road = np.zeros(2**24 + 3, np.uint8)
    assert confusion(road, road, 3)[0].tolist() == [2**24 + 3, 0, 0, 0]


def test_printing_gives_a_table_of_the_scored_classes():
    assert str(scores([0, 0, 1, 1], [0, 2, 1, 1], "a,c")).splitlines() == [
        "IoU in percent",
        "",
        "a                50.00",
        "c               absent",
        "",
        "mIoU             50.00",
        "pixel accuracy   75.00",
    ]


def test_the_repr_is_one_short_line():
    assert repr(scores([0, 0, 1, 1], [0, 2, 1, 1])) == "<Scores: mIoU 75.00 over 2 of 3 classes>"


def test_scores_without_a_labelled_pixel_can_be_printed():
    empty = scores([255], [0])
    assert repr(empty) == "<Scores: no mIoU over 0 of 3 classes>"
    assert "mIoU            absent" in str(empty)
