"""Point labels and masks, against scikit-learn, and through the files of their consumers."""

import os
import pickle

import cv2
import numpy as np
import pytest
from sklearn.metrics import jaccard_score

import tasnir_a2d2 as ta
from tests.tasnir_a2d2.scoring.traffic import ids_of, imperfect_ids


@pytest.fixture(scope="module")
def frames(labelled):
    return labelled.select(has=("label", "lidar"))


@pytest.fixture(scope="module")
def guessed(frames):
    return {s.key: imperfect_ids(s.point_labels(), 38, seed) for seed, s in enumerate(frames)}


def sklearn_miou(truth, predicted):
    truth, predicted = truth[truth != 255], predicted[truth != 255]
    return 100 * jaccard_score(truth, predicted, labels=np.unique(truth), average="macro")


def save(folder, arrays):
    for key, values in arrays.items():
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{key}.npy", values)
    return folder


def test_points_score_as_in_scikit_learn(labelled, frames, guessed, tmp_path):
    truth, predicted = np.hstack([s.point_labels() for s in frames]), np.hstack([*guessed.values()])
    metres = np.hstack([np.hypot(*s.lidar().xyz.T[:2]) for s in frames])
    result = ta.evaluate(labelled, predictions=save(tmp_path, guessed), split="all")
    assert (result.task, result.frames, result.skipped) == ("points", 5, 1)
    assert result.miou == pytest.approx(sklearn_miou(truth, predicted), abs=1e-6)
    middle = (metres >= 20) & (metres < 40)
    expected = sklearn_miou(truth[middle], predicted[middle])
    assert result.by_range["20-40 m"]["miou"] == pytest.approx(expected, abs=1e-6)
    low, high = result.intervals["miou"]
    assert low < high < 100


def test_masks_from_python_score_as_in_scikit_learn(labelled):
    frames = labelled[:2].resized(width=120, height=76)
    masks = {s.key: imperfect_ids(s.label(), 38, 0).astype(np.int64) for s in frames}
    expected = sklearn_miou(np.ravel([s.label() for s in frames]), np.ravel([*masks.values()]))
    result = ta.evaluate(frames, task="masks", predictions=masks, split="all")
    assert result.miou == pytest.approx(expected, abs=1e-6)


def test_a_function_may_return_the_same_memory_each_time(labelled):
    buffer = np.empty_like(labelled[0].label())

    def exact(sample):
        buffer[:] = sample.label()
        return buffer

    assert ta.evaluate(labelled, task="masks", predictions=exact, split="all").miou == 100


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda ids: ids[1:], "points, but"),
        (lambda ids: ids * np.nan, "NaN"),
        (lambda ids: ids + 40, "unknown class id"),
        (lambda ids: np.array([{}]), "no pickle"),
    ],
)
def test_bad_point_files_are_named(frames, guessed, tmp_path, change, cause):
    key = frames[-1].key
    save(tmp_path, guessed | {key: change(guessed[key])})
    with pytest.raises(ta.DataError, match=f"{key}.npy.*{cause}"):
        ta.evaluate(frames, predictions=tmp_path, split="all")


def test_semantic_kitti_results_come_back_in_the_exports_classes(labelled, exported, tmp_path):
    export = exported("semantic-kitti", labelled.relabeled("a2d2-18"))
    for label in export.glob("sequences/*/labels/*.label"):
        path = tmp_path / str(label.relative_to(export)).replace("labels", "predictions")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(label.read_bytes())
    result = ta.evaluate(labelled, predictions=tmp_path, export=export, split="all")
    assert (result.miou, result.taxonomy.name, result.frames) == (100, "a2d2-18", 5)
    with pytest.raises(ta.RequestError, match="--taxonomy"):
        ta.evaluate(labelled.relabeled("cityscapes"), predictions=tmp_path, export=export)


def test_xmudas_pseudo_labels_come_back(labelled, exported, tmp_path):
    export = exported("xmuda")
    name = ids_of(export)[0]["list"]
    merge = ta.taxonomy("xmuda-10").lookup_from(ta.taxonomy("a2d2-55"))
    entries = pickle.loads((export / "preprocess" / f"{name}.pkl").read_bytes())
    labels = [merge[entry["seg_labels"]] for entry in entries]
    saved = [
        {"pseudo_label_3d": ids, "pseudo_label_2d": ids * 0, "probs_2d": None} for ids in labels
    ]
    np.save(file := tmp_path / f"{name}.npy", saved)
    result = ta.evaluate(labelled, predictions=file, export=export)
    assert (result.miou, result.split, result.frames) == (100, name, len(entries))
    assert ta.evaluate(labelled, predictions=tmp_path, export=export, branch="2d").miou < 20
    np.save(file, [{"pseudo_label_3d": os.getcwd}])
    with pytest.raises(ta.DataError, match="getcwd, which is no array"):
        ta.evaluate(labelled, predictions=file, export=export)


@pytest.mark.parametrize("kind", ["labelIds", "labelTrainIds"])
def test_cityscapes_results_may_hold_either_kind_of_id(labelled, exported, tmp_path, kind):
    export = exported("cityscapes")
    for path in export.rglob(f"*_{kind}.png"):
        name = path.name.replace(f"gtFine_{kind}", "leftImg8bit")
        ids = cv2.imread(path, cv2.IMREAD_UNCHANGED)
        cv2.imwrite(tmp_path / name, np.where(ids == 255, 19, ids))  # a 20th class for the rest
    result = ta.evaluate(labelled, predictions=tmp_path, export=export, split="all")
    assert (result.task, result.miou, result.taxonomy.name) == ("masks", 100, "cityscapes")


def test_two_tasks_in_one_folder_must_be_told_apart(frames, guessed, tmp_path):
    save(tmp_path, guessed)
    (tmp_path / f"{frames[0].key}.txt").write_text("0 0.5 0.5 0.1 0.1 0.9")
    with pytest.raises(ta.RequestError, match=r"points \(.npy\) and boxes2d.*--task"):
        ta.evaluate(frames, predictions=tmp_path, split="all")
    with pytest.raises(ta.RequestError, match="Name the task"):
        ta.evaluate(frames, predictions=guessed)
