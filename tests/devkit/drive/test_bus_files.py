import json
import os
from pathlib import Path

import numpy as np
import pytest

import tasnir_a2d2 as ta
from devkit.datasets.a2d2 import bus as reader
from devkit.datasets.a2d2.bus import lift_pairs
from tests.devkit.drive.made import START, ms, signal

RNG = np.random.default_rng(0)
CONTENT = {
    "floats": signal("Unit_Bar", np.arange(12_000), RNG.normal(0, 1e-4, 12_000)),
    'odd "name" [1, 2]': signal(None, np.arange(300), RNG.integers(-9, 999, 300)),
    "short": signal(None, [1], [2]),
    "empty": signal(None, [], []),
}
SPELLINGS = {
    "compact": lambda c: json.dumps(c, separators=(",", ":")).encode(),
    "indented": lambda c: json.dumps(c, indent=4).encode(),
    "windows": lambda c: json.dumps(c, indent="\t").replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda c: json.dumps(c).encode("utf-16"),
    "unit last": lambda c: json.dumps(
        {n: dict(reversed(s.items())) for n, s in c.items()}
    ).encode(),
}


def assert_holds(raw, content):
    assert list(raw) == list(content)
    for name, expected in content.items():
        times, values = np.array(expected["values"], float).reshape(-1, 2).T
        np.testing.assert_array_equal(raw[name].timestamps_us, times.astype(np.int64), strict=True)
        np.testing.assert_array_equal(raw[name].values, values, strict=True)
        assert raw[name].unit == expected["unit"]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_spelling_gives_what_json_holds(with_bus, spelling):
    assert_holds(with_bus(SPELLINGS[spelling](CONTENT)).bus.raw, CONTENT)


@pytest.mark.parametrize("spelling", ["compact", "indented", "windows"])
def test_nearly_all_pairs_take_the_fast_way(tmp_path, spelling):
    (path := tmp_path / "bus.json").write_bytes(SPELLINGS[spelling](CONTENT))
    with path.open("rb") as stream:
        assert sum(map(len, lift_pairs(stream)[1])) > 12_250


def test_null_and_nan_are_unknown_values(with_bus):
    content = {"x": signal(None, np.arange(500), np.arange(500.0))}
    content["x"]["values"][100][1], content["x"]["values"][200][1] = None, float("nan")
    assert_holds(with_bus(content).bus.raw, content)


def test_the_cache_serves_until_the_file_changes_or_it_is_damaged(with_bus, monkeypatch, tmp_path):
    monkeypatch.setenv("A2D2_CACHE", str(tmp_path / "cache"))
    folder = with_bus(CONTENT).dataset.roots[0]
    assert_holds(ta.open(folder).drive().bus.raw, CONTENT)
    with monkeypatch.context() as patch:
        patch.setattr(reader, "lift_pairs", None)
        assert_holds(ta.open(folder).drive().bus.raw, CONTENT)
    (cached,) = Path(os.environ["A2D2_CACHE"], "bus").iterdir()
    for damaged in b"", b"rubbish", cached.read_bytes()[:-99]:
        cached.write_bytes(damaged)
        assert_holds(ta.open(folder).drive().bus.raw, CONTENT)
    assert list(with_bus({"other": CONTENT["short"]}).bus) == ["other"]


@pytest.mark.parametrize(
    "content",
    [
        b"",
        SPELLINGS["indented"](CONTENT)[:50_000],
        {"x": {"values": [[START, 1, 2]] * 200}},
        {"x": {"values": [[START, "fast"]]}},
        {"x": {"values": [[-5, 1]]}},
        {"x": {"unit": None}},
        [{"frame_name": "a", "timestamp": 1, "flexray": {"x": {"timestamps": [1], "values": []}}}],
    ],
    ids=["empty", "cut off", "triples", "text", "negative time", "no values", "uneven window"],
)
def test_a_damaged_file_is_named(with_bus, content):
    drive = with_bus(content)
    with pytest.raises(ta.DataError, match=r"bus_signals\.json: cannot be read as a bus file"):
        _ = drive.bus
    assert any("bus_signals.json" in line for line in drive.missing)


def test_a_file_past_the_limit_is_refused(with_bus, monkeypatch):
    monkeypatch.setattr(reader, "MAX_BUS_BYTES", 1000)
    with pytest.raises(ta.DataError, match="the limit is 1,000"):
        _ = with_bus(CONTENT).bus


def test_windows_of_frames_are_joined_and_give_times(with_bus):
    def frame(number, times):
        name = f"20180810150607_camera_sideleft_{number:09d}.json"
        window = {"timestamps": ms(times).tolist(), "values": times, "unit": "Unit_New"}
        return {"frame_name": name, "timestamp": START + number, "flexray": {"x": window}}

    drive = with_bus([frame(9, [9000, 9010]), frame(1, [0, 10, 20]), frame(2, [10, 20, 30])])
    assert drive.bus["x"].values.tolist() == [0, 10, 20, 30, 9000, 9010]
    np.testing.assert_array_equal(drive.bus["x"].at(ms([25, 500, 9005])), [25, np.nan, 9005])
    times = drive.dataset.source.bus(drive.scene).frame_times_us
    assert times["20180810_150607/side_left/9"] == START + 9
