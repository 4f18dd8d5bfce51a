import errno
import json

import pytest

import tasnir_a2d2 as ta
from tests.support import file_of
from tests.tasnir_a2d2.checks.damage import KEY, repaint, shifted


@pytest.fixture
def faulty(frames):
    repaint(file_of(frames, KEY, "camera", ".png"), lambda image: shifted(image, 9))
    return frames


def test_clean_data_exits_with_0(a2d2, labelled_folder):
    assert a2d2("check", labelled_folder).stdout.endswith("6 frames: 0 errors, 0 warnings\n")


def test_json_and_exclusion(a2d2, faulty, tmp_path):
    saved = tmp_path / "report.json"
    printed = a2d2("check", faulty, "--json", "-o", saved, status=1).stdout
    (finding,) = json.loads(printed)["findings"]
    assert finding.pop("message") and printed == saved.read_text()
    assert finding == {"key": KEY, "kind": "misaligned", "severity": "error"}
    saved.write_text(printed, encoding="utf-16")  # as PowerShell's > does
    assert "5 frames: 0 errors" in a2d2("check", faulty, "--exclude", saved).stdout
    assert json.loads(a2d2("info", faulty, "--json", "--exclude", saved).stdout)["frames"] == 5


def test_exclusion_in_the_library(faulty):
    dataset = ta.open(faulty)
    kept = dataset.select(exclude=[*ta.check(dataset).error_keys, "elsewhere/front_left/1"])
    assert set(dataset.keys()) - set(kept.keys()) == {KEY}
    with pytest.raises(ta.RequestError, match="error_keys"):
        dataset.select(exclude="out/report.json")


def test_warnings_exclude_nothing(frames):
    file_of(frames, KEY, "lidar", ".npz").unlink()
    report = ta.check(ta.open(frames))
    assert report.findings and report.error_keys == []


def test_a_report_of_version_1_opens(tmp_path):
    finding = {"key": KEY, "kind": "broken", "severity": "error", "message": "."}
    (path := tmp_path / "old.json").write_text(json.dumps({"version": 1, "findings": [finding]}))
    assert ta.CheckReport.load(path).error_keys == [KEY]


@pytest.mark.parametrize("text", ["", "[]", '{"frames": 3}', '{"version": 2, "findings": []}'])
def test_other_files_are_no_reports(a2d2, labelled_folder, tmp_path, text):
    (path := tmp_path / "other.json").write_text(text)
    assert "other.json" in a2d2("info", labelled_folder, "--exclude", path, status=1).stderr


def test_workers_views_and_order_change_nothing(faulty, drive_folder):
    dataset = ta.open(faulty, drive_folder, calibration=faulty)[:20]  # the drive's size is wrong
    report = ta.check(dataset, workers=1)
    assert report.errors
    assert ta.check(dataset.resized(width=9, height=9)[::-1], workers=2) == report


def test_wrong_calls(a2d2, labelled, labelled_folder):
    a2d2("check", labelled_folder, "-o", labelled_folder / "report.json", status=2)
    with pytest.raises(ta.MissingError, match="no frames"):
        ta.check(labelled[:0])
    with pytest.raises(ta.RequestError):
        ta.check(labelled, workers=0)


def test_a_closed_pipe_loses_no_report(a2d2, labelled_folder, tmp_path, monkeypatch):
    def closed(_):
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    monkeypatch.setattr("click.echo", closed)
    a2d2("check", labelled_folder, "--limit", 1, "-o", tmp_path / "report.json", status=1)
    assert ta.CheckReport.load(tmp_path / "report.json").frames == 1


def test_an_unwritable_report_shows_before_the_work(a2d2, labelled_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("tasnir_a2d2.commands.check.check", None)
    (file := tmp_path / "file").touch()
    said = a2d2("check", labelled_folder, "-o", file / "report.json", status=1)
    assert "cannot be written" in said.stderr
