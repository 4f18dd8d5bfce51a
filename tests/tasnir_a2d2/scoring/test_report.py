"""`results.json`, the comparison of several sets, and the report in Chromium."""

import json
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import tasnir_a2d2 as ta
from tasnir_a2d2.draw import predictions as drawing
from tasnir_a2d2.scoring.predictions import open_predictions
from tests.browser import FLAGS, chromium
from tests.tasnir_a2d2.scoring import traffic as made

GUESSES = {
    "masks": lambda s: made.imperfect_ids(s.label(), 38, 0),
    "points": lambda s: made.imperfect_ids(s.point_labels(), 38, 0),
    "depth": made.imperfect_depth,
    "boxes": lambda s: made.imperfect_boxes([s])[s.key],
    "boxes2d": made.imperfect_objects,
    "instances": made.imperfect_objects,
}
HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    program = chromium(tmp_path_factory.mktemp("profile"))[0]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser.new_page(viewport={"width": 1280, "height": 720})
        browser.close()


@pytest.mark.parametrize("task", GUESSES)
def test_each_tasks_report_shows_its_figures_and_worst_frames(labelled, page, tmp_path, task):
    frames = labelled.select(has=("boxes", "instances"))
    result = ta.evaluate(frames, task=task, predictions=GUESSES[task], split="all", out=tmp_path)
    assert json.loads((tmp_path / "results.json").read_text()) == result.as_dict()
    page.goto((tmp_path / "report.html").as_uri())
    shown = [float(text) for text in page.locator(".cards b").all_inner_texts()]
    assert shown == pytest.approx([*result.figures.values()], abs=0.0051)
    assert page.locator(".frame h4 code").all_inner_texts() == result.worst_frames()
    assert page.evaluate("[...document.images].map(i => i.naturalWidth)").count(800) >= 2
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280
    assert page.locator(".by-range").count() == (task != "masks")
    assert bool(page.locator(".curve, .confusion").count()) == (task != "depth")


def test_several_sets_give_a_comparison_in_which_names_stay_text(traffic, detected, page, tmp_path):
    def exact(sample):
        return [made.shifted(box, np.random.default_rng(0), 0, 1) for box in sample.stored_boxes()]

    exact.__name__ = HOSTILE
    both = ta.evaluate(
        traffic, task="boxes", predictions=[detected, exact], split="all", out=tmp_path
    )
    change, (low, high) = both.differences[1]
    assert change == both[1].map_3d - both[0].map_3d
    assert 0 < low < change < high
    assert f"{change:+.2f}" in str(both)
    assert json.loads((tmp_path / "results.json").read_text())["results"][1]["difference"] == change
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator(".comparison a").all_inner_texts() == ["predictions", HOSTILE]
    assert page.locator("img[onerror]").count() == 0


def test_the_drawn_errors_are_those_that_are_counted(traffic, detected):
    opened = open_predictions(traffic, detected, "boxes", split="all")
    outcomes = [opened.outcome(sample) for sample in traffic]
    errors = [len(o.misses) + len(o.false_alarms) for o in outcomes]
    assert errors == [opened.frame_score(sample) for sample in traffic]
    mixed = next(o for o in outcomes if o.hits and o.misses and o.false_alarms)
    for _, image in drawing.panels(mixed, 1200):
        for color in drawing.HIT, drawing.MISS, drawing.FALSE_ALARM:
            assert (np.abs(image.astype(int) - color).max(axis=2) < 40).any()


def test_a_rerun_replaces_only_its_own_results(traffic_folder, traffic, detected, tmp_path):
    def run(out=tmp_path, **options):
        ta.evaluate(traffic, task="boxes", predictions=detected, split="all", out=out, **options)

    run(limit=2), run(limit=3)
    with pytest.raises(ta.RequestError, match="other predictions or frames"):
        run(limit=1)
    assert json.loads((tmp_path / "results.json").read_text())["frames"] == 3
    with pytest.raises(ta.RequestError, match="inside the data set"):
        run(out=traffic_folder / "scores")


def test_a_cluster_gives_the_same_scores(traffic, detected):
    from distributed import LocalCluster

    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "protocol": "tcp://",
        "processes": False,
    }
    options = {"task": "boxes", "predictions": detected, "split": "all"}
    with LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        **local,
    ) as cluster:
        remote = ta.evaluate(traffic, scheduler=cluster.scheduler_address, **options)
    assert remote.as_dict() == ta.evaluate(traffic, **options).as_dict()


def test_scoring_needs_no_torch(traffic_folder, tmp_path):
    code = (
        "import sys; sys.modules['torch'] = None; import tasnir_a2d2 as ta; "
        "ta.evaluate(ta.open(sys.argv[1]), task='boxes', predictions=lambda s: [], split='all', "
        "limit=2, out=sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", code, traffic_folder, tmp_path], check=True)
    assert json.loads((tmp_path / "results.json").read_text())["map_3d"] == 0
