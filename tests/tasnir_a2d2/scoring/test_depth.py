"""Depth, against scikit-learn's errors and the published formulas."""

import cv2
import numpy as np
import pytest
from sklearn.metrics import mean_absolute_percentage_error, root_mean_squared_error

import tasnir_a2d2 as ta
from tests.tasnir_a2d2.scoring.traffic import imperfect_depth


def score(frames, predictions, **options):
    return ta.evaluate(frames, task="depth", predictions=predictions, split="all", **options)


def expected_errors(sample, scaled):
    truth = sample.depth().astype(float)
    scored = (truth > 1) & (truth < 80)
    truth, guess = truth[scored], imperfect_depth(sample)[scored].astype(float)
    guess = np.clip(guess * (np.median(truth) / np.median(guess) if scaled else 1), 1, 80)
    worst = np.exp(np.abs(np.log(guess / truth)))
    return [
        mean_absolute_percentage_error(truth, guess),
        np.mean((truth - guess) ** 2 / truth),
        root_mean_squared_error(truth, guess),
        root_mean_squared_error(np.log(truth), np.log(guess)),
        100 * np.std(np.log(guess) - np.log(truth)),
        *(np.mean(worst < limit) for limit in (1.25, 1.5625, 1.953125)),
    ]


@pytest.mark.parametrize("scaled", [False, True])
def test_the_errors_are_averaged_by_frame(labelled, scaled):
    expected = np.mean([expected_errors(s, scaled) for s in labelled.select(has="lidar")], axis=0)
    result = score(labelled, imperfect_depth, median_scaling=scaled)
    assert [*result.figures.values()] == pytest.approx(expected, abs=1e-6)
    assert result.protocol["settings"]["median_scaling"] is scaled
    assert 0.1 < result.abs_rel < 0.4


def test_the_depth_maps_of_project_score_as_exact(real, tmp_path):
    ta.project(real.select(has="lidar"), tmp_path, kind="depth")
    result = ta.evaluate(real, predictions=tmp_path, split="all")
    assert (result.task, result.delta1) == ("depth", 1)
    assert result.rmse < 0.002
    assert sum(row["count"] for row in result.by_range.values()) > 5000


def test_a_wrong_unit_or_a_disparity_gets_a_hint(labelled):
    assert "times the true depth" in score(labelled, lambda s: imperfect_depth(s) * 1000).hints[0]
    assert "disparities" in score(labelled, lambda s: 1 / imperfect_depth(s)).hints[0]


def test_bad_depth_files_are_named(labelled, tmp_path):
    sample = labelled.select(has="lidar")[0]
    path, depth = tmp_path / f"{sample.key.replace('/', '_')}.npy", imperfect_depth(sample)
    for values, cause in (depth * np.nan, "NaN"), (depth[::2, ::2], "is 240x151, but the image"):
        np.save(path, values)
        with pytest.raises(ta.DataError, match=f"{path.name}.*{cause}"):
            score(sample, tmp_path)
    path.unlink()
    cv2.imwrite(path.with_suffix(".png"), depth.astype(np.uint8))
    with pytest.raises(ta.DataError, match="16-bit"):
        score(sample, tmp_path)
