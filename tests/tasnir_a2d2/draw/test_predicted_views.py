"""Predictions with known mistakes, in the sheet, the window's content and Rerun."""

import collections
from dataclasses import replace

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from tasnir_a2d2.draw.moments import Playback
from tasnir_a2d2.draw.predicted_moment import PredictedMoment
from tasnir_a2d2.draw.predictions import FALSE_ALARM, HIT, MISS
from tasnir_a2d2.draw.window_content import Viewer
from tasnir_a2d2.scoring.predictions import open_predictions
from tests.tasnir_a2d2.draw.test_recordings import CAR, Replay


@pytest.fixture(scope="module")
def frame(labelled):
    return labelled.select(has=["image", "label", "lidar", "boxes"])[:1]


def boxes_with_one_miss_and_one_false_alarm(sample):
    boxes = sample.stored_boxes()
    fullest = max(boxes, key=lambda box: box.contains(sample.lidar()).sum())
    ghost = ta.Box.from_yaw("Bus", (14, 0, 0), (3, 2, 2), 0.3, fullest.frame, score=0.8)
    return [ghost, *(replace(box, score=0.9) for box in boxes if box is not fullest)]


def wrong_on_the_left(sample):
    ids, half = sample.label(), sample.size[0] // 2
    ids[:, :half] = np.where(ids[:, :half] == 0, 1, 0)
    return ids


PREDICTORS = {
    "boxes": boxes_with_one_miss_and_one_false_alarm,
    "masks": wrong_on_the_left,
    "points": lambda sample: np.where(sample.lidar().xyz[:, 1] > 0, 0, sample.point_labels()),
    "depth": lambda sample: np.full(sample.size[::-1], 12.0),
    "boxes2d": lambda sample: [],
}


def viewer_of(frame, task):
    opened = open_predictions(frame, PREDICTORS[task], task, only_predicted=True)
    return Viewer(Playback.of_3d_frames(opened.frames, lambda s: PredictedMoment(s, opened)), None)


def test_the_window_tells_hits_misses_and_false_alarms_apart(frame):
    names = viewer_of(frame, "boxes").content().names
    counts = collections.Counter(color for *_, color in names)
    assert counts[MISS] == counts[FALSE_ALARM] == 1 and counts[HIT] > 3
    ((name, top),) = [(name, top) for name, top, color in names if color == FALSE_ALARM]
    assert name == "Bus 0.80"
    assert top == pytest.approx(frame[0].transform_into("vehicle").apply(np.array([14.0, 0, 1])))


def test_the_window_colours_points_by_the_errors_of_a_mask(frame):
    _, colors = viewer_of(frame, "masks").content().points
    sample = frame[0]
    is_left = sample.camera.project(sample.lidar()).uv[:, 0] < sample.size[0] // 2 - 0.5
    scored = sample.point_labels() != 255
    assert (colors[scored] == np.where(is_left[scored, None], FALSE_ALARM, HIT)).all()


@pytest.mark.parametrize("task", PREDICTORS)
def test_every_task_is_drawn_in_every_viewer(frame, task, tmp_path):
    pytest.importorskip("rerun")
    options = {"predictions": PREDICTORS[task], "task": task}
    for show in "sheet", "grid":
        page = cv2.imread(str(ta.visualize(frame, tmp_path / f"{show}.png", show=show, **options)))
        mistake = MISS if task == "boxes2d" else FALSE_ALARM
        assert (abs(page[:-70, :, ::-1].astype(int) - mistake).max(axis=2) < 60).sum() > 50
    viewer, panels = viewer_of(frame, task), set()
    for _ in range(7):
        panels.add(viewer.content().panel.tobytes())
        viewer.next_coloring()
    assert len(panels) >= 5
    replay = Replay(ta.visualize(frame, tmp_path / "x.rrd", **options), "frame")
    assert replay.latest("/errors/image", "EncodedImage:blob", 0)
    if task == "boxes":
        assert "Bus 0.80" in replay.latest(f"{CAR}/boxes/names", "Points3D:labels", 0)
    if task == "masks":
        (ids,) = replay.latest("/prediction", "SegmentationImage:buffer", 0)
        np.testing.assert_array_equal(ids, wrong_on_the_left(frame[0]).ravel())


def test_the_command_draws_the_frames_that_have_a_file(a2d2, labelled, labelled_folder, tmp_path):
    sample = labelled.select(has="label")[-1]
    (file := tmp_path / "masks" / f"{sample.key}.npy").parent.mkdir(parents=True)
    np.save(file, wrong_on_the_left(sample))
    options = "--predictions", tmp_path / "masks", "--task", "masks"
    a2d2("visualize", labelled_folder, *options, "-o", tmp_path / "x.png")
    ta.visualize(sample, tmp_path / "y.png", predictions=wrong_on_the_left, task="masks")
    assert (tmp_path / "x.png").read_bytes() == (tmp_path / "y.png").read_bytes()
    result = a2d2(
        "visualize", labelled_folder, "--task", "boxes", "-o", tmp_path / "x.png", status=2
    )
    assert "none were given" in result.stderr
