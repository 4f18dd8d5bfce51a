"""3D boxes, against shapely, nuscenes-devkit and KITTI's rules, and through KITTI's files."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from shapely import Polygon

import tasnir_a2d2 as ta
from devkit.metrics.box_matching import overlaps
from tests.support import LIDAR_KEY
from tests.tasnir_a2d2.scoring.traffic import FRAME, SCENES, ids_of, write_frame

KEY = f"{SCENES[0]}/front_center/1"


def score(frames, predictions, **options):
    return ta.evaluate(frames, task="boxes", predictions=predictions, split="all", **options)


def row_of(box):
    return [*box.center, *box.size, box.yaw]


def shapely_iou(a, b):
    first, second = (Polygon(box.corners[:4, :2]) for box in (a, b))
    area = first.intersection(second).area
    height = min(a.corners[4, 2], b.corners[4, 2]) - max(a.corners[0, 2], b.corners[0, 2])
    volume = area * max(height, 0)
    return volume / (a.size.prod() + b.size.prod() - volume), area / first.union(second).area


def as_predictions(boxes):
    return [replace(box, score=0.9) for box in boxes]


def test_overlaps_are_shapelys():
    rng = np.random.default_rng(0)
    places = zip(
        rng.normal(0, 1.5, (40, 3)),
        rng.uniform(0.3, 5, (40, 3)),
        rng.uniform(-4, 4, 40),
        strict=True,
    )
    boxes = [ta.Box.from_yaw("Car", *place, FRAME) for place in places]
    # These share edges and corners.
    boxes += [
        ta.Box.from_yaw("Car", (x, 0, 0), (2, 2, 1), t, FRAME)
        for x in (0, 1, 2)
        for t in (0, np.pi / 2)
    ]
    rows = np.array([*map(row_of, boxes)])
    expected = np.array([[shapely_iou(a, b) for b in boxes] for a in boxes]).transpose(2, 0, 1)
    assert overlaps(rows, rows, np.ones((46, 46), bool)) == pytest.approx(expected, abs=1e-9)
    assert 0.3 < np.mean(expected > 0) < 0.9


def kitti_ap(frames, predictions, name, kind):
    """Matches anew at every score, as KITTI does, and reads the precision at 40 recalls."""
    limit, tables = 0.5 if name == "Pedestrian" else 0.7, []
    for sample in frames:
        truth = [box for box in sample.stored_boxes() if box.category == name]
        own = [box for box in predictions[sample.key] if box.category == name]
        tables.append((own, [[shapely_iou(t, p)[kind] for p in own] for t in truth]))
    points = []
    for threshold in {box.score for own, _ in tables for box in own}:
        hits = kept = 0
        for own, table in tables:
            free = [i for i, box in enumerate(own) if box.score >= threshold]
            kept += len(free)
            for ious in table:
                if free and ious[best := max(free, key=ious.__getitem__)] > limit:
                    free.remove(best)
                    hits += 1
        points.append((hits / sum(len(table) for _, table in tables), hits / kept))
    best = [max([p for r, p in points if r >= step / 40], default=0) for step in range(1, 41)]
    return 100 * np.mean(best)


def test_average_precision_follows_kittis_rules(traffic, detected):
    result, names = score(traffic, detected), ("Car", "Pedestrian", "Truck")
    for kind, figure in enumerate(("ap_3d", "ap_bev")):
        expected = [kitti_ap(traffic, detected, name, kind) for name in names]
        assert [result.by_class[n][figure] for n in names] == pytest.approx(expected, abs=1e-6)
        assert result.figures[f"m{figure}"] == pytest.approx(np.mean(expected), abs=1e-6)
    assert 10 < result.map_3d < result.map_bev < 80
    assert result.by_class["Bus"]["ap_3d"] is None


def test_centre_metrics_are_those_of_nuscenes(traffic, detected, old_numpy_reader, tmp_path):
    sides = {s.key: s.stored_boxes() for s in traffic}, detected
    rows = [
        {k: [[b.category, *row_of(b), b.score or 0] for b in v] for k, v in s.items()}
        for s in sides
    ]
    (tmp_path / "boxes.json").write_text(json.dumps(rows))
    expected = old_numpy_reader("scoring/readers/score_nuscenes.py", tmp_path / "boxes.json")[
        "by_class"
    ]
    result = score(traffic, detected)
    for name, figures in expected.items():
        assert {f: result.by_class[name][f] for f in figures} == pytest.approx(figures, abs=1e-6)
    assert result.map_center == pytest.approx(np.mean([f["ap_center"] for f in expected.values()]))


def test_the_order_of_frames_and_the_workers_change_nothing(traffic, detected):
    shuffled = traffic[np.random.default_rng(0).permutation(len(traffic))]
    backwards = dict(reversed(detected.items()))
    assert score(shuffled, backwards, workers=2).as_dict() == score(traffic, detected).as_dict()


def test_an_interval_is_that_of_scoring_resampled_scenes(traffic, detected):
    """Each of three scenes is drawn alone in 1 of 27 resamples, which is more than 2.5%."""
    alone = [
        score(traffic.select(scene=scene), detected).by_class["Car"]["ap_3d"] for scene in SCENES
    ]
    low, high = score(traffic, detected).class_intervals["Car"]
    assert (low, high) == pytest.approx((min(alone), max(alone)), abs=1.5)


@pytest.mark.parametrize("frame", [FRAME, "vehicle", "optical/front_center"])
def test_the_real_boxes_score_100_in_any_frame(real, frame):
    result = score(real, lambda sample: as_predictions(sample.boxes(frame)))
    assert [result.map_3d, result.map_bev, result.map_center] == pytest.approx([100] * 3)
    assert result.heading_error == pytest.approx(0, abs=1e-9)
    boxes, cloud = real[LIDAR_KEY].boxes(), real[LIDAR_KEY].lidar()
    counted = sum(box.contains(cloud).any() and box.center[0] < 80 for box in boxes)
    assert sum(row["count"] for row in result.by_range.values()) == counted > 0
    assert (result.frames, result.skipped, result.missing) == (1, 4, ("boxes",))


def test_what_is_far_outside_the_view_or_without_a_point_counts_neither_way(
    traffic_folder, tmp_path
):
    def car(x, y, score=None):
        return ta.Box.from_yaw("Car", (x, y, 0), (4, 2, 1.5), 0, FRAME, score)

    shutil.copy(traffic_folder / "cams_lidars.json", tmp_path)
    near, border, far, unseen = car(10, 0), car(39.9, 0), car(90, 0), car(50, 5)
    write_frame(tmp_path, KEY, [near, border, far, unseen], with_points=[near, border, far])
    frames, hits = ta.open(tmp_path), [car(10, 0, 0.5), car(40.1, 0, 0.5)]
    for others in [], [car(50, 5, 0.9)], [car(85, 9, 0.9), car(-9, 0, 0.9), car(5, 20, 0.9)]:
        result = score(frames, {KEY: hits + others})
        assert [result.map_3d, result.map_center] == pytest.approx([100, 100])
        assert [row["map_3d"] for row in result.by_range.values()] == [100, 100, None, None]
    result = score(frames, {KEY: [*hits, car(30, -5, 0.9)]})
    assert result.map_3d == pytest.approx(200 / 3)
    assert [row["map_3d"] for row in result.by_range.values()] == [100, 50, None, None]
    assert result.frame_scores == {KEY: 1}


@pytest.mark.parametrize(
    ("wrong", "hint"),
    [
        (lambda s: [replace(b, frame=FRAME) for b in s.boxes("vehicle")], "frame `vehicle`"),
        (lambda s: [replace(b, frame="vehicle") for b in s.boxes()], "not in `vehicle`"),
        (
            lambda s: [replace(b, center=-b.center[[1, 2, 0]] * (1, 1, -1)) for b in s.boxes()],
            "optical",
        ),
        (
            lambda s: [replace(b, center=b.center - (0, 0, b.size[2] / 2)) for b in s.boxes()],
            "raised",
        ),
        (lambda s: [replace(b, center=b.center * 100) for b in s.boxes()], "units"),
    ],
)
def test_boxes_in_a_wrong_frame_get_a_hint(real, wrong, hint):
    result = score(real, lambda sample: as_predictions(wrong(sample)))
    assert result.map_3d < 5
    assert hint in str(result).splitlines()[-1]


def test_wrong_values_name_the_frame_and_the_cause(traffic, detected):
    key = traffic[0].key
    box = detected[key][0]
    for value, cause in [
        ([replace(box, score=None)], "without a score"),
        ([replace(box, score=np.nan)], "NaN"),
        ([replace(box, category="Cat")], "unknown class 'Cat'"),
        ([replace(box, frame="lidar")], "has a box in a frame"),
        (np.zeros((2, 7)), "not a list of ta.Box"),
    ]:
        with pytest.raises(ta.RequestError, match=f"{key}.*{cause}"):
            score(traffic, detected | {key: value})
    with pytest.raises(ta.MissingError, match=f"no prediction for {key}: 1 of the 36"):
        score(traffic, {k: boxes for k, boxes in detected.items() if k != key})


@pytest.fixture
def kitti(exported, tmp_path):
    """An export, and its labels as results."""
    export, results = exported("kitti"), tmp_path / "final_result" / "data"
    results.mkdir(parents=True)
    for label in (export / "training" / "label_2").iterdir():
        (results / label.name).write_text(label.read_text().replace("\n", " 0.9\n"))
    return export, results


def test_kitti_results_find_their_frames_and_classes(a2d2, labelled_folder, kitti):
    export, results = kitti
    for path in results.iterdir():  # as an editor on Windows saves them
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n") + b"\r\n")
    arguments = "--predictions", results.parent, "--export", export, "--split", "all", "--json"
    result = json.loads(a2d2("evaluate", labelled_folder, *arguments).stdout)
    assert (result["task"], result["frames"], result["protocol"]["version"]) == ("boxes", 3, 1)
    assert [result["map_3d"], result["map_center"]] == pytest.approx([100, 100])
    assert [*result["by_class"]] == ["Car", "Cyclist", "Misc", "Pedestrian", "Truck"]


def test_the_list_that_the_results_cover_is_scored(labelled, kitti):
    export, results = kitti
    rows = [row for row in ids_of(export) if (results / f"{row['id']}.txt").exists()]
    dropped = [row for row in rows if row["list"] != "train"]
    for row in dropped:
        (results / f"{row['id']}.txt").unlink()
    result = ta.evaluate(labelled, predictions=results, export=export)
    assert (result.split, result.frames) == ("train", len(rows) - len(dropped))
    with pytest.raises(ta.MissingError, match=f"for {dropped[0]['key']}.*another export"):
        ta.evaluate(labelled, predictions=results, export=export, split="all")
    with pytest.raises(ta.MissingError, match="--export"):
        ta.evaluate(labelled, predictions=results)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace(" 0.9\n", "\n"), "has no score in line 1"),
        (lambda text: text.replace(" 0.9\n", " nan\n"), "NaN"),
        (lambda text: text.replace(" 0.9\n", " 0,9\n"), "no number"),
        (lambda text: text.replace("Car ", "Cat "), "unknown class 'Cat'"),
    ],
)
def test_bad_results_name_the_file(labelled, kitti, change, cause):
    export, results = kitti
    (path := min(results.iterdir())).write_text(change(path.read_text()))
    with pytest.raises(ta.DataError, match=f"{path.name}.*{cause}"):
        ta.evaluate(labelled, predictions=results, export=export, split="all")


def test_the_split_is_a_list_of_the_export_with_ground_truth(labelled, exported, tmp_path):
    export = exported("kitti", scheme="gcfs")  # its list `test` has only frames without boxes
    for row in ids_of(export):
        (tmp_path / f"{row['id']}.txt").touch()
    result = ta.evaluate(labelled, predictions=tmp_path, export=export)
    assert (result.frames, result.unscored_frames, result.scheme) == (3, 2, "gcfs")
    assert "are not scored: 2" in str(result)
    with pytest.raises(ta.RequestError, match="no exported list 'val'"):
        ta.evaluate(labelled, predictions=tmp_path, export=export, split="val")


def test_unpredicted_classes_and_unknown_keys_are_named(traffic, detected, caplog):
    cars = {key: [b for b in boxes if b.category == "Car"] for key, boxes in detected.items()}
    assert "count as 0: Pedestrian, Truck." in str(score(traffic, cars | {"typo": []}))
    assert "name no frame, such as 'typo'" in caplog.text


def test_results_of_another_export_are_refused(labelled, kitti):
    export, results = kitti
    shutil.copy(min(results.iterdir()), results / "000077.txt")
    with pytest.raises(ta.DataError, match=r"000077\.txt.*another export"):
        ta.evaluate(labelled, predictions=results, export=export)
