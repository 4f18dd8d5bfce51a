import csv

import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.devkit.drive.made import SPEED, signal


def rows_of(out):
    with (out / "steering.csv").open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def test_rows_hold_the_true_present_and_future(a2d2, drive_folder, truth, tmp_path):
    a2d2("convert", drive_folder, "--to", "csv", "--horizon", 0.5, "--horizon", 60, "-o", tmp_path)
    rows, frames = rows_of(tmp_path), [frame for frame in truth.frames.values() if frame.has_json]
    assert [(r["key"], int(r["timestamp_us"])) for r in rows] == [
        (f.key, f.timestamp_us) for f in frames
    ]
    times = np.array([frame.timestamp_us for frame in frames])
    for name in "steering_wheel_angle", "vehicle_speed":
        for column, later in (name, 0), (f"{name}_in_0.5s", 500_000):
            found = [float(row[column]) for row in rows]
            assert found == pytest.approx(truth.bus(times + later)[name], abs=0.01)
        assert {row[f"{name}_in_60s"] for row in rows} == {""}
    now, later = (truth.world_from_vehicle(times + ahead) for ahead in (0, 500_000))
    moved = np.linalg.inv(now) @ later
    path = np.array([[float(row[f"{n}_in_0.5s"]) for n in ("x", "y", "yaw")] for row in rows])
    assert path[:, :2] == pytest.approx(moved[:, :2, 3], abs=0.03)
    assert path[:, 2] == pytest.approx(np.arcsin(moved[:, 1, 0]), abs=0.002)
    assert {row["x_in_60s"] for row in rows} == {""}


def test_labelled_scenes_share_one_table(labelled, tmp_path):
    ta.convert(labelled, tmp_path, to="csv")
    with_bus = labelled.select(has="bus")
    assert [row["key"] for row in rows_of(tmp_path)] == with_bus.keys()


def test_names_stay_text_and_numbers_stay_numbers(with_bus, tmp_path):
    bus = {"=1+1": signal(None, [0], [-2]), "vehicle_speed": signal(SPEED, [0], [36])}
    ta.convert(with_bus(bus).dataset, tmp_path / "out", to="csv")
    (row,) = rows_of(tmp_path / "out")
    assert (row["'=1+1"], row["vehicle_speed"]) == ("-2", "10")


def test_a_damaged_bus_fails_the_job(with_bus, tmp_path):
    with pytest.raises(ta.FramesFailedError):
        ta.convert(with_bus(b"{").dataset, tmp_path / "out", to="csv")


@pytest.mark.parametrize("horizons", [[0], [-1], [np.nan], ["soon"], [500_000]])
def test_horizons_are_seconds_ahead(drive, tmp_path, horizons):
    with pytest.raises(ta.RequestError, match="Horizons are seconds"):
        ta.convert(drive.dataset, tmp_path, to="csv", horizons=horizons)
