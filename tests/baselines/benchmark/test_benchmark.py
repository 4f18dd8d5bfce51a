import json
import shutil
import subprocess
import sys
import weakref
from collections import Counter

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.support import ROOT

TABLE_II = ["lts+ndvi", "lts+evi", "lts+ndvi+crf-ndvi", "lts+evi+crf-evi", "lts+crf-vis"]


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


def test_results_hold_every_row(outcome, field_folder):
    results = results_in(outcome.out)
    rows = {row["name"]: row for row in results["rows"]}
    assert list(rows)[:8] == ["network", *TABLE_II, "lts+crf-nir", "crf-vis"]
    assert (results["data"], results["split"]) == ([str(field_folder)], "test")
    assert results["timings"].keys() == {"network", "fitting", "scoring"}
    assert rows["best"]["iou"] == rows[results["best"]]["iou"]
    assert rows["best"]["validation_miou"] >= rows["network"]["validation_miou"]
    for row in rows.values():
        assert row["miou"] == pytest.approx(np.mean(list(row["iou"].values())))
        assert row["class_gain"]["bush"] == row["iou"]["bush"] - rows["network"]["iou"]["bush"]


def test_nir_separates_what_the_network_cannot(outcome):
    assert outcome.rows["network"].miou < 75
    assert outcome.rows["best"].miou > 95
    assert outcome.rows["best"].gain_interval[0] > 0


@pytest.mark.parametrize("row", ["network", "lts+evi+crf-evi", "lts+crf-nir", "best"])
def test_saved_stages_reproduce_their_row(outcome, field, run, row):
    assert ta.evaluate(field, run, stages=row).iou == outcome.rows[row].iou


def test_the_network_row_is_the_plain_network(outcome, field, run):
    assert ta.evaluate(field, run).iou == outcome.rows["network"].iou


def test_predict_applies_the_stages(outcome, a2d2, field, field_folder, run, tmp_path):
    command = "predict", field_folder, "--split", "test", "--checkpoint", run, "-o", tmp_path
    a2d2(*command, "--stages", "best")
    assert ta.evaluate(field, predictions=tmp_path).iou == outcome.rows["best"].iou
    assert "stages" in a2d2(*command, status=2).output  # no resuming with other ones


def test_test_labels_decide_nothing(outcome, field_folder, run_copy, tmp_path, monkeypatch):
    """And the network sees each image once."""
    data = shutil.copytree(field_folder, tmp_path / "data")
    for file in data.glob("test/*_label.png"):
        cv2.imwrite(str(file), cv2.imread(str(file), 0)[::-1])
    seen, logits = Counter(), ta.baselines.Run.logits
    monkeypatch.setattr(
        ta.baselines.Run, "logits", lambda run, s: (seen.update([s.key]), logits(run, s))[1]
    )
    other = ta.benchmark(ta.open(data), tmp_path / "out", checkpoint=run_copy)
    assert other.rows["best"].miou < 50
    [ours], [theirs] = outcome.out.glob("stages-*"), other.out.glob("stages-*")
    assert ours.read_bytes() == theirs.read_bytes()
    assert list(seen.values()) == [1] * 7


def test_without_nir_and_with_two_checkpoints(a2d2, write_field, train_tiny, run_copy, tmp_path):
    data = write_field(tmp_path / "data", (2, 1, 1), nir=False)
    second = train_tiny(ta.open(data), tmp_path / "second")
    options = "--split", "test", "--score-classes", "soil, bush", "-o", tmp_path / "out"
    printed = a2d2("benchmark", data, "--checkpoint", run_copy, "--checkpoint", second, *options)
    results = results_in(tmp_path / "out")
    names = ["network", "lts+crf-vis", "crf-vis", "lts+tuned-crf", "best"]
    assert [row["name"] for row in results["rows"]] == names
    assert list(results["rows"][0]["iou"]) == ["soil", "bush"]
    assert list(results["rows"][0]["class_gain"]) == ["soil", "grass", "bush"]
    for line, run in zip(results["comparison"], (run_copy, second), strict=True):
        assert line["miou"] == ta.evaluate(ta.open(data), run, score_classes="soil,bush").miou
        assert f"{line['miou']:.2f}" in printed.stdout.rpartition("training")[2]


