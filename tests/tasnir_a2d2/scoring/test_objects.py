"""2D boxes and instances, against pycocotools and cityscapesscripts, and through result files."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import tasnir_a2d2 as ta
from devkit.metrics.objects import ObjectArrays, panoptic_counts
from tests.tasnir_a2d2.scoring.traffic import ids_of, imperfect_objects


@pytest.fixture(scope="module")
def found(labelled):
    frames = labelled.select(has="instances")
    return {s.key: [] if i == 2 else imperfect_objects(s) for i, s in enumerate(frames)}


def encoded(mask):
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {**rle, "counts": rle["counts"].decode()}


def coco_results(export, found, with_masks):
    return [
        {"image_id": int(row["id"]), "category_id": d.category + 1, "score": d.score}
        | (
            {"segmentation": encoded(d.mask)}
            if with_masks
            else {"bbox": [*d.box[:2], d.box[2] - d.box[0], d.box[3] - d.box[1]]}
        )
        for row in ids_of(export)
        for d in found.get(row["key"], [])
    ]


def pycocotools_figures(export, results, kind):
    parts = [json.loads(path.read_text()) for path in export.glob("annotations/instances_*.json")]
    truth = COCO()
    truth.dataset = parts[0] | {
        n: [x for part in parts for x in part[n]] for n in ("images", "annotations")
    }
    for number, annotation in enumerate(truth.dataset["annotations"], 1):
        annotation["id"] = number
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(results), kind)
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return [None if value < 0 else 100 * value for value in evaluation.stats[:6]]


@pytest.mark.parametrize("kind", ["bbox", "segm"])
@pytest.mark.parametrize("derived", [False, True], ids=["stored", "with crowds"])
def test_coco_results_score_as_in_pycocotools(labelled_folder, found, tmp_path, kind, derived):
    frames = ta.open(labelled_folder / "camera_lidar_semantic" if derived else labelled_folder)
    ta.convert(frames, export := tmp_path / "coco", to="coco", workers=1)
    results = coco_results(export, found, with_masks=kind == "segm")
    (file := tmp_path / "results.json").write_text(json.dumps(results))
    result = ta.evaluate(frames, predictions=file, export=export, split="all")
    ours = [
        *(result.map, result.map_50, result.map_75),
        *(r["map"] for r in result.by_range.values()),
    ]
    assert ours == pytest.approx(pycocotools_figures(export, results, kind), abs=1e-6)
    assert result.task == {"bbox": "boxes2d", "segm": "instances"}[kind]
    assert 10 < result.map < 90
    assert result.frames_without_predictions >= 1
    assert "without a prediction count as having no detection" in str(result)
    values = ta.evaluate(
        frames, task=result.task, predictions=lambda s: found.get(s.key, []), split="all"
    )
    assert values.figures == result.figures


def test_panoptic_quality_is_that_of_cityscapes(old_numpy_reader, tmp_path):
    rng, counts, pairs = np.random.default_rng(0), 0, []
    for frame in range(12):
        (true_ids, ids), masks = np.zeros((2, 60, 90), np.uint8), []
        corners, classes = rng.integers(0, (45, 70), (7, 2)), rng.integers(0, 3, 7)
        for number, (top, left) in enumerate(corners, 1):
            true_ids[top : top + 15, left : left + 20] = number
        for top, left in (corners + rng.integers(0, 5, (7, 2)))[:: -1 if frame else 9]:
            masks.append(np.zeros((60, 90), bool))
            masks[-1][top : top + 15, left : left + 20] = True
        scores = np.sort(rng.uniform(0.4, 1, len(masks)))[::-1]
        guessed = np.where(rng.random(7) < 0.8, classes[::-1], 3)[: len(masks)]
        for number in np.flatnonzero(scores >= 0.5)[::-1]:
            ids[masks[number]] = number + 1
        crowds = np.arange(7) == 3
        true = ObjectArrays(
            classes, None, [encoded(true_ids == n + 1) for n in range(7)], None, crowds
        )
        none = np.zeros(len(masks), bool)
        predicted = ObjectArrays(
            guessed, np.zeros((len(masks), 4)), [*map(encoded, masks)], scores, none
        )
        counts += panoptic_counts(true, predicted, 4)
        pairs.append([])
        for side, (image, kinds) in enumerate([(true_ids, classes), (ids, guessed)]):
            cv2.imwrite(
                tmp_path / f"{frame}-{side}.png", np.dstack([0 * image, 0 * image, image + 1])
            )
            segments = [
                {
                    "id": n + 1,
                    "category_id": [8, *kinds.tolist()][n],
                    "area": int((image == n).sum()),
                    "iscrowd": int(n == 4 and not side),
                }
                for n in np.unique(image).tolist()
            ]
            pairs[-1].append(
                {"file_name": f"{frame}-{side}.png", "image_id": frame, "segments_info": segments}
            )
    (tmp_path / "segments.json").write_text(json.dumps(pairs))
    expected = old_numpy_reader("scoring/readers/score_panoptic.py", tmp_path)[:3]
    assert (100 * counts[0] / counts[1])[:3] == pytest.approx(expected, abs=1e-6)
    assert all(10 < quality < 80 for quality in expected)


def test_the_true_instances_score_100(labelled):
    def truth(sample):
        ids = sample.instances()
        return [ta.Detection(int(v >> 10) - 1, 1, mask=ids == v) for v in np.unique(ids)[1:]]

    result = ta.evaluate(
        labelled.select(has="instances"), task="instances", predictions=truth, split="all"
    )
    assert [result.map, result.pq] == pytest.approx([100, 100])
    assert set(result.frame_scores.values()) == {0}


def yolo_results(export, folder):
    """An export's own labels with a score, as Ultralytics saves them: no file for no object."""
    (labels := folder / "labels").mkdir()
    for path in export.glob("labels/*/*.txt"):
        if text := path.read_text():
            (labels / path.name).write_text(text.replace("\n", " 0.9\r"))
    return labels


