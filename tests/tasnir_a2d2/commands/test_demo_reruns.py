import pytest

import tasnir_a2d2 as ta
from devkit.writing import LOCK_FILE
from tasnir_a2d2.commands import demo as showcase


@pytest.fixture
def commands(monkeypatch):
    """Makes the demo write no data, and list its commands instead of running them."""
    lines = []
    for part in "labelled", "drive", "offroad", "detections":
        monkeypatch.setattr(showcase.synthetic, f"write_{part}", lambda *_, **__: None)
    monkeypatch.setattr(showcase, "_run", lines.append)
    return lines


def test_a_rerun_keeps_the_network_and_its_benchmark(commands, tmp_path):
    (tmp_path / LOCK_FILE).touch()  # as a killed demo leaves it
    ta.demo(tmp_path)
    for name in "run", "benchmark", "pack":
        (tmp_path / "out" / name).mkdir(parents=True)
    ta.demo(tmp_path)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"run", "benchmark"}


def test_a_second_demo_is_refused_while_the_first_runs(commands, tmp_path, monkeypatch):
    def start_another(line):
        monkeypatch.setattr(showcase, "_run", commands.append)
        with pytest.raises(ta.RequestError, match="still running"):
            ta.demo(tmp_path)

    monkeypatch.setattr(showcase, "_run", start_another)
    ta.demo(tmp_path)
    assert len(commands) == len(set(commands)) > 0
