import pytest

import tasnir_a2d2 as ta
from tasnir_a2d2.commands import map as maps


def test_a_second_command_is_refused_while_a_map_is_made(drive_folder, tmp_path, monkeypatch):
    def start_others(*arguments):
        for function in ta.map, ta.calibrate_lidars, ta.calibrate_cameras:
            with pytest.raises(ta.RequestError, match="still running"):
                function(ta.open(drive_folder), tmp_path / "out")
        raise KeyboardInterrupt

    monkeypatch.setattr(maps, "build_map", start_others)
    with pytest.raises(KeyboardInterrupt):
        ta.map(ta.open(drive_folder), tmp_path / "out")
    assert not list(tmp_path.iterdir())
