import numpy as np
import pytest
from numpy.testing import assert_allclose
from pyproj import Geod

import tasnir_a2d2 as ta
from tests.devkit.drive.made import DEGREES, SPEED, TURN_RATE, ms, signal

HOME = 48.8, 11.4
SECONDS = np.arange(0, 300, 0.02)
# It stands for 20 s, winds through a town, and waits once more.
TRUE_SPEED = 12 * np.clip(np.minimum(SECONDS - 20, abs(SECONDS - 150) - 10) / 6, 0, 1)
TRUE_RATE = 0.025 * TRUE_SPEED * np.sin(SECONDS / 9) ** 3
TRUE_HEADING = 3.0 + np.cumsum(TRUE_RATE) * 0.02 - TRUE_RATE * 0.01
_STEPS = TRUE_SPEED * np.exp(1j * TRUE_HEADING) * 0.02
TRUE_PLACE = np.cumsum(_STEPS) - _STEPS / 2


def town_bus(kept=SECONDS >= 0, gps=True):
    """With wheels that read 3% high, a gyro whose bias grows, and noisy GPS with wild fixes."""
    times, rng = SECONDS[kept] * 1000, np.random.default_rng(0)
    rate = np.degrees(TRUE_RATE + 0.004 + 2e-6 * SECONDS)
    bus = {
        "vehicle_speed": signal(SPEED, times, TRUE_SPEED[kept] * 3.6 * 1.03),
        "angular_velocity_omega_z": signal(TURN_RATE, times, rate[kept]),
    }
    if gps:
        fixes = TRUE_PLACE[::10] + rng.normal(0, 2, (1500, 2)) @ [1, 1j]
        fixes[110::97] += 300
        home = np.full(1500, HOME[1]), np.full(1500, HOME[0])
        lon, lat, _ = Geod(ellps="WGS84").fwd(*home, 90 - np.angle(fixes, deg=True), abs(fixes))
        lat[700:720] = lon[700:720] = 0
        bus["latitude_degree"] = signal(DEGREES, SECONDS[::10] * 1000, lat)
        bus["longitude_degree"] = signal(DEGREES, SECONDS[::10] * 1000 + 1, lon)
    return bus


def planar(poses, seconds):
    matrices = poses.matrices_at(ms(seconds * 1000))
    return matrices[:, :2, 3] @ [1, 1j], matrices[:, :2, 0] @ [1, 1j]


def test_gps_corrects_the_drift_without_jumps(with_bus):
    drive = with_bus(town_bus())
    place, heading = planar(drive.poses(), SECONDS)
    assert drive.poses().estimated
    assert abs(place + drive.gps().east_north(HOME)[0] @ [1, 1j] - TRUE_PLACE).max() < 2
    assert abs(np.angle(heading / np.exp(1j * TRUE_HEADING), deg=True)).max() < 0.7
    steps = np.diff(place[::5]) / heading[:-5:5]
    assert abs(steps - np.diff(TRUE_PLACE[::5]) / np.exp(1j * TRUE_HEADING[:-5:5])).max() < 0.02
    for standing in SECONDS < 19.9, abs(SECONDS - 150) < 9.9:
        assert np.ptp(abs(place[standing])) + np.ptp(np.angle(heading[standing])) < 1e-9


def test_a_gap_in_the_bus_has_no_poses(with_bus):
    drive = with_bus(town_bus(kept=abs(SECONDS - 100) > 3))
    assert drive.poses().covers(ms([96_000, 100_000, 104_000])).tolist() == [True, False, True]
    with pytest.raises(ta.MissingError, match="in a gap"):
        drive.poses().at(ms(100_000))
    place, _ = planar(drive.poses(), SECONDS[[4000, 6000]])
    assert abs(np.diff(place) - np.diff(TRUE_PLACE[[4000, 6000]])) < 2


def test_without_gps_the_world_is_the_first_pose(with_bus):
    drive = with_bus(town_bus(kept=(SECONDS < 60) | (SECONDS > 290), gps=False))
    place, _ = planar(drive.poses(), SECONDS[:2000])
    assert_allclose(place, 1.03 * TRUE_PLACE[:2000] * np.exp(-3j), atol=0.5)
    assert "GPS" in drive.missing
    assert "alone" in drive.poses().method
    assert not drive.poses().covers(ms(295_000))


def test_a_standing_vehicle_takes_no_heading_from_gps_noise(with_bus):
    poses = with_bus(town_bus(kept=SECONDS < 19)).poses()
    assert "alone" in poses.method
    assert (poses.matrices == np.eye(4)).all()


def test_poses_name_the_signal_that_they_lack(with_bus):
    with pytest.raises(ta.MissingError, match="angular_velocity_omega_z"):
        with_bus({"vehicle_speed": signal(SPEED, [0, 20], [1, 1])}).poses()


def test_the_synthetic_drive_is_followed(any_drive, truth):
    times = np.arange(any_drive.start_us, any_drive.end_us, 33_333)
    expected = truth.world_from_vehicle(times)
    expected[:, :3, 3] -= truth.world_from_vehicle(any_drive.gps().timestamps_us[0])[:3, 3]
    assert_allclose(any_drive.poses().matrices_at(times), expected, atol=0.01)
    sample = any_drive.frames("front_left")[3]
    in_world = any_drive.poses().at(sample.timestamp_us).apply(sample.lidar("vehicle"))
    assert_allclose(sample.lidar("world").xyz, in_world.xyz)


def test_gps_in_utm_and_as_geojson(with_bus):
    times = [0, 200, 9000]
    latitude, longitude = (
        signal(DEGREES, times, [0.0, 0.001, 0.001]),
        signal(DEGREES, times, [9, 9, 9.001]),
    )
    track = with_bus({"latitude_degree": latitude, "longitude_degree": longitude}).gps()
    metres = np.array([[0, 0], [0, 110.574], [111.319, 110.574]])  # of 0.001 degrees at the equator
    assert_allclose(track.east_north(), metres, atol=0.001)
    assert track.utm_crs == "EPSG:32632"
    assert_allclose(track.utm(), metres * 0.9996 + [500_000, 0], atol=0.001)
    lines = [[[9, 0], [9, 0.001]], [[9.001, 0.001]] * 2]
    assert track.geojson()["geometry"] == {"type": "MultiLineString", "coordinates": lines}
