import numpy as np
import pytest
from scipy import stats

from baselines.benchmark.fit import choose_best, cross_validated
from baselines.benchmark.statistics import Bootstrap, interval
from baselines.benchmark.tuning import max_trials, tuned_rows
from baselines.postprocess.crf import dense_crf
from baselines.postprocess.pipeline import Crf


def test_the_streamed_bootstrap_matches_scipy():
    matrices = np.random.default_rng(0).integers(1, 100, (12, 2, 3))

    def miou(frames):
        total = matrices[frames.astype(int)].sum(0)
        hits = total.diagonal()
        return 100 * np.mean(hits / (total.sum(1) + total.sum(0)[:2] - hits))

    ours = Bootstrap(12, 2, [0, 1])
    for matrix in matrices:
        ours.add(np.array([matrix, matrix]))
    expected = stats.bootstrap([np.arange(12)], miou, n_resamples=3000, method="percentile", rng=0)
    first, second = ours.mious()
    assert interval(first) == pytest.approx(tuple(expected.confidence_interval), abs=1)
    assert interval(first - second) == (0, 0)


def test_tuning_finds_a_known_peak_within_its_budget():
    tried = []

    def score(pipeline):
        tried.append(pipeline)
        fusion, crf = pipeline.fusion, pipeline.crf
        return (-abs(fusion.weight - 1.5) + (fusion.index == "evi") if fusion else 0) + (
            100 - abs(crf.theta_alpha - 80) - abs(crf.appearance_weight - 20) if crf else 0
        )

    found = tuned_rows(lambda batch: list(map(score, batch)), True)["lts+evidence+tuned-crf"][0]
    assert (found.fusion.weight, found.crf.guide) == (1.5, ("vis", "evi"))
    assert (found.crf.theta_alpha, found.crf.appearance_weight) == (80, 20)
    assert len(set(tried)) == len(tried) <= max_trials(True)


def test_a_crf_that_erases_poles_is_tuned_to_keep_them():
    poles = np.broadcast_to(np.arange(32) % 8 == 3, (32, 32))
    probs = np.float32([np.where(poles, 0.4, 0.9), np.where(poles, 0.6, 0.1)])

    def accuracy(crf):
        widths = crf.theta_alpha, crf.theta_beta, crf.theta_gamma
        weights = crf.appearance_weight, crf.smoothness_weight
        return (dense_crf(probs, np.zeros((32, 32)), *widths, *weights).argmax(0) == poles).mean()

    rows = tuned_rows(lambda batch: [accuracy(pipeline.crf) for pipeline in batch], False)
    assert accuracy(Crf(("vis",))) == 7 / 8
    assert accuracy(rows["lts+tuned-crf"].pipeline.crf) == 1


def test_a_frame_does_not_choose_its_own_settings():
    hits = np.array([[9, 1, 1], [3, 3, 3]])  # the first candidate wins only through one frame
    assert cross_validated(hits[..., None, None], np.sum) == 3 + 1 + 1
    assert cross_validated(hits[:, :1, None, None], np.sum) == 0


def test_the_best_row_is_chosen_on_held_out_frames_and_never_below_the_network():
    overall = {"network": 50, "overfitted": 70, "lucky": 49, "sound": 55}
    held_out = {"network": 50, "overfitted": 48, "lucky": 60, "sound": 54}
    assert choose_best(overall, held_out) == "sound"
    assert choose_best(overall, held_out | {"sound": 45}) == "network"
    assert choose_best(overall, dict.fromkeys(overall)) == "overfitted"