@pytest.mark.parametrize("objects", ["instances", "boxes", "Traffic sign,Car"])
def test_yolo_text_comes_back_in_the_exports_view_and_classes(
    labelled, exported, tmp_path, objects
):
    small = labelled.undistorted().resized(width=320, height=200)
    export = exported("yolo", small, objects=objects)
    labels = yolo_results(export, tmp_path)
    result = ta.evaluate(labelled, predictions=tmp_path, export=export, split="all")
    assert (result.task, result.map) == ("boxes2d", pytest.approx(100))
    (path := min(labels.iterdir())).unlink()
    without = ta.evaluate(labelled, predictions=tmp_path, export=export, split="all")
    assert without.frames_without_predictions == result.frames_without_predictions + 1
    assert without.map < 100
    for line, cause in (
        ("0 0.5 0.5 0.1 0.1", "save_conf"),
        ("44 0.5 0.5 0.1 0.1 1", "unknown class"),
    ):
        path.write_text(line)
        with pytest.raises(ta.DataError, match=f"{path.name}.*{cause}"):
            ta.evaluate(labelled, predictions=tmp_path, export=export, split="all")


def test_yolo_polygons_are_instances(labelled, exported, tmp_path):
    yolo_results(export := exported("yolo", segment=True), tmp_path)
    result = ta.evaluate(labelled, predictions=tmp_path, export=export, split="all")
    assert result.task == "instances"
    assert result.map > 90


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image_id": 99}, "another export"),
        ({"score": None}, "without a score"),
        ({"score": np.nan}, "NaN"),
        ({"category_id": 0}, "unknown class"),
        ({"segmentation": encoded(np.ones((4, 4)))}, "shape"),
    ],
)
def test_bad_coco_results_name_the_file(labelled, exported, found, tmp_path, change, cause):
    *results, last = coco_results(export := exported("coco"), found, with_masks=True)
    (file := tmp_path / "found.json").write_text(json.dumps([*results, last | change]))
    with pytest.raises(ta.DataError, match=f"found.json.*{cause}"):
        ta.evaluate(labelled, predictions=file, export=export, split="all")


