"""A benchmark never replaces another's results, nor its own with less."""

import shutil

import pytest

import tasnir_a2d2 as ta
from tests.support import edit_json


def contents(*folders):
    return {path: path.read_bytes() for folder in folders for path in folder.iterdir()}


@pytest.fixture
def data(write_field, tmp_path):
    return write_field(tmp_path / "data", (0, 1, 2))


def test_a_second_benchmark_is_refused_while_the_first_runs(data, run_copy, tmp_path, monkeypatch):
    def start_another(run, sample, logits=ta.baselines.Run.logits):
        monkeypatch.undo()
        with pytest.raises(ta.RequestError, match="still running"):
            ta.benchmark(ta.open(data), tmp_path / "out", checkpoint=run_copy, limit=1)
        return logits(run, sample)

    monkeypatch.setattr(ta.baselines.Run, "logits", start_another)
    found = ta.benchmark(ta.open(data), tmp_path / "out", checkpoint=run_copy)
    assert found.results[0].frames.test == 2


def test_lost_nir_images_replace_no_results_and_no_stages(data, run_copy, tmp_path, capsys):
    def assert_refused():
        before = contents(out, run_copy)
        with pytest.raises(ta.RequestError, match="more NIR images"):
            ta.benchmark(ta.open(data), out, checkpoint=run_copy)
        assert contents(out, run_copy) == before

    out = ta.benchmark(ta.open(data), tmp_path / "out", checkpoint=run_copy).out
    (data / "test/000_nir.png").unlink()
    assert_refused()
    (data / "test/001_nir.png").unlink()
    edit_json(out / "results.json", lambda results: results.pop("nir_frames"))  # as in 0.1.0
    assert_refused()
    with_the_run = contents(run_copy)
    ta.benchmark(ta.open(data), tmp_path / "without-nir", checkpoint=run_copy)
    assert contents(run_copy) == with_the_run
    assert "more rows" in capsys.readouterr().err


def test_a_rerun_repairs_damaged_stages(data, run_copy, tmp_path):
    out = ta.benchmark(ta.open(data), tmp_path / "out", checkpoint=run_copy).out
    [stages] = out.glob("stages-*")
    intact = stages.read_bytes()
    stages.write_bytes(intact[:-1] + bytes([intact[-1] ^ 1]))
    shutil.copy(stages, run_copy)
    ta.benchmark(ta.open(data), out, checkpoint=run_copy)
    assert stages.read_bytes() == (run_copy / stages.name).read_bytes() == intact
