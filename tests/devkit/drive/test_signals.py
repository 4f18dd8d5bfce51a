import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tasnir_a2d2 as ta
from tests.devkit.drive.made import DEGREES, SPEED, START, ms, signal

NAN = np.nan


def test_signals_are_signed_and_in_si_units(any_drive, truth):
    times = np.arange(any_drive.start_us - 1_500_000, any_drive.end_us, 7_001)
    for name, expected in truth.bus(times).items():
        slack = 2e-6 if name.endswith("degree") else 0.01 * np.abs(expected).max() + 1e-4
        assert_allclose(any_drive.bus[name].at(times), expected, 0, slack, err_msg=name)


def test_samples_of_both_layouts_have_their_bus(any_drive, truth, labelled, labelled_truth):
    pairs = [(any_drive.frames("side_left")[5], truth)]
    pairs += [(sample, labelled_truth) for sample in labelled]
    for sample, known in pairs:
        values, expected = sample.bus(), known.bus(np.array([sample.timestamp_us]))
        for name in "vehicle_speed", "steering_wheel_angle":
            assert values[name] == pytest.approx(expected[name][0], abs=0.01)
        assert not {"steering_angle", "steering_angle_calculated"} & values.keys()
    assert "steering_link_position" in labelled[-1].bus()


@pytest.mark.parametrize("offset_ms", [0, 0.2, -3])
def test_the_sign_applies_before_interpolation(with_bus, offset_ms):
    times = np.array([0, 10, 20, 30, 40, 50])
    angle = signal(DEGREES, times, [10, 10, 614.10, 4, 614.25, 4])
    sign = signal(None, times + offset_ms, [0, 1, 0, 1, 0, 0])
    bus = with_bus({"steering_angle_calculated": angle, "steering_angle_calculated_sign": sign}).bus
    assert list(bus) == ["steering_wheel_angle"]
    found = bus["steering_wheel_angle"].at(ms([0, 5, 10, 15, 20, 30, 40, 50]))
    assert_allclose(np.degrees(found), [10, 0, -10, NAN, NAN, -4, NAN, 4], atol=1e-12)
    assert bus.raw["steering_angle_calculated"].values[2] == 614.10


def test_steering_without_its_sign_is_not_offered(with_bus):
    drive = with_bus({"steering_angle_calculated": signal(DEGREES, [0], [10])})
    with pytest.raises(KeyError, match=r"under bus\.raw"):
        drive.bus["steering_angle_calculated"]
    assert "the bus signal steering_wheel_angle" in drive.missing


def test_reversing_and_the_south_west_are_negative(with_bus):
    values = {"latitude_degree": 30, "longitude_degree": 70, "vehicle_speed": 36}
    values |= {"latitude_direction": 1, "longitude_direction": 1, "driving_direction": 2}
    found = with_bus({name: signal(None, [0], [v]) for name, v in values.items()}).bus.at(START)
    assert [found[name] for name in values] == [-30, -70, -10, 1, 1, 2]


def test_nothing_is_known_outside_or_in_a_gap(with_bus):
    times = [0, 20, 40, 60, 1060, 1080]
    speed = with_bus({"vehicle_speed": signal(SPEED, times, [0, 36, 36, 36, 72, 72])}).bus[
        "vehicle_speed"
    ]
    found = speed.at(ms([[-1, 10, 60], [61, 1080, 1081]]))
    assert_array_equal(found, [[NAN, 5, 10], [NAN, 20, NAN]])
    assert type(speed.at(START)) is float
    assert_array_equal(speed.at(np.ma.array(ms([10, 10]), mask=[0, 1])), [5, NAN])
    assert_array_equal(speed.at([float(ms(10)), NAN]), [5, NAN])
    with pytest.raises(ta.RequestError, match="microseconds"):
        speed.at(None)
    with pytest.raises(ta.RequestError, match="float32"):
        speed.at(ms([10]).astype(np.float32))


def test_unsorted_and_repeated_times(with_bus):
    bus = with_bus({"new": signal("Unit_New", [20, 0, 10, 10], [3, 1, 9, 2])}).bus
    assert (bus["new"].unit, bus["new"].values.tolist()) == ("Unit_New", [1, 2, 3])
    assert bus["new"].at(ms(15)) == 2.5
    assert bus.raw["new"].values.tolist() == [3, 1, 9, 2]


def test_discrete_signals_hold(with_bus):
    counter = signal(None, [0, 20, 40, 60], [998, 3, 1021, 5])
    bus = with_bus({"distance_pulse_rear_left": counter, "gear": counter}).bus
    assert_array_equal(bus["distance_pulse_rear_left"].at(ms([19, 39, 41])), [998, 3, NAN])
    assert_array_equal(bus["gear"].at(ms([19, 39, 41])), [998, 3, 1021])