def test_results_without_any_detection_score_zero(labelled, exported, tmp_path):
    (tmp_path / "run/labels").mkdir(parents=True)
    (tmp_path / "none.json").write_text("[]")
    for name, to in ("run", "yolo"), ("none.json", "coco"):
        result = ta.evaluate(labelled, predictions=tmp_path / name, export=exported(to))
        assert (result.map, result.frames_without_predictions) == (0, result.frames)
    with pytest.raises(ta.RequestError, match="no export for them"):
        ta.evaluate(labelled, predictions=tmp_path / "none.json", export=exported("kitti"))


def test_a_first_frame_without_a_detection_is_no_error(labelled, exported, tmp_path):
    min(yolo_results(export := exported("yolo"), tmp_path).iterdir()).unlink()
    result = ta.evaluate(labelled, predictions=tmp_path, export=export, split="all", limit=1)
    assert result.frames_without_predictions == 1


def test_a_rerun_may_write_into_the_folder_of_the_predictions(labelled, exported, tmp_path):
    yolo_results(export := exported("yolo"), tmp_path)
    for _ in range(2):
        assert ta.evaluate(labelled, predictions=tmp_path, export=export, out=tmp_path).map == 100


def test_ultralytics_results_for_a_converted_coco_export(labelled, exported, tmp_path):
    labels, export = yolo_results(exported("yolo"), tmp_path), exported("coco")
    for image in (export / "images").iterdir():
        (labels / f"{image.stem.partition('-')[2]}.txt").rename(labels / f"{image.stem}.txt")
    result = ta.evaluate(labelled, predictions=labels, export=export, split="all")
    assert result.map == pytest.approx(100)


def test_a_pack_is_scored_only_if_it_has_the_exports_pixels(labelled, exported, tmp_path):
    labels = yolo_results(export := exported("yolo", objects="Sky,Car"), tmp_path)
    merged = ta.open(exported("hdf5", labelled.undistorted()))
    with pytest.raises(ta.RequestError, match="is not the image of"):
        ta.evaluate(merged, predictions=labels, export=export)
    # This pack stores 38 classes, under other ids than the folder's 55.
    merged = ta.open(exported("hdf5", labelled.relabeled("a2d2-38")))
    result = ta.evaluate(merged, predictions=labels, export=export, split="all")
    assert result.by_class["Car"]["ap_50"] == pytest.approx(100)
    assert result.protocol["settings"]["image_size"] == [*labelled[0].size]


@pytest.mark.parametrize("task", ["boxes2d", "instances"])
def test_detections_may_hold_tensors(labelled, found, task):
    def tensor(value):
        return torch.tensor(value, dtype=torch.float32, requires_grad=True)

    tensors = {
        key: [ta.Detection(*map(tensor, (d.category, d.score, d.box, d.mask[None]))) for d in some]
        for key, some in found.items()
    }
    both = ta.evaluate(labelled[[*found]], task=task, predictions=[found, tensors], split="all")
    assert both[1].figures == both[0].figures


def test_boxes_in_0_to_1_get_a_hint(labelled, found):
    tiny = {key: [replace(d, box=np.divide(d.box, 480)) for d in v] for key, v in found.items()}
    result = ta.evaluate(labelled[[*found]], task="boxes2d", predictions=tiny, split="all")
    assert result.map == 0
    assert "in pixels" in result.hints[0]
    large = {key: [replace(d, box=np.multiply(d.box, 4)) for d in v] for key, v in found.items()}
    result = ta.evaluate(labelled[[*found]], task="boxes2d", predictions=large, split="all")
    assert "another size" in result.hints[0]