def test_gaps_in_the_data(write_field, run_copy, tmp_path):
    """Frames without NIR, a blank label, classes in another order, and one never validated."""
    data = write_field(tmp_path / "data", (0, 3, 3), classes=("soil", "bush", "grass"))
    for name in ("val/000_nir.png", "test/000_nir.png"):
        (data / name).unlink()
    for file in data.glob("val/*_label.png"):
        cv2.imwrite(str(file), np.where((ids := cv2.imread(str(file), 0)) == 0, 255, ids))
    cv2.imwrite(str(data / "test/002_label.png"), np.full((32, 48), 255, np.uint8))
    request = {"checkpoint": run_copy, "allow_other_classes": True}
    found = ta.benchmark(ta.open(data), tmp_path / "out", **request)
    assert found.results[0].frames.test == 3
    assert found.rows["best"].iou == ta.evaluate(ta.open(data), stages="best", **request).iou
    assert "NaN" not in (found.out / "results.json").read_text()


def test_frames_do_not_pile_up_in_memory(write_field, run_copy, tmp_path, monkeypatch):
    from baselines.postprocess.frame import LogitFrame

    seen, alive = [], []

    def count(frame, sample, logits, init=LogitFrame.__init__):
        init(frame, sample, logits)
        seen.append(weakref.ref(logits))
        alive.append(len({id(each()) for each in seen if each() is not None}))

    monkeypatch.setattr(LogitFrame, "__init__", count)
    data = ta.open(write_field(tmp_path / "data", (0, 8, 8), nir=False))
    ta.benchmark(data, tmp_path / "out", checkpoint=run_copy)
    assert len(alive) > 16
    assert max(alive) <= 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fit-split", "test"], "both in 'test'"),
        (["--split", "all"], "both in 'all'"),
        (["--fit-split", "train"], "another --fit-split"),
        (["--split", "train"], "was trained on"),
        (["--fit-split", "dev"], "Available: "),
        (["--key", "test/000"], "No frame of the split 'val'"),
        (["--score-classes", "lava"], "soil, grass, bush"),
        (["--crf-backend", "cuda"], "numba, pydensecrf"),
    ],
)
def test_unfair_or_wrong_calls(a2d2, field_folder, run, tmp_path, options, message):
    call = "benchmark", field_folder, "--checkpoint", run, "-o", tmp_path, *options
    assert message in a2d2(*call, status=1 if "--key" in options else 2).stderr
    assert not list(tmp_path.iterdir())


def test_no_result_is_overwritten(outcome, field, field_folder, run):
    with pytest.raises(ta.RequestError, match="holds results for other"):
        ta.benchmark(field, outcome.out, checkpoint=run, score_classes="soil")
    with pytest.raises(ta.RequestError, match="inside the data set"):
        ta.benchmark(field, field_folder / "out", checkpoint=run)


def test_a_run_inside_the_data_is_left_alone(write_field, run_copy, tmp_path, capsys):
    data = write_field(tmp_path / "data", (0, 1, 1), nir=False)
    run = shutil.move(run_copy, data)
    for _ in range(2):  # the same call may be repeated
        found = ta.benchmark(ta.open(data), tmp_path / "out", checkpoint=run)
    assert "--stages-from" in capsys.readouterr().err
    assert not list(data.rglob("stages-*"))
    assert ta.evaluate(ta.open(data), run, stages_from=found.out).iou == found.rows["best"].iou


def test_skipped_frames_come_with_a_reason(write_field, run_copy, tmp_path):
    data = write_field(tmp_path / "data", (0, 1, 2), nir=False)
    (data / "test/001_label.png").unlink()
    found = ta.benchmark(ta.open(data), tmp_path / "out", checkpoint=run_copy)
    assert "(1 skipped: no label, or no input of a network)" in str(found)


def test_without_torch_a_checkpoint_gives_the_install_line(run):
    script = """
import sys
sys.modules.update(torch=None)
import tasnir_a2d2 as ta
try:
    ta.benchmark(None, "out", checkpoint=sys.argv[1])
except ta.MissingError as error:
    print(ta.Benchmark.__name__, error)
"""
    assert b".[baselines]" in subprocess.check_output([sys.executable, "-c", script, run], cwd=ROOT)
