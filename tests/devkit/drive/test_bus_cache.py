import tasnir_a2d2 as ta
from tests.devkit.drive.made import signal


def test_a_flipped_bit_anywhere_is_noticed_and_repaired(with_bus, monkeypatch, tmp_path):
    monkeypatch.setenv("A2D2_CACHE", str(tmp_path / "cache"))
    speeds = signal("Unit_KiloMeterPerHour", [0, 10, 20], [50.0, 51.0, 52.0])
    drive = with_bus({"vehicle_speed": speeds})
    assert list(drive.bus) == ["vehicle_speed"]
    [cached] = (tmp_path / "cache/bus").iterdir()
    assert cached.stat().st_mode & 0o077 == 0  # it holds GPS positions
    intact = cached.read_bytes()
    for place in range(len(intact)):
        damaged = bytearray(intact)
        damaged[place] ^= 1 << place % 8
        cached.unlink()  # earlier results still map the file
        cached.write_bytes(damaged)
        raw = ta.open(drive.dataset.roots).drive().bus.raw["vehicle_speed"]
        pairs = zip(raw.timestamps_us.tolist(), raw.values.tolist(), strict=True)
        assert {"unit": raw.unit, "values": [*map(list, pairs)]} == speeds
        assert cached.read_bytes() == intact
